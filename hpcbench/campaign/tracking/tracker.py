"""Every run's state, from its files, one call of squeue and at most one of sacct."""

import time
from bisect import insort
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hpcbench.campaign.tracking.diagnosis import diagnose
from hpcbench.campaign.tracking.displacement import allow_for_folder
from hpcbench.campaign.tracking.evidence import Slot, find_slots, gather, last_activity
from hpcbench.campaign.tracking.observer import Scheduler, is_live
from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.campaign.tracking.state import Observation, Standing, decide
from hpcbench.errors import InputError
from hpcbench.files import write_once
from hpcbench.redaction import redact_text
from hpcbench.slurm import queue
from hpcbench.slurm.client import on_cluster
from hpcbench.spec.run import Run
from hpcbench.store.attempt_files import CANCELLED, Ended, Started
from hpcbench.store.folder import UNFINISHED, VERDICT, Attempt, Campaign, counted_attempt
from hpcbench.store.job import describe_progress
from hpcbench.store.submissions import (
    LOCAL,
    RELEASED,
    UNKNOWN_JOB,
    AttemptId,
    Submission,
    read_submissions,
    recovered_submission,
)
from hpcbench.store.verdict import State, Verdict

_LONGEST_S = 10 * 365 * 86400


def read_status(campaign: Campaign) -> Status:
    """The state of every run. Verdicts are kept in the folder, where it can be written."""
    # The order matters. A job on record before squeue is asked is in its answer unless it has
    # ended, and a result that is still missing after that answer was not written in between.
    attempts = {run.id: campaign.attempts(run.id) for run in campaign.runs}
    submissions = read_submissions(campaign)
    slots = find_slots(campaign, submissions)
    if lost := _named_submissions(attempts, slots.keys()) - submissions.keys():
        submissions |= {name: recovered_submission(campaign, name) for name in lost}
        slots = find_slots(campaign, submissions)
    # Attempts whose folder is gone, or was made just now.
    listed = {(run_id, each.number) for run_id, made in attempts.items() for each in made}
    for run_id, number in sorted(slots.keys() - listed):
        if run_id in attempts:
            insort(attempts[run_id], campaign.attempt(run_id, number), key=lambda each: each.number)
    readers = {
        (run.id, each.number): _Reader(campaign, run, each, slots.get((run.id, each.number)))
        for run in campaign.runs
        for each in attempts[run.id]
    }
    found = {key: status for key, reader in readers.items() if (status := reader.settled())}
    unsettled = {key: reader for key, reader in readers.items() if key not in found}
    # A program may go on after its result is written, and spend until its time limit.
    going_on = {key: readers[key] for key in found if readers[key].lacks_its_end}
    with on_cluster(campaign.spec.slurm.cluster):
        scheduler = Scheduler([each.slot for each in (unsettled | going_on).values() if each.slot])
        for key, each in going_on.items():
            if each.slot and is_live(scheduler.observe(each.slot).queued):
                found[key] = each.with_hours_left(found[key])
        for key, each in unsettled.items():
            slot = each.slot
            found[key] = each.observed(slot, scheduler) if slot else each.without_job(submissions)
    reserved = sum(
        each.max_gpu_hours(campaign.spec.slurm)
        for each in submissions.values()
        if each.outcome is None or any(m not in found for e in each.outcome.elements for m in e)
    )
    runs = [_overall(run, attempts[run.id], found) for run in campaign.runs]
    return Status(campaign, runs, submissions, reserved)


def pauses() -> Iterator[float]:
    """Seconds between questions to SLURM: a tenth of the time waited so far, from 2 to 60."""
    waited = 0.0
    while True:
        waited += (pause := min(max(waited / 10, 2), 60))
        yield pause


def _named_submissions(
    attempts: dict[str, list[Attempt]], placed: Collection[AttemptId]
) -> set[str]:
    """The submissions named by those open attempts that no outcome lists."""
    names = set()
    for run_id, made in attempts.items():
        for attempt in made:
            if (run_id, attempt.number) not in placed and not attempt.verdict():
                with suppress(InputError):
                    names.add("" if attempt.valid_result() else attempt.job().submission)
    return names - {""}


@dataclass(slots=True)
class _Reader:
    """Finds the status of one attempt."""

    campaign: Campaign
    run: Run
    attempt: Attempt
    slot: Slot | None
    lacks_its_end: bool = False
    """Whether it has a result, and no record that its processes are gone."""

    @property
    def _job_id(self) -> str | None:
        return self.slot.slurm_id if self.slot and self.slot.job_id != UNKNOWN_JOB else None

    @property
    def _held_gpus(self) -> int:
        return self.slot.submission.held_gpus(self.campaign.spec.slurm) if self.slot else 0

    def settled(self) -> RunStatus | None:
        """Its status, if it has a valid result or a verdict."""
        if result := self.attempt.valid_result():
            warnings = tuple(warning.message for warning in result.warnings)
            ended = Ended.read(self.attempt.folder)
            self.lacks_its_end = ended is None
            return self._status("done", self._elapsed_s(ended), warnings=warnings)
        verdict = self.attempt.verdict()
        return self._from_verdict(verdict) if verdict else None

    def without_job(self, submissions: dict[str, Submission]) -> RunStatus:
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
            return self._keep(Verdict(state="cancelled", detail="it had not started"))
        return self._keep(Verdict(state="unsubmitted", detail=submission.outcome.reason))

    def observed(self, slot: Slot, scheduler: Scheduler) -> RunStatus:
        attempt, seen = self.attempt, scheduler.observe(slot)
        waiting = seen.queued is not None and seen.queued.state in queue.PENDING and not slot.shared
        waiting = waiting and not (attempt.folder / Ended.FILE).exists()  # or it was requeued
        if not waiting:
            seen = self._with_files(seen, slot)
        invalid = damaged = ""
        try:
            if not waiting and (result := attempt.result()):
                if not result.invalid and (done := self.settled()):
                    return done
                invalid = "; ".join(f.message for f in result.invalid if f.check != UNFINISHED)
                if seen.ended and not invalid:
                    stop = {"status": 1, "stopped": "signal"}
                    seen = replace(seen, ended=seen.ended.model_copy(update=stop))
        except InputError as error:
            if isinstance(error.__context__, OSError):
                return self._status("unknown", detail=str(error))
            damaged = str(error).removeprefix(f"{attempt.folder}/")
        seen = replace(seen, has_result=bool(invalid or damaged))
        standing = allow_for_folder(decide(seen), attempt, slot, seen)
        if standing.state == "pending" and scheduler.is_over_a_limit(
            slot, attempt, standing.detail
        ):
            standing = replace(standing, stuck=True)
        if standing.state in ("pending", "running", "unknown"):
            return self._live(slot, seen, standing)
        if standing.state == "ended":
            verdict = diagnose(gather(attempt, slot, seen, invalid, damaged))
        elif standing.state == "lost":
            verdict = Verdict(state="failed", cause="lost", detail=standing.detail)
        else:
            verdict = Verdict(state=standing.state, detail=standing.detail)
        elapsed_s = self._elapsed_s(seen.ended)
        if seen.row and not (slot.shared or seen.forgotten):
            # SLURM's time for a requeued job is only that since its last start.
            elapsed_s = max(seen.row.elapsed_s, elapsed_s if seen.ended else 0)
        facts = {
            "job_id": self._job_id,
            "detail": redact_text(verdict.detail, self.campaign.spec.model_dump(mode="json")),
            "elapsed_s": elapsed_s,
            "memory_mb": seen.started and seen.started.memory_mb,
        }
        return self._keep(verdict.model_copy(update=facts))

    def _with_files(self, seen: Observation, slot: Slot) -> Observation:
        attempt = self.attempt
        started = Started.read(attempt.folder)
        ended = Ended.read(attempt.folder)
        if ended and not started:  # that record is lost
            started = Started(time=ended.time - ended.elapsed_s, hosts=())
        seen = replace(
            seen,
            started=started,
            ended=ended,
            cancelled=(attempt.folder / CANCELLED).exists(),
            shared=slot.shared,
            # A local runner's files prove its attempt's end on any machine.
            queue_problem="" if ended and slot.job_id == LOCAL else seen.queue_problem,
        )
        if is_live(seen.queued) and not ended:
            return seen
        end = ended.time if ended else (seen.row and seen.row.ended) or last_activity(attempt, slot)
        others_started = slot.job_id == LOCAL or (slot.shared and slot.any_started)
        return replace(
            seen,
            others_started=others_started,
            job_began=bool(started) or others_started or slot.batch_log.exists(),
            quiet_s=time.time() - end,
        )

    def _live(self, slot: Slot, seen: Observation, now: Standing) -> RunStatus:
        state, detail, stuck, elapsed_s = now.state, now.detail, now.stuck, 0.0
        assert state in ("pending", "running", "unknown")
        if state == "running":
            if seen.started and slot.shared:
                elapsed_s = time.time() - seen.started.time
            elif seen.queued:
                elapsed_s = seen.queued.elapsed_s
            detail = detail or describe_progress(self.attempt.folder)
        moved_from = slot.submission.moved_from if stuck else None
        left_held = False
        if detail == "JobHeldUser" and not (slot.submission.folder / RELEASED).exists():
            left_held = stuck = slot.submission.is_abandoned()
            detail = "held, since its submit was interrupted" if stuck else "being submitted"
        facts = {"detail": detail, "stuck": stuck, "left_held": left_held, "moved_from": moved_from}
        return self.with_hours_left(self._status(state, elapsed_s, **facts))

    def with_hours_left(self, status: RunStatus) -> RunStatus:
        """The status of an attempt that may go on to its time limit."""
        if not (self.slot and (shape := self.slot.submission.intent.resources)):
            return status
        worst = self._held_gpus * shape.time_s / 3600 / len(self.slot.members)
        return replace(
            status, gpu_hours_left=max(0, worst - status.gpu_hours - status.idle_gpu_hours)
        )

    def _elapsed_s(self, ended: Ended | None) -> float:
        """Without a record of its end, the time until the last file that it wrote."""
        if ended:
            return ended.elapsed_s
        started, slot = Started.read(self.attempt.folder), self.slot
        return max(0, last_activity(self.attempt, slot) - started.time) if started and slot else 0

    def _keep(self, verdict: Verdict) -> RunStatus:
        """Record the verdict, unless another command reached one first."""
        with suppress(OSError):
            self.attempt.folder.mkdir(parents=True, exist_ok=True)
            if not write_once(self.attempt.folder / VERDICT, verdict.model_dump_json(), sync=False):
                verdict = self.attempt.verdict() or verdict
        return self._from_verdict(verdict)

    def _from_verdict(self, verdict: Verdict) -> RunStatus:
        log = self.campaign.folder / verdict.log if verdict.log else None
        facts = {"cause": verdict.cause, "detail": verdict.detail, "log": log, "verdict": verdict}
        return self._status(verdict.state, verdict.elapsed_s or 0, **facts)

    def _status(self, state: State, elapsed_s: float = 0, **rest: Any) -> RunStatus:
        # A clock that was set back, or a damaged record, must not give hours back to the budget.
        slot, elapsed_s = self.slot, elapsed_s if 0 < elapsed_s < _LONGEST_S else 0
        gpus = slot.gpus(self.run) if slot else self.run.gpus
        return RunStatus(
            self.run,
            state,
            attempt=self.attempt.number,
            job_id=self._job_id,
            gpu_hours=gpus * elapsed_s / 3600,
            idle_gpu_hours=max(0, self._held_gpus - gpus) * elapsed_s / 3600,
            tries=int(state != "unsubmitted"),
            slot=slot,
            **rest,
        )


def _overall(run: Run, made: list[Attempt], found: dict[AttemptId, RunStatus]) -> RunStatus:
    attempts = [found[run.id, attempt.number] for attempt in made]
    if len(attempts) < 2:
        return attempts[0] if attempts else RunStatus(run)
    counts = counted_attempt(made)
    return replace(
        found[run.id, counts[0].number] if counts else attempts[-1],
        gpu_hours=sum(each.gpu_hours for each in attempts),
        idle_gpu_hours=sum(each.idle_gpu_hours for each in attempts),
        gpu_hours_left=sum(each.gpu_hours_left for each in attempts),
        tries=sum(each.tries for each in attempts),
    )
