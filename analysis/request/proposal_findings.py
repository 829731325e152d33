"""A proposal's findings: what makes its hours doubtful, and what its file leaves open.

A remedy is for the applicant, so the pages that go to reviewers show the messages alone.
"""

from collections.abc import Iterator

from hpcbench.analysis import caveats
from hpcbench.analysis.caveats import concerning, note
from hpcbench.analysis.request.basis import Rows, from_another_machine, names
from hpcbench.analysis.request.costing import ExperimentCost, Proposal
from hpcbench.analysis.series import Series
from hpcbench.findings import Finding
from hpcbench.text import counted, whole

ALERTS = (*caveats.SHOWN_APART, "implausible", "cpu-ranks", "smoke-test")
"""The findings that stand on the first page, under the request."""


def findings_of(proposal: Proposal) -> list[Finding]:
    """For the terminal, the JSON and the pages alike, with the alerts first."""
    found = [*_of_speeds(proposal), *_of_machine(proposal), *_of_overheads(proposal.timed)]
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


def _of_benchmark(series: Series, rows: Rows) -> Iterator[Finding]:
    study = rows[0].study
    assert study
    if len(study.leads) > 1 and any(row.experiment.series is None for row in rows):
        used = f"series {series.number} of {len(study.series)} was used: {series.label}"
        yield note("chosen-series", f"For {names(rows)}, {used}", "choose another with `series`.")
    if study.inputs.excluded:
        lacks = counted(len(study.inputs.excluded), "measurement")
        message = f"The benchmark for {names(rows)} lacks {lacks}"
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
    if any(point.metrics.left_out_s.get("validation") for point in series.points):
        message = f"The script for {names(rows)} pauses to validate"
        yield Finding("uncounted-validation", message, "add a row of hours for that.")
