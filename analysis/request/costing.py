"""What each experiment of a proposal costs, and their total."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from hpcbench.analysis.api import Analysis, analyze
from hpcbench.analysis.budget import (
    UNITS,
    Budget,
    SizeEstimate,
    estimate_at,
    startup_s,
    steady_hours,
)
from hpcbench.analysis.measurements import CPU_RANKS, GPUS
from hpcbench.analysis.recommendation import NEAR_BEST, cheapest, choose_size, curve
from hpcbench.analysis.reporting.advice import size_advice
from hpcbench.analysis.reporting.describing import speed
from hpcbench.analysis.request.job_chain import Overheads, RunHours, advised_interval, plan_chain
from hpcbench.analysis.request.proposal_file import Experiment, ProposalFile, ProposalSettings
from hpcbench.analysis.request.target_machine import JobShape, TargetMachine, target_machine
from hpcbench.analysis.series import Series, grouped
from hpcbench.analysis.statistics import Interval
from hpcbench.analysis.study import choose_headline
from hpcbench.errors import InputError, SettingError

FAILURES_PER_1000_NODE_DAYS = 5
CONTINGENCY = 0.05
CHECKPOINTS_KEPT = 2
_USUAL_INTERVAL_HOURS = 1
_READING_KEYS = ("threshold", "scaling", "devices", "decimal", "column", "size_column")

Basis = Literal["measured", "stated", "advised", "assumed", "included", "unknown"]
Measure = Literal["gpu_hours", "node_hours", "core_hours", "billed"]
MEASURES: tuple[Measure, ...] = ("gpu_hours", "node_hours", "core_hours", "billed")


@dataclass(frozen=True, slots=True)
class Input:
    """A figure that went into an experiment's hours, and where it came from."""

    value: float
    basis: Basis


@dataclass(frozen=True, kw_only=True)
class ExperimentCost:
    """One row of the request. Amounts are for all its runs, without the contingency."""

    experiment: Experiment
    shape: JobShape
    jobs_per_run: int
    hours: RunHours
    hours_range: Interval
    inputs: Mapping[str, Input]
    """startup, save, load and every, in hours; failures; checkpoint_bytes; and kept."""
    study: Analysis | None = None
    """Its headline is the series that gave the speed. None for stated hours."""
    estimate: SizeEstimate | None = None
    steps_per_run: int | None = None
    step_time_s: float | None = None
    overheads: Overheads | None = None

    @property
    def name(self) -> str:
        return self.experiment.name

    @property
    def series(self) -> Series:
        """The benchmark of an experiment whose hours are not stated."""
        assert self.study
        return self.study.headline

    def hourly(self, measure: Measure) -> float | None:
        shape = self.shape
        return (shape.gpus, shape.nodes, shape.cores, shape.charge)[MEASURES.index(measure)]

    def amount(self, measure: Measure, hours: float | None = None) -> float | None:
        rate = self.hourly(measure)
        return rate and rate * self.experiment.runs * (self.hours.total if hours is None else hours)

    @property
    def storage_bytes(self) -> float | None:
        """The checkpoints that all its runs keep."""
        if (size := self.inputs.get("checkpoint_bytes")) is None or not size.value:
            return None
        return size.value * self.inputs["kept"].value * self.experiment.runs


@dataclass(frozen=True, repr=False)
class Proposal:
    """The hours of a proposal's experiments, and their total in the call's unit."""

    title: str
    machine: TargetMachine
    experiments: Sequence[ExperimentCost]
    contingency: Input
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
        amounts = [row.amount(measure) for row in self.experiments]
        if not any(amounts) or (None in amounts and measure != "gpu_hours"):
            return None
        return math.fsum(filter(None, amounts)) * (1 + self.contingency.value)

    @property
    def request(self) -> float:
        return self.total(self.measure) or 0

    @property
    def request_range(self) -> Interval | None:
        low, high = (
            math.fsum(
                row.amount(self.measure, row.hours_range[end]) or 0 for row in self.experiments
            )
            * (1 + self.contingency.value)
            for end in (0, 1)
        )
        has_interval = any(row.estimate and row.estimate.slowdown_range for row in self.experiments)
        return (low, high) if has_interval else None

    def to_dict(self) -> dict[str, Any]:
        """What `request --json` prints."""
        share = self.contingency.value
        total = {measure: self.total(measure) for measure in MEASURES}
        added = {key: value and value * share / (1 + share) for key, value in total.items()}
        return {
            "title": self.title,
            "unit": self.unit,
            "billed_unit": self.machine.slurm.billing.unit,
            "experiments": [self._row(row) for row in self.experiments],
            "contingency": {"share": share, **added},
            "total": {**total, "request": self.request, "request_range": self.request_range},
        }

    def _row(self, row: ExperimentCost) -> dict[str, Any]:
        is_cpu = row.study and row.series.setup.unit == CPU_RANKS
        return {
            "name": row.name,
            "gpus": row.estimate.size if is_cpu and row.estimate else row.shape.gpus,
            "nodes": row.shape.nodes,
            "runs": row.experiment.runs,
            "steps_per_run": row.steps_per_run,
            "step_time_s": row.step_time_s,
            "jobs_per_run": row.jobs_per_run,
            "hours": asdict(row.hours),
            **{measure: row.amount(measure) for measure in MEASURES},
            "request": row.amount(self.measure),
            "basis": row.estimate.basis if row.estimate else "stated",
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
            if index in studies:
                study = studies[index]
                if study.headline.per_node is None and study.headline.setup.unit == GPUS:
                    study = _study(file, experiment, read, machine.per_node)
                rows.append(_measured_row(experiment, study, machine, file.settings))
            else:
                rows.append(_stated_row(experiment, machine))
    settings = file.settings
    contingency = _first(("stated", settings.contingency), ("assumed", CONTINGENCY))
    with file.locating():
        return Proposal(settings.title, machine, rows, contingency, *_unit(settings, machine, rows))


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Report an error of the analysis under a key of the file, whose keys stand for its flags."""
    try:
        yield
    except InputError as error:
        message = re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise SettingError(key, message.removeprefix(f"{key}: ")) from None


def _budget(experiment: Experiment) -> Budget | None:
    keys = experiment.given("tokens", "samples", "work", "epochs")
    return None if experiment.steps else Budget(**{key: getattr(experiment, key) for key in keys})


def _study(
    file: ProposalFile, experiment: Experiment, read: dict[object, Analysis], per_node: int | None
) -> Analysis:
    options = {key: getattr(experiment, key) for key in experiment.given(*_READING_KEYS)}
    options |= {"gpus_per_node": per_node} if per_node else {}
    source = file.source_of(experiment)
    key = (source, *options.items())
    with _blaming("from"):
        study = read[key] = read.get(key) or analyze(source, **options)
    blamed = experiment.given("series", "tokens", "samples", "work", "epochs")
    with _blaming(blamed[0] if blamed else "from"):
        headline = choose_headline(study.families, experiment.series, _budget(experiment))
    return replace(study, headline=headline)


def _stated_row(experiment: Experiment, machine: TargetMachine) -> ExperimentCost:
    hours, gpus = experiment.hours or 0, experiment.gpus
    return ExperimentCost(
        experiment=experiment,
        shape=machine.of_gpus(gpus) if gpus else machine.of_nodes(experiment.nodes or 0),
        jobs_per_run=max(1, math.ceil(hours / machine.limit_hours)),
        hours=RunHours(hours),
        hours_range=(hours, hours),
        inputs={},
    )


def _measured_row(
    experiment: Experiment, study: Analysis, machine: TargetMachine, settings: ProposalSettings
) -> ExperimentCost:
    series, cluster = study.headline, machine.billing_cluster
    if experiment.series is None:
        members = study.family_of(series).members
        series = members[cheapest([curve(each.points, cluster) for each in members], NEAR_BEST)]
    size = machine.size_asked(experiment, series)
    if size is None:
        if (chosen := choose_size(series.points, series.threshold, cluster).chosen) is None:
            raise SettingError("gpus", f"is required here. {size_advice(series)}")
        size = chosen.point.size
    with _blaming(next(iter(experiment.given("gpus", "nodes", "size")), "gpus")):
        estimate = estimate_at(series, size)
    shape = machine.of_size(series.setup.unit, size, estimate.nodes, estimate.cores)
    steps, step_time_s, training = _training(experiment, series, estimate)
    inputs, overheads = _overheads(experiment, settings, series, estimate, shape, machine)
    jobs, hours = plan_chain(training, overheads)
    ends = [end / estimate.slowdown for end in estimate.slowdown_range or [estimate.slowdown] * 2]
    low, high = (plan_chain(training * end, overheads)[1].total for end in ends)
    return ExperimentCost(
        experiment=experiment,
        shape=shape,
        jobs_per_run=jobs,
        hours=hours,
        hours_range=(min(low, hours.total), max(high, hours.total)),
        inputs=inputs,
        study=replace(study, headline=series),
        estimate=estimate,
        steps_per_run=steps,
        step_time_s=step_time_s,
        overheads=overheads,
    )


def _training(
    experiment: Experiment, series: Series, estimate: SizeEstimate
) -> tuple[int | None, float | None, float]:
    """A run's steps, the seconds of each, and its hours. Steps are None where none were timed."""
    factor, setup = experiment.speed_factor or 1, series.setup
    times_steps = setup.timing in ("recorder", "output")
    step_s = estimate.step_time_s if times_steps or setup.rate is None else None
    if setup.rate and setup.rate.counts_steps and not step_s:
        times_steps, step_s = True, setup.rate.period_s / speed(series, estimate)[0]
    if budget := _budget(experiment):
        with _blaming("from"):
            hours = steady_hours(series, budget, estimate)
    elif step_s:
        hours = (experiment.steps or 0) * step_s / 3600
    else:
        raise SettingError("steps", f"{series.name} has no step time; give tokens, samples or work")
    steps = hours * 3600 / step_s if step_s else 0
    if not step_s or not ((times_steps and setup.rate) or math.isclose(steps, round(steps))):
        return None, None, hours / factor
    whole_steps = math.ceil(steps * (1 - 1e-12))
    return whole_steps, step_s / factor, whole_steps * step_s / factor / 3600


def _first(*choices: tuple[Basis, float | None]) -> Input:
    known = (Input(value, basis) for basis, value in choices if value is not None)
    return next(known, Input(0, "unknown"))


def _overheads(
    experiment: Experiment,
    settings: ProposalSettings,
    series: Series,
    estimate: SizeEstimate,
    shape: JobShape,
    machine: TargetMachine,
) -> tuple[dict[str, Input], Overheads]:
    """Each figure from the experiment, or else the proposal, the benchmark or an assumption."""
    levels = (experiment, settings)
    stated = {key: value for level in levels[::-1] for key, value in level if value is not None}
    saving = {k: v for level in levels[::-1] for k, v in level.checkpoint if v is not None}
    nearest = sorted(series.points, key=lambda point: abs(math.log(point.size / estimate.size)))
    seen = next((p.details for p in nearest if "checkpoint_save_s" in p.details), {})

    def hours_of(key: str, measured_s: float | None) -> Input:
        value = saving.get(key, stated.get(key))
        return _first(("stated", value), ("measured", measured_s and measured_s / 3600))

    details, mebibytes = estimate.point.details, saving.get("size")
    # Weights in fp32, and Adam's two moments for those that are trained.
    weights = details.get("parameters")
    state = weights and 4 * weights + 8 * details.get("trainable_parameters", weights)
    inputs = {
        "startup": hours_of("startup", startup_s(nearest[0])),
        "save": hours_of("takes", seen.get("checkpoint_save_s")),
        "load": hours_of("load", seen.get("checkpoint_load_s")),
        "failures": _first(
            ("stated", stated.get("failures_per_1000_node_days")),
            ("assumed", FAILURES_PER_1000_NODE_DAYS),
        ),
        "checkpoint_bytes": _first(
            ("stated", mebibytes and mebibytes * 2**20),
            ("measured", seen.get("checkpoint_bytes")),
            ("assumed", state),
        ),
        "checkpoint_files": _first(("measured", seen.get("checkpoint_files"))),
        "kept": _first(("stated", saving.get("keep")), ("assumed", CHECKPOINTS_KEPT)),
    }
    if series.setup.timing == "wall" and inputs["startup"].basis == "unknown":
        inputs["startup"] = Input(0, "included")
    nodes = shape.nodes or math.ceil((shape.gpus or 1) / machine.slurm.gpus_per_node)
    overheads = Overheads(
        startup=inputs["startup"].value,
        load=inputs["load"].value,
        save=inputs["save"].value,
        saves_before_limit=saving.get("before_limit", True),
        failure_rate=inputs["failures"].value / 1000 / 24 * nodes,
        limit=machine.limit_hours,
    )
    inputs["every"] = _first(
        ("stated", saving.get("every")),
        ("advised", advised_interval(overheads)),
        ("assumed", _USUAL_INTERVAL_HOURS),
    )
    return inputs, replace(overheads, every=inputs["every"].value)


def _unit(
    settings: ProposalSettings, machine: TargetMachine, rows: Sequence[ExperimentCost]
) -> tuple[Measure, str]:
    """What the request counts, and its name. The site's own unit is counted as the site bills."""
    names: dict[Measure, str] = {
        "billed": machine.slurm.billing.unit,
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
