"""The hours of an experiment's runs. Every budget and every request comes from here."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hpcbench.analysis.forecasting.speed import Speed, speed_at
from hpcbench.analysis.job_chain import Overheads, RunHours, advised_interval, plan_chain
from hpcbench.analysis.machine import JobShape, Machine
from hpcbench.analysis.measurements import OptionError
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.points import Point
from hpcbench.analysis.statistics import Interval
from hpcbench.errors import SettingError

CONTINGENCY = 0.05
FAILURES_PER_1000_NODE_DAYS = 5
CHECKPOINTS_KEPT = 2
_USUAL_INTERVAL_HOURS = 1

Basis = Literal["measured", "stated", "advised", "assumed", "included", "unknown"]
Item = Literal[
    "startup",
    "save",
    "load",
    "every",
    "validation",
    "other_pauses",
    "failures",
    "checkpoint_bytes",
    "checkpoint_files",
    "kept",
]
"""The first four are in hours, and the next two are shares of the time of the training steps.
Failures are those in 1,000 node-days."""
Measure = Literal["gpu_hours", "node_hours", "core_hours", "billed", "size_hours"]
"""What is counted. `size_hours` is in the benchmark's own unit of size, whatever that is."""


@dataclass(frozen=True, slots=True)
class Input:
    """A figure that went into the hours, and where it came from."""

    value: float
    basis: Basis


@dataclass(frozen=True, slots=True, kw_only=True)
class Stated:
    """What the user says of a run, which goes before anything measured or assumed."""

    items: Mapping[Item, float] = field(default_factory=dict)
    saves_before_limit: bool = True
    speed_factor: float = 1
    """The machine's speed over the benchmark's."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Runs of one kind at one size."""

    shape: JobShape
    runs: int
    hours: RunHours
    """One run's."""
    hours_range: Interval | None = None
    """One run's, at either end of the speed's interval."""
    jobs_per_run: int = 1
    speed: Speed | None = None
    """None where the user stated the hours."""
    steps_per_run: int | None = None
    step_time_s: float | None = None
    inputs: Mapping[Item, Input] = field(default_factory=dict)
    overheads: Overheads | None = None

    def hourly(self, measure: Measure) -> float | None:
        """What an hour of one job counts as."""
        rates = {
            "gpu_hours": self.shape.gpus,
            "node_hours": self.shape.billed_nodes,
            "core_hours": self.shape.cores,
            "billed": self.shape.charge,
            "size_hours": self.speed.size if self.speed else None,
        }
        return rates[measure]

    def amount(self, measure: Measure, hours: float | None = None) -> float | None:
        """For all its runs, without a contingency. `hours` stands in for those of one run."""
        rate = self.hourly(measure)
        return rate and rate * self.runs * (self.hours.total if hours is None else hours)

    @property
    def storage_bytes(self) -> float | None:
        """The checkpoints that all its runs keep."""
        size = self.inputs.get("checkpoint_bytes")
        if size is None or not size.value:
            return None
        return size.value * self.inputs["kept"].value * self.runs


def total(estimates: Sequence[Estimate], measure: Measure, contingency: float) -> float | None:
    """None if no experiment has any, or if one's cannot be known."""
    amounts = [each.amount(measure) for each in estimates]
    is_incomplete = None in amounts and measure != "gpu_hours"  # A job may well have no GPUs.
    if is_incomplete or not any(amounts):
        return None
    return math.fsum(filter(None, amounts)) * (1 + contingency)


def total_range(
    estimates: Sequence[Estimate], measure: Measure, contingency: float
) -> Interval | None:
    """The total with every speed at the same end of its interval; None if none has one."""
    if not any(each.hours_range for each in estimates):
        return None
    low, high = 0.0, 0.0
    for each in estimates:
        fewest, most = each.hours_range or (each.hours.total, each.hours.total)
        low += each.amount(measure, fewest) or 0
        high += each.amount(measure, most) or 0
    return low * (1 + contingency), high * (1 + contingency)


def estimate_runs(
    speed: Speed, steady_hours: float, runs: int, machine: Machine, stated: Stated
) -> Estimate:
    """Runs whose steps take `steady_hours` at the benchmark's `speed`, as chains of jobs.

    Raises `SettingError` if such a run would never end, and `OptionError` for a speed that must
    not be used.
    """
    if speed.series.why_no_hours:
        raise OptionError(None, f"{speed.series.name}: {speed.series.why_no_hours}")
    steps, step_s, training = None, None, steady_hours / stated.speed_factor
    measured_step_s = step_time_s(speed)
    if measured_step_s and (steps := _whole_steps(speed, steady_hours * 3600 / measured_step_s)):
        step_s = measured_step_s / stated.speed_factor
        training = steps * step_s / 3600
    shape = _job_shape(speed, machine)
    inputs = _inputs(speed, stated)
    overheads = Overheads(
        validation=inputs["validation"].value,
        other_pauses=inputs["other_pauses"].value,
        startup=inputs["startup"].value,
        load=inputs["load"].value,
        save=inputs["save"].value,
        saves_before_limit=stated.saves_before_limit,
        failure_rate=inputs["failures"].value / 1000 / 24 * machine.likely_nodes(shape),
        limit=machine.limit_hours or math.inf,
    )
    inputs["every"] = _first_known(
        ("stated", stated.items.get("every")),
        ("measured", _own_interval(speed, overheads, stated)),
        ("advised", advised_interval(overheads)),
        ("assumed", _USUAL_INTERVAL_HOURS),
    )
    overheads = replace(overheads, every=inputs["every"].value)
    jobs, hours = plan_chain(training, overheads)
    return Estimate(
        shape=shape,
        runs=runs,
        hours=hours,
        hours_range=_hours_range(speed, hours, overheads),
        jobs_per_run=jobs,
        speed=speed,
        steps_per_run=steps,
        step_time_s=step_s,
        inputs=inputs,
        overheads=overheads,
    )


def estimate_steps_alone(speed: Speed, steady_hours: float, machine: Machine) -> Estimate:
    """With nothing added or rounded, so that a reader can scale it to any amount of work."""
    hours = RunHours(steady_hours)
    bounds = _hours_range(speed, hours, Overheads())
    shape = _job_shape(speed, machine)
    return Estimate(shape=shape, runs=1, hours=hours, hours_range=bounds, speed=speed)


def estimate_stated_hours(shape: JobShape, hours: float, runs: int, machine: Machine) -> Estimate:
    """The user's own figure, to which nothing is added."""
    jobs = math.ceil(hours / machine.limit_hours) if machine.limit_hours else 1
    return Estimate(shape=shape, runs=runs, hours=RunHours(hours), jobs_per_run=jobs)


def estimate_elsewhere(
    estimate: Estimate, size: int, machine: Machine, stated: Stated
) -> Estimate | None:
    """The same runs at another size. None if they would never end there."""
    assert estimate.speed
    speed = speed_at(estimate.speed.series, size)
    hours = estimate.hours.training * stated.speed_factor * estimate.speed.speedup / speed.speedup
    try:
        return estimate_runs(speed, hours, estimate.runs, machine, stated)
    except SettingError:
        return None


def _job_shape(speed: Speed, machine: Machine) -> JobShape:
    return machine.job_of_size(speed.series.setup.unit, speed.size, speed.nodes, speed.cores)


def step_time_s(speed: Speed) -> float | None:
    """A step's time; or where the benchmark gives only a time, that time."""
    setup = speed.series.setup
    if speed.step_time_s and (setup.method.counts_steps or setup.rate is None):
        return speed.step_time_s
    if setup.rate and setup.rate.counts_steps and speed.throughput:
        return setup.rate.period_s / speed.throughput
    return None


def _first_known(*choices: tuple[Basis, float | None]) -> Input:
    for basis, value in choices:
        if value is not None:
            return Input(value, basis)
    return Input(0, "unknown")


def _whole_steps(speed: Speed, steps: float) -> int | None:
    """A run ends with a whole step. A bare time may be of anything, and so may be split."""
    if speed.series.setup.rate is None and not math.isclose(steps, round(steps)):
        return None
    return math.ceil(steps * (1 - 1e-12))


def _hours_range(speed: Speed, hours: RunHours, overheads: Overheads) -> Interval | None:
    if speed.slowdown_range is None:
        return None
    totals = [hours.total]
    for slowdown in speed.slowdown_range:
        _, at_end = plan_chain(hours.training * slowdown / speed.slowdown, overheads)
        totals.append(at_end.total)
    return min(totals), max(totals)


def _inputs(speed: Speed, stated: Stated) -> dict[Item, Input]:
    """Each figure as stated, or else as measured at the nearest size, or else as assumed."""
    series = speed.series
    nearest, method = _nearest_first(speed), series.setup.method
    measured: dict[Item, float | None] = {
        "validation": _share_of_steps(nearest, lambda metrics: metrics.validation_s),
        "other_pauses": _share_of_steps(nearest, lambda metrics: metrics.other_pauses_s),
    }
    if not method.includes_startup:
        measured["startup"] = _in_hours(nearest[0].metrics.job_startup_s)
    checkpoint = next((p.metrics.checkpoint for p in nearest if p.metrics.checkpoint), None)
    if checkpoint:
        measured["save"] = _in_hours(checkpoint.save_s)
        measured["load"] = _in_hours(checkpoint.load_s)
        measured["checkpoint_bytes"] = checkpoint.bytes
        measured["checkpoint_files"] = checkpoint.files
    if saving := _saving_point(speed):  # What the program spends, and not hpcbench's own trial.
        measured["save"] = _in_hours(saving.metrics.checkpoint_pause_s)
    assumed: dict[Item, float | None] = {
        "validation": None,
        "other_pauses": None,
        "startup": None,
        "save": None,
        "load": None,
        "failures": FAILURES_PER_1000_NODE_DAYS,
        "checkpoint_bytes": _state_bytes(speed),
        "checkpoint_files": None,
        "kept": CHECKPOINTS_KEPT,
    }
    inputs = {}
    for item, assumption in assumed.items():
        inputs[item] = _first_known(
            ("stated", stated.items.get(item)),
            ("measured", measured.get(item)),
            ("assumed", assumption),
        )
    included: dict[Item, bool] = {
        "startup": method.includes_startup,
        "validation": method.time_is_run,
    }
    for item, is_included in included.items():
        if is_included and inputs[item].basis == "unknown":
            inputs[item] = Input(0, "included")
    return inputs


def _nearest_first(speed: Speed) -> list[Point]:
    return sorted(speed.series.points, key=lambda point: abs(math.log(point.size / speed.size)))


def _share_of_steps(
    points: Sequence[Point], per_step_s: Callable[[RunMetrics], float | None]
) -> float | None:
    """At the first point that saw such a pause. One with longer epochs may have ended too soon."""
    for point in points:
        seconds = per_step_s(point.metrics)
        if seconds and point.time_s:
            return seconds / point.time_s
    return None


def _saving_point(speed: Speed) -> Point | None:
    """The nearest at which the program was seen to save at intervals of its own."""
    return next((p for p in _nearest_first(speed) if p.metrics.checkpoint_every_steps), None)


def _own_interval(speed: Speed, overheads: Overheads, stated: Stated) -> float | None:
    """The hours between the program's own checkpoints, with the same work between them."""
    point = _saving_point(speed)
    if not (point and point.time_s and point.metrics.checkpoint_every_steps):
        return None
    seen_s = point.metrics.checkpoint_every_steps * point.time_s
    steps_s = seen_s * point.speedup / speed.speedup / stated.speed_factor
    return steps_s * (1 + overheads.validation + overheads.other_pauses) / 3600


def _state_bytes(speed: Speed) -> float | None:
    """Weights in fp32, and Adam's two moments for those that are trained."""
    weights, trained = speed.point.metrics.parameters, speed.point.metrics.trainable_parameters
    return weights and 4 * weights + 8 * (weights if trained is None else trained)


def _in_hours(seconds: float | None) -> float | None:
    return seconds and seconds / 3600
