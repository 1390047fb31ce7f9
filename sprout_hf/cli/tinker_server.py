"""Serve models to programs that use the `tinker` SDK. They need only the variables that this prints."""

import os
import secrets
import socket
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from sprout_hf.assets import NANO
from sprout_hf.cli.arguments import Parser
from sprout_hf.cli.console import command, show
from sprout_hf.cli.process import give_memory_back, tune_process
from sprout_hf.errors import SproutError, blame
from sprout_hf.loading.devices import Placement

_KEY_VARIABLE = "SPROUT_TINKER_KEY"
_SHORTEST_KEY = 20


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("tinker-server", __doc__, Placement)
    parser.add_argument("models", nargs="*", default=[NANO], metavar="MODEL", help="The only models that it serves.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one.")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"Any other than loopback needs a key: {_KEY_VARIABLE}, or a new one."
    )
    parser.add_argument("--root", type=Path, default=Path("runs/tinker"), metavar="DIR", help="Where states are saved.")
    parser.add_argument("--session_timeout", type=float, default=300, help="Seconds of silence that end a session.")
    placement, args = parser.parse(argv)
    if not args.session_timeout > 0:
        parser.error("--session_timeout must be above 0")
    if not all(map(find_spec, ("fastapi", "uvicorn", "tinker"))):
        raise SproutError("the server needs its extra: pip install 'sprout-hf[tinker]'")
    import uvicorn

    from sprout_hf.server.app import create_app
    from sprout_hf.server.guard import is_loopback
    from sprout_hf.server.service import Service
    from sprout_hf.server.sessions import Sessions
    from sprout_hf.server.store import Store

    tune_process()
    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        key = _key(required=not is_loopback(address))
        service = Service(Store(args.root, args.models, placement), Sessions(args.session_timeout, give_memory_back))
        host = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
        show(f"Serving {', '.join(args.models)}. States are saved in {args.root}. Where your program runs, set:\n")
        variables = {"TINKER_BASE_URL": f"http://{host}:{port}", "TINKER_API_KEY": key or "tml-local"}
        for name, value in variables.items():
            show(f'$env:{name}="{value}"' if sys.platform == "win32" else f"export {name}={value}")
        show("\nCtrl-C stops it.")
        options = {"log_level": "warning", "timeout_keep_alive": 120, "timeout_graceful_shutdown": 2}
        uvicorn.Server(uvicorn.Config(create_app(service, key), **options)).run([listener])  # type: ignore[arg-type]


def _listen(host: str, port: int) -> socket.socket:
    with blame(f"cannot listen on {host}, port {port}"):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer would wait 40 ms
    return listener


def _key(required: bool) -> str | None:
    if not (key := os.environ.get(_KEY_VARIABLE)):
        return f"tml-{secrets.token_hex(24)}" if required else None
    if not key.startswith("tml-") or len(key) < _SHORTEST_KEY:
        raise SproutError(f"{_KEY_VARIABLE} must start with tml- and have at least {_SHORTEST_KEY} characters")
    return key
