"""Two sets of results, point by point."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from statistics import geometric_mean
from typing import Any

import pandas as pd

from hpcbench.analysis.caveats import of_study
from hpcbench.analysis.formatting import plain_cells
from hpcbench.analysis.measurements import CPU_RANKS, GPUS, distinct_values
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series, grouped
from hpcbench.analysis.statistics import CONFIDENCE, Interval, around, pooled_variance
from hpcbench.analysis.study import Study
from hpcbench.errors import InputError
from hpcbench.findings import Finding
from hpcbench.redaction import REDACTED
from hpcbench.store.identity import Traits
from hpcbench.text import listing, whole

_DEVICES = (GPUS, CPU_RANKS, "devices", "ranks")
_TIED_NOISE = 0.01
_NOT_RECORDED = "not recorded"


@dataclass(frozen=True, slots=True)
class Ratio:
    """B's speed over A's, at one size or over all of them."""

    size: int | None
    a: float | None
    b: float | None
    """Throughputs, or times where nothing else was measured."""
    ratio: float
    ratio_ci: Interval | None
    verdict: str | None
    """slower, faster or unclear; None if no point has repeats on both sides."""


@dataclass(frozen=True)
class Pair:
    """A series of A and its counterpart in B."""

    a: Series
    b: Series
    ratios: Sequence[Ratio]
    overall: Ratio | None
    """The geometric mean over several sizes, which shows a slowdown too small for any one."""

    @property
    def label(self) -> str:
        return self.a.label if self.a.label == self.b.label else f"{self.a.label} / {self.b.label}"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """B against A. A ratio over 1 means that B is faster."""

    a: Study
    b: Study
    pairs: Sequence[Pair]
    compared: Mapping[str, Sequence[Series]]
    """The series of `a` and of `b` that were to be compared."""

    @property
    def points(self) -> pd.DataFrame:
        return pd.DataFrame([plain_cells(row) for row in self._points()])

    @property
    def differences(self) -> pd.DataFrame:
        """What differed in settings, software and hardware."""
        return pd.DataFrame(self.changes, columns=["key", "a", "b"])

    @property
    def slower(self) -> bool | None:
        """Whether B is significantly slower anywhere; None if no point has the repeats to tell."""
        ratios = (ratio for pair in self.pairs for ratio in (*pair.ratios, pair.overall))
        verdicts = {ratio.verdict for ratio in ratios if ratio} - {None}
        return "slower" in verdicts if verdicts else None

    @property
    def missing(self) -> list[str]:
        """The points that A measured and B did not."""
        return [f"{s.label} on {s.sized(n)}" for s, sizes in self._unmatched("a") for n in sizes]

    def _unmatched(self, side: str) -> Iterator[tuple[Series, list[int]]]:
        matched = {(getattr(p, side), ratio.size) for p in self.pairs for ratio in p.ratios}
        for series in self.compared[side]:
            if alone := [p.size for p in series.points if (series, p.size) not in matched]:
                yield series, alone

    @cached_property
    def changes(self) -> list[dict[str, str]]:
        rows = (row for pair in self.pairs for row in _differences(pair.a, pair.b))
        return [{"key": key, "a": a, "b": b} for key, a, b in dict.fromkeys(rows)]

    @cached_property
    def omissions(self) -> list[dict[str, str]]:
        """Points without a counterpart, and what gave no measurement."""
        rows = []
        for side, study in (("a", self.a), ("b", self.b)):
            for series, sizes in self._unmatched(side):
                reason = f"no counterpart at {series.setup.unit} = {listing(map(whole, sizes))}"
                rows.append((side, series.label, reason))
            rows += [(side, each.source, each.reason) for each in study.inputs.excluded]
        return [{"side": side.upper(), "source": src, "reason": why} for side, src, why in rows]

    @property
    def findings(self) -> list[Finding]:
        """Each side's origin and warnings."""
        return [
            replace(finding, message=f"{side.upper()}: {finding.message}")
            for side, study in (("a", self.a), ("b", self.b))
            for finding in of_study(study.inputs, self.compared[side])
        ]

    @property
    def caveats(self) -> list[str]:
        return [str(finding) for finding in self.findings]

    def to_dict(self) -> dict[str, Any]:
        """What `compare --json` prints."""
        return {
            "points": self._points(),
            "overall": [
                {"label": p.label, "ratio": r.ratio, "ratio_ci": r.ratio_ci, "verdict": r.verdict}
                for p in self.pairs
                if (r := p.overall)
            ],
            "slower": self.slower,
            "missing": self.missing,
            "differences": self.changes,
            "excluded": self.omissions,
            "caveats": self.caveats,
            "findings": [asdict(finding) for finding in self.findings],
        }

    def _points(self) -> list[dict[str, Any]]:
        return [
            {
                "label": pair.label,
                "scaling": pair.a.setup.scaling or pair.b.setup.scaling,
                "unit": pair.a.setup.unit,
                "cpus_per_gpu": pair.a.setup.cpus_per_gpu,
                "measure": pair.a.setup.rate.label if pair.a.setup.rate else "s",
                **asdict(ratio),
            }
            for pair in self.pairs
            for ratio in pair.ratios
        ]


def compare_studies(first: Study, second: Study, numbers: Sequence[int] | None) -> Comparison:
    """The second against the first at every point that both measured, or just two series."""
    a, b = first.series, second.series
    if numbers is not None:
        if len(numbers) != 2 or not (1 <= numbers[0] <= len(a) and 1 <= numbers[1] <= len(b)):
            raise InputError(f"--series: give A's (1 to {len(a)}) and B's (1 to {len(b)}), as 1,2")
        a, b = [a[numbers[0] - 1]], [b[numbers[1] - 1]]
    matches = [
        (one, other, points)
        for one, other in _counterparts(a, b)
        if (points := [(p, q) for p, q in product(one.points, other.points) if p.size == q.size])
    ]
    if not matches:
        raise InputError(
            f"{first.paths[0]} and {second.paths[0]} have no point in common: none has the same "
            "size, scaling, cores and unit in both; see each with `hpcbench analyze`"
        )
    # Bonferroni: a large grid must not raise the chance that noise is called a slowdown.
    tests = sum(len(points) + (len(points) > 1) for _, _, points in matches)
    level = 1 - (1 - CONFIDENCE) / tests
    pairs = [_pair(one, other, points, level) for one, other, points in matches]
    return Comparison(first, second, pairs, {"a": a, "b": b})


def _pair(a: Series, b: Series, points: Sequence[tuple[Point, Point]], level: float) -> Pair:
    """Two or three repeats say little about the noise, so it is pooled over the sizes."""
    pooled, freedom = pooled_variance(point.cost for both in points for point in both)
    is_testable = any(min(p.repeats, q.repeats) > 1 for p, q in points)
    if not freedom:  # Every repeat is tied, as rounded figures can be.
        pooled, freedom = _TIED_NOISE**2, sum(p.repeats + q.repeats - 2 for p, q in points)

    def judged(ratio: float, variance: float) -> tuple[float, Interval | None, str | None]:
        if not is_testable:
            return ratio, None, None
        low, high = around(ratio, variance, freedom, level)
        verdict = "slower" if high < 1 else "faster" if low > 1 else "unclear"
        return ratio, around(ratio, variance, freedom), verdict

    ratios, variances = [], []
    for p, q in points:
        # A size that is noisier than the rest keeps its own noise.
        noise = max(pooled, pooled_variance([p.cost, q.cost])[0])
        variances.append(noise * (1 / p.repeats + 1 / q.repeats))
        speeds = p.throughput or p.time_s, q.throughput or q.time_s
        found = judged(p.cost.value / q.cost.value, variances[-1])
        ratios.append(Ratio(p.size, speeds[0], speeds[1], *found))
    mean = geometric_mean(each.ratio for each in ratios)
    overall = Ratio(None, None, None, *judged(mean, sum(variances) / len(points) ** 2))
    return Pair(a, b, ratios, overall if len(points) > 1 else None)


def _settings(series: Series, traits: Traits) -> dict[str, str]:
    setup = series.setup
    settings = {"cpus_per_gpu": setup.cpus_per_gpu, "timing": setup.timing, "size in": setup.unit}
    known = {key: str(value) for key, value in settings.items() if value is not None}
    return known | {key: value for key, value in traits if key != "table"}


def _counterparts(a: Sequence[Series], b: Sequence[Series]) -> Iterator[tuple[Series, Series]]:
    """Pair each series of A with the closest in B. A setting that either side varies must match."""
    settings = {series: _settings(series, series.setup.identity) for series in (*a, *b)}
    axes = {
        key
        for side in (a, b)
        for members in grouped(side, lambda series: series.setup.scaling).values()
        for key, values in distinct_values(tuple(settings[s].items()) for s in members).items()
        if len(values) > 1
    }
    for one in a:
        mine = settings[one]
        fitting = {}
        for other in (series for series in b if _comparable(one, series)):
            theirs = settings[other]
            unlike = {key for key in mine | theirs if mine.get(key) != theirs.get(key)}
            if not unlike & axes & mine.keys() & theirs.keys():
                fitting[other] = len(unlike) + (one.name != other.name)
        nearest = min(fitting.values(), default=0)
        yield from ((one, other) for other, distance in fitting.items() if distance == nearest)


def _comparable(a: Series, b: Series) -> bool:
    one, other = a.setup, b.setup
    return (
        one.rate == other.rate
        and (one.scaling == other.scaling or None in (one.scaling, other.scaling))
        and (one.unit == other.unit or (one.unit in _DEVICES and other.unit in _DEVICES))
        # A step's time and a whole program's are different things.
        and (one.rate is not None or one.method.time_is_step == other.method.time_is_step)
    )


def _differences(a: Series, b: Series) -> Iterator[tuple[str, str, str]]:
    sides = []
    for series in (a, b):
        found = distinct_values(each.environment for each in series.measurements)
        facts = {key: listing(sorted(values), 12) for key, values in found.items()}
        repeated = {key.partition(".")[2] for key in facts}
        shown = _settings(series, series.setup.traits)
        sides.append({k: v for k, v in shown.items() if k not in repeated} | facts)
    alike = a.setup.timing == b.setup.timing
    given_a, given_b = dict(a.setup.identity), dict(b.setup.identity)
    for key in sides[0] | sides[1]:
        looks_equal = sides[0].get(key) == sides[1].get(key)
        if looks_equal and REDACTED in sides[0][key] and given_a.get(key) != given_b.get(key):
            yield key, f"{sides[0][key]} (variant 1)", f"{sides[1][key]} (variant 2)"
        # Between different kinds of input, a missing key means that one kind never records it.
        if not looks_equal and (alike or all(key in s for s in sides)):
            yield key, sides[0].get(key, _NOT_RECORDED), sides[1].get(key, _NOT_RECORDED)
