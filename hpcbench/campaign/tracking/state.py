"""Where an attempt without a valid result stands: a pure function of what can be observed."""

import re
from dataclasses import dataclass
from typing import Literal

from hpcbench.campaign.tracking.diagnosis import DISK_FULL_CODE, NO_LOG_CODE
from hpcbench.slurm import queue
from hpcbench.slurm.queue import QueueRow
from hpcbench.store.attempt_files import Ended, Started

GRACE_S = 90
"""How long a shared file system may take to show the files of a job that has ended."""

_NEVER_CLEARS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config|Inactive)|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|(QOS|Assoc)(Min|Max\w+Per(Job|Node))"
    r"|JobHeld|JobHoldMaxRequeue|requeued held|ReservationDeleted|MaxMemPerLimit"
)


@dataclass(frozen=True)
class Observation:
    """What the scheduler and the attempt's folder show."""

    queued: QueueRow | None = None
    accounted: QueueRow | None = None
    queue_problem: str = ""
    """Why squeue's silence about the job proves nothing."""
    accounts_problem: str = ""
    left_its_array: bool = False
    """Whether SLURM knows its array but not this element, which is all that cancelling a pending
    element leaves."""
    started: Started | None = None
    ended: Ended | None = None
    cancelled: bool = False
    shared: bool = False
    """Whether its job runs other attempts too."""
    job_began: bool = False
    """Whether the job has left any file: its batch log, or any attempt's start."""
    others_started: bool = False
    has_result: bool = False
    """Whether there is a result file, which must then be invalid or damaged."""
    quiet_s: float = float("inf")
    """The time since the job ended or, if that is not known, since its last sign of life."""

    @property
    def final_row(self) -> QueueRow | None:
        """The job's end, from whichever of squeue and sacct knows it."""
        for row in (self.queued, self.accounted):
            if row and row.state in queue.ENDED:
                return row
        return None

    @property
    def ended_by_itself(self) -> bool:
        """Whether the attempt is over, and not because its job was told to stop."""
        return self.ended is not None and self.ended.stopped != "signal"

    @property
    def forgotten(self) -> bool:
        """Whether the controller lost the job, as it does when it starts without its saved state.

        The accounts then show it live for ever, or cancelled by nobody.
        """
        if self.queued or self.left_its_array:
            return False
        if self.accounted:
            still_listed_as_live = self.accounted.state not in queue.ENDED
            cancelled_by_nobody = self.accounted.state == "CANCELLED" and not self.accounted.by_user
            return still_listed_as_live or cancelled_by_nobody
        return not (self.started or self.job_began or self.accounts_problem)


@dataclass(frozen=True)
class AttemptState:
    """`ended` leaves it to the diagnosis whether the attempt failed or was cancelled."""

    state: Literal["pending", "running", "unknown", "unsubmitted", "cancelled", "lost", "ended"]
    detail: str = ""
    stuck: bool = False
    """Pending for a reason that waiting will not clear."""


_ENDED = AttemptState("ended")
_CANCELLED_BEFORE_START = AttemptState("cancelled", "it had not started")
_FORGOTTEN = AttemptState("lost", "SLURM no longer knows the job, and has no record of a cancel")


def decide(seen: Observation) -> AttemptState:
    """Never says that an attempt is over while its job could still run, or still show a result."""
    if seen.queue_problem:
        return AttemptState("unknown", seen.queue_problem)
    if seen.queued and seen.queued.state not in queue.ENDED:
        return _while_queued(seen, seen.queued)
    if seen.forgotten and not (seen.cancelled or seen.ended_by_itself):
        if seen.started and not seen.ended:  # it may have finished on its nodes all the same
            return _once_files_have_appeared(seen, _FORGOTTEN)
        return _FORGOTTEN
    if seen.ended:
        return _with_end_record(seen, seen.ended)
    return _without_end_record(seen)


def _while_queued(seen: Observation, row: QueueRow) -> AttemptState:
    """For an attempt whose job is pending or running."""
    if seen.ended:
        job_moved_on = seen.shared and seen.ended_by_itself
        job_was_requeued = row.state in queue.PENDING  # it will not run this attempt again
        if job_moved_on or job_was_requeued:
            return _with_end_record(seen, seen.ended)
    awaits_its_turn = seen.shared and not seen.started
    if awaits_its_turn and seen.cancelled:
        return _CANCELLED_BEFORE_START
    if row.state in queue.PENDING:
        reason = "" if row.reason == "None" else row.reason
        return AttemptState("pending", reason, stuck=bool(_NEVER_CLEARS.search(reason)))
    if row.state not in queue.RUNNING:
        return AttemptState("unknown", f"SLURM's state is {row.state}")
    if awaits_its_turn:
        return AttemptState("pending", "waiting for its turn")
    if row.state == "RUNNING":
        return AttemptState("running")
    return AttemptState("running", row.state.lower())


def _with_end_record(seen: Observation, ended: Ended) -> AttemptState:
    """For an attempt that left `ended.json`."""
    if ended.status == 0 and not seen.has_result:
        return _once_files_have_appeared(seen, _ENDED)
    return _ENDED


def _without_end_record(seen: Observation) -> AttemptState:
    """For an attempt whose job is over, and that left no `ended.json`."""
    row = seen.final_row
    if row is None and seen.accounts_problem and not seen.cancelled:
        return AttemptState("unknown", seen.accounts_problem)
    if not seen.started:
        if seen.cancelled or _slurm_shows_a_cancel(seen):
            return _CANCELLED_BEFORE_START
        if seen.others_started:
            return AttemptState("unsubmitted", "its job ended before its turn came")
    if seen.cancelled or (row and _explains_the_end(row, job_began=seen.job_began)):
        return _ENDED
    return _once_files_have_appeared(seen, _ENDED)


def _slurm_shows_a_cancel(seen: Observation) -> bool:
    if seen.final_row:
        return seen.final_row.state == "CANCELLED"
    return seen.left_its_array and not seen.job_began


def _explains_the_end(row: QueueRow, *, job_began: bool) -> bool:
    """Whether the job's end can be diagnosed now, without files that may be yet to appear."""
    if row.exit_code in (DISK_FULL_CODE, NO_LOG_CODE):
        return True
    if row.state == "FAILED":
        return job_began  # the reason is in its log
    return row.state != "COMPLETED"


def _once_files_have_appeared(seen: Observation, then: AttemptState) -> AttemptState:
    if seen.quiet_s < GRACE_S:
        return AttemptState("unknown", "the job has just ended; waiting for its files to appear")
    return then
