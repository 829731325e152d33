"""What to do about a failure, by its cause: a pure function of the job, the verdict and limits."""

from dataclasses import dataclass
from datetime import timedelta

from hpcbench.slurm.limits import Limits
from hpcbench.store.job import Job, Resources
from hpcbench.store.verdict import Cause, Verdict
from hpcbench.units import format_duration, format_memory

_LEAST_GROWTH = 1.1
"""The least growth in time or memory that makes a retry worthwhile."""

_ADVICE: dict[Cause, str] = {
    "environment": "fix the environment or slurm.modules, then add --force",
    "disk": "free some space or quota, then add --force",
    "shared-memory": "lower the workers with --set workload.loader_workers=N, or raise slurm.mem",
    "invalid": "fix what is named above, then add --force",
    "protected-file": "if the run may change it, add --set 'workload.writes=[PATH]'",
    "error": "read the log and fix the cause, then add --force or --set",
}


@dataclass(frozen=True)
class Remedy:
    """The resources for another attempt, or None if one would be wasted; and why."""

    resources: Resources | None
    reason: str


def remedy(job: Job, verdict: Verdict, limits: Limits, gpu_hours: float) -> Remedy:
    """The automatic retry for the failure of `job`, at a cost of at most `gpu_hours`."""
    shape, cause = job.resources, verdict.cause
    if verdict.advice:
        return Remedy(None, verdict.advice)
    if cause == "time-limit":
        return _more_time(shape, limits, gpu_hours)
    if cause == "host-oom":
        return _more_memory(job, verdict, limits)
    if cause in ("node-failure", "hardware") and verdict.nodes:
        exclude = {"exclude": tuple(sorted({*shape.exclude, *verdict.nodes}))}
        return Remedy(shape.model_copy(update=exclude), f"avoiding {', '.join(verdict.nodes)}")
    if cause == "gpu-oom":
        return Remedy(None, smaller_batch(job))
    if cause in _ADVICE:
        return Remedy(None, _ADVICE[cause])
    return Remedy(shape, "the same again")


def smaller_batch(job: Job) -> str:
    """The flags for a smaller micro-batch with the same global batch."""
    run = job.run
    if job.workload.sbatch and not job.states_batch:
        return "the job script's own batch does not fit at this size; lower it, or use larger sizes"
    if run.micro_batch == 1:
        return (
            "even one sample does not fit; try --set workload.activation_checkpointing=true, "
            "workload.parallel=fsdp or a shorter workload.seq_len"
        )
    # The least divisor, so that accumulation can make up the batch exactly.
    factor = next(n for n in range(2, run.micro_batch + 1) if run.micro_batch % n == 0)
    flags = f"--set batch.per_device={run.micro_batch // factor}"
    if run.scaling == "weak":
        flags += f" --set batch.grad_accum={run.grad_accum * factor}"
    return f"it would fail again; to keep the global batch, add {flags}"


def _more_time(shape: Resources, limits: Limits, gpu_hours: float) -> Remedy:
    bounds = {
        "twice the time": 2.0 * shape.time_s,
        "the site's limit": limits.max_time_s or float("inf"),
        "budget.max_gpu_hours": gpu_hours * 3600 / shape.gpus,
    }
    bound = min(bounds, key=bounds.__getitem__)
    # SLURM counts whole minutes. The small addition keeps a rounding error from costing one.
    time_s = int(bounds[bound] + 1e-6) // 60 * 60
    before = format_duration(timedelta(seconds=shape.time_s))
    if time_s < shape.time_s * _LEAST_GROWTH:
        return Remedy(
            None,
            f"{bound} leaves no more time than {before}; measure less, with --set measure.steps=N",
        )
    after = format_duration(timedelta(seconds=time_s))
    return Remedy(shape.model_copy(update={"time_s": time_s}), f"time {before} -> {after}")


def _more_memory(job: Job, verdict: Verdict, limits: Limits) -> Remedy:
    had = max(verdict.memory_mb or 0, job.resources.memory_mb or 0)
    fewer_workers = "use less, with --set workload.loader_workers=N or a smaller batch"
    if job.slurm.memory_request == "none":
        return Remedy(None, f"this site takes no memory request; {fewer_workers}")
    if not had:
        return Remedy(
            None, f"its memory is not known; add --set slurm.mem=SIZE, or {fewer_workers}"
        )
    memory_mb = min(2 * had, limits.mem_per_node_mb or 2 * had)
    if memory_mb < had * _LEAST_GROWTH:
        return Remedy(None, f"it had a whole node's {format_memory(had)}; {fewer_workers}")
    reason = f"memory {format_memory(had)} -> {format_memory(memory_mb)} a node"
    return Remedy(job.resources.model_copy(update={"memory_mb": memory_mb}), reason)
