"""A run's figures besides its speed, and how those of several repeats combine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

from hpcbench.probe.records import Checkpoint, StageMemory
from hpcbench.store.pauses import Pause
from hpcbench.store.result import Metrics, Result

_SPEEDS = ("samples_per_s", "step_time_s", "program_time_s", "program_rate")
"""These have no column: a point gives them as its throughput and its time."""
_RATES = (
    "samples_per_s",
    "program_rate",
    "tokens_per_s",
    "flops_per_s",
    "mfu",
    "allreduce_bytes_per_s",
)
_NESTED_COLUMNS = {
    "latency_s": "latency_{}_s",
    "evaluation": "eval_{}",
    "trainer": "trainer_{}",
    "checkpoint": "checkpoint_{}",
    "left_out_s": "left_out_{}_s",
}


class RunMetrics(Metrics):
    """A result's metrics with its other figures, for one repeat or for all those of a point.

    A field that is added to `Metrics` reaches the JSON and the DataFrames with no more code.
    """

    evaluation: dict[str, float] = {}
    trainer: dict[str, float] = {}
    memory: dict[str, StageMemory] = {}
    parameters: float | None = None
    trainable_parameters: float | None = None
    samples_per_epoch: float | None = None
    passes: float | None = None
    timed_steps: float | None = None
    global_batch: float | None = None
    checkpoint: Checkpoint | None = None
    left_out_s: dict[str, float] = {}
    validation_s: float | None = None
    other_pauses_s: float | None = None
    """The two are means for each step, of the pauses that were seen to recur."""
    checkpoint_every_steps: float | None = None
    checkpoint_pause_s: float | None = None
    """The two describe the program's own checkpoints, if they were seen to recur."""
    one_time_pauses_s: float | None = None
    power_w: float | None = None
    """All GPUs, over the window."""
    straggler_share: float | None = None

    @classmethod
    def of(cls, result: Result) -> Self:
        metrics, step_s = result.metrics, result.metrics.step_time_s
        derived: dict[str, Any] = {}
        if metrics.energy_j and metrics.window_s:
            derived["power_w"] = metrics.energy_j / metrics.window_s
        if step_s:
            delay_s = result.straggler.delay_s if result.straggler else 0.0
            derived["straggler_share"] = delay_s / step_s
        if step_s and metrics.samples_per_s:
            held = round(metrics.samples_per_s * step_s, 3)
            derived["global_batch"] = result.observed.global_batch or held
        warmup = result.steps.warmup_time_s
        if step_s and warmup and metrics.warmup_overhead_s is None:
            derived["warmup_overhead_s"] = max(0, sum(warmup) - len(warmup) * step_s)
        derived.update(_pause_figures(result.pauses))
        return cls(
            **(vars(metrics) | derived),
            evaluation=result.evaluation or {},
            trainer=result.trainer or {},
            memory=result.memory,
            parameters=result.parameters,
            trainable_parameters=result.trainable_parameters,
            samples_per_epoch=result.samples_per_epoch,
            passes=result.observed.passes,
            timed_steps=len(result.steps.time_s) or None,
            checkpoint=result.checkpoint,
            left_out_s=result.left_out_s,
        )

    @classmethod
    def combined(cls, repeats: Sequence[Self]) -> Self:
        """Rates by their harmonic mean, memory and other bytes by their maximum, else the mean."""
        combined: Self = _combine("", repeats, take_worst=False)
        return combined

    @property
    def job_startup_s(self) -> float | None:
        """From a job's start to its first steady step."""
        compile_s = self.compile_s or 0
        first_steps_s = compile_s + (self.loader_startup_s or 0)
        # The warm-up holds the compilation and the loader's start, but not every result records it.
        warmup_s = first_steps_s if self.warmup_overhead_s is None else self.warmup_overhead_s
        total_s = (self.startup_s or 0) + max(warmup_s, compile_s)
        return max(total_s, first_steps_s) + (self.one_time_pauses_s or 0) or None

    @property
    def device_peak_bytes(self) -> int | None:
        """The highest of any stage."""
        return _highest([stage.device_peak for stage in self.memory.values()])

    @property
    def host_peak_bytes(self) -> int | None:
        return _highest([stage.host_peak for stage in self.memory.values()])

    def columns(self) -> dict[str, float]:
        """What was measured, under the flat names of the JSON, the DataFrames and the tables."""
        cells: dict[str, Any] = {}
        for name, value in vars(self).items():
            if value is None or name in _SPEEDS:
                continue
            if name == "memory":
                for stage, memory in value.items():
                    cells |= {f"{stage}_{key}_bytes": size for key, size in vars(memory).items()}
            elif name in _NESTED_COLUMNS:
                pattern = _NESTED_COLUMNS[name]
                parts = value if isinstance(value, dict) else vars(value)
                cells |= {pattern.format(key): each for key, each in parts.items()}
            else:
                cells[name] = value
        return {name: float(value) for name, value in cells.items() if _is_number(value)}


NOTHING_MEASURED = RunMetrics()


def _pause_figures(pauses: Mapping[str, Pause]) -> dict[str, float | None]:
    validation, other, saves = (
        pauses.get(kind, Pause()) for kind in ("validation", "other", "checkpoint")
    )
    return {
        "validation_s": validation.per_step_s or None,
        "other_pauses_s": other.per_step_s or None,
        "checkpoint_every_steps": saves.every_steps,
        "checkpoint_pause_s": saves.each_s or None,
        "one_time_pauses_s": validation.once_s + other.once_s or None,
    }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _highest(peaks: Sequence[int | None]) -> int | None:
    return max((peak for peak in peaks if peak is not None), default=None)


def _combine(name: str, values: Sequence[Any], take_worst: bool) -> Any:
    """One value for the field `name`, from the repeats that have it."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    first = known[0]
    take_worst = take_worst or name == "memory" or name.endswith("bytes")
    if isinstance(first, RunMetrics | StageMemory | Checkpoint):
        fields = {
            key: _combine(key, [getattr(each, key) for each in known], take_worst)
            for key in vars(first)
        }
        if isinstance(first, RunMetrics):
            return first.model_copy(update=fields)  # Unvalidated: a count's mean may be a fraction.
        return replace(first, **fields)
    if isinstance(first, dict):
        keys = dict.fromkeys(key for each in known for key in each)
        # Its keys are a task's or a stage's names, not fields, so the rule goes by its own.
        return {key: _combine(name, [each.get(key) for each in known], take_worst) for key in keys}
    if not isinstance(first, int | float):
        return first
    return _combine_numbers(name, known, take_worst)


def _combine_numbers(name: str, values: Sequence[float], take_worst: bool) -> float | None:
    numbers = [value for value in values if math.isfinite(value)]
    if not numbers:
        return None
    if take_worst:
        return max(numbers)
    return _harmonic_mean(numbers) if name in _RATES else fmean(numbers)


def _harmonic_mean(rates: Sequence[float]) -> float:
    return 1 / fmean(1 / rate for rate in rates) if min(rates) > 0 else 0.0
