"""What one job's step times say: where warm-up ends, how well their mean is known, and drift."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

_Z = 1.959964
_DRIFT = 0.05
_EARLY = 6


def settled_from(times: Sequence[float], floor: int) -> int:
    """The first step after warm-up, at `floor` or later.

    It is the cut that leaves the smallest standard error (White's MSER rule), sought in the first
    half of what follows `floor`. Of cuts that are about as good, the earliest wins.
    """
    count = len(times)
    if count - floor < 4:
        return floor
    # Past the first few, a lone slow step is part of the job, and must not attract the cut.
    padded = [*times, times[-2]]
    neighbours = zip(padded[_EARLY - 1 :], padded[_EARLY:], padded[_EARLY + 1 :])
    times = [*times[:_EARLY], *[sorted(three)[1] for three in neighbours]]
    centre, total, squares = times[-1], 0.0, 0.0
    errors = []
    for kept, seconds in enumerate(reversed(times[floor:]), 1):
        total += seconds - centre
        squares += (seconds - centre) ** 2
        if 2 * kept >= count - floor:
            errors.append(max(0.0, squares - total * total / kept) / kept**2)
    good_enough = 1.25 * min(errors)
    return floor + next(cut for cut, error in enumerate(reversed(errors)) if error <= good_enough)


def relative_error(times: Sequence[float]) -> float | None:
    """The half-width of the mean's 95% interval, over the mean, allowing for correlated steps."""
    count = len(times)
    if count < 4 or (mean := fmean(times)) <= 0:
        return None
    offsets = [seconds - mean for seconds in times]
    squares = sum(offset * offset for offset in offsets)
    if not squares:
        return 0.0
    lag_one = sum(a * b for a, b in zip(offsets, offsets[1:])) / squares
    # A short series understates its own correlation, by about (1 + 4r) / n.
    lag_one = min(max(lag_one + (1 + 4 * lag_one) / count, 0.0), 0.98)
    independent = max(2.0, count * (1 - lag_one) / (1 + lag_one))
    error = _student(independent - 1) * math.sqrt(squares / (count - 1) / independent)
    # Means of batches also see a slow wander that hides under fast noise.
    if (size := count // 8) >= 2:
        means = [fmean(offsets[start : start + size]) for start in range(0, 8 * size, size)]
        error = max(error, _student(7) * math.sqrt(sum(m * m for m in means) / 7 / 8))
    return error / mean


def drift(times: Sequence[float]) -> float | None:
    """How much slower the last third is than the first, if that is over 5% and beyond noise."""
    if (third := len(times) // 3) < 4:
        return None
    change = fmean(times[-third:]) / fmean(times[:third]) - 1
    # The trend is taken out first, or it would pass for correlated noise and hide itself.
    middle = (len(times) - 1) / 2
    spread = sum((step - middle) ** 2 for step in range(len(times)))
    slope = math.fsum((step - middle) * t for step, t in enumerate(times)) / spread
    error = relative_error([t - slope * (step - middle) for step, t in enumerate(times)]) or 0.0
    # A third has three times the whole's variance, and there are two of them.
    return change if abs(change) > max(_DRIFT, math.sqrt(6) * error) else None


def _student(freedom: float) -> float:
    """The 97.5% point of Student's t, by Fisher's expansion: scipy is too slow to import here."""
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
