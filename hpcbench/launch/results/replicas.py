"""Which ranks made up each replica, from what each recorded of its own place.

Groups that a library declares come first. Then ranks that got the same data, hold different weights
and talk to each other during a pass are one replica. `workload.ranks_per_replica` decides the rest.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Self

from hpcbench.findings import Finding
from hpcbench.probe.facts import RankReport
from hpcbench.probe.work_facts import BATCHED, SPLIT, Axis
from hpcbench.spec.layout import Layout
from hpcbench.store.job import Job

Replica = list[RankReport]
"""The ranks that work on the same samples. The first is the one whose samples count."""

STATE_IT = "set workload.ranks_per_replica"


class Replicas:
    """A run's ranks, by replica."""

    def __init__(self, reports: Sequence[RankReport], stated_size: int | None = None) -> None:
        self._reports, self._stated = reports, stated_size
        groups = self._declared()
        if self._stated != len(groups[0]):
            groups = _with_later_stages(_joined_by_data(groups, len(reports)))
        self._only_stated = bool(self._stated and len(groups[0]) == 1 < self._stated)
        if self._stated and self._only_stated:
            groups = _as_stated(reports, self._stated)
        self.groups: list[Replica] = [sorted(group, key=_order) for group in groups]

    @classmethod
    def of(cls, job: Job, reports: Sequence[RankReport]) -> Self:
        is_stated = job.workload.ranks_per_replica and len(reports) == job.run.gpus
        return cls(reports, job.run.gpus // job.run.replicas if is_stated else None)

    @property
    def size(self) -> int:
        """The ranks in one."""
        return len(self.groups[0])

    @property
    def counted(self) -> list[RankReport]:
        """One rank of each."""
        return [group[0] for group in self.groups]

    @cached_property
    def layout(self) -> Layout:
        first = self.groups[0][0]
        cp = len(_peers(first, "cp"))
        first_stages = sum(map(_is_first_stage, self.groups[0])) or self.size
        pp = max(len(_peers(first, "pp")), self.size // first_stages)
        # FSDP also splits the weights among the ranks that split a sequence.
        shards = first.placement.shards
        shards = shards // cp if shards % cp == 0 else shards
        if len(self.groups) % shards:
            shards = 1
        tp = max(1, self.size // (pp * cp))
        return Layout(len(self.groups) // shards, shards, tp=tp, pp=pp, cp=cp)

    def degrees(self) -> dict[str, int | None]:
        """The layout as a result gives it, with None for what could not be told apart."""
        degrees: dict[str, int | None] = asdict(self.layout)
        first = self.groups[0][0]
        if first.placement.gathered_dimension == 0:
            # These split tensors, and yet each has samples of its own.
            degrees["tp"] = tp = len(_peers(first, "tp"))
            degrees["dp_replicate"] = max(1, self.layout.dp_replicate // tp)
        if self._only_stated:
            degrees |= {"tp": None, "pp": None, "cp": None}
        has_whole_weights = first.weights_checksum is not None
        if len(self.groups) > 1 and not (first.placement.data_parallel or has_whole_weights):
            degrees |= {"dp_replicate": None, "dp_shard": None}
        return degrees

    def faults(self) -> Iterator[Finding]:
        """Replicas have different data and equal weights, and a replica's ranks have one batch."""
        sizes = sorted({len(group) for group in self.groups})
        if len(sizes) > 1:
            message = f"some replicas had {sizes[0]} ranks, and others {sizes[-1]}"
            yield Finding("layout", message, STATE_IT)
        elif self._stated and self._stated != self.size:
            message = f"a replica had {self.size} ranks, not {self._stated}"
            yield Finding("layout", message, "correct workload.ranks_per_replica")
        yield from self._different_weights()
        for first, second, *_ in _alike(self.counted, lambda report: report.data_checksum):
            remedy = "shard the data among the replicas, as DistributedSampler does"
            if first.weights_checksum != second.weights_checksum:
                remedy += f"; or if they split one model, {STATE_IT}"
            yield Finding("data", f"{_pair(first, second)} got the same batches", remedy)
        for first, *others in self.groups:
            for other in others:
                if other.rank in _peers(first, "tp") and _inputs_differ(first, other):
                    message = f"{_pair(first, other)} split one model, but got different batches"
                    yield Finding("data", message, "give tensor-parallel ranks the same data")

    def _different_weights(self) -> Iterator[Finding]:
        ordered = [sorted(group, key=_place) for group in self.groups]
        parts: Iterable[Sequence[RankReport]] = zip(*ordered, strict=False)
        if self._only_stated:
            parts = [self._reports]  # only their wrappers tell which hold the same part
        for same_part in parts:
            for first, *others in _alike(same_part, self._weights_key):
                for other in others:
                    if other.weights_checksum != first.weights_checksum:
                        ended = f"{_pair(first, other)} ended with different weights"
                        remedy = f"if they split one model, {STATE_IT}" if self.size == 1 else ""
                        yield Finding("weights", f"{ended}: they did not share gradients", remedy)

    def _weights_key(self, report: RankReport) -> Hashable:
        wrapper = report.placement.data_parallel
        if not report.weights_checksum or (self._only_stated and not wrapper):
            return None
        # With loaders of uneven length, ranks close their windows at different points of training.
        return report.position, self._only_stated and wrapper

    def _declared(self) -> list[Replica]:
        by_rank = {report.rank: report for report in self._reports}
        groups = []
        while by_rank:
            group = [by_rank.pop(min(by_rank))]
            for member in group:  # it grows as they are found
                for axis, ranks in member.placement.groups.items():
                    if not (axis == "tp" and member.placement.gathered_dimension == 0):
                        group += [by_rank.pop(rank) for rank in ranks if rank in by_rank]
            groups.append(group)
        return groups

    def parts_of_sequences(self, replica: Replica) -> list[RankReport]:
        """The ranks whose tokens add up to the replica's."""
        first = replica[0]
        peers = set(_peers(first, "cp"))
        if first.placement.gathered_dimension == 1:
            peers |= set(_peers(first, "tp"))
        parts = [report for report in replica if report.rank in peers]
        # A model may be given whole sequences, and split them itself.
        return parts if len({r.placement.input_checksum for r in parts}) > 1 else [first]

    def parameters(self) -> tuple[int, int] | None:
        """The whole model's, and those that train. None if some ranks' slices cannot be told."""
        replica, layout = self.groups[0], self.layout
        if any(report.notes.parameters is None for report in replica):
            return None
        held: Counter[tuple[Hashable, int, bool]] = Counter()
        for report in replica:
            place, stage = report.placement, self._stage(report)
            own: Counter[tuple[Hashable, int, bool]] = Counter()
            managed = report.notes.parameters or 0
            managed_trains = report.notes.trainable_parameters or 0
            for part in place.weights:
                where = (part.is_slice and self._slice(report), part.may_be_tied or stage)
                own[(part.fingerprint, where), part.elements, part.trains] += 1
                managed -= part.elements
                managed_trains -= part.elements * part.trains
            if managed and layout.tp > 1 and not place.sharded_over_tp:
                return None
            own[stage, managed_trains, True] = own[stage, managed - managed_trains, False] = 1
            held |= own
        total = sum(elements * count for (_, elements, _), count in held.items())
        return total, sum(elements * n for (_, elements, trains), n in held.items() if trains)

    def flops_per_step(self) -> float | None:
        """A replica's. Work that several of its ranks do alike, such as a whole head's, is one."""
        replica = self.groups[0]
        ranks_with = Counter(
            (self._stage(r), name) for r in replica for name in r.placement.products
        )
        # Slices that were drawn from one seed stay equal, and then so do all ranks' heads.
        are_alike = any(n > 1 and name.startswith(SPLIT) for (_, name), n in ranks_with.items())
        own_work = (SPLIT, BATCHED) if are_alike else (SPLIT,)
        done: dict[Hashable, float] = {}
        for report in replica:
            flops = report.counts.flops_per_step
            if flops is None:
                return None
            for name, share in (report.placement.products or {"": 1.0}).items():
                is_own = not name or name.startswith(own_work)
                done[report.rank if is_own else self._stage(report), name] = flops * share
        return sum(done.values())

    def _stage(self, report: RankReport) -> Hashable:
        if "pp" in report.placement.groups:
            return "stage", _index(report, "pp")
        # Without a declared pipeline, the middle stages can be told apart only by their ranks.
        return "stage", report.placement.receives and self.layout.pp > 1 and (
            self.layout.pp == 2 or report.rank
        )

    def _slice(self, report: RankReport) -> Hashable:
        return "slice", _index(report, "tp") if "tp" in report.placement.groups else report.rank


def _peers(report: RankReport, axis: Axis) -> list[int]:
    return report.placement.groups.get(axis, [report.rank])


def _index(report: RankReport, axis: Axis) -> int:
    return _peers(report, axis).index(report.rank)


def _is_first_stage(report: RankReport) -> bool:
    return not report.placement.receives


def _place(report: RankReport) -> tuple[int, ...]:
    """Orders a replica's ranks alike in every replica."""
    return _index(report, "pp"), report.placement.receives, report.rank


def _order(report: RankReport) -> tuple[int, ...]:
    """The first stage has the tokens. A script that counts for itself may do so on any one rank."""
    has_samples = any(report.series.samples)
    return not has_samples, report.placement.receives, _index(report, "pp"), report.rank


def _pair(first: RankReport, second: RankReport) -> str:
    return f"ranks {first.rank} and {second.rank}"


def _inputs_differ(first: RankReport, other: RankReport) -> bool:
    inputs = first.placement.input_checksum, other.placement.input_checksum
    is_joined = first.placement.gathered_dimension is not None
    is_same = first.data_checksum == other.data_checksum or inputs[0] == inputs[1]
    return all(inputs) and not (is_same or is_joined or first.notes.script_counts)


def _alike(
    reports: Iterable[RankReport], key: Callable[[RankReport], Hashable]
) -> list[list[RankReport]]:
    """The groups of two or more that have equal keys, other than None."""
    groups: dict[Hashable, list[RankReport]] = {}
    for report in reports:
        if (value := key(report)) is not None:
            groups.setdefault(value, []).append(report)
    return [group for group in groups.values() if len(group) > 1]


def _joined_by_data(groups: list[Replica], ranks: int) -> list[Replica]:
    by_data: dict[Hashable, list[Replica]] = {}
    for group in groups:
        first = min(group, key=_order)
        # A later stage's input differs from the first's, so it matches only by a loader's batches.
        by_data.setdefault(first.data_checksum or first.rank, []).append(group)
    joined = []
    for same in by_data.values():
        if len(same) > 1 and _split_one_model([min(group, key=_order) for group in same], ranks):
            joined.append([report for group in same for report in group])
        else:
            joined += same
    return joined


def _split_one_model(reports: list[RankReport], ranks: int) -> bool:
    """Or else they were meant to be replicas, and are given the same data by mistake."""
    places = [report.placement for report in reports]
    wrappers = [place.data_parallel for place in places if place.data_parallel]
    if len(set(wrappers)) < len(wrappers) or any(n * len(reports) > ranks for _, n in wrappers):
        return False
    checksums = [report.weights_checksum for report in reports if report.weights_checksum]
    differ = len(set(checksums)) == len(checksums) and bool(checksums or wrappers)
    return differ and any(place.communicates or place.sends for place in places)


def _with_later_stages(groups: list[Replica]) -> list[Replica]:
    """Pipeline stages that get no data of their own are shared out among the first stages."""
    first = [group for group in groups if any(map(_is_first_stage, group))]
    later = [group for group in groups if not any(map(_is_first_stage, group))]
    all_send = all(min(group, key=_order).placement.sends for group in first)
    if not (first and later and all_send) or len(later) % len(first):
        return groups
    for number, group in enumerate(later):
        first[number % len(first)] = first[number % len(first)] + group
    return first


def _as_stated(reports: Sequence[RankReport], size: int) -> list[Replica]:
    """Ranks with the same data are together, and otherwise neighbours are."""
    first_with: dict[Hashable, int] = {}
    for report in reports:
        first_with.setdefault(report.data_checksum or report.rank, report.rank)
    ordered = sorted(reports, key=lambda report: first_with[report.data_checksum or report.rank])
    counting = [report for report in reports if any(report.series.samples)]
    if len(counting) * size == len(reports):
        others = [report for report in ordered if not any(report.series.samples)]
        return [[one, *others[n :: len(counting)]] for n, one in enumerate(counting)]
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
