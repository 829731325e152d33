"""Forecasts beyond the largest measured size, and which runs would improve them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hpcbench.analysis.forecasting import curve, network
from hpcbench.analysis.forecasting.loss import Loss
from hpcbench.analysis.measurements import Setup
from hpcbench.analysis.points import Point
from hpcbench.analysis.recommendation import IMPLAUSIBLE, on_slow_network
from hpcbench.analysis.statistics import interval

Basis = Literal["network", "fit"]

CLIFF = math.log(1 / 0.715)
"""The sudden loss that the band allows a large job, however smooth its smaller sizes are."""
_SMALL_JOBS_SHARE = 0.6
"""The part of that loss that it allows a small job."""
_OVER_IDEAL = 0.03
"""The most efficiency that a larger size is expected to regain."""


@dataclass(frozen=True, slots=True)
class Forecast:
    """The predicted speed-up at a size that was not measured."""

    size: int
    speedup: float
    low: float
    high: float
    leaves_node: bool
    """Whether it spans nodes although no measured size did."""
    basis: Basis
    """`network` from the runs' compute and bandwidth; `fit` from the curve's shape alone."""


def forecast(
    setup: Setup, points: Sequence[Point], per_node: int | None, sizes: Sequence[int]
) -> list[Forecast]:
    """The speed-up at each of `sizes` that can be forecast."""
    sizes = [size for size in sorted(set(sizes)) if not why_no_forecast(setup, points, size)]
    if not sizes:
        return []
    basis: Basis = "network" if network.applies(setup, points) else "fit"
    if basis == "network":
        losses = [network.loss(setup, points, size) for size in sizes]
    else:
        losses = [trend.loss() for trend in curve.trends(setup, points, per_node, sizes)]
    return [
        from_loss(points[-1], size, with_cliff(loss, setup, size), per_node, basis)
        for size, loss in zip(sizes, losses, strict=True)
    ]


def why_no_forecast(setup: Setup, points: Sequence[Point], size: int) -> str | None:
    """Why there is no forecast at `size`."""
    if size <= points[-1].size:
        return "only sizes over the largest measured one are forecast"
    if any(map(on_slow_network, points)):
        return "some runs used a slow network"
    if any(point.efficiency > IMPLAUSIBLE for point in points):
        return f"a measured efficiency is over {IMPLAUSIBLE:.0%}"
    if len(points) < curve.FEWEST_SIZES and not network.applies(setup, points):
        return f"a forecast needs {curve.FEWEST_SIZES} measured sizes"
    if (batch := setup.global_batch) and batch % size:
        return f"the global batch of {batch:,} does not divide among them"
    return None


def with_cliff(loss: Loss, setup: Setup, size: int, cliff: float = CLIFF) -> Loss:
    """Allow for a fall that no smaller size shows. It comes once, so not for each doubling."""
    share = _SMALL_JOBS_SHARE + (1 - _SMALL_JOBS_SHARE) * curve.largeness(setup, size)
    return loss._replace(most=max(loss.most, share * cliff))


def from_loss(last: Point, size: int, loss: Loss, per_node: int | None, basis: Basis) -> Forecast:
    """Continue from the largest measured point, whose own intervals widen the band."""
    ideal = last.speedup * size / last.size
    intervals = filter(None, (last.speedup_ci, interval(1, last.cost)))
    noise = max((math.log(high / low) / 2 for low, high in intervals), default=0)
    most = loss.expected + math.hypot(loss.most - loss.expected, noise)
    least = min(loss.expected, max(loss.least, -_OVER_IDEAL))
    least = loss.expected - math.hypot(loss.expected - least, noise)
    speedup, low, high = (ideal / math.exp(min(x, 100)) for x in (loss.expected, most, least))
    leaves = per_node is not None and last.size <= per_node < size
    return Forecast(size, speedup, low, high, leaves, basis)
