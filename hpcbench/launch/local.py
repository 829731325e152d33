"""Running attempts on this machine, one at a time so that none disturbs another."""

import logging
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from hpcbench.errors import HpcbenchError, InputError
from hpcbench.launch.allocation import Allocation
from hpcbench.launch.attempt import Work
from hpcbench.launch.conductor import conduct
from hpcbench.launch.supervisor import run_program
from hpcbench.slurm.submitter import claim, outcome_of
from hpcbench.store.folder import Campaign
from hpcbench.store.job import Job, describe_progress
from hpcbench.store.submissions import FINISHED, LOCAL, Submission, read_submissions

logger = logging.getLogger(__name__)


def run_here(campaign: Campaign, jobs: Sequence[Job], work: Work = run_program) -> list[Job]:
    """Run the jobs that no other command has claimed, and return them."""
    submission = Submission.begin(campaign, None, None)
    try:
        _refuse_second_runner(campaign, submission)
        elements = claim(campaign, submission, [tuple(jobs)])
        if submission.settle(outcome_of(LOCAL, elements)).job_id != LOCAL or not elements:
            return []
        for position, job in enumerate(elements[0], start=1):
            _run(campaign, job, f"[{position}/{len(elements[0])}] {job.run.id}", work)
        return list(elements[0])
    finally:
        with suppress(OSError):
            (submission.folder / FINISHED).touch()


def _refuse_second_runner(campaign: Campaign, own: Submission) -> None:
    for other in read_submissions(campaign).values():
        if other.name != own.name and other.owner_lives():
            raise HpcbenchError(
                f"{campaign.folder}: process {other.intent.pid} is running this campaign; wait for "
                "it, or use `hpcbench cancel`"
            )


def _run(campaign: Campaign, job: Job, title: str, work: Work) -> None:
    attempt = campaign.attempt(job.run.id, job.attempt)
    started = time.time()

    def show_progress() -> bool:
        doing = describe_progress(attempt.folder) or "running"
        logger.debug("%s: %s (%.0f s)", title, doing, time.time() - started)
        return False

    allocation = Allocation([socket.gethostname()])
    conduct(attempt.folder.absolute(), allocation, started, show_progress, work, job.submission)
    outcome = "no result"
    with suppress(InputError):
        if result := attempt.result():
            rate = result.metrics.samples_per_s
            outcome = "invalid" if result.invalid else f"{rate:,.1f} samples/s" if rate else "done"
    logger.info("%s: %s (%.0f s)", title, outcome, time.time() - started)
