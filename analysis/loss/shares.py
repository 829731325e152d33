"""The efficiency that a size loses against the baseline, by cause."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from hpcbench.analysis.loss.step import CAUSES, Parts
from hpcbench.analysis.measurements import Repeat
from hpcbench.analysis.statistics import Interval, half_width

NOTABLE = 0.02
"""The share of the ideal throughput from which a loss is named."""


@dataclass(frozen=True, slots=True)
class LossShares:
    """Shares of the ideal throughput, which add up to 1 less the efficiency.

    A share is negative where the baseline lost more to that cause.
    """

    shares: Parts
    intervals: dict[str, Interval | None]
    why_incomplete: str | None = None
    noise: float = 0.0
    """How far the steps' own variation leaves the efficiency uncertain."""

    @property
    def known(self) -> dict[str, float]:
        return {cause: share for cause, share in self.shares.items() if share is not None}

    @property
    def bottleneck(self) -> str | None:
        """The largest share, unless that is unexplained or cannot be told from no loss."""
        known = self.known
        if sum(known.values()) < NOTABLE:
            return None
        cause = max(known, key=known.__getitem__)
        bounds = self.intervals[cause]
        # Two repeats give so wide an interval that a loss of half the speed may not clear it.
        is_noise = known[cause] <= self.noise and (bounds is None or bounds[0] <= 0)
        return None if cause == "other" or known[cause] < NOTABLE or is_noise else cause

    def to_dict(self) -> dict[str, Any]:
        return {
            "bottleneck": self.bottleneck,
            "loss": self.shares,
            "loss_ci": self.intervals,
            "loss_unknown": self.why_incomplete,
        }


def account(baseline: Sequence[Repeat], repeats: Sequence[Repeat]) -> LossShares:
    """What each cause takes of a step at this size, beyond what it took at the baseline."""
    steps = [each.step for each in (*repeats, *baseline)]
    if None in steps:
        reason = "only the speed is known, and not where a step's time went"
        return LossShares(dict.fromkeys(CAUSES), dict.fromkeys(CAUSES), reason)
    reasons = [step.why_incomplete for step in steps if step and step.why_incomplete]
    ideal = [costs_by_cause(each) for each in baseline]
    scale = baseline[0].size / repeats[0].size
    actual = ideal
    if scale != 1:
        actual = [costs_by_cause(each, ideal_compute(baseline, each.size)) for each in repeats]
    known = [cause for cause in CAUSES if all(each[cause] is not None for each in ideal + actual)]
    if known == ["other"]:
        return LossShares(dict.fromkeys(CAUSES), dict.fromkeys(CAUSES), reasons[0])

    shares: Parts = dict.fromkeys(CAUSES)
    intervals: dict[str, Interval | None] = dict.fromkeys(CAUSES)
    costs = [each.cost for each in repeats]
    for cause in known:
        took = [_amount(each, cause, known) for each in actual]
        should = [scale * _amount(each, cause, known) for each in ideal]
        shares[cause] = share = (fmean(took) - fmean(should)) / fmean(costs)
        if scale != 1:
            intervals[cause] = _interval(share, took, should, costs)
    noise = math.hypot(_noise(baseline), _noise(repeats))
    efficiency = scale * fmean(each.cost for each in baseline) / fmean(costs)
    return LossShares(shares, intervals, reasons[0] if reasons else None, noise * efficiency)


def costs_by_cause(repeat: Repeat, ideal_compute_cost: float | None = None) -> Parts:
    """A step's parts, in the unit of `Repeat.cost`, in which any scaling is ideal at 1 / size."""
    assert repeat.step
    per_second = repeat.cost / repeat.step.time_s
    parts = repeat.step.parts(ideal_compute_cost and ideal_compute_cost / per_second)
    return {cause: seconds and seconds * per_second for cause, seconds in parts.items()}


def ideal_compute(baseline: Sequence[Repeat], size: int) -> float | None:
    """The cost of compute at `size`, if it scaled perfectly."""
    costs = [costs_by_cause(each)["compute"] for each in baseline]
    known = [cost for cost in costs if cost is not None]
    return fmean(known) * baseline[0].size / size if known else None


def _amount(parts: Parts, cause: str, known: Sequence[str]) -> float:
    """A cause that any run left unmeasured is `other` in all of them."""
    if cause != "other":
        return parts[cause] or 0.0
    return sum(parts[name] or 0.0 for name in CAUSES if name == "other" or name not in known)


def _interval(
    share: float, took: Sequence[float], should: Sequence[float], costs: Sequence[float]
) -> Interval | None:
    """Welch's interval, to first order. A part and its whole step vary together."""
    if min(len(took), len(should)) < 2:
        return None
    cost = fmean(costs)
    own = [(part - share * whole) / cost for part, whole in zip(took, costs, strict=True)]
    samples = own, [part / cost for part in should]
    width = half_width([(variance(each) / len(each), len(each) - 1) for each in samples])
    return share - width, share + width


def _noise(repeats: Sequence[Repeat]) -> float:
    """The relative error of the mean cost: from within the runs, or between them if larger."""
    within = fmean(each.metrics.step_time_error or 0 for each in repeats)
    costs = [each.cost for each in repeats]
    between = (max(costs) - min(costs)) / fmean(costs)
    return max(within, between) / math.sqrt(len(repeats))
