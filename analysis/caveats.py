"""What a reader must know before relying on the figures: the findings of an analysis.

A `warning` may change the hours that a series gives, so a request repeats it. A `note` qualifies.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hpcbench.analysis.budget import Budget, budget_speeds
from hpcbench.analysis.estimate import Estimate
from hpcbench.analysis.forecasting import why_no_forecast
from hpcbench.analysis.forecasting.curve import FEWEST_SIZES, chance_of_leaving
from hpcbench.analysis.forecasting.speed import Speed
from hpcbench.analysis.formatting import duration
from hpcbench.analysis.measurements import CPU_RANKS, ReadResults, Repeat, usable
from hpcbench.analysis.points import NOISY, SLOW_NETWORK
from hpcbench.analysis.recommendation import on_slow_network
from hpcbench.analysis.series import Series, grouped, scalings_seen
from hpcbench.findings import Finding
from hpcbench.store.folder import SMOKE
from hpcbench.store.identity import CHANGED
from hpcbench.text import counted, listing, one_line, whole

BUILT_IN, FAR_FORECAST = "built-in-speed", "far-forecast"
SHOWN_APART = (SLOW_NETWORK, BUILT_IN, FAR_FORECAST)
"""A summary shows these beside what they concern, and the others in its list of caveats."""
TESTED_REACH = 4
"""Forecasts have been tested up to this many times the largest measured size."""
_NOTES_ON_HOURS = ("local", "unverified", "synthetic-data")
"""What a benchmark did not see, and a production run will. A request repeats these notes."""
_MOST_SLOW_NETWORKS = 2
_FLAGS = {
    "superlinear": "Speed-up is better than ideal at {}; a slow baseline or cache effects can "
    "cause that.",
    "non-monotonic": "At {} it is slower than at a smaller size.",
    "noisy": f"Repeats at {{}} vary by over {NOISY:.0%} (standard deviation).",
}
_IMPLAUSIBLE = (
    "Speed-up is far better than ideal at {}. Check that every size ran the same model, precision "
    "and amount of work."
)


def note(check: str, message: str, remedy: str = "") -> Finding:
    return Finding(check, message, remedy, severity="note")


def concerning(subject: str, finding: Finding) -> Finding:
    """The finding, where it holds for only some of what a document covers."""
    return replace(finding, message=f"For {subject}: {finding.message}")


def of_study(
    inputs: ReadResults, every: Sequence[Series], headline: Series | None = None
) -> list[Finding]:
    """On where the data came from, then on the headline series, then on single runs."""
    found = [*_of_origins(every), *_of_tables(inputs), *_of_kept_out(inputs)]
    if headline is None:
        return [*found, *_of_runs(inputs.measurements)]
    found += [*_of_sizes(headline), *_of_forecast(headline), *_of_convergence(headline)]
    found += _of_runs(inputs.measurements, but=SLOW_NETWORK)  # `slow_networks` says more.
    return [*found, *_of_ties(headline), *of_windows([headline])]


def of_benchmark(speed: Speed, inputs: ReadResults) -> list[Finding]:
    """What a report would say of the hours at this speed."""
    series = speed.series
    found = [*of_size(speed), *_of_network(series), *of_code(series), *_of_origin(series)]
    found += [*_of_tables(inputs), *_of_kept_out(inputs), *_of_sizes(series)]
    bearing = [each for each in found if each.severity != "note" or each.check in _NOTES_ON_HOURS]
    return [*bearing, *_of_runs(series.measurements, but=SLOW_NETWORK)]


def slow_networks(every: Sequence[Series], headline: Series) -> list[Finding]:
    """What a summary opens with if any series ran over a slow network, the headline's first."""
    found: dict[Finding, Finding] = {}
    for series in (headline, *every):
        for finding in _of_network(series):
            shown = finding if series is headline else concerning(series.short_label, finding)
            found.setdefault(finding, shown)
    return list(found.values())[:_MOST_SLOW_NETWORKS]


def _of_network(series: Series) -> Iterator[Finding]:
    slow = [point for point in series.points if on_slow_network(point)]
    if not slow:
        return
    warnings = (warning for each in slow[-1].measurements for warning in each.warnings)
    seen = next(warning for warning in warnings if warning.check == SLOW_NETWORK)
    sizes = f"{listing(whole(point.size) for point in slow)} {series.setup.unit}"
    yield Finding(
        SLOW_NETWORK,
        f"Slow network on {sizes}: {one_line(seen.message).rstrip('.')}. These timings show the "
        "cluster's set-up, not how the code scales",
        f"{one_line(seen.remedy).rstrip('.') or 'fix it'}. Then measure them again.",
    )


def of_code(series: Series) -> Iterator[Finding]:
    """The warning that hours from a built-in workload need."""
    if not series.setup.is_built_in:
        return
    loop = "Other code, such as Hugging Face Trainer, may be slower, so the hours may be too few"
    if series.setup.unit == CPU_RANKS:  # The ratio was measured on CPUs.
        loop = "It can be 1.4 times as fast as Hugging Face Trainer, so the hours may be too few"
    if dict(series.setup.traits).get("engine") == "trainer":
        loop = "It ran under Hugging Face Trainer; other code may be slower or faster"
    yield Finding(
        BUILT_IN,
        f"The speed is that of hpcbench's built-in training code. {loop}",
        "to measure your own code, set `workload.script: train.py` in the spec.",
    )


def of_size(speed: Speed) -> Iterator[Finding]:
    """The warning that a production size needs which is too far beyond the measured ones."""
    largest = speed.series.points[-1].size
    if speed.size > TESTED_REACH * largest:
        yield Finding(
            FAR_FORECAST,
            f"The speed on {speed.series.sized(speed.size)} is forecast from at most "
            f"{whole(largest)}, and forecasts have been tested only up to {TESTED_REACH} times the "
            "largest measured size.",
        )


def _of_origins(every: Sequence[Series]) -> Iterator[Finding]:
    concerned: dict[Finding, list[Series]] = {}
    for series in every:
        for finding in _of_origin(series):
            concerned.setdefault(finding, []).append(series)
    for finding, members in concerned.items():
        labels = listing(dict.fromkeys(f"“{series.family_label}”" for series in members), 3)
        yield finding if len(members) == len(every) else concerning(labels, finding)


def _of_origin(series: Series) -> Iterator[Finding]:
    setup, traits = series.setup, dict(series.setup.traits)
    if setup.unit == CPU_RANKS:
        message = "Measured on CPU ranks. The figures do not carry over to accelerators."
        yield Finding("cpu-ranks", message)
    if series.machine.is_local:
        message = "Run on one machine without SLURM, so no network between nodes was measured."
        yield note("local", message)
    if setup.method.caveat:
        yield note("unverified", setup.method.caveat)
    if SMOKE in traits:
        message = "A smoke test runs too few steps for its speed to mean anything."
        yield Finding("smoke-test", message)
    if CHANGED in traits:
        message = (
            "Resubmitted with changed settings, and so kept apart from the other measurements."
        )
        yield note("changed-settings", message)
    if traits.get("data.source") == "synthetic":
        yield note("synthetic-data", "The data is synthetic; real data may take longer to load.")
    if series.is_overstated:
        yield Finding(
            "overstated-speed",
            "Trainer 4 overstates the speed of a run that was resumed or stopped early, which "
            "may explain an efficiency far over 100%. Time whole runs, from the start.",
        )
    yield from _of_batch(series)


def _of_batch(series: Series) -> Iterator[Finding]:
    """The work that the steps really held, which a user's script is free to choose."""
    setup = series.setup
    asked = setup.asked_scaling or setup.scaling
    if asked and setup.rate and asked not in scalings_seen(series.measurements):
        held = {each.size: whole(each.batch) for each in series.measurements if each.batch}
        (size, batch), *others = held.items()
        rest = [f"{batch} on {size:,}" for size, batch in others]
        steps = listing([f"{batch} {setup.rate.work} on {series.sized(size)}", *rest])
        yield Finding("other-scaling", f"A step held {steps}, which is not {asked} scaling.")


def _of_tables(inputs: ReadResults) -> list[Finding]:
    return [Finding("table-assumption", sentence) for sentence in inputs.assumptions]


def _of_kept_out(inputs: ReadResults) -> Iterator[Finding]:
    """One finding for each reason, in the first run's words."""
    for first, *others in grouped(inputs.kept_out, lambda finding: finding.check).values():
        runs = f"{len(others) + 1} runs are kept out; in one," if others else "1 run is kept out:"
        yield Finding("kept-out", sentence(f"{runs} {one_line(first.message)}"))


def _sized(series: Series, sizes: Sequence[int]) -> str:
    if len(sizes) == 1:
        return series.sized(sizes[0])
    return f"{listing(map(whole, sizes))} {series.setup.unit}"


def _of_sizes(series: Series) -> Iterator[Finding]:
    points = series.points
    if len(points) == 1:
        yield note("few-sizes", "Only one size was measured, which says nothing about scaling.")
    elif len(points) < FEWEST_SIZES and not series.forecast:
        message = f"Only {len(points)} sizes were measured; a forecast needs {FEWEST_SIZES}."
        yield note("few-sizes", message)
    if len(points) > 1 and series.baseline.size > 1:
        baseline = series.sized(series.baseline.size)
        message = f"The baseline is {baseline}; losses below that size are not seen."
        yield note("large-baseline", message)
    if single := [point.size for point in points if point.repeats == 1]:
        where = "per size" if len(single) == len(points) else f"at {_sized(series, single)}"
        yield note("one-repeat", f"There is only one repeat {where}, which gives no interval.")
    yield from _of_flags(series)
    beyond = [point for point in points if point.size > series.recommended.size]
    recovered = [point.size for point in beyond if point.efficiency >= series.threshold]
    if recovered and series.choice.limit == "threshold":
        message = f"Efficiency is over the threshold again at {_sized(series, recovered)}."
        yield note("efficiency-recovers", message)


def _of_flags(series: Series) -> Iterator[Finding]:
    for flag, text in _FLAGS.items():
        flagged = [point.size for point in series.points if flag in point.flags]
        if not flagged:
            continue
        if flag == "superlinear" and series.choice.limit == "implausible":
            yield Finding("implausible", _IMPLAUSIBLE.format(_sized(series, flagged)))
        else:
            yield Finding(flag, text.format(_sized(series, flagged)))


def _of_forecast(series: Series) -> Iterator[Finding]:
    setup, points, last = series.setup, series.points, series.points[-1].size
    asked = series.forecast_sizes
    if not asked and len(points) >= FEWEST_SIZES:
        asked = (2 * last, 4 * last)
    for reason, sizes in grouped(asked, lambda size: why_no_forecast(setup, points, size)).items():
        if reason:
            which = f"{listing(map(whole, sizes))} {setup.unit}"
            yield note("no-forecast", f"There is no forecast for {which}: {reason}.")
    if not series.forecast:
        return
    farthest = series.forecast[-1].size
    if series.per_node is None and chance_of_leaving(setup, None, last, farthest):
        yield note(
            "unknown-node-size",
            "The node size is not known, so the forecast allows for a first step onto a second "
            "node",
            "give --gpus-per-node.",
        )
    if farthest > TESTED_REACH * last:
        reach = f"{TESTED_REACH} times the largest measured size"
        yield note("untested-forecast", f"Forecasts were tested only up to {reach}.")


def _of_convergence(series: Series) -> Iterator[Finding]:
    setup = series.setup
    grows = setup.scaling == "weak" and scalings_seen(series.measurements) == ["weak"]
    if grows and dict(setup.traits).get("mode") == "train":
        message = "Weak scaling grows the global batch; the effect on convergence was not measured."
        yield note("convergence", message)


def _of_runs(repeats: Iterable[Repeat], but: str | None = None) -> Iterator[Finding]:
    """One finding for each kind that the runs have, in the first one's words."""
    warned = [(each, finding) for each in repeats for finding in each.warnings]
    for check, pairs in grouped(warned, lambda pair: pair[1].check).items():
        if check == but:
            continue
        first, finding = pairs[0]
        runs = len({each.fingerprint for each, _ in pairs})
        sizes = sorted({each.size for each, _ in pairs})
        unit = first.setup.unit
        on = counted(sizes[0], unit) if len(sizes) == 1 else f"{listing(map(whole, sizes))} {unit}"
        is_alike = all(other.message == finding.message for _, other in pairs)
        where = f"In {counted(runs, 'run')} on {on}{'' if is_alike else ', for example'}"
        message = f"{where}: {one_line(finding.message).rstrip('.')}"
        example = f"see {first.source} ({one_line(check)})."
        remedy = "; ".join(filter(None, [one_line(finding.remedy).rstrip("."), example]))
        yield replace(finding, message=message, remedy=remedy)


def sizes_without_result(inputs: ReadResults) -> str:
    """`, among them all on 32 GPUs`, to follow a count of the measurements that are missing."""
    campaigns = {e.campaign.folder: e.campaign for e in inputs.measurements if e.campaign}
    asked = {run.gpus for campaign in campaigns.values() for run in campaign.runs}
    lacking = sorted(asked - {each.size for each in inputs.measurements})
    if not lacking:
        return ""
    unit = inputs.measurements[0].setup.unit
    return f", among them all on {listing(map(whole, lacking))} {unit}"


def sentence(text: str) -> str:
    return f"{text.rstrip('.')}."


def _of_ties(series: Series) -> Iterator[Finding]:
    tied = [whole(p.size) for p in series.points if p.repeats > 1 and p.cost.variation is None]
    if tied:
        message = f"Repeats are identical at size {listing(tied)}, which hides their noise."
        yield note("tied-repeats", message)


def of_windows(members: Sequence[Series]) -> Iterator[Finding]:
    """What the timed windows of these series were too short to see."""
    steps, seconds = [], []
    for series in members:
        for each in series.measurements:
            window_s = usable(each.metrics.window_s)
            if window_s and each.time_s:
                steps.append(round(window_s / each.time_s))
                seconds.append(window_s)
    if not steps:
        return
    fewest = f"{min(steps):,} to " if min(steps) < max(steps) else ""
    yield note(
        "short-window",
        f"The timed window was {fewest}{counted(max(steps), 'step')}, or up to "
        f"{duration(max(seconds) / 3600)}. A stall that comes less often, as from storage or "
        "logging, may have been missed, and no interval allows for it.",
    )


def of_budget(
    series: Series, budget: Budget, gpus: int | None, estimates: Sequence[Estimate]
) -> Iterator[Finding]:
    """What a report's hours assume, and what they leave to the margin."""
    by_size = {each.speed.size: each for each in estimates if each.speed}
    inputs = by_size[gpus or series.recommended.size].inputs
    uncounted = []
    if inputs["startup"].basis == "unknown":
        uncounted.append("start-up")
    if inputs["save"].basis == "unknown":
        uncounted.append("checkpoints")
    if inputs["validation"].basis == "unknown":
        uncounted.append("validation")
    seen = ", as in the benchmark," if inputs["every"].basis == "measured" else ""
    message = (
        f"The hours assume a checkpoint every {duration(inputs['every'].value)}{seen} and "
        f"{inputs['failures'].value:g} failures in 1,000 node-days"
    )
    if uncounted:
        message += f". The margin must cover {listing(uncounted)}, of which none was seen"
    yield note("budget-assumptions", message, "`hpcbench request` takes your own figures.")
    endless = [speed.size for speed in budget_speeds(series, gpus) if speed.size not in by_size]
    if endless:
        message = f"There is no budget for {_sized(series, endless)}, where a job would hardly "
        yield note("no-budget", f"{message}reach its next checkpoint.")
    samples = series.baseline.metrics.samples_per_epoch
    if budget.amount is None and samples:
        yield note("epoch", f"An epoch is the {whole(samples)} samples that the benchmark used.")
