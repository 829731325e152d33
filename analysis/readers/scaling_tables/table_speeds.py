"""A table's times or throughputs: which column holds them, and how its cells read."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean

from hpcbench.analysis.measurements import usable
from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.readers.scaling_tables import numbers
from hpcbench.analysis.readers.scaling_tables.headings import SPEEDS, Column, as_speed
from hpcbench.analysis.readers.scaling_tables.table_sizes import Sizes
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.text import listing
from hpcbench.units import Decimal

_PER_STEP = r"(?<=[a-z]) ?/ ?(?:it|iter|step|batch|epoch)$"
_WORK = (
    r"sample|token|\bim(?:g|age)|example|\bseq|sentence|word|frame|\bfps|flop|\bns/|step|\bit|"
    r"batch|throughput"
)
_SIDE_WORK = (
    r"\b(?:read\w*|writ\w*|i ?o|disk|storage|\w*load\w*|data|net\w*|comm\w*|\w*reduce|bus\w*|"
    r"bandwidth|mem\w*|checkpoint\w*|ckpt|preproc\w*|[kmgt]i?b(?:it|yte)?s? per|bytes)\b"
)
_PREFERRED: list[Callable[[Column], object]] = [
    lambda column: not re.search(r"\b(?:eval\w*|val|valid\w*|test)\b", column.words),
    lambda column: _counts_the_work(column),
    lambda column: not (_counts_the_work(column) and column.rate and column.rate.counts_steps),
    lambda column: "flop" not in column.words,
    lambda column: not (_counts_the_work(column) and column.unit),
]
"""What a column is chosen for over others, from the weightiest down."""
_ALIKE = 1.03
"""Two columns whose ratio varies by less than this tell the same story."""


class Speeds:
    """Settles the column that is analysed, and its decimal mark."""

    def __init__(self, sizes: Sizes, rows: Sequence[SheetRow], decimal: Decimal | None) -> None:
        self.sizes, self.rows = sizes, rows
        self.column, *rivals = self._candidates()
        heading = self.column.heading
        if self.column.role == "figure":
            raise AmbiguousError(
                f"`{heading}` may be a time or a throughput; give --column '{heading}=time (s)' "
                f"or --column '{heading}=samples/s'"
            )
        self.decimal = decimal or self._decimal_mark()
        if not all(map(self._agrees, rivals)):
            headings = listing([f"`{c.heading}`" for c in sizes.sheet.having(*SPEEDS)], 10)
            raise AmbiguousError(f"has {headings}; choose one with --column")

    def of(self, row: SheetRow, column: Column | None = None) -> float | None:
        """Its figure in the chosen column or another: seconds, or a rate as written."""
        column = column or self.column
        cell = numbers.without_asides(row[column])
        if column.role == "time":
            if isinstance(cell, str):
                cell = re.sub(_PER_STEP, "", cell)
            return usable(numbers.parse_time(cell, self.decimal, column.unit_s))
        digits, multiple, unit = numbers.split_unit(cell)
        value = numbers.parse_number(digits, self.decimal)
        if value is None or (unit and not _is_unit_of(column, unit)):
            return None
        if multiple == 1:  # a cell's own, as in `12k`, goes over the heading's
            multiple = column.multiple
        return usable(value * multiple)

    def growth(self, rows: Sequence[SheetRow]) -> float | None:
        """The power of the size that the figures grow with. It checks a reading, and picks none."""
        by_size: dict[int, list[float]] = {}
        for row in rows:
            figure = self.of(row)
            if figure:
                by_size.setdefault(self.sizes.of(row) or 1, []).append(figure)
        if len(by_size) < 2:
            return None
        smallest, largest = min(by_size), max(by_size)
        growth = fmean(by_size[largest]) / fmean(by_size[smallest])
        return math.log(growth) / math.log(largest / smallest)

    def _candidates(self) -> list[Column]:
        """The columns with an equal claim to be analysed, tokens first."""
        columns = _preferring(self.sizes.sheet.having(*SPEEDS), lambda column: column.named)
        columns = _preferring(columns, lambda c: any(row[c] != "" for row in self.rows))
        for test in _PREFERRED:
            columns = _preferring(columns, test)
        return sorted(columns, key=lambda c: not (c.rate and c.rate.work == "tokens"))

    def _agrees(self, other: Column) -> bool:
        """Whether `other` is the chosen throughput in another unit, as samples are of tokens."""
        mine, theirs = self.column.rate, other.rate
        if not (mine and theirs and mine.work and theirs.work) or mine.work == theirs.work:
            return False
        pairs = [(self.of(row), self.of(row, other)) for row in self.rows]
        ratios = [one / two for one, two in pairs if one and two]
        return len(ratios) > 1 and max(ratios) <= _ALIKE * min(ratios)

    def _decimal_mark(self) -> Decimal:
        """That which the column shows, or else the whole document."""
        sheet = self.sizes.sheet
        shown = numbers.decimals_shown(row[self.column] for row in self.rows)
        if len(shown) > 1:
            raise AmbiguousError(
                f"`{self.column.heading}` has both decimal points and decimal commas; "
                "use one kind, or give --decimal point or --decimal comma"
            )
        decimal = shown.pop() if shown else sheet.decimal
        if decimal:
            return decimal
        # Semicolons come from locales that group thousands with a point.
        doubtful = ",." if sheet.delimiter == ";" else ","
        for row in self.rows:
            mark = numbers.ambiguous_mark(row[self.column])
            if mark and mark in doubtful:
                fraction, thousands = ("comma", "point") if mark == "," else ("point", "comma")
                raise AmbiguousError(
                    f"{row.file or f'line {row.line}'}: {row[self.column]} can be read in two "
                    f"ways; give --decimal {fraction} if `{mark}` starts the decimals, or "
                    f"--decimal {thousands} if it groups thousands"
                )
        return "point"


def _counts_the_work(column: Column) -> bool:
    """Whether it is plainly the job's own throughput, which a disk's or a link's speed is not."""
    if column.rate is None or re.search(_SIDE_WORK, column.words):
        return False
    return bool(re.search(_WORK, f"{column.rate.label.lower()} {column.words}"))


def _is_unit_of(column: Column, unit: str) -> bool:
    """Whether a unit that is written in a cell is the column's own."""
    if column.rate and unit == column.rate.label:
        return True
    written = as_speed(0, unit)
    return written is not None and written.rate == column.rate and written.unit in ("", column.unit)


def _preferring(columns: list[Column], test: Callable[[Column], object]) -> list[Column]:
    """Those that pass the test, or all if none does."""
    return [column for column in columns if test(column)] or columns
