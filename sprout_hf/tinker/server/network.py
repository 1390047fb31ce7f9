"""Where the server listens, and the key that its clients need. None of this needs the `tinker` extra."""

import ipaddress
import os
import secrets
import socket

from sprout_hf.errors import SproutError, as_sprout_error

KEY_VARIABLE = "SPROUT_TINKER_KEY"
_SHORTEST_KEY = 20


def listen(host: str, port: int) -> socket.socket:
    with as_sprout_error(f"cannot listen on {host}, port {port}"):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer would wait 40 ms
    return listener


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def api_key(required: bool) -> str | None:
    """Return the API key from the environment, or a new one if the server needs one."""
    key = os.environ.get(KEY_VARIABLE)
    if not key:
        return f"tml-{secrets.token_hex(24)}" if required else None
    if not key.startswith("tml-") or len(key) < _SHORTEST_KEY:
        raise SproutError(f"{KEY_VARIABLE} must start with tml- and have at least {_SHORTEST_KEY} characters")
    return key


def client_variables(listener: socket.socket, key: str | None) -> dict[str, str]:
    """Return the environment variables that point the SDK at this server."""
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    return {"TINKER_BASE_URL": f"http://{host}:{port}", "TINKER_API_KEY": key or "tml-local"}
