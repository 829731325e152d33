"""Ending a campaign's attempts, and no other job."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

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
        cancelled += _cancel_live_runs(read_status(campaign), ids)
    # A submitter looks for this record after it has recorded its job and before it releases it.
    # So either it sees the record, or the status below sees its job.
    stop_submitters(campaign.folder, ids)
    status = read_status(Campaign.open(campaign.folder))
    cancelled += _cancel_live_runs(status, ids)
    unknown = [each for each in _chosen(status, ids) if each.state == "unknown"]
    if unknown:
        raise HpcbenchError(
            f"{counted(len(unknown), 'run')} may still be alive, such as {unknown[0].run.id}: "
            f"{unknown[0].detail}"
        )
    return list(dict.fromkeys(cancelled))


def stop_submitters(folder: Path, ids: Collection[str] | None) -> None:
    """Keep the commands that are at work on this folder from sending these runs."""
    try:
        record_cancel(folder, ids)
    except OSError as error:
        logger.warning(
            "The cancel cannot be recorded in %s (%s); stop any `--wait` on it yourself.",
            folder,
            error.strerror,
        )


def _chosen(status: Status, ids: Collection[str] | None) -> list[RunStatus]:
    return [each for each in status.runs if ids is None or each.run.id in ids]


def _cancel_live_runs(status: Status, ids: Collection[str] | None) -> list[str]:
    chosen = _chosen(status, ids)
    live = [each for each in chosen if each.state in LIVE]
    job_ids, names = _jobs_to_cancel(status, ids, live)
    users = {each.intent.user for each in status.submissions.values()}
    if names:
        job_ids |= queue.live_jobs(queue.read_queue(users), names)
    # SLURM comes first. A job that is marked and still queued would take its allocation and exit.
    if job_ids:
        _stop_jobs(job_ids, users)
    for each in chosen:
        folder = status.campaign.attempt(each.run.id, each.attempt or 0).folder
        # A program may go on after its result is written.
        may_go_on = each.state == "done" and not (folder / Ended.FILE).exists()
        if each.state in LIVE and not _is_among(each, job_ids, names):
            # Its job goes on for other runs, so only this file stops it: a failure must show.
            (folder / CANCELLED).touch()
        elif each.state in LIVE or may_go_on or _is_unseen_local(each):
            with suppress(OSError):
                (folder / CANCELLED).touch()
    return [each.run.id for each in live]


def _stop_jobs(job_ids: set[str], users: set[str]) -> None:
    """The queue decides: scancel fails for a job that has just ended, and may refuse in silence."""
    scancel_error = ""
    try:
        queue.cancel_jobs(job_ids)
    except SlurmError as error:
        scancel_error = f"\n{error}"
    left = sorted(queue.not_stopping(queue.read_queue(users), job_ids))
    if left:
        owners = listing(sorted(users))
        raise HpcbenchError(
            f"SLURM did not cancel {listing(left)}, submitted by {owners}{scancel_error}"
        )


def _jobs_to_cancel(
    status: Status, ids: Collection[str] | None, live: list[RunStatus]
) -> tuple[set[str], set[str]]:
    """The ids of the jobs that no other run needs, and the names of those to find in the queue."""
    job_ids: set[str] = set()
    names: set[str] = set()
    if ids is None:
        for submission in status.submissions.values():
            is_local = submission.intent.resources is None
            if is_local or submission.original:  # a copied folder's jobs are the original's
                continue
            if submission.outcome is None:
                submission.give_up("cancelled while it was being submitted")
            names.add(submission.name)
        return job_ids, names

    others = [each for each in status.runs if each.state in LIVE and each.run.id not in ids]
    for name, job_id in _jobs_of(live) - _jobs_of(others):
        if job_id == UNKNOWN_JOB:
            names.add(name)
        else:
            job_ids.add(job_id)
    return job_ids, names


def _jobs_of(runs: list[RunStatus]) -> set[tuple[str, str]]:
    """The name and id of each SLURM job that holds one of these runs."""
    slots = [each.slot for each in runs if each.slot and each.slot.slurm_id]
    return {(slot.submission.name, slot.job_id) for slot in slots}


def _is_unseen_local(run: RunStatus) -> bool:
    """Whether a local runner that cannot be seen from here may hold it."""
    if run.state != "unknown" or run.slot is None:
        return False
    return not run.slot.slurm_id and not run.slot.submission.original


def _is_among(run: RunStatus, job_ids: set[str], names: set[str]) -> bool:
    return run.job_id in job_ids or bool(run.slot and run.slot.submission.name in names)
