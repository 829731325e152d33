"""`tune`: find the fastest settings that fit, in one job."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from hpcbench.campaign.plan import ON_SLURM, Planner, with_site_variables
from hpcbench.campaign.submit import require_folder, start_campaign
from hpcbench.campaign.submitting.plan_findings import log_findings
from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tuning.search import best_trial, most_trials
from hpcbench.campaign.tuning.tuned_spec import spec_changes
from hpcbench.errors import InputError, SettingError, suggest
from hpcbench.findings import Finding
from hpcbench.nested import flatten
from hpcbench.redaction import redact
from hpcbench.slurm.limits import with_live_billing
from hpcbench.slurm.planning import changed_job
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand, strong_batch
from hpcbench.spec.layout import Layout
from hpcbench.spec.loading import as_spec
from hpcbench.spec.validation import changed
from hpcbench.store.folder import Campaign, is_campaign
from hpcbench.store.job import Job
from hpcbench.store.tuning_files import (
    MICRO_BATCH,
    TUNED_SPEC,
    SearchSpace,
    Settings,
    Trial,
    TrialLog,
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

    @property
    def spec(self) -> Path | None:
        return self.status.folder / TUNED_SPEC if self.best else None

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

    Called again, it submits nothing twice, and returns what has been found.
    """
    spec = with_site_variables(as_spec(spec))
    folder = Path(out) if out is not None else Path("runs", f"{spec.name}-tune")
    planner = Planner(spec.slurm, local=local)
    with spec.locating():
        point = _point(spec, gpus, local=local)
        [job] = planner.first_jobs(point, expand(point, local=local), ON_SLURM)
        space = _search_space(point, job, planner)
        time = _time_for(most_trials(space), point, job, planner)
    log_findings(_left_out(spec))
    plan = TuningPlan(
        run=job.run.id,
        spec_values=_spec_values(spec),
        space=space,
        trial_time_s=job.resources.time_s,
        job_time_s=int(time.total_seconds()),
    )
    slurm = point.slurm.model_copy(update={"time": time, "pack": False})
    point = point.model_copy(update={"slurm": slurm})
    plan = _record(plan, folder)
    try:
        status = start_campaign(point, folder, kind="tune", local=local, wait=wait, planner=planner)
    except BaseException:
        if not is_campaign(folder):
            (folder / TuningPlan.FILE).unlink()
        raise
    attempts = reversed(status.campaign.attempts(plan.run))
    log = next(filter(None, (TrialLog.read(each.folder) for each in attempts)), TrialLog())
    winner = best_trial(log.trials, plan.space.written) if log.complete else None
    if winner:
        log_findings(_fit_on_fewer_gpus(spec, job, winner))
    best = spec_changes(plan, winner.settings) if winner else None
    return Tuning(status, log.trials, winner, best)


def _point(spec: Spec, gpus: int | None, *, local: bool) -> Spec:
    """The spec of one run: by default the largest size that fits a node, with the most cores."""
    one_node = [size for size in spec.grid.gpus if local or size <= spec.slurm.gpus_per_node]
    gpus = gpus or max(one_node, default=min(spec.grid.gpus))
    kept = _kept_batch(spec)
    grid = {
        "gpus": (gpus,),
        "cpus_per_gpu": (max(spec.grid.cpus_per_gpu),),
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
    return strong_batch(spec.batch, spec.grid.gpus) if is_fixed else None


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


def _spec_values(spec: Spec) -> dict[str, Any]:
    values = spec.model_dump(mode="json", exclude_unset=True, exclude={"tune"})
    if kept := _kept_batch(spec):  # its default would follow the new micro-batch
        values.setdefault("batch", {})["global"] = kept
    return values


def _record(plan: TuningPlan, folder: Path) -> TuningPlan:
    """Put the plan in the folder, or return the one that is there if it is the same search."""
    require_folder(folder)
    if is_campaign(folder) and Campaign.open(folder).kind != "tune":
        raise InputError(f"{folder}: holds a campaign that is not a search; choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    plan.write(folder)
    stored = TuningPlan.read(folder)
    if not stored or (stored.run, stored.space) != (plan.run, plan.space):
        raise InputError(f"{folder}: holds a search of other settings; choose another with --out")
    return stored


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
