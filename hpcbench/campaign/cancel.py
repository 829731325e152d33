"""`cancel`: stop a campaign's runs."""

import os
from collections.abc import Iterable

from hpcbench.campaign.tracking.cancelling import cancel_runs
from hpcbench.slurm.client import on_cluster
from hpcbench.store.folder import Campaign


def cancel(folder: str | os.PathLike[str], *, only: Iterable[str] = ()) -> list[str]:
    """Cancel the campaign's pending and running runs, or just some. Returns their ids."""
    campaign = Campaign.open(folder)
    ids = set(campaign.select(only or ["*"]))
    with on_cluster(campaign.spec.slurm.cluster):
        return cancel_runs(campaign, None if len(ids) == len(campaign.runs) else ids)
