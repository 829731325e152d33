"""A table's times or throughputs: which column holds them, and how its cells read."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from hpcbench.analysis.measurements import Rate, usable
from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.readers.scaling_tables import numbers
from hpcbench.analysis.readers.scaling_tables.headings import SPEEDS, Column, as_speed
from hpcbench.analysis.readers.scaling_tables.table_sizes import Sizes
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.spec import Scaling
from hpcbench.text import listing
from hpcbench.units import Decimal

_FLOPS = r"(?i)flop"
_PER_STEP = r"(?<=[a-z]) ?/ ?(?:it|iter|step|batch|epoch)$"
_SECOND_BEST: list[Callable[[Column], object]] = [
    lambda column: re.search(r"\b(?:eval\w*|val|valid\w*|test)\b", column.words),
    lambda column: column.role == "time",
    lambda column: column.rate and column.rate.counts_steps,
    lambda column: re.search(_FLOPS, column.heading),
    lambda column: column.unit,
]
"""What passes a column over while there is another, from the weightiest down."""
_AVERAGES = {"mean", "avg", "average", "median"}
_EXTREMES = {"min", "max", "minimum", "maximum", "best", "worst", "p90", "p95", "p99"}
_ALIKE = 1.03
"""Two columns whose ratio varies by less than this tell the same story."""


@dataclass
class Speeds:
    """Settles the column that is analysed, and the table's decimal mark."""

    sizes: Sizes
    rows: Sequence[SheetRow]
    given_decimal: Decimal | None
    delimiter: str

    def __post_init__(self) -> None:
        for column in self.sizes.having(*SPEEDS):
            for row in self.sizes.rows:
                row.derived[column.index] = numbers.without_asides(row[column])
        self.column, *rivals = self._candidates()
        self.decimal = self.given_decimal or self._decimal_mark()
        if not all(map(self._agrees, rivals)):
            headings = listing([f"`{c.heading}`" for c in self.sizes.having(*SPEEDS)], 10)
            raise AmbiguousError(f"has {headings}; choose one with --column")

    def of(self, row: SheetRow, column: Column | None = None) -> float | None:
        """Its figure in the chosen column or another: seconds, or a rate as written."""
        column = column or self.column
        if column.role == "time":
            cell = row[column]
            if not isinstance(cell, float):
                cell = re.sub(_PER_STEP, "", cell)
            return usable(numbers.parse_time(cell, self.decimal, column.unit_s))
        digits, multiple, unit = numbers.split_unit(row[column])
        if unit and not _is_unit_of(column, unit):
            return None
        value = numbers.parse_number(digits, self.decimal)
        if value is None:
            return None
        if multiple == 1:  # a cell's own, as in `12k`, goes over the heading's
            multiple = column.multiple
        return usable(value * multiple)

    def trend(self, rows: Sequence[SheetRow]) -> float | None:
        """The power of the size that the figure grows with, from the smallest to the largest."""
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

    def trends(self, series: Iterable[Sequence[SheetRow]]) -> list[float]:
        """Those of the series that have figures at several sizes."""
        trends = [self.trend(rows) for rows in series]
        return [trend for trend in trends if trend is not None]

    def settle_kind(self, series: Iterable[Sequence[SheetRow]], stated: Scaling | None) -> str:
        """For a heading that says nothing: throughputs rise with the size, and times do not.

        Returns what to tell the user.
        """
        heading = self.column.heading
        trends = self.trends(series)
        way_out = f"--column '{heading}=time (s)' or '{heading}=samples/s'"
        # In weak scaling a time rises a little too, so a throughput must rise clearly.
        least_rise = 0.1 if stated == "strong" else 0.4
        if stated == "weak":
            like_times = all(0 <= trend < 0.3 for trend in trends)
        else:
            like_times = all(trend < -0.1 for trend in trends)
        if trends and min(trends) > least_rise:
            self.column = replace(self.column, role="throughput", rate=Rate(heading[:30]))
        elif trends and like_times:
            self.column = replace(self.column, role="time")
        else:
            raise AmbiguousError(f"`{heading}` may be a time or a throughput; give {way_out}")
        return (
            f"`{heading}` is read as a {self.column.role} from how it changes with the size; "
            f"to say what it is, give {way_out}"
        )

    def settle_flops(self, series: Iterable[Sequence[SheetRow]]) -> str | None:
        """FLOP/s are often a device's without saying so. Returns what to tell the user, if so."""
        column = self.column
        if column.named or column.unit or not re.search(_FLOPS, column.heading):
            return None
        trends = self.trends(series)
        trend = max(trends) if trends else self.trend(self.rows)
        if trend is None or trend >= 0.1:
            return None
        self.column = replace(column, unit="gpu" if self.sizes.column.unit != "nodes" else "node")
        return (
            f"`{column.heading}` does not rise with the size, so it is read as each device's; if "
            f"it is the whole job's, give --column '{column.heading}'"
        )

    def _candidates(self) -> list[Column]:
        """The columns with an equal claim to be analysed, tokens first."""
        columns = self.sizes.having(*SPEEDS)
        named = [column for column in columns if column.named]
        if named:
            return named
        columns = _preferring(columns, lambda c: any(row[c] != "" for row in self.rows))
        for is_second_best in _SECOND_BEST:
            columns = [column for column in columns if not is_second_best(column)] or columns
        # Of `time min`, `time mean` and `time max`, the mean; but not of different times.
        quantities = {frozenset(c.words.split()) - _AVERAGES - _EXTREMES for c in columns}
        if len(quantities) == 1:
            columns = _preferring(columns, lambda c: _AVERAGES & set(c.words.split()))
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
        shown = numbers.decimals_shown(row[self.column] for row in self.rows)
        if len(shown) > 1:
            raise AmbiguousError(
                f"`{self.column.heading}` has both decimal points and decimal commas; "
                "use one kind, or give --decimal point or --decimal comma"
            )
        # Not settings: a version such as 2.1 says nothing of the spreadsheet's locale.
        figures = self.sizes.having(*SPEEDS, "remark", "result")
        shown = shown or numbers.decimals_shown(row[c] for row in self.rows for c in figures)
        if len(shown) == 1:
            return shown.pop()
        # Semicolons come from locales that group thousands with a point.
        doubtful = ",." if self.delimiter == ";" else ","
        for row in self.rows:
            mark = numbers.ambiguous_mark(row[self.column])
            if mark and mark in doubtful:
                fraction, thousands = ("comma", "point") if mark == "," else ("point", "comma")
                raise AmbiguousError(
                    f"line {row.line}: {row[self.column]} can be read in two ways; give --decimal "
                    f"{fraction} if `{mark}` starts the decimals, or --decimal {thousands} if it "
                    "groups thousands"
                )
        return "point"


def _is_unit_of(column: Column, unit: str) -> bool:
    """Whether a unit that is written in a cell is the column's own."""
    if column.rate and unit == column.rate.label:
        return True
    written = as_speed(0, unit)
    return written is not None and written.rate == column.rate and written.unit in ("", column.unit)


def _preferring(columns: list[Column], test: Callable[[Column], object]) -> list[Column]:
    """Those that pass the test, or all if none does."""
    return [column for column in columns if test(column)] or columns
