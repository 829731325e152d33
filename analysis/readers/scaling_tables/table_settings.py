"""Which of a table's other columns tell series apart, and what must be said of the rest."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from hpcbench.analysis.readers.scaling_tables import numbers
from hpcbench.analysis.readers.scaling_tables.headings import (
    FOLLOWS_SIZE,
    PROBLEM,
    Column,
)
from hpcbench.analysis.readers.scaling_tables.table_sizes import Sizes
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.analysis.series import grouped
from hpcbench.text import listing, singular
from hpcbench.units import Decimal

Reading = Callable[[SheetRow], str]
_PARAMETERS = r"[\d.]+ ?[MBT]"


@dataclass
class Settings:
    """No column that varies goes unmentioned: it is in `readings`, or has one of the `notes`."""

    sizes: Sizes
    rows: Sequence[SheetRow]
    decimal: Decimal
    readings: dict[str, Reading] = field(default_factory=dict)
    """The settings that tell series apart, each with the way to read it."""
    notes: list[str] = field(default_factory=list)
    uses: dict[int, str] = field(default_factory=dict)
    _numeric: dict[int, bool] = field(default_factory=dict)
    _not_understood: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._fill_down()
        varying = []
        for column in self.sizes.having("setting", "size", "other", "result"):
            is_the_size = column == self.sizes.column or column.unit == "nodes"
            if not is_the_size and len(grouped(self.rows, self._as_written(column))) > 1:
                varying.append(column)
        self.varying = {column.index for column in varying}
        # First those that always split, since they may explain why the others differ.
        for column in sorted(varying, key=lambda c: (c.role != "setting", self._may_follow(c))):
            split = self._splits(column)
            if split:
                name, reading = split
                self.readings[name] = reading
                self.uses[column.index] = "tells series apart"
        for column in varying:
            if column.index not in self.uses:
                self._explain(column)
        if self._not_understood:
            verb = "vary and were" if len(self._not_understood) > 1 else "varies and was"
            names = listing(self._not_understood, 20)
            self.notes.append(f"{names} {verb} not understood; the rows count as alike")

    @cached_property
    def growing_problem(self) -> Column | None:
        """A column that says that the problem changes within a series."""
        for column in self.sizes.having("setting"):
            is_whole_problem = re.search(PROBLEM, column.words) and " per " not in column.words
            if is_whole_problem and self._varies_in_a_series(self._as_written(column)):
                return column
        return None

    def _fill_down(self) -> None:
        """Give empty labels the one above, as merged cells leave them."""
        for column in self.sizes.having("setting", "scaling"):
            if column.is_derived:
                continue
            filled = False
            for above, row in pairwise(self.rows):
                if row[column] == "" and above[column] != "":
                    row.derived[column.index] = above[column]
                    filled = True
            if filled:
                self.notes.append(f"an empty `{column.heading}` repeats the one above")

    def _may_follow(self, column: Column) -> bool:
        return column.role == "size" or bool(re.search(FOLLOWS_SIZE, column.words))

    def is_numeric(self, column: Column) -> bool:
        if column.index not in self._numeric:
            values = (numbers.parse_number(row[column], self.decimal) for row in self.rows)
            self._numeric[column.index] = None not in values
        return self._numeric[column.index]

    def _splits(self, column: Column) -> tuple[str, Reading] | None:
        """The name and reading of the setting in a column, if it tells series apart."""
        read = self._as_written(column)
        as_written = column.heading, read
        if column.role == "result":
            return None
        if column.role == "setting" and not self._may_follow(column):
            return as_written
        if column.words == "size" and all(re.fullmatch(_PARAMETERS, read(r)) for r in self.rows):
            return as_written

        differs_at_one_size = self._differs_at_one_size(column)
        numeric = self.is_numeric(column)
        by_value = grouped(self.rows, read).values()
        at_several_sizes = sum(len(set(map(self.sizes.of, rows))) > 1 for rows in by_value)
        if column.role == "other":
            # Values that each come at several sizes are a setting's, not a measurement's.
            is_setting = at_several_sizes > 1 and (at_several_sizes == len(by_value) or not numeric)
            return as_written if differs_at_one_size and is_setting else None
        if not numeric:
            return as_written if differs_at_one_size or at_several_sizes else None
        if not differs_at_one_size:
            return None
        # A batch may be constant in all, or for each device: take what gives the fewest series.
        unit = self.sizes.column.unit
        choices = [
            as_written,
            (f"{column.heading} per {singular(unit)}", self.scaled(column, -1)),
            (f"{column.heading} × {unit}", self.scaled(column, 1)),
        ]
        return min(choices, key=lambda choice: len(grouped(self.rows, choice[1])))

    def _explain(self, column: Column) -> None:
        name = f"`{column.heading}`"
        if self._differs_at_one_size(column):
            self.notes.append(f"rows of one size count as repeats although they differ in {name}")
        elif not self._varies_in_a_series(self._as_written(column)):
            self.uses[column.index] = "the same within each series"
        elif column.role == "other":
            self._not_understood.append(name)
        elif column.role == "size" or self._follows_the_size(column):
            self.uses[column.index] = "follows the size"
        elif column.role == "setting":
            self.notes.append(f"the sizes count as one series although {name} changes with them")

    def _follows_the_size(self, column: Column) -> bool:
        """Whether it is in direct or inverse proportion to the size, within each series."""
        if not self.is_numeric(column):
            return False
        return any(not self._varies_in_a_series(self.scaled(column, power)) for power in (-1, 1))

    def _as_written(self, column: Column) -> Reading:
        """Reads each value in its first spelling, so that `BF16` and `bf16` are one."""
        spellings: dict[object, str] = {}

        def read(row: SheetRow) -> str:
            shown = numbers.shown(row[column])
            number = numbers.parse_number(row[column], self.decimal) if "." not in shown else None
            return spellings.setdefault(number or shown.casefold().rstrip("."), shown)

        return read

    def scaled(self, column: Column, power: int) -> Reading:
        """Reads the column times the size, or over it."""

        def read(row: SheetRow) -> str:
            cell = row[column]
            value = numbers.parse_size(cell) or numbers.parse_number(cell, self.decimal) or 0
            size = self.sizes.of(row) or 1
            return f"{value * size**power:g}"

        return read

    def series_key(self, row: SheetRow) -> tuple[object, ...]:
        given = (row[column] for column in self.sizes.having("cores each", "scaling"))
        return *given, *(read(row) for read in self.readings.values())

    def _varies_in_a_series(self, read: Reading) -> bool:
        series = grouped(self.rows, self.series_key).values()
        return any(len(set(map(read, rows))) > 1 for rows in series)

    def _differs_at_one_size(self, column: Column) -> bool:
        points = grouped(self.rows, lambda row: (self.sizes.of(row), self.series_key(row)))
        read = self._as_written(column)
        return any(len(set(map(read, rows))) > 1 for rows in points.values())
