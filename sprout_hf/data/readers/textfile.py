"""Open a text file however it was saved: gzipped, with any line ending, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sprout_hf.data.records import MAX_RECORD_CHARS
from sprout_hf.errors import SproutError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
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
        start = self.text.read(size)
        self.text.seek(0)
        return start


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """The file as it is stored, and its content with any gzip undone."""
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        yield raw, gzip.GzipFile(fileobj=raw) if zipped else raw


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """Bytes that do not decode become lone surrogates, so that only their own record is dropped."""
    with open_bytes(path) as (raw, content):
        encoding = _detect_encoding(path, content)
        content.seek(0)
        with io.TextIOWrapper(content, encoding, errors="surrogateescape") as text:
            yield TextFile(path, raw, text)


def _detect_encoding(path: Path, content: IO[bytes]) -> str:
    chunk = content.read(1 << 20)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if chunk.startswith(mark):
            return encoding
    even, odd = chunk[0::2].count(0), chunk[1::2].count(0)
    if max(even, odd) > len(chunk) / 10 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    if chunk.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SproutError(f"{path} is a workbook or an archive; save its table as CSV")
    if even + odd > len(chunk) / 1000 + 1:
        raise SproutError(f"{path} is not a text file")
    # The first stretch with anything beyond ASCII decides. Windows-1252 almost never forms a UTF-8 sequence.
    while chunk and chunk.isascii():
        chunk = content.read(1 << 20)
    chunk += content.read(1 << 16)
    stray = len(_STRAY_BYTE.findall(chunk.decode("utf-8", "surrogateescape")))
    return "cp1252" if stray > 4 * len(_UTF8_SEQUENCE.findall(chunk)) else "utf-8"
