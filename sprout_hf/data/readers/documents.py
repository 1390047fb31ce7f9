"""Stream the documents of a text file, which have `<|endoftext|>` between them."""

import re
from collections.abc import Iterator

from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import MAX_RECORD_CHARS

SEPARATOR = "<|endoftext|>"
ANYWHERE = re.compile(re.escape(SEPARATOR))


def read_documents(file: TextFile, separator: re.Pattern[str] = ANYWHERE) -> Iterator[tuple[int, str]]:
    line, rest, separated = 1, "", False
    while True:
        chunk = file.text.read(1 << 18)
        *pieces, rest = separator.split(rest + (chunk or "\n"))
        for piece in pieces if chunk else [*pieces, rest]:
            if text := piece.strip().strip("\ufeff\x1a").strip():
                start = piece.index(text[0])
                # White space around a separator belongs to it, but a whole file keeps its first indentation.
                indentation = "" if pieces or separated else piece[:start].rpartition("\n")[2]
                yield line + piece.count("\n", 0, start), indentation + text
            line += piece.count("\n")
        separated = separated or bool(pieces)
        if not chunk:
            return
        if len(rest) > MAX_RECORD_CHARS:
            raise file.too_long(line)
