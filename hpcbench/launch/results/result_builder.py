"""Building the result of a finished measurement, and its summary for the terminal."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import median, median_high

from hpcbench.files import FORMAT
from hpcbench.launch.results import checks
from hpcbench.launch.results.metrics import Figures
from hpcbench.launch.results.network_use import assess_network
from hpcbench.launch.results.pauses import pauses_of
from hpcbench.probe.facts import RankReport
from hpcbench.probe.records import Checkpoint, StageMemory
from hpcbench.probe.sensors.gpu_use import ENERGY_SPAN_S
from hpcbench.probe.summary import NO_STEP, margin, speed_lines
from hpcbench.store.job import Job
from hpcbench.store.result import Asked, Metrics, Result
from hpcbench.text import counted, short_number


def build(job: Job, figures: Figures) -> Result:
    reports, notes, metrics = figures.reports, figures.notes, figures.metrics
    driver = {"driver": reports[0].driver} if reports[0].driver else {}
    size, rate, _ = reports[0].communication.all_ranks
    readings = [report.network for report in reports]
    allreduce = (rate, size) if rate else None
    inside_node = reports[0].communication.one_node.bytes_per_s
    network, slow_network = assess_network(job, readings, allreduce, inside_node)
    return Result(
        format=FORMAT,
        asked=Asked.of(job),
        observed=figures.observed().model_copy(update={"network": network}),
        steps=figures.steps(),
        metrics=metrics,
        invalid=checks.invalid(job, figures),
        warnings=[*slow_network, *checks.warnings(job, figures)],
        straggler=figures.straggler(),
        memory=_worst_memory(reports),
        exchanges=figures.exchanges,
        checkpoint=_measured_checkpoint(reports) or _script_checkpoint(reports),
        left_out_s=figures.left_out_s(),
        pauses=pauses_of(reports),
        unknown=_unknown(figures, metrics) | notes.unknown,
        parameters=notes.parameters,
        trainable_parameters=notes.trainable_parameters,
        samples_per_epoch=notes.samples_per_epoch,
        optimizations=notes.optimizations,
        trainer=notes.trainer,
        evaluation=notes.evaluation,
        operators=next((report.operators for report in reports if report.operators), []),
        traces=[name for report in reports for name in report.traces],
        versions=notes.versions | driver,
        hardware=notes.hardware,
    )


def describe(result: Result) -> list[str]:
    """What a job's log says of its result."""
    lines = [f"taken as the {what}: {found}" for what, found in result.observed.taken_as.items()]
    if result.invalid:
        lines += [f"invalid: {finding}" for finding in result.invalid]
    else:
        lines += _main_figures(result)
    if max(result.left_out_s.values(), default=0) > 0.01 * (result.metrics.window_s or 0):
        pauses = [f"{name} {short_number(spent)} s" for name, spent in result.left_out_s.items()]
        lines.append(f"left out of the steps: {', '.join(pauses)}")
    saved = result.checkpoint
    if saved:
        size = f"{short_number(saved.bytes / 1e6)} MB in {counted(saved.files, 'file')}"
        loaded = "" if saved.load_s is None else f", loaded in {short_number(saved.load_s)} s"
        lines.append(f"checkpoint: {size}, saved in {short_number(saved.save_s)} s{loaded}")
    lines += [f"{key} is unknown: {reason}" for key, reason in result.unknown.items()]
    return lines + [f"warning: {finding}" for finding in result.warnings]


def _main_figures(result: Result) -> list[str]:
    metrics = result.metrics
    if not metrics.window_s:
        return [NO_STEP]
    lines = speed_lines(
        result.steps.time_s,
        len(result.steps.warmup_time_s),
        samples_per_s=metrics.samples_per_s,
        tokens_per_s=metrics.tokens_per_s,
        data_wait_share=metrics.data_wait_share,
    )
    if metrics.comm_share is not None:
        share = f"{metrics.comm_share:.1%}{margin(metrics.comm_share_error)}"
        lines.append(f"communication: {share} of a step")
    if metrics.mfu is not None:
        lines.append(f"MFU: {metrics.mfu:.1%}")
    if result.steps.stopped_by != "epochs":
        span = short_number(metrics.window_s)
        lines.append(f"measured for {span} s; rarer stalls are not included")
    return lines


def _worst_memory(reports: Sequence[RankReport]) -> dict[str, StageMemory]:
    """For each stage and figure, the largest of any rank."""
    stages: dict[str, dict[str, int]] = {}
    for report in reports:
        for stage, memory in report.memory.items():
            largest = stages.setdefault(stage, {})
            for name, value in asdict(memory).items():
                if value is not None:
                    largest[name] = max(value, largest.get(name, value))
    return {stage: StageMemory(**largest) for stage, largest in stages.items()}


def _unknown(figures: Figures, metrics: Metrics) -> dict[str, str]:
    """The reasons for those nulls that a user would wonder about."""
    reports, reasons = figures.reports, {}
    if not figures.window_s:
        return {}
    if figures.watched.reason and not figures.ranks_work_alone:
        reasons["comm_share"] = figures.watched.reason
    elif not figures.watched.knows_ends:
        reasons["overlap_share"] = "this release of torch does not tell when DDP's all-reduces end"
    for report in reports:
        if error := report.communication.alone_error:
            reason = f"timing collectives alone failed on rank {report.rank}: {error}"
            reasons |= dict.fromkeys(("allreduce_bytes_per_s", "exchange_alone_s"), reason)
    reasons["data_wait_share"] = "no loader was timed; iterate over recorder.timed(loader)"
    if reports[0].device == "cuda":
        reasons["mfu"] = (
            f"no known peak for {reports[0].device_name} in this precision; set measure.peak_tflops"
            if metrics.flops_per_s
            else "the FLOPs were not counted; set workload.flops_per_sample"
        )
        if not reports[0].gpu_samples:
            reasons["energy_j"] = "the driver gave no reading of this GPU"
        elif figures.window_s < ENERGY_SPAN_S + 1:
            reasons["energy_j"] = f"it needs a window of over {ENERGY_SPAN_S} s"
        else:
            reasons["energy_j"] = "a GPU reports no power, or shares its sensor with an unused one"
    return {key: reason for key, reason in reasons.items() if getattr(metrics, key) is None}


def _measured_checkpoint(reports: Sequence[RankReport]) -> Checkpoint | None:
    parts = [report.checkpoint for report in reports if report.checkpoint]
    if not parts or any(report.checkpoint_error for report in reports):
        return None
    return Checkpoint(
        bytes=sum(part.bytes for part in parts),
        files=len(parts),
        save_s=max(part.save_s for part in parts),
        load_s=max(part.load_s or 0 for part in parts),
        folder=parts[0].folder,
    )


def _script_checkpoint(reports: Sequence[RankReport]) -> Checkpoint | None:
    seconds: dict[int, float] = {}
    files: dict[int, dict[str, int]] = {}
    for report in reports:
        for step, (save_s, sizes) in report.saves.items():
            seconds[step] = max(save_s, seconds.get(step, 0))
            files[step] = files.get(step, {}) | sizes
    if not (written := [step for step in files if files[step]]):
        return None
    return Checkpoint(
        source="script",
        bytes=median_high(sum(files[step].values()) for step in written),
        files=median_high(len(files[step]) for step in written),
        save_s=median(seconds[step] for step in written),
        count=len(written),
    )
