"""A search's trials as their folders hold them: each one's job, and what came of it."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import cast

from hpcbench.campaign.tracking.evidence import verdict_from_files
from hpcbench.campaign.tuning.search import MEMORY_CAUSES, says_nothing, search
from hpcbench.campaign.tuning.tuned_spec import spec_changes
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.slurm.planning import changed_job
from hpcbench.spec import Spec
from hpcbench.spec.validation import changed
from hpcbench.store.attempt_files import Ended, Started
from hpcbench.store.folder import Attempt
from hpcbench.store.job import Job
from hpcbench.store.result import Result
from hpcbench.store.tuning_files import Settings, Trial, TrialLog, TuningPlan

_OUTSIDE_TENSORS_BYTES = 2**30
"""An allowance for what the GPU's context and libraries take."""


class _NoTrialError(Exception):
    pass


class TrialRecords:
    """The trials that count for `job`, which is one attempt at the search."""

    def __init__(self, campaign: Path, plan: TuningPlan, job: Job) -> None:
        self.campaign, self.plan, self.job = campaign, plan, job
        # Found by their jobs, since a folder's name depends on the release that made it.
        self._ended: dict[str, list[Attempt]] = defaultdict(list)
        for number in range(1, job.attempt + 1):
            for folder in sorted(campaign.glob(f"trials/*/attempt-{number}")):
                attempt = Attempt(folder, number)
                with suppress(InputError):
                    if Ended.read(folder):
                        self._ended[_digest(attempt.job())].append(attempt)

    def job_for(self, settings: Settings) -> Job:
        """Raises `HpcbenchError` for options that do not go together."""
        job = self.job
        spec = Spec(name=job.campaign, workload=job.workload, batch=job.batch, measure=job.measure)
        spec = changed(spec, spec_changes(self.plan, settings), {})
        made = changed_job(spec, job.run, job.workload.device)
        own = ("run", "workload", "batch", "loader_workers", "threads")
        resources = job.resources.model_copy(update={"time_s": self.plan.time_for_trial(job)})
        return job.model_copy(
            update={name: getattr(made, name) for name in own} | {"resources": resources}
        )

    def new_attempt(self, job: Job, *, again: bool) -> Attempt:
        """The place for a trial, or for its second try in the same job."""
        name = f"batch-{job.run.micro_batch}-{_digest(job)}{'-again' if again else ''}"
        return Attempt(self.campaign / "trials" / name / f"attempt-{job.attempt}", job.attempt)

    def recorded(self, settings: Settings) -> Trial | None:
        """The trial of these settings, unless it has yet to run in this attempt."""
        try:
            job = self.job_for(settings)
        except HpcbenchError as error:
            return Trial(settings=settings, state="failed", cause="error", detail=str(error))
        latest = None
        for attempt in self._ended[_digest(job)]:
            trial = self.read(attempt, job, settings)
            if trial.state == "done" or trial.cause in MEMORY_CAUSES:
                return trial
            if attempt.number == job.attempt:
                latest = trial
        return latest

    def rebuilt_log(self) -> TrialLog:
        """Go through the search again, for as long as its trials are on record."""
        trials: list[Trial] = []

        def measure(settings: Settings) -> Trial:
            trial = self.recorded(settings)
            if trial is None or says_nothing(trial, trials):
                raise _NoTrialError
            trials.append(trial)
            return trial

        try:
            search(self.plan.space, measure)
        except (_NoTrialError, HpcbenchError):
            return TrialLog(trials=trials)
        return TrialLog(trials=trials, complete=True)

    def read(self, attempt: Attempt, job: Job, settings: Settings) -> Trial:
        folder = str(attempt.folder.relative_to(self.campaign))
        result = attempt.valid_result()
        if result is None:
            verdict = verdict_from_files(self.campaign, attempt)
            cause, detail = verdict.cause or "error", verdict.detail
            return Trial(
                settings=settings, state="failed", cause=cause, detail=detail, folder=folder
            )
        metrics = result.metrics
        rate, unit = metrics.samples_per_s, "samples"
        if not rate and metrics.tokens_per_s:
            rate, unit = metrics.tokens_per_s, "tokens"
        elif not rate and metrics.step_time_s:
            rate = job.run.global_batch / metrics.step_time_s
        elif not rate:
            raise HpcbenchError("the program gave no throughput or step time to compare trials by")
        return Trial(
            settings=settings,
            state="done",
            throughput=rate,
            unit=unit,
            error=metrics.step_time_error,
            memory_share=_memory_share(result, job, Started.read(attempt.folder)),
            folder=folder,
        )


def _digest(job: Job) -> str:
    """Of all that decides a trial's outcome."""
    ignored = dict.fromkeys(("attempt", "submission", "resources", "overrides", "version"), True)
    deciding = job.model_dump_json(exclude=ignored | {"slurm": {"time", "account"}})
    return hashlib.sha256(deciding.encode()).hexdigest()[:8]


def _memory_share(result: Result, job: Job, started: Started | None) -> float | None:
    stages, shares = result.memory.values(), []
    device_peak = max((stage.device_peak or 0 for stage in stages), default=0)
    if device_peak and (capacity := result.hardware.get("gpu_memory_bytes")):
        shares.append((device_peak + _OUTSIDE_TENSORS_BYTES) / cast(int, capacity))
    host_peak = max((stage.host_peak or 0 for stage in stages), default=0)
    # Beside a GPU, the ranks' resident sizes mostly count the same shared libraries.
    if host_peak and not device_peak:
        # A retry may have been given more memory than the tuned spec will ask for.
        asked_mb = job.slurm.mem or (job.slurm.mem_per_gpu or 0) * job.run.ranks_per_node
        granted = (asked_mb or (started and started.memory_mb) or 0) * 2**20
        if capacity := granted or result.hardware.get("memory_bytes"):
            shares.append(host_peak * job.run.ranks_per_node / cast(int, capacity))
    return max(shares, default=None)
