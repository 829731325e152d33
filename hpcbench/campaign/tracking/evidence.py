"""Reading what an attempt left in the campaign folder, for the state and the diagnosis."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hpcbench.campaign.tracking.clues import Evidence, Log
from hpcbench.campaign.tracking.diagnosis import diagnose
from hpcbench.campaign.tracking.state import Observation
from hpcbench.errors import InputError
from hpcbench.spec.run import Run
from hpcbench.store.attempt_files import (
    LAUNCH_LOG,
    Ended,
    Started,
    nccl_logs,
    node_ends,
    node_logs,
    rank_errors,
    read_ends,
)
from hpcbench.store.folder import Attempt, Campaign
from hpcbench.store.job import RESULT
from hpcbench.store.submissions import LOCAL, AttemptId, Submission
from hpcbench.store.verdict import Verdict


@dataclass(frozen=True)
class Slot:
    """The SLURM job, or the local runner, that an attempt was given to."""

    campaign: Campaign
    submission: Submission
    job_id: str
    members: list[AttemptId]

    @property
    def shared(self) -> bool:
        return len(self.members) > 1 or self.job_id == LOCAL

    @property
    def slurm_id(self) -> str | None:
        return None if self.job_id == LOCAL else self.job_id

    @property
    def batch_log(self) -> Path:
        return self.submission.batch_log(self.job_id)

    @cached_property
    def any_started(self) -> bool:
        folders = (self.campaign.attempt(*member).folder for member in self.members)
        return any((folder / Started.FILE).exists() for folder in folders)

    def gpus(self, run: Run) -> int:
        """The GPUs that are charged while a run has its turn: in a packed job, idle ones too."""
        return (self.submission.intent.resources or run).gpus


def find_slots(campaign: Campaign, submissions: dict[str, Submission]) -> dict[AttemptId, Slot]:
    """The slot of each attempt that has one."""
    slots: dict[AttemptId, Slot] = {}
    for submission in submissions.values():
        if submission.outcome is None:
            continue
        for index, members in enumerate(submission.outcome.elements):
            slot = Slot(campaign, submission, submission.element_id(index), members)
            slots |= dict.fromkeys(members, slot)
    return slots


def last_activity(attempt: Attempt, slot: Slot) -> float:
    """When the attempt last wrote anything."""
    times = [0.0]
    for path in (*attempt.folder.glob("*"), slot.batch_log):
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return min(max(times), time.time())


def log_files(attempt: Attempt, slot: Slot | None) -> list[Path]:
    """The attempt's logs, from the outermost in."""
    outer = [slot.batch_log] if slot else []
    paths = (*outer, attempt.folder / LAUNCH_LOG, *node_logs(attempt.folder).values())
    return [path for path in paths if path.exists()]


def gather(attempt: Attempt, slot: Slot, seen: Observation, invalid: str, damaged: str) -> Evidence:
    """The evidence about an attempt that has ended."""
    if slot.shared and seen.ended_by_itself:
        # How a shared job ended later says nothing about an attempt that had already ended.
        evidence = _from_files(slot.campaign.folder, attempt, None, seen.started)
    else:
        evidence = _from_files(slot.campaign.folder, attempt, slot, seen.started)
        row = seen.final_row
        if row:
            evidence = replace(evidence, state=row.state, exit_code=row.exit_code)
    if seen.accounted and not slot.shared:  # a shared job's steps may be other attempts'
        evidence = replace(evidence, step_states=seen.accounted.step_states)
    if seen.ended and seen.ended.status == 0 and not seen.has_result:
        damaged = f"{RESULT} was written, and is gone"
    return replace(
        evidence, cancelled=seen.cancelled, ended=seen.ended, invalid=invalid, damaged=damaged
    )


def verdict_from_files(campaign: Path, attempt: Attempt) -> Verdict:
    """Why an attempt ended without a valid result, by its own folder alone."""
    evidence = _from_files(campaign, attempt, None, Started.read(attempt.folder))
    evidence = replace(evidence, ended=Ended.read(attempt.folder))
    try:
        result = attempt.result()
    except InputError as error:
        return diagnose(replace(evidence, damaged=str(error)))
    if result:
        evidence = replace(evidence, invalid="; ".join(map(str, result.invalid)))
    return diagnose(evidence)


def _from_files(
    campaign: Path, attempt: Attempt, slot: Slot | None, started: Started | None
) -> Evidence:
    hosts = started.hosts if started else ()
    nodes = {attempt.folder / f"node-{rank}.log": host for rank, host in enumerate(hosts)}
    from_nccl = nccl_logs(attempt.folder)
    nodes |= {path: host for host, path in from_nccl.items() if host in hosts}

    def log(path: Path, text: str) -> Log:
        return Log(str(path.relative_to(campaign)), text, nodes.get(path))

    errors = []
    for error in rank_errors(attempt.folder):
        raised = log(attempt.folder / f"node-{error.node}.log", error.message)
        errors.append(replace(raised, cause=error.cause, earlier=error.earlier))
    return Evidence(
        hosts=hosts,
        logs=[log(path, read_ends(path)) for path in log_files(attempt, slot)],
        errors=errors,
        nccl_logs=[log(path, read_ends(path, 2**16)) for path in from_nccl.values()],
        node_ends=node_ends(attempt.folder),
        failed_checks=_failed_checks(attempt),
    )


def _failed_checks(attempt: Attempt) -> list[str]:
    with suppress(InputError):
        result = attempt.result()
        if result:
            return [finding.check for finding in result.invalid]
    return []
