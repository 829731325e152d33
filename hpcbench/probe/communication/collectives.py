"""A run's own collectives, timed with no training beside them. Every rank makes the same calls."""

from __future__ import annotations

import json
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch.distributed as dist

from hpcbench.cluster.kit.collectives import allocate, bus_bandwidth
from hpcbench.probe.communication.skipping import Traffic
from hpcbench.probe.facts import AllReduce
from hpcbench.probe.rank_sync import RankSync
from hpcbench.probe.records import Exchange
from hpcbench.probe.sensors.deadline import time_left_s
from hpcbench.probe.sensors.devices import Device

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

    def replay(self, traffic: Traffic, steps: int, ranks_per_node: int) -> list[Exchange]:
        """A step's collectives, each kind timed at its mean size on its own group."""
        exchanges = []
        # Ranks meet them in one order, since the real ones would hang otherwise.
        for (name, group), sizes in traffic.items():
            ranks, calls = dist.get_process_group_ranks(group), len(sizes) / steps
            plan = [round(fmean(sizes)), min(_REPLAYED_CALLS, max(1, round(calls)))]
            size, replayed = json.loads(self._ranks.agree(f"plan/{self._votes}", json.dumps(plan)))
            seconds = self._time(name, size, group, replayed)
            exchanges.append(
                Exchange(
                    name=name,
                    ranks=len(ranks),
                    nodes=len({rank // ranks_per_node for rank in ranks}),
                    calls=calls,
                    bytes=round(sum(sizes) / steps),
                    alone_s=seconds and seconds * calls,
                )
            )
        return exchanges

    def _time(self, name: str, size: int, group: Any, calls: int) -> float | None:
        """The median time of a call, where `calls` are made back to back."""
        collective = allocate(name, size, self._place, group)
        self._votes += 1
        if not self._ranks.all(f"room/{self._votes}", bool(collective) and time_left_s() > 0):
            return None
        assert collective
        return collective.time(calls, _ROUNDS, self._tick)
