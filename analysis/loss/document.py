"""Why scaling is lost, for a report: a stacked figure, its numbers and the remedies."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hpcbench.analysis.formatting import factor
from hpcbench.analysis.loss.remedies import remedies
from hpcbench.analysis.loss.table import loss_table
from hpcbench.analysis.points import Point
from hpcbench.analysis.reporting import describing
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.figures.canvas import GREY, new_panels, with_legend
from hpcbench.analysis.reporting.tables import Field, Group, Table, size_field, text
from hpcbench.analysis.series import Series
from hpcbench.text import capital, percent, whole

_LOOKS = {
    "data": ("#D55E00", "////"),
    "communication": ("#9AD0F0", ""),
    "imbalance": ("#F0E442", "...."),
    "compute": ("#009E73", "xxxx"),
    "other": ("#E4E4E4", "\\\\\\\\"),
}
_MEASURED = "#0072B2"
_VISIBLE = 0.005
_MOST_LABELS = 12


def add_loss(document: ReportDocument, series: Series) -> None:
    """Nothing for a series with one size, or whose runs give only their speed."""
    points = [point for point in series.points if point.loss.known]
    if len(points) < 2:
        return
    whose = describing.of_series(series.short_label)
    caption = f"Why scaling is lost: from the ideal throughput down to the measured one{whose}."
    if any(share < -_VISIBLE for point in points for share in point.loss.known.values()):
        caption += " A bar passes the ideal by as much as the baseline loses to other causes."
    if reason := next(filter(None, (point.loss.why_incomplete for point in points)), None):
        caption += f" Other includes the causes that are not drawn: {reason}."
    document.figure("loss", stacked_figure(series, points), caption)
    document.attach("loss", loss_table(series))
    fields = [
        size_field(series),
        text("cause", "Cause"),
        text("message", "Change"),
        Field("speedup", "Speed-up", factor),
        Field("efficiency_after", "Efficiency", percent),
        text("is_upper_bound", "Upper bound"),
    ]
    rows = [asdict(remedy) for remedy in remedies(series)]
    document.attach("remedies", Table.of(fields, [Group("", rows)]))


def stacked_figure(series: Series, points: Sequence[Point]) -> Figure:
    figure, (axes,) = new_panels(1, 1.7)
    at, tops = range(len(points)), [point.efficiency for point in points]
    edge: dict[str, Any] = {"ec": "#333333", "lw": 0.4}
    bars = axes.bar(at, tops, 0.62, color=_MEASURED, label="Measured", **edge)
    if len(points) <= _MOST_LABELS:
        labels = [f"{top:.0%}" if top > 0.08 else "" for top in tops]
        axes.bar_label(bars, labels, label_type="center", color="white", size=7.5)
    for cause, (colour, hatch) in _LOOKS.items():
        shares = [max(point.loss.shares[cause] or 0, 0) for point in points]
        if max(shares) > _VISIBLE:
            look: dict[str, Any] = {"color": colour, "hatch": hatch, "label": capital(cause)}
            axes.bar(at, shares, 0.62, bottom=tops, **look, **edge)
        tops = [top + share for top, share in zip(tops, shares, strict=True)]
    axes.axhline(1, color=GREY, linewidth=0.8, linestyle="--", label="Ideal")
    stride = math.ceil(len(points) / 18)
    axes.set_xticks(at[::stride], [whole(point.size) for point in points[::stride]])
    margin = 0.6 + max(0, 5 - len(points)) / 2
    axes.set(xlabel=capital(series.setup.unit), xlim=(-margin, len(points) - 1 + margin))
    axes.set(ylabel="Share of the ideal", ylim=(0, 1.05 * max(tops)))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return with_legend(figure)
