"""From a pattern's matches to comparable steps: one figure, real updates, and one batch size."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from hpcbench.launch.results.printed_fields import Field, Name
from hpcbench.launch.results.printed_figures import Figures
from hpcbench.spec.output import Output
from hpcbench.text import counted, short_number

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]

_WARM_UP = 1.1
"""Leading steps that take this many times the usual are warm-up."""
_DISAGREE = 1.1
_MOST_SKIPPED = 0.05
"""The share of the steps behind one line that may lack their update."""
_FEWEST_RISES = 7
"""Noise gives this many rises in a row once in 40,000 times."""
_CERTAIN_RISES = 20


@dataclass(frozen=True)
class PrintedSeries:
    """The matches that can count, warm-up included."""

    figures: Figures
    places: NDArray[np.intp]
    """Where each is among all matches."""
    costs: Numbers
    """Seconds for a step, or for a unit of work. A mean of rates would overstate the speed."""
    global_batch: int | None = None
    doubts: list[str] = field(default_factory=list)
    """Why no figure can be trusted, and what to set."""
    notes: list[str] = field(default_factory=list)
    """What was left out or corrected."""

    def column(self, name: Field) -> Numbers | None:
        """A field of each match's line, or of the last line that had it. None if no line has."""
        if name not in self.figures.fields:
            return None
        values = np.full(len(self.figures.values), np.nan)
        printed = self.figures.fields[name]
        values[: len(printed)] = printed
        values = values[self.places]
        known = np.flatnonzero(~np.isnan(values))
        if not len(known):
            return None
        latest = np.searchsorted(known, np.arange(len(values)), side="right") - 1
        return values[known[np.maximum(latest, 0)]]

    @property
    def steps(self) -> Numbers | None:
        """The number of each match's step, where the lines count them."""
        steps = self.column("step")
        return steps if steps is not None and np.count_nonzero(np.diff(steps) > 0) > 1 else None

    @property
    def name(self) -> Name | None:
        """That of most matches. A progress bar has none."""
        if not self.figures.names:
            return None
        return list(self.figures.names)[int(np.bincount(self.name_numbers).argmax())]

    @property
    def name_numbers(self) -> NDArray[np.uint16]:
        return np.array(self.figures.name_numbers, np.uint16)[self.places]

    def first_of_each_step(self) -> Mask:
        """Every rank may print each step."""
        steps = self.steps
        if steps is None:
            return np.ones(len(self.costs), bool)
        is_new_step: Mask = np.diff(steps, prepend=np.nan) != 0
        return is_new_step

    def warm_up(self, output: Output) -> int:
        """`skip`, or else the first match and the slow ones after it, but never over half."""
        if output.skip is not None:
            return int(np.searchsorted(self.places, output.skip))
        half = len(self.costs) // 2
        usual = np.median(self.costs[half:])
        return next((n for n in range(1, half) if self.costs[n] <= usual * _WARM_UP), half)

    def only(self, kept: Mask, note: str = "") -> "PrintedSeries":
        notes = [*self.notes, note] if note else self.notes
        return replace(self, places=self.places[kept], costs=self.costs[kept], notes=notes)

    def doubted(self, reason: str) -> "PrintedSeries":
        return replace(self, doubts=[*self.doubts, f"workload.output: {reason}"])


def printed_series(figures: Figures, output: Output) -> PrintedSeries:
    """`figures` must hold at least one."""
    values = np.array(figures.values)
    costs = 1 / values if output.kind == "throughput" else values
    series = PrintedSeries(figures, np.arange(len(costs)), costs)
    if output.reads_progress_bars:
        return replace(series, doubts=[figures.doubt] if figures.doubt else [])
    series = _of_whose_rate(series, output)
    if output.asks_for_last:
        return series
    series = _of_training(series)
    if output.use != "last":
        series = _without_running_total(series, output)
    series = _without_skipped_updates(series)
    series = _at_one_batch(series, output)
    if output.kind == "throughput" and output.use != "last":
        series = _of_steady_rate(series)
    return _of_one_figure(series, output)


def _named(series: PrintedSeries, chosen: list[bool]) -> Mask:
    """The matches whose names are chosen."""
    return np.array(chosen)[series.name_numbers]


def _of_whose_rate(series: PrintedSeries, output: Output) -> PrintedSeries:
    """Where both the job's figure and a device's match, `per` chooses."""
    wanted = "device" if output.per == "device" else None
    kept = _named(series, [name.per == wanted for name in series.figures.names])
    # A lone summary of the other kind does not stand for all the steps.
    return series.only(kept) if kept.mean() >= 0.25 else series


def _of_training(series: PrintedSeries) -> PrintedSeries:
    kept = _named(series, [not name.is_evaluation for name in series.figures.names])
    if kept.all() or kept.sum() < 2:
        return series
    return series.only(kept, f"left out {counted(int((~kept).sum()), 'figure')} of evaluation")


def _of_one_figure(series: PrintedSeries, output: Output) -> PrintedSeries:
    """Doubts a pattern that also matches a figure with another name and other values."""
    if len(series.figures.names) == 1:
        return series
    window = series.only(np.arange(len(series.costs)) >= series.warm_up(output))
    window = window.only(~np.isnan(window.costs))
    if len(window.costs) < 2:
        return series
    numbers, names = window.name_numbers, list(series.figures.names)
    main = int(np.bincount(numbers).argmax())
    own = window.costs[numbers == main]
    low, usual, high = np.percentile(own, [5, 50, 95])
    for number in np.unique(numbers):
        other = window.costs[numbers == number]
        median = np.median(other)
        if min(low, usual / _DISAGREE) <= median <= max(high, usual * _DISAGREE):
            continue
        is_frequent = len(other) > 1 and len(other) >= len(own) / 4
        moves_mean = abs(np.concatenate([own, other]).mean() / own.mean() - 1) > 0.02
        if is_frequent or (output.use == "mean" and moves_mean):
            return series.doubted(
                f"the pattern matches two figures, `{names[main].words[-50:]}` and "
                f"`{names[number].words[-50:]}`; give a pattern for one of them"
            )
    return series


def _without_running_total(series: PrintedSeries, output: Output) -> PrintedSeries:
    """A time since the start becomes the time of each step."""
    if output.kind != "time" or output.cumulative is False:
        return series
    totals = series.only(series.first_of_each_step() & ~np.isnan(series.costs))
    steps, growth = totals.steps, np.diff(totals.costs)
    between = np.ones(len(growth)) if steps is None else np.diff(steps)
    rises = (growth > 0) & (between > 0)  # a total may start again, as with each epoch
    each = growth[rises] / between[rises]
    if not output.cumulative:
        if not _only_rises(totals.costs, rises):
            return series
        # Steps that get slower rise too, but not by the whole of a step's time with each step.
        has_doubled = steps is not None and totals.costs.max() >= 2 * totals.costs.min()
        if not (has_doubled and np.median(totals.costs / np.median(each) - _from(steps)) < 3):
            return series.doubted(
                f"the times only rise, from {short_number(totals.costs[0])} s to "
                f"{short_number(totals.costs[-1])} s; set workload.output.cumulative to true if "
                "they are a running total, or to false if each is a step's"
            )
    if not rises.any() or np.count_nonzero(growth == 0) > len(growth) / 10:
        return series.doubted(
            "the running total does not rise with each match; print it with more digits, or print "
            "each step's time"
        )
    note = "" if output.cumulative else "the times are a running total, so their differences count"
    return replace(totals.only(np.insert(rises, 0, False), note), costs=each)


def _from(steps: Numbers | None) -> Numbers | float:
    """The steps that a total holds at each match, if it began just before the first."""
    return 0.0 if steps is None else steps - steps[0] + (steps[1] - steps[0])


def _only_rises(times: Numbers, rises: Mask) -> bool:
    count, growth = int(rises.sum()), np.diff(times)
    falls = growth < 0
    restarts = falls & (times[1:] < times[:-1] / 2)
    if count < 2 or falls.sum() > restarts.sum() or restarts.sum() > count / 4:
        return False
    if rises.all() and times[-1] >= 2.5 * times[0]:
        return True
    rises_evenly = count >= 3 and rises.all() and growth.max() < 1.3 * growth.min()
    if rises_evenly or count >= _FEWEST_RISES:
        return count >= _CERTAIN_RISES or bool(times.max() > 1.05 * times.min())
    return False


def _of_steady_rate(series: PrintedSeries) -> PrintedSeries:
    """An average since the start never sheds the warm-up, and so is too low while it rises."""
    rates = 1 / series.costs[series.first_of_each_step() & ~np.isnan(series.costs)]
    later = rates[len(rates) // 2 :]
    growth = np.diff(later)
    only_rises = np.count_nonzero(growth > 0) >= _FEWEST_RISES and (growth >= 0).all()
    if not only_rises or later[-1] < 1.02 * later[0]:
        return series
    return series.doubted(
        f"the figures only rise, to {short_number(later[-1])}, as a running total or an average "
        "since the start does; give a pattern for each step's own figure, or set "
        "workload.output.use to last for the average of the whole run"
    )


def _without_skipped_updates(series: PrintedSeries) -> PrintedSeries:
    """A step without its update, as after an fp16 overflow, is faster than a real one."""
    skipped = np.zeros(len(series.costs))
    since_last_line, counts = series.column("skipped"), series.column("skipped_count")
    if since_last_line is not None:
        skipped += since_last_line
    if counts is not None:
        increase = np.diff(counts, prepend=0)
        skipped += increase if (increase >= 0).all() else counts
    if not skipped.any():
        return series
    steps, interval = series.steps, 1.0
    if steps is not None:
        gaps = np.diff(steps)
        interval = float(np.median(gaps[gaps > 0]))
    kept = skipped <= _MOST_SKIPPED * interval
    if kept.all():
        return series
    if kept.sum() < 2:
        return series.doubted(
            "nearly every step skipped its update, as after an fp16 overflow; run more steps, "
            "lower the initial loss scale, or train in bf16"
        )
    dropped = counted(int((~kept).sum()), "figure")
    return series.only(kept, f"left out {dropped} of steps that skipped their update")


def _at_one_batch(series: PrintedSeries, output: Output) -> PrintedSeries:
    """Of a batch that ramps up, the last size counts. Batches that vary count by their size."""
    is_per_step = output.kind == "time" or output.work == "steps"
    batches = series.column("global_batch")
    if batches is not None and batches.all():
        if _ramps_up(batches):
            series = _at_last_size(series, batches, "global batch")
            batches = series.column("global_batch")
            assert batches is not None
        usual = int(np.sort(batches)[len(batches) // 2])
        costs = series.costs * (usual / batches) if is_per_step else series.costs
        series = replace(series, costs=costs, global_batch=usual)
    other_sizes: dict[Field, str] = {"batch": "batch", "seq_len": "sequence length"}
    for name, words in other_sizes.items():
        sizes = series.column(name)
        if sizes is None or not _ramps_up(sizes):
            continue
        if is_per_step:
            return series.doubted(
                f"the {words} grows from {sizes[0]:,.0f} to {sizes[-1]:,.0f}, so the steps are "
                "not alike; turn the ramp-up off, or give a pattern for a throughput"
            )
        series = _at_last_size(series, sizes, words)
    return series


def _ramps_up(sizes: Numbers) -> bool:
    return bool(sizes[-1] > sizes[0] and (np.diff(sizes) >= 0).all())


def _at_last_size(series: PrintedSeries, sizes: Numbers, words: str) -> PrintedSeries:
    """The first step of a size may build or compile something, so a size needs two."""
    repeated = sizes[1:][np.diff(sizes) == 0]
    if not len(repeated):
        return series
    note = f"the {words} ramps up from {sizes[0]:,.0f}; only steps of {repeated[-1]:,.0f} count"
    return series.only(sizes == repeated[-1], note)
