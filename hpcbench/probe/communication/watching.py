"""Watching a few steps after the window: each collective, and the compute beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from hpcbench.probe import spans
from hpcbench.probe.communication.calls import Call, CallLog, OlderCallLog, is_older_torch
from hpcbench.probe.communication.kernels import KernelProfiler
from hpcbench.probe.kernel_trace import KernelTrace
from hpcbench.probe.sensors.batches import named_tensors
from hpcbench.probe.spans import Interval
from hpcbench.probe.timeline import PAUSES, Timeline
from hpcbench.probe.watch_facts import MESSAGES, Channel, SeenCall, WatchedStep

_BOOKED_ALREADY = {"wait", "setup", *PAUSES}
_FEWEST_STEPS = 4
_ENOUGH_CALLS = 4000
"""The conductor reads those of every rank."""


class Watcher:
    """Call `start`, then `end_step` after each step, then `stop`, and then `read`."""

    def __init__(self, timeline: Timeline, ddp_group: Any, *, on_gpu: bool) -> None:
        self._timeline, self._on_gpu = timeline, on_gpu
        if is_older_torch():
            self._log: CallLog = OlderCallLog(self._place, ddp_group, marked=on_gpu)
        else:
            self._log = CallLog(self._place, marked=on_gpu)
        self._profiler: KernelProfiler | None = None
        self._running = False
        self._steps: dict[int, WatchedStep] = {}
        self._laps: dict[int, Sequence[str]] = {}
        self._elements = 0
        self.groups: dict[Channel, Any] = {}
        """After `read`: each channel's process group, in the order of the calls' indices."""
        self.knows_ends = True
        """After `read`: whether it saw collectives end that no one was waiting for yet."""

    def start(self) -> None:
        self._running = True
        self._log.open()
        if self._on_gpu:
            self._profiler = KernelProfiler()

    def saw(self, batch: Any) -> None:
        if hasattr(type(batch), "to_dict"):  # such as PyG's graphs
            batch = batch.to_dict()
        self._elements += sum(tensor.numel() for _, tensor in named_tensors(batch))

    def end_step(self, *, typical: bool) -> None:
        """Steps up to the last that is not typical are left out."""
        if not self._running:
            return
        number = self._timeline.steps - 1
        self._steps[number] = WatchedStep(number, input_elements=self._elements)
        self._laps[number], self._elements = self._timeline.last_laps(), 0
        if not typical:
            self._steps.clear()
        if len(self._steps) >= _FEWEST_STEPS and len(self._log.calls) >= _ENOUGH_CALLS:
            self.stop()

    def stop(self) -> None:
        if not self._running:
            return
        self._running = False
        self._log.close()
        if self._profiler:
            torch.cuda.synchronize()
            self._profiler.stop()

    def read(self) -> list[WatchedStep]:
        """Raises `RuntimeError` if what was seen cannot be trusted."""
        calls = self._log.calls
        if self._log.error:
            raise self._log.error
        if self._profiler:
            trace = self._profiler.trace()
            times, compute = _times_on_gpu(calls, trace), spans.merged(trace.compute)
        else:
            times, compute = dict(enumerate(map(_time_on_host, calls))), self._compute_on_host()
        indices: dict[Channel, int] = {}
        for number, call in enumerate(calls):
            step, lap = call.place
            if step not in self._steps or number not in times:
                continue
            self.groups.setdefault(call.channel, call.group)
            index, (start, end) = indices.setdefault(call.channel, len(indices)), times[number]
            awaited = None
            if call.awaited and call.channel.name in MESSAGES:
                awaited = start + call.awaited - call.start
            elif call.awaited and is_older_torch() and call.by_wrapper:
                self.knows_ends = False
            counts = self._laps[step][lap] not in _BOOKED_ALREADY
            self._steps[step].calls.append(SeenCall(index, call.bytes, start, end, counts, awaited))
            self._steps[step].other_calls += counts and not call.by_wrapper
        for watched in self._steps.values():
            during = [(seen.start, seen.end) for seen in watched.calls]
            watched.compute = spans.compute_beside(compute, during)
        return list(self._steps.values())

    def _place(self) -> tuple[int, int]:
        return self._timeline.steps, self._timeline.laps_in_step

    def _compute_on_host(self) -> list[Interval]:
        """A CPU computes whenever it is not held up."""
        during = spans.merged(map(_time_on_host, self._log.calls))
        return spans.gaps(self._log.blocked, during[0][0], during[-1][1]) if during else []


def _time_on_host(call: Call) -> Interval:
    return call.start, max(call.returned, call.end or 0.0)


def _times_on_gpu(calls: Sequence[Call], trace: KernelTrace) -> dict[int, Interval]:
    """By number, each call's time on the trace's clock. One that sent nothing has no kernel."""
    by_nccl = [number for number, call in enumerate(calls) if call.on_gpu]
    times, strays = trace.kernels_of(by_nccl)
    if strays:
        raise RuntimeError(
            "NCCL ran kernels that no process group was asked for, as in CUDA graphs"
        )
    if by_nccl and not times:
        raise RuntimeError("the profiler saw no kernel of NCCL's")
    for number, call in enumerate(calls):
        if not call.on_gpu and number in trace.marks:
            start, end = _time_on_host(call)
            began = trace.marks[number][0]
            times[number] = began, began + end - start
    return times
