"""`status`: the state of every run."""

import os

from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tracking.tracker import read_status
from hpcbench.files import user_path
from hpcbench.store.smoke_tests import open_home


def status(folder: str | os.PathLike[str]) -> Status:
    """Every run's state, and for a failure its cause."""
    return read_status(open_home(user_path(folder)))
