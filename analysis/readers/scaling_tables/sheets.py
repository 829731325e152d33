"""Finding the tables in a text file or a workbook: their headings, rows and titles."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path

from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.scaling_tables import numbers, table_text
from hpcbench.analysis.readers.scaling_tables.headings import SPEEDS, Column, as_speed, column_of
from hpcbench.analysis.readers.scaling_tables.table_sizes import counts_in
from hpcbench.analysis.readers.scaling_tables.table_text import MAX_COLUMNS, Sheet, SheetRow
from hpcbench.analysis.readers.scaling_tables.wide_tables import to_long_table
from hpcbench.errors import InputError
from hpcbench.files import read_text
from hpcbench.text import listing, one_line, without_colours

MAX_BYTES = 8 * 2**20
MAX_ROWS = 100_000
MAX_WIDE_ROWS = 200
MAX_TABLES = 200
HEADING_WITHIN = 5_000
_MEASUREMENT = r"\W*(?!1,?000 )\d\S* ?\S+"
"""Such as `225 img/s`, which is no heading."""


def read_sheets(path: Path, options: Options) -> list[Sheet]:
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError("this kind of workbook cannot be read; save it as xlsx or CSV")
    finder = _Finder(options)
    if path.suffix.lower() in (".xlsx", ".xlsm") or zipfile.is_zipfile(path):
        found = [finder.find(rows, name) for name, rows in table_text.worksheets(path)]
    else:
        found = finder.in_text(without_colours(read_text(path, MAX_BYTES)))
    sheets = [sheet for sheet in found if sheet]
    if not sheets:
        raise InputError(f"no table found; {finder.nearest}")
    marks = set()
    for sheet in sheets:
        # Not settings: a version such as 2.1 says nothing of the writer's locale.
        for column in sheet.having(*SPEEDS, "remark", "result"):
            marks |= numbers.decimals_shown(row[column] for row in sheet.rows)
    for sheet in sheets if len(marks) == 1 else []:
        (sheet.decimal,) = marks
    # Of several tables, a flag chooses those that have the column it names.
    flags = bool(options.column) + bool(options.size_column)
    chosen = [sheet for sheet in sheets if sum(column.named for column in sheet.columns) >= flags]
    return chosen or sheets[:1]


def columns_of(heading: SheetRow, options: Options, below: Sequence[SheetRow] = ()) -> list[Column]:
    columns = []
    names = [numbers.shown(cell) for cell in heading.cells[:MAX_COLUMNS]]
    for index, name in enumerate(names):
        column = column_of(index, name, options)
        cells = [row[column] for row in below]
        if not name and any(re.match(r"\W*[^\W\d]", str(cell)) for cell in cells):
            column = column_of(index, f"column {index + 1}", options)
        elif name and name in names[:index]:  # So that a flag can name it.
            numbered = f"{name} #{names[: index + 1].count(name)}"
            column = column_of(index, numbered, options)
        # Cells such as `2,000 img/s` say more than a heading such as `Throughput`.
        if column.role in ("other", "figure") or (column.rate and not column.rate.work):
            column = _with_unit_of(cells, column)
        columns.append(column)
    return columns


def _with_unit_of(cells: Sequence[numbers.Cell], column: Column) -> Column:
    """The column as a time or a throughput, if the first unit among its cells is one's."""
    units = [numbers.split_unit(numbers.without_asides(cell))[2] for cell in cells]
    speed = as_speed(column.index, next(filter(None, units), ""))
    if speed is None or not (speed.rate or speed.unit_s):
        return column
    per_device = (speed.unit or column.unit) if speed.rate else ""
    return replace(speed, heading=column.heading, unit=per_device, named=column.named)


def lacking(columns: Sequence[Column], below: Sequence[SheetRow] = ()) -> list[str]:
    """The flags that it would take to read a table with these columns."""
    missing = []
    has_size_column = any(column.role in ("size", "per node", "cores each") for column in columns)
    counts_in_cells = (counts_in(row[column])[0] for row in below for column in columns)
    if not has_size_column and not any(counts_in_cells):
        missing.append("the size with --size-column")
    speeds = [column.heading for column in columns if column.role in SPEEDS]
    if all(re.fullmatch(_MEASUREMENT, heading) for heading in speeds):
        missing.append("the time or throughput with --column")
    return missing


def _names_a_speed(row: SheetRow) -> bool:
    words = (as_speed(0, str(cell)) or "per " in str(cell) for cell in row.cells)
    return not row.figures and any(words)


@dataclass
class _Finder:
    options: Options
    nearest: str = (
        "it needs a heading with a size (gpus, nodes, cores, cpus or ranks) and a time or "
        f"throughput, such as `gpus,time (s)`, in its first {HEADING_WITHIN:,} lines and above "
        "rows of numbers"
    )
    """What to say if nothing is found: at best, the heading that lacks least."""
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
            # Delimited text splits at spaces too, where its headings have them.
            is_delimited = delimiter.startswith(" ") and re.search(r"[^\d\s][,;|]\S", row.text)
            if len(row.cells) < 2 or is_delimited:
                continue
            body = top[position + 1 :]
            wide = to_long_table(row, body[:MAX_WIDE_ROWS], self.options, is_first=position == 0)
            if wide:
                options = replace(self.options, column=self.options.column or wide.figures)
                columns = self._columns([wide.heading], wide.rows[:5], "", options)
                if columns and len(body) > MAX_WIDE_ROWS:
                    raise InputError(f"has over {MAX_WIDE_ROWS} rows under sizes that go across")
                body = wide.rows
            else:
                lines = top[max(0, position - 1) : position + 1]
                columns = self._columns(lines, body[:5], delimiter, self.options)
            if columns:
                body += islice(rows, MAX_ROWS + 1)
                if len(body) > MAX_ROWS:
                    raise InputError(f"has over {MAX_ROWS:,} rows, which is the limit")
                title = " ".join([title, *(row.text for row in top[:position][-50:])])
                return Sheet(one_line(name, 60), title, columns, body, delimiter)
        return None

    def _columns(
        self, lines: list[SheetRow], below: list[SheetRow], delimiter: str, options: Options
    ) -> list[Column] | None:
        """Those that the last of `lines` heads, alone or as the units of the one above it."""
        row = lines[-1]
        below = [each for each in below if len(each.cells) > 1]
        if 2 * row.figures > len(row.cells) or not any(each.figures for each in below):
            return None
        if _names_a_speed(below[0]):  # This row is a title, or has its units under it.
            return None
        if delimiter.startswith(" "):  # Prose splits at spaces too, into any number of cells.
            below = [each for each in below if len(each.cells) == len(row.cells)]
        columns = columns_of(row, options, below)
        missing = lacking(columns, below)
        if below and not missing:
            return columns
        if len(lines[0].cells) > 1 and len(lines) > 1 and _names_a_speed(row):
            pairs = zip_longest(lines[0].cells, row.cells, fillvalue="")
            joined = SheetRow(lines[0].line, [f"{name} {unit}".strip() for name, unit in pairs])
            return self._columns([joined], below, delimiter, options)
        is_grid = delimiter != " " and below and len(below[0].cells) == len(row.cells)
        if is_grid and not row.figures:
            self._keep_if_nearest(row, columns, missing)
        return None

    def _keep_if_nearest(self, row: SheetRow, columns: list[Column], missing: list[str]) -> None:
        """Remember a heading that lacks less than any before it, for the error message."""
        if len(missing) < self._lacking:
            names = [f"`{column.heading[:40]}`" for column in columns if column.heading]
            headings = listing(names, 20)
            self.nearest = f"line {row.line} has {headings}: name {' and '.join(missing)}"
            self._lacking = len(missing)
