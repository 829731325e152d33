"""What a rank records of its collectives. `launch/results/` compares the ranks' records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from hpcbench.probe.spans import Interval

MESSAGES = ("send", "recv")


class Channel(NamedTuple):
    """One kind of collective among the same ranks."""

    name: str
    ranks: tuple[int, ...]
    """In the default group. For a message: the sender, and then the receiver."""


class SeenCall(NamedTuple):
    """One collective on one rank. Times are seconds on that rank's clock."""

    channel: int
    """An index into the rank's `channels`."""
    bytes: int
    start: float
    end: float
    counts: bool = True
    """False during a wait for data or a pause, whose time is booked already."""
    awaited: float | None = None
    """For a message that tells its end only to a rank that waits for it: when that wait began."""


@dataclass
class WatchedStep:
    """A step after the window."""

    number: int
    """Its index in the rank's series."""
    calls: list[SeenCall] = field(default_factory=list)
    compute: list[Interval] = field(default_factory=list)
    """When the rank computed beside those calls."""
    input_elements: int = 0
    other_calls: int = 0
    """How many of the calls were not DDP's or FSDP's."""
