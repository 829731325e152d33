"""The YAML file that `hpcbench request` reads."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from hpcbench import units
from hpcbench.analysis.budget import Unit, parse_amount
from hpcbench.errors import InputError, SettingError
from hpcbench.files import user_path
from hpcbench.spec import Scaling, locate
from hpcbench.spec.document import read_document
from hpcbench.spec.validation import validated
from hpcbench.spec.values import AnyCase, Count, Line, Mebibytes, Section

MOST_EXPERIMENTS = 30
STARTER = """\
# A proposal for `hpcbench request`. Paths are relative to this file.
title: My project
# unit: node-hours        # or gpu-hours, core-hours; by default the site's own
# slurm: {site: leonardo} # or {gpus_per_node: 4, max_time: 24h}; by default the campaigns'

experiments:
  - name: final
    from: runs/bench      # a campaign, logs or a table
    tokens: 300B          # or samples, steps, epochs or work, in one run
    # gpus: 16            # by default the recommended size
    # model: ESM-2 650M   # in your own words, for the reviewers
  - {name: ablations, from: runs/bench, tokens: 50B, runs: 4}
  - {name: debugging, gpus: 2, hours: 2, runs: 20} # stated hours are taken as they are

# An experiment can set its own. The first three default to what was measured.
# startup: 10m
# validation: 8%          # of the time of the training steps
# checkpoint: {every: 2h, takes: 3m}
# failures_per_1000_node_days: 5
contingency: 5%
"""


def _require_unit(text: str) -> None:
    """SLURM reads `24` and `24:00` as minutes, where people mean hours."""
    if re.fullmatch(r"[\d.]+", text) and text.strip("0."):
        raise ValueError(f"{text} has no unit; write {text}m or {text}h")
    if clock := re.fullmatch(r"(\d+):(\d+)", text):
        first, second = map(int, clock.groups())
        raise ValueError(f"{text} is ambiguous; write {first}h{second}m or {first}m{second}s")


def _duration_hours(given: Any) -> float:
    text = str(given).strip()
    _require_unit(text)
    return units.parse_duration(text).total_seconds() / 3600


def _stated_hours(given: Any) -> float:
    text = str(given).strip()
    if re.search("[dhms:]", text.lower()):
        return _duration_hours(text)
    if (hours := units.parse_number(text, "point")) is None or "," in text:
        raise ValueError(f"{text} is not a number of hours; write it like 1500, 2.5 or 90m")
    return hours


def _share(given: Any) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(%?)", str(given))
    share = float(match[1]) / (100 if match[2] else 1) if match else -1
    if not 0 <= share <= 1:
        raise ValueError(f"{given} is not a share from 0 to 1; write 0.05 or 5%")
    return share


def _share_of_training(given: Any) -> float:
    """Validation may take longer than the training, but a bare 5 is more likely to mean 5%."""
    percentage = re.fullmatch(r"(\d{1,4}\.?\d*) *%", str(given))
    return float(percentage[1]) / 100 if percentage else _share(given)


def _unit(given: Any) -> str:
    return re.sub(r"[ _-]*hours?$", "-hours", str(given).strip().lower())


Hours = Annotated[float, BeforeValidator(_duration_hours)]
Amount = Annotated[float, BeforeValidator(lambda given: parse_amount(str(given)))]
Share = Annotated[float, BeforeValidator(_share)]
Size = Annotated[Count, Field(le=10**7)]


class CheckpointSettings(Section):
    """How a run saves its state. What is left out is taken from the benchmark, or assumed."""

    every: Annotated[Hours, Field(gt=0)] | None = None
    takes: Hours | None = None
    load: Hours | None = None
    before_limit: bool | None = None
    size: Mebibytes | None = None
    keep: Size | None = None


class OverheadSettings(Section):
    """The keys that an experiment can set for itself, over the proposal's."""

    startup: Hours | None = None
    validation: Annotated[float, BeforeValidator(_share_of_training)] | None = None
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    failures_per_1000_node_days: Annotated[float, Field(ge=0)] | None = None


class Experiment(OverheadSettings):
    """Runs of one kind: work at a benchmark's speed, or stated hours."""

    name: Annotated[Line, Field(max_length=60)]
    source: Line | None = Field(None, alias="from")
    tokens: Amount | None = None
    samples: Amount | None = None
    steps: Amount | None = None
    work: Amount | None = None
    epochs: Amount | None = None
    hours: Annotated[float, BeforeValidator(_stated_hours), Field(gt=0, le=1e6)] | None = None
    runs: Size = 1
    gpus: Size | None = None
    nodes: Size | None = None
    size: Size | None = None
    code: Annotated[Line, Field(max_length=60)] | None = None
    model: Annotated[Line, Field(max_length=120)] | None = None
    speed_factor: Annotated[float, Field(ge=0.01, le=100)] | None = None
    series: Count | None = None
    threshold: Annotated[Share, Field(gt=0)] | None = None
    scaling: Annotated[Scaling, AnyCase] | None = None
    devices: Count | None = None
    decimal: Annotated[units.Decimal, AnyCase] | None = None
    column: Line | None = None
    size_column: Line | None = None

    def given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for keys in (("tokens", "samples", "steps", "work"), ("gpus", "nodes", "size")):
            if len(given := self.given(*keys)) > 1:
                raise SettingError(given[1], f"cannot be given with {given[0]}; keep one")
        if self.steps and self.epochs:
            raise SettingError("epochs", "cannot be given with steps; keep one")
        if self.source and self.hours:
            raise SettingError("hours", "cannot be given with `from`, which gives the hours")
        if self.source:
            return self
        if self.hours is None:
            raise SettingError("from", "is required, unless you state the hours of one run")
        if self.gpus is None and self.nodes is None:
            raise SettingError("gpus", "is required with stated hours; or give nodes")
        if unused := sorted(
            self.model_fields_set - {"name", "hours", "runs", "gpus", "nodes", "code", "model"}
        ):
            raise SettingError(unused[0], "needs `from`; stated hours are taken as they are")
        return self


class ProposalSettings(OverheadSettings):
    """The file's top level."""

    title: Annotated[Line, Field(max_length=160)] = "Request for computing time"
    unit: Annotated[Unit, BeforeValidator(_unit)] | None = None
    slurm: dict[str, Any] = Field(default_factory=dict)
    experiments: Any
    contingency: Share | None = None

    @model_validator(mode="after")
    def _check_durations(self) -> Self:
        try:
            _require_unit(str(self.slurm.get("max_time")).strip())
        except ValueError as error:
            raise SettingError("slurm.max_time", str(error)) from None
        return self


@dataclass(frozen=True)
class ProposalFile:
    """A proposal's file, validated, with the line of each key."""

    path: Path
    settings: ProposalSettings
    experiments: list[Experiment]
    places: Mapping[str, str]

    def source_of(self, experiment: Experiment) -> Path:
        base = self.path.parent
        try:
            return base / user_path(os.path.expandvars(experiment.source or ""), base)
        except InputError as error:
            raise SettingError("from", str(error)) from None

    @contextmanager
    def locating(self, index: int | None = None) -> Iterator[None]:
        """Give a `SettingError` its line: in the experiment `index`, or else at the top level."""
        try:
            yield
        except SettingError as error:
            places = dict(self.places)
            if index is not None:
                places |= _places_in(self.places, index)
                error = SettingError(
                    error.key, f"{error.reason} (experiment {self.experiments[index].name})"
                )
            raise InputError(locate(places, error)) from None


def read_proposal(path: Path) -> ProposalFile:
    """Raises `InputError`, naming the file, line and key."""
    hint = "`hpcbench request FILE --starter` writes a proposal to start from"
    document = read_document(path, hint=hint)
    places = document.places
    settings = validated(ProposalSettings, document.values, places)
    items = settings.experiments
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        problem = "takes a list such as `- {name: final, from: runs/bench, tokens: 300B}`"
        raise InputError(locate(places, SettingError("experiments", problem)))
    if len(items) > MOST_EXPERIMENTS:
        problem = f"two pages hold at most {MOST_EXPERIMENTS}; join those alike with `runs`"
        raise InputError(locate(places, SettingError("experiments", problem)))
    experiments: list[Experiment] = []
    for index, item in enumerate(items):
        own = _places_in(places, index)
        experiment = validated(Experiment, item, own)
        if any(experiment.name == earlier.name for earlier in experiments):
            problem = f"{experiment.name} is given twice; give each experiment its own name"
            raise InputError(locate(own, SettingError("name", problem)))
        experiments.append(experiment)
    return ProposalFile(path, settings, experiments, places)


def _places_in(places: Mapping[str, str], index: int) -> dict[str, str]:
    prefix = f"experiments.{index}"
    inner = {key: place for key, place in places.items() if key.startswith(f"{prefix}.")}
    own = {key.removeprefix(f"{prefix}."): place for key, place in inner.items()}
    return {"": places.get(prefix) or places["experiments"]} | own
