"""What all figures share. Lines differ in marker and dash, so greyscale loses nothing."""

import base64
import html
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import NullLocator

from hpcbench.analysis.points import is_too_wide
from hpcbench.analysis.series import Series
from hpcbench.analysis.statistics import Interval
from hpcbench.text import capital, short_number, whole

WIDTH = 6.7
"""Inches: the text width of the page, so that type is the same size in every figure."""
# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000")
_MARKERS = "os^Dvp"
_DASHES = ("-", (0, (5, 1.5)), (0, (4, 1.2, 1, 1.2)), (0, (1, 1)), (0, (8, 2)), (0, (2, 2)))
MOST_LINES = len(COLOURS)
GREY = "#666666"
_FINE_TICKS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "hatch.linewidth": 0.4,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.handlelength": 2.8,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Submission systems refuse the default, Type 3.
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save in here, so that a user's matplotlibrc cannot change the report."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class ReportFigure(Figure):
    """A figure that a notebook shows without pyplot or `%matplotlib inline`."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        with styled():
            self.savefig(image, format="png", dpi=130)
        return image.getvalue()


class Gallery(dict[str, Figure]):
    """Figures by name, which a notebook shows one under the other."""

    def _repr_html_(self) -> str:
        return "".join(
            f'<p>{html.escape(name)}<br><img src="data:image/png;base64,'
            f'{base64.b64encode(figure._repr_png_()).decode()}"></p>'
            for name, figure in self.items()
            if isinstance(figure, ReportFigure)
        )


def new_panels(columns: int, height: float = 2.0) -> tuple[Figure, list[Axes]]:
    figure = ReportFigure(figsize=(WIDTH, height), layout=ConstrainedLayoutEngine(wspace=0.06))
    return figure, [figure.add_subplot(1, columns, column + 1) for column in range(columns)]


def draw_line(
    axes: Axes,
    index: int,
    at: Sequence[int],
    values: Sequence[tuple[float, Interval | None]],
    label: str | None = None,
) -> None:
    colour = COLOURS[index]
    look: dict[str, Any] = {"marker": _MARKERS[index], "linestyle": _DASHES[index]}
    axes.plot(at, [value for value, _ in values], color=colour, label=label, zorder=3, **look)
    bars = []
    for x, (y, ci) in zip(at, values, strict=True):
        if is_too_wide(ci):
            axes.plot([x], [y], color=colour, marker=_MARKERS[index], mfc="white", ms=5, zorder=4)
        elif ci:
            bars.append((x, y, y - ci[0], ci[1] - y))
    if bars:
        x, y, *errors = np.array(bars).T
        axes.errorbar(x, y, np.abs(errors), fmt="none", color=colour, lw=0.7, capsize=2, mew=0.7)


def extent(values: Iterable[tuple[float, Interval | None]]) -> list[float]:
    """What an axis must hold of a line: its points, and the ends of the bars that are drawn."""
    held = []
    for value, bounds in values:
        held += [value, *bounds] if bounds and not is_too_wide(bounds) else [value]
    return held


def log_axis(axes: Axes, values: Sequence[float], label: str, base: int = 10) -> None:
    """A logarithmic y axis that holds `values`, marked at round numbers."""
    low, high = min(values) / 1.19, max(values) * 1.19
    powers = range(math.floor(math.log(low, base)), math.ceil(math.log(high, base)) + 1)
    finer = [(1,), (1, 1.5), (1, 1.25, 1.5)] if base == 2 else [(1,), (1, 2, 5), _FINE_TICKS]
    for steps in finer:
        rounds = (step * float(base) ** power for power in powers for step in steps)
        if len(ticks := [tick for tick in rounds if low <= tick <= high]) >= 3:
            break
    ticks = ticks[:: math.ceil(len(ticks) / 10) or 1]
    axes.set_yscale("log")
    axes.set_yticks(ticks, map(short_number, ticks))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set(ylim=(low, high), ylabel=label)


def size_axis(axes: Axes, sizes: Sequence[int], unit: str, room: int) -> None:
    """A log₂ axis marked at the sizes themselves, as many as there is `room` for."""
    width = max(math.log2(sizes[-1] / sizes[0]), 1)
    ticks = [sizes[0]]
    for size in sizes[1:]:
        letters = max((len(whole(size)) + len(whole(ticks[-1]))) / 2, 2.5)
        if math.log2(size / ticks[-1]) >= width / room * letters / 3.6:
            ticks.append(size)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(whole, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    margin = 2 ** (0.06 * width)
    axes.set(xlim=(sizes[0] / margin, sizes[-1] * margin), xlabel=capital(unit))


def shade_nodes(
    axes: Axes, members: Sequence[Series], sizes: Sequence[int], *, labelled: bool
) -> None:
    """Shade the sizes that span several nodes."""
    filled = {series.per_node for series in members}
    per_node = filled.pop() if len(filled) == 1 else None
    if per_node and sizes[0] <= per_node < sizes[-1]:
        label = "More than one node" if labelled else None
        edge = math.sqrt(per_node * min(size for size in sizes if size > per_node))
        axes.axvspan(edge, axes.get_xlim()[1], color="#F0F0F0", lw=0, zorder=0, label=label)
        axes.axvline(edge, color=GREY, linewidth=0.5, linestyle=":", zorder=1)


def with_legend(figure: Figure) -> Figure:
    """One legend under the panels, where it can hide no data; the figure grows to hold it."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    labels = list(entries)
    widths = [len(label) + 10 for label in labels]  # In characters, with the sample and a gap.
    for rows in range(1, len(labels) + 1):
        if sum(max(widths[n : n + rows]) for n in range(0, len(labels), rows)) <= 114:
            break
    columns = math.ceil(len(labels) / rows)
    figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.16 * rows + 0.1)
    return figure
