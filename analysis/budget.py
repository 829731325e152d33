"""An amount of work, the time that its steps take, and a report's budget for it at each size."""

import re
from dataclasses import dataclass
from typing import Literal

from hpcbench.analysis.estimate import (
    CONTINGENCY,
    Estimate,
    Measure,
    Stated,
    estimate_runs,
    estimate_steps_alone,
    total,
    total_range,
)
from hpcbench.analysis.forecasting.speed import Speed, speed_at
from hpcbench.analysis.formatting import large
from hpcbench.analysis.measurements import CPU_RANKS, GPUS, LARGEST, OptionError
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series
from hpcbench.analysis.statistics import Interval
from hpcbench.errors import InputError, SettingError
from hpcbench.spec.billing import Billing
from hpcbench.text import counted, listing, singular
from hpcbench.units import parse_count

Unit = Literal["gpu-hours", "node-hours", "core-hours"]
UNITS = {"gpu-hours": "GPU-hours", "node-hours": "node-hours", "core-hours": "core-hours"}
_SAMPLE_WORDS = ("samples", "sequences", "seq", "images", "img", "examples", "sentences")


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The work to ask time for. Counts may be written like `"300B"`."""

    tokens: float | str | None = None
    """Tokens in one run, or in one epoch if `epochs` is given."""
    samples: float | str | None = None
    """The same in samples."""
    work: float | str | None = None
    """The same in a table's or program's own unit, or in multiples of the work that was timed."""
    epochs: float | None = None
    """Passes over that work. On its own, over the data that the benchmark used."""
    runs: int = 1
    margin: float = CONTINGENCY
    """The share to add for what is not itemised: a proposal's contingency."""

    def __post_init__(self) -> None:
        if len(self._given) > 1:
            raise InputError("give only one of --tokens, --samples and --work")
        for name, value in [*self._given.items(), ("epochs", self.epochs), ("runs", self.runs)]:
            if value is not None:
                _amount(name, value)
        if not 0 <= self.margin <= 1:
            raise InputError(f"--margin: {self.margin:g} is not from 0 to 1; write 0.2 or 20%")

    @property
    def _given(self) -> dict[str, float | str]:
        amounts = {"tokens": self.tokens, "samples": self.samples, "work": self.work}
        return {name: value for name, value in amounts.items() if value is not None}

    @property
    def amount(self) -> tuple[str, float] | None:
        """The kind of work and how much of it makes an epoch, if given."""
        return next(((name, _amount(name, value)) for name, value in self._given.items()), None)

    def describe(self, series: Series) -> str:
        """The work of one run, such as `3 epochs of 300 billion tokens`."""
        rate = series.setup.rate
        if self.amount is None:
            work = "the benchmark's data" if rate else "the work that was timed"
        elif self.amount[0] != "work":
            work = f"{large(self.amount[1])} {self.amount[0]}"
        else:
            unit = (rate.work or "units of work") if rate else "times the work that was timed"
            work = f"{large(self.amount[1])} {'steps' if rate and rate.counts_steps else unit}"
        return work if self.epochs is None else f"{counted(self.epochs, 'epoch')} of {work}"

    @property
    def terms(self) -> str:
        return f"{counted(self.runs, 'runs')} plus {100 * self.margin:g}% margin"


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost:
    """A budget at one size. The amounts from `gpu_hours` on cover every run and the margin."""

    size: int
    nodes: int | None
    forecast: bool
    wall_hours: float
    """One run's steady steps."""
    validation_hours: float
    other_pause_hours: float
    startup_hours: float
    """One run's start-up and compilation, over all its jobs."""
    checkpoint_hours: float
    lost_hours: float
    """One run's work that failures make it do again."""
    jobs_per_run: int
    gpu_hours: float | None
    node_hours: float | None
    core_hours: float | None
    energy_kwh: float | None
    billed: float | None
    """In the site's own unit, where that is not plain GPU-hours."""
    request: float
    request_range: Interval | None
    request_unit: str

    @property
    def run_hours(self) -> float:
        running = self.wall_hours + self.validation_hours + self.other_pause_hours
        return running + self.startup_hours + self.checkpoint_hours + self.lost_hours


def steady_hours(speed: Speed, budget: Budget) -> float:
    """One run's steps, with nothing added. Raises `OptionError` if they cannot be known."""
    epoch_s = _epoch_s(speed.series, speed.point, budget) * speed.work_growth * speed.slowdown
    return epoch_s * (budget.epochs or 1) / 3600


def billing_of(series: Series) -> Billing | None:
    """How the site charges, if not by plain GPU-hours."""
    machine = series.machine
    if not machine.is_cluster or series.setup.unit != GPUS:
        return None
    if machine.billing == Billing() and not machine.bills_whole_nodes:
        return None
    return machine.billing


def budget_speeds(series: Series, gpus: int | None) -> list[Speed]:
    """At each size that a budget covers: those measured and forecast, and `gpus`."""
    sizes = {each.size for each in series.points} | {each.size for each in series.forecast}
    if gpus:
        sizes.add(gpus)
    return [speed_at(series, size) for size in sorted(sizes)]


def budget_estimates(series: Series, budget: Budget, gpus: int | None) -> list[Estimate]:
    """At each size, a proposal with one experiment, which states nothing but its work.

    A size at which a run would never end is left out. If it is the production size, or if the
    hours cannot be known, this raises `InputError`.
    """
    estimates = []
    for speed in budget_speeds(series, gpus):
        hours = steady_hours(speed, budget)
        try:
            estimates.append(estimate_runs(speed, hours, budget.runs, series.machine, Stated()))
        except SettingError as error:
            if speed.size == (gpus or series.recommended.size):
                raise InputError(
                    f"no budget for {series.name} on {series.sized(speed.size)}: {error}, in a "
                    "proposal for `hpcbench request`"
                ) from None
    return estimates


def unit_estimates(series: Series, budget: Budget, gpus: int | None) -> list[Estimate]:
    """At each size, the steps alone."""
    return [
        estimate_steps_alone(speed, steady_hours(speed, budget), series.machine)
        for speed in budget_speeds(series, gpus)
    ]


def cost_of(estimate: Estimate, margin: float, unit: Unit | None, *, as_billed: bool) -> Cost:
    """An estimate as a row of a budget, requested in `unit`.

    Without one, that is the site's own if `as_billed`, and otherwise the size's own.
    """
    speed = estimate.speed
    assert speed
    known = _known_measures(speed)
    amounts = {measure: total([estimate], measure, margin) for measure in known}
    measure, name = _requested(speed, unit, as_billed)
    energy_kwh = None
    if speed.basis == "measured" and (power_w := speed.point.metrics.power_w):
        energy_kwh = power_w / 1000 * (amounts["size_hours"] or 0) / speed.size
    return Cost(
        size=speed.size,
        nodes=speed.nodes,
        forecast=speed.basis != "measured",
        wall_hours=estimate.hours.training,
        validation_hours=estimate.hours.validation,
        other_pause_hours=estimate.hours.other_pauses,
        startup_hours=estimate.hours.startup,
        checkpoint_hours=estimate.hours.checkpoints,
        lost_hours=estimate.hours.lost,
        jobs_per_run=estimate.jobs_per_run,
        gpu_hours=amounts.get("gpu_hours"),
        node_hours=amounts.get("node_hours"),
        core_hours=amounts.get("core_hours"),
        energy_kwh=energy_kwh,
        billed=amounts.get("billed"),
        request=amounts[measure] or 0,
        request_range=total_range([estimate], measure, margin),
        request_unit=name,
    )


def _known_measures(speed: Speed) -> dict[Measure, str]:
    """What a report can count, by name. It takes no `devices` for GPUs, or `ranks` for cores."""
    unit, billing = speed.series.setup.unit, billing_of(speed.series)
    own = "core-hours" if unit == CPU_RANKS else f"{singular(unit)}-hours"
    known: dict[Measure, str] = {"size_hours": own}
    if unit == GPUS or (unit == "nodes" and speed.series.machine.is_cluster):
        known["gpu_hours"] = UNITS["gpu-hours"]
    if speed.nodes:
        known["node_hours"] = UNITS["node-hours"]
    if speed.cores:
        known["core_hours"] = UNITS["core-hours"]
    if billing:
        known["billed"] = billing.unit
    return known


def _requested(speed: Speed, unit: Unit | None, as_billed: bool) -> tuple[Measure, str]:
    """What the request counts, and its name."""
    known = _known_measures(speed)
    if unit is None:
        measure: Measure = "size_hours"
        if as_billed and "billed" in known:
            measure = "billed"
        elif speed.series.setup.unit == CPU_RANKS and "core_hours" in known:
            measure = "core_hours"
        return measure, known[measure]
    # Of two with one name the later holds, so the site's own unit is counted as the site bills.
    by_name = {name.lower(): measure for measure, name in known.items()}
    if unit not in by_name:
        raise OptionError("unit", f"{speed.series.name} gives only {listing(by_name)}, not {unit}")
    return by_name[unit], UNITS[unit]


def parse_amount(given: float | str) -> float:
    """An amount of work, such as `300B`, `300 billion` or `2.5`; or else a `ValueError`."""
    try:
        value = float(given)
    except (ValueError, OverflowError):
        try:
            text = re.sub(r"(?i)(?<=[mbt])r?illion$", "", str(given))
            is_grouped = re.fullmatch(r"\d{1,3}(,\d{3}){2,}", text)  # One comma may be a decimal.
            value = parse_count(text.replace(",", "") if is_grouped else text)
        except ValueError:
            raise ValueError(f"{given} is not a count; write it like 300B or 3e11") from None
    if not 1e-9 < value < LARGEST:
        raise ValueError(f"{given} is not a positive amount under {LARGEST:g}")
    return value


def _amount(name: str, given: float | str) -> float:
    try:
        return parse_amount(given)
    except ValueError as error:
        raise InputError(f"--{name}: {error}") from None


def _epoch_s(series: Series, point: Point, budget: Budget) -> float:
    """The time of one epoch at a measured size."""
    rate, metrics = series.setup.rate, point.metrics
    kind, amount = budget.amount or (None, 1.0)
    if rate is None or point.throughput is None:
        if kind in ("tokens", "samples"):
            remedy = (
                "give {dashes}runs alone, or {dashes}work N for N times the work that was timed"
            )
            raise OptionError(kind, f"{series.name} has times, and no count of {kind}", remedy)
        assert point.time_s is not None
        return amount * point.time_s
    counted_work = (rate.work or "").lower()
    if counted_work in _SAMPLE_WORDS:
        counted_work = "samples"
    remedy = "give {dashes}" + (counted_work if counted_work in ("tokens", "samples") else "work")
    if kind is None:
        if budget.epochs is None or not metrics.samples_per_epoch:
            problem = f"the work in a run of {series.name} is not known"
            raise OptionError(None, problem, f"{remedy} too")
        kind, amount = "samples", metrics.samples_per_epoch
    if kind == "tokens" and metrics.tokens_per_s:
        return amount / metrics.tokens_per_s
    if rate.work is None:
        raise OptionError(
            None,
            f"a budget needs the unit of {series.name}'s throughput; put one such as samples/s "
            f"or ns/day in the heading `{rate.label}`",
        )
    if kind not in ("work", counted_work):
        raise OptionError(kind, f"{series.name} counts {rate.work}, not {kind}", remedy)
    return amount / point.throughput * rate.period_s
