"""Which layout is fastest at each size, where one model was measured in several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpcbench.analysis.points import Point
from hpcbench.analysis.recommendation import NEAR_BEST
from hpcbench.analysis.series import Series, grouped

_NAMES = {"tp": "TP", "cp": "CP", "pp": "PP", "dp_shard": "FSDP", "dp_replicate": "DP"}


@dataclass(frozen=True)
class FastestLayout:
    """At one size."""

    size: int
    series: int
    layout: dict[str, int | None]
    runner_up: dict[str, int | None] | None
    """The fastest of the other layouts; None if there was no other at this size."""
    lead: float | None
    """Its throughput over the runner-up's, less 1."""
    is_clear: bool
    """Whether that lead is more than the noise in the repeats."""


def fastest_layouts(headline: Series, every: Sequence[Series]) -> list[FastestLayout]:
    """Among the series of the headline's model. None, unless some size has two layouts."""
    measured = [
        (series, point)
        for series in every
        for point in series.points
        if _model(series) == _model(headline) and point.throughput and _layout(point)
    ]
    found = []
    for size, at_size in sorted(grouped(measured, lambda pair: pair[1].size).items()):
        (series, best), *others = sorted(at_size, key=lambda pair: -(pair[1].throughput or 0))
        rival = next((point for _, point in others if _layout(point) != _layout(best)), None)
        if rival is None:
            found.append(FastestLayout(size, series.number, _layout(best), None, None, True))
            continue
        lead = (best.throughput or 0) / (rival.throughput or 1) - 1
        ranges = best.throughput_ci, rival.throughput_ci
        overlap = bool(ranges[0] and ranges[1] and ranges[0][0] <= ranges[1][1])
        is_clear = lead > NEAR_BEST and not overlap
        found.append(
            FastestLayout(size, series.number, _layout(best), _layout(rival), lead, is_clear)
        )
    return found if any(each.runner_up for each in found) else []


def layout_advice(headline: Series, every: Sequence[Series]) -> str | None:
    sentences = []
    for each in fastest_layouts(headline, every):
        size, name = headline.sized(each.size), layout_name(each.layout, each.size)
        if each.runner_up is None:
            continue
        other = layout_name(each.runner_up, each.size)
        if each.is_clear:
            sentences.append(
                f"On {size} the fastest layout is {name}, {each.lead:.0%} faster than {other}."
            )
        else:
            sentences.append(f"On {size}, {name} and {other} are fastest, and too close to rank.")
    return " ".join(sentences) or None


def layout_name(degrees: Mapping[str, int | None], size: int) -> str:
    """Such as `TP 2 × FSDP 4`."""
    parts, rest = [], size
    for key, name in _NAMES.items():
        if (degree := degrees.get(key) or 1) > 1:
            parts.append(f"{name} {degree}")
            rest //= degree
    if rest > 1:
        parts.insert(0, f"{rest} ranks a replica" if degrees.get("tp") is None else f"DP {rest}")
    return " × ".join(parts) or "DP 1"


def _layout(point: Point) -> dict[str, int | None]:
    return dict(point.measurements[0].layout)


def _model(series: Series) -> tuple[object, ...]:
    """Series with the same one do the same work on a sample, so their speeds can be ranked."""
    setup, metrics = series.setup, series.baseline.metrics
    length = None
    if metrics.tokens_per_s and metrics.samples_per_s:
        length = float(f"{metrics.tokens_per_s / metrics.samples_per_s:.1g}")
    scaling = setup.asked_scaling or setup.scaling
    precision = dict(setup.identity).get("observed precision")
    return series.name, scaling, setup.unit, setup.rate, metrics.parameters, length, precision
