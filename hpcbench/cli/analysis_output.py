"""What `analyze`, `report` and `compare` print."""

import shlex
import shutil
from collections.abc import Iterable, Sequence

from hpcbench.analysis import Analysis, Comparison
from hpcbench.analysis.budget import billing_of
from hpcbench.analysis.caveats import BUILT_IN
from hpcbench.analysis.forecasting.next_runs import next_runs
from hpcbench.analysis.formatting import sources
from hpcbench.analysis.loss.remedies import remedies
from hpcbench.analysis.loss.table import loss_table
from hpcbench.analysis.loss.wording import worth
from hpcbench.analysis.measurements import TOKENS
from hpcbench.analysis.points import SLOW_NETWORK
from hpcbench.analysis.reporting import advice, describing, tables
from hpcbench.analysis.series import grouped
from hpcbench.cli.output import print_table, say, styled
from hpcbench.text import one_line

_MOST_LINES = 12
_SCALING_KEYS = (
    "size",
    "repeats",
    "speedup",
    "efficiency",
    "efficiency_ci",
    "node_efficiency",
    "flags",
)
_BUDGET_KEYS = ("size", "basis", "wall_hours", "pause_hours", "request", "node_hours")


def show(table: tables.Table) -> None:
    rows = [[f.cell(row) for f in table.fields] for group in table.groups for row in group.rows]
    left = [index for index, field in enumerate(table.fields) if field.left]
    if rows:
        print_table([field.heading for field in table.fields], rows, left=left)
        print()


def show_columns(analysis: Analysis) -> None:
    for text in advice.columns_read(analysis):
        say(f"{text}\n")


def show_tables(analysis: Analysis) -> None:
    show_columns(analysis)
    for series in analysis.series:
        say(styled(tables.title_of(series), "bold"))
        say(tables.baseline_of(series))
        measure, _ = describing.rate_key(series)
        measure = "throughput" if series.setup.rate == TOKENS else measure
        show(tables.scaling_table([series]).only((measure, *_SCALING_KEYS)))
        show(tables.detail_table([series], tables.LOSSES))
        if (lost := loss_table(series)).groups:
            say("The lost efficiency by cause, as shares of the ideal throughput:")
            show(lost)
    if key := tables.flag_key(analysis.series):
        say(f"{key}\n")
    series = analysis.headline
    if series.forecast:
        say(styled(f"Forecast for series {series.number}, not measured", "bold"))
        show(tables.forecast_table([series]))
    if budget := analysis.request:
        say(styled(f"Budget for series {series.number}: {budget.describe(series)}", "bold"))
        rows = analysis.costs(series)
        others = ("gpu_hours", "billed") if billing_of(series) else ("core_hours",)
        show(tables.budget_table({series: rows}, {}).only((*_BUDGET_KEYS, *others)))


def show_advice(analysis: Analysis) -> None:
    for alert in analysis.findings_of(SLOW_NETWORK):
        say(f"{alert}\n")
    for series in analysis.leads[:_MOST_LINES]:
        say(styled(tables.title_of(series), "bold"))
        sentences = advice.recommendations(analysis, series)
        if series is analysis.headline:
            sentences.append(" ".join(advice.request_advice(analysis)))
            sentences += map(str, analysis.findings_of(BUILT_IN))
        for sentence in filter(None, sentences):
            say(sentence, indent=2)
    if (more := len(analysis.leads) - _MOST_LINES) > 0:
        say(f"And {more:,} more series, which the PDF and --json list in full.")
    if fixes := remedies(analysis.headline):
        print(f"\n{styled('What to change', 'bold')}")
    for fix in fixes:
        say(f"- {worth(analysis.headline, fix)}", indent=2)
        if fix.command:
            print(_continued(fix.command))
    if runs := next_runs(analysis.headline):
        print(f"\n{styled('Measure next', 'bold')}")
    for run in runs:
        say(f"- {advice.next_run(analysis.headline, run)}", indent=2)
        if run.command:
            print(_continued(run.command))
    show_list("Caveats", analysis.caveats)
    _print_omissions((each.source, each.reason) for each in analysis.inputs.excluded)


def _continued(command: str) -> str:
    """A command that can be pasted, on as many lines as the terminal needs."""
    width = shutil.get_terminal_size().columns - len(" \\")
    lines = ["   "]
    for word in map(shlex.quote, shlex.split(command)):
        if len(f"{lines[-1]} {word}") > width:
            lines.append("     ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def show_list(title: str, items: Sequence[str]) -> None:
    if items:
        print(f"\n{styled(title, 'bold')}")
    for item in items:
        say(f"- {item}", indent=2)


def _print_omissions(omissions: Iterable[tuple[str, str]]) -> None:
    lines = []
    for reason, alike in grouped(omissions, lambda each: each[1]).items():
        more = f" and {len(alike) - 4:,} more" if len(alike) > 4 else ""
        lines.append(f"{sources(name for name, _ in alike[:4])}{more}: {one_line(reason, 200)}")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = ["and more, which the PDF and --json list in full"]
    show_list("Missing or excluded", lines)


def show_comparison(comparison: Comparison) -> None:
    for pair in comparison.pairs:
        say(styled(pair.label, "bold"))
        show(tables.ratio_table([pair]))
    say(advice.conclusion(comparison))
    changes = [f"{each['key']}: {each['a']} -> {each['b']}" for each in comparison.changes]
    show_list("What differed, from A to B", changes or ["nothing that was recorded"])
    show_list("Caveats", comparison.caveats)
    _print_omissions((f"{e['side']}: {e['source']}", e["reason"]) for e in comparison.omissions)
