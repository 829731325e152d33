"""Tables whose sizes or repeats run across the page, turned into one row for each measurement."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.scaling_tables.headings import SPEEDS, as_speed, classify, with_flags
from hpcbench.analysis.readers.scaling_tables.numbers import Cell, parse_size, shown
from hpcbench.analysis.readers.scaling_tables.table_sizes import counts_in
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow

_REPEAT = re.compile(r"(?i)(?<![a-z])(run|trial|rep|repeat|repetition)[ _#-]*\d{1,3}(?!\d)")


class LongTable(NamedTuple):
    rows: list[SheetRow]
    """The first is the heading."""
    figures: str | None = None
    """The heading of the column that gathers the figures, where there is one."""


def to_long_table(
    rows: Sequence[SheetRow], options: Options, *, is_first: bool
) -> LongTable | None:
    """None unless the first of `rows` is like `Nodes,1,2,4`, `Model,1 GPU,2 GPUs` or has runs."""
    heading = rows[0].cells
    if len(heading) < 2:
        return None
    across = _bare_sizes(heading, options, is_first) or _worded_sizes(heading)
    if across:
        return _from_sizes(rows, across, options)
    return _from_repeats(rows, options)


class _Across(NamedTuple):
    """The sizes in a heading."""

    sizes: dict[int, Cell]
    """By the index of their column."""
    heading: str
    in_corner: bool
    """Whether the first cell is that heading, and not the rows'."""
    measure: str = ""
    """What their headings say of the figures, as `img/s` in `4 GPUs img/s`."""


def _role(cell: Cell, options: Options) -> str:
    return with_flags(classify(0, shown(cell)), options).role


def _bare_sizes(heading: Sequence[Cell], options: Options, is_first: bool) -> _Across | None:
    corner = shown(heading[0]).split("\\")[-1].strip()  # As in `model \ GPUs`.
    column = with_flags(classify(0, corner), options)
    may_head_sizes = column.role == "size" or (is_first and not corner[:1].isdigit())
    if len(heading) < 3 or not may_head_sizes:
        return None
    sizes = {}
    counts = []
    for index, cell in enumerate(heading[1:], 1):
        count = parse_size(cell)
        is_product = column.unit and re.fullmatch(r"\d+ ?[x×*] ?\d+", shown(cell))
        if count:
            counts.append(count)
        if count or is_product:
            sizes[index] = cell
    if 2 * len(sizes) < len(heading) or counts != sorted(counts):
        return None
    return _Across(sizes, corner, in_corner=True)


def _worded_sizes(heading: Sequence[Cell]) -> _Across | None:
    """From cells such as `1 GPU img/s` and `4 GPUs img/s`, which differ only in a count."""
    counts_by_words: dict[str, dict[int, dict[str, int]]] = {}
    for index, cell in enumerate(heading):
        counts, words = counts_in(cell)
        if counts:
            counts_by_words.setdefault(words, {})[index] = counts
    for words, by_index in counts_by_words.items():
        unit = _varying_unit(list(by_index.values()))
        if unit and (not words or as_speed(0, words)):
            sizes = {index: heading[index] for index in by_index}
            return _Across(sizes, unit, in_corner=False, measure=words)
    return None


def _varying_unit(counts: list[dict[str, int]]) -> str | None:
    for unit in counts[0]:
        if len({each[unit] for each in counts if unit in each}) > 1:
            return unit
    return None


def _from_sizes(rows: Sequence[SheetRow], across: _Across, options: Options) -> LongTable:
    """Each row is another measure of one series, such as its time, or else a series of its own."""
    first, *body = [row for row in rows if len(row.cells) > 1]
    if _role(across.heading, options) != "size":
        return _transposed(first, body, across)
    has_one_label = min(across.sizes) == 1
    if has_one_label and any(_role(row.cells[0], options) in SPEEDS for row in body):
        return _transposed(first, body, across)
    return _from_series(first, body, across)


def _transposed(first: SheetRow, body: list[SheetRow], across: _Across) -> LongTable:
    """Each row becomes a column, headed by its first cell."""
    columns = list(zip_longest(first.cells, *(row.cells for row in body), fillvalue=""))
    heading = (across.heading, *columns[0][1:])
    turned = [heading, *(columns[index] for index in across.sizes)]
    return LongTable([SheetRow(first.line, list(cells)) for cells in turned])


def _from_series(first: SheetRow, body: list[SheetRow], across: _Across) -> LongTable:
    """Each figure becomes a row, with its size and the labels of its series."""
    corner = "" if across.in_corner or 0 in across.sizes else shown(first.cells[0])
    figures = across.measure or (corner if as_speed(0, corner) else "value")
    others = [index for index in range(len(first.cells)) if index not in across.sizes]
    labels = _cells(first, others)
    if 0 in others and corner in ("", figures):  # The corner does not say what the rows are.
        labels[0] = "series"
    long = [SheetRow(first.line, [across.heading, figures, *labels])]
    for row in body:
        for index, size in across.sizes.items():
            if _cells(row, [index]) != [""]:
                long.append(SheetRow(row.line, [size, *_cells(row, [index, *others])]))
    return LongTable(long, figures)


def _from_repeats(rows: Sequence[SheetRow], options: Options) -> LongTable | None:
    """From columns such as `Run 1 (s)` and `Run 2 (s)`."""
    first, *body = rows
    names = [shown(cell) for cell in first.cells]
    runs = [index for index, name in enumerate(names) if _REPEAT.search(name)]
    unnumbered = {_REPEAT.sub(r"\1", names[index]) for index in runs}
    if len(runs) < 2 or len(unnumbered) > 1:
        return None
    figures = unnumbered.pop()
    if _role(figures, options) not in SPEEDS and any(_role(n, options) in SPEEDS for n in names):
        return None  # Their mean says what was measured, and they do not.
    if options.column and not with_flags(classify(0, figures), options).named:
        return None
    others = [index for index in range(len(names)) if index not in runs]
    long = [SheetRow(first.line, [*_cells(first, others), figures])]
    for row in body:
        for index in runs:
            if _cells(row, [index]) != [""]:
                long.append(SheetRow(row.line, _cells(row, [*others, index])))
    return LongTable(long, figures)


def _cells(row: SheetRow, indexes: Sequence[int]) -> list[Cell]:
    return [row.cells[index] if index < len(row.cells) else "" for index in indexes]
