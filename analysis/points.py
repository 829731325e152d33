"""From the repeats at each size to speed-up, efficiency, flags and the loss by cause."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from hpcbench.analysis.loss.shares import LossShares, account
from hpcbench.analysis.measurements import Repeat
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.statistics import Interval, Mean, interval

NOISY = 0.05
"""Repeats whose standard deviation is over this share of their mean are flagged."""
SUPERLINEAR = 1.10
"""An efficiency over this is more than noise. It is flagged, as is an interval wholly over 1."""
WIDEST_INTERVAL = 1.5
"""The ratio of an interval's ends beyond which a report calls its figure too noisy."""
SLOW_NETWORK = "slow-network"
"""A run's warning, and the flag of a point that has such a run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Point:
    """A series at one size."""

    size: int
    nodes: int | None
    cores: int | None
    measurements: Sequence[Repeat]
    cost: Mean
    throughput: float | None
    throughput_ci: Interval | None
    time_s: float | None
    speedup: float
    speedup_ci: Interval | None
    efficiency: float
    efficiency_ci: Interval | None
    doubling_speedup: float | None
    """The speed-up over the next smaller size, scaled to one doubling."""
    doubling_speedup_ci: Interval | None
    flags: tuple[str, ...]
    loss: LossShares
    metrics: RunMetrics

    @property
    def repeats(self) -> int:
        return self.cost.repeats

    @property
    def is_too_noisy(self) -> bool:
        """Whether its efficiency is too uncertain to say anything. The baseline's never is."""
        return is_too_wide(self.efficiency_ci)

    @property
    def bottleneck(self) -> str | None:
        return self.loss.bottleneck

    def to_dict(self) -> dict[str, Any]:
        """The point's metrics by name. The main ones are always there, as None if not measured."""
        inner = ("measurements", "cost", "loss", "metrics")
        own = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name not in inner
        }
        own |= self.loss.to_dict()
        always = dict.fromkeys(("tokens_per_s", "data_wait_share", "comm_share", "mfu"))
        measured = self.metrics.columns()
        return {"size": self.size, "repeats": self.repeats, **own, **always, **measured}


def is_too_wide(bounds: Interval | None) -> bool:
    return bounds is not None and bounds[1] > WIDEST_INTERVAL * bounds[0]


def next_point(smaller: Sequence[Point], repeats: Sequence[Repeat]) -> Point:
    """Build the point of `repeats`, given the series' `smaller` points, baseline first."""
    first = repeats[0]
    cost = Mean.of([each.cost for each in repeats])
    times = [each.time_s for each in repeats if each.time_s is not None]
    work = first.size if first.setup.work_grows else 1
    throughput = None if first.throughput is None else 1 / cost.value / work
    speedup, ideal = 1.0, 1.0
    speedup_ci = (1.0, 1.0) if cost.variation else None
    doubling, doubling_ci = None, None
    if smaller:
        baseline, previous = smaller[0], smaller[-1]
        speedup, ideal = baseline.cost.value / cost.value, first.size / baseline.size
        speedup_ci = interval(speedup, baseline.cost, cost)
        doubling, doubling_ci = _per_doubling(previous, first.size, cost)
    efficiency_ci = speedup_ci and (speedup_ci[0] / ideal, speedup_ci[1] / ideal)
    return Point(
        size=first.size,
        nodes=first.nodes,
        cores=first.cores,
        measurements=repeats,
        cost=cost,
        throughput=throughput,
        throughput_ci=None if throughput is None else interval(throughput, cost),
        time_s=Mean.of(times).value if len(times) == len(repeats) else None,
        speedup=speedup,
        speedup_ci=speedup_ci,
        efficiency=speedup / ideal,
        efficiency_ci=efficiency_ci,
        doubling_speedup=doubling,
        doubling_speedup_ci=doubling_ci,
        flags=_flags(smaller, repeats, cost, speedup, speedup / ideal, efficiency_ci),
        loss=account(smaller[0].measurements if smaller else repeats, repeats),
        metrics=RunMetrics.combined([each.metrics for each in repeats]),
    )


def _flags(
    smaller: Sequence[Point],
    repeats: Sequence[Repeat],
    cost: Mean,
    speedup: float,
    efficiency: float,
    efficiency_ci: Interval | None,
) -> tuple[str, ...]:
    is_surely_over_ideal = efficiency_ci is not None and efficiency_ci[0] > 1 + 1e-9
    flags = {
        "superlinear": efficiency > SUPERLINEAR or is_surely_over_ideal,
        "non-monotonic": any(point.speedup > speedup for point in smaller),
        "noisy": (cost.variation or 0) > NOISY,
        SLOW_NETWORK: any(w.check == SLOW_NETWORK for each in repeats for w in each.warnings),
    }
    return tuple(flag for flag, raised in flags.items() if raised)


def _per_doubling(previous: Point, size: int, cost: Mean) -> tuple[float | None, Interval | None]:
    doublings = math.log2(size / previous.size)
    if doublings < 0.1:  # Between close sizes this would be noise raised to a high power.
        return None, None
    gain = previous.cost.value / cost.value
    bounds = interval(gain, previous.cost, cost)

    def scaled(value: float) -> float:
        return math.exp(min(math.log(value) / doublings, 100))

    return scaled(gain), bounds and (scaled(bounds[0]), scaled(bounds[1]))
