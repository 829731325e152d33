"""What a reader must know before relying on the figures."""

from collections.abc import Iterator, Sequence

from hpcbench.analysis.forecasting import obstacle
from hpcbench.analysis.forecasting.curve import FEWEST_SIZES, chance_of_leaving
from hpcbench.analysis.measurements import CPU_RANKS, ReadResults
from hpcbench.analysis.points import NOISY, SLOW_NETWORK
from hpcbench.analysis.series import Series, grouped, scalings_seen
from hpcbench.store.folder import SMOKE
from hpcbench.store.identity import CHANGED
from hpcbench.text import counted, listing, one_line, whole

TESTED_REACH = 4
"""Forecasts have been tested up to this many times the largest measured size."""
_TIMINGS = {
    "wall": "Timed by the wall clock, which includes the program's start-up. That it ran on the "
    "devices given, with the work its scaling implies, was not checked.",
    "output": "The figures are those the program printed; hpcbench did not time or check it.",
    "legacy": "Unverified: these logs record their script's flags, not the devices that really "
    "ran, and their times include warm-up and saving.",
    "trainer": "Unverified: the device counts were given by hand, Trainer's files do not say "
    "whether model and batch were alike, and their times include warm-up and saving.",
    "table": "The figures come from a table, as given; hpcbench did not measure or check them.",
}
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


def caveats(
    inputs: ReadResults,
    every: Sequence[Series],
    headline: Series | None = None,
) -> list[str]:
    """Caveats on where the data came from, then on the headline series, then on single runs."""
    found = [*_of_origin(every), *inputs.assumptions]
    if headline:
        found += [*_of_series(headline), *_of_forecast(headline), *_of_convergence(headline)]
    return [*found, *_of_runs(inputs, headline)]


def _of_origin(every: Sequence[Series]) -> Iterator[str]:
    concerned = grouped(((text, s) for s in every for text in _origin(s)), lambda pair: pair[0])
    for text, pairs in concerned.items():
        labels = listing(dict.fromkeys(f"“{series.family_label}”" for _, series in pairs), 3)
        yield text if len(pairs) == len(every) else f"For {labels}: {text}"


def _origin(series: Series) -> Iterator[str]:
    setup, first = series.setup, series.baseline.measurements[0]
    traits = dict(setup.traits)
    if setup.unit == CPU_RANKS:
        yield "Measured on CPU ranks. The figures do not carry over to accelerators."
    if first.campaign and first.campaign.manifest.local:
        yield "Run on one machine without SLURM, so no network between nodes was measured."
    if setup.timing in _TIMINGS:
        yield _TIMINGS[setup.timing]
    if SMOKE in traits:
        yield "A smoke test runs too few steps for its speed to mean anything."
    if CHANGED in traits:
        yield "Resubmitted with changed settings, and so kept apart from the other measurements."
    if traits.get("data.source") == "synthetic":
        yield "The data is synthetic; real data may take longer to load."
    if setup.timing in ("trainer", "legacy") and any(p.efficiency > 1.2 for p in series.points):
        yield (
            "Trainer 4 overstates the speed of a run that was resumed or stopped early, which "
            "may explain an efficiency far over 100%. Time whole runs, from the start."
        )
    yield from _of_batch(series)


def _of_series(series: Series) -> Iterator[str]:
    points, chosen = series.points, series.recommended

    def sizes(values: list[int]) -> str:
        if len(values) == 1:
            return series.sized(values[0])
        return f"{listing(map(whole, values))} {series.setup.unit}"

    if len(points) == 1:
        yield "Only one size was measured, which says nothing about scaling."
    elif len(points) < FEWEST_SIZES and not series.forecast:
        yield f"Only {len(points)} sizes were measured; a forecast needs {FEWEST_SIZES}."
    if len(points) > 1 and series.baseline.size > 1:
        yield f"The baseline is {sizes([points[0].size])}; losses below that size are not seen."
    if single := [point.size for point in points if point.repeats == 1]:
        where = "" if len(single) == len(points) else f" at {sizes(single)}"
        yield f"There is only one repeat{where or ' per size'}, which gives no interval."
    implausible = series.choice.limit == "implausible"
    for flag, text in _FLAGS.items():
        if flagged := [point.size for point in points if flag in point.flags]:
            yield (_IMPLAUSIBLE if flag == "superlinear" and implausible else text).format(
                sizes(flagged)
            )
    beyond = [point for point in points if point.size > chosen.size]
    recovered = [point.size for point in beyond if point.efficiency >= series.threshold]
    if recovered and series.choice.limit == "threshold":
        yield f"Efficiency is over the threshold again at {sizes(recovered)}."


def _of_forecast(series: Series) -> Iterator[str]:
    setup, points, last = series.setup, series.points, series.points[-1].size
    asked = series.forecast_sizes or ((2 * last, 4 * last) if len(points) >= FEWEST_SIZES else ())
    for reason, sizes in grouped(asked, lambda size: obstacle(setup, points, size)).items():
        if reason:
            yield f"There is no forecast for {listing(map(whole, sizes))} {setup.unit}: {reason}."
    if not series.forecast:
        return
    farthest = series.forecast[-1].size
    if series.per_node is None and chance_of_leaving(setup, None, last, farthest):
        yield (
            "The node size is not known, so the forecast allows for a first step onto a second "
            "node; give --gpus-per-node."
        )
    if farthest > TESTED_REACH * last:
        yield f"Forecasts were tested only up to {TESTED_REACH} times the largest measured size."


def _of_batch(series: Series) -> Iterator[str]:
    """The work that the steps really held, which a user's script is free to choose."""
    setup = series.setup
    asked = setup.asked_scaling or setup.scaling
    if asked and setup.rate and asked not in scalings_seen(series.measurements):
        held = {each.size: whole(each.batch) for each in series.measurements if each.batch}
        (size, batch), *others = held.items()
        rest = [f"{batch} on {size:,}" for size, batch in others]
        steps = listing([f"{batch} {setup.rate.work} on {series.sized(size)}", *rest])
        yield f"A step held {steps}, which is not {asked} scaling."


def _of_convergence(series: Series) -> Iterator[str]:
    setup = series.setup
    grows = setup.scaling == "weak" and scalings_seen(series.measurements) == ["weak"]
    if grows and dict(setup.traits).get("mode") == "train":
        yield "Weak scaling grows the global batch; the effect on convergence was not measured."


def _of_runs(inputs: ReadResults, headline: Series | None) -> Iterator[str]:
    """A summary opens with a slow network, so only a comparison has it among its caveats."""
    warned = [
        (each, finding)
        for each in inputs.measurements
        for finding in each.warnings
        if finding.check != SLOW_NETWORK or headline is None
    ]
    for check, pairs in grouped(warned, lambda pair: pair[1].check).items():
        first, finding = pairs[0]
        runs = len({each.fingerprint for each, _ in pairs})
        where = first.source if runs == 1 else f"{counted(runs, 'repeats')}, such as {first.source}"
        yield f"Warning ({one_line(check)}) in {where}: {one_line(finding.message).rstrip('.')}."
