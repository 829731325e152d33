"""Where an attempt stands if its folder was copied, moved or purged under its job."""

from pathlib import Path

from hpcbench.campaign.tracking.evidence import Slot
from hpcbench.campaign.tracking.state import Observation, Standing
from hpcbench.errors import InputError
from hpcbench.store.folder import Attempt
from hpcbench.store.job import JOB
from hpcbench.store.submissions import LOCAL, UNKNOWN_JOB

_ENDED_BY_ITSELF = ("FAILED", "COMPLETED")


def allow_for_folder(now: Standing, attempt: Attempt, slot: Slot, seen: Observation) -> Standing:
    """`now`, unless the job writes elsewhere or lacks a file that it needs."""
    if seen.ended:
        return now
    home = slot.submission.moved_from
    if original := slot.submission.original:
        there = Attempt(original / attempt.folder.relative_to(slot.campaign.folder), attempt.number)
        if now.state in ("pending", "running", "unknown") or there.valid_result():
            detail = f"this folder is a copy; the job belongs to {original}"
            return Standing("unknown", detail, stuck=True)
    elif home and now.state in ("pending", "running"):
        advice = "move it back, or cancel and resubmit"
        return Standing(now.state, f"the folder was moved from {home}; {advice}", stuck=True)
    if now.state == "pending" and (name := _missing_input(attempt, slot)):
        return Standing("pending", f"{name} is missing, so its job will fail; cancel and resubmit")
    # There is no waiting for files that were written elsewhere.
    is_over = now.state == "ended" or (now.state == "unknown" and home and seen.row)
    if not is_over or seen.cancelled or (seen.row and seen.row.state not in _ENDED_BY_ITSELF):
        return now
    try:
        attempt.job()
    except InputError:
        return Standing("lost", f"{attempt.folder / JOB} is missing or damaged")
    if home and (seen.started or not seen.job_began):
        return Standing("lost", f"its job wrote to {home}, where this folder was before")
    if not seen.started and (name := _missing_input(attempt, slot)):
        return Standing("lost", f"{name} is missing")
    return now


def _missing_input(attempt: Attempt, slot: Slot) -> str:
    """The name of a file that the job reads before it starts the attempt, if it is gone."""
    if not _has_content(attempt.folder / JOB):
        return f"its {JOB}"
    if slot.job_id not in (LOCAL, UNKNOWN_JOB) and not _has_content(
        slot.submission.task_file(slot.job_id)
    ):
        return f"its pickle in {slot.submission.folder}"
    return ""


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
