"""What squeue and sacct say about jobs, as plain rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from hpcbench.slurm.client import SlurmError, query
from hpcbench.units import parse_clock

INTERRUPTED = "INTERRUPTED"
"""The state of a local runner that has stopped. SLURM has none by this name."""

PENDING = {
    "PENDING", "CONFIGURING", "EXPEDITING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD",
    "RESV_DEL_HOLD", "SPECIAL_EXIT",
}  # fmt: skip
RUNNING = {"RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT", "STOPPED", "SUSPENDED"}
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "LAUNCH_FAILED", "NODE_FAIL",
    "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", INTERRUPTED,
}  # fmt: skip

_QUEUE_COLUMNS = "JobArrayID:|,State:|,TimeUsed:|,EndTime:|,exit_code:|,Reason:|,Name:|,Command:"
_ACCOUNT_COLUMNS = "JobID,State,Elapsed,End,ExitCode,Reason,JobName"
_IDS_PER_CALL = 500
_MOST_INDICES = 4_000_001


@dataclass(frozen=True, slots=True)
class QueueRow:
    """One job or array element."""

    state: str
    name: str = ""
    """The job's name; from squeue, followed by its script's path, which a renaming leaves."""
    elapsed_s: int = 0
    ended: float | None = None
    reason: str = ""
    exit_code: str = ""
    """`status:signal`."""
    step_states: tuple[str, ...] = ()
    by_user: bool = False
    """Whether sacct says who cancelled it. Nobody cancelled one that the controller lost."""


def read_queue(users: Iterable[str]) -> dict[str, QueueRow]:
    """These users' jobs, with those that ended in the last minutes. Raises `SlurmError`."""
    # By user, since squeue fails when asked for a job that it has forgotten.
    flags = ("--noheader", "--array", "--all", "--states=all", f"--user={','.join(sorted(users))}")
    return parse_queue(query("squeue", *flags, f"--Format={_QUEUE_COLUMNS}", timeout_s=30))


def read_accounts(job_ids: Iterable[str]) -> dict[str, QueueRow]:
    """These jobs' records; none on a cluster without accounting. Raises `SlurmError`."""
    flags = ("--noheader", "--parsable2", f"--jobs={','.join(sorted(job_ids))}")
    try:
        return parse_accounts(query("sacct", *flags, f"--format={_ACCOUNT_COLUMNS}", timeout_s=30))
    except SlurmError as error:
        if re.search("accounting storage is disabled|No such file", str(error)):
            return {}
        raise


def cluster_name() -> str:
    """The cluster that SLURM's programs talk to. Raises `SlurmError`."""
    found = re.search(
        r"^ClusterName\s*=\s*(\S+)", query("scontrol", "show", "config"), re.MULTILINE
    )
    return found[1] if found else ""


def live_jobs(queue: dict[str, QueueRow], names: Collection[str]) -> set[str]:
    """The ids of the jobs, and of whole arrays, that have one of these names and have not ended."""
    named = {
        job_id.partition("_")[0]: row.name
        for job_id, row in queue.items()
        if row.state not in ENDED
    }
    return {job_id for job_id, text in named.items() if any(name in text for name in names)}


def cancel_jobs(job_ids: Iterable[str]) -> None:
    """Cancel jobs, whole arrays or elements. Raises `SlurmError`."""
    ids = sorted(job_ids)
    for start in range(0, len(ids), _IDS_PER_CALL):
        query("scancel", "--quiet", *ids[start : start + _IDS_PER_CALL])


def not_stopping(queue: dict[str, QueueRow], job_ids: Collection[str]) -> set[str]:
    """Those of these jobs, whole arrays or elements that are still pending or running."""
    going = set()
    for job_id, row in queue.items():
        if row.state in PENDING or row.state in ("RUNNING", "SUSPENDED"):
            array_id = job_id.partition("_")[0]
            going |= {job_id, array_id}
    return going.intersection(job_ids)


def parse_queue(text: str) -> dict[str, QueueRow]:
    return {job_id: row for ids, row in _rows(text) for job_id in expand_ids(ids)}


def parse_accounts(text: str) -> dict[str, QueueRow]:
    """A job's last row counts, and a row of its own beats a range that still lists it."""
    ranges: dict[str, QueueRow] = {}
    jobs: dict[str, QueueRow] = {}
    steps: dict[str, list[str]] = defaultdict(list)
    for ids, row in _rows(text):
        job, dot, _ = ids.partition(".")
        if dot:
            steps[job].append(row.state)
        elif "[" in ids:
            ranges |= dict.fromkeys(expand_ids(ids), row)
        else:
            jobs[job] = row
            steps.pop(job, None)  # those of its life before a requeue
    return ranges | {job: replace(row, step_states=tuple(steps[job])) for job, row in jobs.items()}


def expand_ids(text: str) -> list[str]:
    """The elements that `12_[1,4-9%2]` or `12_[0-20:2]` stands for; any other id, itself."""
    array = re.fullmatch(r"(\d+)_\[([^%\]]*).*", text)
    if not array:
        return [text]
    array_id, ranges = array.groups()
    ids = []
    for part in ranges.split(","):
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part)
        if not span:  # SLURM cuts a long list short with `...`
            continue
        first, last, step = span.groups()
        stop = min(int(last or first) + 1, _MOST_INDICES)
        ids += [f"{array_id}_{index}" for index in range(int(first), stop, int(step or 1))]
    return ids


def _rows(text: str) -> Iterator[tuple[str, QueueRow]]:
    for line in text.splitlines():
        cells = line.split("|", 6)  # the last is free text, and may hold the separator
        if len(cells) != 7:
            continue
        ids, state, elapsed, end, code, reason, name = cells
        row = QueueRow(
            state=_state(state),
            name=name,
            elapsed_s=int(parse_clock(elapsed) or 0),
            ended=_timestamp(end),
            reason=reason,
            exit_code=_exit_code(code),
            by_user=" by " in state,
        )
        yield ids, row


def _exit_code(text: str) -> str:
    """Older releases of squeue print the status as wait(2) gives it."""
    return f"{int(text) >> 8}:{int(text) & 0x7F}" if text.isdecimal() else text


def _state(text: str) -> str:
    """The state in `CANCELLED by 1234` or `OUT_OF_ME+`."""
    word = text.partition(" ")[0]
    if word.endswith("+"):
        return next((state for state in sorted(ENDED) if state.startswith(word[:-1])), word)
    return word


def _timestamp(text: str) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return None
