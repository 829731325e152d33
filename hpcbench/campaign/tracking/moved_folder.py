"""The state of an attempt whose folder was copied, moved or purged under its job."""

from pathlib import Path

from hpcbench.campaign.tracking.evidence import Slot
from hpcbench.campaign.tracking.state import AttemptState, Observation
from hpcbench.errors import InputError
from hpcbench.store.folder import Attempt
from hpcbench.store.job import JOB
from hpcbench.store.submissions import LOCAL, UNKNOWN_JOB

_EXITED = ("FAILED", "COMPLETED")
"""The states of a job that SLURM did not stop."""


def adjust_for_moved_folder(
    now: AttemptState, attempt: Attempt, slot: Slot, seen: Observation
) -> AttemptState:
    """`now`, unless the job writes elsewhere or lacks a file that it needs."""
    if seen.ended:  # it finished in this folder
        return now
    moved_from, original = slot.submission.moved_from, slot.submission.original
    if original:
        there = Attempt(original / attempt.folder.relative_to(slot.campaign.folder), attempt.number)
        if now.state in ("pending", "running", "unknown") or there.valid_result():
            detail = f"this folder is a copy; the job belongs to {original}"
            return AttemptState("unknown", detail, stuck=True)
    elif moved_from and now.state in ("pending", "running"):
        detail = f"the folder was moved from {moved_from}; move it back, or cancel and resubmit"
        return AttemptState(now.state, detail, stuck=True)

    if now.state == "pending":
        missing = _missing_input(attempt, slot)
        if missing:
            detail = f"{missing} is missing, so its job will fail; cancel and resubmit"
            return AttemptState("pending", detail)
    elif _has_exited(now, slot, seen):
        reason = _why_lost(attempt, slot, seen)
        if reason:
            return AttemptState("lost", reason)
    return now


def _has_exited(now: AttemptState, slot: Slot, seen: Observation) -> bool:
    """Whether the job is over, and neither the user nor SLURM stopped it."""
    row = seen.final_row
    if seen.cancelled or (row and row.state not in _EXITED):
        return False
    if now.state == "unknown":
        # There is no waiting for files that were written elsewhere.
        return bool(row and slot.submission.moved_from)
    return now.state == "ended"


def _why_lost(attempt: Attempt, slot: Slot, seen: Observation) -> str:
    """What about the folder kept a job from leaving a result in it; empty if nothing did."""
    try:
        attempt.job()
    except InputError:
        return f"{attempt.folder / JOB} is missing or damaged"
    moved_from = slot.submission.moved_from
    # A job that left its log here and never started the attempt had failed before the move.
    if moved_from and (seen.started or not seen.job_began):
        return f"its job ended, since this folder was moved from {moved_from}"
    if not seen.started:
        missing = _missing_input(attempt, slot)
        if missing:
            return f"{missing} is missing"
    return ""


def _missing_input(attempt: Attempt, slot: Slot) -> str:
    """The name of a file that the job reads before it starts the attempt, if it is gone."""
    if not _has_content(attempt.folder / JOB):
        return f"its {JOB}"
    needs_pickle = slot.job_id not in (LOCAL, UNKNOWN_JOB)
    if needs_pickle and not _has_content(slot.submission.task_file(slot.job_id)):
        return f"its pickle in {slot.submission.folder}"
    return ""


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False
    except OSError:  # a file that cannot be looked at from here may well be there
        return True
