"""Rows wait in a file until all have been seen, since only then are their columns known."""

import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from datasets import Features, Json, List, Value

from sprout_hf.data.records import Row

_BATCH_ROWS = 1000
_MESSAGE_COLUMNS = ("prompt", "completion", "chosen", "rejected")
_PLAIN_MESSAGES = List({"role": Value("string"), "content": Value("string")})
_FEATURES = {"tools": List(Json()), "documents": List(Json()), "chat_template_kwargs": Json(), "label": Value("bool")}


class Spool:
    """Close it after use."""

    def __init__(self, folder: Path | None = None) -> None:
        self.columns: Row = {}  # with a value of each
        self.plain = True  # whether every message is a role and a content
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._pending: list[Row] = []

    def add(self, row: Row) -> None:
        self.columns |= row
        self.plain = self.plain and all(len(turn) == 2 for key in _MESSAGE_COLUMNS for turn in row.get(key, ()))
        self._pending.append(row)
        if len(self._pending) == _BATCH_ROWS:
            pickle.dump(self._pending, self._file)
            self._pending = []

    def stored(self, features: Features) -> Iterator[Row]:
        """The rows as Arrow takes them under `features`."""
        as_json = [name for name, kind in features.items() if kind in (Json(), List(Json()))]
        for row in self._rows():
            for name in as_json:
                value = row.get(name, {} if name == "chat_template_kwargs" else None)  # TRL cannot take a null there
                row[name] = (
                    list(map(_dump, value)) if isinstance(value, list) else None if value is None else _dump(value)
                )
            yield row

    def close(self) -> None:
        self._file.close()

    def _rows(self) -> Iterator[Row]:
        end = self._file.tell()
        self._file.seek(0)
        while self._file.tell() < end:
            yield from pickle.load(self._file)  # a file with no name, which only this object has written
        yield from map(dict, self._pending)


def features_of(spools: Iterable[Spool]) -> Features:
    """As in TRL, what differs in its keys from row to row is `Json`."""
    spools = list(spools)
    messages = _PLAIN_MESSAGES if all(spool.plain for spool in spools) else List(Json())
    kinds = _FEATURES | dict.fromkeys(_MESSAGE_COLUMNS, messages)
    types = {
        name: "float64" if isinstance(own, float) else "string" for one in spools for name, own in one.columns.items()
    }
    return Features({name: kinds.get(name, Value(own)) for name, own in types.items()})


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
