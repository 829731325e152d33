"""A GPU's power, utilisation and other users, through NVML where that exists."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

_SUCCESS = 0
_INSUFFICIENT_SIZE = 7
"""Asked for a list with no room for it, NVML returns this, and the list's length."""
_INTERVAL_S = 0.25
ENERGY_SPAN_S = 5
"""The counter moves every 100 ms, so over a shorter span it can err by more than 2%."""


class NvmlReading(NamedTuple):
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


def usage(samples: Sequence[NvmlReading], window_s: float) -> Usage:
    """Sum up the samples that fall in the window. Energy is their mean power times its length."""
    inside = [sample for sample in samples if sample.age_s <= window_s]
    counters = [(s.age_s, s.energy_j) for s in inside if s.energy_j is not None]
    energy_j = None
    if counters and (span_s := counters[0][0] - counters[-1][0]) >= ENERGY_SPAN_S:
        energy_j = (counters[-1][1] - counters[0][1]) / span_s * window_s
    busy = [sample.utilization for sample in inside if sample.utilization is not None]
    processes = max((sample.processes or 1 for sample in inside), default=1)
    return Usage(energy_j, fmean(busy) if len(busy) >= 4 else None, processes - 1)


class Monitor:
    """Samples one GPU from a thread, since a call to NVML can take milliseconds."""

    def __init__(self, uuid: str) -> None:
        self.driver: str | None = None
        self._readings: list[NvmlReading] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(uuid,), daemon=True).start()

    def stop(self) -> list[NvmlReading]:
        self._stopped.set()
        end = time.monotonic()
        return [reading._replace(age_s=reading.age_s + end) for reading in self._readings[:]]

    def _watch(self, uuid: str) -> None:
        try:
            nvml = ctypes.CDLL("libnvidia-ml.so.1")  # part of the driver
        except OSError:
            return

        def ask(function: str, *arguments: Any, expected: int = _SUCCESS) -> bool:
            if not hasattr(nvml, function):
                return False
            return getattr(nvml, function)(*arguments) in (_SUCCESS, expected)

        if not ask("nvmlInit_v2"):
            return
        version, gpu = ctypes.create_string_buffer(80), ctypes.c_void_p()
        if ask("nvmlSystemGetDriverVersion", version, len(version)):
            self.driver = version.value.decode()
        if not ask("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(gpu)):
            return
        while not self._stopped.wait(_INTERVAL_S):
            energy_j = busy = processes = None
            millijoules, percents = ctypes.c_uint64(), (ctypes.c_uint * 2)()
            if ask("nvmlDeviceGetTotalEnergyConsumption", gpu, ctypes.byref(millijoules)):
                energy_j = millijoules.value / 1000
            moment = time.monotonic()
            if ask("nvmlDeviceGetUtilizationRates", gpu, percents):
                busy = percents[0] / 100
            # Counted, not named: in a container, NVML's process ids are not ours.
            count = ctypes.c_uint(0)
            question = "nvmlDeviceGetComputeRunningProcesses_v2", gpu, ctypes.byref(count), None
            if ask(*question, expected=_INSUFFICIENT_SIZE):
                processes = count.value
            self._readings.append(NvmlReading(-moment, energy_j, busy, processes))
