"""Stream the records of JSON Lines and JSON files, each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import MAX_JSON_DEPTH, MAX_RECORD_CHARS, Row, Unusable, normal_row
from sprout_hf.errors import SproutError

# Numbers stay as they were written, and raw tabs and newlines in strings are let through.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*\[')
_TOO_DEEP = f"JSON nested more than {MAX_JSON_DEPTH} levels deep"


def read_json_records(file: TextFile) -> Iterator[tuple[int, Row | Unusable]]:
    start = file.peek()
    if opening := re.match(r"\s*\[", start) or (".jsonl" not in file.path.suffixes and _WRAPPER.match(start)):
        return _read_values(file, skip=opening.end())
    if re.match(r"\s*\{\s*\n", start):
        return _read_values(file, skip=0)
    return _read_lines(file)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise Unusable(f"invalid JSON at column {error.colno}: {error.msg}") from error
    except RecursionError as error:
        raise Unusable(_TOO_DEEP) from error


def _read_lines(file: TextFile) -> Iterator[tuple[int, Row | Unusable]]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip("\ufeff\x1a \t\n"):
            try:
                yield number, _as_row(parse_json(line.removesuffix(",")))
            except Unusable as problem:
                yield number, problem


def _read_values(file: TextFile, skip: int) -> Iterator[tuple[int, Row | Unusable]]:
    """The items of an array that opens `skip` characters in, or without one, objects that follow each other."""
    line = 1 + file.text.read(skip).count("\n")
    buffer, at = "", 0
    while True:
        start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if skip and buffer.startswith("]", at):
            if (buffer[at + 1 :] + file.text.read(1024)).strip("}\x1a \t\n"):
                raise SproutError(f"{file.path}, line {line}: more follows the list of records")
            return
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except RecursionError as error:
            raise SproutError(f"{file.path}, line {line}: {_TOO_DEEP}") from error
        except json.JSONDecodeError as error:
            # Either the buffer ends inside the value, or the file is broken and nothing after it can be trusted.
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if cut_short and len(buffer) - at > MAX_RECORD_CHARS:
                raise file.too_long(line) from error
            if cut_short and (more := file.text.read(1 << 20)):
                buffer, at = buffer[at:] + more, 0
                continue
            if at == len(buffer) and not skip:
                return
            line += buffer.count("\n", at, error.pos)
            cause = "the file ends before its list does" if at == len(buffer) else error.msg
            raise SproutError(f"{file.path}, line {line}: invalid JSON: {cause}") from error
        yield line, _as_row(value)
        line, at = line + buffer.count("\n", at, end), end


def _as_row(value: Any) -> Row | Unusable:
    if not isinstance(value, dict):
        return Unusable("the record is not a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return normal_row(value)
    return Unusable(_TOO_DEEP)
