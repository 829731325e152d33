"""The first page: what was measured, how it scales, why no better, and what to run on."""

from collections.abc import Iterator

from hpcbench.analysis.budget import Cost
from hpcbench.analysis.caveats import BUILT_IN, SHOWN_APART, sizes_without_result
from hpcbench.analysis.formatting import about, duration, factor, percent_span
from hpcbench.analysis.points import SLOW_NETWORK, is_too_wide
from hpcbench.analysis.reporting import advice, describing
from hpcbench.analysis.reporting.attachments import JOBS
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.tables import Field, Group, Table, TableRow, text
from hpcbench.analysis.reporting.why import why_no_better
from hpcbench.analysis.reporting.wording import for_reviewers
from hpcbench.analysis.series import Series
from hpcbench.analysis.study import Study
from hpcbench.text import capital, counted, listing, one_line, percent


def title_page(study: Study) -> ReportDocument:
    series, measurements = study.headline, study.inputs.measurements
    devices = {dict(each.setup.traits).get("device name") for each in study.series}
    days = sorted({each.finished[:10] for each in measurements if each.finished})
    names = "”, “".join(dict.fromkeys(each.name for each in study.series))
    facts = [
        series.machine.name,
        listing(sorted(filter(None, devices)), 3),
        f"{counted(len(measurements), 'measurement')} from “{one_line(names, 120)}”",
        " to ".join(dict.fromkeys([days[0], days[-1]])) if days else "",
    ]
    topic = "Scaling" if len(series.points) > 1 else "Speed"
    if (activity := describing.activity(series)) != describing.OUR_CODE:
        topic += f" of {activity}"
    elif len(series.points) > 1 and (scaling := series.setup.scaling):
        topic = f"{capital(scaling)} scaling"
    title = f"{topic} on {describing.size_range(series)}"
    return ReportDocument(title, " · ".join(filter(None, facts)))


def add_summary(document: ReportDocument, study: Study) -> None:
    series = study.headline
    for alert in study.findings_of(SLOW_NETWORK):
        document.alert(for_reviewers(alert))
    if tiles := list(_tiles(study)):
        document.add("tiles", tiles=tiles)
    if len(study.leads) > len(study.variants):
        subject = series.short_family_label or series.name
        document.text(f"This summary is for {subject}. The next section compares the set-ups.")
    answers = {
        "What was measured": advice.what_was_measured(series),
        "How it scales" if len(series.points) > 1 else "Its speed": advice.how_it_scales(study),
        "Why it scales no better": why_no_better(series),
        "What to run on": " ".join(advice.recommendations(study, series)),
    }
    document.add("answers", rows=[[question, text] for question, text in answers.items() if text])
    if asked := advice.request_advice(study, "We request"):
        document.add("quote", text=asked[0], strong=asked[1])
    for alert in study.findings_of(BUILT_IN):
        document.alert(for_reviewers(alert))
    caveats = [for_reviewers(each) for each in study.findings if each.check not in SHOWN_APART]
    caveats += _missing(study)
    if caveats:
        document.add("label", text="Caveats")
    document.bullets(caveats, small=True)


def _missing(study: Study) -> list[str]:
    """One sentence for all that gave no measurement, whose reasons are in the list of jobs."""
    inputs = study.inputs
    if not inputs.excluded:
        return []
    are = "is" if len(inputs.excluded) == 1 else "are"
    text = f"{counted(len(inputs.excluded), 'measurement')} {are} missing or excluded"
    text += sizes_without_result(inputs)
    return [f"{text}. The file {JOBS}.csv, which comes with this report, says why."]


def _tiles(study: Study) -> Iterator[tuple[str, str, str]]:
    series = study.headline
    if (plan := study.planned(series)) is None:
        return
    kind = "Planned" if study.gpus else "Recommended" if len(series.points) > 1 else "Measured"
    nodes = counted(plan.nodes, "node") if plan.nodes and series.setup.unit != "nodes" else None
    yield f"{kind} size", series.sized(plan.size), ", ".join(filter(None, [nodes, series.cores]))
    value, unit = describing.speed(plan)
    basis = "" if plan.basis == "measured" else f", {plan.basis}"
    yield "Throughput" if series.setup.rate else "Time", about(value), unit + basis
    reference, efficiency, bounds = describing.efficiency(plan)
    if plan.size != reference.size:
        note = f"95% interval {percent_span(bounds)}" if bounds and not basis else basis[2:]
        if not basis and is_too_wide(bounds):
            note = "too noisy to rely on"
        yield f"Efficiency against {series.sized(reference.size)}", percent(efficiency), note
    if cost := study.chosen_cost(series):
        jobs = f"in {counted(cost.jobs_per_run, 'job')}" if cost.jobs_per_run > 1 else ""
        yield "Time for one run", duration(cost.run_hours), jobs


def add_set_ups(document: ReportDocument, study: Study) -> None:
    """Every set-up beside the others, in absolute speed."""
    if len(study.leads) == 1:
        return
    own = study.chosen_cost(study.headline)
    rows = [_set_up(study, series, own) for series in study.leads]
    fields = [
        text("label", "Set-up"),
        Field("recommended_size", "Size"),
        Field("speed", "Speed"),
        Field("efficiency", "Efficiency", percent),
        Field("relative_cost", "Relative cost", factor),
    ]
    document.section("Set-ups compared")
    size = "planned" if study.gpus else "recommended"
    caption = f"Each set-up at its {size} size. The summary describes the one in bold."
    document.table("recommendations", Table.of(fields, [Group("", rows)]), caption, wrap=True)


def _set_up(study: Study, series: Series, headline_cost: Cost | None) -> TableRow:
    row: dict[str, object] = {
        "label": series.short_label,
        "recommended_size": "none",
        "recommended": series is study.headline,
    }
    plan, cost = study.planned(series), study.chosen_cost(series)
    if plan:
        value, unit = describing.speed(plan)
        row["recommended_size"] = series.sized(plan.size)
        row["speed"] = f"{about(value)} {unit}"
        if len(series.points) > 1:
            _, row["efficiency"], _ = describing.efficiency(plan)
    if cost and headline_cost and cost.request_unit == headline_cost.request_unit:
        row["relative_cost"] = cost.request / headline_cost.request
    return row
