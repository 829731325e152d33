"""Where this process runs: its node, its cores, its SLURM job and that job's time limit."""

import math
import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path

from hpcbench.store.job import DEADLINE_VARIABLE, STARTED_VARIABLE


def host_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def affinity() -> list[int]:
    """The CPUs that this process may use; none where the system does not say."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def physical_cores(
    cpus: Iterable[int], topology: Path = Path("/sys/devices/system/cpu")
) -> list[str]:
    """A name for each core that these CPUs are hardware threads of; none if the system hides it."""
    try:
        files = (topology / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
        return sorted({file.read_text().strip() for file in files})
    except OSError:
        return []


def slurm_job_id() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def since_start_s(moment: float) -> float | None:
    """Seconds from the attempt's start to this Unix time."""
    started = os.environ.get(STARTED_VARIABLE)
    return moment - float(started) if started else None


def time_left_s() -> float:
    """Seconds until the job is killed, less a reserve to finish in: a tenth, from 5 to 60 s."""
    if not (deadline := float(os.environ.get(DEADLINE_VARIABLE) or 0)):
        return math.inf
    limit_s = since_start_s(deadline) or math.inf
    return deadline - time.time() - min(max(limit_s / 10, 5), 60)
