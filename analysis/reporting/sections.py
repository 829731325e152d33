"""What a report says, section by section. A section with no data is left out."""

from collections.abc import Iterator, Mapping, Sequence

from hpcbench.analysis.budget import Budget, Cost, billing_of, cost_of, unit_estimates
from hpcbench.analysis.comparison import Comparison
from hpcbench.analysis.reporting import advice, describing, tables
from hpcbench.analysis.reporting.attachments import add_attachments
from hpcbench.analysis.reporting.blocks import MOST_ROWS, ReportDocument
from hpcbench.analysis.reporting.details import add_details
from hpcbench.analysis.reporting.figures import charts
from hpcbench.analysis.reporting.figures.canvas import MOST_LINES
from hpcbench.analysis.reporting.provenance import add_provenance
from hpcbench.analysis.reporting.summary import add_set_ups, add_summary, title_page
from hpcbench.analysis.reporting.wording import with_plain_labels
from hpcbench.analysis.series import Series, grouped
from hpcbench.analysis.study import Study
from hpcbench.text import listing, one_line

MOST_FIGURES = 2
"""Of one kind in one section. The tables hold every series."""
_ONLY_IN_FILES = ("speedup_ci",)
"""It says the same as the efficiency's interval."""
_SCALINGS = {
    "strong": ("Strong scaling", "The global batch, or the problem, stays the same."),
    "weak": ("Weak scaling", "The global batch, or the problem, grows with the size."),
    None: ("Scaling", "The work is not known to stay the same, or to grow with the size."),
}


def scaling_document(analysed: Study) -> ReportDocument:
    study = with_plain_labels(analysed)
    document = title_page(study)
    add_attachments(document, analysed)
    add_summary(document, study)
    add_set_ups(document, study)
    for scaling, members in grouped(study.series, lambda s: s.setup.scaling).items():
        heading, meaning = _SCALINGS[scaling]
        if any(len(series.points) > 1 for series in members):
            document.section(heading)
            document.text(meaning, "The baseline is the smallest size.")
        else:
            document.section("Speed")
        _add_scaling(document, study, members, heading)
    _add_cores(document, study)
    add_details(document, study)
    _add_outlook(document, study)
    add_provenance(document, study)
    return document


def _add_scaling(
    document: ReportDocument, study: Study, members: Sequence[Series], heading: str
) -> None:
    name = heading.lower().replace(" ", "-")
    leads = [series for series in study.leads if series in members]
    _add_scaling_figures(document, name, members, leads)
    if sum(len(series.points) for series in members) > MOST_ROWS:  # Leading series go first.
        members = list(dict.fromkeys([*leads, *members]))
    alike = grouped(members, lambda s: (s.setup.unit, s.setup.rate, s.setup.method.time_heading))
    for group in alike.values():
        # Other core counts have a section of their own.
        printed = [series for series in group if series in leads] or group
        excerpt = tables.scaling_table(printed).without(_ONLY_IN_FILES)
        caption = _table_caption(heading, printed)
        document.table(name, tables.scaling_table(group), caption, excerpt=excerpt)


def _add_scaling_figures(
    document: ReportDocument, name: str, members: Sequence[Series], leads: Sequence[Series]
) -> None:
    figures = list(_together(members))
    if len(figures) > MOST_FIGURES:
        figures = list(_together(leads))[:MOST_FIGURES]
    for lines in figures:
        absolute = len(lines) > 1  # By speed-up, the series with the slowest baseline is on top.
        figure = charts.scaling(_labels(lines), absolute=absolute)
        document.figure(name, figure, _figure_caption(lines, absolute))
    drawn = {series for lines in figures for series in lines}
    left_out = [series for series in members if len(series.points) > 1 and series not in drawn]
    _note(document, "Not drawn", [series.short_label for series in left_out])


def _figure_caption(lines: Sequence[Series], absolute: bool) -> str:
    labels = {series.short_family_label for series in lines}
    subject = describing.of_series(labels.pop() if len(labels) == 1 else "")
    left = "Speed-up"
    if absolute:
        left = "Throughput" if lines[0].setup.rate else "Time"
    return f"{left} (left) and parallel efficiency (right){subject}.{describing.bars(lines)}"


def _table_caption(heading: str, members: Sequence[Series]) -> str:
    curves = [series for series in members if len(series.points) > 1]
    caption = "The speed that was measured."
    if curves:
        caption = f"{heading}. “Per doubling” is the gain over the previous size; 2 is ideal."
    if any(series.choice.by_nodes for series in curves):
        caption += " “Per node” is the efficiency when nodes are billed whole."
    if any(series.choice.chosen for series in curves):
        caption += " The recommended size is in bold."
    return f"{caption} {tables.flag_key(members)}"


def _note(document: ReportDocument, what: str, labels: Sequence[str]) -> None:
    """Say what was left out for lack of room."""
    if labels:
        more = f"; and {len(labels) - 4:,} more" if len(labels) > 4 else ""
        document.text(f"{what}, for lack of room: {'; '.join(labels[:4])}{more}.")


def _labels(members: Sequence[Series]) -> dict[Series, str]:
    """For a legend: what each series does not share with the others."""
    if len(members) == 1:
        return {members[0]: "Measured"}
    parts = {series: series.label_parts for series in members}
    shared = {part for part in parts[members[0]] if all(part in each for each in parts.values())}
    own = {s: [part for part in each if part not in shared] for s, each in parts.items()}
    return {s: one_line(", ".join(each) or s.name, 85) for s, each in own.items()}


def _together(members: Sequence[Series]) -> Iterator[list[Series]]:
    """The series of each figure: alike in unit and timing, and whole families where they fit."""
    curves = [series for series in members if len(series.points) > 1]
    for alike in grouped(curves, lambda s: (s.setup.unit, s.setup.rate, s.setup.timing)).values():
        lines: list[Series] = []
        for family in grouped(alike, lambda series: series.family_label).values():
            if lines and len(lines) + len(family) > MOST_LINES:
                yield lines
                lines = []
            lines += family
            while len(lines) > MOST_LINES:
                yield lines[:MOST_LINES]
                lines = lines[MOST_LINES:]
        yield lines


def _add_cores(document: ReportDocument, study: Study) -> None:
    families = [family for family in study.families if advice.cores_advice(family)]
    families.sort(key=lambda family: study.headline not in family.members)
    document.section(f"Cores per {families[0].lead.rank}" if families else "")
    # A heat map needs room for a number in each cell.
    drawn = [f for f in families[:MOST_FIGURES] if len(f.members) <= 16 and len(f.best) <= 20]
    for family in drawn:
        lead = family.lead
        if len(study.families) > 1:
            subject = lead.short_family_label or lead.name
            document.text(f"For {subject}:", advice.cores_advice(family))
        complete = all(len(series.points) == len(family.best) for series in family.members)
        subject = describing.of_series(lead.short_family_label)
        caption = f"Speed and wait for data by cores and size{subject}."
        caption += "" if complete else " A dash marks a point without a result."
        document.figure("cores", charts.heat_map(family), caption)
    _note(document, "Not drawn", [f.lead.short_label for f in families if f not in drawn])


def _add_outlook(document: ReportDocument, study: Study) -> None:
    budget = study.request or _unit_budget(study.headline)
    forecasts = [ahead for lead in study.leads for ahead in lead.forecast]
    topics = ["forecast"] if forecasts else []
    if budget:
        topics.append("budget" if study.request else "cost")
    document.section(" and ".join(topics).capitalize())
    document.text(*advice.forecast_method(forecasts))
    table, excerpt = tables.forecast_table(study.leads), tables.forecast_table([study.headline])
    caption = "Forecast, not measured."
    document.table("forecast", table, caption, excerpt=excerpt if excerpt.groups else None)
    if budget:
        _add_budget(document, study, budget)


def _add_budget(document: ReportDocument, study: Study, budget: Budget) -> None:
    series, work = study.headline, budget.describe(study.headline)
    if study.request:
        budgets = {lead: study.costs(lead) for lead in study.leads if lead in study.estimates}
        caption = f"The budget for {budget.terms}. Each run is {work}."
    else:
        estimates = unit_estimates(series, budget, study.gpus)
        budgets = {series: [cost_of(each, 0, study.unit, as_billed=True) for each in estimates]}
        caption = f"The cost of {work}, with no start-up and no margin."
    if any(cost.size > series.points[-1].size for cost in budgets[series]) and series.forecast:
        subject = f"The time (left) and the cost (right) of {work} at each size"
        figure = charts.time_and_cost(series, budgets[series])
        document.figure("forecast", figure, f"{subject}{describing.of_series(series.short_label)}.")
    _add_budget_tables(document, study, budgets, caption)
    lacking = [lead.short_label for lead in study.leads if lead not in budgets]
    if study.request and lacking:
        document.text(f"No budget, since they count other work: {'; '.join(lacking[:8])}.")


def _add_budget_tables(
    document: ReportDocument, study: Study, budgets: Mapping[Series, Sequence[Cost]], caption: str
) -> None:
    rows = [(lead, cost) for lead, each in budgets.items() for cost in each]
    if any(cost.request_range for _, cost in rows):
        caption += " A range is the 95% interval, or a forecast's band."
    for lead, cost in rows:
        if cost.nodes == 1 and cost.size < (lead.per_node or 0):
            is_shared = lead.machine.is_cluster and not lead.machine.bills_whole_nodes
            part = "by the share that is billed" if is_shared else "as a whole one"
            caption += f" Node-hours count a partly used node {part}."
            break
    if any(cost.lost_hours for _, cost in rows):
        caption += " “Saves, lost” is a run's checkpoints, and its work lost to failures."
    for alike in grouped(budgets, lambda s: (s.setup.unit, billing_of(s))).values():
        chosen = {series: plan.size for series in alike if (plan := study.planned(series))}
        table = tables.budget_table({series: budgets[series] for series in alike}, chosen)
        lead = alike[0]  # The first page compares the others' cost.
        excerpt = tables.budget_table({lead: budgets[lead]}, chosen)
        document.table("budget", table, caption, excerpt=excerpt)


def _unit_budget(series: Series) -> Budget | None:
    """Without a request, a round amount of work that the reader can scale."""
    rate = series.setup.rate
    if series.counts_tokens:
        return Budget(tokens=1e9, margin=0)
    if rate and rate.work:
        return Budget(work={"tokens": 1e9, "samples": 1e6}.get(rate.work, 1000), margin=0)
    return None if rate or series.setup.method.time_is_step else Budget(margin=0)


def comparison_document(comparison: Comparison) -> ReportDocument:
    names = [
        one_line(listing(dict.fromkeys(series.name for series in side.series), 3), 60)
        for side in (comparison.a, comparison.b)
    ]
    places = [one_line(side.paths[0].resolve().name) for side in (comparison.a, comparison.b)]
    document = ReportDocument(
        f"Comparison: {' and '.join(dict.fromkeys(names))}", f"A is {places[0]} · B is {places[1]}"
    )
    document.section("Point by point")
    document.text(advice.conclusion(comparison), "A ratio over 1 means that B is faster.")
    for pairs in grouped(comparison.pairs, lambda p: (p.a.setup.unit, p.a.setup.rate)).values():
        for start in range(0, len(pairs), MOST_LINES)[:MOST_FIGURES]:
            figure = charts.ratios(pairs[start : start + MOST_LINES])
            document.figure("ratio", figure, "The speed of B over that of A, with 95% intervals.")
        _note(document, "Not drawn", [pair.label for pair in pairs[MOST_FIGURES * MOST_LINES :]])
        caption = "B against A at each size that both measured, and over all of them."
        document.table("ratio", tables.ratio_table(pairs), caption)
    document.section("What differed")
    caption = "Settings, software and hardware."
    document.text_table("differences", caption, comparison.changes, key="Setting", a="A", b="B")
    document.text(None if comparison.changes else "Nothing that was recorded.")
    document.section("Not compared")
    caption, rows = "What is missing from the comparison.", comparison.omissions
    document.text_table("excluded", caption, rows, side="Side", source="Source", reason="Reason")
    document.section("Caveats")
    document.bullets(comparison.caveats)
    return document
