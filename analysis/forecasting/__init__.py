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

Basis = Literal["network", "fit"]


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
    if network.applies(setup, points):
        losses = {size: network.loss(setup, points, size) for size in sizes}
        return [from_loss(points[-1], *each, per_node, "network") for each in losses.items()]
    trends = zip(sizes, curve.trends(setup, points, per_node, sizes), strict=True)
    return [from_loss(points[-1], size, trend.loss(), per_node, "fit") for size, trend in trends]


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


def from_loss(last: Point, size: int, loss: Loss, per_node: int | None, basis: Basis) -> Forecast:
    """Continue from the largest measured point, whose own noise widens the band."""
    ideal = last.speedup * size / last.size
    noise = 1.96 * math.sqrt(last.cost.log_variance)
    most = loss.expected + math.hypot(loss.most - loss.expected, noise)
    least = loss.expected - math.hypot(loss.expected - loss.least, noise)
    least = min(loss.expected, max(least, -math.hypot(0.04, noise)))  # Hardly better than ideal.
    speedup, low, high = (ideal / math.exp(min(x, 100)) for x in (loss.expected, most, least))
    leaves = per_node is not None and last.size <= per_node < size
    return Forecast(size, speedup, low, high, leaves, basis)
