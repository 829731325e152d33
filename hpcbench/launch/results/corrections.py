"""What only the reports of all ranks together can put right, before any figure is worked out."""

from collections.abc import Sequence
from statistics import median

from hpcbench.findings import Finding
from hpcbench.launch.results.replicas import Replicas
from hpcbench.launch.results.whole_counts import complete_notes, count_once, usual_samples
from hpcbench.probe.facts import Notes, RankReport
from hpcbench.probe.timeline import PAUSES
from hpcbench.store.job import Job
from hpcbench.text import counted

_UNEVEN_PAUSE = 0.1
"""As a share of a step."""


def correct(job: Job, reports: Sequence[RankReport], replicas: Replicas, notes: Notes) -> None:
    """Change the reports in place, and say in the notes what a reader should know."""
    complete_notes(job, replicas, notes)
    if not all(report.end for report in reports):
        return
    if len(reports) > 1 and not notes.independent_ranks:
        _leave_out_waits_for_pauses(reports)
    count_once(replicas)
    if notes.script_counts:
        _check_samples_against_batches(job, replicas.counted, notes)


def _leave_out_waits_for_pauses(reports: Sequence[RankReport]) -> None:
    """While one rank validates or saves, the others wait for it inside that step or the next.

    So every rank takes those two steps from the rank that paused longest, which waited for nobody.
    """
    all_series = [report.series for report in reports]
    if not any(name in series.laps for series in all_series for name in PAUSES):
        return
    steps = min(len(series.time_s) for series in all_series)
    least_s = _UNEVEN_PAUSE * median(all_series[0].time_s)
    pauses = [
        [series.laps[name] for name in PAUSES if name in series.laps] for series in all_series
    ]
    sources = {}
    for step in range(steps):
        paused = [sum(column[step] for column in columns) for columns in pauses]
        if max(paused) - min(paused) > least_s:
            sources[step] = sources[step + 1] = all_series[paused.index(max(paused))]
    sources.pop(steps, None)
    for report in reports:
        series, found = report.series, report.communication
        for step, source in sources.items():
            series.time_s[step] = source.time_s[step]
            for name in series.laps.keys() & source.laps.keys() - set(PAUSES):
                series.laps[name][step] = source.laps[name][step]
        if found.steps:
            found.steps = [step for step in found.steps if step.number not in sources]
            if not found.steps:
                found.obstacle = "in every watched step, one rank paused while others waited"


def _check_samples_against_batches(job: Job, reports: Sequence[RankReport], notes: Notes) -> None:
    """Scripts pass `step` one of several micro-batches, all ranks' samples, or a dict's length."""
    first = reports[0]
    batches, given = round(first.batches / first.end), usual_samples(first)
    if not (batches and given and first.rows):
        return
    rows = median(first.rows)
    seen = rows * batches
    # A first dimension may be a sequence's length, so something else must say that it is a batch.
    if given == seen or not (
        rows in (first.loader_batch_size, given) or given == seen * len(reports)
    ):
        return
    took = f"{counted(batches, 'batch')} of {rows:g} on a rank"
    message = f"a step took {took}, but was given samples={given:g}; "
    if seen * len(reports) == job.run.global_batch:
        message += f"{seen:g} are counted, as the spec's batch agrees. Pass step() that number"
        for series in (report.series for report in reports):
            series.samples = [count and count * seen / given for count in series.samples]
            if any(series.tokens):
                series.tokens = [None] * len(series.tokens)
                reason = "pass recorder.step() this rank's samples and tokens in all its batches"
                notes.unknown["tokens_per_s"] = reason
        notes.warnings.append(Finding("batch", message))
    else:
        remedy = "pass step() this rank's samples in all of a step's batches"
        notes.warnings.append(Finding("samples", f"{message}the throughput is not known", remedy))
