"""An attempt while it has its nodes: where its program starts, and how its work ended."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hpcbench.cluster.kit.reachability import Route
from hpcbench.launch.allocation import Allocation
from hpcbench.launch.own_path import is_gone, lasting_path
from hpcbench.store.attempt_files import CANCELLED, StopReason
from hpcbench.store.job import USER_FILES, Job


@dataclass(frozen=True)
class RunningAttempt:
    """What the conductor hands to the work of an attempt."""

    job: Job
    folder: Path
    """Its `own_path`, which leads nowhere once the campaign is moved or deleted."""
    allocation: Allocation
    """Narrowed to the attempt's own nodes."""
    since: float
    """The Unix time from which its time limit counts."""
    interrupted: Callable[[], bool]

    def told_to_stop(self) -> StopReason | None:
        if is_gone(self.folder):
            return "lost"
        if (self.folder / CANCELLED).exists():
            return "cancel"
        return "signal" if self.interrupted() else None


@dataclass(frozen=True)
class Launch:
    """Where and when an attempt runs."""

    folder: Path
    allocation: Allocation
    """Narrowed to the attempt's own nodes."""
    address: str
    port: int
    started: float
    mark: str
    """Unique to the attempt: its processes carry it."""
    routes: Sequence[Route] = ()
    probe_port: int = 0
    """Where the first node answers the others, on each of `routes`."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Further ones for the ranks."""

    @property
    def campaign(self) -> Path:
        return self.folder.parents[2]

    @property
    def user_files(self) -> Path:
        """`{attempt_dir}`. A program may print or store this path, so it must outlast the run."""
        return lasting_path(self.folder) / USER_FILES


class Ending(NamedTuple):
    """How the work ended, for `ended.json`."""

    status: int
    stopped: StopReason | None = None
    message: str = ""


Work = Callable[[RunningAttempt], Ending]
"""What an attempt does with its nodes: by default, run its program. It may raise HpcbenchError."""
