"""Why a series scales no better. A report's first page and a request both say it in these words."""

from hpcbench.analysis.loss.wording import best_fix, why_lost
from hpcbench.analysis.points import Point
from hpcbench.analysis.recommendation import on_slow_network
from hpcbench.analysis.series import Series

_LITTLE = 0.05
"""A loss that needs no explanation."""


def why_no_better(series: Series) -> str | None:
    """None where there is only one size, or no plausible efficiency."""
    point = _telling_point(series)
    if point is series.baseline or series.choice.limit == "implausible":
        return None
    size, loss = series.sized(point.size), 1 - point.efficiency
    if on_slow_network(point):
        return f"On {size}, the runs used a slow network."
    if point.is_too_noisy:
        return f"The timings on {size} are too noisy to tell."
    if loss < _LITTLE:
        return f"Little is lost: on {size}, the speed is at least {1 - _LITTLE:.0%} of the ideal."
    unexplained = (
        f"On {size}, {loss:.0%} of the ideal throughput is lost; the cause was not measured."
    )
    return " ".join(filter(None, [why_lost(series, point) or unexplained, best_fix(series, point)]))


def _telling_point(series: Series) -> Point:
    """The size that limits the choice, or else the largest."""
    choice = series.choice
    if choice.against and choice.limit != "uncertain":
        return choice.against.point
    return series.points[-1]
