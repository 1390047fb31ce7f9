"""Read plain documents, JSON Lines and JSON from text files, which may be gzipped and in any common encoding."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import chardet

from sprout_hf.data.records import DECODER, MAX_JSON_DEPTH, MAX_RECORD_CHARS, TOO_DEEP, Entry, as_row, parse_json
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Row, UnusableRecord

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs", "mac-roman"),
)
MAX_EXPANSION = 400  # a gzip file may unpack to this many times its size
_SAMPLE_BYTES = 1 << 15

SEPARATOR = "<|endoftext|>"
SEPARATOR_PATTERN = re.compile(re.escape(SEPARATOR))

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|records|examples|items|train)"\s*:\s*\[')
_LISTED_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:.*\]\s*?(\n|$)')


class TextFile:
    """An open text file that reports its progress and refuses lines over the size limit."""

    def __init__(self, path: Path, raw: IO[bytes], text: IO[str]) -> None:
        self.path, self.text, self._raw = path, text, raw
        self._size = max(path.stat().st_size, 1)

    @property
    def progress(self) -> float:
        return self._raw.tell() / self._size

    def too_long(self, line: int) -> SproutError:
        return SproutError(f"{self.path}, line {line}: a record is over the limit of {MAX_RECORD_CHARS:,} characters")

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: self.text.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise self.too_long(number)
            yield line

    def peek(self, size: int = 1 << 18) -> str:
        """Return the first `size` characters of a file that has not been read yet, and rewind it."""
        start = self.text.read(size)
        self.text.seek(0)
        return start


class _BoundedGzip(gzip.GzipFile):
    """A gzip file that refuses to unpack to far more than its size, as a decompression bomb would."""

    def read(self, size: int | None = -1) -> bytes:
        return self._bounded(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._bounded(super().read1(size))

    def _bounded(self, content: bytes) -> bytes:
        if self.tell() > max(MAX_EXPANSION * cast(IO[bytes], self.fileobj).tell(), 1 << 21):
            raise ValueError(f"it unpacks to over {MAX_EXPANSION} times its size; if that is meant, unpack it first")
        return content


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield two streams: the file as it is stored, and its content, decompressed if it is gzipped."""
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        yield raw, cast(IO[bytes], _BoundedGzip(fileobj=raw)) if zipped else raw


def encoding_of(path: Path) -> str:
    with open_bytes(path) as (_, content):
        start = content.read(_SAMPLE_BYTES)
        content.seek(0)
        chunks = iter(lambda: content.read(_SAMPLE_BYTES), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii()), start)  # ASCII would fit any encoding
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
    if encoding:
        return encoding
    raise SproutError(f"{path} is not a text file; if it is one, name its encoding with --encoding")


def suffix_of(path: Path) -> str:
    """Return the lower-case suffix, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextFile]:
    """Open a file as text. Undecodable bytes become lone surrogates, so that only their record is dropped."""
    encoding = "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding
    with open_bytes(path) as (raw, content), io.TextIOWrapper(content, encoding, errors="surrogateescape") as text:
        yield TextFile(path, raw, text)


def read_documents(file: TextFile, separator: re.Pattern[str] = SEPARATOR_PATTERN) -> Iterator[tuple[int, str]]:
    """Yield each non-blank text between separators, with the line on which it starts."""
    line, rest, separated = 1, "", False
    while True:
        chunk = file.text.read(1 << 18)
        *pieces, rest = separator.split(rest + (chunk or "\n"))
        for piece in pieces if chunk else [*pieces, rest]:
            text = piece.strip().strip("\ufeff\x1a").strip()
            if text:
                start = piece.index(text[0])
                # White space around a separator is dropped, but a file without one keeps its first indentation.
                indentation = "" if pieces or separated else piece[:start].rpartition("\n")[2]
                yield line + piece.count("\n", 0, start), indentation + text
            line += piece.count("\n")
        separated = separated or bool(pieces)
        if not chunk:
            return
        if len(rest) > MAX_RECORD_CHARS:
            raise file.too_long(line)


def read_json_records(file: TextFile) -> Iterator[Entry]:
    """Read JSON Lines, an array of records (bare or under a key such as `data`), or consecutive objects."""
    start = file.peek()
    first, _, rest = start.lstrip().partition("\n")
    one_per_line = suffix_of(file.path) in (".jsonl", ".ndjson")
    if _LISTED_MESSAGES.match(first) and (rest.lstrip().startswith("[") or one_per_line):
        return _read_json_lines(file)
    opening = re.match(r"\s*\[", start) or (not one_per_line and _WRAPPER.match(start))
    if opening:
        return _read_json_values(file, skip=opening.end())
    return _read_json_values(file, skip=0) if first.strip() == "{" else _read_json_lines(file)


def _read_json_lines(file: TextFile) -> Iterator[Entry]:
    for number, line in enumerate(file.lines(), 1):
        line = line.strip("\ufeff\x1a \t\n")
        if line:
            try:
                yield number, _as_shallow_row(parse_json(line.removesuffix(",")))
            except UnusableRecord as problem:
                yield number, UnusableRecord(problem.cause, text=line)


def _read_json_values(file: TextFile, skip: int) -> Iterator[Entry]:
    """Stream the items of the array that opens `skip` characters in, or consecutive objects if `skip` is 0."""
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
        yield line, _as_shallow_row(value)
        line, at = line + buffer.count("\n", at, end), end


def _as_shallow_row(value: object) -> Row | UnusableRecord:
    """Convert a value with `as_row`, unless it is nested too deeply."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return as_row(value)
    return UnusableRecord(TOO_DEEP)


def read_prompt_lines(file: TextFile) -> Iterator[Entry]:
    """Yield a prompt for each text between separators, or else for each line up to the last non-blank one."""
    if SEPARATOR in file.peek():
        yield from ((line, {"text": text}) for line, text in read_documents(file))
        return
    last = 0
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield from ((blank, {"text": ""}) for blank in range(last + 1, number))
            yield number, {"text": line.rstrip("\n")}
            last = number
