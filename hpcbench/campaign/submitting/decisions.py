"""Which runs get another attempt, and with what."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hpcbench.campaign.plan import Planner
from hpcbench.campaign.submitting.job_inputs import (
    content_of,
    current_inputs,
    prepared_folders,
    with_inputs,
)
from hpcbench.campaign.tracking.retry import Remedy, remedy, smaller_batch
from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.campaign.tracking.tracker import read_home_status
from hpcbench.errors import InputError, SettingError
from hpcbench.nested import flatten
from hpcbench.redaction import redact
from hpcbench.slurm.planning import changed_job
from hpcbench.spec import Spec
from hpcbench.spec.grid import variant
from hpcbench.spec.run import vary_key
from hpcbench.spec.validation import changed
from hpcbench.store.folder import JobInputs
from hpcbench.store.job import JOB, Job, Resources
from hpcbench.store.program import (
    check_placeholders,
    edited_files,
    edited_modules,
    has_intact_copy,
)
from hpcbench.store.recovery import warn_missing
from hpcbench.store.smoke_tests import home_of
from hpcbench.store.verdict import Cause, State

_FIXED = ("name", "slurm", "slurm.cluster", "slurm.gpus_per_node")
_MEASURED = {"workload", "batch", "measure"}
_NOT_MEASURED = ("measure.hang_timeout", "workload.writes")


@dataclass(frozen=True)
class Request:
    """What the user asked of `submit` or `resubmit`."""

    only: frozenset[str] | None = None
    retry: bool = True
    """Whether failed runs are considered, besides unsubmitted ones."""
    named: bool = False
    """Whether the user named the runs in `only`, which brings cancelled ones back."""
    force: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    counts_attempts: bool = False
    """Whether `slurm.max_attempts` holds, as it does for retries that nobody asked for."""


@dataclass(frozen=True)
class Decision:
    """What is done about one run, and why."""

    run: str
    state: State
    cause: Cause | None
    reason: str
    job: Job | None = field(default=None, repr=False)
    """The next attempt; None if there is to be none."""

    @property
    def retried(self) -> bool:
        return self.job is not None


class Decider:
    """Decides about a campaign's runs in turn, keeping count of the budget."""

    def __init__(self, status: Status, request: Request, planner: Planner) -> None:
        self.status, self.campaign = status, status.campaign
        self.request, self.planner = request, planner
        self.spec = _with_overrides(self.campaign.spec, request.overrides)
        budget = None if self.campaign.manifest.local else self.spec.budget.max_gpu_hours
        home = home_of(self.campaign.folder, self.campaign.kind) if budget else None
        self.account = (home and read_home_status(home)) or status
        """All that shares the budget: for a smoke test or a check, the campaign around it."""
        self.gpu_hours = (budget or math.inf) - self.account.committed_gpu_hours
        self._inputs: dict[str, JobInputs] = {}
        self._recorded = {vary_key(each.vary): each for each in self.campaign.manifest.inputs}
        self.chosen = [each for each in status.runs if self._wants(each)]
        runs = [each.run for each in self.chosen]
        firsts = planner.first_jobs(self.campaign.spec, runs, self.campaign.manifest.auto_device)
        self._firsts = {job.run.id: job for job in firsts}

    def decisions(self) -> list[Decision]:
        return [self._decide(each) for each in self.chosen]

    def _wants(self, status: RunStatus) -> bool:
        request = self.request
        if request.only is not None and status.run.id not in request.only:
            return False
        return (
            request.named
            or status.state == "unsubmitted"
            or (request.retry and status.state in ("failed", "unknown"))
        )

    def _decide(self, status: RunStatus) -> Decision:
        decision = Decision(status.run.id, status.state, status.cause, "")
        most = self.spec.slurm.max_attempts
        if status.state not in ("unsubmitted", "failed", "cancelled"):
            why = f"it may still be alive: {status.detail}" if status.state == "unknown" else ""
            return replace(decision, reason=why or "only a failed or cancelled run is tried again")
        if self.request.counts_attempts and status.tries >= most:
            return replace(decision, reason=f"{most} attempts failed (slurm.max_attempts)")
        first = self._firsts[status.run.id]
        before = self._last_job(first, status.attempt)
        job, notes = self._next_job(first, before)
        way = self._remedy(status, job, before)
        if way.resources is None:
            return replace(decision, reason=way.reason)
        if edited := edited_modules(job):
            advice = "restore it, or add --force to measure the new code as a series of its own"
            return replace(decision, reason=f"{edited[0]} has changed; {advice}")
        cost = way.resources.gpu_hours * _held_per_gpu(job)
        if cost > self.gpu_hours + 1e-9:
            advice = "raise it with --set budget.max_gpu_hours=N"
            return replace(decision, reason=f"it could pass the budget; {advice}")
        self.gpu_hours -= cost
        reason = "; ".join(filter(None, (way.reason, *notes)))
        job = job.model_copy(update={"resources": way.resources})
        return replace(decision, reason=reason, job=job)

    def _last_job(self, first: Job, number: int | None) -> Job | None:
        """The job of that attempt or, if its record is gone, of the last one before it."""
        for earlier in range(number or 0, 0, -1):
            attempt = self.campaign.attempt(first.run.id, earlier)
            try:
                return attempt.job().model_copy(update={"attempt": number})
            except InputError:
                warn_missing(attempt.folder / JOB, "what `--set` changed in that attempt is lost")
        if number is None:
            return None
        job = with_inputs(first, self._inputs_for(first, None)[0], self.campaign.manifest.workdir)
        return job.model_copy(update={"attempt": number})

    def _remedy(self, status: RunStatus, job: Job, before: Job | None) -> Remedy:
        if status.state != "failed" or not (before and status.verdict):
            return Remedy(job.resources, "")
        if status.cause == "gpu-oom":
            if _memory_use(job) != _memory_use(before):
                return Remedy(job.resources, "")
            return Remedy(None, smaller_batch(before))
        asked = self.request.overrides.keys()
        if (status.cause == "time-limit" and "slurm.time" in asked) or (
            status.cause == "host-oom" and asked & {"slurm.mem", "slurm.mem_per_gpu"}
        ):
            return Remedy(job.resources, "")
        is_new = (
            measured_settings(job) != measured_settings(before)
            or job.workload != before.workload
            or job.script_sha256 != before.script_sha256
        )
        affordable = self.gpu_hours / _held_per_gpu(job)
        way = remedy(job, status.verdict, self.planner.limits(job.slurm), affordable)
        if way.resources is None and (self.request.force or is_new or job.slurm != before.slurm):
            return Remedy(job.resources, "forced" if self.request.force else "")
        return Remedy(way.resources, "") if is_new and way.resources == job.resources else way

    def _next_job(self, first: Job, before: Job | None) -> tuple[Job, list[str]]:
        """The next attempt: as the last one, with what `--set` and `--force` change."""
        asked = dict(self.request.overrides)
        overrides = (before.overrides if before else {}) | {
            key: value for key, value in asked.items() if not key.startswith("budget.")
        }
        job = self._overridden(first, overrides) if overrides else first
        notes = [f"{key}={redact(value, key)}" for key, value in asked.items()]
        if any(not key.startswith("measure.") for key in job.changes):
            notes.append("reported apart from the spec's own runs")
        inputs, note = self._inputs_for(job, before)
        job = with_inputs(job, inputs, self.campaign.manifest.workdir)
        if before:
            resources = _carried(job, before, asked)
            job = job.model_copy(update={"attempt": before.attempt + 1, "resources": resources})
        return job, [*notes, note]

    def _overridden(self, first: Job, overrides: dict[str, Any]) -> Job:
        spec = _with_overrides(variant(self.campaign.spec, first.run.vary), overrides)
        job = changed_job(spec, first.run, self.campaign.manifest.auto_device)
        self.planner.check_workload(job)
        check_placeholders(job.workload)
        old, new = measured_settings(first), measured_settings(job)
        changes = {key: new.get(key) for key in sorted(old | new) if old.get(key) != new.get(key)}
        return job.model_copy(update={"overrides": overrides, "changes": changes})

    def _inputs_for(self, job: Job, before: Job | None) -> tuple[JobInputs, str]:
        """The files that the last attempt had, unless they are gone or the user asks otherwise."""
        old = self._recorded.get(vary_key(job.run.vary))
        if before:
            old = JobInputs(prepared=before.prepared, program_files=before.program_files)
        if old is None:  # the record that held them is lost
            return self._current_inputs(job), ""
        same_workload = job.workload == (before or self._firsts[job.run.id]).workload
        at_hand = all(folder.is_dir() for folder in prepared_folders(old.prepared))
        if same_workload and at_hand and not self.request.force:
            script = job.workload.main_file
            as_before = job.model_copy(update={"program_files": old.program_files})
            if script not in edited_files(as_before):
                return old, ""
            if has_intact_copy(self.campaign.folder, as_before):
                return old, "the script as it was submitted (--force takes the edited one)"
        new = self._current_inputs(job)
        differs = same_workload and content_of(new) != content_of(old)
        return new, "its files have changed, so it starts a new series" if differs else ""

    def _current_inputs(self, job: Job) -> JobInputs:
        if (key := job.workload.model_dump_json()) not in self._inputs:
            workdir = Path(self.campaign.manifest.workdir)
            self._inputs[key] = current_inputs(job, self.spec.cache_folder, workdir)
        return self._inputs[key]


def _with_overrides(spec: Spec, overrides: Mapping[str, Any]) -> Spec:
    for key in overrides:
        if key.startswith("grid") or key in _FIXED:
            raise SettingError(key, "cannot change here; edit the spec and use `submit`")
    return changed(spec, overrides, dict.fromkeys(overrides, "--set")) if overrides else spec


def measured_settings(source: Spec | Job) -> dict[str, Any]:
    """What decides the measurement, by dotted key."""
    settings = flatten(source.model_dump(mode="json", include=_MEASURED))
    return {key: value for key, value in settings.items() if key not in _NOT_MEASURED}


def _held_per_gpu(job: Job) -> float:
    """Over 1 where a job holds whole nodes, whose idle GPUs the budget counts."""
    return job.slurm.held_gpus(job.run.gpus) / job.run.gpus


def _memory_use(job: Job) -> tuple[object, ...]:
    """What decides whether a job fits its GPU."""
    keys = {"partition", "constraint", "gpu_type", "env", "options"}
    return job.workload, job.run, job.script_sha256, job.slurm.model_dump(include=keys)


def _carried(job: Job, before: Job, asked: Mapping[str, Any]) -> Resources:
    """The job's resources, with earlier increases and excluded nodes, unless `--set` overrides."""
    now, then = job.resources, before.resources
    kept: dict[str, Any] = {"exclude": then.exclude}
    if "slurm.time" not in asked:
        kept["time_s"] = max(now.time_s, then.time_s)
    if not asked.keys() & {"slurm.mem", "slurm.mem_per_gpu"}:
        kept["memory_mb"] = max(now.memory_mb or 0, then.memory_mb or 0) or None
    return now.model_copy(update=kept)
