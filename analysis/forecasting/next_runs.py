"""Which runs would most sharpen a series' recommendation or forecast, and what they would cost."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import median

from hpcbench.analysis.forecasting.curve import FEWEST_SIZES
from hpcbench.analysis.measurements import GPUS, Repeat, usable
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series
from hpcbench.analysis.submit_flags import narrowed, set_flags
from hpcbench.store.attempt_files import Ended
from hpcbench.text import percent

MOST_SUGGESTIONS = 2
_MOST_REPEATS = 9
"""Beyond this, a size is as good as at the threshold, and more repeats are wasted."""
_NEAR = 0.05
"""Without an interval, an efficiency this near the threshold may lie on either side."""


@dataclass(frozen=True, slots=True)
class NextRun:
    """Runs worth adding."""

    gpus: int
    """The size, in the series' unit."""
    repeats: int
    """How many to add."""
    reason: str
    gpu_hours: float | None
    """None where the size is not in GPUs, or nothing says how long a run takes."""
    command: str | None
    """What adds them to the campaign; None for a table or logs."""


def next_runs(series: Series) -> list[NextRun]:
    """At most two suggestions, the most useful first; none if the answer is already clear."""
    if series.choice.limit in ("slow-network", "implausible"):  # More of the same would not help.
        return []
    wanted: dict[int, tuple[int, str]] = {}
    for size, repeats, reason in (*_doubts(series), *_new_sizes(series)):
        if _can_run(series, size):
            wanted.setdefault(size, (repeats, reason))
    return [
        NextRun(
            size,
            repeats,
            reason,
            _gpu_hours(series, size, repeats),
            _command(series, size, repeats),
        )
        for size, (repeats, reason) in islice(wanted.items(), MOST_SUGGESTIONS)
    ]


def _doubts(series: Series) -> Iterator[tuple[int, int, str]]:
    """More repeats where noise decides on which side of the threshold a size lies."""
    threshold, baseline = series.threshold, series.choice.reference
    for judged in series.choice.candidates[1:]:
        point, efficiency = judged.point, judged.efficiency
        low, high = judged.efficiency_ci or (efficiency - _NEAR, efficiency + _NEAR)
        if low < threshold < high:
            reason = (
                f"the {series.choice.measure} on {series.sized(point.size)}, "
                f"{percent(efficiency)}, may lie on either side of {threshold:.0%}"
            )
            for each in (point, baseline):
                is_noisier = each is point or each.cost.log_variance > point.cost.log_variance
                if (is_noisier or each.repeats == 1) and each.repeats < _MOST_REPEATS:
                    why = reason if each is point else f"it is the baseline, and {reason}"
                    yield each.size, max(2, min(each.repeats, _MOST_REPEATS - each.repeats)), why
            return
        if high <= threshold:
            return


def _new_sizes(series: Series) -> Iterator[tuple[int, int, str]]:
    choice, last, per_node = series.choice, series.points[-1], series.per_node
    repeats = min(last.repeats, 3)
    for smaller, larger in pairwise(choice.candidates):
        good, poor = smaller.point, larger.point
        if larger.efficiency < series.threshold:
            between = [good.size * 2**n for n in range(1, 30) if good.size * 2**n < poor.size]
            if between:
                reason = f"{choice.measure} falls under {series.threshold:.0%} somewhere between "
                reason += f"{good.size:,} and {series.sized(poor.size)}"
                yield between[(len(between) - 1) // 2], repeats, reason
            return
    if per_node and last.size <= per_node:
        reason = "no run spans two nodes, so the forecast has to assume the network's cost"
        yield 2 * per_node, repeats, reason
        if last.size == per_node:
            return
    size = 2 * last.size
    if per_node and last.size < per_node:
        size = min(size, per_node)
    ahead = next(iter(series.forecast_at([size])), None)
    if ahead is None:
        yield size, repeats, f"a forecast needs {FEWEST_SIZES} sizes, or a run on two nodes"
    elif ahead.high * series.baseline.size / size >= series.threshold * choice.reference.efficiency:
        reason = (
            f"{series.sized(last.size)} still scale well, and only a measured size is recommended"
        )
        yield size, repeats, reason


def _can_run(series: Series, size: int) -> bool:
    machine, batch = series.machine, series.setup.global_batch
    if series.setup.unit == "nodes":
        return machine.max_nodes is None or size <= machine.max_nodes
    if batch and batch % size:
        return False
    if machine.is_local:  # Nothing says that the machine has more.
        return size <= series.points[-1].size
    return machine.can_run(size)


def _nearest(series: Series, size: int) -> Point:
    """The measured point at `size`, or else the one below it."""
    return [point for point in series.points if point.size <= size][-1]


def _gpu_hours(series: Series, size: int, repeats: int) -> float | None:
    """Each run is taken to last as long as those of the nearest measured size did."""
    times = [time_s for each in _nearest(series, size).measurements if (time_s := _job_s(each))]
    return size * repeats * median(times) / 3600 if times and series.setup.unit == GPUS else None


def _job_s(repeat: Repeat) -> float | None:
    if repeat.attempt and (ended := Ended.read(repeat.attempt.folder)):
        return ended.elapsed_s
    if window_s := usable(repeat.metrics.window_s):
        return window_s + (usable(repeat.metrics.startup_s) or 0)
    return repeat.time_s if repeat.setup.method.time_is_run else None


def _command(series: Series, size: int, repeats: int) -> str | None:
    repeat = _nearest(series, size).measurements[0]
    campaign, attempt = repeat.campaign, repeat.attempt
    if campaign is None or attempt is None or campaign.is_smoke:
        return None
    run = next(run for run in campaign.runs if run.id == attempt.folder.parent.name)
    point = size, run.cpus_per_gpu, run.scaling, run.vary
    sent = [r.repeat for r in campaign.runs if (r.gpus, r.cpus_per_gpu, r.scaling, r.vary) == point]
    if sent and repeat.size != size:  # Already asked for: it is waiting, or it failed.
        return shlex.join(["hpcbench", "status", str(campaign.folder)])
    settings = {"grid.gpus": size, "grid.repeats": max(sent, default=0) + repeats}
    flags = set_flags({**settings, **narrowed(campaign, run)})
    return shlex.join(["hpcbench", "submit", str(campaign.folder), *flags])
