"""The parts of a result that a rank records whole. `store/result.py` holds them as they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class StageMemory:
    """Memory in one stage, in bytes. Deltas are from the stage's start."""

    device_allocated_delta: int | None = None
    device_peak_delta: int | None = None
    device_peak: int | None = None
    host_rss_delta: int | None = None
    host_peak_delta: int | None = None
    host_peak: int | None = None


@dataclass(frozen=True)
class Exchange:
    """One kind of collective on one process group, in one step."""

    name: str
    """Such as all-reduce, all-gather, reduce-scatter, all-to-all, broadcast, send or recv."""
    ranks: int
    nodes: int
    """The size of its process group, and the nodes which that spans."""
    calls: float
    bytes: int
    """The whole buffers of all those calls, as nccl-tests counts a message."""
    alone_s: float | None = None
    """The time of those calls with no training beside them."""
    time_s: float | None = None
    """Their transfer time during training, hidden or not, without waits for later ranks."""


@dataclass(frozen=True)
class Checkpoint:
    """One rank's part of a checkpoint; in a result, all of it, with the slowest rank's times."""

    bytes: int
    files: int
    save_s: float
    load_s: float | None = None
    source: Literal["measured", "script"] = "measured"
    """Written for `measure.checkpoint`, or the median of those that the script wrote."""
    count: int = 1
    folder: str | None = None


@dataclass(frozen=True)
class Operator:
    """A row of the profiler's table, over the traced steps."""

    name: str
    calls: int
    self_time_s: float
    share: float
