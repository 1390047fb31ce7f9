"""One Tinker loop, through the in-process client or through the real SDK and a server on loopback."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from sprout_hf.cli.arguments import tune_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--http", action="store_true")
    args = parser.parse_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    api = import_module("tinker" if args.http else "sprout_hf.client")
    args.out.mkdir()
    with ExitStack() as stack:
        if args.http:
            command = [
                sys.executable,
                "-m",
                "sprout_hf",
                "tinker-server",
                args.model,
                "--port",
                "0",
                "--root",
                args.out / "states",
            ]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(server.kill)
            url = next(
                line.strip().partition("=")[2].strip('"') for line in server.stdout if "http://127.0.0.1:" in line
            )
            service = stack.enter_context(api.ServiceClient(base_url=url, api_key="tml-local"))
        else:
            tune_process()  # as the server does
            service = api.ServiceClient(root=args.out / "states")
        trainer = service.create_lora_training_client(str(args.model), rank=16, seed=0)
        rows = [json.loads(line) for line in args.data.read_text().splitlines()]
        (args.out / "run.json").touch()
        for first in range(0, len(rows), 16):
            data = [
                api.Datum(
                    api.ModelInput.from_ints(row["ids"][:-1]),
                    {"target_tokens": row["ids"][1:], "weights": [float(label >= 0) for label in row["labels"][1:]]},
                )
                for row in rows[first : first + 16]
            ]
            for future in (trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(api.AdamParams())):
                future.result()
            with (args.out / "metrics.jsonl").open("a") as log:
                print(json.dumps({"tokens": sum(own.model_input.length for own in data)}), file=log)


if __name__ == "__main__":
    main()
