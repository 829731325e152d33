"""How much of a rank's communication its compute hides: pure functions of spans of time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Interval = tuple[float, float]

_SLICES = 4


class Span(NamedTuple):
    """Something that a rank did from `start` to `end`, in seconds on its own clock."""

    start: float
    end: float
    kind: Literal["compute", "transfer", "wait"]


class Division(NamedTuple):
    """A rank's time in collectives. Spans that run at once count once."""

    transfer_s: float
    """Hidden or not."""
    exposed_s: float
    """The part of it in which the rank neither computed nor waited for a later rank."""
    wait_s: float
    """The wait for later ranks that compute does not hide."""

    @property
    def overlap(self) -> float | None:
        return 1 - self.exposed_s / self.transfer_s if self.transfer_s else None


def divide(spans: Iterable[Span]) -> Division:
    """A wait comes before a transfer beside it, since a faster network would not shorten it."""
    changes = []
    for start, end, kind in spans:
        if end > start:
            changes += [(start, 1, kind), (end, -1, kind)]
    running: Counter[str] = Counter()
    transfer_s = exposed_s = wait_s = before = 0.0
    for moment, change, kind in sorted(changes):
        length = moment - before
        if running["transfer"]:
            transfer_s += length
        if not running["compute"]:
            if running["wait"]:
                wait_s += length
            elif running["transfer"]:
                exposed_s += length
        running[kind] += change
        before = moment
    return Division(transfer_s, exposed_s, wait_s)


def collective_spans(start: float, end: float, transfer_s: float) -> list[Span]:
    """A collective on one rank: it waits until the last rank is there, and then transfers."""
    all_there = max(start, end - transfer_s)
    return [Span(start, all_there, "wait"), Span(all_there, end, "transfer")]


def merged(intervals: Iterable[Interval]) -> list[Interval]:
    """The same moments, as intervals in order that do not touch."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif end > start:
            result.append((start, end))
    return result


def gaps(intervals: Iterable[Interval], start: float, end: float) -> list[Interval]:
    """The moments from `start` to `end` that are in none of the intervals."""
    result = []
    for first, last in _within(merged(intervals), start, end):
        result.append((start, first))
        start = last
    return merged([*result, (start, end)])


def compute_beside(compute: Sequence[Interval], collectives: Sequence[Interval]) -> list[Interval]:
    """Of `compute`, which is merged, what `divide` needs for these collectives, in few intervals.

    A GPU runs thousands of kernels beside one collective. They are pushed together within a few
    slices of it, which keeps the time that they cover in each slice.
    """
    edges = sorted({edge for collective in collectives for edge in collective})
    kept = []
    for first, last in merged(collectives):
        inner = edges[bisect_left(edges, first) : bisect_right(edges, last)]
        for start, end in zip(inner, inner[1:]):
            parts = _within(compute, start, end)
            kept += parts if len(parts) <= _SLICES else _pushed_together(parts, start, end)
    return merged(kept)


def _pushed_together(parts: Sequence[Interval], start: float, end: float) -> list[Interval]:
    width, result = (end - start) / _SLICES, []
    for number in range(_SLICES):
        left = start + number * width
        covered = sum(last - first for first, last in _within(parts, left, left + width))
        result.append((left, left + covered))
    return result


def _within(intervals: Sequence[Interval], start: float, end: float) -> list[Interval]:
    """Merged intervals, cut to those limits."""
    near = intervals[max(0, bisect_left(intervals, (start,)) - 1) : bisect_left(intervals, (end,))]
    return [(max(first, start), min(last, end)) for first, last in near if last > start]
