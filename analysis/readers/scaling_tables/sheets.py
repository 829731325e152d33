"""Finding the tables in a text file or a workbook: their headings, rows and titles."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path

from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.scaling_tables import table_text
from hpcbench.analysis.readers.scaling_tables.headings import (
    SPEEDS,
    Column,
    as_speed,
    classify,
    with_flags,
)
from hpcbench.analysis.readers.scaling_tables.numbers import (
    is_measurement,
    shown,
    split_unit,
    without_asides,
)
from hpcbench.analysis.readers.scaling_tables.table_sizes import counts_in
from hpcbench.analysis.readers.scaling_tables.table_text import MAX_COLUMNS, SheetRow
from hpcbench.analysis.readers.scaling_tables.wide_tables import to_long_table
from hpcbench.errors import InputError
from hpcbench.files import read_text
from hpcbench.text import listing, one_line

MAX_BYTES = 8 * 2**20
MAX_ROWS = 100_000
MAX_WIDE_ROWS = 200
MAX_TABLES = 200
HEADING_WITHIN = 5_000


@dataclass(frozen=True)
class Sheet:
    """One table."""

    name: str
    """The worksheet's or the section's name, if any."""
    title: str
    columns: list[Column]
    rows: list[SheetRow]
    delimiter: str = ""


def read_sheets(path: Path, options: Options) -> list[Sheet]:
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError("this kind of workbook cannot be read; save it as xlsx or CSV")
    finder = _Finder(options)
    if path.suffix.lower() in (".xlsx", ".xlsm") or zipfile.is_zipfile(path):
        found = [finder.find(rows, name) for name, rows in table_text.worksheets(path)]
    else:
        found = finder.in_text(read_text(path, MAX_BYTES))
    sheets = [sheet for sheet in found if sheet]
    if not sheets:
        raise InputError(f"no table found; {finder.nearest}")
    # Of several tables, a flag chooses those that have the column it names.
    flags = bool(options.column) + bool(options.size_column)
    chosen = [sheet for sheet in sheets if sum(column.named for column in sheet.columns) >= flags]
    return chosen or sheets[:1]


def heading_of(
    row: SheetRow, options: Options, below: Sequence[SheetRow] = ()
) -> list[Column] | None:
    """The row's columns, if it and the rows below give a size and a speed."""
    if len(row.cells) < 2:
        return None
    columns = _columns(row, options, below)
    return None if _missing(columns, below) else columns


def _columns(row: SheetRow, options: Options, below: Sequence[SheetRow]) -> list[Column]:
    columns = []
    seen: Counter[str] = Counter()
    for index, cell in enumerate(row.cells[:MAX_COLUMNS]):
        heading = shown(cell)
        column = classify(index, heading)
        seen[heading] += 1
        if heading and seen[heading] > 1:  # So that a flag can name it.
            column = replace(column, heading=f"{heading} #{seen[heading]}")
        column = with_flags(column, options)
        # Cells such as `2,000 img/s` say more than a heading such as `Throughput`.
        if column.role in ("other", "figure") or (column.rate and not column.rate.work):
            column = _with_unit_of_cells(column, below)
        columns.append(column)
    return columns


def _with_unit_of_cells(column: Column, rows: Sequence[SheetRow]) -> Column:
    """The column as a time or a throughput, if the first unit among its cells is one's."""
    units = [split_unit(without_asides(row[column]))[2] for row in rows]
    speed = as_speed(column.index, next(filter(None, units), ""))
    if speed is None or not (speed.rate or speed.unit_s):
        return column
    per_device = ""
    if speed.rate:
        per_device = speed.unit or column.unit
    return replace(speed, heading=column.heading, unit=per_device, named=column.named)


def _missing(columns: Sequence[Column], below: Sequence[SheetRow]) -> list[str]:
    """The flags that it would take to read a table with these columns."""
    missing = []
    has_size_column = any(column.role in ("size", "cores each") for column in columns)
    counts_in_cells = (counts_in(row[column])[0] for row in below for column in columns)
    if not has_size_column and not any(counts_in_cells):
        missing.append("the size with --size-column")
    speeds = [column.heading for column in columns if column.role in SPEEDS]
    if all(is_measurement(heading) for heading in speeds):  # `225 img/s` is no heading
        missing.append("the time or throughput with --column")
    return missing


@dataclass
class _Finder:
    options: Options
    nearest: str = (
        "it needs a heading with a size (gpus, nodes, cores, cpus or ranks) and a time or "
        f"throughput, such as `gpus,time (s)`, in its first {HEADING_WITHIN:,} lines and above "
        "rows of numbers"
    )
    """What to say if nothing is found."""
    _lacking: int = 3

    def in_text(self, text: str) -> list[Sheet | None]:
        tables = list(islice(table_text.markdown_tables(text), MAX_TABLES + 1))
        if len(tables) > MAX_TABLES:
            raise InputError(f"has over {MAX_TABLES} tables, which is the limit")
        if tables:
            return [self.find(rows, name, "|", title) for name, title, rows in tables]
        for delimiter in table_text.DELIMITERS:
            if delimiter in text or delimiter == "|":  # which also stands for box-drawing lines
                sheet = self.find(table_text.split(text, delimiter), delimiter=delimiter)
                if sheet:
                    return [sheet]
        return []

    def find(
        self, rows: Iterator[SheetRow], name: str = "", delimiter: str = "", title: str = ""
    ) -> Sheet | None:
        top = list(islice(rows, HEADING_WITHIN))
        for position, row in enumerate(top):
            if delimiter.startswith(" ") and re.search(r"[^\d\s][,;|]\S", row.text):
                continue  # Delimited text, whose headings have spaces in them.
            start = top[position : position + MAX_WIDE_ROWS + 2]
            wide = to_long_table(start, self.options, is_first=position == 0)
            if wide:
                options = replace(self.options, column=self.options.column or wide.figures)
                found = self._starting(wide.rows[:6], "", options)
                if found and len(start) > MAX_WIDE_ROWS + 1:
                    raise InputError(
                        f"has over {MAX_WIDE_ROWS:,} rows under sizes or runs that go across the "
                        "page, which is the limit"
                    )
            else:
                found = self._starting(start[:6], delimiter, self.options)
            if found:
                columns, skip = found
                body = (wide.rows if wide else top[position:])[1 + skip :]
                body += islice(rows, MAX_ROWS + 1)
                if len(body) > MAX_ROWS:
                    raise InputError(f"has over {MAX_ROWS:,} rows, which is the limit")
                title = " ".join([title, *(row.text for row in top[:position][-50:])])
                return Sheet(one_line(name, 60), title, columns, body, delimiter)
        return None

    def _starting(
        self, rows: Sequence[SheetRow], delimiter: str, options: Options
    ) -> tuple[list[Column], int] | None:
        """The columns if the first row heads a table, and how many rows of units lie under it."""
        row, *below = rows
        numeric = sum(shown(without_asides(cell))[:1].isdigit() for cell in row.cells)
        if not below or len(row.cells) < 2 or 2 * numeric > len(row.cells):
            return None
        skip = 0
        if not re.search(r"\d", below[0].text):
            if heading_of(below[0], options, below[1:]):
                return None  # A title can look like a heading.
            with_units = _joined_with_units(row, below[0])
            if with_units and heading_of(with_units, options, below[1:]):
                row, skip = with_units, 1
        filled = _rows_of_figures(row, below, delimiter)
        if not filled:
            return None
        columns = _columns(row, options, filled)
        missing = _missing(columns, filled)
        if missing:
            is_grid = delimiter != " " and len(filled[0].cells) == len(row.cells)
            if is_grid and not numeric:
                self._note_near_miss(row, columns, missing)
            return None
        # Of several rows that could be the heading, the one nearest to the figures is.
        down_to_figures = below[skip : below.index(filled[0]) + 1]
        if any(heading_of(each, options) for each in down_to_figures):
            return None
        return columns, skip

    def _note_near_miss(self, row: SheetRow, columns: list[Column], missing: list[str]) -> None:
        """Keep the heading that lacks least, to name it if no table is found."""
        if len(missing) < self._lacking:
            headings = listing([f"`{c.heading[:40]}`" for c in columns if c.heading], 20)
            self.nearest = f"line {row.line} has {headings}: name {' and '.join(missing)}"
            self._lacking = len(missing)


def _joined_with_units(heading: SheetRow, units: SheetRow) -> SheetRow | None:
    """One heading from a row of names and the row of units under it."""
    if len(units.cells) < 2:
        return None
    pairs = zip_longest(heading.cells, units.cells, fillvalue="")
    return SheetRow(heading.line, [f"{name} {unit}".strip() for name, unit in pairs])


def _rows_of_figures(heading: SheetRow, below: list[SheetRow], delimiter: str) -> list[SheetRow]:
    rows = [row for row in below if len(row.cells) > 1 and re.search(r"\d", row.text)]
    if delimiter.startswith(" "):  # Prose splits at spaces too, into any number of cells.
        return [row for row in rows if len(row.cells) == len(heading.cells)]
    return rows
