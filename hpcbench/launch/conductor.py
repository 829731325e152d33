"""Runs attempts one after another, in a SLURM job or on this machine, and records their ends."""

import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpcbench.errors import HpcbenchError, InputError
from hpcbench.launch.allocation import (
    Allocation,
    slurm_allocation,
)
from hpcbench.launch.attempt import Ending, RunningAttempt, Work
from hpcbench.launch.node import DISK_FULL, DISK_FULL_STATUS
from hpcbench.launch.own_path import lasting_path, own_path
from hpcbench.launch.processes import catch_stop_signals
from hpcbench.launch.supervisor import run_program
from hpcbench.store.attempt_files import CANCELLED, Ended, Started, note_wake_up
from hpcbench.store.folder import VERDICT, FolderGoneError
from hpcbench.store.job import Job


def conduct_job(folders: list[str], submission: str, work: Work = run_program) -> None:
    """What submitit runs in the batch job. Exits with the last failed attempt's status."""
    signals = catch_stop_signals()
    os.environ.pop("PYTHONSAFEPATH", None)
    allocation = slurm_allocation(shared=len(folders) > 1)
    since = float(os.environ["HPCBENCH_JOB_STARTED"])
    status = 0
    for folder in map(Path, folders):
        try:
            ended = conduct(folder, allocation, since, lambda: bool(signals), work, submission)
            if ended:  # otherwise the job's time so far counts as the next attempt's
                status, since = ended.status or status, time.time()
        # The other attempts of a packed job still get their turn, if their folders are there.
        except (InputError, FolderGoneError) as error:
            print(f"hpcbench: {error}", file=sys.stderr)
            status = 1
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            os._exit(DISK_FULL_STATUS)  # submitit would fail to write its last log line
        if signals:
            break
    if status:
        sys.exit(status)


def conduct(
    folder: Path,
    allocation: Allocation,
    since: float,
    interrupted: Callable[[], bool],
    work: Work = run_program,
    submission: str | None = None,
) -> Ended | None:
    """Run the attempt in `folder`, whose time counts from `since`. None if it is not to run.

    Raises `FolderGoneError` if the folder is moved or deleted, or is not that of `submission`.
    """
    with own_path(folder) as link:
        # Read once the link is there: if the job is its own, the link is in its own campaign.
        job = Job.load(folder)
        if submission not in (None, job.submission):
            raise FolderGoneError(folder.parents[2])
        if not allocation.local:  # Ctrl-Z stops only this process, and not the ranks
            signal.signal(signal.SIGCONT, partial(note_wake_up, link))
        allocation = replace(allocation, hosts=tuple(allocation.hosts[: job.run.nodes]))
        return _run(RunningAttempt(job, link, allocation, since, interrupted), work)


def _run(attempt: RunningAttempt, work: Work) -> Ended | None:
    """Do the work between the records of its start and its end."""
    folder, allocation, since = attempt.folder, attempt.allocation, attempt.since
    memory_mb = allocation.memory_mb(attempt.job)
    started = Started(time=since, hosts=tuple(allocation.hosts), memory_mb=memory_mb)
    if (folder / CANCELLED).exists() or (folder / VERDICT).exists() or not started.write(folder):
        return None
    zero = time.monotonic() - max(0, time.time() - since)
    ending = Ending(1)
    try:
        ending = work(attempt)
    except HpcbenchError as error:
        ending = Ending(1, message=str(error))
    except OSError as error:
        ending = Ending(DISK_FULL_STATUS if error.errno in DISK_FULL else 1, message=str(error))
    except KeyboardInterrupt:
        ending = Ending(1, "cancel")
        raise
    finally:
        ended = Ended(
            time=time.time(),
            elapsed_s=time.monotonic() - zero,
            status=ending.status or int(bool(ending.stopped)),
            stopped=ending.stopped,
            message=ending.message.replace(str(folder), str(lasting_path(folder))),
        )
        ended.write(folder)
    return ended
