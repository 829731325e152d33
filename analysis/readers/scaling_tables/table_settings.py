"""Which of a table's other columns tell series apart, and what must be said of the rest."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from hpcbench.analysis.readers.scaling_tables import numbers
from hpcbench.analysis.readers.scaling_tables.headings import FOLLOWS_SIZE, Column
from hpcbench.analysis.readers.scaling_tables.table_sizes import Sizes, counts_in
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.analysis.series import grouped
from hpcbench.text import singular
from hpcbench.units import Decimal

Reading = Callable[[SheetRow], str]
_PARAMETERS = r"[\d.]+ ?[MBT]"
_DEGREE = re.compile(r"(?i)(?<![\d.])(?<!fp|bf|tf)(?<!int)(?<!v)\d{1,9}(?![\d.]| ?[kmgb]b?\b)")
"""A number in a label that may count devices, as those in `bf16`, `v2` and `7B` do not."""


class Settings:
    """No column that varies goes unmentioned: it is in `readings`, or has a use or a note."""

    def __init__(self, sizes: Sizes, rows: Sequence[SheetRow], decimal: Decimal) -> None:
        self.sheet, self.sizes, self.rows, self.decimal = sizes.sheet, sizes, rows, decimal
        self.readings: dict[str, Reading] = {}
        """The settings that tell series apart, each with the way to read it."""
        self._fill_down()
        columns = self.sheet.having("setting", "size", "other", "result")
        columns = [c for c in columns if c is not sizes.column and c.unit != "nodes"]
        # First those that always split, since they may explain why the others differ.
        for column in sorted(columns, key=lambda c: (c.role != "setting", _may_follow(c))):
            self._split_by(column)
        for column in columns:
            if not column.use:
                self._explain(column)

    def series_key(self, row: SheetRow) -> tuple[object, ...]:
        given = (row[column] for column in self.sheet.having("cores each", "scaling"))
        return *given, *(read(row) for read in self.readings.values())

    def is_numeric(self, column: Column) -> bool:
        return all(numbers.parse_number(row[column], self.decimal) is not None for row in self.rows)

    def scaled(self, column: Column, power: int) -> Reading:
        """Reads the column times the size, or over it."""

        def read(row: SheetRow) -> str:
            cell = row[column]
            value = numbers.parse_size(cell) or numbers.parse_number(cell, self.decimal) or 0
            size = self.sizes.of(row) or 1
            return f"{value * size**power:g}"

        return read

    def _fill_down(self) -> None:
        """Give empty labels the one above, as merged cells leave them."""
        for column in self.sheet.having("setting", "scaling"):
            for above, row in pairwise(self.rows):
                if row[column] == "" != above[column] and not (row.file or column.is_derived):
                    row.derived[column.index] = above[column]
                    self.sheet.notes.append(f"an empty `{column.heading}` repeats the one above")

    def _split_by(self, column: Column) -> None:
        """Add the column to the `readings`, if it tells series apart."""
        written = self._as_written(column)
        if len(grouped(self.rows, written)) < 2:
            column.use = "the same in every row"
            return
        # Of the readings that keep unlike rows of one size apart, that with the fewest series.
        points = self._count_points(written)
        choices = [(column.heading, written), *self._without_the_size(column)]
        choices = [choice for choice in choices if self._count_points(choice[1]) == points]
        name, read = min(choices, key=lambda choice: len(grouped(self.rows, choice[1])))
        by_value = grouped(self.rows, read)
        differs_at_one_size = points > self._count_points()
        # A label with nothing left, as `1 GPU` beside `2 GPUs, DDP`, is the others' baseline.
        is_label = column.is_derived or read is not written
        if is_label and len(by_value.keys() - {""}) < 2 and not differs_at_one_size:
            column.use = "follows the size"
            return
        if self._tells_series_apart(column, by_value, differs_at_one_size=differs_at_one_size):
            self.readings[name] = read
            column.use = "tells series apart"

    def _tells_series_apart(
        self, column: Column, by_value: dict[str, list[SheetRow]], *, differs_at_one_size: bool
    ) -> bool:
        if column.role == "result":
            return False
        if column.words == "size" and all(re.fullmatch(_PARAMETERS, each) for each in by_value):
            return True
        numeric = self.is_numeric(column)
        spread = sum(len(set(map(self.sizes.of, rows))) > 1 for rows in by_value.values())
        if column.role == "other":
            # Values that each come at several sizes are a setting's, not a measurement's.
            return differs_at_one_size and spread > 1 and (spread == len(by_value) or not numeric)
        return differs_at_one_size or not _may_follow(column) or (spread > 0 and not numeric)

    def _without_the_size(self, column: Column) -> list[tuple[str, Reading]]:
        """Other ways to read a column, one of which is constant if it only follows the size."""
        heading, unit = column.heading, self.sizes.column.unit
        if not self.is_numeric(column) or re.search(r"\b[tpc]p\b|parallel", column.words):
            return [
                (heading, lambda row: self._label(row, column, degrees=False)),
                (heading, lambda row: self._label(row, column, degrees=True)),
                (heading, lambda row: re.sub(r"(?i)(dp\W{0,3})\d+", r"\1N", str(row[column]))),
            ]
        if not _may_follow(column):
            return []
        per_device = f"{heading} per {singular(unit)}", self.scaled(column, -1)
        return [per_device, (f"{heading} × {unit}", self.scaled(column, 1))]

    def _label(self, row: SheetRow, column: Column, *, degrees: bool) -> str:
        """The cell without its row's size in words, as in `2 nodes`, or in `degrees`: `tp2 dp4`."""
        text = numbers.shown(row[column])
        own = {self.sizes.of(row), self.sizes.count(row, "nodes")}
        counts, rest = counts_in(text)
        if counts.keys() & {"nodes", self.sizes.column.unit} or own & set(counts.values()):
            text = rest
        found = list(_DEGREE.finditer(text)) if degrees else []
        if found and math.prod(int(degree[0]) for degree in found) in own:
            return _DEGREE.sub("N", text)
        for degree in reversed(found):
            if int(degree[0]) in own:
                return f"{text[: degree.start()]}N{text[degree.end() :]}"
        return text

    def _explain(self, column: Column) -> None:
        """Say what became of a column that splits no series."""
        name, read, notes = f"`{column.heading}`", self._as_written(column), self.sheet.notes
        follows = any(self._is_constant(each) for _, each in self._without_the_size(column))
        if self._count_points(read) > self._count_points():
            notes.append(f"rows of one size count as repeats although they differ in {name}")
        elif self._is_constant(read):
            column.use = "the same within each series"
        elif follows or column.role == "size":
            column.use = "follows the size"
        elif column.role == "setting":
            notes.append(f"the sizes count as one series although {name} changes with them")
        elif column.role == "other":
            notes.append(f"{name} varies and was not understood; the rows count as alike")

    def _is_constant(self, read: Reading) -> bool:
        series = grouped(self.rows, self.series_key).values()
        return all(len(set(map(read, rows))) == 1 for rows in series)

    def _as_written(self, column: Column) -> Reading:
        """Reads each value in its first spelling, so that `BF16` and `bf16` are one."""
        spellings: dict[object, str] = {}

        def read(row: SheetRow) -> str:
            shown = numbers.shown(row[column])
            number = numbers.parse_number(row[column], self.decimal) if "." not in shown else None
            return spellings.setdefault(number or shown.casefold().rstrip("."), shown)

        return read

    def _count_points(self, read: Reading = lambda row: "") -> int:
        """How many points the table has, if this reading tells series apart too."""
        return len({(self.sizes.of(row), self.series_key(row), read(row)) for row in self.rows})


def _may_follow(column: Column) -> bool:
    return column.role == "size" or bool(re.search(FOLLOWS_SIZE, column.words))
