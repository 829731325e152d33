"""When to stop measuring: pure decisions, which the ranks then share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from hpcbench.probe.settings import StopRule
from hpcbench.probe.step_statistics import relative_error, settled_from

MIN_WARMUP = 2
"""The first step builds the optimizer's state; in the second, DDP rebuilds its buckets."""

_FEWEST_STEPS = 3
_MIN_STEPS = 10
# A few even steps say nothing about rare slow ones, so a window also needs one of these.
_ENOUGH_STEPS = 100
_ENOUGH_S = 30.0
_GPU_WINDOW_S = 10.0
"""A GPU's clocks take seconds to settle, and its energy counter moves only every 100 ms."""
_GRACE_S = 10.0
_WATCHED_STEPS = 50
_PROFILED_STEPS = 6
"""On a GPU, watching takes the profiler, which holds every kernel in memory."""


@dataclass(frozen=True)
class StepHistory:
    """The inputs of a decision: one rank's steps so far, and the limits on more."""

    steps: int
    times: Sequence[float]
    """The steps' times. On a GPU, the latest may still be running, and are left out."""
    floor: int = MIN_WARMUP
    """The least number of warm-up steps."""
    ranks: int = 1
    time_left_s: float = math.inf
    invalid: bool = False
    """Whether the run is already certain to be invalid."""
    can_watch_collectives: bool = False
    on_gpu: bool = False


@dataclass(frozen=True)
class StopDecision:
    """Carry on until step `next_check`; or, with `stopped_by`, close the window now."""

    next_check: int = 0
    stopped_by: str | None = None
    warmup: int = 0
    communication_steps: int = 0
    trace_steps: int = 0
    grace_steps: int = 0
    """How many more steps a script may run if it ignores `done`."""


def warmup_of(asked: int | Literal["auto"], times: Sequence[float], floor: int) -> int:
    """The number of steps to leave out."""
    return settled_from(times, floor) if asked == "auto" else asked


def decide(rule: StopRule, now: StepHistory) -> StopDecision:
    """Whether enough is measured, and if not, when to ask again."""
    if now.invalid and now.steps > MIN_WARMUP:
        return StopDecision(stopped_by="invalid", grace_steps=_grace_steps(now))
    warmup = warmup_of(rule.warmup_steps, now.times, now.floor)
    step_s = _step_time(now)
    # Every rank asks one server, so that larger jobs ask less often.
    stride = max(now.steps // 8, math.ceil((0.05 + 0.005 * now.ranks) / step_s))
    stride = min(stride, now.steps) if now.steps > MIN_WARMUP else 1
    if rule.epochs:
        return StopDecision(next_check=now.steps + stride)

    if rule.steps != "auto":
        last = warmup + rule.steps
        if now.steps >= last:
            return close(rule, now, "steps", now.steps - rule.steps)
        return StopDecision(next_check=min(now.steps + stride, last))

    if reason := _reason_to_stop(rule, now, warmup):
        return close(rule, now, reason, warmup)
    # What follows the window needs time too; `close` drops whatever no longer fits.
    extra = min(sum(_extra_steps(rule, now, warmup)), now.steps)
    affordable = now.time_left_s / step_s - extra - 1
    # With less than this, a job that fails and is given more time is better than a guess.
    if affordable < 1 and now.steps - warmup >= _FEWEST_STEPS:
        return close(rule, now, "time-limit", warmup)
    to_cap = warmup + rule.max_steps - now.steps
    stride = int(min(stride, affordable / 2, to_cap if to_cap > 0 else stride))
    return StopDecision(next_check=now.steps + max(1, stride))


def close(rule: StopRule, now: StepHistory, reason: str, warmup: int) -> StopDecision:
    """End the window, and plan as many of the steps after it as there is time for."""
    communication, trace = _extra_steps(rule, now, warmup)
    affordable = now.time_left_s / _step_time(now)
    if communication + trace > affordable:
        trace = 0
    if communication > affordable:
        communication = 0
    return StopDecision(0, reason, warmup, communication, trace, _grace_steps(now))


def _reason_to_stop(rule: StopRule, now: StepHistory, warmup: int) -> str | None:
    window = now.times[warmup:]
    length_s = sum(window)
    too_short = now.on_gpu and length_s < _GPU_WINDOW_S
    enough = len(window) >= _ENOUGH_STEPS or length_s >= _ENOUGH_S
    if len(window) >= _MIN_STEPS and enough and not too_short:
        error = relative_error(window)
        # Stopping at the first small error favours stretches that were lucky. So the error is
        # raised a little, and there must be room for two more steps like the slowest.
        margin = 2 * (max(window) / length_s - 1 / len(window))
        if error is not None and 1.15 * error + margin <= rule.target_error:
            return "target-error"
    too_long = len(window) >= _FEWEST_STEPS and length_s >= rule.max_time_s
    extended = too_short and not rule.max_steps_lowered
    too_many = now.steps - warmup >= rule.max_steps and not extended
    return "cap" if too_long or too_many else None


def _extra_steps(rule: StopRule, now: StepHistory, warmup: int) -> tuple[int, int]:
    communication = rule.communication_steps if now.can_watch_collectives else 0
    if communication == "auto":
        most = _PROFILED_STEPS if now.on_gpu else _WATCHED_STEPS
        communication = max(3, min(now.steps - warmup, most, int(10 / _step_time(now))))
    if communication:
        communication += 1  # the first step after the pause for the checks is not typical
    return communication, rule.trace_steps


def _step_time(now: StepHistory) -> float:
    """A recent step's length. The first, which may include compilation, counts only if alone."""
    return max(fmean(now.times[max(len(now.times) // 2, len(now.times) - 50) :]), 1e-6)


def _grace_steps(now: StepHistory) -> int:
    return min(math.ceil(_GRACE_S / _step_time(now)), 100_000)
