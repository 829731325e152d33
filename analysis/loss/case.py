"""A size that loses efficiency, and what a change would make of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from hpcbench.analysis.loss.step import Step
from hpcbench.analysis.loss.trial import Trial
from hpcbench.analysis.measurements import Repeat
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series

WhatIf = Callable[[Repeat, Step], float]
"""A run's step time after a change, for the samples that the step has now."""


@dataclass(frozen=True, slots=True)
class Remedy:
    """A change, and what to expect of it at one size."""

    name: str
    """The kind of change, as a noun phrase for a reviewer."""
    cause: str
    size: int
    efficiency_after: float
    """Against the baseline with the same change."""
    speedup: float
    """The throughput at `size` after the change, over that before it."""
    is_upper_bound: bool
    """Whether those two assume that the change removes its cause entirely."""
    message: str
    command: str | None
    """None where the program itself must change."""


@dataclass(frozen=True)
class Case:
    """One point of a series, whose runs and whose baseline's all have a `Step`."""

    series: Series
    point: Point

    @cached_property
    def trial(self) -> Trial | None:
        return Trial.of(self.first, sorted({self.series.baseline.size, self.point.size}))

    @property
    def first(self) -> Repeat:
        return self.point.measurements[0]

    @property
    def steps(self) -> list[Step]:
        return steps_of(self.point)

    @property
    def has_ranks(self) -> bool:
        return all(step.ranks for step in (*self.steps, *steps_of(self.series.baseline)))

    def degree(self, name: str) -> int:
        return dict(self.first.layout).get(name) or 1

    def lost(self, cause: str) -> float:
        return self.point.loss.shares[cause] or 0.0

    def remedy(
        self,
        name: str,
        cause: str,
        what_if: WhatIf,
        message: str,
        command: str | None = None,
        *,
        is_upper_bound: bool = False,
    ) -> Remedy:
        speedup = _speedup(self.point.measurements, what_if)
        baseline_speedup = _speedup(self.series.baseline.measurements, what_if)
        efficiency = self.point.efficiency * speedup / baseline_speedup
        # The baseline's noise can leave a small negative share, which is no gain to expect.
        efficiency = min(efficiency, max(self.point.efficiency, 1))
        return Remedy(
            name, cause, self.point.size, efficiency, speedup, is_upper_bound, message, command
        )


def steps_of(point: Point) -> list[Step]:
    return [each.step for each in point.measurements if each.step]


def _speedup(repeats: Sequence[Repeat], what_if: WhatIf) -> float:
    after = []
    for each in repeats:
        assert each.step
        # Parts that were measured apart can add up to more than their step.
        share = max(what_if(each, each.step) / each.step.time_s, 1e-3)
        after.append(each.cost * share)
    return fmean(each.cost for each in repeats) / fmean(after)
