"""`cancel`: stop a campaign's runs."""

import os
from collections.abc import Collection, Iterable

from hpcbench.campaign.tracking.cancelling import cancel_runs, stop_submitters
from hpcbench.errors import HpcbenchError
from hpcbench.files import user_path
from hpcbench.slurm.client import on_cluster
from hpcbench.store.folder import Campaign
from hpcbench.store.smoke_tests import open_home, smoke_tests_in


def cancel(folder: str | os.PathLike[str], *, only: Iterable[str] = ()) -> list[str]:
    """Cancel the campaign's pending and running runs, or just some. Returns their ids.

    Without `only`, also those of its smoke tests and checks, as in `smoke/1/weak-g1-c4-r1`.
    """
    if only:
        campaign = Campaign.open(folder)
        ids = set(campaign.select(only))
        return _cancel(campaign, None if len(ids) == len(campaign.runs) else ids)

    home = open_home(user_path(folder))
    cancelled: list[str] = []
    problems = []  # one that cannot be cancelled must not keep the others queued
    if home.runs:
        try:
            cancelled += _cancel(home, None)
        except HpcbenchError as error:
            problems.append(error)
    else:
        stop_submitters(home.folder, None)
    # Listed only now: a test that is not yet among them will see the record of this cancel.
    for test in smoke_tests_in(home.folder):
        place = test.folder.relative_to(home.folder)
        try:
            cancelled += [f"{place}/{run_id}" for run_id in _cancel(test, None)]
        except HpcbenchError as error:
            problems.append(HpcbenchError(f"{test.folder}: {error}"))
    if problems:
        raise problems[0]
    return cancelled


def _cancel(campaign: Campaign, ids: Collection[str] | None) -> list[str]:
    with on_cluster(campaign.spec.slurm.cluster):
        return cancel_runs(campaign, ids)
