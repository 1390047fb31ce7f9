"""Stream the records of JSON Lines and JSON files, each with its line."""

import json
import re
from collections.abc import Iterator

from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import MAX_JSON_DEPTH, MAX_RECORD_CHARS, Entry, Row, Unusable, as_row
from sprout_hf.data.values import DECODER, TOO_DEEP, parse_json
from sprout_hf.errors import SproutError

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*\[')
_LISTED_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:.*\]\s*?(\n|$)')


def read_json_records(file: TextFile) -> Iterator[Entry]:
    start = file.peek()
    first, _, rest = start.lstrip().partition("\n")
    if _LISTED_MESSAGES.match(first) and (rest.lstrip().startswith("[") or ".jsonl" in file.path.suffixes):
        return _read_lines(file)
    if opening := re.match(r"\s*\[", start) or (".jsonl" not in file.path.suffixes and _WRAPPER.match(start)):
        return _read_values(file, skip=opening.end())
    return _read_values(file, skip=0) if first.strip() == "{" else _read_lines(file)


def _read_lines(file: TextFile) -> Iterator[Entry]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip("\ufeff\x1a \t\n"):
            try:
                yield number, _as_row(parse_json(line.removesuffix(",")))
            except Unusable as problem:
                yield number, Unusable(problem.cause, text=line)


def _read_values(file: TextFile, skip: int) -> Iterator[Entry]:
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
            value, end = DECODER.raw_decode(buffer, at)
        except RecursionError as error:
            raise SproutError(f"{file.path}, line {line}: {TOO_DEEP}") from error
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


def _as_row(value: object) -> Row | Unusable:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return as_row(value)
    return Unusable(TOO_DEEP)
