"""A path to an attempt's folder that never leads into another campaign.

An attempt's processes write by path, on many nodes. If the campaign is moved or deleted, another
can take its path, with attempts of the same names. So they go through a link of a unique name
inside the campaign, which leaves with it:

    .running-3f9a1c2e/weak-g8-c4-r1/attempt-1 -> ../../runs/weak-g8-c4-r1/attempt-1

The link has the name and the depth of the folder, so its parents are a run's name and the campaign.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hpcbench.store.folder import FolderGoneError


@contextmanager
def own_path(folder: Path) -> Iterator[Path]:
    """The link, for as long as the attempt runs.

    Whatever fails inside because the link no longer leads anywhere raises `FolderGoneError`.
    """
    campaign = folder.parents[2]
    top = f".running-{os.urandom(4).hex()}"
    link = campaign / top / folder.parent.name / folder.name
    with ExitStack() as clean_up:
        try:
            # Through a descriptor, the link is removed wherever the campaign is by then.
            descriptor = os.open(campaign, os.O_RDONLY | os.O_DIRECTORY)
            clean_up.callback(os.close, descriptor)
            (campaign / top).mkdir()
            clean_up.callback(shutil.rmtree, top, ignore_errors=True, dir_fd=descriptor)
            # A program that makes the folders of its output may bring the old path back.
            clean_up.callback(shutil.rmtree, campaign / top, ignore_errors=True)
            link.parent.mkdir()
            link.symlink_to(Path("../..", folder.relative_to(campaign)))
        except FileNotFoundError:
            raise FolderGoneError(campaign) from None
        try:
            yield link
        except OSError:
            if not is_gone(link):
                raise
        if is_gone(link):
            raise FolderGoneError(campaign)


def is_gone(link: Path) -> bool:
    """Whether the attempt's folder has been moved or deleted since the link was made."""
    return not (link.is_symlink() and link.exists())


def lasting_path(link: Path) -> Path:
    """The folder's ordinary path, for what outlasts the attempt, such as a message."""
    if not link.is_symlink():
        return link
    return link.parents[2].joinpath(*link.readlink().parts[2:])
