"""Open a text file however it was saved: gzipped, with any line ending, in Unicode or a spreadsheet's code page."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import chardet

from sprout_hf.data.records import MAX_RECORD_CHARS
from sprout_hf.errors import SproutError

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs", "mac-roman"),
)
MAX_EXPANSION = 400
_SAMPLE_BYTES = 1 << 15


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


class _BoundedGzip(gzip.GzipFile):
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
    """The file as it is stored, and its content with any gzip undone."""
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        yield raw, cast(IO[bytes], _BoundedGzip(fileobj=raw)) if zipped else raw


def encoding_of(path: Path) -> str:
    with open_bytes(path) as (_, content):
        start = content.read(_SAMPLE_BYTES)
        content.seek(0)
        chunks = iter(lambda: content.read(_SAMPLE_BYTES), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii()), start)  # ASCII fits every code page
    if encoding := chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]:
        return encoding
    raise SproutError(f"{path} is not a text file; if it is one, name its encoding with --encoding")


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextFile]:
    """Bytes that do not decode become lone surrogates, so that only their own record is dropped."""
    encoding = "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding
    with open_bytes(path) as (raw, content), io.TextIOWrapper(content, encoding, errors="surrogateescape") as text:
        yield TextFile(path, raw, text)
