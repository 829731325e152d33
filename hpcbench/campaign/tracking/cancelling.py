"""Ending a campaign's attempts, and no other job."""

import logging
from collections.abc import Collection
from contextlib import suppress

from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.campaign.tracking.tracker import read_status
from hpcbench.errors import HpcbenchError
from hpcbench.slurm import queue
from hpcbench.slurm.client import SlurmError
from hpcbench.store.attempt_files import CANCELLED, Ended
from hpcbench.store.cancellations import record_cancel
from hpcbench.store.folder import Campaign
from hpcbench.store.submissions import UNKNOWN_JOB, current_user, read_submissions
from hpcbench.store.verdict import LIVE
from hpcbench.text import counted, listing

logger = logging.getLogger(__name__)


def cancel_runs(campaign: Campaign, ids: Collection[str] | None) -> list[str]:
    """Cancel those of these runs that are live, or all with None, and return their ids."""
    cancelled: list[str] = []
    # SLURM may refuse to cancel a colleague's jobs, and then their `--wait` must go on too.
    if any(each.intent.user != current_user() for each in read_submissions(campaign).values()):
        cancelled += _end(read_status(campaign), ids)
    # A submitter looks for this record after it has recorded its job and before it releases it.
    # So either it sees the record, or the status below sees its job.
    try:
        record_cancel(campaign.folder, ids)
    except OSError as error:
        logger.warning(
            "The cancel cannot be recorded in %s (%s); stop any `--wait` on it yourself.",
            campaign.folder,
            error.strerror,
        )
    status = read_status(Campaign.open(campaign.folder))
    cancelled += _end(status, ids)
    if unknown := [each for each in _chosen(status, ids) if each.state == "unknown"]:
        raise HpcbenchError(
            f"{counted(len(unknown), 'run')} may still be alive, such as {unknown[0].run.id}: "
            f"{unknown[0].detail}"
        )
    return list(dict.fromkeys(cancelled))


def _chosen(status: Status, ids: Collection[str] | None) -> list[RunStatus]:
    return [each for each in status.runs if ids is None or each.run.id in ids]


def _end(status: Status, ids: Collection[str] | None) -> list[str]:
    chosen = _chosen(status, ids)
    live = [each for each in chosen if each.state in LIVE]
    job_ids, names = _jobs_to_end(status, ids, live)
    users = {each.intent.user for each in status.submissions.values()}
    if names:
        job_ids |= queue.live_jobs(queue.read_queue(users), names)
    # SLURM comes first. A job that is marked and still queued would take its allocation and exit.
    if job_ids:
        _stop_jobs(job_ids, users)
    for each in chosen:
        folder = status.campaign.attempt(each.run.id, each.attempt or 0).folder
        # A program may go on after its result is written.
        goes_on = each.state == "done" and not (folder / Ended.FILE).exists()
        if each.state in LIVE or goes_on or _is_unseen_local(each):
            # In a job that goes on for other runs, only this file stops the attempt.
            is_needed = each.state in LIVE and not _is_among(each, job_ids, names)
            with suppress(*(() if is_needed else (OSError,))):
                (folder / CANCELLED).touch()
    return [each.run.id for each in live]


def _stop_jobs(job_ids: set[str], users: set[str]) -> None:
    """The queue decides: scancel fails for a job that has just ended, and may refuse in silence."""
    said = ""
    try:
        queue.cancel_jobs(job_ids)
    except SlurmError as error:
        said = f"\n{error}"
    if left := sorted(queue.not_stopping(queue.read_queue(users), job_ids)):
        owners = listing(sorted(users))
        raise HpcbenchError(f"SLURM did not cancel {listing(left)}, submitted by {owners}{said}")


def _jobs_to_end(
    status: Status, ids: Collection[str] | None, live: list[RunStatus]
) -> tuple[set[str], set[str]]:
    """The ids of the jobs that no other run needs, and the names of those to find in the queue."""
    if ids is None:
        own = [s for s in status.submissions.values() if s.intent.resources and not s.original]
        for submission in own:
            if submission.outcome is None:
                submission.give_up("cancelled while it was being submitted")
        return set(), {submission.name for submission in own}

    def jobs(runs: list[RunStatus]) -> set[tuple[str, str]]:
        slots = (each.slot for each in runs if each.slot and each.slot.slurm_id)
        return {(slot.submission.name, slot.job_id) for slot in slots}

    others = [each for each in status.runs if each.state in LIVE and each.run.id not in ids]
    ending = jobs(live) - jobs(others)
    return (
        {job_id for _, job_id in ending if job_id != UNKNOWN_JOB},
        {name for name, job_id in ending if job_id == UNKNOWN_JOB},
    )


def _is_unseen_local(run: RunStatus) -> bool:
    """Whether a local runner that cannot be seen from here may hold it."""
    slot = run.slot
    return run.state == "unknown" and bool(slot and not (slot.slurm_id or slot.submission.original))


def _is_among(run: RunStatus, job_ids: set[str], names: set[str]) -> bool:
    return run.job_id in job_ids or bool(run.slot and run.slot.submission.name in names)
