"""A series' speed at any size: measured, interpolated or forecast."""

import math
from dataclasses import dataclass
from typing import Literal

from hpcbench.analysis.forecasting import why_no_forecast
from hpcbench.analysis.measurements import OptionError
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series
from hpcbench.analysis.statistics import Interval, interval
from hpcbench.text import listing, whole


@dataclass(frozen=True, slots=True)
class Speed:
    """The speed at one size, relative to a measured point."""

    series: Series
    size: int
    basis: Literal["measured", "interpolated", "forecast"]
    point: Point
    """The measured one at this size, or else the one below it."""
    slowdown: float
    """The time that the same work takes, over the time that it takes at `point`."""
    slowdown_range: Interval | None

    @property
    def nodes(self) -> int | None:
        if self.basis == "measured":
            return self.point.nodes
        return math.ceil(self.size / self.series.per_node) if self.series.per_node else None

    @property
    def cores(self) -> int | None:
        return self.point.cores and round(self.point.cores * self.size / self.point.size)

    @property
    def speedup(self) -> float:
        return self.point.speedup / self.slowdown

    @property
    def efficiency(self) -> float:
        return self.point.efficiency * self.point.size / self.size / self.slowdown

    @property
    def efficiency_range(self) -> Interval | None:
        if self.basis == "measured" or self.slowdown_range is None:
            return self.point.efficiency_ci
        fastest, slowest = (self.efficiency * self.slowdown / end for end in self.slowdown_range)
        return slowest, fastest

    @property
    def step_time_s(self) -> float | None:
        """In weak scaling, a step's work grows with the size."""
        growth = self.size / self.point.size if self.series.setup.scaling == "weak" else 1
        return self.point.time_s and self.point.time_s * self.slowdown * growth

    @property
    def work_growth(self) -> float:
        """How much more work than at `point` is in what the series timed or counted."""
        return self.size / self.point.size if self.series.setup.work_grows else 1

    @property
    def throughput(self) -> float | None:
        return self.point.throughput and self.point.throughput / self.slowdown / self.work_growth

    @property
    def tokens_per_s(self) -> float | None:
        return self.point.metrics.tokens_per_s and self.point.metrics.tokens_per_s / self.slowdown


def speed_at(series: Series, size: int) -> Speed:
    """Raises `OptionError` for a size that is under those measured or cannot be forecast."""
    below = [point for point in series.points if point.size <= size]
    if not below:
        problem = f"{size:,} is under the sizes that were measured, {_measured_sizes(series)}"
        raise OptionError("gpus", problem)
    point = below[-1]
    if point.size == size:
        return Speed(series, size, "measured", point, 1, interval(1, point.cost))
    if point is series.points[-1]:
        return _forecast(series, size)
    return _interpolated(series, size, point, series.points[len(below)])


def _forecast(series: Series, size: int) -> Speed:
    last = series.points[-1]
    found = [ahead for ahead in series.forecast if ahead.size == size] or series.forecast_at([size])
    if not found:
        reason = why_no_forecast(series.setup, series.points, size)
        problem = f"{size:,} cannot be forecast from {_measured_sizes(series)}, since {reason}"
        raise OptionError("gpus", problem)
    ahead = found[0]
    band = (last.speedup / ahead.high, last.speedup / ahead.low)
    return Speed(series, size, "forecast", last, last.speedup / ahead.speedup, band)


def _interpolated(series: Series, size: int, below: Point, above: Point) -> Speed:
    """The efficiency lies between its neighbours'."""
    ideal = below.size / size
    loss = below.efficiency / above.efficiency
    weight = math.log(size / below.size) / math.log(above.size / below.size)
    if series.per_node and below.size <= series.per_node < size:
        weight = 1  # Leaving a node is paid for at once.
    band = (ideal * min(1, loss), ideal * max(1, loss))
    return Speed(series, size, "interpolated", below, ideal * loss**weight, band)


def _measured_sizes(series: Series) -> str:
    return f"{listing((whole(point.size) for point in series.points), 12)} {series.setup.unit}"
