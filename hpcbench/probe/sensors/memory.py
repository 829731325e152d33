"""A rank's device memory and resident host memory, stage by stage."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path

from hpcbench.probe.records import StageMemory
from hpcbench.probe.sensors.devices import Device, find_device


class MemoryStages:
    """Until a stage is entered, `init` runs from the start of the process, and has no deltas."""

    def __init__(self) -> None:
        self.stages: dict[str, StageMemory] = {}
        self._stage: str | None = "init"
        self._host_start: int | None = None
        self._device_start: int | None = None
        self._old_host_peak = self._device_peak = 0

    def note_peak(self, device: Device | None) -> None:
        """Keep the device's peak so far, which a script that logs it may reset."""
        self._device_peak = max(self._device_peak, _device_memory(device)[1] or 0)

    def enter(self, stage: str | None) -> None:
        """End the current stage and begin another, or none. A repeated stage starts afresh."""
        device = find_device()
        host, host_peak = _host_memory()
        allocated, device_peak = _device_memory(device)
        device_peak, self._device_peak = device_peak and max(device_peak, self._device_peak), 0
        if host_peak is not None and host_peak <= self._old_host_peak:
            host_peak = None
        if self._stage:
            self.stages[self._stage] = StageMemory(
                device_allocated_delta=_minus(allocated, self._device_start),
                device_peak_delta=_minus(device_peak, self._device_start),
                device_peak=device_peak,
                host_rss_delta=_minus(host, self._host_start),
                host_peak_delta=_minus(host_peak, self._host_start),
                host_peak=host_peak,
            )
        self._stage, self._host_start, self._device_start = stage, host, allocated or 0
        if not stage:
            return
        if device and device.kind == "cuda":
            sys.modules["torch"].cuda.reset_peak_memory_stats(device.index)
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            # Then a stage's peak is known only if it is a new record.
            self._old_host_peak = _host_memory()[1] or 0


def _minus(value: int | None, start: int | None) -> int | None:
    return None if value is None or start is None else value - start


def _host_memory() -> tuple[int | None, int | None]:
    """Resident bytes now, and at their peak. Only Linux tells."""
    with suppress(OSError, KeyError):
        sizes = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        return int(sizes["VmRSS"]) * 1024, int(sizes["VmHWM"]) * 1024
    return None, None


def _device_memory(device: Device | None) -> tuple[int | None, int | None]:
    if device and device.kind == "cuda":
        cuda = sys.modules["torch"].cuda
        return cuda.memory_allocated(device.index), cuda.max_memory_allocated(device.index)
    on_mps = device and device.kind == "mps"
    return sys.modules["torch"].mps.current_allocated_memory() if on_mps else None, None
