"""`status`: the state of every run."""

import os

from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tracking.tracker import read_status
from hpcbench.store.folder import Campaign


def status(folder: str | os.PathLike[str]) -> Status:
    """Every run's state, and for a failure its cause."""
    return read_status(Campaign.open(folder))
