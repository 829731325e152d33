"""A proposal: the estimate of each experiment in its file, and their total."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from hpcbench.analysis.api import Analysis, analyze
from hpcbench.analysis.budget import UNITS, Budget, steady_hours
from hpcbench.analysis.estimate import (
    CONTINGENCY,
    Estimate,
    Item,
    Measure,
    Stated,
    estimate_elsewhere,
    estimate_runs,
    estimate_stated_hours,
    step_time_s,
    total,
    total_range,
)
from hpcbench.analysis.forecasting.speed import Speed, speed_at
from hpcbench.analysis.job_chain import advised_interval
from hpcbench.analysis.machine import CPU_RANKS, GPUS, Machine
from hpcbench.analysis.measurements import OptionError
from hpcbench.analysis.points import Point
from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.recommendation import (
    NEAR_BEST,
    billed_efficiency,
    cheapest,
    choose_size,
    curve,
)
from hpcbench.analysis.reporting.advice import size_advice
from hpcbench.analysis.request.proposal_file import (
    Experiment,
    OverheadSettings,
    ProposalFile,
    ProposalSettings,
)
from hpcbench.analysis.request.target_machine import size_asked, target_machine
from hpcbench.analysis.series import Series, grouped
from hpcbench.analysis.statistics import Interval
from hpcbench.analysis.study import choose_headline
from hpcbench.errors import InputError, SettingError

_READING_KEYS = ("threshold", "scaling", "devices", "decimal", "column", "size_column")
_WORK_KEYS = ("tokens", "samples", "work", "epochs")
_MEASURES: tuple[Measure, ...] = ("gpu_hours", "node_hours", "core_hours", "billed")


@dataclass(frozen=True, kw_only=True)
class ExperimentCost(Estimate):
    """One row of the request."""

    experiment: Experiment
    study: Analysis | None = None
    """All that was read from its `from`. None for stated hours."""
    reference: Point | None = None
    """The measured size that its efficiency is taken against."""
    efficiency: float | None = None
    """As the proposal's machine bills. None where one size is all that is known."""
    recommended: Estimate | None = None
    """The same runs at the recommended size, if that is another."""

    @property
    def name(self) -> str:
        return self.experiment.name

    @property
    def series(self) -> Series:
        """The benchmark of an experiment whose hours are not stated."""
        assert self.speed
        return self.speed.series


@dataclass(frozen=True, repr=False)
class Proposal:
    """The hours of a proposal's experiments, and their total in the call's unit."""

    title: str
    machine: Machine
    experiments: Sequence[ExperimentCost]
    contingency: float
    measure: Measure
    unit: str

    def __repr__(self) -> str:
        return f"<Proposal: {self.request:,.0f} {self.unit}>"

    @property
    def timed(self) -> list[ExperimentCost]:
        """The experiments whose speed comes from a benchmark."""
        return [row for row in self.experiments if row.study]

    @cached_property
    def benchmarks(self) -> dict[Series, list[ExperimentCost]]:
        """Each series with the experiments that use it, from the one that costs most."""
        used = grouped(self.timed, lambda row: row.series)
        cost = {s: sum(row.amount(self.measure) or 0 for row in rows) for s, rows in used.items()}
        return {series: used[series] for series in sorted(used, key=lambda s: -cost[s])}

    def total(self, measure: Measure) -> float | None:
        """With the contingency. None if no experiment has any, or if one's cannot be known."""
        return total(self.experiments, measure, self.contingency)

    @property
    def request(self) -> float:
        return self.total(self.measure) or 0

    @property
    def request_range(self) -> Interval | None:
        return total_range(self.experiments, self.measure, self.contingency)

    def to_dict(self) -> dict[str, Any]:
        """What `request --json` prints."""
        share = self.contingency
        totals = {measure: self.total(measure) for measure in _MEASURES}
        added = {key: value and value * share / (1 + share) for key, value in totals.items()}
        return {
            "title": self.title,
            "unit": self.unit,
            "billed_unit": self.machine.billing.unit,
            "experiments": [self._row(row) for row in self.experiments],
            "contingency": {"share": share, **added},
            "total": {**totals, "request": self.request, "request_range": self.request_range},
        }

    def _row(self, row: ExperimentCost) -> dict[str, Any]:
        gpus = row.shape.gpus
        if row.speed and row.series.setup.unit == CPU_RANKS:
            gpus = row.speed.size  # as a spec counts them
        return {
            "name": row.name,
            "gpus": gpus,
            "nodes": row.shape.nodes,
            "runs": row.runs,
            "steps_per_run": row.steps_per_run,
            "step_time_s": row.step_time_s,
            "jobs_per_run": row.jobs_per_run,
            "hours": asdict(row.hours),
            **{measure: row.amount(measure) for measure in _MEASURES},
            "request": row.amount(self.measure),
            "basis": row.speed.basis if row.speed else "stated",
            "efficiency": row.efficiency,
            "inputs": {key: asdict(value) for key, value in row.inputs.items()},
            "advised_checkpoint_hours": row.overheads and advised_interval(row.overheads),
            "storage_bytes": row.storage_bytes,
        }


def cost_proposal(file: ProposalFile) -> Proposal:
    """Raises `InputError`, naming the file, line and key."""
    read: dict[object, Analysis] = {}
    studies: dict[int, Analysis] = {}
    for index, experiment in enumerate(file.experiments):
        if experiment.source:
            with file.locating(index):
                studies[index] = _study(file, experiment, read, None)
    with file.locating():
        machine = target_machine(file, [study.headline for study in studies.values()])
    rows = []
    for index, experiment in enumerate(file.experiments):
        with file.locating(index):
            study = studies.get(index)
            if study is None:
                estimate = _from_stated_hours(experiment, machine)
                rows.append(ExperimentCost(**vars(estimate), experiment=experiment))
                continue
            if study.headline.per_node is None and study.headline.setup.unit == GPUS:
                study = _study(file, experiment, read, machine.gpus_per_node)
            rows.append(_from_benchmark(experiment, study, machine, file.settings))
    settings = file.settings
    contingency = CONTINGENCY if settings.contingency is None else settings.contingency
    with file.locating():
        return Proposal(settings.title, machine, rows, contingency, *_unit(settings, machine, rows))


@contextmanager
def _blaming(given: Sequence[str], otherwise: str) -> Iterator[None]:
    """Put an error of the analysis under the key that it names, or the first of those `given`."""
    try:
        yield
    except OptionError as error:
        key = error.option if error.option in given else next(iter(given), otherwise)
        raise SettingError(key or otherwise, error.reason()) from None


def _budget(experiment: Experiment) -> Budget:
    return Budget(**{key: getattr(experiment, key) for key in experiment.given(*_WORK_KEYS)})


def _study(
    file: ProposalFile, experiment: Experiment, read: dict[object, Analysis], per_node: int | None
) -> Analysis:
    """The experiment's benchmark. `read` holds those that were read for other experiments."""
    options = {key: getattr(experiment, key) for key in experiment.given(*_READING_KEYS)}
    if per_node:
        options["gpus_per_node"] = per_node
    source = file.source_of(experiment)
    key = (source, *options.items())
    try:
        study = read[key] = read.get(key) or analyze(source, **options)
    except AmbiguousError as error:
        hint = "In a proposal, such a flag is a key of the experiment, as in `size_column: GPUs`"
        raise SettingError("from", f"{error}. {hint}") from None
    except InputError as error:
        raise SettingError("from", str(error)) from None

    def check(series: Series) -> None:
        if series.why_no_hours:
            raise SettingError("from", series.why_no_hours)
        if not experiment.steps:
            steady_hours(speed_at(series, series.baseline.size), _budget(experiment))

    with _blaming(experiment.given(*_WORK_KEYS, "series"), "from"):
        return replace(study, headline=choose_headline(study.families, experiment.series, check))


def _from_stated_hours(experiment: Experiment, machine: Machine) -> Estimate:
    if experiment.gpus:
        shape = machine.job_of_gpus(experiment.gpus)
    else:
        shape = machine.job_of_nodes(experiment.nodes or 0)
    return estimate_stated_hours(shape, experiment.hours or 0, experiment.runs, machine)


def _from_benchmark(
    experiment: Experiment, study: Analysis, machine: Machine, settings: ProposalSettings
) -> ExperimentCost:
    speed = _production_speed(experiment, study, machine)
    if not experiment.steps:
        with _blaming(experiment.given(*_WORK_KEYS), "from"):
            hours = steady_hours(speed, _budget(experiment))
    elif step_s := step_time_s(speed):
        hours = experiment.steps * step_s / 3600
    else:
        problem = f"{speed.series.name} has no step time; give tokens, samples or work"
        raise SettingError("steps", problem)
    stated, series = _stated(experiment, settings), speed.series
    estimate = estimate_runs(speed, hours, experiment.runs, machine, stated)
    row = ExperimentCost(**vars(estimate), experiment=experiment, study=study)
    if len(series.points) == 1 and speed.basis == "measured":
        return row
    choice = choose_size(series.points, series.threshold, machine)
    efficiency = billed_efficiency(
        choice.reference, speed.size, speed.cores, speed.speedup, machine
    )
    recommended = None
    if choice.chosen and choice.chosen.point.size != speed.size:
        recommended = estimate_elsewhere(estimate, choice.chosen.point.size, machine, stated)
    return replace(row, reference=choice.reference, efficiency=efficiency, recommended=recommended)


def _production_speed(experiment: Experiment, study: Analysis, machine: Machine) -> Speed:
    """Cores and size are chosen anew, since this machine may bill in another way."""
    series = study.headline
    if experiment.series is None:
        members = study.family_of(series).members
        series = members[cheapest([curve(each.points, machine) for each in members], NEAR_BEST)]
    size = size_asked(experiment, series, machine)
    if size is None:
        chosen = choose_size(series.points, series.threshold, machine).chosen
        if chosen is None:
            raise SettingError("gpus", f"is required here. {size_advice(series)}")
        size = chosen.point.size
    with _blaming(experiment.given("gpus", "nodes", "size"), "gpus"):
        return speed_at(series, size)


def _stated(experiment: Experiment, settings: ProposalSettings) -> Stated:
    """The experiment's own keys go over the proposal's."""
    before_limit = experiment.checkpoint.before_limit
    if before_limit is None:
        before_limit = settings.checkpoint.before_limit
    return Stated(
        items=_stated_items(settings) | _stated_items(experiment),
        saves_before_limit=before_limit is not False,
        speed_factor=experiment.speed_factor or 1,
    )


def _stated_items(keys: OverheadSettings) -> dict[Item, float]:
    checkpoint = keys.checkpoint
    items: dict[Item, float | None] = {
        "startup": keys.startup,
        "validation": keys.validation,
        "save": checkpoint.takes,
        "load": checkpoint.load,
        "every": checkpoint.every,
        "failures": keys.failures_per_1000_node_days,
        "checkpoint_bytes": checkpoint.size and checkpoint.size * 2**20,
        "kept": checkpoint.keep,
    }
    return {item: value for item, value in items.items() if value is not None}


def _unit(
    settings: ProposalSettings, machine: Machine, rows: Sequence[ExperimentCost]
) -> tuple[Measure, str]:
    """What the request counts, and its name. The site's own unit is counted as the site bills."""
    names: dict[Measure, str] = {
        "billed": machine.billing.unit,
        "gpu_hours": UNITS["gpu-hours"],
        "core_hours": UNITS["core-hours"],
        "node_hours": UNITS["node-hours"],
    }
    wanted = [key for key, name in names.items() if settings.unit in (None, name.lower())]
    for measure in wanted:
        if all(row.hourly(measure) for row in rows):
            return measure, names[measure]
    lacking = next(row.name for row in rows if not row.hourly(wanted[-1]))
    remedy = {"node_hours": "slurm.gpus_per_node", "core_hours": "slurm.cpus_per_node"}
    way = f"set slurm.site or {remedy[wanted[-1]]}" if wanted[-1] in remedy else "use another unit"
    raise SettingError("unit", f"the {names[wanted[-1]]} of {lacking} are not known; {way}")
