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
    def row(self) -> QueueRow | None:
        """The job's end, from whichever of squeue and sacct knows it."""
        known = (self.queued, self.accounted)
        return next((row for row in known if row and row.state in queue.ENDED), None)

    @property
    def forgotten(self) -> bool:
        """Whether the controller lost the job, as it does when it starts without its saved state.

        The accounts then show it live for ever, or cancelled by nobody.
        """
        if self.queued or self.left_its_array:
            return False
        if row := self.accounted:
            return row.state not in queue.ENDED or (row.state == "CANCELLED" and not row.by_user)
        return not (self.started or self.job_began or self.accounts_problem)


@dataclass(frozen=True)
class Standing:
    """`ended` leaves it to the diagnosis whether the attempt failed or was cancelled."""

    state: Literal["pending", "running", "unknown", "unsubmitted", "cancelled", "lost", "ended"]
    detail: str = ""
    stuck: bool = False
    """Pending for a reason that waiting will not clear."""


def decide(seen: Observation) -> Standing:
    """Never says that an attempt is over while its job could still run, or still show a result."""
    if seen.queue_problem:
        return Standing("unknown", seen.queue_problem)
    if seen.queued and seen.queued.state not in queue.ENDED:
        return _while_queued(seen, seen.queued)
    row = seen.row
    ended_by_itself = seen.ended and seen.ended.stopped != "signal"
    if seen.forgotten and not (seen.cancelled or ended_by_itself):
        lost = Standing("lost", "SLURM no longer knows the job, and has no record of a cancel")
        return _unless_files_may_lag(seen, lost) if seen.started and not seen.ended else lost
    if seen.ended:
        return _after_its_end(seen, seen.ended)
    if row is None and seen.accounts_problem and not seen.cancelled:
        return Standing("unknown", seen.accounts_problem)
    state = row.state if row else ""
    left = seen.left_its_array and not (row or seen.job_began)
    if not seen.started and (seen.cancelled or state == "CANCELLED" or left):
        return Standing("cancelled", "it had not started")
    if not seen.started and seen.others_started:
        return Standing("unsubmitted", "its job ended before its turn came")
    is_explained = state not in ("", "COMPLETED", "FAILED") or (
        state == "FAILED" and seen.job_began
    )
    if is_explained or seen.cancelled or (row and row.exit_code in (DISK_FULL_CODE, NO_LOG_CODE)):
        return Standing("ended")
    return _unless_files_may_lag(seen)


def _while_queued(seen: Observation, row: QueueRow) -> Standing:
    if seen.shared and seen.ended and seen.ended.stopped != "signal":
        return _after_its_end(seen, seen.ended)
    if seen.ended and row.state in queue.PENDING:  # requeued; it will not run this attempt again
        return _after_its_end(seen, seen.ended)
    if seen.shared and seen.cancelled and not seen.started:
        return Standing("cancelled", "it had not started")
    if row.state in queue.PENDING:
        reason = "" if row.reason == "None" else row.reason
        return Standing("pending", reason, stuck=bool(_NEVER_CLEARS.search(reason)))
    if row.state not in queue.RUNNING:
        return Standing("unknown", f"SLURM's state is {row.state}")
    if seen.shared and not seen.started:
        return Standing("pending", "waiting for its turn")
    return Standing("running", "" if row.state == "RUNNING" else row.state.lower())


def _after_its_end(seen: Observation, ended: Ended) -> Standing:
    expects_result = ended.status == 0 and not seen.has_result
    return _unless_files_may_lag(seen) if expects_result else Standing("ended")


def _unless_files_may_lag(seen: Observation, then: Standing | None = None) -> Standing:
    if seen.quiet_s < GRACE_S:
        return Standing("unknown", "the job has just ended; waiting for its files to appear")
    return then or Standing("ended")
