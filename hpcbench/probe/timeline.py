"""One rank's steps, as laps on the clock of the device that does the work."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

Phase = Literal["forward", "backward", "optimizer"]
Pause = Literal["validation", "checkpoint", "excluded"]
"""Time that belongs to no step, and is reported apart."""
Lap = Literal["wait", "collective", "other", "setup", Phase, Pause]
"""`wait` is for data. `collective` is a wait for other ranks outside the model's own exchange."""
PAUSES = get_args(Pause)
_IN_NO_STEP = {*PAUSES, "setup"}


class Clock:
    """The host's clock, for devices that finish their work before a call returns."""

    now: Callable[[], Any] = staticmethod(time.perf_counter)

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def has_passed(self, moment: Any) -> bool:
        """Whether `between` can read it without waiting."""
        return True

    def host_now(self) -> Any:
        """The host's moment on the device's clock; None where the two are the same."""

    def follow_stream(self, *, unless_default: bool) -> None:
        """From now on, take the time on the stream that the script is using."""

    def keep(self, value: Any) -> Any:
        """A number or a one-element tensor, as something that `float` can read after its step."""
        return value.item() if hasattr(value, "item") else value


class MpsClock(Clock):
    """The host's clock, read once the Apple GPU has caught up."""

    @staticmethod
    def now() -> float:
        sys.modules["torch"].mps.synchronize()
        return time.perf_counter()


class CudaClock(Clock):
    """Events in the device's stream, so that taking a time never makes the host wait."""

    def __init__(self, index: int) -> None:
        import torch

        torch.cuda.synchronize(index)
        self._current = partial(torch.cuda.current_stream, index)
        self._stream, self._default = self._current(), torch.cuda.default_stream(index)
        self._idle = torch.cuda.Stream(index)
        self._event = partial(torch.cuda.Event, enable_timing=True)
        self.now = lambda: self._stream.record_event(self._event())

    def follow_stream(self, *, unless_default: bool) -> None:
        stream = self._current()
        if not (unless_default and stream == self._default):
            self._stream = stream

    def between(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def has_passed(self, moment: Any) -> bool:
        return bool(moment.query())

    def host_now(self) -> Any:
        return self._idle.record_event(self._event())

    def keep(self, value: Any) -> Any:
        if getattr(value, "is_cuda", False):
            # The copy is queued before the step's last event, so it is complete when that is.
            return value.detach().to("cpu", non_blocking=True)
        return super().keep(value)


@dataclass
class StepSeries:
    """Finished steps, from the first. Every list but `batch_s` has an entry per step."""

    time_s: list[float] = field(default_factory=list)
    laps: dict[str, list[float]] = field(default_factory=dict)
    """Seconds spent waiting for data, and in each phase or pause that was ever marked."""
    samples: list[float | None] = field(default_factory=list)
    tokens: list[float | None] = field(default_factory=list)
    loss: list[float | None] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)
    batch_s: list[float] = field(default_factory=list)
    """In inference: each forward pass."""
    queued_s: dict[int, float] = field(default_factory=dict)
    """By step, on CUDA: how far the device was behind the host after the first forward pass."""
    first_wait_s: float | None = None


class Timeline:
    """Takes marks cheaply while steps run, and turns them into a `StepSeries` on request."""

    def __init__(self, *, keep_batches: bool = False) -> None:
        self.steps = 0
        self._clock = Clock()
        self._series = StepSeries()
        self._keep_batches = keep_batches
        self._last = self._clock.now()
        self._marks: list[tuple[Lap, Any]] = []
        self._last_marks = self._marks
        self._launched: Any = None
        self._unread: deque[tuple[list[tuple[Lap, Any]], list[Any], Any]] = deque()

    def mark(self, lap: Lap) -> None:
        """Book the time since the previous mark as `lap`."""
        if lap == "backward":  # a script may train on another stream than it loads data on
            self._clock.follow_stream(unless_default=False)
        self._marks.append((lap, self._clock.now()))
        if lap == "forward" and self._launched is None:
            self._launched = self._clock.host_now()

    @property
    def laps_in_step(self) -> int:
        return len(self._marks)

    def last_laps(self) -> list[Lap]:
        """Those of the step that was closed last, in their order."""
        return [lap for lap, _ in self._last_marks]

    def relabel(self, start: int, end: int | None, lap: Pause) -> None:
        """Some of this step's laps have proved to be a pause."""
        for number, (old, moment) in enumerate(self._marks[start:end], start):
            if old not in _IN_NO_STEP:
                self._marks[number] = lap, moment

    def close_step(self, samples: Any, tokens: Any, loss: Any, skipped: Any) -> None:
        keep = self._clock.keep
        values = [keep(samples), keep(tokens), keep(loss), keep(skipped)]
        self._clock.follow_stream(unless_default=True)
        self.mark("other")
        self._unread.append((self._marks, values, self._launched))
        self._last_marks, self._marks, self._launched = self._marks, [], None
        self.steps += 1

    def switch_to(self, clock: Clock) -> None:
        """Between two steps, go on with another clock."""
        self.read()
        self._clock, self._last = clock, clock.now()

    def read(self, *, wait: bool = True) -> StepSeries:
        """The steps so far. Without `wait`, only those that the device has finished."""
        while self._unread and (wait or self._clock.has_passed(self._unread[0][0][-1][1])):
            self._add(*self._unread.popleft())
        return self._series

    def _add(self, marks: list[tuple[Lap, Any]], values: list[Any], launched: Any) -> None:
        series, between = self._series, self._clock.between
        spent: dict[str, float] = {}
        last, step_s = self._last, 0.0
        for lap, moment in marks:
            seconds = between(last, moment)
            last = moment
            if lap == "forward":
                if launched is not None and lap not in spent:
                    series.queued_s[len(series.time_s)] = max(0, between(launched, moment))
                if self._keep_batches:
                    series.batch_s.append(seconds)
            elif lap == "wait" and series.first_wait_s is None:
                series.first_wait_s = seconds
            spent[lap] = spent.get(lap, 0.0) + seconds
        self._last = last
        for name, seconds in spent.items():
            if name not in _IN_NO_STEP:
                step_s += seconds
            if name not in series.laps and name not in ("other", "setup"):
                series.laps[name] = [0.0] * len(series.time_s)
        for name, column in series.laps.items():
            column.append(spent.get(name, 0.0))
        series.time_s.append(step_s)
        samples, tokens, loss, skipped = values
        series.samples.append(None if samples is None else float(samples))
        series.tokens.append(None if tokens is None else float(tokens))
        series.loss.append(None if loss is None else float(loss))
        series.skipped.append(bool(skipped))
