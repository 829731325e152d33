"""`analyze`, `compare` and `report`, and the `Analysis` that a notebook works with."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from hpcbench.analysis.budget import UNITS, Budget, Unit
from hpcbench.analysis.comparison import Comparison, compare_studies
from hpcbench.analysis.forecasting.next_runs import next_runs
from hpcbench.analysis.forecasting.speed import speed_at
from hpcbench.analysis.formatting import plain_cells
from hpcbench.analysis.layouts import fastest_layouts
from hpcbench.analysis.loss.remedies import remedies
from hpcbench.analysis.measurements import Repeat
from hpcbench.analysis.readers import read_all
from hpcbench.analysis.readers.read_options import Options, output_keys
from hpcbench.analysis.recommendation import THRESHOLD
from hpcbench.analysis.series import Family, Series, build_families
from hpcbench.analysis.study import Study, checked_estimates, choose_headline
from hpcbench.errors import InputError
from hpcbench.files import user_path
from hpcbench.spec import Scaling
from hpcbench.spec.workload import Workload
from hpcbench.text import listing
from hpcbench.units import Decimal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


class Analysis(Study):
    """The scaling of everything that was read. Its tables are DataFrames."""

    def __repr__(self) -> str:
        return f"<Analysis: {len(self.series)} series, {len(self.inputs.measurements)} runs>"

    @property
    def points(self) -> pd.DataFrame:
        """A row for each size of each series."""
        return _frame((s, point.to_dict()) for s in self.series for point in s.points)

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each repeat."""
        return _frame((s, _run(each)) for s in self.series for each in s.measurements)

    @property
    def forecast(self) -> pd.DataFrame:
        return _frame((s, asdict(ahead)) for s in self.series for ahead in s.forecast)

    @property
    def budget(self) -> pd.DataFrame:
        """A row for each size of each series; empty if no budget was asked for."""
        return _frame((s, row) for s in self.series for row in self._budget(s))

    @property
    def excluded(self) -> pd.DataFrame:
        rows = [(each.source, each.reason) for each in self.inputs.excluded]
        return pd.DataFrame(rows, columns=["source", "reason"])

    @property
    def warnings(self) -> pd.DataFrame:
        repeats = self.inputs.measurements
        rows = [(e.source, w.check, str(w)) for e in repeats for w in e.warnings]
        return pd.DataFrame(rows, columns=["source", "check", "message"])

    def figures(self) -> dict[str, "Figure"]:
        """The report's figures, by name. A notebook shows them, one by one or all together."""
        from hpcbench.analysis.reporting import sections
        from hpcbench.analysis.reporting.figures.canvas import Gallery, styled

        with styled():
            return Gallery(sections.scaling_document(self).figures)

    def to_dict(self) -> dict[str, Any]:
        """What `analyze --json` prints."""
        return {
            "series": [self._series(s, family) for family in self.families for s in family.members],
            "headline": self.headline.number,
            "threshold": self.headline.threshold,
            "excluded": self.excluded.to_dict("records"),
            "warnings": self.warnings.to_dict("records"),
            "caveats": self.caveats,
            "findings": [asdict(finding) for finding in self.findings],
            "columns": [asdict(use) for use in self.inputs.columns],
            "fastest_layouts": [
                asdict(each) for each in fastest_layouts(self.headline, self.leads)
            ],
            "next": [asdict(run) for run in next_runs(self.headline)],
        }

    def _series(self, series: Series, family: Family) -> dict[str, Any]:
        setup = series.setup
        return {
            **_identity(series),
            "throughput_unit": setup.rate and setup.rate.label,
            "timing": setup.timing,
            "verified": setup.method.is_verified,
            "settings": dict(setup.traits),
            "baseline": series.baseline.size,
            "recommended": series.recommended.size if series.choice.chosen else None,
            "limited_by": series.choice.limit,
            "recommended_cpus_per_gpu": family.lead.setup.cpus_per_gpu,
            "points": [point.to_dict() for point in series.points],
            "remedies": [asdict(remedy) for remedy in remedies(series)],
            "forecast": [asdict(ahead) for ahead in series.forecast],
            "budget": self._budget(series),
        }

    def _budget(self, series: Series) -> list[dict[str, Any]]:
        return [asdict(cost) for cost in self.costs(series, as_billed=False)]


def analyze(
    *paths: PathLike,
    scaling: Scaling | None = None,
    threshold: float = THRESHOLD,
    budget: Budget | None = None,
    series: int | None = None,
    gpus: int | None = None,
    unit: Unit | None = None,
    devices: int | Sequence[int] | None = None,
    gpus_per_node: int | None = None,
    decimal: Decimal | None = None,
    column: str | None = None,
    size_column: str | None = None,
    forecast: Sequence[int] | None = None,
    output: str | Mapping[str, Any] | None = None,
) -> Analysis:
    """Read campaigns, folders of JSON logs and tables, and work out how they scale.

    The keywords are the flags of `hpcbench analyze`. Raises `InputError` if nothing is usable, or
    if a file can be read in two ways. `output` is a preset, or the keys of `workload.output`, for
    logs such as `slurm-123.out`.
    """
    if not paths:
        raise InputError("give a campaign folder, JSON logs or a table")
    if not 0 < threshold <= 1:
        raise InputError(f"--threshold: {threshold:g} is not over 0 and up to 1; write 0.7 or 70%")
    if scaling not in (None, "strong", "weak"):
        raise InputError(f"--scaling: {scaling} is neither strong nor weak")
    if decimal not in (None, "point", "comma"):
        raise InputError(f"--decimal: {decimal} is neither point nor comma")
    if gpus_per_node is not None and gpus_per_node < 1:
        raise InputError(f"--gpus-per-node: {gpus_per_node} is not a positive number")
    if gpus is not None and not 1 <= gpus <= 10**9:
        raise InputError(f"--gpus: {gpus} is not a positive number")
    if unit not in (None, *UNITS):
        raise InputError(f"--unit: {unit} is none of {listing(UNITS)}")
    places = [user_path(path) for path in paths]
    counts = _device_counts(devices, len(places))
    keys = output_keys(output)
    options = [
        Options(scaling, n, decimal, column, gpus_per_node, size_column, keys) for n in counts
    ]
    inputs = read_all(list(zip(places, options, strict=True)))
    families = build_families(inputs.measurements, threshold, forecast or ())

    def check(candidate: Series) -> None:
        speed_at(candidate, gpus or candidate.baseline.size)
        if budget:
            checked_estimates(candidate, budget, gpus, unit)

    headline = choose_headline(families, series, check)
    return Analysis(places, inputs, families, headline, budget, gpus, unit)


def compare(
    a: Analysis | PathLike,
    b: Analysis | PathLike | None = None,
    *,
    series: Sequence[int] | None = None,
) -> Comparison:
    """Compare B with A at every point that both measured. Each is a path or an `Analysis`.

    `series` picks one series of each by its number. Without `b`, both are of `a`.
    """
    if b is None and series is None:
        raise InputError("give B, or --series 1,2 to compare two series of A")
    first = a if isinstance(a, Study) else analyze(a)
    second = first if b is None else b if isinstance(b, Study) else analyze(b)
    return compare_studies(first, second, series)


def report(
    subject: Analysis | Comparison | PathLike,
    output: PathLike | None = None,
    *,
    paper: Literal["a4", "letter"] = "a4",
    title: str | None = None,
) -> Path:
    """Write the PDF of an analysis, a comparison or a path, and return where it is.

    Its figures and tables go in a folder beside it. By default it is `report.pdf`, in the campaign
    folder if there is just one, or else in the working directory.
    """
    from hpcbench.analysis.reporting.pdf import write_report  # Loads matplotlib and Typst.

    if not isinstance(subject, Analysis | Comparison):
        subject = analyze(subject)
    path = None if output is None else user_path(output)
    return write_report(subject, path, paper, title)


def _device_counts(devices: int | Sequence[int] | None, paths: int) -> Sequence[int | None]:
    if devices is None:
        return [None] * paths
    counts = [devices] if isinstance(devices, int) else list(devices)
    if len(counts) not in (1, paths) or not all(1 <= count <= 10**9 for count in counts):
        raise InputError(f"--devices: give one positive number, or one for each of {paths} paths")
    return counts * (paths // len(counts))


def _identity(series: Series) -> dict[str, Any]:
    setup = {name: getattr(series.setup, name) for name in ("scaling", "unit", "cpus_per_gpu")}
    return {"series": series.number, "label": series.label, **setup}


def _run(each: Repeat) -> dict[str, Any]:
    names = ("source", "job_id", "size", "nodes", "cores", "throughput", "time_s")
    return {name: getattr(each, name) for name in names} | each.metrics.columns()


def _varied(series: Series) -> dict[str, Any]:
    """The value of each setting that the user varied, under its key in `grid.vary`."""
    traits, values = dict(series.setup.traits), {}
    for name in (name for name in series.setup.named if name in traits):
        is_workload = name.partition(".")[0] in Workload.model_fields
        key = f"workload.{name}" if is_workload and not series.setup.method.is_table else name
        try:
            values[key] = json.loads(traits[name])
        except (ValueError, RecursionError):
            values[key] = traits[name]
    return values


def _frame(rows: Iterable[tuple[Series, dict[str, Any]]]) -> pd.DataFrame:
    return pd.DataFrame([_identity(s) | _varied(s) | plain_cells(row) for s, row in rows])
