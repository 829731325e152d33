"""Tables as values and as text, shared by the terminal, the PDF, and the CSV and LaTeX files."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hpcbench.analysis.budget import UNITS, Cost, billing_of
from hpcbench.analysis.comparison import Pair
from hpcbench.analysis.forecasting.speed import speed_at
from hpcbench.analysis.formatting import (
    MISSING,
    about,
    factor,
    percent_span,
    rounded,
    rounded_up,
    span,
)
from hpcbench.analysis.points import NOISY, SLOW_NETWORK, Point
from hpcbench.analysis.reporting import describing
from hpcbench.analysis.series import Series
from hpcbench.text import capital, number, percent, whole

TableRow = Mapping[str, Any]
_FLAGS = {
    "superlinear": ("S", "superlinear"),
    "non-monotonic": ("M", "non-monotonic (slower than a smaller size)"),
    "noisy": ("N", f"noisy (repeats vary by over {NOISY:.0%})"),
    SLOW_NETWORK: ("W", "ran over a slow network"),
}


@dataclass(frozen=True)
class Field:
    """A column: the key of its value in a row, and how to show it."""

    key: str
    heading: str
    show: Callable[[Any], str] = rounded
    left: bool = False

    def cell(self, row: TableRow) -> str:
        """A row may hold, under `shown`, cells that are already rounded to suit each other."""
        value = row.get("shown", {}).get(self.key, row.get(self.key))
        if value is None:
            return "" if self.left or row.get("is_sum") else MISSING
        return value if isinstance(value, str) else self.show(value)


@dataclass(frozen=True)
class Group:
    """Rows under one title. A row with a true `recommended` is emphasised."""

    title: str
    rows: Sequence[TableRow]
    series: str = ""
    """The whole label of the rows' series, for a CSV file, where the title is only a part of it."""


@dataclass(frozen=True)
class Table:
    """Groups of rows with the same columns."""

    fields: Sequence[Field]
    groups: Sequence[Group]

    @classmethod
    def of(cls, fields: Iterable[Field], groups: Iterable[Group]) -> "Table":
        """Leaves out what was not measured: columns without a value, and groups without a row."""
        filled = [group for group in groups if group.rows]
        rows = [row for group in filled for row in group.rows]
        return cls([f for f in fields if any(row.get(f.key) is not None for row in rows)], filled)

    def only(self, keys: Collection[str]) -> "Table":
        return replace(self, fields=[field for field in self.fields if field.key in keys])

    def without(self, keys: Collection[str]) -> "Table":
        return replace(self, fields=[field for field in self.fields if field.key not in keys])


def text(key: str, heading: str) -> Field:
    return Field(key, heading, str, left=True)


def size_field(*members: Series) -> Field:
    """The size column, headed by its unit if the series share one."""
    units = {series.setup.unit for series in members}
    return Field("size", capital(units.pop()) if len(units) == 1 else "Size", whole)


def group_of(series: Series, rows: Sequence[TableRow]) -> Group:
    """Rows of speed-ups, under their baseline."""
    baseline = baseline_of(series) if len(series.points) > 1 or series.forecast else ""
    return Group(". ".join(filter(None, [series.short_label, baseline])), rows, series.label)


def title_of(series: Series) -> str:
    return f"Series {series.number}: {series.label}"


def baseline_of(series: Series) -> str:
    """The baseline and its absolute speed, without which a speed-up says little."""
    value, unit = describing.speed(speed_at(series, series.baseline.size))
    return f"Baseline: {about(value)} {unit} on {series.sized(series.baseline.size)}"


def row_of(series: Series, point: Point) -> TableRow:
    row = point.to_dict() | {"flags": point.flags or None}
    if point is series.baseline:  # It is 1 by definition, which is no measurement.
        row |= {"speedup_ci": None, "efficiency_ci": None}
    if point.is_too_noisy:
        row["shown"] = {"speedup_ci": "too noisy", "efficiency_ci": "too noisy"}
    chosen = series.choice.chosen
    if series.choice.by_nodes and (judged := series.choice.at(point.size)):
        row["node_efficiency"] = judged.efficiency
    return row | {"recommended": bool(chosen and chosen.point is point and len(series.points) > 1)}


_SCALING = [
    Field("speedup", "Speed-up", factor),
    Field("speedup_ci", "95% interval", span),
    Field("doubling_speedup", "Per doubling", factor),
    Field("efficiency", "Efficiency", percent),
    Field("efficiency_ci", "95% interval", percent_span),
    Field("node_efficiency", "Per node", percent),
]


def scaling_table(members: Sequence[Series]) -> Table:
    """Speed-up and efficiency, for series whose sizes, times and throughputs share their units."""
    setup, rate = members[0].setup, members[0].setup.rate
    show = number if setup.method.is_table else rounded  # A user's own figures stay whole.
    fields = [
        *([Field("nodes", "Nodes", whole)] if setup.unit != "nodes" else []),
        size_field(members[0]),
        *([Field("cores", "Cores", whole)] if setup.unit != "cores" else []),
        Field("repeats", "Repeats", whole),
        Field("time_s", setup.method.time_heading, show),
        *([Field("tokens_per_s", "tokens/s")] if rate and rate.work != "tokens" else []),
        Field("throughput", rate.label if rate else "", show),
        *(_SCALING if any(len(series.points) > 1 for series in members) else []),
        Field("flags", "Flags", lambda flags: " ".join(_FLAGS[f][0] for f in flags), True),
    ]
    return Table.of(fields, [group_of(s, [row_of(s, p) for p in s.points]) for s in members])


def flag_key(members: Sequence[Series]) -> str:
    """The meaning of the flags that these series raise."""
    raised = {flag for series in members for point in series.points for flag in point.flags}
    marks = [", ".join(_FLAGS[flag]) for flag in _FLAGS if flag in raised]
    return f"Flags: {'; '.join(marks)}." if marks else ""


def detail_table(members: Sequence[Series], fields: Sequence[Field]) -> Table:
    """The further figures in `fields`, for the points that have any."""
    groups = []
    for series in members:
        rows = [{**row_of(series, point), "recommended": False} for point in series.points]
        measured = [row for row in rows if any(row.get(f.key) is not None for f in fields)]
        groups.append(Group(series.short_label, measured, series.label))
    return Table.of([size_field(*members), *fields], groups)


def scaled(key: str, heading: str, unit: float = 1) -> Field:
    return Field(key, heading, lambda value: number(value / unit, 3))


LOSSES = [
    Field("data_wait_share", "Data wait", percent),
    Field("comm_share", "Communication", percent),
    Field("mfu", "MFU", percent),
    text("bottleneck", "Bottleneck"),
]


def forecast_table(members: Sequence[Series]) -> Table:
    groups = []
    for series in members:
        rows = []
        for ahead in series.forecast:
            ideal = ahead.size / series.baseline.size
            row = asdict(ahead) | {"note": "leaves the node" if ahead.leaves_node else None}
            row["efficiency"], row["speedup_range"] = ahead.speedup / ideal, (ahead.low, ahead.high)
            rows.append(row | {"efficiency_range": (ahead.low / ideal, ahead.high / ideal)})
        groups.append(group_of(series, rows))
    fields = [
        size_field(*members),
        scaled("speedup", "Speed-up"),
        Field("speedup_range", "Band", lambda band: "–".join(number(end, 3) for end in band)),
        Field("efficiency", "Efficiency", "{:.0%}".format),
        Field("efficiency_range", "Band", lambda band: f"{100 * band[0]:.0f}–{band[1]:.0%}"),
        text("basis", "Basis"),
        text("note", "Note"),
    ]
    return Table.of(fields, groups)


def budget_table(budgets: Mapping[Series, Sequence[Cost]], chosen: Mapping[Series, int]) -> Table:
    """The cost at each size, for series whose requests and bills share their units."""
    series, (first, *_) = next(iter(budgets.items()))
    unit, billing, up = first.request_unit, billing_of(series), rounded_up
    is_billed = billing is not None and unit == billing.unit
    groups = []
    for each, costs in budgets.items():
        rows = [
            asdict(cost)
            | {
                "recommended": cost.size == chosen.get(each),
                "basis": speed_at(each, cost.size).basis,
                "billed": None if is_billed else cost.billed,
                "pause_hours": cost.validation_hours + cost.other_pause_hours or None,
                "startup_hours": cost.startup_hours or None,
                "checkpoint_and_lost_hours": cost.checkpoint_hours + cost.lost_hours or None,
                "jobs_per_run": cost.jobs_per_run if costs[0].jobs_per_run > 1 else None,
            }
            for cost in costs
        ]
        groups.append(Group(each.short_label, rows, each.label))
    has_pauses = any(row["pause_hours"] for group in groups for row in group.rows)
    fields = [
        size_field(*budgets),
        text("basis", "Basis"),
        scaled("wall_hours", "Training (h)" if has_pauses else "Hours per run"),
        scaled("pause_hours", "Validation, pauses (h)"),
        scaled("startup_hours", "Start-up (min)", 1 / 60),
        scaled("checkpoint_and_lost_hours", "Saves, lost (min)", 1 / 60),
        Field("jobs_per_run", "Jobs per run", whole),
        Field("request", f"Billed {unit}" if is_billed else capital(unit), up),
        Field("request_range", "Range", lambda bounds: "–".join(map(up, bounds))),
        *(
            Field(key.replace("-", "_"), capital(name), up)
            for key, name in UNITS.items()
            if name != unit and name != (billing and billing.unit)
        ),
        Field("billed", f"Billed {billing.unit}" if billing else "", up),
        Field("energy_kwh", "GPU energy (kWh)", up),
    ]
    return Table.of(fields, groups)


def ratio_table(pairs: Sequence[Pair]) -> Table:
    """B against A, for pairs with the same units."""
    setup = pairs[0].a.setup
    measure = setup.rate.label if setup.rate else "s"
    fields = [
        size_field(pairs[0].a, pairs[0].b),
        Field("a", f"A ({measure})", number),
        Field("b", f"B ({measure})", number),
        Field("ratio", "Speed B/A", "{:.3f}".format),
        Field("ratio_ci", "95% interval", lambda bounds: f"{bounds[0]:.3f}–{bounds[1]:.3f}"),
        text("verdict", "B is"),
    ]
    groups = []
    for pair in pairs:
        overall = [asdict(pair.overall) | {"size": "all"}] if pair.overall else []
        groups.append(Group(pair.label, [*map(asdict, pair.ratios), *overall]))
    return Table.of(fields, groups)
