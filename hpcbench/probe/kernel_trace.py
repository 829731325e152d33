"""Reading a trace of torch's profiler: when a GPU computed, and when it ran each collective."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from hpcbench.probe.spans import Interval

MARK = "hpcbench::collective "
"""With a number, the name of the annotation that is put round each call."""

_COLLECTIVE_KERNEL = re.compile(r"(void )?(nccl|rccl|msccl)\w*kernel", re.IGNORECASE)
_LAUNCHES = ("cuda_runtime", "cuda_driver")


class Kernel(NamedTuple):
    """Times are in seconds."""

    start: float
    end: float
    launched: float | None
    """On the host. None if that was before the trace began."""


@dataclass
class KernelTrace:
    """One rank's kernels. Copies of memory are neither compute nor collectives."""

    compute: list[Interval] = field(default_factory=list)
    collectives: list[Kernel] = field(default_factory=list)
    marks: dict[int, Interval] = field(default_factory=dict)
    """By number: when the host made each call."""

    def kernels_of(self, calls: Sequence[int]) -> tuple[dict[int, Interval], int]:
        """When the GPU ran each of these marked calls, and how many kernels belong to none.

        A kernel belongs to the call that launched it. NCCL launches the calls of a batch, such as
        a pipeline's sends and receives, as one kernel after the last of them.
        """
        marked = sorted((self.marks[number], number) for number in calls if number in self.marks)
        starts = [start for (start, _), _ in marked]
        launches = [
            (k.launched, k.start, k.end) for k in self.collectives if k.launched is not None
        ]
        found: dict[int, Interval] = {}
        served = strays = 0
        for launched, start, end in sorted(launches):
            begun = bisect_right(starts, launched)
            if begun and launched <= marked[begun - 1][0][1]:
                owners = marked[begun - 1 : begun]
            else:
                owners = marked[served:begun]
            served = begun
            strays += not owners
            for _, number in owners:
                first, last = found.get(number, (start, end))
                found[number] = min(first, start), max(last, end)
        return found, strays


def read_trace(file: IO[str]) -> KernelTrace:
    """Read what `export_chrome_trace` wrote."""
    kernels: list[tuple[str, float, float, int]] = []
    launches: dict[int, float] = {}
    marks: dict[int, tuple[float, float]] = {}

    def take(event: dict[str, Any]) -> dict[str, Any] | None:
        """Events are dropped as they are parsed, since all of them could fill the memory."""
        if "ph" not in event:
            return event
        category, name = event.get("cat"), event.get("name", "")
        if category == "kernel":
            kernels.append((name, event["ts"], event["dur"], event["args"]["correlation"]))
        elif category in _LAUNCHES:
            launches[event["args"]["correlation"]] = event["ts"]
        elif category == "user_annotation" and name.startswith(MARK):
            marks[int(name.removeprefix(MARK))] = event["ts"], event["dur"]
        return None

    json.load(file, object_hook=take)
    # Microseconds since 1970 would lose their last digits as seconds.
    origin = min(launches.values(), default=0)

    def interval(start_us: float, length_us: float) -> Interval:
        return (start_us - origin) / 1e6, (start_us - origin + length_us) / 1e6

    trace = KernelTrace(marks={number: interval(*mark) for number, mark in marks.items()})
    for name, start_us, length_us, launch in kernels:
        if _COLLECTIVE_KERNEL.match(name):
            launched = interval(launches[launch], 0)[0] if launch in launches else None
            trace.collectives.append(Kernel(*interval(start_us, length_us), launched))
        else:
            trace.compute.append(interval(start_us, length_us))
    return trace
