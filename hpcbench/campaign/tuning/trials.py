"""Runs a search inside one job. Each trial is an attempt of its own, in fresh processes."""

import hashlib
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, cast

from hpcbench.atomic_files import write_atomic, write_once
from hpcbench.campaign.tracking.evidence import verdict_from_files
from hpcbench.campaign.tuning.search import MEMORY_CAUSES, best_trial, search
from hpcbench.campaign.tuning.tuned_spec import spec_changes, tuned_spec
from hpcbench.errors import HpcbenchError
from hpcbench.launch.attempt import Ending, RunningAttempt
from hpcbench.launch.conductor import conduct
from hpcbench.probe.progress import report_progress
from hpcbench.redaction import redact
from hpcbench.slurm.planning import changed_job
from hpcbench.spec import Spec
from hpcbench.spec.validation import changed
from hpcbench.store.attempt_files import LAUNCH_LOG, Ended, Started, StopReason
from hpcbench.store.folder import Attempt
from hpcbench.store.job import JOB, RESULT, Job
from hpcbench.store.result import Result
from hpcbench.store.stored import stored_json
from hpcbench.store.tuning_files import (
    MICRO_BATCH,
    TUNED_SPEC,
    Settings,
    Trial,
    TrialLog,
    TuningPlan,
)

_NOT_THE_SETTINGS = ("node-failure", "preempted", "hardware", "disk")
"""Causes of failure that would mislead the search, which therefore ends and can be resumed."""
_OUTSIDE_TENSORS_BYTES = 2**30
"""An allowance for what the GPU's context and libraries take."""


def run_search(attempt: RunningAttempt) -> Ending:
    """The work of the attempt that holds a search. Its result is the best trial's."""
    job, folder = attempt.job, attempt.folder
    plan = TuningPlan.read(folder.parents[2])
    if plan is None or plan.run != job.run.id:
        problem = f"the campaign's {TuningPlan.FILE} does not say what to search in {job.run.id}"
        return Ending(1, "lost", f"{problem}; run `hpcbench tune` to restore it")
    runner = _Runner(attempt, plan)
    try:
        search(plan.space, runner.measure)
        runner.finish()
    except _SearchEndedError as error:
        return Ending(error.status, error.reason, error.message)
    return Ending(0)


@dataclass
class _SearchEndedError(Exception):
    """Ends the search early, with what to record as the end of its attempt."""

    reason: StopReason | None
    status: int = 1
    message: str = ""


class _Runner:
    """Runs the trials that a search asks for, on the nodes of the attempt that holds it."""

    def __init__(self, holder: RunningAttempt, plan: TuningPlan) -> None:
        self.holder, self.plan = holder, plan
        self.job, self.folder = holder.job, holder.folder
        self.campaign = holder.folder.parents[2]
        self.trials: list[Trial] = []
        self.longest_s = 0.0

    def measure(self, settings: Settings) -> Trial:
        """The trial of these settings: from an earlier attempt if that one settled it."""
        try:
            job = self._trial_job(settings)
        except HpcbenchError as error:  # two options that do not go together
            trial = Trial(settings=settings, state="failed", cause="error", detail=str(error))
        else:
            trial = self._earlier(job, settings) or self._run(job, settings)
        self.trials.append(trial)
        self._write_log(complete=False)
        self._stop_if_told()
        if trial.cause in _NOT_THE_SETTINGS:
            self._fail_as(trial)
        return trial

    def finish(self) -> None:
        best = best_trial(self.trials, self.plan.space.written)
        if best is None and self.trials[0].throughput:
            raise HpcbenchError("no trial left a tenth of the memory free")
        if best is None:
            self._fail_as(
                min(self.trials, key=lambda trial: cast(int, trial.settings[MICRO_BATCH]))
            )
        text = tuned_spec(self.plan, best.settings, self.job.run.gpus)
        write_atomic(self.campaign / TUNED_SPEC, text)
        self._write_log(complete=True)
        result = self.campaign / best.folder / RESULT
        write_once(self.folder / RESULT, result.read_text(encoding="utf-8"))

    def _trial_job(self, settings: Settings) -> Job:
        job = self.job
        spec = Spec(name=job.campaign, workload=job.workload, batch=job.batch, measure=job.measure)
        spec = changed(spec, spec_changes(self.plan, settings), {})
        made = changed_job(spec, job.run, job.workload.device)
        own = ("run", "workload", "batch", "loader_workers", "threads")
        # A retry with more time gives each trial more, too.
        growth = max(1, job.resources.time_s / self.plan.job_time_s)
        time_s = min(round(self.plan.trial_time_s * growth), job.resources.time_s)
        return job.model_copy(
            update={name: getattr(made, name) for name in own}
            | {"resources": job.resources.model_copy(update={"time_s": time_s})}
        )

    def _home(self, job: Job) -> Path:
        """A trial's folder, named by all that decides its outcome."""
        ignored = {"attempt", "submission", "resources", "overrides", "version"}
        deciding = job.model_dump_json(exclude=dict.fromkeys(ignored, True) | {"slurm": {"time"}})
        digest = hashlib.sha256(deciding.encode()).hexdigest()[:8]
        return self.campaign / "trials" / f"batch-{job.run.micro_batch}-{digest}"

    def _earlier(self, job: Job, settings: Settings) -> Trial | None:
        for number in range(1, job.attempt):
            attempt = Attempt(self._home(job) / f"attempt-{number}", number)
            if Ended.read(attempt.folder):
                trial = self._read(attempt, job, settings)
                if trial.state == "done" or trial.cause in MEMORY_CAUSES:
                    return trial
        return None

    def _run(self, job: Job, settings: Settings) -> Trial:
        self._stop_if_told()
        began = time.time()
        if began + self.longest_s > self.holder.since + self.job.resources.time_s:
            raise _SearchEndedError("time-limit")
        attempt = Attempt(self._home(job) / f"attempt-{job.attempt}", job.attempt)
        attempt.folder.mkdir(parents=True)
        write_atomic(attempt.folder / JOB, stored_json(job))
        shown = ", ".join(f"{key}={redact(value, key)}" for key, value in settings.items())
        title = f"trial {len(self.trials) + 1}: {shown}"
        report_progress(self.folder, title)
        with (self.folder / LAUNCH_LOG).open("a", encoding="utf-8") as log:
            print(f"{title}; its logs are in {attempt.folder}", file=log)
        allocation = replace(self.holder.allocation, shared=True)
        conduct(attempt.folder, allocation, began, lambda: self.holder.told_to_stop() is not None)
        self.longest_s = max(self.longest_s, time.time() - began)
        trial = self._read(attempt, job, settings)
        if trial.state == "failed":
            self._stop_if_told()
        return trial

    def _read(self, attempt: Attempt, job: Job, settings: Settings) -> Trial:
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

    def _stop_if_told(self) -> None:
        if reason := self.holder.told_to_stop():
            raise _SearchEndedError(reason)

    def _fail_as(self, trial: Trial) -> NoReturn:
        """End the job with a trial's records as its own, so that it gets the same diagnosis."""
        source = self.campaign / trial.folder
        if not (trial.folder and (ended := Ended.read(source))):
            raise HpcbenchError(trial.detail)
        for pattern in ("node-*", "error-*.json", LAUNCH_LOG, RESULT):
            for path in source.glob(pattern):
                with suppress(OSError):
                    shutil.copy(path, self.folder)
        raise _SearchEndedError(ended.stopped, ended.status or 1, ended.message)

    def _write_log(self, *, complete: bool) -> None:
        log = TrialLog(trials=self.trials, complete=complete)
        write_atomic(self.folder / TrialLog.FILE, log.model_dump_json())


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
