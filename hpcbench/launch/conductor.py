"""Runs attempts one after another, in a SLURM job or on this machine, and records their ends."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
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
from hpcbench.launch.processes import catch_stop_signals
from hpcbench.launch.supervisor import run_program
from hpcbench.store.attempt_files import CANCELLED, Ended, Started
from hpcbench.store.folder import VERDICT
from hpcbench.store.job import SUSPENDED, Job


def conduct_job(folders: list[str], work: Work = run_program) -> None:
    """What submitit runs in the batch job. Exits with the last failed attempt's status."""
    signals = catch_stop_signals()
    os.environ.pop("PYTHONSAFEPATH", None)
    allocation = slurm_allocation(shared=len(folders) > 1)
    since = float(os.environ["HPCBENCH_JOB_STARTED"])
    status = 0
    for folder in map(Path, folders):
        signal.signal(signal.SIGCONT, partial(_note_suspension, folder))
        try:
            status = conduct(folder, allocation, since, lambda: bool(signals), work) or status
        except InputError as error:  # the other attempts of a packed job still get their turn
            print(f"hpcbench: {error}", file=sys.stderr)
            status = 1
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            os._exit(DISK_FULL_STATUS)  # submitit would fail to write its last log line
        if signals:
            break
        since = time.time()
    if status:
        sys.exit(status)


def _note_suspension(folder: Path, *_: object) -> None:
    """SLURM also sends SIGCONT just before it ends a job, which then writes no result."""
    with suppress(OSError):
        (folder / SUSPENDED).touch()


def conduct(
    folder: Path,
    allocation: Allocation,
    since: float,
    interrupted: Callable[[], bool],
    work: Work = run_program,
) -> int:
    """Run the attempt in `folder`, whose time counts from `since`. Returns its exit status."""
    job = Job.load(folder)
    hosts = tuple(allocation.hosts[: job.run.nodes])
    allocation = replace(allocation, hosts=hosts)
    started = Started(time=since, hosts=hosts, memory_mb=allocation.memory_mb(job))
    if (folder / CANCELLED).exists() or (folder / VERDICT).exists() or not started.write(folder):
        return 0
    zero = time.monotonic() - max(0, time.time() - since)
    ending = Ending(1)
    try:
        ending = work(RunningAttempt(job, folder, allocation, since, interrupted))
    except HpcbenchError as error:
        ending = Ending(1, message=str(error))
    except OSError as error:
        ending = Ending(DISK_FULL_STATUS if error.errno in DISK_FULL else 1, message=str(error))
    except KeyboardInterrupt:
        ending = Ending(1, "cancel")
        raise
    finally:
        status = ending.status or int(bool(ending.stopped))
        Ended(
            time=time.time(),
            elapsed_s=time.monotonic() - zero,
            status=status,
            stopped=ending.stopped,
            message=ending.message,
        ).write(folder)
    return status
