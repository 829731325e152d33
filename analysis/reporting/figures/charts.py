"""One function for each kind of figure."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hpcbench.analysis.budget import Cost
from hpcbench.analysis.comparison import Pair
from hpcbench.analysis.forecasting.speed import speed_at
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.points import Point
from hpcbench.analysis.recommendation import Candidate
from hpcbench.analysis.reporting import describing
from hpcbench.analysis.reporting.figures.canvas import (
    COLOURS,
    GREY,
    WIDTH,
    ReportFigure,
    draw_line,
    extent,
    log_axis,
    new_panels,
    shade_nodes,
    size_axis,
    with_legend,
)
from hpcbench.analysis.series import Family, Series
from hpcbench.analysis.statistics import interval
from hpcbench.text import capital, one_line, whole

_PHASES: list[tuple[str, Callable[[RunMetrics], float | None] | None, str, str]] = [
    ("Data wait", lambda metrics: metrics.data_wait_s, "#D55E00", "////"),
    ("Forward", lambda metrics: metrics.forward_s, "#9AD0F0", ""),
    ("Backward", lambda metrics: metrics.backward_s, "#0072B2", ""),
    ("Optimizer", lambda metrics: metrics.optimizer_s, "#F0E442", "...."),
    ("Rest of the step", None, "#E4E4E4", "\\\\\\\\"),
]
"""Each phase's label, its seconds, and its colour and hatching."""


def scaling(
    lines: Mapping[Series, str],
    *,
    absolute: bool = False,
    marked: Sequence[tuple[int, float]] = (),
    height: float = 2.0,
) -> Figure:
    """Speed-up, or with `absolute` the speed itself, and efficiency against the threshold.

    `lines` holds each series' label. `marked` holds the size and efficiency of production runs,
    which are drawn in place of the threshold.
    """
    figure, (left, right) = new_panels(2, height)
    members = list(lines)
    sizes = sorted({point.size for series in members for point in series.points})
    # After a space, since matplotlib hides a label that starts with an underscore.
    labelled = {series: f" {label}" for series, label in lines.items()}
    if absolute:
        _draw_speeds(left, labelled, sizes)
    else:
        _draw_speedups(left, labelled, sizes)
    _draw_efficiencies(right, members, marked)
    with_marks = sorted({*sizes, *(size for size, _ in marked)})
    for axes, shown in ((left, sizes), (right, with_marks)):
        size_axis(axes, shown, members[0].setup.unit, 9)
        shade_nodes(axes, members, shown, labelled=axes is right)
    return with_legend(figure)


def _draw_speeds(axes: Axes, lines: Mapping[Series, str], sizes: Sequence[int]) -> None:
    key, unit = describing.rate_key(*lines)
    drawn, per_device = [], 0.0
    for index, (series, label) in enumerate(lines.items()):
        at = [point.size for point in series.points]
        speeds = [describing.speed(speed_at(series, size), *lines)[0] for size in at]
        bars = [interval(v, point.cost) for v, point in zip(speeds, series.points, strict=True)]
        values = list(zip(speeds, bars, strict=True))
        draw_line(axes, index, at, values, label)
        drawn += extent(values)
        per_device = max(per_device, speeds[0] / at[0])
    if key != "time_s" and not next(iter(lines)).setup.work_grows:
        ideal = [per_device * size for size in sizes]
        axes.plot(sizes, ideal, color=GREY, lw=0.8, label="Ideal", zorder=1)
        drawn += ideal
    log_axis(axes, drawn, f"{'Time' if key == 'time_s' else 'Throughput'} ({unit})")


def _draw_speedups(axes: Axes, lines: Mapping[Series, str], sizes: Sequence[int]) -> None:
    for index, (series, label) in enumerate(lines.items()):
        at = [point.size for point in series.points]
        draw_line(axes, index, at, [(p.speedup, p.speedup_ci) for p in series.points], label)
    for index, start in enumerate(sorted({series.baseline.size for series in lines})):
        look: dict[str, Any] = {"color": GREY, "lw": 0.8, "label": "" if index else "Ideal"}
        axes.plot([start, sizes[-1]], [1, sizes[-1] / start], zorder=1, **look)
    speedups = extent((p.speedup, p.speedup_ci) for series in lines for p in series.points)
    log_axis(axes, [*speedups, sizes[-1] / sizes[0]], "Speed-up", base=2)


def _draw_efficiencies(
    axes: Axes, members: Sequence[Series], marked: Sequence[tuple[int, float]]
) -> None:
    by_nodes = not marked and all(s.choice.by_nodes and s.choice.candidates[1:] for s in members)
    tops = []
    for index, series in enumerate(members):
        judged = series.choice.candidates
        if not by_nodes:
            judged = [Candidate(p, p.efficiency, p.efficiency_ci) for p in series.points]
        at = [each.point.size for each in judged]
        values = [(each.efficiency, each.efficiency_ci) for each in judged]
        draw_line(axes, index, at, values)
        tops += extent(values)
    axes.axhline(1, color=GREY, linewidth=0.8, zorder=1)
    if marked:
        look: dict[str, Any] = {"marker": "o", "ms": 9, "mfc": "none", "color": "black", "mew": 0.8}
        axes.plot(*zip(*marked, strict=True), ls="", label="Production size", **look)
    else:
        axes.axhline(members[0].threshold, color=GREY, lw=0.8, linestyle="--", label="Threshold")
    label = "Efficiency per node" if by_nodes else "Parallel efficiency"
    axes.set(ylim=(0, max(tops) * 1.1), ylabel=label)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def time_and_cost(series: Series, costs: Sequence[Cost]) -> Figure:
    """What each size saves in time and costs in allocation, measured and forecast."""
    figure, panels = new_panels(2, 1.7)
    sizes = [cost.size for cost in costs]
    measured = [cost for cost in costs if not cost.forecast]
    ahead = [cost for cost in costs if cost.size >= measured[-1].size]
    labels = {"wall_hours": "Hours per run", "request": capital(costs[0].request_unit)}
    for axes, (key, label) in zip(panels, labels.items(), strict=True):
        values = [(getattr(cost, key), None) for cost in measured]
        draw_line(axes, 0, [cost.size for cost in measured], values, "Measured")
        at, middle = [cost.size for cost in ahead], np.array([getattr(c, key) for c in ahead])
        spread = [np.array(c.request_range or [c.request] * 2) / c.request for c in ahead[1:]]
        low, high = middle * np.array([(1, 1), *spread]).T
        look: dict[str, Any] = {"color": COLOURS[1], "ls": "--", "marker": "s", "mfc": "white"}
        axes.plot(at, middle, markevery=slice(1, None), label="Forecast, not measured", **look)
        axes.fill_between(at, low, high, color=COLOURS[1], alpha=0.18, lw=0, label="Forecast band")
        log_axis(axes, [*(value for value, _ in values), *low, *high], label)
        size_axis(axes, sizes, series.setup.unit, 9)
        shade_nodes(axes, [series], sizes, labelled=True)
    return with_legend(figure)


def heat_map(family: Family) -> Figure:
    """Speed against the best core count, and wait for data, by size and cores."""
    members, sizes = family.members, list(family.best)
    relative, wait = np.full((2, len(members), len(sizes)), np.nan)
    for row, series in enumerate(members):
        for point in series.points:
            cell = row, sizes.index(point.size)
            relative[cell] = family.best[point.size] / point.cost.value
            if point.metrics.data_wait_share is not None:
                wait[cell] = point.metrics.data_wait_share
    floor = min(0.9, float(np.nanmin(relative)))
    shade = (relative - floor) / (1 - floor)
    maps = [("Speed, as a share of the best at that size", relative, shade)]
    if not np.isnan(wait).all():
        shade = wait / max(0.2, float(np.nanmax(wait)))
        maps.append(("Wait for data, as a share of a step", wait, shade))
    height = len(maps) * (0.62 + 0.21 * len(members))
    figure = ReportFigure(figsize=(WIDTH, height), layout="constrained")
    for index, (heading, values, shades) in enumerate(maps):
        axes = figure.add_subplot(len(maps), 1, index + 1)
        colours = ("Blues", "Oranges")[index]
        axes.pcolormesh(shades, cmap=colours, vmin=-0.1, vmax=1.15, edgecolors="white", lw=1)
        for (row, column), value in np.ndenumerate(values):
            shown = "–" if math.isnan(value) else f"{value:.{index}%}"
            colour = "white" if shades[row, column] > 0.65 else "black"
            size = min(7.5, 640 / len(sizes) / (len(shown) + 1))
            look: dict[str, Any] = {"ha": "center", "va": "center", "in_layout": False}
            axes.text(column + 0.5, row + 0.47, shown, color=colour, size=size, **look)
        axes.set_xticks(np.arange(len(sizes)) + 0.5, map(whole, sizes))
        cores = [str(series.setup.cpus_per_gpu) for series in members]
        axes.set_yticks(np.arange(len(members)) + 0.5, cores)
        axes.set(title=heading, ylabel=f"Cores\nper {family.lead.rank}")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.grid(visible=False)
    axes.set_xlabel(capital(family.lead.setup.unit))
    return figure


def points_with_phases(series: Series) -> list[Point]:
    return [p for p in series.points if p.time_s and p.metrics.data_wait_s is not None]


def breakdown(series: Series) -> Figure:
    """Each size's step in its phases, beside what communication costs and the MFU."""
    points = points_with_phases(series)
    shares = _shares(points) if len(points) > 1 else {}
    figure, panels = new_panels(1 + len(shares), 1.85)
    _draw_phases(panels[0], points)
    for axes, (label, values) in zip(panels[1:], shares.items(), strict=True):
        draw_line(axes, 0, list(values), [(share, None) for share in values.values()])
        axes.set_ylabel(label)
    stride = math.ceil(len(points) * len(panels) / 18)
    for axes in panels:
        axes.set_xticks(range(0, len(points), stride), [whole(p.size) for p in points[::stride]])
        margin = 0.6 if len(points) > 2 else 1.2
        axes.set(xlabel=capital(series.setup.unit), xlim=(-margin, len(points) - 1 + margin))
        axes.set_ylim(0, 1 if axes is panels[0] else max(0.1, 1.1 * axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return with_legend(figure)


def _shares(points: Sequence[Point]) -> dict[str, dict[int, float]]:
    """For each share that was measured, its value by the point's position."""
    shares: dict[str, dict[int, float]] = {"Lost to communication": {}, "MFU": {}}
    for position, point in enumerate(points):
        if point.metrics.comm_share is not None:
            shares["Lost to communication"][position] = point.metrics.comm_share
        if point.metrics.mfu is not None:
            shares["MFU"][position] = point.metrics.mfu
    return {label: values for label, values in shares.items() if values}


def _draw_phases(axes: Axes, points: Sequence[Point]) -> None:
    steps = np.array([point.time_s for point in points], float)
    bottom = np.zeros(len(points))
    for label, seconds, colour, hatch in _PHASES:
        if seconds is None:
            parts, least = np.clip(1 - bottom, 0, None), 0.005
        else:
            parts, least = np.array([seconds(point.metrics) or 0.0 for point in points]) / steps, 0
        if parts.max() > least:
            look: dict[str, Any] = {"color": colour, "hatch": hatch, "ec": "#333333", "lw": 0.4}
            axes.bar(range(len(points)), parts, 0.62, bottom=bottom, label=label, **look)
            bottom += parts
    axes.set_ylabel("Share of a step")


def ratios(pairs: Sequence[Pair]) -> Figure:
    figure, (axes,) = new_panels(1)
    for index, pair in enumerate(pairs):
        values = [(each.ratio, each.ratio_ci) for each in pair.ratios]
        at = [each.size or 1 for each in pair.ratios]
        draw_line(axes, index, at, values, f" {one_line(pair.label, 100)}")
    axes.axhline(1, color=GREY, linewidth=0.8, zorder=1)
    axes.set_ylabel("Speed of B over A")
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    sizes = sorted({each.size or 1 for pair in pairs for each in pair.ratios})
    size_axis(axes, sizes, pairs[0].a.setup.unit, 16)
    return with_legend(figure)
