"""The states of a run, the causes of failure, and `verdict.json`."""

from typing import Literal

from hpcbench.files import Record

State = Literal["unsubmitted", "pending", "running", "done", "failed", "cancelled", "unknown"]
Cause = Literal[
    "gpu-oom",
    "host-oom",
    "time-limit",
    "node-failure",
    "preempted",
    "network",
    "hardware",
    "shared-memory",
    "disk",
    "environment",
    "invalid",
    "protected-file",
    "lost",
    "error",
]
LIVE: tuple[State, ...] = ("pending", "running")


class Verdict(Record):
    """How an attempt ended without a valid result."""

    state: Literal["failed", "cancelled", "unsubmitted"]
    cause: Cause | None = None
    detail: str = ""
    """The deciding log line, or what SLURM said."""
    advice: str = ""
    """What to change, for a failure that would recur. It is then not retried unchanged."""
    log: str | None = None
    """The file that holds that line, relative to the campaign folder."""
    nodes: tuple[str, ...] = ()
    """The nodes to blame, where known."""
    job_id: str | None = None
    elapsed_s: float | None = None
    memory_mb: int | None = None
    """The memory per node that the job had."""
