"""Traces of a few steps by torch.profiler, and the operators that took longest in them."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcbench.probe.progress import Progress
from hpcbench.probe.records import Operator
from hpcbench.probe.sensors.devices import Device

_TOP = 15


class Tracer:
    """Runs the profiler's schedule on one rank, from now on."""

    def __init__(
        self, settings: dict[str, Any], device: Device, folder: Path, rank: int, progress: Progress
    ) -> None:
        from torch import profiler

        self.files: list[str] = []
        self._folder, self._rank, self._progress = folder, rank, progress
        self._on_gpu = device.kind == "cuda"
        self._microseconds: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        kinds = profiler.ProfilerActivity
        cycle = {key: settings[key] for key in ("skip_first", "wait", "warmup", "active", "repeat")}
        self._profiler = profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU],
            schedule=profiler.schedule(**cycle),
            on_trace_ready=self._save,
            profile_memory=settings["memory"],
            record_shapes=settings["shapes"],
            with_stack=settings["stacks"],
        )
        self._profiler.start()
        self.step = self._profiler.step

    def stop(self) -> list[Operator]:
        """The top operators, by their own time on the device that does the work."""
        self._profiler.stop()
        total = sum(self._microseconds.values())
        return [
            Operator(name=name, calls=self._calls[name], self_time_s=us / 1e6, share=us / total)
            for name, us in (+self._microseconds).most_common(_TOP)
        ]

    def _save(self, trace: Any) -> None:
        from torch.autograd import DeviceType  # type: ignore[attr-defined]

        # TensorBoard looks for WORKER.SPAN.pt.trace.json, and Perfetto opens gzip too.
        name = f"traces/rank{self._rank}.{len(self.files) + 1}.pt.trace.json.gz"
        with self._progress.computing("writing a trace"):
            with suppress(OSError):  # a full quota; the result then has the warning `no-trace`
                (self._folder / "traces").mkdir(exist_ok=True)
                trace.export_chrome_trace(str(self._folder / name))
                self.files.append(name)
            for row in trace.key_averages():
                # A kernel's time is listed twice: under its name, and under its operator's.
                if row.device_type == DeviceType.CPU and not row.key.startswith("ProfilerStep"):
                    spent = _device_time(row) if self._on_gpu else row.self_cpu_time_total
                    self._microseconds[row.key] += spent
                    self._calls[row.key] += row.count


def _device_time(row: Any) -> Any:
    renamed = hasattr(row, "self_device_time_total")  # in torch 2.4
    return row.self_device_time_total if renamed else row.self_cuda_time_total
