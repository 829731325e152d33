"""Whether the work behind a table's figures grows with the size: strong or weak scaling."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hpcbench.analysis.measurements import Rate
from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.readers.scaling_tables.headings import WORK_DONE, Column, words_of
from hpcbench.analysis.readers.scaling_tables.table_settings import Settings
from hpcbench.analysis.readers.scaling_tables.table_speeds import Speeds
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.spec import Scaling

_EPOCHS = Rate("epochs/h", "epochs", 3600)
_GLOBAL = "global|total|effective|gbs"
_PER_DEVICE = r"per (?:gpu|device|rank|card)|\b(?:micro|local|device|mbs)"


def scaling_in(text: str) -> Scaling | None:
    """The one kind of scaling that `text` speaks of."""
    words = words_of(text).split()
    if "scaling" not in words or ("weak" in words) == ("strong" in words):
        return None
    return "weak" if "weak" in words else "strong"


@dataclass
class Work:
    """Settles each series' scaling, from what the user or the title said and from the columns."""

    speeds: Speeds
    settings: Settings
    stated: Scaling | None
    """By a flag or a title, for the whole table."""
    notes: list[str] = field(default_factory=list)

    @cached_property
    def fixed(self) -> Rate | None:
        """What the times are for, if it is the same work at every size whatever the batch does."""
        value = self.speeds.column
        if value.role != "time":
            return None
        if "epoch" in value.words:
            return _EPOCHS
        each = re.search(r"\bper (sample|image|example|token)\b", value.words)
        # One that does not fall with the size may be a single device's.
        if each and (self.speeds.trend(self.speeds.rows) or 0) < -0.1:
            return Rate(f"{each[1]}s/s", f"{each[1]}s")
        return None

    def scaling(self, rows: Sequence[SheetRow]) -> Scaling | None:
        """That of one series. Raises where its figures mean nothing without it."""
        scaling, value = self._settle(rows), self.speeds.column
        problem = self.settings.growing_problem if scaling == "strong" else None
        if problem:
            self.notes.append(
                f"`{problem.heading}` changes with the size, which is not strong scaling"
            )
        grows = scaling == "weak" and value.role == "time" and not self.fixed
        if grows and (self.speeds.trend(rows) or 0) < -0.3:
            self.notes.append(
                f"`{value.heading}` falls with the size, which it does not in weak scaling; if "
                "every size did the same work in all, as in training to the end, give --scaling "
                "strong"
            )
        return scaling

    def _settle(self, rows: Sequence[SheetRow]) -> Scaling | None:
        stated = self._stated_for(rows[0])
        rate = self.speeds.column.rate
        if rate:
            per_step = rate.counts_steps
        else:
            per_step = bool(re.search(r"step|\bit(er|\b)|batch", self.speeds.column.words))
        if self.fixed or (rate and not per_step):  # these compare alike under either scaling
            return stated
        shown = self._by_batch(rows) if per_step else self._by_work_done(rows)
        if shown:
            scaling, column = shown
            if stated not in (None, scaling):
                raise AmbiguousError(
                    f"`{column.heading}` shows {scaling} scaling, not {stated}; give --scaling "
                    f"{scaling}, or delete that column if it is wrong"
                )
            if stated is None:
                self.notes.append(f"`{column.heading}` shows that this is {scaling} scaling")
            return scaling
        # Steps that get faster with the size cannot be growing with it.
        trend = self.speeds.trend(rows)
        if stated is None and (rate is None or (trend is not None and trend < 0.1)):
            raise AmbiguousError(
                f"{rate.label if rate else 'times'} alone do not say whether the problem grew "
                "with the size; give --scaling strong if it stayed the same, or --scaling weak "
                "if it grew in proportion"
            )
        return stated

    def _stated_for(self, row: SheetRow) -> Scaling | None:
        """A column that says `weak` or `strong` goes over what was said of the whole table."""
        for column in self.settings.sizes.having("scaling"):
            scaling = scaling_in(f"{row[column]} scaling")
            if scaling:
                return scaling
        return self.stated

    def _by_batch(self, rows: Sequence[SheetRow]) -> tuple[Scaling, Column] | None:
        """The scaling that a column of batch sizes shows in the rows of one series."""
        accumulation = self._counts(r"accum|\bgas\b", rows)
        accumulation_varies = any(not self._follows(column, rows, 0) for column in accumulation)
        batches = self._counts(r"batch|\b[gm]bs\b", rows)
        # A global batch says more than a device's, so it comes first.
        for column in sorted(batches, key=lambda c: bool(re.search(_PER_DEVICE, c.words))):
            per_device = re.search(_PER_DEVICE, column.words)
            if self._follows(column, rows, 1):
                return "weak", column
            if per_device and accumulation_varies:
                continue
            if self._follows(column, rows, -1):
                return "strong", column
            is_constant = self._follows(column, rows, 0)
            if is_constant and per_device:
                return "weak", column
            if is_constant and re.search(_GLOBAL, column.words):
                return "strong", column
        return None

    def _by_work_done(self, rows: Sequence[SheetRow]) -> tuple[Scaling, Column] | None:
        """Weak, if a column of the samples or tokens in a whole run grows with the size."""
        for column in self._counts(WORK_DONE, rows):
            if self._follows(column, rows, 1):
                return "weak", column
        return None

    def _counts(self, heading: str, rows: Sequence[SheetRow]) -> list[Column]:
        """The columns of numbers with such a heading; none if the rows have only one size."""
        sizes = self.settings.sizes
        if len({sizes.of(row) for row in rows}) < 2:
            return []
        columns = sizes.having("setting")
        return [c for c in columns if re.search(heading, c.words) and self.settings.is_numeric(c)]

    def _follows(self, column: Column, rows: Sequence[SheetRow], power: int) -> bool:
        """Whether it is in proportion to this power of the size."""
        return len(set(map(self.settings.scaled(column, -power), rows))) == 1
