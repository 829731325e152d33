"""A request's two pages, and the same text and tables as LaTeX, Markdown and CSV."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from hpcbench.analysis.formatting import about
from hpcbench.analysis.reporting import describing, pdf, table_files
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.figures import canvas, charts
from hpcbench.analysis.reporting.why import why_no_better
from hpcbench.analysis.reporting.wording import for_reviewers
from hpcbench.analysis.request import basis, benchmark_facts, request_tables
from hpcbench.analysis.request.costing import Proposal
from hpcbench.analysis.request.proposal_findings import ALERTS, findings_of
from hpcbench.analysis.request.request_tables import FORMS, GIB, Form
from hpcbench.analysis.series import grouped
from hpcbench.atomic_files import write_atomic
from hpcbench.errors import InputError
from hpcbench.findings import Finding
from hpcbench.text import listing, one_line

MOST_PAGES = 2
_MOST_CURVES = 4


class _Layout(NamedTuple):
    """A size of type, and what is left to the files beside the PDF."""

    zoom: float
    pages: int = MOST_PAGES
    every_size: bool = True
    benchmarks: int | None = None
    """How many have their timings shown, if not all."""
    memory_table: bool = True
    hours_table: bool = True
    notes: bool = True
    """A warning, which may change the hours, is never left out."""


_ONE_PAGE = _Layout(0.88, pages=1)
_LAYOUTS = (
    _Layout(1),
    _Layout(0.86),
    _Layout(0.86, every_size=False),
    _Layout(0.8, every_size=False),
    _Layout(0.8, every_size=False, benchmarks=4, memory_table=False),
    _Layout(0.76, every_size=False, benchmarks=1, memory_table=False, hours_table=False),
    _Layout(
        0.76, every_size=False, benchmarks=1, memory_table=False, hours_table=False, notes=False
    ),
)


def write_request(proposal: Proposal, output: Path, form: Form | None, paper: str) -> Path:
    """Write the PDF, in the roomiest layout that fits, and its folder. Returns where it is."""
    with tempfile.TemporaryDirectory(prefix="hpcbench-") as scratch, canvas.styled():
        folder, figure = Path(scratch), _figure(proposal)
        whole = _document(proposal, figure, _LAYOUTS[0])
        for suffix, convert in (("md", table_files.as_markdown), ("tex", table_files.as_article)):
            write_atomic(folder / f"request.{suffix}", convert(whole), sync=False)
        if form:
            table = request_tables.form_table(proposal, form)
            sheet = ReportDocument(proposal.title, f"In the columns of {FORMS[form]}'s form")
            sheet.table("form", table, "")
            write_atomic(folder / f"form-{form}.md", table_files.as_markdown(sheet), sync=False)
            pdf.write_table(table, folder / f"form-{form}", headings=True)
        names = pdf.write_files(whole, folder)
        for layout in (_ONE_PAGE, *_LAYOUTS) if len(proposal.benchmarks) < 2 else _LAYOUTS:
            compiler = pdf.typeset(_document(proposal, figure, layout), folder, paper, layout.zoom)
            if json.loads(compiler.query("<pages>", field="value", one=True)) <= layout.pages:
                return pdf.publish(output, compiler, folder, names)
    raise InputError(
        f"{output}: the request does not fit on {MOST_PAGES} pages; shorten the experiments' "
        "names, or join those alike with `runs`"
    )


def _document(
    proposal: Proposal, figure: tuple[Figure, str] | None, layout: _Layout
) -> ReportDocument:
    machine = proposal.machine.name
    subtitle = "Resources and performance" + (f" on {machine}" if machine else "")
    document = ReportDocument(proposal.title, subtitle, most_rows=10**6)
    document.section("Request")
    document.text(basis.statement(proposal))
    findings = findings_of(proposal)
    for finding in findings:
        if finding.check in ALERTS:
            document.alert(for_reviewers(finding))
    charge = "nodes billed" if proposal.measure == "node_hours" else "charge per hour"
    rate = request_tables.charged_by(proposal) or charge
    caption = f"The request. Each row is runs × {rate} × hours per run."
    document.table("request", request_tables.request_table(proposal), caption)
    if layout.hours_table:
        caption = "The hours of one run: its training steps, and what its jobs spend besides."
        document.table("hours", request_tables.hours_table(proposal), caption)
    else:
        document.text("For lack of room, the hours of each run are itemised in a separate table.")
    document.add("label", text="What was measured, and what is assumed")
    document.facts(basis.assumptions(proposal))
    document.section("Machine and performance" if proposal.timed else "Machine")
    document.facts(benchmark_facts.machine_facts(proposal))
    if figure:
        document.figure("scaling", *figure)
    _add_reasons(document, proposal, layout)
    _add_timings(document, proposal, layout)
    document.section("Memory and storage")
    _add_storage(document, proposal)
    _add_memory(document, proposal, layout)
    _add_caveats(document, [each for each in findings if each.check not in ALERTS], layout)
    return document


def _add_caveats(document: ReportDocument, findings: Sequence[Finding], layout: _Layout) -> None:
    document.section("Caveats")
    shown = [each for each in findings if layout.notes or each.severity != "note"]
    document.text(*(for_reviewers(finding) for finding in shown))
    if len(shown) < len(findings):
        document.text("For lack of room, lesser caveats are only in request.md and request.tex.")


def _add_reasons(document: ReportDocument, proposal: Proposal, layout: _Layout) -> None:
    """Why the benchmarks that cost most scale no better."""
    used, reasons = proposal.benchmarks, []
    for series, rows in list(used.items())[: layout.benchmarks or _MOST_CURVES]:
        if why := why_no_better(series):
            reasons.append(f"For {basis.names(rows, 3)}: {why}" if len(used) > 1 else why)
    if reasons:
        document.facts([("Why it scales no better", " ".join(reasons))])


def _add_timings(document: ReportDocument, proposal: Proposal, layout: _Layout) -> None:
    used = proposal.benchmarks
    shown = dict(list(used.items())[: layout.benchmarks])
    caption = "Timings by nodes, with the production size in bold."
    if any(len(series.points) > 1 for series in shown):
        caption += " Speed-up is over the first row."
    if not layout.every_size and len(shown) > 1:
        caption += " Only the first benchmark shows every size."
    if len(shown) < len(used):
        caption += f" {len(used) - len(shown)} more are left out, for lack of room."
    table = request_tables.timings_table(shown, proposal.machine, brief=not layout.every_size)
    document.table("timings", table, caption)


def _add_storage(document: ReportDocument, proposal: Proposal) -> None:
    known = [row for row in proposal.experiments if row.storage_bytes]
    if not known:
        return
    storage = sum(row.storage_bytes or 0 for row in known)
    kept = " or ".join(f"{n:g}" for n in sorted({row.inputs["kept"].value for row in known}))
    text = f"Checkpoints need {about(storage / GIB)} GiB of storage, with {kept} kept for each run"
    if unknown := [row for row in proposal.experiments if not row.storage_bytes]:
        text += f", not counting {basis.names(unknown)}"
    text += "."
    if assumed := [row for row in known if row.inputs["checkpoint_bytes"].basis == "assumed"]:
        whose = "" if len(assumed) == len(known) else f" for {basis.names(assumed)}"
        text += f" Their size{whose} is estimated as the weights and Adam's state in fp32."
    document.text(text)


def _add_memory(document: ReportDocument, proposal: Proposal, layout: _Layout) -> None:
    table = request_tables.memory_table(proposal)
    measured = [field for field in table.fields if field.key in request_tables.MEMORY_COLUMNS]
    if not measured:
        has_storage = any(row.storage_bytes for row in proposal.experiments)
        subject = "Memory was" if has_storage else "Memory and the size of checkpoints were"
        document.text(f"{subject} not measured.")
    elif layout.memory_table:
        caption = (
            "In GiB. Memory is the highest peak of any rank in the benchmark, times the ranks."
        )
        document.table("memory", table, caption)
    else:
        peaks = []
        for field in measured:
            highest = max(row[field.key] or 0 for row in table.groups[0].rows)
            peaks.append(f"{about(highest / GIB)} GiB ({field.heading})")
        document.text(f"No job needs more memory than {listing(peaks)}.")


def _figure(proposal: Proposal) -> tuple[Figure, str] | None:
    """The scaling of the benchmarks that cost most, as far as they share an axis."""
    used = {s: rows for s, rows in proposal.benchmarks.items() if len(s.points) > 1}
    if not used:
        return None
    drawn = max(grouped(used, lambda s: s.setup.unit).values(), key=len)[:_MOST_CURVES]
    lines = {series: one_line(basis.names(used[series], 2), 60) for series in drawn}
    plans = [row.speed for series in drawn for row in used[series] if row.speed]
    marked = [(plan.size, plan.efficiency) for plan in plans]
    caption = "Speed-up (left) and parallel efficiency (right)."
    caption += describing.bars(drawn)
    if any(plan.basis != "measured" for plan in plans):
        caption += " A circle without a point is a size that was not measured."
    if rest := [row for series in used if series not in drawn for row in used[series]]:
        caption += f" Not drawn: {basis.names(rest)}."
    return charts.scaling(lines, marked=marked, height=1.85), caption
