"""Timing a collective with no training beside it. Every rank of its group makes the same calls."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1}
"""The collectives that can be timed, and how often each sends its message round a ring."""

_ELEMENT_BYTES = 4
_RELEASE_S = 2


def allocate(
    name: str, size_bytes: int, device: torch.device | str, group: Any = None
) -> Collective | None:
    """A collective with its buffers, or None if this rank has no room for them.

    `size_bytes` is the whole message, not one rank's shard. This makes no call to other ranks, so
    the caller must find out whether all of them had room.
    """
    if name not in PASSES:
        raise ValueError(f"cannot time {name!r}; use one of {', '.join(PASSES)}")
    shards = 1 if name == "all-reduce" else dist.get_world_size(group)
    elements = max(1, size_bytes // _ELEMENT_BYTES // shards)
    try:
        shard = torch.zeros(elements, dtype=torch.float32, device=device)
        whole = shard if shards == 1 else shard.repeat(shards)
    except RuntimeError as error:
        # The CPU's allocator has no exception of its own.
        if isinstance(error, torch.cuda.OutOfMemoryError) or "can't allocate memory" in str(error):
            return None
        raise
    return Collective(name, shard, whole, group)


def bus_bandwidth(name: str, size_bytes: int, ranks: int, seconds: float) -> float:
    """Bytes a second as nccl-tests defines them, which can be compared with a link's rate."""
    return size_bytes * PASSES[name] * (ranks - 1) / ranks / seconds


class Collective:
    """One collective at one size, ready to be timed."""

    def __init__(self, name: str, shard: torch.Tensor, whole: torch.Tensor, group: Any) -> None:
        self._shard, self._whole = shard, whole
        if name == "all-gather":
            gather = _either("all_gather_single", "all_gather_into_tensor")
            self._call = partial(gather, whole, shard, group=group)
        elif name == "reduce-scatter":
            scatter = _either("reduce_scatter_single", "reduce_scatter_tensor")
            self._call = partial(scatter, shard, whole, group=group)
        else:
            self._call = partial(dist.all_reduce, whole, group=group)

    def time(self, calls: int, rounds: int, tick: Callable[[], None] = lambda: None) -> float:
        """The seconds that a call takes: the median of `rounds`, each of `calls` back to back.

        `tick` is called after each round, outside the timing.
        """
        seconds = []
        for _ in range(1 + rounds):
            began = time.perf_counter()
            for _ in range(calls):
                self._call()
            self._shard[0].item()  # waits for the device
            seconds.append((time.perf_counter() - began) / calls)
            tick()
        _wait_for_release(self._shard)
        _wait_for_release(self._whole)
        # The first round sets up connections and lines the ranks up.
        return median(seconds[1:])


def _either(new_name: str, old_name: str) -> Any:
    return getattr(dist, new_name, None) or getattr(dist, old_name)


def _wait_for_release(buffer: Any) -> None:
    """Gloo's thread needs the GIL to let go of a tensor, and destroying the group holds the GIL."""
    if not buffer.is_cpu:
        return
    if not hasattr(buffer, "_use_count"):  # older releases of torch do not say who holds it
        time.sleep(0.02)
        return
    deadline = time.monotonic() + _RELEASE_S
    while buffer._use_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
