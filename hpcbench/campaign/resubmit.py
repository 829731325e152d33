"""`resubmit`: new attempts for what failed or was never submitted."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from hpcbench.campaign.plan import Planner
from hpcbench.campaign.submitting.decisions import Decision, Request
from hpcbench.campaign.submitting.sending import logger as logger
from hpcbench.campaign.submitting.sending import send_runs
from hpcbench.campaign.submitting.waiting import keep_trying
from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tracking.tracker import read_status
from hpcbench.spec.loading import Overrides, parse_overrides
from hpcbench.store.cancellations import CancelWatch
from hpcbench.store.folder import Campaign
from hpcbench.store.smoke_tests import home_of


@dataclass(frozen=True)
class Resubmission:
    """What was decided about each run that is not done, and the campaign afterwards."""

    decisions: list[Decision]
    status: Status


def resubmit(
    folder: str | os.PathLike[str],
    *,
    only: Iterable[str] = (),
    overrides: Overrides = (),
    force: bool = False,
    dry_run: bool = False,
    wait: bool = False,
) -> Resubmission:
    """Try failed and unsubmitted runs again, with the fix that each cause needs.

    `only` takes run ids or patterns such as `weak-g8-*`, and brings cancelled runs back.
    """
    campaign = Campaign.open(folder, to_run=True)
    cancels = CancelWatch(campaign.folder, home_of(campaign.folder, campaign.kind))
    named = frozenset(campaign.select(only)) if only else None
    values = parse_overrides(overrides).values
    request = Request(only=named, named=named is not None, force=force, overrides=values)
    planner = Planner(campaign.spec.slurm, local=campaign.manifest.local)
    decisions = send_runs(campaign, request, cancels, planner, dry_run=dry_run)
    if wait and not dry_run:
        return Resubmission(decisions, keep_trying(campaign, request, cancels, planner))
    return Resubmission(decisions, read_status(Campaign.open(folder)))
