"""The shares of lost scaling as a table, for the terminal and the report."""

from hpcbench.analysis.loss.step import CAUSES
from hpcbench.analysis.reporting.tables import Field, Group, Table, size_field
from hpcbench.analysis.series import Series
from hpcbench.text import capital, percent


def loss_table(series: Series) -> Table:
    rows = []
    for point in series.points[1:]:
        shown = {}
        for cause, share in point.loss.known.items():
            shown[cause] = percent(round(share, 3) + 0)  # Adding 0 turns -0 into 0.
            if bounds := point.loss.intervals[cause]:
                shown[cause] += f" ± {100 * (bounds[1] - share):.1f}"
        if shown:
            row = {"size": point.size, "efficiency": point.efficiency, "shown": shown}
            rows.append(row | point.loss.shares)
    fields = [size_field(series), Field("efficiency", "Efficiency", percent)]
    fields += [Field(cause, capital(cause)) for cause in CAUSES]
    return Table.of(fields, [Group("", rows)])
