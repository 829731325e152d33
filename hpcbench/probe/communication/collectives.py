"""A run's own collectives, timed with no training beside them. Every rank makes the same calls."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch.distributed as dist

from hpcbench.cluster.kit.collectives import PASSES, allocate, bus_bandwidth
from hpcbench.probe.facts import AllReduce
from hpcbench.probe.rank_sync import RankSync
from hpcbench.probe.sensors.deadline import time_left_s
from hpcbench.probe.sensors.devices import Device
from hpcbench.probe.watch_facts import Channel, WatchedStep

_MAX_BYTES = 2**30
_ROUNDS = 3
_LATENCY_CALLS = 10
_REPLAYED_CALLS = 4


class CollectiveTimer:
    """A result is None if any rank has no room for the message, or the job no time."""

    def __init__(self, device: Device, ranks: RankSync, tick: Callable[[], None]) -> None:
        self._place = f"cuda:{device.index}" if device.kind == "cuda" else "cpu"
        self._ranks, self._tick = ranks, tick
        self._votes = 0

    def all_reduce(self, size: int, group: Any = None) -> AllReduce:
        """At this size, up to 1 GiB, and for one element."""
        size, ranks = min(size, _MAX_BYTES), dist.get_world_size(group)
        seconds = self._time("all-reduce", size, group, 1)
        bandwidth = bus_bandwidth("all-reduce", size, ranks, seconds) if seconds else None
        return AllReduce(size, bandwidth, self._time("all-reduce", 1, group, _LATENCY_CALLS))

    def replay(
        self, steps: Sequence[WatchedStep], groups: Mapping[Channel, Any]
    ) -> dict[int, float]:
        """By channel, a step's time for the kinds that can be timed, each at its mean size."""
        channels = list(groups)
        sizes: dict[int, list[int]] = defaultdict(list)
        for step in steps:
            for call in step.calls:
                if call.counts and channels[call.channel].name in PASSES:
                    sizes[call.channel].append(call.bytes)
        order = sorted(sizes, key=lambda index: _shape(channels[index]))
        # Each rank times its own groups, in turns that all take together, or else they would hang.
        shapes = [_shape(channels[index]) for index in order]
        is_alike = self._ranks.agree("replay/shapes", str(shapes)) == str(shapes)
        if not self._ranks.all("replay", is_alike and len(set(shapes)) == len(shapes)):
            return {}
        alone_s = {}
        for index in order:
            channel, calls = channels[index], len(sizes[index]) / len(steps)
            plan = [round(fmean(sizes[index])), min(_REPLAYED_CALLS, max(1, round(calls)))]
            topic = f"plan/{self._votes}/{channel.ranks[0]}"
            size, replayed = json.loads(self._ranks.agree(topic, json.dumps(plan)))
            if seconds := self._time(channel.name, size, groups[channel], replayed):
                alone_s[index] = seconds * calls
        return alone_s

    def _time(self, name: str, size: int, group: Any, calls: int) -> float | None:
        """The median time of a call, where `calls` are made back to back."""
        collective = allocate(name, size, self._place, group)
        self._votes += 1
        if not self._ranks.all(f"room/{self._votes}", bool(collective) and time_left_s() > 0):
            return None
        assert collective
        return collective.time(calls, _ROUNDS, self._tick)


def group_of_node(ranks: RankSync, per_node: int) -> Any:
    """A new group of this node's ranks, or None if they cannot make one. Every rank must call it.

    Each rank makes only its own. `new_subgroups` has all ranks split NCCL's communicator once for
    every node, which can outlast the hang limit.
    """
    first = ranks.rank - ranks.rank % per_node
    # Torch names such a group by the number of those that the rank has, so that must be equal.
    known = str(len(dist.distributed_c10d._world.pg_names))
    is_alike = ranks.agree(f"groups/{first}", known) == known
    if not ranks.all("node groups", is_alike and dist.get_backend() != "mpi"):
        return None
    return dist.new_group(list(range(first, first + per_node)), use_local_synchronization=True)


def _shape(channel: Channel) -> tuple[str, int, int]:
    """What the groups along one axis of a mesh have in common."""
    return channel.name, len(channel.ranks), max(channel.ranks) - min(channel.ranks)
