"""The software and hardware that a rank runs on."""

from __future__ import annotations

import gc
import os
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hpcbench import __version__
from hpcbench.probe.sensors.devices import Device, cpu_name
from hpcbench.probe.sensors.packages import imported_packages, may_use

_LIBRARIES = ("transformers", "accelerate", "peft", "deepspeed")
"""These can change a speed, so they are also named where the program uses them through another."""


def compile_seconds() -> float | None:
    """The time that `torch.compile` has taken in this process, if it has run."""
    utils = sys.modules.get("torch._dynamo.utils")
    spent = getattr(utils, "cumulative_time_spent_ns", {})
    nanoseconds = spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)
    return nanoseconds / 1e9 or None


def graph_breaks() -> int | None:
    """How often `torch.compile` has had to split a graph, if it has run."""
    if compile_seconds() is None:
        return None
    return int(sum(sys.modules["torch._dynamo.utils"].counters["graph_break"].values()))


class CollectorClock:
    """Times the pauses of Python's garbage collector, by the step that they fall in."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step, self._started = current_step, time.perf_counter()
        self._seconds: defaultdict[int, float] = defaultdict(float)
        gc.callbacks.append(self._note)

    def stop(self) -> dict[int, float]:
        with suppress(ValueError):
            gc.callbacks.remove(self._note)
        return dict(self._seconds)

    def _note(self, phase: str, details: object) -> None:
        before, self._started = self._started, time.perf_counter()
        if phase == "stop":
            self._seconds[self._current_step()] += self._started - before


def versions(device: Device | None) -> dict[str, str]:
    """The versions of Python and of the packages that the program has loaded."""
    imported = imported_packages()
    found = {"hpcbench": __version__, "python": platform.python_version(), **imported}
    main = getattr(sys.modules["__main__"], "__package__", None) or ""
    is_built_in = main.startswith("hpcbench.workloads")
    users = imported.keys() - {"hpcbench"}
    for name in ("torch", "numpy", *_LIBRARIES):
        version = getattr(sys.modules.get(name), "__version__", None)
        # A site's start-up code, or a fork server, may have loaded it for nothing.
        if version and (is_built_in or name not in _LIBRARIES or may_use(users, name)):
            found[name] = str(version)
    if device and device.kind == "cuda":
        import torch

        hip, cuda = torch.version.hip, str(torch.version.cuda)
        found |= {"rocm": hip} if hip else {"cuda": cuda}
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def hardware(device: Device | None) -> dict[str, Any]:
    """The CPU, memory, system and GPU of this rank's node."""
    found: dict[str, Any] = {
        "cpu": cpu_name(),
        "cpu_cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    if device and device.kind != "cpu":
        found["gpu"] = device.name
    if device and device.kind == "cuda":
        properties = sys.modules["torch"].cuda.get_device_properties(device.index)
        found["gpu_memory_bytes"] = properties.total_memory
    return found
