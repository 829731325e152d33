"""One attempt's status, from its files and what SLURM says of its job."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hpcbench.atomic_files import write_once
from hpcbench.campaign.tracking.diagnosis import diagnose
from hpcbench.campaign.tracking.evidence import Slot, gather, last_activity
from hpcbench.campaign.tracking.moved_folder import adjust_for_moved_folder
from hpcbench.campaign.tracking.observer import Scheduler, is_live
from hpcbench.campaign.tracking.run_status import RunStatus
from hpcbench.campaign.tracking.state import AttemptState, Observation, decide
from hpcbench.errors import InputError
from hpcbench.redaction import redact_text
from hpcbench.slurm import queue
from hpcbench.spec.run import Run
from hpcbench.store.attempt_files import CANCELLED, Ended, Started
from hpcbench.store.folder import UNFINISHED, VERDICT, Attempt, Campaign, FolderGoneError
from hpcbench.store.job import describe_progress
from hpcbench.store.submissions import (
    LOCAL,
    RELEASED,
    UNKNOWN_JOB,
    Submission,
)
from hpcbench.store.verdict import State, Verdict

_LONGEST_S = 10 * 365 * 86400
_SET_UP_HANGS = (
    "its job used all of its time before the run began; look in slurm.setup and slurm.modules for "
    "a step that hangs, or add --set slurm.time=TIME"
)


@dataclass(slots=True)
class AttemptReader:
    """Finds the status of one attempt."""

    campaign: Campaign
    run: Run
    attempt: Attempt
    slot: Slot | None
    may_go_on: bool = False
    """Whether it has a result, and no record that its processes are gone."""

    @property
    def _job_id(self) -> str | None:
        if self.slot is None or self.slot.job_id == UNKNOWN_JOB:
            return None
        return self.slot.slurm_id

    @property
    def _held_gpus(self) -> int:
        return self.slot.submission.held_gpus(self.campaign.spec.slurm) if self.slot else 0

    def final_status(self) -> RunStatus | None:
        """Its status, if it has a valid result or a verdict."""
        result = self.attempt.valid_result()
        if result:
            warnings = tuple(str(warning) for warning in result.warnings)
            ended = Ended.read(self.attempt.folder)
            self.may_go_on = ended is None
            return self._status("done", self._elapsed_s(ended), warnings=warnings)
        verdict = self.attempt.verdict()
        if verdict:
            return self._from_verdict(verdict)
        return None

    def status_without_job(self, submissions: dict[str, Submission]) -> RunStatus:
        """For an attempt that no submission's outcome lists."""
        try:
            submission = submissions.get(self.attempt.job().submission)
        except InputError as error:
            if all(each.outcome and each.job_id != UNKNOWN_JOB for each in submissions.values()):
                return self._status("unsubmitted", detail=str(error))  # no job holds it
            return self._status("unknown", detail=str(error))
        if submission is None:
            return self._status("unknown", detail="its submission is not on record")
        if submission.outcome is None:
            return self._status("pending", detail="being submitted")
        if (self.attempt.folder / CANCELLED).exists():
            return self._record(Verdict(state="cancelled", detail="it had not started"))
        return self._record(Verdict(state="unsubmitted", detail=submission.outcome.reason))

    def status_in_job(self, slot: Slot, scheduler: Scheduler) -> RunStatus:
        """For an attempt that was given to a job, and had no result or verdict a moment ago."""
        seen = scheduler.observe(slot)
        invalid = damaged = ""
        if not self._has_yet_to_start(slot, seen):
            seen = self._with_files(seen, slot)
            try:
                result = self.attempt.result()
            except InputError as error:
                if isinstance(error.__context__, OSError):  # it may be readable another time
                    return self._status("unknown", detail=str(error))
                result = None
                damaged = str(error).removeprefix(f"{self.attempt.folder}/")
            if result and not result.invalid:  # it finished while SLURM was being asked
                done = self.final_status()
                if done:
                    return done
            if result:
                invalid = "; ".join(str(f) for f in result.invalid if f.check != UNFINISHED)
                if seen.ended and not invalid:
                    # Its only fault is that it was cut short, whatever the program exited with.
                    stopped = seen.ended.model_copy(update={"status": 1, "stopped": "signal"})
                    seen = replace(seen, ended=stopped)
            seen = replace(seen, has_result=bool(invalid or damaged))

        now = adjust_for_moved_folder(decide(seen), self.attempt, slot, seen)
        if now.state == "pending" and scheduler.is_over_a_limit(slot, self.attempt, now.detail):
            now = replace(now, stuck=True)
        if now.state in ("pending", "running", "unknown"):
            return self._live(slot, seen, now)
        if now.state == "ended":
            verdict = diagnose(gather(self.attempt, slot, seen, invalid, damaged))
            if verdict.cause == "time-limit" and not seen.started:
                verdict = verdict.model_copy(update={"advice": _SET_UP_HANGS})
        elif now.state == "lost":
            verdict = Verdict(state="failed", cause="lost", detail=now.detail)
        else:
            verdict = Verdict(state=now.state, detail=now.detail)
        return self._record(self._with_job_facts(verdict, slot, seen))

    def _has_yet_to_start(self, slot: Slot, seen: Observation) -> bool:
        """Whether its own job is pending, so that its folder need not be read."""
        if slot.shared or seen.queued is None or seen.queued.state not in queue.PENDING:
            return False
        was_requeued = (self.attempt.folder / Ended.FILE).exists()
        return not was_requeued

    def _with_job_facts(self, verdict: Verdict, slot: Slot, seen: Observation) -> Verdict:
        """The verdict as it is stored: with what the attempt used, and without credentials."""
        elapsed_s = self._elapsed_s(seen.ended)
        row = seen.final_row
        if row and not (slot.shared or seen.forgotten):
            # SLURM's time for a requeued job is only that since its last start.
            elapsed_s = max(row.elapsed_s, elapsed_s) if seen.ended else row.elapsed_s
        elif not (slot.shared or seen.started):  # it ended in its set-up
            elapsed_s = slot.submission.logged_time_s(slot.job_id)
        settings = self.campaign.spec.model_dump(mode="json")
        with suppress(InputError):  # its own job also holds what `resubmit --set` gave
            settings = self.attempt.job().model_dump(mode="json")
        facts = {
            "job_id": self._job_id,
            "detail": redact_text(verdict.detail, settings),
            "elapsed_s": elapsed_s,
            "memory_mb": seen.started.memory_mb if seen.started else None,
        }
        return verdict.model_copy(update=facts)

    def _with_files(self, seen: Observation, slot: Slot) -> Observation:
        """What SLURM showed, with what the attempt's folder shows."""
        folder = self.attempt.folder
        started = Started.read(folder)
        ended = Ended.read(folder)
        if ended and not started:  # that record is lost
            started = Started(time=ended.time - ended.elapsed_s, hosts=())
        cancelled = (folder / CANCELLED).exists()
        seen = replace(seen, started=started, ended=ended, cancelled=cancelled, shared=slot.shared)
        if ended and slot.job_id == LOCAL:
            # A local runner's files prove its attempt's end on any machine.
            seen = replace(seen, queue_problem="")
        if is_live(seen.queued) and not ended:
            return seen

        if ended:
            end_time = ended.time
        elif seen.final_row and seen.final_row.ended:
            end_time = seen.final_row.ended
        else:
            end_time = last_activity(self.attempt, slot)
        others_started = slot.job_id == LOCAL or (slot.shared and slot.any_started)
        return replace(
            seen,
            others_started=others_started,
            job_began=bool(started) or others_started or slot.batch_log.exists(),
            quiet_s=time.time() - end_time,
        )

    def _live(self, slot: Slot, seen: Observation, now: AttemptState) -> RunStatus:
        assert now.state in ("pending", "running", "unknown")
        detail = now.detail
        elapsed_s = 0.0
        if now.state == "running":
            if seen.started and slot.shared:  # the job's own time includes other attempts'
                elapsed_s = time.time() - seen.started.time
            elif seen.queued:
                elapsed_s = seen.queued.elapsed_s
            detail = detail or describe_progress(self.attempt.folder)
        stuck = now.stuck
        left_held = False
        # Every job is submitted held, and released once its id is on record.
        if detail == "JobHeldUser" and not (slot.submission.folder / RELEASED).exists():
            left_held = slot.submission.is_abandoned()
            stuck = left_held
            detail = "held, since its submit was interrupted" if left_held else "being submitted"
        status = self._status(
            now.state,
            elapsed_s,
            detail=detail,
            stuck=stuck,
            left_held=left_held,
            moved_from=slot.submission.moved_from if now.stuck else None,
        )
        return self.with_hours_left(status)

    def with_hours_left(self, status: RunStatus) -> RunStatus:
        """The status of an attempt that may go on to its time limit."""
        if self.slot is None:
            return status
        shape = self.slot.submission.intent.resources
        if shape is None:  # a local run
            return status
        worst_case = self._held_gpus * shape.time_s / 3600 / len(self.slot.members)
        left = worst_case - status.gpu_hours - status.idle_gpu_hours
        return replace(status, gpu_hours_left=max(0, left))

    def _elapsed_s(self, ended: Ended | None) -> float:
        """Without a record of its end, the time until the last file that it wrote."""
        if ended:
            return ended.elapsed_s
        started = Started.read(self.attempt.folder)
        if not (started and self.slot):
            return 0
        return max(0, last_activity(self.attempt, self.slot) - started.time)

    def _record(self, verdict: Verdict) -> RunStatus:
        """Record the verdict, unless another command reached one first."""
        if self._is_gone():
            raise FolderGoneError(self.campaign.folder)
        with suppress(OSError):
            self.attempt.folder.mkdir(parents=True, exist_ok=True)
            if not write_once(self.attempt.folder / VERDICT, verdict.model_dump_json(), sync=False):
                verdict = self.attempt.verdict() or verdict
        return self._from_verdict(verdict)

    def _is_gone(self) -> bool:
        """Whether the campaign has left its path while SLURM was being asked."""
        try:
            submission = self.attempt.job().submission
        except InputError:
            return not self.campaign.folder.exists()
        return self.slot is not None and submission not in ("", self.slot.submission.name)

    def _from_verdict(self, verdict: Verdict) -> RunStatus:
        return self._status(
            verdict.state,
            verdict.elapsed_s or 0,
            cause=verdict.cause,
            detail=verdict.detail,
            log=self.campaign.folder / verdict.log if verdict.log else None,
            verdict=verdict,
        )

    def _status(self, state: State, elapsed_s: float = 0, **rest: Any) -> RunStatus:
        # A clock that was set back, or a damaged record, must not give hours back to the budget.
        if not 0 < elapsed_s < _LONGEST_S:
            elapsed_s = 0
        gpus = self.slot.gpus(self.run) if self.slot else self.run.gpus
        return RunStatus(
            self.run,
            state,
            attempt=self.attempt.number,
            job_id=self._job_id,
            gpu_hours=gpus * elapsed_s / 3600,
            idle_gpu_hours=max(0, self._held_gpus - gpus) * elapsed_s / 3600,
            tries=int(state != "unsubmitted"),
            slot=self.slot,
            **rest,
        )
