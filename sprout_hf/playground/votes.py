"""Votes, as a file of preference pairs."""

import json
from pathlib import Path

from sprout_hf.data.messages import message
from sprout_hf.data.records import Message
from sprout_hf.errors import SproutError, blame
from sprout_hf.outputs import require_writable


class Votes:
    def __init__(self, path: Path) -> None:
        self.path = path
        require_writable(path)
        if path.suffix != ".jsonl":
            raise SproutError("--votes must end in .jsonl")
        if path.exists():
            with blame(f"{path} is no file of votes; choose another --votes"), path.open("rb") as file:
                first = json.loads(file.readline().strip() or b"null")
                if first is not None and not all(
                    isinstance(first[key], list) for key in ("prompt", "chosen", "rejected")
                ):
                    raise ValueError("its rows are not conversations")

    def add(self, prompt: list[Message], chosen: str, rejected: str) -> int:
        """The result is how many there are now."""
        if not chosen.strip() or not rejected.strip() or chosen.strip() == rejected.strip():
            raise SproutError("only two different answers make a pair")
        row = {"prompt": prompt, "chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}
        with blame(f"cannot write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                file.seek(0)
                lines = file.readlines()
                unended = bool(lines) and not lines[-1].endswith(b"\n")  # as an editor may leave it
                file.write(b"\n" * unended + json.dumps(row, ensure_ascii=False).encode() + b"\n")
        return 1 + sum(bool(line.strip()) for line in lines)
