"""A proposal's findings: what makes its hours doubtful, and what its file leaves open.

A remedy is for the applicant, so the pages that go to reviewers show the messages alone.
"""

from collections.abc import Iterator

from hpcbench.analysis import caveats
from hpcbench.analysis.caveats import concerning, note
from hpcbench.analysis.estimate import total
from hpcbench.analysis.formatting import duration, rounded_up
from hpcbench.analysis.recommendation import THRESHOLD
from hpcbench.analysis.reporting.wording import plain_label
from hpcbench.analysis.request.basis import Rows, from_another_machine, names
from hpcbench.analysis.request.costing import ExperimentCost, Proposal
from hpcbench.analysis.series import Series, grouped
from hpcbench.findings import Finding
from hpcbench.text import counted, percent, whole

ALERTS = (*caveats.SHOWN_APART, "implausible", "cpu-ranks", "smoke-test", "low-efficiency")
"""The findings that stand on the first page, under the request."""


def findings_of(proposal: Proposal) -> list[Finding]:
    """For the terminal, the JSON and the pages alike, with the alerts first."""
    found = [*_of_speeds(proposal), *_of_machine(proposal), *_of_overheads(proposal.timed)]
    found += _of_efficiency(proposal)
    for series, rows in proposal.benchmarks.items():
        found += _of_benchmark(series, rows)
    return sorted(dict.fromkeys(found), key=lambda finding: finding.check not in ALERTS)


def _of_speeds(proposal: Proposal) -> Iterator[Finding]:
    concerned: dict[Finding, list[ExperimentCost]] = {}
    for row in proposal.timed:
        assert row.speed and row.study
        for finding in caveats.of_benchmark(row.speed, row.study.inputs):
            concerned.setdefault(finding, []).append(row)
    for finding, rows in concerned.items():
        yield finding if len(rows) == len(proposal.timed) else concerning(names(rows), finding)


def _of_efficiency(proposal: Proposal) -> Iterator[Finding]:
    """One finding for each production size under the threshold, with what would cost less."""
    wasteful = [
        row
        for row in proposal.timed
        if row.efficiency and row.efficiency < max(row.series.threshold, THRESHOLD) - 1e-9
    ]
    alike = grouped(wasteful, lambda row: (row.series, row.speed and row.speed.size))
    for rows in alike.values():
        first = rows[0]
        assert first.speed and first.reference and first.efficiency
        sized, basis = first.series.sized, first.speed.basis
        message = (
            f"For {names(rows)}, the {basis} efficiency on {sized(first.speed.size)} is "
            f"{percent(first.efficiency)} against {sized(first.reference.size)}, under the "
            f"threshold of {100 * max(first.series.threshold, THRESHOLD):g}%"
        )
        remedy = "give the reviewers your reason for this size"
        others = [row.recommended for row in rows if row.recommended]
        cost = total(others, proposal.measure, 0) if len(others) == len(rows) else None
        if cost and (better := others[0].speed):
            asked = total(rows, proposal.measure, 0) or cost
            longest = [max(each.hours.total for each in runs) for runs in (others, rows)]
            message += (
                f". On the recommended {sized(better.size)} the same work would cost "
                f"{rounded_up(cost)} {proposal.unit} ({cost / asked:.0%} as much), and a run "
                f"would take {duration(longest[0])} in place of {duration(longest[1])}"
            )
            remedy += ", or leave out the size"
        yield Finding("low-efficiency", message, f"{remedy}.")


def _of_machine(proposal: Proposal) -> Iterator[Finding]:
    machine = proposal.machine
    if proposal.timed and not machine.limit_hours:
        message = "No wall limit is known, so each run counts as one job"
        yield note("no-wall-limit", message, "set slurm.max_time.")
    if not (machine.name and machine.interconnect):
        message = "The machine or its network is not named"
        yield note("unnamed-machine", message, "set slurm.machine and slurm.interconnect.")
    if elsewhere := from_another_machine(proposal):
        message = f"The benchmark for {names(elsewhere)} is not known to be from {machine.name}"
        yield Finding("other-machine", message, "if the speed differs there, set speed_factor.")
    for row in proposal.experiments:
        nodes, most = row.shape.nodes, machine.max_nodes
        if nodes and most and nodes > most:
            message = f"{row.name} needs {nodes} nodes, over the limit of {most}."
            yield Finding("too-many-nodes", message)


def _of_overheads(rows: Rows) -> Iterator[Finding]:
    if lacking := [row for row in rows if row.inputs["startup"].basis == "unknown"]:
        message = f"Start-up is not counted for {names(lacking)}"
        yield Finding("uncounted-startup", message, "set startup.")
    if lacking := [row for row in rows if row.inputs["save"].basis == "unknown"]:
        message = f"Checkpoints are not counted for {names(lacking)}"
        remedy = "set checkpoint.takes, or measure one with measure.checkpoint."
        yield Finding("uncounted-checkpoints", message, remedy)
    if lacking := [row for row in rows if row.inputs["validation"].basis == "unknown"]:
        message = f"No recurring validation was seen for {names(lacking)}, and none is counted"
        remedy = "if your runs validate, set validation, or benchmark for more than an epoch."
        yield Finding("uncounted-validation", message, remedy)


def _of_benchmark(series: Series, rows: Rows) -> Iterator[Finding]:
    study = rows[0].study
    assert study
    if len(study.leads) > 1 and any(row.experiment.series is None for row in rows):
        label = ", ".join(plain_label(series, part) for part in series.label_parts)
        used = f"one of {len(study.series)} measured set-ups was used: {label}"
        remedy = f"this is series {series.number}; choose another with `series`."
        yield note("chosen-series", f"For {names(rows)}, {used}", remedy)
    if study.inputs.excluded:
        lacks = counted(len(study.inputs.excluded), "measurement")
        message = f"The benchmark for {names(rows)} lacks {lacks}"
        message += caveats.sizes_without_result(study.inputs)
        yield note("excluded", message, "`hpcbench analyze` says why.")
    amounts = ("tokens", "samples", "steps", "work")
    by_epochs = [
        row for row in rows if row.experiment.epochs and not row.experiment.given(*amounts)
    ]
    if by_epochs:
        samples = series.baseline.metrics.samples_per_epoch
        epoch = f"the {whole(samples)} samples" if samples and series.setup.rate else "the work"
        message = f"For {names(by_epochs)}, an epoch is {epoch} that the benchmark used"
        yield note("epoch", message, "if your data is larger, give its samples or tokens.")
