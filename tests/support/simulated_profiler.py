"""Torch's profiler for the simulated CUDA device, with traces in the form of real ones."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.simulated_cuda import gpu, streams, tensors


def install():
    torch.profiler.supported_activities = lambda: {torch.profiler.ProfilerActivity.CUDA}
    torch.profiler.profile = Profile


class Profile:
    def __init__(self, activities):
        self._events, self._patch, self._marked = [], pytest.MonkeyPatch(), 0.0

    def start(self):
        launch, collective, backend = streams.Stream.launch, tensors.collective, dist.get_backend

        def traced_launch(stream, seconds):
            launch(stream, seconds)
            self._kernel("gemm", gpu.now, stream.busy_until - seconds, stream.busy_until)

        def traced_collective(*args):
            start = max(gpu.stream.busy_until, gpu.nccl_stream.busy_until, gpu.now)
            before = gpu.collectives.total()
            with pytest.MonkeyPatch.context() as patch:
                if args[0].namespace == "_c10d_functional":  # its output is not allocated yet
                    patch.setattr(torch.Tensor, "is_cuda", True)
                result = collective(*args)
            if gpu.collectives.total() > before:
                self._kernel("ncclDevKernel", self._marked, start, gpu.nccl_stream.busy_until)
            return result

        def get_backend(group=None):
            on_host = (group or dist.group.WORLD).group_name in tensors.Nccl.host_groups
            return backend(group) if on_host else "nccl"

        self._patch.setattr(streams.Stream, "launch", traced_launch)
        self._patch.setattr(tensors, "collective", traced_collective)
        self._patch.setattr(dist, "get_backend", get_backend)
        self._patch.setattr(torch.profiler, "record_function", self._annotation)

    def stop(self):
        self._patch.undo()

    def export_chrome_trace(self, path):
        Path(path).write_text(json.dumps({"traceEvents": self._events}))

    @contextmanager
    def _annotation(self, name):
        start = gpu.now
        self._marked = start + gpu.launch_s / 2
        yield
        gpu.sleep(gpu.launch_s)
        self._add("user_annotation", name, start, gpu.now)

    def _kernel(self, name, launched, start, end):
        number = len(self._events)
        self._add("cuda_runtime", "cudaLaunchKernel", launched, launched, correlation=number)
        self._add("kernel", name, start, end, correlation=number)

    def _add(self, category, name, start, end, **args):
        times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
        self._events.append({"ph": "X", "cat": category, "name": name, "args": args} | times)
