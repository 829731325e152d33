"""The last section: how the figures were made, on what, and what was left out."""

import io
from collections.abc import Iterator, Sequence

from ruamel.yaml import YAML

from hpcbench.analysis.formatting import sources
from hpcbench.analysis.measurements import Omission, Repeat, distinct_values
from hpcbench.analysis.reporting.advice import columns_read
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.tables import TableRow
from hpcbench.analysis.series import Series, grouped
from hpcbench.analysis.study import Study
from hpcbench.spec.disclosure import shown
from hpcbench.store.folder import Campaign
from hpcbench.text import counted, listing, one_line

_STATISTICS = (
    "Repeats are averaged as time per unit of work. Speed-up is the throughput over the "
    "baseline's, and efficiency is the speed-up over the ratio of the sizes."
)
_FROM_TIMES = (
    "From times T at sizes n, efficiency is T₀n₀/(Tn) in strong scaling and T₀/T in weak scaling."
)
_INTERVALS = (
    "Intervals are 95% Welch intervals on the logarithm of the ratio, across separate jobs, and "
    "include the baseline's uncertainty."
)
_MOST_CAMPAIGNS = 4
_MOST_TABLES = 100
_UNSET = ("false", "auto", "")


def add_provenance(document: ReportDocument, study: Study) -> None:
    every, inputs = study.series, study.inputs
    document.section("Method and provenance")
    document.text(
        *dict.fromkeys(series.setup.method.description for series in every),
        _STATISTICS,
        _FROM_TIMES if any(series.setup.rate is None for series in every) else None,
        _INTERVALS if any(p.efficiency_ci for s in every for p in s.points[1:]) else None,
    )
    document.section("How the tables were read", 2)
    document.bullets(list(columns_read(study))[:_MOST_TABLES])
    document.section("What was measured", 2)
    document.facts(list(_taken_as(study.headline)))
    document.section("Hardware and software", 2)
    document.facts(list(_environment(inputs.measurements)))
    document.section("Settings", 2)
    _add_settings(document, study.headline)
    _add_specs(document, study)
    document.section("Sources", 2)
    caption, rows = "Where each measurement comes from.", _origins(every)
    document.text_table("sources", caption, rows, series="Set-up", origins="Job ids or files")
    rows = _warnings(inputs.measurements)
    document.text_table("warnings", "Warnings.", rows, source="Source", message="Warning")
    for name, caption, left_out in (
        ("excluded", "Missing or excluded: these count towards no figure.", inputs.excluded),
        (
            "attempts",
            "Other attempts at the above, which do not count.",
            inputs.superseded,
        ),
    ):
        rows = _omissions(left_out)
        document.text_table(name, caption, rows, source="Source", jobs="Job ids", reason="Reason")
    if not inputs.excluded and not inputs.superseded:
        document.text("No measurement was left out.")


def _taken_as(series: Series) -> Iterator[tuple[str, str]]:
    """In an unchanged script: the model, step and sample, and why a figure is missing."""
    run = series.recommended.measurements[0]
    result = run.attempt and run.attempt.result()
    if result:
        # After a colon, a reason may quote an exception of the user's program.
        unknown = {key: reason.partition(": ")[0] for key, reason in result.unknown.items()}
        yield from result.model_copy(update={"unknown": unknown}).explanations().items()


def _environment(measurements: Sequence[Repeat]) -> Iterator[tuple[str, str]]:
    found = distinct_values(each.environment for each in measurements)
    software = []
    for key, values in found.items():
        kind, _, name = key.partition(".")
        if kind == "software" and name != "optimizations":
            software.append(f"{name} {listing(sorted(values), 4)}")
        else:
            yield name.replace("_", " "), listing(sorted(values), 12)
    if software:
        yield "software", ", ".join(software)


def _add_settings(document: ReportDocument, series: Series) -> None:
    listed = {key.partition(".")[2] for key, _ in series.baseline.measurements[0].environment}
    settings = [
        f"{key} = {one_line(value, 200)}"
        for key, value in series.setup.traits
        if key not in listed and key not in ("table", "slurm.setup") and value not in _UNSET
    ]
    if settings:
        whose = series.short_label or "every job"
        document.text(f"The settings for {whose}, without those that are switched off:")
        document.add("settings", items=settings)


def _add_specs(document: ReportDocument, study: Study) -> None:
    campaigns = {e.campaign.folder: e.campaign for e in study.inputs.measurements if e.campaign}
    for campaign in list(campaigns.values())[:_MOST_CAMPAIGNS]:
        own = [s for s in study.series if any(e.campaign is campaign for e in s.measurements)]
        shared = [part for part in own[0].qualifiers if all(part in s.qualifiers for s in own)]
        whose = f" of {', '.join([campaign.spec.name, *shared])}"
        document.section(f"Spec{whose if len(campaigns) > 1 else ''}", 2)
        document.code(_spec_text(campaign))
    if (more := len(campaigns) - _MOST_CAMPAIGNS) > 0:
        document.text(f"The specs of {counted(more, 'more campaign')} are not shown.")


def _spec_text(campaign: Campaign) -> str:
    """The spec as YAML, without its set-up lines and the keys that have their default."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 100
    yaml.representer.sort_base_mapping_type_on_output = False
    spec = campaign.whole_spec
    values = spec.model_dump(mode="json", exclude_defaults=True, exclude={"slurm": {"setup"}})
    yaml.dump(shown(values), stream)
    return stream.getvalue()


def _origins(every: Sequence[Series]) -> list[TableRow]:
    """Job ids where there are any, and else file names."""
    rows: list[TableRow] = []
    for series in every:
        names = {
            point.size: [
                e.job_id or e.source for e in point.measurements if e.job_id or not e.campaign
            ]
            for point in series.points
        }
        sizes = [f"{series.sized(size)}: {', '.join(each)}" for size, each in names.items() if each]
        if series.setup.method.is_table:
            sizes = [series.baseline.measurements[0].source.rpartition(":")[0]]
        if sizes:
            rows.append({"series": series.short_label or None, "origins": "; ".join(sizes)})
    return rows


def _warnings(measurements: Sequence[Repeat]) -> list[TableRow]:
    found = [(each.source, one_line(str(w))) for each in measurements for w in each.warnings]
    return [
        {"source": sources([source for source, _ in pairs]), "message": message}
        for message, pairs in grouped(found, lambda pair: pair[1]).items()
    ]


def _omissions(omissions: Sequence[Omission]) -> list[TableRow]:
    return [
        {
            "source": sources([each.source for each in alike]),
            "jobs": ", ".join(each.job_id for each in alike if each.job_id) or None,
            "reason": reason,
        }
        for reason, alike in grouped(omissions, lambda each: each.reason).items()
    ]
