"""Find the header of a table of cells, and turn the rows below it into records."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, count, dropwhile, islice, tee

from sprout_hf.data.records import Entry, normalise_key, with_names
from sprout_hf.errors import SproutError
from sprout_hf.tokenization.rows import Note, UnusableRecord

HEAD_ROWS = 60  # the header is looked for in this many rows
BLANK_ROW = "the row is blank"

Cells = list[str]


def read_table(
    name: str, rows: Iterable[tuple[int, Cells | UnusableRecord | Note]], known: Collection[str], keeps_blank_rows: bool
) -> Iterator[Entry]:
    """Find a table's header, and yield the rows below it as records. `known` holds column names that mark a header.

    With `keeps_blank_rows`, a blank row is yielded as `UnusableRecord`, except for empty lines at the file's end.
    """
    rows, ahead = tee(rows)
    non_blank = ((line, cells) for line, cells in ahead if not isinstance(cells, list) or filled(cells))
    head = list(islice(non_blank, HEAD_ROWS))
    del ahead, non_blank  # otherwise `tee` would buffer every row for them
    table = [cells if isinstance(cells, list) else [] for _, cells in head]
    if not any(table):
        yield from ((line, cells) for line, cells in head if not isinstance(cells, list))
        return
    index = find_header(table, known)
    header_line, header_cells = head[index]
    titles = list(map(normalise_key, table[index]))
    header = [title or f"unnamed_{number}" for number, title in enumerate(titles, 1)]
    repeated = [title for title, times in Counter(header).items() if times > 1]
    if repeated:
        raise SproutError(f"{name}, line {header_line}: the column {repeated[0]!r} appears twice; rename one of them")
    width = max(number for number, title in enumerate(titles, 1) if title)

    for line, cells in head[:index]:
        if not isinstance(cells, list):
            yield line, cells
        elif filled(cells) >= max(filled(titles), 2):
            yield line, UnusableRecord(f"it stands above the header in line {header_line}", text=", ".join(cells))
        else:
            yield line, Note(f"the title above the header in line {header_line} is not read")
    names = [written if title else name for written, title, name in zip(table[index], titles, header, strict=True)]

    def unusable(cause: str, cells: Cells) -> UnusableRecord:
        extra_names = (f"unnamed_{number}" for number in count(len(names) + 1))
        problem = UnusableRecord(cause)
        problem.written = dict(zip(chain(names, extra_names), cells, strict=False))
        return problem

    empty_lines: list[int] = []  # held back until another row shows that they do not end the file
    for line, cells in islice(dropwhile(lambda row: row[1] is not header_cells, rows), 1, None):
        is_blank = isinstance(cells, list) and not filled(cells)
        if is_blank and not keeps_blank_rows:
            continue
        if isinstance(cells, list) and is_blank and len(cells) < 2:
            empty_lines.append(line)
            continue
        yield from ((number, unusable(BLANK_ROW, [])) for number in empty_lines)
        empty_lines.clear()
        if not isinstance(cells, list):
            yield line, cells
        elif is_blank:
            yield line, unusable(BLANK_ROW, cells[: len(names)])
        elif filled(cells[len(header) :]) or len(cells) < width:
            yield line, unusable(f"{len(cells)} cells under a header of {len(header)}", cells)
        elif len(cells[width - 1]) < 80 and all(
            normalise_key(a) == b for a, b in zip(cells[::-1], titles[::-1], strict=False)
        ):
            yield line, unusable("the header again", cells)
        else:
            yield line, with_names(dict(zip(header, cells, strict=False)), names)


def find_header(rows: Sequence[Cells], known: Collection[str]) -> int:
    """Return the index of the header, which by default is the first row that is as wide as the table.

    Among the rows down to that one, the one with the most `known` names wins. If they have none, a later row may.
    """
    widths = [filled(cells) for cells in rows]
    # Rows of one cell are ignored as titles, unless they are the majority.
    min_width = 2 if sum(width > 1 for width in widths) >= widths.count(1) else 1
    usual = Counter(width for width in widths if width >= min_width).most_common(1)[0][0]
    counts = [count_known(cells, known) if width >= min_width else 0 for cells, width in zip(rows, widths, strict=True)]
    # A header may lack its first cell, because pandas leaves its index without a name.
    first = next(
        index for index, cells in enumerate(rows) if widths[index] >= usual - (cells[:1] == [""] and usual > 1)
    )
    if any(counts[: first + 1]):
        return max(range(first + 1), key=lambda index: counts[index])
    enough = min(2, len(known), usual)
    return next((index for index, known_names in enumerate(counts) if known_names >= enough), first)


def count_known(cells: Cells, known: Collection[str]) -> int:
    return len({name for cell in cells if len(cell) < 80 and (name := normalise_key(cell)) in known})


def filled(cells: Cells) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip("\x1a \t\xa0")) for cell in cells)
