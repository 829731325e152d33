"""A GPU's energy, utilisation and other users, from NVIDIA's NVML or from AMD's files in /sys."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Optional

_SUCCESS = 0
_INSUFFICIENT_SIZE = 7
"""Asked for a list with no room for it, NVML returns this, and the list's length."""
_INTERVAL_S = 0.25
ENERGY_SPAN_S = 5
"""NVML's counter moves every 100 ms, so over a shorter span it can err by more than 2%."""

Values = tuple[Optional[float], Optional[float], Optional[int]]
"""A reading's energy, utilisation and processes."""


class GpuReading(NamedTuple):
    """One reading. What the device does not report is None."""

    age_s: float
    """Seconds before the end of the window."""
    energy_j: float | None
    utilization: float | None
    processes: int | None


class Usage(NamedTuple):
    """A GPU over the timed window."""

    energy_j: float | None = None
    utilization: float | None = None
    other_processes: int = 0


def usage(samples: Sequence[GpuReading], window_s: float) -> Usage:
    """Sum up the samples that fall in the window. Energy is their mean power times its length."""
    inside = [sample for sample in samples if sample.age_s <= window_s]
    counters = [(s.age_s, s.energy_j) for s in inside if s.energy_j is not None]
    energy_j = None
    if counters and (span_s := counters[0][0] - counters[-1][0]) >= ENERGY_SPAN_S:
        energy_j = (counters[-1][1] - counters[0][1]) / span_s * window_s
    busy = [sample.utilization for sample in inside if sample.utilization is not None]
    processes = max((sample.processes or 1 for sample in inside), default=1)
    return Usage(energy_j, fmean(busy) if len(busy) >= 4 else None, processes - 1)


def total_energy_j(gpus: Sequence[Usage], device_name: str) -> float | None:
    """An MI250's first die reports the power of both, and its second none.

    So their sum is the run's own only where it has as many second dies as first ones.
    """
    known = [gpu.energy_j for gpu in gpus if gpu.energy_j is not None]
    second_dies = len(gpus) / 2 if "MI250" in device_name else 0
    return sum(known) if len(known) == len(gpus) and known.count(0) == second_dies else None


class Nvml:
    """One NVIDIA GPU. The library is part of the driver."""

    def __init__(self, uuid: str) -> None:
        self.driver: str | None = None
        self._uuid, self._gpu = uuid, ctypes.c_void_p()

    def open(self) -> bool:
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return False
        if not self._ask("nvmlInit_v2"):
            return False
        version = ctypes.create_string_buffer(80)
        if self._ask("nvmlSystemGetDriverVersion", version, len(version)):
            self.driver = version.value.decode()
        return self._ask("nvmlDeviceGetHandleByUUID", self._uuid.encode(), ctypes.byref(self._gpu))

    def read(self) -> Values:
        gpu, energy_j, busy, processes = self._gpu, None, None, None
        # Counted, not named: in a container, NVML's process ids are not ours.
        count = ctypes.c_uint(0)
        question = "nvmlDeviceGetComputeRunningProcesses_v2", gpu, ctypes.byref(count), None
        if self._ask(*question, expected=_INSUFFICIENT_SIZE):
            processes = count.value
        millijoules, percents = ctypes.c_uint64(), (ctypes.c_uint * 2)()
        if self._ask("nvmlDeviceGetUtilizationRates", gpu, percents):
            busy = percents[0] / 100
        # Last, since the reading's time is taken next.
        if self._ask("nvmlDeviceGetTotalEnergyConsumption", gpu, ctypes.byref(millijoules)):
            energy_j = millijoules.value / 1000
        return energy_j, busy, processes

    def _ask(self, function: str, *arguments: Any, expected: int = _SUCCESS) -> bool:
        if not hasattr(self._library, function):
            return False
        return getattr(self._library, function)(*arguments) in (_SUCCESS, expected)


class Amdgpu:
    """One AMD GPU, by its folder among the PCI devices. Its energy is its power, added up."""

    def __init__(self, folder: Path) -> None:
        self.driver: str | None = None
        self._folder = folder
        self._energy_j = 0.0

    def open(self) -> bool:
        with suppress(OSError):
            self.driver = (self._folder / "driver/module/version").read_text().strip()
        self._power_files = [
            *self._folder.glob("hwmon/*/power1_average"),
            *self._folder.glob("hwmon/*/power1_input"),
        ]
        self._read_at = time.monotonic()
        return (self._folder / "gpu_busy_percent").exists()

    def read(self) -> Values:
        percent = _first_number([self._folder / "gpu_busy_percent"])
        microwatts = _first_number(self._power_files) or 0
        before, self._read_at = self._read_at, time.monotonic()
        self._energy_j += microwatts / 1e6 * (self._read_at - before)
        return self._energy_j, None if percent is None else percent / 100, None


def _first_number(files: Sequence[Path]) -> int | None:
    for file in files:
        with suppress(OSError, ValueError):  # a sensor that the GPU lacks fails when it is read
            return int(file.read_text())
    return None


class Monitor:
    """Samples one GPU from a thread, since a reading can take milliseconds."""

    def __init__(self, gpu: Nvml | Amdgpu) -> None:
        self.gpu = gpu
        self._readings: list[GpuReading] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> list[GpuReading]:
        self._stopped.set()
        end = time.monotonic()
        return [reading._replace(age_s=reading.age_s + end) for reading in self._readings[:]]

    def _watch(self) -> None:
        if not self.gpu.open():
            return
        while not self._stopped.wait(_INTERVAL_S):
            values = self.gpu.read()
            self._readings.append(GpuReading(-time.monotonic(), *values))
