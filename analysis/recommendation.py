"""Which size, core count and variant to run on, by what each is billed. Pure functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from hpcbench.analysis.machine import GPUS, UNKNOWN, Machine
from hpcbench.analysis.points import SLOW_NETWORK, Point
from hpcbench.analysis.statistics import Interval, interval

THRESHOLD = 0.7
"""The least efficiency to recommend, by default."""
NEAR_BEST = 0.03
"""Fewer cores are enough while they lose at most this share, on average over the sizes."""
IMPLAUSIBLE = 1.2
"""An efficiency over this means that the sizes did different work, or the baseline was slowed."""
LEEWAY = 0.05
"""How far under the threshold the interval of a recommended size may reach."""

Curve = Mapping[int, float]
"""What a unit of work costs at each size."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """A measured size, with its efficiency in what is billed."""

    point: Point
    efficiency: float
    efficiency_ci: Interval | None


@dataclass(frozen=True, slots=True)
class SizeChoice:
    """The size to run on, and what speaks against a larger one."""

    chosen: Candidate | None
    """None if the measurements support no recommendation."""
    candidates: Sequence[Candidate]
    """The sizes that were judged: all of them, or from one node up where nodes are billed whole."""
    limit: Literal["largest", "threshold", "uncertain", "slow-network", "implausible"]
    against: Candidate | None = None
    """The size that shows the limit."""

    @property
    def reference(self) -> Point:
        """What the candidates' efficiency is taken against."""
        return self.candidates[0].point

    @property
    def by_nodes(self) -> bool:
        """Whether whole-node billing makes the candidates' efficiency differ from their points'."""
        return not all(math.isclose(c.efficiency, c.point.efficiency) for c in self.candidates)

    @property
    def measure(self) -> str:
        """What to call the candidates' efficiency."""
        return "efficiency per node" if self.by_nodes else "efficiency"

    def at(self, size: int) -> Candidate | None:
        return next((each for each in self.candidates if each.point.size == size), None)


def on_slow_network(point: Point) -> bool:
    return SLOW_NETWORK in point.flags


def choose_size(points: Sequence[Point], threshold: float, machine: Machine) -> SizeChoice:
    """The largest size, before efficiency first falls under `threshold`, that is surely near it."""
    candidates = _candidates(points, machine)
    best = max(points, key=lambda point: point.efficiency)
    if best.efficiency > IMPLAUSIBLE:
        against = Candidate(best, best.efficiency, best.efficiency_ci)
        return SizeChoice(None, candidates, "implausible", against)
    sound = [each for each in candidates if not on_slow_network(each.point)]
    slow = next((each for each in candidates if on_slow_network(each.point)), None)
    if slow and (slow is candidates[0] or len(sound) == 1):
        return SizeChoice(None, candidates, "slow-network", slow)
    passing = list(takewhile(lambda each: each.efficiency >= threshold - 1e-9, sound))
    chosen = [each for each in passing if _is_surely_over(each, threshold - LEEWAY)][-1]
    if chosen is not passing[-1]:
        return SizeChoice(chosen, candidates, "uncertain", passing[-1])
    fall = sound[len(passing)] if len(passing) < len(sound) else None
    if slow and chosen.point.size < slow.point.size < (fall.point.size if fall else math.inf):
        return SizeChoice(chosen, candidates, "slow-network", slow)
    return SizeChoice(chosen, candidates, "threshold" if fall else "largest", fall)


def _is_surely_over(candidate: Candidate, efficiency: float) -> bool:
    """Without an interval, a size is taken at its word."""
    return candidate.efficiency_ci is None or candidate.efficiency_ci[0] >= efficiency


def _candidates(points: Sequence[Point], machine: Machine) -> list[Candidate]:
    """Of sizes that are billed alike, as those within a whole node are, only the fastest."""
    fastest: dict[float, Point] = {}
    for point in points:
        charge = _charge(point, machine)
        if charge not in fastest or point.cost.value < fastest[charge].cost.value:
            fastest[charge] = point
    (first_charge, first), *larger = fastest.items()
    candidates = [Candidate(first, 1.0, None)]
    for charge, point in larger:
        efficiency = first_charge * first.cost.value / (charge * point.cost.value)
        bounds = interval(efficiency, first.cost, point.cost)
        candidates.append(Candidate(point, efficiency, bounds))
    return candidates


def billed_efficiency(
    reference: Point, size: int, cores: int | None, speedup: float, machine: Machine
) -> float:
    """The cost of some work at `reference`, over its cost at a size with this speed-up."""
    charge: float = size
    if _is_billed(reference, machine):
        charge = machine.hourly_charge(size, cores)
    return _charge(reference, machine) / charge * speedup / reference.speedup


def _is_billed(point: Point, machine: Machine) -> bool:
    return machine.is_cluster and point.measurements[0].setup.unit == GPUS


def _charge(point: Point, machine: Machine) -> float:
    if _is_billed(point, machine):
        return machine.hourly_charge(point.size, point.cores)
    return point.size


def curve(points: Sequence[Point], machine: Machine = UNKNOWN, *, in_tokens: bool = False) -> Curve:
    """Device time per unit of work, or on a `machine` its bill. That unit may be the token."""
    sound = [point for point in points if not on_slow_network(point)] or points
    costs = {}
    for point in sound:
        tokens_per_s = point.metrics.tokens_per_s
        time_s = 1 / tokens_per_s if in_tokens and tokens_per_s else point.cost.value
        costs[point.size] = _charge(point, machine) * time_s
    return costs


def cost_ratio(one: Curve, other: Curve) -> float | None:
    """The geometric mean of `one` over `other` at the sizes that both measured, if any."""
    logs = [math.log(cost / other[size]) for size, cost in one.items() if size in other]
    return math.exp(math.fsum(logs) / len(logs)) if logs else None


def cheapest(curves: Sequence[Curve], tolerance: float = 0.0) -> int:
    """The index of the curve to use: the first that loses at most `tolerance` to any other.

    One with under half of the sizes says too little about scaling to be chosen. Of those within
    the tolerance, the ones measured at the most sizes come first.
    """
    most = max(map(len, curves))
    eligible = {index: each for index, each in enumerate(curves) if 2 * len(each) >= most}

    def rank(index: int) -> tuple[float, int]:
        worst = max(cost_ratio(curves[index], other) or 1 for other in eligible.values())
        return max(1 - 1 / worst, tolerance + 1e-9), -len(curves[index])

    return min(eligible, key=rank)
