"""The self-checks: what makes a run invalid, and what only calls for a warning."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain

from hpcbench.findings import Finding
from hpcbench.launch.results.metrics import Figures, cores_of
from hpcbench.probe.facts import RankReport
from hpcbench.probe.sensors.nvml import usage
from hpcbench.probe.step_statistics import drift, relative_error
from hpcbench.spec import BatchSpec
from hpcbench.store.job import Job
from hpcbench.text import counted

_STORED_AS = {"tf32": "fp32"}
_QUEUED_SHARE, _QUEUED_S = 0.25, 0.005
"""With less queued after a forward pass, in both senses, the GPU is keeping up with the host."""
_BUSY_GPU = 0.9
_GC_SHARE, _GC_S = 0.05, 0.5
_FEW_COLLECTIVES = 8
"""As many as logging and gradient clipping may need in a step."""
_EARLY_ENDS = {
    "cap": "measure.max_time or max_steps ended the run",
    "time-limit": "the job's time limit ended the run",
    "end-of-data": "the script's loop ended",
}

Found = Iterator[tuple[str, str]]
Key = Callable[[RankReport], Hashable]


def invalid(job: Job, figures: Figures) -> list[Finding]:
    """The reasons, if any, why the run's figures must not be used."""
    return _first_of_each(_not_as_asked(job, figures.reports), _not_training(figures))


def warnings(job: Job, figures: Figures) -> list[Finding]:
    """What may have affected figures that can still be used."""
    noted = ((finding.check, finding.message) for finding in figures.notes.warnings)
    parts = (check(job, figures) for check in (_resources, _work, _host, _window, _after_window))
    return _first_of_each(noted, *parts)


def _first_of_each(*sources: Found) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for check, message in chain(*sources):
        findings.setdefault(check, Finding(check=check, message=message))
    return list(findings.values())


def _not_as_asked(job: Job, reports: Sequence[RankReport]) -> Found:
    asked, ranks = job.workload, job.run.gpus
    if len(reports) == 1 < ranks:
        advice = "call torch.distributed.init_process_group before the first step"
        yield (
            "world-size",
            f"{ranks} ranks were asked for, but they are in no process group; {advice}",
        )
    elif len(reports) != ranks:
        yield "world-size", f"the process group has {len(reports)} ranks, not {ranks}"
    elif (nodes := len(_grouped(reports, lambda r: (r.host, r.node_rank)))) != job.run.nodes:
        yield "nodes", f"the ranks ran on {counted(nodes, 'node')}, not {job.run.nodes}"
    for report in reports:
        if report.device and asked.device not in ("auto", report.device):
            yield "device", f"rank {report.rank} ran on {report.device}, not {asked.device}"
        if report.dtype and asked.precision not in (
            "auto",
            report.dtype,
            _STORED_AS.get(report.dtype),
        ):
            yield "dtype", f"rank {report.rank} computed in {report.dtype}, not {asked.precision}"
    for pair, host in _pairs(reports, lambda r: r.device_id and (r.host, r.device_id)):
        yield "shared-gpu", f"{pair} share a GPU on {host}; choose the GPU by LOCAL_RANK"


def _not_training(figures: Figures) -> Found:
    reports = figures.reports
    for report in reports:
        if not report.end:
            yield (
                "no-steps",
                f"rank {report.rank} ran no step; with the Recorder, call step() after each",
            )
        for step, loss in enumerate(report.series.loss[: report.end], 1):
            if loss is not None and not math.isfinite(loss):
                advice = "lower the learning rate, or use bf16 or fp32"
                yield "loss", f"the loss was {loss} in step {step} on rank {report.rank}; {advice}"
                break
        if not report.weights_finite:
            yield "loss", f"the weights of rank {report.rank} are not finite: training diverged"
    if figures.window_s and all(n == 0 for report in reports for n in report.series.samples):
        yield "no-steps", "no step had a sample; pass this rank's count to recorder.step()"
    # With loaders of uneven length, ranks close their windows at different points of training.
    for first, *others in _grouped(reports, lambda r: r.weights_checksum and (r.position,)):
        for other in others:
            if other.weights_checksum != first.weights_checksum:
                pair = f"ranks {first.rank} and {other.rank}"
                yield (
                    "weights",
                    f"{pair} ended with different weights: they did not share gradients",
                )
    for pair, _ in _pairs(reports, lambda r: r.data_checksum):
        yield "data", f"{pair} got the same batches; shard the data, as DistributedSampler does"


def _resources(job: Job, figures: Figures) -> Found:
    reports = figures.reports
    for node in figures.nodes.values():
        cores, cpus, ranks = cores_of(node)
        if 0 < (cores or cpus) != (asked := job.run.cpus_per_gpu * ranks):
            threads = f" with {cpus} hardware threads" if 0 < cores < cpus else ""
            had = f"{counted(cores or cpus, 'core')}{threads}"
            yield "cores", f"the ranks on {node[0].host} had {had}, not {asked}"
    for report in reports:
        if others := usage(report.gpu_samples, figures.window_s).other_processes:
            where = f"rank {report.rank}'s GPU on {report.host}"
            yield "other-processes", f"{counted(others, 'other process')} used {where}"
        if report.device is None and job.workload.device != "cpu":
            yield "device", "the script does not use torch, so its use of the GPU is not verified"
    if len(names := {report.device_name or "" for report in reports}) > 1:
        yield "mixed-devices", f"the ranks ran on different devices: {', '.join(sorted(names))}"


def _work(job: Job, figures: Figures) -> Found:
    """Whether the steps did the work that the spec describes."""
    first, asked, found = figures.reports[0], job.run.global_batch, figures.global_batch()
    arguments = " ".join([*job.workload.args, *(job.workload.command or ())])
    stated = job.batch != BatchSpec() or "_batch}" in arguments or job.run.scaling == "strong"
    if stated and found and found != asked and len(figures.reports) == job.run.gpus:
        advice = "pass the script {micro_batch} and {grad_accum}, and count all of a step's batches"
        yield "batch", f"a step had {counted(found, 'sample')}, not the spec's {asked:,}; {advice}"
    if (mfu := figures.metrics.mfu or 0) > 1:
        advice = "check flops_per_sample, the samples in a step and measure.peak_tflops"
        yield "mfu", f"an MFU of {mfu:.0%} is more than the device can do; {advice}"
    if first.dtype == "tf32" and job.workload.precision == "fp32":
        cause = "the script, TORCH_ALLOW_TF32_CUBLAS_OVERRIDE or cuDNN's default allowed it"
        yield "tf32", f"fp32 products ran in TF32, since {cause}; MFU uses the TF32 peak"


def _after_window(job: Job, figures: Figures) -> Found:
    found = figures.reports[0].communication
    if found.compute_s and (others := found.collectives_run or 0) > _FEW_COLLECTIVES:
        what = f"{others:g} collectives a step, such as SyncBatchNorm's, are not DDP's or FSDP's"
        yield "other-collectives", f"{what} and count as compute: communication is understated"
    for report in figures.reports:
        if report.late_error:
            advice = "if the steps without exchange caused it, set measure.communication_steps: 0"
            failed = f"rank {report.rank} failed after the timed window"
            yield "late-error", f"{failed}, with {report.late_error}; {advice}"
        if report.checkpoint_error:
            yield "no-checkpoint", f"no checkpoint was timed: {report.checkpoint_error}"


def _host(job: Job, figures: Figures) -> Found:
    """Whether the host, and not the device, sets the pace."""
    metrics = figures.metrics
    if metrics.queued_s is not None and metrics.forward_s:
        forward_s = metrics.forward_s / max(
            1, round(figures.reports[0].batches / figures.reports[0].end)
        )
        starved = metrics.queued_s < min(_QUEUED_SHARE * forward_s, _QUEUED_S)
        if starved and (metrics.gpu_utilization or 0) < _BUSY_GPU:
            found = "the GPU finishes its kernels as fast as the host launches them"
            advice = "raise the batch or sequence length, or use torch.compile"
            yield "launch-bound", f"{found}, so this measures the CPU; {advice}"
    share = (metrics.gc_s or 0) / (metrics.step_time_s or 1)
    if share > _GC_SHARE and share * figures.window_s > _GC_S:
        yield (
            "gc",
            f"Python's garbage collector took {share:.0%} of a step; call gc.freeze() after set-up",
        )


def _window(job: Job, figures: Figures) -> Found:
    times, measure = figures.slowest.time_s, job.measure
    if not times:
        return
    if skipped := max(sum(w.report.series.skipped[w.span]) for w in figures.windows):
        yield "skipped-steps", f"fp16 overflow skipped {skipped} of {len(times)} timed updates"
    if change := drift(times):
        direction = "slower" if change > 0 else "faster"
        yield "drift", f"steps were {abs(change):.0%} {direction} at the end than at the start"
    error = relative_error(times)
    if figures.stopped_by == "invalid":
        return
    if not figures.warmed_up:
        yield (
            "short",
            f"the run ended during warm-up; it has only {counted(len(times), 'timed step')}",
        )
    elif figures.stopped_by == "end-of-data" and (measure.epochs or measure.steps != "auto"):
        asked = f"{measure.epochs} epochs" if measure.epochs else f"{measure.steps}"
        yield "short", f"the loop ended after {len(times)} timed steps, not {asked}"
    elif figures.stopped_by in _EARLY_ENDS and (error is None or error > measure.target_error):
        ended = f"{_EARLY_ENDS[figures.stopped_by]} after {counted(len(times), 'timed step')}"
        known = "unknown" if error is None else f"{error:.1%}"
        target = f"{measure.target_error:.1%}"
        yield "imprecise", f"{ended}; the step time's error is {known}, and the target {target}"
    if len(counts := {len(window.time_s) for window in figures.windows}) > 1:
        yield "uneven", f"the ranks timed between {min(counts)} and {max(counts)} steps"
    traced = measure.profile and min(measure.profile.ranks) < len(figures.windows)
    if traced and not any(report.traces for report in figures.reports):
        yield "no-trace", "no trace was written: it needs torch, and time and data for more steps"


def _pairs(reports: Sequence[RankReport], key: Key) -> list[tuple[str, str]]:
    """`ranks 0 and 1` and the first one's host, for each key that several ranks share."""
    shared = (group for group in _grouped(reports, key) if len(group) > 1)
    return [(f"ranks {a.rank} and {b.rank}", a.host) for a, b, *_ in shared]


def _grouped(reports: Sequence[RankReport], key: Key) -> list[list[RankReport]]:
    """Reports with equal keys, leaving out those whose key is None."""
    groups: dict[Hashable, list[RankReport]] = {}
    for report in reports:
        if (value := key(report)) is not None:
            groups.setdefault(value, []).append(report)
    return list(groups.values())
