"""The spec's `measure` section: how long to measure, and what else to record."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hpcbench.errors import SettingError
from hpcbench.spec.values import Axis, Count, Duration, Line, OrAuto, Section, Whole


class TraceSchedule(Section):
    """Trace some steps with torch.profiler, after the timed window."""

    skip_first: Whole = 3
    """Steps before the first cycle."""
    wait: Whole = 1
    """Idle steps in each cycle."""
    warmup: Whole = 1
    """Steps in each cycle that are traced and thrown away."""
    active: Count = 2
    """Steps in each cycle that are kept."""
    repeat: Count = 2
    """Cycles. Each writes one trace per rank."""
    memory: bool = True
    """Record allocations."""
    shapes: bool = True
    """Record the operators' input shapes."""
    stacks: bool = False
    """Record Python stacks, which makes traces many times larger."""
    ranks: Axis[Whole] = (0,)
    """The ranks to trace. Those that a run does not have are left out."""

    @property
    def steps(self) -> int:
        """The steps that the whole schedule takes."""
        return self.skip_first + (self.wait + self.warmup + self.active) * self.repeat


def _yes_or_no(value: Any) -> Any:
    word = str(value).lower()
    return word in ("true", "yes", "on") or (False if word in ("false", "no", "off") else value)


def _folder_or_switch(value: Any) -> Any:
    value = {"0": False, "1": True}.get(str(value), _yes_or_no(value))
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("takes true, false or a folder")
    return str(value)


def _switch(value: Any) -> Any:
    value = _yes_or_no(value)
    return {} if value is True else None if value is False else value


class Measure(Section):
    """How long to measure, and what else to record."""

    warmup_steps: Annotated[Whole | Literal["auto"], OrAuto] = "auto"
    """Steps left out before the timed window."""
    steps: Annotated[Count | Literal["auto"], OrAuto] = "auto"
    """Timed steps. `auto` stops once the mean step time is known within `target_error`."""
    target_error: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """The relative error of the mean step time at which `steps: auto` stops."""
    max_steps: Count = 1000
    """`steps: auto` gives up on `target_error` after this many timed steps. On a GPU it goes on
    for 10 s in all, unless this is below its default."""
    max_time: Duration = timedelta(minutes=3)
    """`steps: auto` gives up on `target_error` when the timed window is this long."""
    epochs: Count | None = None
    """Time this many whole passes over the data, instead of a number of steps."""
    communication_steps: Annotated[Whole | Literal["auto"], OrAuto] = "auto"
    """Extra steps in which every collective is watched, to find its cost. 0 leaves them out."""
    peak_tflops: Annotated[float, Field(gt=0)] | None = None
    """One device's dense peak at the run's precision, for MFU. By default, from a table."""
    profile: Annotated[
        TraceSchedule | None,
        BeforeValidator(_switch, json_schema_input_type=TraceSchedule | bool | None),
    ] = None
    """`true`, or a schedule: write profiler traces, and list the top operators."""
    checkpoint: Annotated[bool | Line, BeforeValidator(_folder_or_switch)] = False
    """Time the saving and loading of a checkpoint, after the window. Give a folder on the file
    system that your checkpoints will use; `true` takes the campaign's. Nothing is left there."""
    hang_timeout: Duration | None = None
    """End a job that makes no progress for this long. The default is 5m, or 15m with `compile`;
    a program in which no step is seen is watched, by its output, only if this is set."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.epochs and self.steps != "auto":
            raise SettingError("measure.epochs", "give either steps or epochs, not both")
        return self
