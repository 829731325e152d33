"""The record of each submission, from which any later command can tell what reached SLURM.

    intent.json      before anything else: who is submitting, and in what shape
    outcome.json     the job id, or that there will never be one
    released         the job is no longer held
    <id>_started     an empty file, which the batch script leaves before its set-up
    <id>_time.json   how long a packed job ran, where its attempts' records do not say

`outcome.json` is written once, by the submitter or by a command that gives it up for dead, and
a job is released only if its id stands there. So a job runs only if its attempts are on record
as its own, whoever crashes, and however wrongly a submitter is taken for dead.
"""

import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import psutil
from pydantic import Field, ValidationError

from hpcbench.atomic_files import write_atomic
from hpcbench.files import Record
from hpcbench.spec.slurm import Slurm
from hpcbench.store import migrate
from hpcbench.store.attempt_files import Note, Started
from hpcbench.store.folder import BATCH_SCRIPT, Campaign
from hpcbench.store.job import Resources
from hpcbench.store.recovery import AttemptId as AttemptId
from hpcbench.store.recovery import JobIndex, pickled_elements, submitted_from, warn_missing

LOCAL = "local"
"""The job id of attempts that run on this machine."""
UNKNOWN_JOB = "?"
"""The job id of attempts whose records have lost it. Their job is known by its name alone."""
RELEASED = "released"
FINISHED = "finished"
"""Left by a local runner that has stopped, though its process may live on."""

_PATIENCE_S = 300
"""How long a submitter on another host, whose process cannot be seen, is taken to be at work."""


class Intent(Note):
    FILE = "intent.json"

    time: float
    user: str
    host: str
    pid: int
    process_started: float
    """Seconds after boot, which tell this process from a later one with its id."""
    cluster: str | None
    resources: Resources | None
    """Of each element; None for local runs."""
    elements: int = 0
    """How many it is about to send."""
    held_gpus: int | None = None
    """The GPUs that the budget counts for each: on whole nodes, idle ones too."""
    folder: str | None = None
    """Where this record was written, which is where the jobs look for the campaign."""


class Outcome(Note):
    FILE = "outcome.json"

    job_id: str | None
    """None if the submission was given up."""
    elements: list[list[AttemptId]] = []
    reason: str = ""


class JobTime(Record):
    """How long a job that has ended held its nodes."""

    elapsed_s: float = Field(ge=0, allow_inf_nan=False)


@dataclass(frozen=True)
class Submission:
    """One call of sbatch, or one local runner. Its name is its SLURM job's."""

    folder: Path
    intent: Intent
    outcome: Outcome | None = None

    @classmethod
    def begin(
        cls,
        campaign: Campaign,
        resources: Resources | None,
        cluster: str | None,
        elements: int = 0,
        held_gpus: int | None = None,
    ) -> Self:
        folder = campaign.submission_folder(f"{campaign.plain_name}-{os.urandom(5).hex()}")
        folder.mkdir(parents=True)
        intent = Intent(
            time=time.time(),
            user=current_user(),
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started=_since_boot(psutil.Process()),
            cluster=cluster,
            resources=resources,
            elements=elements,
            held_gpus=held_gpus,
            folder=str(folder.absolute()),
        )
        intent.write(folder)
        return cls(folder, intent)

    @classmethod
    def read(cls, campaign: Campaign, name: str) -> Self | None:
        """None if its intent is missing or damaged."""
        folder = campaign.submission_folder(name)
        intent = Intent.read(folder)
        if intent is None:
            return None
        intent = migrate.upgrade_intent(intent, campaign.spec.slurm)
        return cls(folder, intent, Outcome.read(folder))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def job_id(self) -> str | None:
        return self.outcome.job_id if self.outcome else None

    def held_gpus(self, _slurm: Slurm | None = None) -> int:
        """For each element."""
        return self.intent.held_gpus or 0

    def max_gpu_hours(self, _slurm: Slurm | None = None) -> float:
        """The most that it can take of the budget, even before it has a job."""
        elements = len(self.outcome.elements) if self.outcome else self.intent.elements
        shape = self.intent.resources
        return elements * self.held_gpus() * shape.time_s / 3600 if shape else 0

    @cached_property
    def moved_from(self) -> Path | None:
        """The campaign folder that its jobs use, if this one is a copy of it or was moved."""
        if self.intent.folder is None:
            return None
        then = Path(self.intent.folder)
        with suppress(OSError, ValueError, IndexError):
            if not (then.exists() and then.samefile(self.folder)):
                return then.resolve().parents[1]
        return None

    @cached_property
    def original(self) -> Path | None:
        """The campaign folder that owns its jobs, if this one is only a copy."""
        if home := self.moved_from:
            there = home / "submissions" / self.name
            # SLURM itself may create the folder of a log.
            if any(os.access(there / kind.FILE, os.F_OK) for kind in (Intent, Outcome)):
                return home
        return None

    def element_id(self, index: int) -> str:
        """SLURM's id of an element. submitit sends an array of one as a plain job."""
        is_array = self.outcome is not None and len(self.outcome.elements) > 1
        return f"{self.job_id}_{index}" if is_array else f"{self.job_id}"

    def batch_log(self, job_id: str) -> Path:
        """The batch script's own output, under the name that submitit gives it."""
        return self.folder / f"{job_id}_0_log.out"

    def task_file(self, job_id: str) -> Path:
        """What submitit's part of the job reads first."""
        return self.folder / f"{job_id}_submitted.pkl"

    def logged_time_s(self, job_id: str) -> float:
        """From a job's start to the last line of its log; 0 if either file is absent."""
        try:
            started = (self.folder / f"{job_id}_started").stat().st_mtime
            return max(0, self.batch_log(job_id).stat().st_mtime - started)
        except OSError:
            return 0

    def job_time(self, job_id: str) -> JobTime | None:
        """None if it is not on record."""
        with suppress(OSError, ValidationError):
            return JobTime.model_validate_json((self.folder / f"{job_id}_time.json").read_bytes())
        return None

    def record_job_time(self, job_id: str, job_time: JobTime) -> None:
        write_atomic(self.folder / f"{job_id}_time.json", job_time.model_dump_json(), sync=False)

    def settle(self, outcome: Outcome) -> Self:
        """This submission with its outcome, which is the one given unless another came first."""
        return replace(
            self, outcome=outcome if outcome.write(self.folder) else Outcome.read(self.folder)
        )

    def give_up(self, reason: str) -> Self:
        """Make sure that its job never runs, unless it has a job id already."""
        with suppress(OSError):  # whoever cannot write here cannot start another attempt either
            return self.settle(Outcome(job_id=None, reason=reason))
        return self

    def owner_lives(self) -> bool | None:
        """Whether the process that began it is still at work; None if it is on another host."""
        if (self.folder / FINISHED).exists():
            return False
        if self.intent.host != socket.gethostname():
            return None
        try:
            owner = psutil.Process(self.intent.pid)
            same = abs(_since_boot(owner) - self.intent.process_started) < 2
            return same and owner.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def is_abandoned(self) -> bool:
        """Whether its submitter has stopped, as far as can be told."""
        lives = self.owner_lives()
        return time.time() - self.intent.time > _PATIENCE_S if lives is None else not lives


def current_user() -> str:
    """As SLURM sees it. `$USER` may be another's, whose queue would lack this user's jobs."""
    return psutil.Process().username()


def read_submissions(campaign: Campaign) -> dict[str, Submission]:
    """All submissions by name, having given up those whose submitter stopped half-way."""
    submissions = {}
    index = _job_index(campaign)
    for folder in campaign.folder.glob("submissions/*/"):
        submission = Submission.read(campaign, folder.name)
        is_whole = submission and submission.outcome
        if not is_whole and _went_ahead(campaign, folder, submission, index):
            submission = _recovered(campaign, folder.name, index)
        elif submission and submission.outcome is None and submission.is_abandoned():
            submission = submission.give_up("the command that was submitting it stopped")
        if submission:
            submissions[submission.name] = submission
    return submissions


def _went_ahead(
    campaign: Campaign, folder: Path, submission: Submission | None, index: JobIndex
) -> bool:
    """Whether it got past writing both of its records, so that one that is absent was lost."""
    if submission and submission.intent.resources is None:
        return any(
            (campaign.attempt(job.run.id, job.attempt).folder / Started.FILE).exists()
            for job in index.jobs_of(folder.name)
        )
    if any((folder / name).exists() for name in (Outcome.FILE, RELEASED)):
        return True
    # A log alone may be of an earlier campaign at this path, whose job SLURM has just started.
    return any(folder.glob("*_log.out")) and bool(submission or index.jobs_of(folder.name))


def recovered_submissions(campaign: Campaign, names: Iterable[str]) -> dict[str, Submission]:
    """Those that attempts name, though nothing of them is on record."""
    index = _job_index(campaign)
    return {name: _recovered(campaign, name, index) for name in names}


def _recovered(campaign: Campaign, name: str, index: JobIndex) -> Submission:
    """A submission that has lost records, as its attempts and submitit's files show it."""
    folder = campaign.submission_folder(name)
    submission = Submission.read(campaign, name)
    if submission and submission.outcome:  # its submitter has just written them
        return submission
    intent = submission.intent if submission else None
    outcome = Outcome.read(folder)
    jobs = {(job.run.id, job.attempt): job for job in index.jobs_of(name)}
    if outcome is None:
        warn_missing(folder / Outcome.FILE, "its jobs are found from other files and the queue")
        outcome = Outcome(
            job_id=LOCAL if campaign.manifest.local else UNKNOWN_JOB, elements=[list(jobs)]
        )
        pickled = pickled_elements(folder)
        if pickled and jobs.keys() <= {member for element in pickled[1] for member in element}:
            outcome = Outcome(job_id=pickled[0], elements=pickled[1])
    shapes = ([jobs[m].resources for m in element if m in jobs] for element in outcome.elements)
    shape = None if campaign.manifest.local else _largest(shapes)
    held_gpus = campaign.spec.slurm.held_gpus(shape.gpus) if shape else None
    if intent is None:
        warn_missing(folder / Intent.FILE, "its jobs are taken to belong to the folder's owner")
        intent = Intent(
            time=0,
            user=_owner(folder if folder.exists() else campaign.folder),
            host="",
            pid=0,
            process_started=0,
            cluster=None,
            resources=shape,
            held_gpus=held_gpus,
            folder=submitted_from(folder / BATCH_SCRIPT),
        )
    elif outcome.job_id == UNKNOWN_JOB:
        intent = intent.model_copy(update={"resources": shape, "held_gpus": held_gpus})
    return Submission(folder, intent, outcome)


def _job_index(campaign: Campaign) -> JobIndex:
    return JobIndex(campaign.folder, [run.id for run in campaign.runs])


def _largest(elements: Iterable[list[Resources]]) -> Resources:
    """A shape that costs as much as the dearest element, whose attempts run in turn."""
    shapes = (
        max(members, key=lambda shape: shape.gpus).model_copy(
            update={"time_s": sum(shape.time_s for shape in members)}
        )
        for members in elements
        if members
    )
    nothing = Resources(nodes=0, gpus_per_node=0, cpus_per_node=0, time_s=0)
    return max(shapes, key=lambda shape: shape.gpu_hours, default=nothing)


def _owner(path: Path) -> str:
    with suppress(KeyError, OSError):
        return path.owner()
    return current_user()


def _since_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()
