"""`workload.output`: a figure that the user's program prints, and what it means."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from hpcbench.errors import SettingError, suggest
from hpcbench.spec.values import AnyCase, Line, Section, Whole

Preset = Literal["megatron", "nanogpt", "torchtitan", "tqdm"]

_STEP_TIMES = {"kind": "time", "time_unit": "ms", "use": "median"}
_RATES = {"kind": "throughput", "use": "median"}
_PRESETS: dict[str, dict[str, str]] = {
    "megatron": {"pattern": r"elapsed time per iteration \(ms\): +([\d.]+)", **_STEP_TIMES},
    "nanogpt": {"pattern": r"iter \d+: .*?\btime ([\d.]+)ms", **_STEP_TIMES},
    "torchtitan": {
        "pattern": r"(?<!validate )step: +\d+ .*?\b[tw]ps: ([\d,]+)",
        "unit": "tokens",
        "per": "device",
        "decimal": "point",
        **_RATES,
    },
    "tqdm": {"pattern": r"([\d.]+)it/s", "unit": "steps", **_RATES},
}
_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "min": 60, "h": 3600}
_WORK = {
    "steps": "steps?|its?|iters?|iterations?",
    "tokens": "tokens?|toks?",
    "samples": "samples?|examples?|sequences?|images?|imgs?",
}


class Output(Section):
    """A figure that a program prints, to use in place of the wall clock."""

    preset: Annotated[Preset, AnyCase] | None = None
    """Fills in the other keys for a well-known log. `output: tqdm` is short for it."""
    pattern: Line
    """A regular expression whose one group is the number."""
    kind: Annotated[Literal["time", "throughput"], AnyCase]
    """Whether the number is a time, or work per second."""
    unit: Line = "samples"
    """For a throughput, what is counted, such as `samples`, `tokens` or `steps`."""
    per: Annotated[Literal["job", "device"], AnyCase] = "job"
    """Whether a throughput is the whole job's, or that of one device."""
    time_unit: Annotated[Literal["s", "ms", "us", "min", "h"], AnyCase] = "s"
    """The unit of a time that is printed without one."""
    use: Annotated[Literal["last", "median", "mean"], AnyCase] = "last"
    """Which figure counts. With `median` or `mean`, each match is taken as a step's."""
    skip: Whole | None = None
    """With `median` or `mean`, the first matches to leave out. By default, those of the warm-up."""
    cumulative: bool | None = None
    """Whether each time is a running total, whose differences are the steps'. By default, this is
    seen from the times."""
    decimal: Annotated[Literal["point", "comma"], AnyCase] | None = None
    """The program's decimal mark. Without it, `5,000` is refused as ambiguous."""

    @model_validator(mode="before")
    @classmethod
    def _fill_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("preset") is None:
            return given
        name = str(given["preset"]).strip().lower()
        if name not in _PRESETS:
            raise SettingError(
                "workload.output",
                f"no preset {given['preset']!r}; {suggest(name, _PRESETS)} "
                "(or give a pattern and a kind)",
            )
        return _PRESETS[name] | given

    @field_validator("pattern")
    @classmethod
    def _has_one_group(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        if groups != 1:
            raise ValueError(r"needs exactly one group, around the number: 'took ([\d.]+) s'")
        return pattern

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.kind == "time" and self.per != "job":
            raise SettingError("workload.output.per", "applies only with kind: throughput")
        if self.kind == "throughput" and self.time_unit != "s":
            raise SettingError("workload.output.time_unit", "applies only with kind: time")
        if self.skip and self.use == "last":
            raise SettingError("workload.output.skip", "applies only with use: median or mean")
        if self.cumulative and (self.kind != "time" or self.use == "last"):
            raise SettingError(
                "workload.output.cumulative", "applies only with kind: time and use: median or mean"
            )
        if self.work == "steps" and self.per == "device":
            raise SettingError("workload.output.per", "all devices take each step; use per: job")
        return self

    @property
    def seconds(self) -> float:
        """The length of `time_unit`."""
        return _SECONDS[self.time_unit]

    @property
    def asks_for_last(self) -> bool:
        """Whether `use: last` is stated, so that only the program's end gives the figure."""
        return self.use == "last" and "use" in self.model_fields_set

    @property
    def reads_progress_bars(self) -> bool:
        return self.preset == "tqdm" and self.pattern == _PRESETS["tqdm"]["pattern"]

    @property
    def work(self) -> str | None:
        """What a throughput counts, if that is `steps`, `tokens` or `samples` by any name."""
        unit = self.unit.lower().partition("/")[0].strip()
        names = (name for name, spellings in _WORK.items() if re.fullmatch(spellings, unit))
        return next(names, None) if self.kind == "throughput" else None


OutputOrPreset = Annotated[
    Output | None,
    BeforeValidator(
        lambda value: {"preset": value} if isinstance(value, str) else value,
        json_schema_input_type=Output | Preset | None,
    ),
]
