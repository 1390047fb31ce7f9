"""Rows of cells to records: where the header is, and which rows fit under it. Cells stay text."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, count, dropwhile, islice, tee

from sprout_hf.data.records import Entry, Note, Unusable, normal_key, with_names
from sprout_hf.errors import SproutError

HEAD_ROWS = 60  # looked at to find the header

Cells = list[str]


def read_rows(
    name: str, rows: Iterable[tuple[int, Cells | Unusable | Note]], known: Collection[str], keeps_blank_rows: bool
) -> Iterator[Entry]:
    """With `keeps_blank_rows`, a blank row below the header is a record too, unless it is an empty last line."""
    rows, ahead = tee(rows)
    head = list(islice((own for own in ahead if not isinstance(own[1], list) or filled(own[1])), HEAD_ROWS))
    del ahead  # or `tee` would keep every row for it
    table = [cells if isinstance(cells, list) else [] for _, cells in head]
    if not any(table):
        yield from ((line, cells) for line, cells in head if not isinstance(cells, list))
        return
    index = find_header(table, known)
    titles = list(map(normal_key, table[index]))
    header = [title or f"unnamed_{number}" for number, title in enumerate(titles, 1)]
    if repeated := [title for title, times in Counter(header).items() if times > 1]:
        raise SproutError(f"{name}, line {head[index][0]}: the column {repeated[0]!r} appears twice")
    width = max(number for number, title in enumerate(titles, 1) if title)

    for line, cells in head[:index]:
        if not isinstance(cells, list):
            yield line, cells
        elif filled(cells) >= max(filled(titles), 2):
            yield line, Unusable(f"it stands above the header in line {head[index][0]}", text=", ".join(cells))
        else:
            yield line, Note(f"the title above the header in line {head[index][0]} is not read")
    names = [written if title else name for written, title, name in zip(table[index], titles, header, strict=True)]

    def unusable(cause: str, cells: Cells) -> Unusable:
        problem, beyond = Unusable(cause), (f"unnamed_{number}" for number in count(len(names) + 1))
        problem.written = dict(zip(chain(names, beyond), cells, strict=False))
        return problem

    empty_lines: list[int] = []
    for line, cells in islice(dropwhile(lambda own: own[1] is not head[index][1], rows), 1, None):
        is_blank = isinstance(cells, list) and not filled(cells)
        if is_blank and not keeps_blank_rows:
            continue
        if isinstance(cells, list) and is_blank and len(cells) < 2:
            empty_lines.append(line)
            continue
        yield from ((number, unusable("the row is blank", [])) for number in empty_lines)
        empty_lines.clear()
        if not isinstance(cells, list):
            yield line, cells
        elif is_blank:
            yield line, unusable("the row is blank", cells[: len(names)])
        elif filled(cells[len(header) :]) or len(cells) < width:
            yield line, unusable(f"{len(cells)} cells under a header of {len(header)}", cells)
        elif len(cells[width - 1]) < 80 and all(
            normal_key(a) == b for a, b in zip(cells[::-1], titles[::-1], strict=False)
        ):
            yield line, unusable("the header again", cells)
        else:
            yield line, with_names(dict(zip(header, cells, strict=False)), names)


def find_header(rows: Sequence[Cells], known: Collection[str]) -> int:
    """The first row that is as wide as the table. Only if that names nothing known can a later one be meant."""
    widths = [filled(cells) for cells in rows]
    several = sum(width > 1 for width in widths) >= sum(width == 1 for width in widths)
    usual = Counter(width for width in widths if width > several).most_common(1)[0][0]
    counts = [count_known(cells, known) if width > several else 0 for cells, width in zip(rows, widths, strict=True)]
    # pandas leaves its index without a name.
    first = next(
        index for index, cells in enumerate(rows) if widths[index] >= usual - (cells[:1] == [""] and usual > 1)
    )
    if any(counts[: first + 1]):
        return max(range(first + 1), key=lambda index: counts[index])
    enough = min(2, len(known), usual)
    return next((index for index, found in enumerate(counts) if found >= enough), first)


def count_known(cells: Cells, known: Collection[str]) -> int:
    return len({name for cell in cells if len(cell) < 80 and (name := normal_key(cell)) in known})


def filled(cells: Cells) -> int:
    return sum(bool(cell.strip("\x1a \t\xa0")) for cell in cells)
