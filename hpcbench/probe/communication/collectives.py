"""Timing collectives with no training beside them. Every rank makes the same calls."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist

from hpcbench.probe.communication.skipping import Traffic
from hpcbench.probe.facts import AllReduce
from hpcbench.probe.rank_sync import RankSync
from hpcbench.probe.sensors.devices import Device
from hpcbench.probe.sensors.host import time_left_s
from hpcbench.store.result import Exchange

_MAX_BYTES = 2**30
_ROUNDS = 3
_LATENCY_CALLS = 10
_REPLAYED_CALLS = 4


class CollectiveTimer:
    """A result is None if any rank has no room for the message, or the job no time."""

    def __init__(self, device: Device, ranks: RankSync, tick: Callable[[], None]) -> None:
        self._place = torch.device("cuda", device.index) if device.kind == "cuda" else "cpu"
        self._ranks, self._tick = ranks, tick
        self._votes = 0

    def all_reduce(self, size: int, group: Any = None) -> AllReduce:
        """At this size, up to 1 GiB, and for one element."""
        size, ranks = min(size, _MAX_BYTES), dist.get_world_size(group)
        seconds = self._time("all-reduce", size, group, 1)
        bandwidth = size * 2 * (ranks - 1) / ranks / seconds if seconds else None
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
        ranks = 1 if name == "all-reduce" else dist.get_world_size(group)
        elements, buffers = max(1, size // 4 // ranks), []
        with suppress(torch.OutOfMemoryError):
            shard = torch.zeros(elements, device=self._place)
            buffers = [shard, shard if ranks == 1 else shard.repeat(ranks)]
        self._votes += 1
        if not self._ranks.all(f"room/{self._votes}", bool(buffers) and time_left_s() > 0):
            return None
        call, times = _collective(name, *buffers), []
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            for _ in range(calls):
                call(group=group)
            buffers[0][0].item()  # waits for the device
            times.append((time.perf_counter() - start) / calls)
            self._tick()
        for buffer in buffers:
            _wait_for_release(buffer)
        # The first round sets up connections and lines the ranks up.
        return median(times[1:])


def _collective(name: str, shard: torch.Tensor, whole: torch.Tensor) -> Callable[..., Any]:
    if name == "all-gather":
        return partial(_either("all_gather_single", "all_gather_into_tensor"), whole, shard)
    if name == "reduce-scatter":
        return partial(_either("reduce_scatter_single", "reduce_scatter_tensor"), shard, whole)
    return partial(dist.all_reduce, whole)


def _either(new_name: str, old_name: str) -> Any:
    return getattr(dist, new_name, None) or getattr(dist, old_name)


def _wait_for_release(buffer: Any) -> None:
    """Gloo's thread needs the GIL to let go of a tensor, and destroying the group holds the GIL."""
    deadline = time.monotonic() + 2
    while buffer.is_cpu and buffer._use_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
