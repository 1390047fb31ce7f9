"""Stream the rows of CSV and TSV files, finding the delimiter and the header. Cells stay text."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from sprout_hf.data.readers.textfile import TextFile
from sprout_hf.data.records import MAX_RECORD_CHARS, Row, Unusable, normal_key
from sprout_hf.errors import SproutError

_ROWS_ABOVE_HEADER = 30


def read_table(file: TextFile, known_columns: Collection[str]) -> Iterator[tuple[int, Row | Unusable]]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    delimiter, header_index = _find_header(file, known_columns)
    lines = file.lines()
    titles = csv.reader(lines, delimiter=delimiter)
    header = [normal_key(cell) for cell in next(islice(titles, header_index, None), [])]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise SproutError(f"{file.path}, line {titles.line_num}: the column {repeated[0]!r} appears twice")
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)

    raw: list[str] = []  # the lines of the current row
    kept_lines = (raw.append(line) or line for line in lines)  # type: ignore[func-returns-value]
    reader = csv.reader(kept_lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    while True:
        raw.clear()
        line = titles.line_num + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise file.too_long(line) from error
            cells = raw[0].rstrip("\n").split("\t")
            if delimiter != "\t" or len(raw) > 1:  # TSV is often written with no quoting at all
                yield line, Unusable(f"broken quoting in lines {line}-{line + len(raw) - 1}: {error}")
                continue
        if not any(cell.strip("\x1a \t\xa0") for cell in cells):
            continue
        if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < width:
            yield line, Unusable(f"{len(cells)} cells under a header of {len(header)}")
        elif cells[0].strip()[:40].lower().startswith(header[0][:1]) and list(map(normal_key, cells)) == header:
            yield line, Unusable("the header again")
        else:
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(file: TextFile, known_columns: Collection[str]) -> tuple[str, int]:
    """The delimiter and row with the most known column names, else with the most cells that read like names."""
    start = file.peek()
    best, found = (0, 0), (",", 0)
    for delimiter in "\t,;|" if ".tsv" in file.path.suffixes else ",;\t|":
        with suppress(csv.Error):
            rows = csv.reader(io.StringIO(start), delimiter=delimiter)
            for index, cells in enumerate(islice(rows, _ROWS_ABOVE_HEADER)):
                names = {normal_key(cell) for cell in cells if 0 < len(cell.strip()) < 40}
                known = sum(name in known_columns for name in names)
                if (score := (known, 0 if known else min(len(names), 2))) > best:
                    best, found = score, (delimiter, index)
    return found
