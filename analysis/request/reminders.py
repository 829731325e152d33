"""For the applicant alone: what a proposal's file leaves open, and the key that settles it."""

from collections.abc import Iterator

from hpcbench.analysis.points import SLOW_NETWORK
from hpcbench.analysis.request.basis import Rows, from_another_machine, names
from hpcbench.analysis.request.costing import Proposal
from hpcbench.analysis.series import Series
from hpcbench.text import counted, one_line, whole

_UNCOUNTED = {
    "startup": "Start-up is not counted for {}; set startup.",
    "save": "Checkpoints are not counted for {}; set checkpoint.takes, or measure one with "
    "measure.checkpoint.",
}


def reminders(proposal: Proposal) -> Iterator[str]:
    slurm = proposal.machine.slurm
    if proposal.timed and not slurm.max_time:
        yield "No wall limit is known, so each run counts as one job; set slurm.max_time."
    if not (slurm.machine and slurm.interconnect):
        yield "Name the machine and its network with slurm.machine and slurm.interconnect."
    for key, text in _UNCOUNTED.items():
        if lacking := [row for row in proposal.timed if row.inputs[key].basis == "unknown"]:
            yield text.format(names(lacking))
    if elsewhere := from_another_machine(proposal):
        yield (
            f"The benchmark for {names(elsewhere)} is not known to be from {slurm.machine}. If "
            "the speed differs there, set speed_factor."
        )
    for row in proposal.experiments:
        if slurm.max_nodes and (row.shape.nodes or 0) > slurm.max_nodes:
            yield f"{row.name} needs {row.shape.nodes} nodes, over the limit of {slurm.max_nodes}."
    for series, rows in proposal.benchmarks.items():
        yield from _of_benchmark(series, rows)


def _of_benchmark(series: Series, rows: Rows) -> Iterator[str]:
    study = rows[0].study
    assert study
    if len(study.leads) > 1 and any(row.experiment.series is None for row in rows):
        yield (
            f"For {names(rows)}, series {series.number} of {len(study.series)} was used: "
            f"{series.label}. Choose another with `series`."
        )
    if excluded := len(study.inputs.excluded):
        lacks = counted(excluded, "measurement")
        yield f"The benchmark for {names(rows)} lacks {lacks}; `hpcbench analyze` says why."
    yield from study.inputs.assumptions
    amounts = ("tokens", "samples", "steps", "work")
    if by_epochs := [r for r in rows if r.experiment.epochs and not r.experiment.given(*amounts)]:
        samples = series.baseline.details.get("samples_per_epoch")
        epoch = f"the {whole(samples)} samples" if samples and series.setup.rate else "the work"
        yield (
            f"For {names(by_epochs)}, an epoch is {epoch} that the benchmark used. If your data "
            "is larger, give its samples or tokens."
        )
    if any(point.details.get("left_out_validation_s") for point in series.points):
        yield f"The script for {names(rows)} pauses to validate; add a row of hours for that."
    warnings = {w.check: w.message for each in series.measurements for w in each.warnings}
    for check, message in warnings.items():
        if check != SLOW_NETWORK:
            yield one_line(f"{series.name} has the warning {check}: {message.rstrip('.')}.")
