"""Remedies that put more samples in a step: more accumulation, or a larger micro-batch."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

from pydantic import JsonValue

from hpcbench.analysis.loss import what_if
from hpcbench.analysis.loss.case import Case, Remedy, steps_of
from hpcbench.analysis.loss.shares import NOTABLE
from hpcbench.analysis.loss.step import Step
from hpcbench.analysis.measurements import Repeat
from hpcbench.analysis.points import Point
from hpcbench.text import whole

_FACTORS = (2, 4, 8)
_WORTH_DOUBLING = 1.10
"""A larger batch can cost convergence, so each further doubling must bring this much speed."""
_USABLE_MEMORY = 0.9
_ACCUMULATION = ("grad_accum", "global_grad_accum")


def larger_batch(case: Case) -> Iterator[Remedy]:
    scaling = case.series.setup.scaling
    if (
        not (case.has_ranks and scaling)
        or dict(case.series.setup.traits).get("mode") == "inference"
    ):
        return
    causes = ["communication"] * (not _splits_layers(case.first))
    causes += ["compute"] * (scaling == "strong") + ["imbalance"] * (case.degree("pp") > 1)
    cause = max(causes, key=case.lost, default=None)
    if cause is None or case.lost(cause) < NOTABLE:
        return
    propose: Callable[[Case, str, int], Remedy | None] = _more_accumulation
    if scaling == "strong":
        propose = _larger_global_batch
    elif is_sharded(case.first):
        propose = _larger_micro_batch
    chosen = None
    for factor in _FACTORS:
        remedy = propose(case, cause, factor)
        if remedy is None or (chosen and remedy.speedup < _WORTH_DOUBLING * chosen.speedup):
            break
        chosen = remedy
    if chosen:
        yield chosen


def is_sharded(repeat: Repeat) -> bool:
    """Whether weights are gathered for every micro-batch, which accumulation cannot spare."""
    moved = sum(each.bytes for each in repeat.exchanges)
    gathered = sum(each.bytes for each in repeat.exchanges if each.name == "all-gather")
    return repeat.parallel in ("fsdp", "hsdp") or gathered > moved / 4


def _splits_layers(repeat: Repeat) -> bool:
    """Whether ranks exchange activations, which grow with the batch."""
    return repeat.replicas * (dict(repeat.layout).get("pp") or 1) < repeat.size


def _more_accumulation(case: Case, cause: str, factor: int) -> Remedy:
    trial, command = case.trial, None
    message = f"Accumulate {factor} times as many micro-batches a step"
    if trial and trial.is_weak and trial.takes(*_ACCUMULATION):
        count = trial.job.run.grad_accum * factor
        message = f"Accumulate {count} micro-batches a step"
        command = trial.command(f"accum{count}", {"batch.grad_accum": count})
    elif case.series.setup.is_program:
        message += " in the program"
    if case.series.setup.is_program and case.degree("pp") == 1:
        message += ", with gradient sync only after the last"
    message += f". The global batch grows {factor}-fold."
    return case.remedy(
        "more gradient accumulation", cause, _proportional(case, factor), message, command
    )


def _larger_micro_batch(case: Case, cause: str, factor: int) -> Remedy | None:
    fits = _fits(case, factor)
    if fits is False:
        return None
    trial, command = case.trial, None
    message = f"Make the micro-batch {factor} times as large"
    effect = f"The global batch grows {factor}-fold."
    if trial and trial.is_weak and trial.takes("micro_batch"):
        run = trial.job.run
        changes: dict[str, JsonValue] = {"batch.per_device": run.micro_batch * factor}
        message = f"Raise the micro-batch to {whole(run.micro_batch * factor)}"
        if run.grad_accum % factor == 0 and trial.takes(*_ACCUMULATION):
            changes["batch.grad_accum"] = run.grad_accum // factor
            effect = "With less accumulation, the global batch stays the same."
        command = trial.command(f"batch{run.micro_batch * factor}", changes)
    elif case.series.setup.is_program:
        message += " in the program"
    message += f"{'' if fits else ', if memory allows'}. {effect}"
    return case.remedy("a larger micro-batch", cause, _proportional(case, factor), message, command)


def _proportional(case: Case, factor: int) -> Callable[[Repeat, Step], float]:
    """A step with `factor` times the samples, and one update and one sync as now."""

    def step_s(repeat: Repeat, step: Step) -> float:
        update = _update_share(repeat, step)
        compute = update + factor * (1 - update)
        return what_if.with_batch(step, factor, compute, 1, is_pipeline=case.degree("pp") > 1)

    return step_s


def _update_share(repeat: Repeat, step: Step) -> float:
    """The optimizer's share of the compute. Its time may include a sync that is written by hand."""
    update_s = max((repeat.metrics.optimizer_s or 0) - (step.comm_s or 0) - step.latest.wait_s, 0)
    return min(update_s / (step.common_compute_s() or math.inf), 0.5)


def _larger_global_batch(case: Case, cause: str, factor: int) -> Remedy | None:
    trial, baseline = case.trial, case.series.baseline
    if not (baseline.metrics.global_batch and case.point.metrics.global_batch):
        return None
    accumulates = trial is not None and not trial.is_weak and trial.takes(*_ACCUMULATION)
    most = trial.job.batch.per_device if trial and accumulates else math.inf
    # Without accumulation, the baseline's micro-batch grows beyond any that is known to fit.
    fits = True if accumulates else _fits(case, factor, baseline)
    if fits is False:
        return None
    pass_s = _pass_time(case, most)

    def step_s(repeat: Repeat, step: Step) -> float:
        (micro, passes), (new_micro, new_passes) = (_split(repeat, n, most) for n in (1, factor))
        compute = new_passes * pass_s(new_micro) / (passes * pass_s(micro))
        update = _update_share(repeat, step) if new_micro == micro else 0
        comm = new_passes / passes if is_sharded(repeat) else 1
        comm = factor if _splits_layers(repeat) else comm
        compute = update + compute * (1 - update)
        return what_if.with_batch(step, factor, compute, comm, is_pipeline=case.degree("pp") > 1)

    command, total = None, round(case.point.metrics.global_batch) * factor
    message = f"Raise the global batch {factor}-fold, to {whole(total)}"
    if trial and trial.takes("micro_batch", "global_batch"):
        changes: dict[str, JsonValue] = {}
        if not trial.is_weak:
            changes["batch.global"] = trial.job.run.global_batch * factor
        if not accumulates:
            changes["batch.per_device"] = trial.job.batch.per_device * factor
        command = trial.command(f"global{total}", changes)
    elif case.series.setup.is_program:
        message += ", in the program"
    message += ", if convergence allows." if fits else ", if memory and convergence allow."
    return case.remedy("a larger global batch", cause, step_s, message, command)


def _split(repeat: Repeat, factor: int, most: float) -> tuple[float, int]:
    """The micro-batch and the passes in a step, with `factor` times the global batch."""
    samples = factor * (repeat.metrics.global_batch or 1) / repeat.replicas
    passes = max(math.ceil(samples / most - 1e-6), 1)
    return samples / passes, passes


def _pass_time(case: Case, most: float) -> Callable[[float], float]:
    """The compute of one pass by its micro-batch: a line through the two measured sizes."""
    measured = []
    for point in (case.point, case.series.baseline):
        micro, passes = _split(point.measurements[0], 1, most)
        compute_s = fmean(step.common_compute_s() for step in steps_of(point))
        measured.append((micro, max(compute_s / passes, 1e-9)))
    (small, small_s), (large, large_s) = measured
    slope = small_s / small
    if large > small:
        slope = min(max((large_s - small_s) / (large - small), 0), slope)
    return lambda micro: small_s + slope * (micro - small)


def _fits(case: Case, factor: int, point: Point | None = None) -> bool | None:
    """Whether a micro-batch `factor` times as large fits on the GPU; None if that is not known.

    All that a step adds to the memory after set-up is taken to grow with it.
    """
    capacity = case.trial and case.trial.gpu_memory_bytes
    for each in [point] if point else [case.series.baseline, case.point]:
        peak, start = each.metrics.device_peak_bytes, each.metrics.memory.get("init")
        if not (capacity and peak):
            return None
        fixed = (start and start.device_peak) or 0
        if fixed + factor * (peak - fixed) > _USABLE_MEMORY * capacity:
            return False
    return True
