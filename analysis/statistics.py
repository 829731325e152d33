"""Means of repeats, and intervals for them and for their ratios."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from scipy.special import stdtrit

Interval = tuple[float, float]
CONFIDENCE = 0.95


@dataclass(frozen=True, slots=True)
class Mean:
    """The mean of positive values from separate jobs."""

    value: float
    repeats: int
    variation: float | None
    """The standard deviation over the mean. None for one repeat, or for identical ones."""

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        repeats = len(values)
        mean = math.fsum(values) / repeats
        if min(values) == max(values):  # A tie comes from rounding, and says nothing of the noise.
            return cls(mean, repeats, None)
        squares = math.fsum((value / mean - 1) ** 2 for value in values)
        return cls(mean, repeats, math.sqrt(squares / (repeats - 1)))

    @property
    def log_variance(self) -> float:
        """The variance of the mean's logarithm, to first order; 0 where it is unknown."""
        return (self.variation or 0.0) ** 2 / self.repeats


def interval(value: float, *means: Mean) -> Interval | None:
    """The confidence interval of a `value` that is a product or a ratio of independent means.

    Welch's interval on the logarithmic scale, where relative errors add and bounds stay positive.
    """
    pooled, _ = pooled_variance(means)
    if not pooled or any(mean.repeats == 1 for mean in means):
        return None
    # Tied repeats are taken to be as noisy as the others.
    parts = [(mean.log_variance or pooled / mean.repeats, mean.repeats - 1) for mean in means]
    return around(value, *_welch(parts))


def half_width(parts: Sequence[tuple[float, int]]) -> float:
    """That of Welch's interval for a sum of terms with these variances and degrees of freedom."""
    if not any(part for part, _ in parts):
        return 0.0
    variance, freedom = _welch(parts)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)


def _welch(parts: Sequence[tuple[float, int]]) -> tuple[float, float]:
    variance = sum(part for part, _ in parts)
    return variance, 1 / sum((part / variance) ** 2 / weight for part, weight in parts)


def around(
    value: float, log_variance: float, freedom: float, level: float = CONFIDENCE
) -> Interval:
    """Student's interval for a `value` whose logarithm has this variance."""
    half_width = float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(log_variance)
    spread = math.exp(min(half_width, 100))
    return value / spread, value * spread


def pooled_variance(means: Iterable[Mean]) -> tuple[float, int]:
    """One repeat's relative variance, pooled over `means`, and its degrees of freedom."""
    known = [(mean.variation**2, mean.repeats - 1) for mean in means if mean.variation]
    freedom = sum(weight for _, weight in known)
    return math.fsum(variance * weight for variance, weight in known) / (freedom or 1), freedom
