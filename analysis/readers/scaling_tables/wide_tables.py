"""Tables whose sizes run across the page, turned into one row for each measurement."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.scaling_tables.headings import SPEEDS, as_speed, column_of
from hpcbench.analysis.readers.scaling_tables.numbers import Cell, parse_size, shown
from hpcbench.analysis.readers.scaling_tables.table_sizes import counts_in
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow


class LongTable(NamedTuple):
    heading: SheetRow
    rows: list[SheetRow]
    figures: str | None = None
    """The heading of the column that gathers the figures, where there is one."""


class _Across(NamedTuple):
    """The sizes in a heading."""

    indexes: list[int]
    heading: str
    corner: str = ""
    """The first cell, where it heads the rows and not the sizes."""
    measure: str = ""
    """What their headings say of the figures, as `img/s` in `4 GPUs img/s`."""


def to_long_table(
    first: SheetRow, body: Sequence[SheetRow], options: Options, *, is_first: bool
) -> LongTable | None:
    """None unless `first` is like `Nodes,1,2,4` or `Model,1 GPU,2 GPUs`."""
    across = _bare_sizes(first.cells, options, is_first) or _worded_sizes(first.cells)
    if not across:
        return None
    body = [row for row in body if len(row.cells) > 1]
    roles = {column_of(-1, shown(row.cells[0]), options).role for row in body}
    rows_are_measures = across.indexes[0] == 1 and roles & set(SPEEDS)
    if column_of(0, across.heading, options).role == "size" and not rows_are_measures:
        return _from_series(first, body, across)
    # Each row becomes a column, headed by its first cell.
    columns = list(zip_longest(first.cells, *(row.cells for row in body), fillvalue=""))
    rows = [SheetRow(first.line, list(columns[index])) for index in across.indexes]
    return LongTable(SheetRow(first.line, [across.heading, *columns[0][1:]]), rows)


def _bare_sizes(heading: Sequence[Cell], options: Options, is_first: bool) -> _Across | None:
    corner = shown(heading[0]).split("\\")[-1].strip()  # As in `model \ GPUs`.
    is_size = column_of(0, corner, options).role == "size"
    if len(heading) < 3 or not (is_size or is_first) or corner[:1].isdigit():
        return None
    indexes, counts = [], []
    for index, cell in enumerate(heading[1:], 1):
        count = parse_size(cell)
        if count:
            counts.append(count)
        if count or (is_size and re.fullmatch(r"\d+ ?[x×*] ?\d+", shown(cell))):
            indexes.append(index)
    if 2 * len(indexes) < len(heading) or counts != sorted(counts):
        return None
    return _Across(indexes, corner)


def _worded_sizes(heading: Sequence[Cell]) -> _Across | None:
    """From cells such as `1 GPU img/s` and `4 GPUs img/s`, which differ only in a count."""
    counts_by_words: dict[str, dict[int, dict[str, int]]] = {}
    for index, cell in enumerate(heading):
        counts, words = counts_in(cell)
        if counts:
            counts_by_words.setdefault(words, {})[index] = counts
    for words, by_index in counts_by_words.items():
        every = list(by_index.values())
        for unit in every[0]:
            varies = len({counts[unit] for counts in every if unit in counts}) > 1
            if varies and (not words or as_speed(0, words)):
                corner = "" if 0 in by_index else shown(heading[0])
                return _Across(list(by_index), unit, corner, words)
    return None


def _from_series(first: SheetRow, body: list[SheetRow], across: _Across) -> LongTable:
    """Each figure becomes a row, with its size and the labels of its series."""
    figures = across.measure or (across.corner if as_speed(0, across.corner) else "value")
    others = [index for index in range(len(first.cells)) if index not in across.indexes]
    labels = _cells(first, others)
    if 0 in others and across.corner in ("", figures):  # It does not say what the rows are.
        labels[0] = "series"
    rows = []
    for row in body:
        for index in across.indexes:
            cells = _cells(row, [index, *others])
            if cells[0] != "":
                rows.append(SheetRow(row.line, [first.cells[index], *cells]))
    return LongTable(SheetRow(first.line, [across.heading, figures, *labels]), rows, figures)


def _cells(row: SheetRow, indexes: Sequence[int]) -> list[Cell]:
    return [row.cells[index] if index < len(row.cells) else "" for index in indexes]
