"""What every reader yields, and how a record is refused."""

import re
from dataclasses import dataclass
from typing import Any

MAX_RECORD_CHARS = 16_000_000
MAX_JSON_DEPTH = 32

Row = dict[str, Any]
Message = dict[str, str]


class Unusable(Exception):
    """Why one record cannot be used. `reason` is what it is counted under."""

    def __init__(self, cause: str, reason: str = "malformed") -> None:
        super().__init__(cause, reason)
        self.cause, self.reason = cause, reason


@dataclass(frozen=True, slots=True)
class Record:
    file: str
    line: int  # where it starts; the row's number in Parquet and Hub datasets
    value: Row | Unusable
    progress: float = 0.0  # the share of its file that has been read


def normal_key(key: str) -> str:
    """`" Random Sentence"` and `random_sentence` are one column."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def normal_row(row: Row) -> Row | Unusable:
    normal = {normal_key(key): value for key, value in row.items()}
    return normal if len(normal) == len(row) else Unusable(f"two keys differ only in case or spacing: {list(row)}")
