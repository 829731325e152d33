"""Runs a search inside one job. Each trial is an attempt of its own, in fresh processes."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn, cast

from hpcbench.atomic_files import write_atomic, write_once
from hpcbench.campaign.tuning.search import best_trial, needs_second_try, says_nothing, search
from hpcbench.campaign.tuning.trial_records import TrialRecords
from hpcbench.campaign.tuning.tuned_spec import write_tuned_spec
from hpcbench.errors import HpcbenchError
from hpcbench.launch.attempt import Ending, RunningAttempt
from hpcbench.launch.conductor import conduct
from hpcbench.probe.progress import report_progress
from hpcbench.redaction import redact
from hpcbench.store.attempt_files import LAUNCH_LOG, Ended, StopReason
from hpcbench.store.job import JOB, RESULT
from hpcbench.store.privacy import access_mode
from hpcbench.store.stored import stored_json
from hpcbench.store.tuning_files import MICRO_BATCH, Settings, Trial, TrialLog, TuningPlan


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
        self.records = TrialRecords(self.campaign, plan, self.job)
        self.trials: list[Trial] = []
        self.longest_s = 0.0

    def measure(self, settings: Settings) -> Trial:
        """The trial of these settings: from an earlier attempt if that one settled it."""
        trial = self.records.recorded(settings)
        if trial is None:
            trial = self._run(settings, again=False)
            if needs_second_try(trial, self.trials):
                trial = self._run(settings, again=True)
        self.trials.append(trial)
        self._write_log(complete=False)
        self._stop_if_told()
        if says_nothing(trial, self.trials):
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
        self._write_log(complete=True)
        # Read only now, so that a `tune` with an edited spec is either seen here, or sees the log.
        plan = TuningPlan.read(self.campaign) or self.plan
        write_tuned_spec(self.campaign, plan, self.job, best.settings)
        result = self.campaign / best.folder / RESULT
        write_once(self.folder / RESULT, result.read_bytes(), mode=access_mode(self.job) & 0o666)

    def _run(self, settings: Settings, *, again: bool) -> Trial:
        self._stop_if_told()
        began = time.time()
        if began + self.longest_s > self.holder.since + self.job.resources.time_s:
            raise _SearchEndedError("time-limit")
        job = self.records.job_for(settings)
        attempt = self.records.new_attempt(job, again=again)
        attempt.folder.mkdir(parents=True)
        write_atomic(attempt.folder / JOB, stored_json(job), mode=access_mode(job) & 0o666)
        shown = ", ".join(f"{key}={redact(value, key)}" for key, value in settings.items())
        title = f"trial {len(self.trials) + 1}{', again' if again else ''}: {shown}"
        report_progress(self.folder, title)
        with (self.folder / LAUNCH_LOG).open("a", encoding="utf-8") as log:
            print(f"{title}; its logs are in {attempt.folder}", file=log)
        allocation = replace(self.holder.allocation, shared=True)
        conduct(attempt.folder, allocation, began, lambda: self.holder.told_to_stop() is not None)
        self.longest_s = max(self.longest_s, time.time() - began)
        trial = self.records.read(attempt, job, settings)
        if trial.state == "failed":
            self._stop_if_told()
        return trial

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
