"""`tune`: find the fastest settings that fit, in one job."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from hpcbench.campaign.plan import ON_SLURM, Planner, with_site_variables
from hpcbench.campaign.submit import require_folder, start_campaign
from hpcbench.campaign.submitting.plan_findings import log_findings
from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tuning import restoring
from hpcbench.campaign.tuning.search import best_trial, most_trials
from hpcbench.campaign.tuning.tuned_spec import fixes, spec_changes, spec_source, write_tuned_spec
from hpcbench.errors import SettingError, suggest
from hpcbench.files import user_path
from hpcbench.findings import Finding
from hpcbench.nested import flatten
from hpcbench.redaction import redact
from hpcbench.slurm.limits import with_live_billing
from hpcbench.slurm.planning import changed_job
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand, strong_batch
from hpcbench.spec.layout import Layout, replicas_by_size
from hpcbench.spec.loading import as_spec
from hpcbench.spec.validation import changed
from hpcbench.store.folder import Campaign
from hpcbench.store.job import Job
from hpcbench.store.recovery import warn_missing
from hpcbench.store.tuning_files import (
    MICRO_BATCH,
    TUNED_SPEC,
    SearchSpace,
    Settings,
    Trial,
    TuningPlan,
)
from hpcbench.text import counted

MAX_OPTIONS = 30
_TUNABLE = (
    "precision", "compile", "activation_checkpointing", "parallel", "engine", "optimizer",
    "loader_workers", "args",
)  # fmt: skip
"""The `workload` keys that change how fast a model trains, and not the model or its data."""
_ONLY_THE_WINDOW = {"communication_steps": 0, "epochs": None, "profile": None, "checkpoint": False}


@dataclass(frozen=True)
class Tuning:
    """A search's trials so far, and the best settings once it is complete."""

    status: Status
    trials: list[Trial]
    winner: Trial | None
    best: Settings | None
    """The keys that `tuned.yaml` sets."""
    spec: Path | None
    """`tuned.yaml`, or the name beside it if that one is the user's."""

    @property
    def gain(self) -> float | None:
        """The best throughput over that of the spec as written; None if that did not run."""
        written = self.trials[0].throughput if self.trials else None
        return (self.winner.throughput or 0) / written if self.winner and written else None

    def to_json(self) -> dict[str, Any]:
        return {
            "state": self.status.runs[0].state,
            "best": redact(self.best),
            "gain": self.gain,
            "spec": self.spec and str(self.spec),
            "trials": [redact(trial.model_dump(mode="json")) for trial in self.trials],
        }


def tune(
    spec: Spec | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    gpus: int | None = None,
    local: bool = False,
    wait: bool = False,
) -> Tuning:
    """Search the micro-batch and the keys under `tune`, into `out` or else `runs/<name>-tune`.

    Called again, it submits nothing twice, and returns what has been found, in a `tuned.yaml`
    that follows the spec as it is now.
    """
    spec = with_site_variables(as_spec(spec))
    folder = user_path(out) if out is not None else Path("runs", f"{spec.name}-tune")
    require_folder(folder)
    existing = restoring.search_in(folder)
    planner = Planner(spec.slurm, local=local)
    with spec.locating():
        point = _point(spec, gpus, existing, local=local)
        [job] = planner.first_jobs(point, expand(point, local=local), ON_SLURM)
        space = _search_space(point, job, planner)
        time = _time_for(most_trials(space), point, job, planner)
    log_findings(_left_out(spec))
    text, values = spec_source(_with_kept_batch(spec), folder)
    plan = TuningPlan(
        run=job.run.id,
        spec_values=values,
        spec_text=text,
        space=space,
        trial_time_s=job.resources.time_s,
        job_time_s=int(time.total_seconds()),
    )
    slurm = point.slurm.model_copy(update={"time": time, "pack": False})
    point = point.model_copy(update={"slurm": slurm})
    if existing:
        restoring.check_same_search(plan, existing)
    record = partial(restoring.record_plan, plan, job)
    status = start_campaign(
        point, folder, kind="tune", local=local, wait=wait, planner=planner, before_sending=record
    )
    return _outcome(status, TuningPlan.read(folder) or plan, spec, job)


def _outcome(status: Status, plan: TuningPlan, spec: Spec, planned: Job) -> Tuning:
    """What the search has found. Once it is complete, `tuned.yaml` is brought up to date."""
    folder = status.folder
    job = restoring.last_job(status.campaign.attempts(plan.run), planned)
    log = restoring.trial_log(status, plan, job)
    winner = best_trial(log.trials, plan.space.written) if log.complete else None
    if winner is None:
        return Tuning(status, log.trials, None, None, None)
    log_findings(_fit_on_fewer_gpus(spec, planned, winner))
    log_findings(_other_nodes(plan, spec, job))
    if status.done and not os.path.lexists(folder / TUNED_SPEC):
        warn_missing(folder / TUNED_SPEC, "it is rebuilt from the spec and the trials")
    path = write_tuned_spec(folder, plan, job, winner.settings)
    return Tuning(status, log.trials, winner, spec_changes(plan, winner.settings), path)


def _point(spec: Spec, gpus: int | None, existing: Campaign | None, *, local: bool) -> Spec:
    """The spec of one run: by default the largest size that fits a node, with the most cores.

    A search that has begun keeps its point for as long as the grid holds it.
    """
    sizes = list(_replicas(spec))
    one_node = [size for size in sizes if local or size <= spec.slurm.gpus_per_node]
    size, cores = max(one_node, default=min(sizes)), max(spec.grid.cpus_per_gpu)
    if existing and existing.runs[0].gpus in sizes:
        size = existing.runs[0].gpus
    if existing and existing.runs[0].cpus_per_gpu in spec.grid.cpus_per_gpu:
        cores = existing.runs[0].cpus_per_gpu
    kept = _kept_batch(spec)
    grid = {
        "gpus": (gpus or size,),
        "cpus_per_gpu": (cores,),
        "scaling": ("strong" if kept else "weak",),
        "repeats": 1,
        "vary": {},
    }
    sections = {"grid": grid, "batch": {"global_": kept}, "measure": _ONLY_THE_WINDOW}
    return spec.model_copy(
        update={name: getattr(spec, name).model_copy(update=new) for name, new in sections.items()}
    )


def _left_out(spec: Spec) -> Iterator[Finding]:
    varied = ", ".join(sorted(set(spec.grid.vary) - {MICRO_BATCH, *spec.tune}))
    if varied:
        message = f"tune leaves out grid.vary, and takes the spec's own {varied}."
        yield Finding("vary-left-out", message)


def _kept_batch(spec: Spec) -> int | None:
    """The global batch, if the spec fixes it."""
    is_fixed = spec.batch.global_ or "strong" in spec.grid.scaling
    return strong_batch(spec.batch, tuple(_replicas(spec).values())) if is_fixed else None


def _replicas(spec: Spec) -> dict[int, int]:
    """At each of the grid's sizes that the spec's own layout fits."""
    return replicas_by_size(spec.workload.ranks_per_replica, spec.workload.vars, spec.grid.gpus)


def _search_space(point: Spec, job: Job, planner: Planner) -> SearchSpace:
    run, workload = job.run, job.workload
    if not workload.built_in:
        _check_program(job)
    own = flatten(workload.model_dump(mode="json"), "workload.")
    if planner.local:  # what `auto` means on this machine is not known yet
        own["workload.precision"] = point.workload.precision
    known = [key for key in own if key.split(".")[1] in (*_TUNABLE, "vars")]
    written: Settings = {MICRO_BATCH: run.micro_batch}
    options: dict[str, list[JsonValue]] = {}
    for key, values in point.tune.items():
        if key == MICRO_BATCH:
            raise SettingError(f"tune.{key}", "is always searched; leave it out")
        if key not in known:
            raise SettingError(f"tune.{key}", f"cannot be tuned; {suggest(key, known)}")
        if f"{{{key.removeprefix('workload.vars.')}}}" in str(workload.ranks_per_replica):
            raise SettingError(f"tune.{key}", "changes the layout; compare layouts with grid.vary")
        written[key], options[key] = own[key], []
        for value in values:
            option = changed(point, {key: value}, {key: point._places.get(f"tune.{key}", "tune")})
            planner.check_workload(changed_job(option, run, workload.device))
            value = flatten(option.workload.model_dump(mode="json"), "workload.")[key]
            if value not in (written[key], *options[key]):
                options[key].append(value)
    if sum(map(len, options.values())) > MAX_OPTIONS:
        raise SettingError("tune", f"is over the limit of {MAX_OPTIONS} values")
    replicas = Layout.of(workload.parallel, run).replicas
    return SearchSpace(
        written=written,
        options=options,
        samples_per_rank=run.global_batch // replicas if run.scaling == "strong" else None,
        estimate=None if planner.local else _estimate(point, job),
    )


def _check_program(job: Job) -> None:
    """Refuse a program that would run every trial alike, or whose trials cannot be compared."""
    workload = job.workload
    if not (workload.times_steps or workload.output):
        raise SettingError(
            "workload.timing",
            "a run time does not say how many samples were trained; to tune, remove timing: wall, "
            "or set workload.output",
        )
    words = workload.command_line
    if "{micro_batch}" not in words:
        raise SettingError(
            "workload.args", "tune sets the batch through {micro_batch}; pass that to the program"
        )
    accumulates = ("{grad_accum}", "{global_grad_accum}", "{global_batch}")
    if job.run.scaling == "strong" and not any(name in words for name in accumulates):
        raise SettingError(
            "workload.args", "to keep the global batch, pass {grad_accum} to the program too"
        )


def _estimate(point: Spec, job: Job) -> int | None:
    workload, memory_mb = job.workload, point.slurm.gpu_memory
    if not (memory_mb and workload.built_in and workload.device == "cuda"):
        return None
    from hpcbench.workloads.profiling.estimate import suggested_micro_batch

    shards = Layout.of(workload.parallel, job.run).dp_shard
    return suggested_micro_batch(workload, point.cache_folder, memory_mb * 2**20, shards=shards)


def _time_for(trials: int, point: Spec, job: Job, planner: Planner) -> timedelta:
    """`slurm.time` for each trial, as far as the site's limit and the budget allow."""
    trial_s = job.resources.time_s
    total_s = float(trials * trial_s)
    total_s = min(total_s, planner.limits(point.slurm).max_time_s or total_s)
    if point.budget.max_gpu_hours and not planner.local:
        # As the budget will count them: on whole nodes, the idle GPUs too.
        held_gpus = with_live_billing(point.slurm, planner.survey).held_gpus(job.run.gpus)
        total_s = min(total_s, point.budget.max_gpu_hours * 3600 / held_gpus)
    return timedelta(minutes=max(trial_s, total_s) // 60)


def _with_kept_batch(spec: Spec) -> Spec:
    """The spec with its fixed global batch stated, whose default would follow the micro-batch."""
    kept = _kept_batch(spec)
    if not kept:
        return spec
    return spec.model_copy(update={"batch": spec.batch.model_copy(update={"global_": kept})})


def _other_nodes(plan: TuningPlan, spec: Spec, job: Job) -> Iterator[Finding]:
    fixed = fixes(plan, job)
    for name in ("site", "partition", "constraint", "gpu_type"):
        key = f"slurm.{name}"
        if key not in fixed and getattr(spec.slurm, name) != getattr(job.slurm, name):
            yield Finding(
                "tuned-elsewhere",
                f"The trials ran with another {key}, so these settings may not fit its nodes",
                "use --out to tune there",
            )


def _fit_on_fewer_gpus(spec: Spec, job: Job, winner: Trial) -> Iterator[Finding]:
    is_sharded = winner.settings.get("workload.parallel", job.workload.parallel) != "ddp"
    fewest = min(spec.grid.gpus)
    if is_sharded and job.run.gpus > fewest:
        yield Finding(
            "sharded-fit",
            "A sharded model needs more memory on fewer GPUs, so these settings may not fit on "
            f"{counted(fewest, 'GPU')}",
            "use --gpus to tune there",
        )
