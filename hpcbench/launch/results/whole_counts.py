"""From the ranks' counts to the run's: each sample once, the whole model, and cross-checks."""

from collections.abc import Iterator
from statistics import fmean, median

from hpcbench.findings import Finding
from hpcbench.launch.results.replicas import Replicas
from hpcbench.probe.facts import Notes, RankReport, RankWindow, total
from hpcbench.store.job import Job
from hpcbench.text import counted

_USE_RECORDER = "use the Recorder, with step(samples=...)"
_SAME_COUNT = 0.05
_SURGE = 1.5
"""A step that has this many times the usual samples, at this many times the rate, is miscounted."""


def count_once(replicas: Replicas) -> None:
    """Leave a replica's samples and tokens with its first rank, so that sums over ranks hold."""
    for replica in replicas.groups:
        parts = [report.series.tokens for report in replicas.parts_of_sequences(replica)]
        if len(parts) > 1:
            by_step = [total(step) for step in zip(*parts, strict=False)]
            replica[0].series.tokens[: len(by_step)] = by_step
        for report in replica[1:]:
            report.series.samples = [0] * len(report.series.samples)
            report.series.tokens = [0] * len(report.series.tokens)


def complete_notes(job: Job, replicas: Replicas, notes: Notes) -> None:
    """Make one rank's notes those of the run."""
    if replicas.size > 1:
        _add_up_model(replicas, notes)
    if job.workload.flops_per_sample:
        notes.flops_per_sample = job.workload.flops_per_sample
        notes.unknown.pop("flops_per_sample", None)
    notes.samples_per_epoch = notes.samples_per_epoch or _samples_per_epoch(replicas)


def _add_up_model(replicas: Replicas, notes: Notes) -> None:
    replica = replicas.groups[0]
    split = f"each sample is shared by {replicas.size} ranks"
    parameters = replicas.parameters()
    if parameters is None and notes.parameters:
        notes.unknown["parameters"] = f"{split}, whose slices of the weights cannot be told apart"
    notes.parameters, notes.trainable_parameters = parameters or (None, None)
    notes.gradient_bytes = None  # a forecast would take it for all that the ranks send
    own, whole = replica[0].counts.flops_per_step, replicas.flops_per_step()
    if notes.flops_are_given:
        return
    if notes.flops_per_sample and own and whole:
        notes.flops_per_sample = round(notes.flops_per_sample * whole / own, 3)
        return
    reasons = (report.notes.unknown.get("flops_per_sample") for report in replica)
    on_copy = f"{split}, and their operators were not seen; set workload.flops_per_sample"
    notes.flops_per_sample = None
    notes.unknown["flops_per_sample"] = next(filter(None, reasons), on_copy)


def _samples_per_epoch(replicas: Replicas) -> int | None:
    """Those that are trained on in one pass of every replica over its loader."""
    first = replicas.counted[0]
    epoch, count = first.counts.epoch, len(replicas.groups)
    if not epoch:
        return None
    items, in_a_round = epoch.items, epoch.batch_size * count
    if first.counts.trains_on_part and epoch.batches * in_a_round > items + in_a_round:
        items = epoch.batches * in_a_round  # its sampler repeats them
    elif abs(epoch.batches * in_a_round - items) >= in_a_round:
        return None
    # From one fetch to another, and not from the first, which may be of several batches.
    fetches = [step for step, given in enumerate(first.counts.given[: first.end]) if given]
    if len(fetches) < 2:
        return None if first.counts.trains_on_part else items
    span = slice(fetches[len(fetches) > 2], fetches[-1])
    trained = total(first.series.samples[span])
    uses = trained / sum(first.counts.given[span]) if trained else 1
    return items if abs(uses - 1) < _SAME_COUNT else round(items * uses)


def miscounts(windows: list[RankWindow]) -> Iterator[Finding]:
    """Why the samples that were counted on these ranks, one of each replica, cannot be right."""
    for window in windows:
        samples = [count for count in window.samples if count is not None]
        counts, rank = window.report.counts, window.report.rank
        if not (counts.given and samples) or len(samples) < len(window.time_s):
            continue
        usual, given = median(samples), counts.given[window.span]
        if given and all(given):
            fetched = median(given)
            takes_all = not (counts.trains_on_part or counts.several_datasets)
            is_too_few = takes_all and 2 * usual <= fetched
            if is_too_few or (usual > fetched and fmean(samples) > fmean(given) * _SURGE):
                took = f"a step on rank {rank} trained on {counted(usual, 'sample')}"
                yield Finding("samples", f"{took}, but its loader gave {fetched:g}", _USE_RECORDER)
        if surge := _surge(window, samples):
            message = f"a step on rank {rank} had {surge:g} samples for {usual:g}, in no more time"
            yield Finding("samples", message, _USE_RECORDER)


def _surge(window: RankWindow, samples: list[float]) -> float | None:
    """Where most steps are alike, the samples of one that would raise the rate by a miscount."""
    usual, steps = median(samples), list(zip(samples, window.time_s, strict=True))
    usual_s = [seconds for count, seconds in steps if count == usual]
    if 2 * len(usual_s) <= len(steps) or fmean(samples) <= usual * (1 + _SAME_COUNT):
        return None
    most = _SURGE * usual / min(usual_s)
    surges = (n for n, seconds in steps if n > _SURGE * usual and n > most * seconds)
    return next(surges, None)


def usual_samples(report: RankReport) -> float | None:
    """In one of this rank's steps. The median is not moved by an epoch's short last batch."""
    counts = [count for count in report.series.samples[: report.end] if count is not None]
    return median(counts) if counts else None
