"""Carrying out the decisions about a campaign's runs, on SLURM or on this machine."""

import logging
import math
import random
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

from hpcbench.campaign.plan import Planner
from hpcbench.campaign.submitting.decisions import Decider, Decision, Request
from hpcbench.campaign.submitting.work import WORK
from hpcbench.campaign.tracking.tracker import read_status
from hpcbench.launch.conductor import conduct_job
from hpcbench.launch.local import run_here
from hpcbench.slurm.client import on_cluster
from hpcbench.slurm.submitter import Sender, recover, require_sbatch, vet
from hpcbench.store.cancellations import CancelWatch
from hpcbench.store.folder import Campaign
from hpcbench.text import counted, listing

logger = logging.getLogger(__name__)


def send_runs(
    campaign: Campaign,
    request: Request,
    cancels: CancelWatch,
    planner: Planner,
    *,
    dry_run: bool = False,
) -> list[Decision]:
    """Decide about the runs, say so, and submit those that get another attempt."""
    if not (dry_run or campaign.manifest.local):
        require_sbatch()
        recover(campaign)
    considered = (
        frozenset(run.id for run in campaign.runs) if request.only is None else request.only
    )
    final: dict[str, Decision] = {}
    while True:
        considered -= cancels.among(considered)
        decider = Decider(read_status(campaign), replace(request, only=considered), planner)
        decisions = decider.decisions()
        explain(campaign, decisions, dry_run=dry_run)
        sent, outdated = carry_out(decider, decisions, cancels, dry_run=dry_run)
        final |= {each.run: each for each in decisions if each.run in sent or not outdated}
        if not outdated:
            return list(final.values())
        tell(campaign, "Another command has changed the campaign; deciding again.")
        time.sleep(random.random())  # so that two commands that stood back do not meet again
        campaign, considered = campaign.reopen(to_run=True), considered - sent


def carry_out(
    decider: Decider,
    decisions: list[Decision],
    cancels: CancelWatch,
    *,
    dry_run: bool = False,
    quiet: bool = False,
) -> tuple[set[str], bool]:
    """The runs that were sent, and whether another command has outdated the other decisions."""
    account, campaign, planner = decider.account, decider.campaign, decider.planner
    jobs = [each.job for each in decisions if each.job]
    work = WORK[campaign.kind]
    if not jobs or campaign.manifest.local:
        if jobs and not dry_run:
            run_here(campaign, jobs, work)
        return set(), False
    arrays = planner.arrays(decider.spec, jobs, account.committed_gpu_hours)
    if dry_run:
        return set(), False

    budget = decider.spec.budget.max_gpu_hours or math.inf
    taken = account.committed_gpu_hours + sum(array.held_gpu_hours for array in arrays)
    function = partial(conduct_job, work=work)
    sender = Sender(campaign, function, cancels, max(0, budget - taken), account.submission_names)
    with on_cluster(campaign.spec.slurm.cluster):
        if decider.request.retry:  # `submit` has tested the shapes of the runs that it sends
            arrays = vet(arrays)
        sent = sender.send(arrays, planner.limits(jobs[0].slurm).max_array_size)
    if sent:
        tell(campaign, f"Submitted {counted(len(sent), 'run')}.")
    if len(sent) < len(jobs) and not (quiet or sender.outdated):
        logger.warning(
            "%s did not go in: the queue's limit is reached, or another command sent them. "
            "`hpcbench resubmit` sends what is left.",
            counted(len(jobs) - len(sent), "run"),
        )
    return {job.run.id for job in sent}, sender.outdated


def explain(campaign: Campaign, decisions: list[Decision], *, dry_run: bool = False) -> None:
    """Say what is done and why, once for all the runs that it holds for."""
    alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for each in decisions:
        if each.reason or each.state != "unsubmitted" or dry_run:
            verb = "Leaving" if not each.retried else "Would send" if dry_run else "Sending"
            alike[verb, each.cause or each.state, each.reason].append(each.run)
    for (verb, why, reason), runs in alike.items():
        heading = f"{verb} {listing(runs, most=4)} ({why})"
        tell(campaign, f"{heading}: {reason}" if reason else heading)


def tell(campaign: Campaign, news: str) -> None:
    """Say what becomes of a campaign's runs. Whoever asks for a check does not know it as one."""
    if campaign.kind != "check":
        logger.info("%s", news)
