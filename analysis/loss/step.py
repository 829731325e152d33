"""One run's mean step, and its time by cause.

Ranks wait for each other, so a step lasts as long as its latest rank takes. The others' waiting
is charged to whatever made that rank late.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, linear_regression, median_low
from typing import Self

from hpcbench.store.network import Network
from hpcbench.store.result import Result

CAUSES = ("data", "communication", "imbalance", "compute", "other")
Parts = dict[str, float | None]
"""An amount for each of `CAUSES`. `other` holds the time of those that are None."""

_STEEPEST = 2
"""Compute grows at most with the square of a rank's input, as attention does."""


@dataclass(frozen=True, slots=True)
class RankStep:
    """One rank's means over the timed steps."""

    host: str
    data_s: float
    compute_s: float
    wait_s: float = 0.0
    """In collectives, for later ranks."""
    elements: float | None = None
    """The size of its inputs."""

    @property
    def own_s(self) -> float:
        return self.data_s + self.compute_s


@dataclass(frozen=True, slots=True)
class Step:
    """What a run recorded of where its step's time went."""

    time_s: float
    data_s: float | None
    """The mean over the steps of the longest wait for data on any rank."""
    comm_s: float | None
    ranks: tuple[RankStep, ...] = ()
    """Empty unless every rank's compute is known."""
    why_incomplete: str | None = None
    replicas: int | None = None
    loader_workers: int | None = None
    network: Network | None = None

    @classmethod
    def of(cls, result: Result) -> Self | None:
        """None for a program whose steps were not watched."""
        metrics, observed = result.metrics, result.observed
        if result.timing != "recorder" or not metrics.step_time_s:
            return None
        comm_s = 0.0 if result.asked.run.gpus == 1 else metrics.comm_s
        ranks = () if comm_s is None else _ranks(result, metrics.step_time_s)
        reason = None
        if comm_s is None:
            reason = "communication was not measured"
        elif metrics.data_wait_s is None:
            reason = "the wait for data was not measured"
        elif not ranks:
            reason = "each rank's compute was not measured apart from its waits"
        return cls(
            time_s=metrics.step_time_s,
            data_s=metrics.data_wait_s,
            comm_s=comm_s,
            ranks=ranks,
            why_incomplete=reason,
            replicas=observed.replicas or result.asked.run.replicas,
            loader_workers=observed.ranks[0].loader_workers if observed.ranks else None,
            network=observed.network,
        )

    @property
    def latest(self) -> RankStep:
        """The rank that the others wait for most."""
        return max(self.ranks, key=lambda rank: rank.own_s)

    def parts(self, ideal_compute_s: float | None = None) -> Parts:
        """The step's seconds by cause. `ideal_compute_s` is what the baseline would lead to."""
        parts: Parts = dict.fromkeys(CAUSES)
        parts |= {"data": self.data_s, "communication": self.comm_s}
        if self.ranks:
            latest, compute_s = self.latest, self.common_compute_s(ideal_compute_s)
            # A rank with less than its share of the work makes up for some of its own late data.
            head_start_s = min(max(compute_s - latest.compute_s, 0), latest.data_s)
            data_s = latest.data_s - head_start_s + self.passing_data_s
            parts["data"] = None if self.data_s is None else data_s
            parts["compute"] = compute_s
            parts["imbalance"] = latest.own_s + latest.wait_s - data_s - compute_s
        parts["other"] = self.time_s - sum(filter(None, parts.values()))
        return parts

    @property
    def passing_data_s(self) -> float:
        """What even the latest rank waits for others, in the steps in which their data is late."""
        latest = self.latest
        return min(max((self.data_s or 0) - latest.data_s, 0), latest.wait_s)

    def common_compute_s(self, ideal_s: float | None = None) -> float:
        """The compute that every rank would have, with even batches and no slow rank.

        It exceeds the ideal only as far as the fastest rank does, since any more is imbalance.
        """
        evened = self.evened_compute_s()
        usual_s = median_low(evened)
        return usual_s if ideal_s is None else min(max(ideal_s, min(evened)), usual_s)

    def evened_compute_s(self) -> list[float]:
        """Each rank's compute if its inputs had the mean size. What still differs is its speed."""
        times = [rank.compute_s for rank in self.ranks]
        sizes = [rank.elements for rank in self.ranks if rank.elements]
        if len(sizes) < len(times) or min(sizes) == max(sizes):
            return times
        mean_size = fmean(sizes)
        slope = linear_regression(sizes, times).slope
        slope = min(max(slope, 0), _STEEPEST * fmean(times) / mean_size)
        pairs = zip(times, sizes, strict=True)
        return [max(time_s - slope * (size - mean_size), min(times)) for time_s, size in pairs]

    def with_ranks(self, ranks: Sequence[RankStep]) -> Self:
        """The step if the ranks took these times. Another of them may then be the latest."""
        before, after = self.latest, max(ranks, key=lambda rank: rank.own_s)
        return replace(
            self,
            time_s=self.time_s - before.own_s + after.own_s,
            data_s=after.data_s + self.passing_data_s,
            ranks=tuple(replace(rank, wait_s=before.wait_s) for rank in ranks),
        )


def _ranks(result: Result, step_s: float) -> tuple[RankStep, ...]:
    observed, size = result.observed, result.asked.run.gpus
    if size == 1:  # It waits for no other rank, so all but its wait for data is its own work.
        data_s = result.metrics.data_wait_s or 0.0
        return (RankStep(observed.hosts[0] if observed.hosts else "", data_s, step_s - data_s),)
    ranks = []
    for rank in observed.ranks:
        wait_s = rank.comm_wait_s
        # Without a rank's waits, those in the program's own collectives are part of its compute.
        if rank.compute_s is None or (wait_s is None and observed.other_collectives):
            return ()
        data_s, elements = rank.data_wait_s or 0.0, rank.input_elements
        ranks.append(RankStep(rank.host, data_s, rank.compute_s, wait_s or 0.0, elements))
    return tuple(ranks) if len(ranks) == size else ()
