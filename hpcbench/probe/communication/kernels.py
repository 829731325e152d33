"""On a GPU, only the profiler tells when a collective ran, and whether anything ran beside it."""

from __future__ import annotations

import tempfile
from pathlib import Path

import torch
from torch import profiler

from hpcbench.probe.kernel_trace import KernelTrace, read_trace


class KernelProfiler:
    """Records a GPU's kernels from now on."""

    def __init__(self) -> None:
        kinds = profiler.ProfilerActivity
        if kinds.CUDA not in profiler.supported_activities():
            raise RuntimeError("this build of torch cannot profile a GPU")
        if torch._C._autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("the script runs a profiler of its own")
        self._profiler = profiler.profile(activities=[kinds.CPU, kinds.CUDA])
        self._profiler.start()

    def stop(self) -> None:
        self._profiler.stop()

    def trace(self) -> KernelTrace:
        """Once it has stopped."""
        with tempfile.TemporaryDirectory(prefix="hpcbench-") as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            with path.open(encoding="utf-8", errors="replace") as file:
                trace = read_trace(file)
        if not trace.compute:
            raise RuntimeError("the profiler saw no kernel; another tool may be using CUPTI")
        return trace
