"""What other files still tell about a record that is missing, as after a purge of scratch.

Nothing is written: each command reads what is left, and warns once of each missing record.
"""

import logging
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from hpcbench.errors import InputError
from hpcbench.store.job import JOB, Job
from hpcbench.store.stored import read_stored

logger = logging.getLogger(__name__)

AttemptId = tuple[str, int]

_PICKLE = re.compile(r"(\d+)(?:_(\d+))?_submitted\.pkl")
_PICKLED_ATTEMPT = re.compile(rb"/runs/([\w.+-]+)/attempt-(\d+)[^\d/]")


@cache
def warn_missing(record: Path, consequence: str) -> None:
    logger.warning("%s is missing or damaged; %s.", record, consequence)


def stored_jobs(campaign: Path, run_ids: Iterable[str]) -> Iterator[Job]:
    """The `job.json` of each attempt at these runs, where it can be read."""
    for run_id in run_ids:
        for path in sorted(campaign.joinpath("runs", run_id).glob(f"attempt-*/{JOB}")):
            with suppress(InputError):
                if (job := read_stored(Job, path)).run.id == run_id:
                    yield job


@dataclass
class JobIndex:
    """The attempts of each submission. Every `job.json` is read once, when first needed."""

    campaign: Path
    run_ids: list[str]

    def jobs_of(self, submission: str) -> list[Job]:
        return self._by_submission.get(submission, [])

    @cached_property
    def _by_submission(self) -> dict[str, list[Job]]:
        jobs: dict[str, list[Job]] = {}
        for job in stored_jobs(self.campaign, self.run_ids):
            jobs.setdefault(job.submission, []).append(job)
        return jobs


def submitted_from(batch_script: Path) -> str | None:
    """Where a submission's folder was when it was sent: the last word of submitit's script."""
    try:
        last_line = batch_script.read_text().strip().splitlines()[-1]
        return shlex.split(last_line)[-1]
    except (OSError, ValueError, IndexError):
        return None


def pickled_elements(submission: Path) -> tuple[str, list[list[AttemptId]]] | None:
    """The job id and each element's attempts, from the files that submitit left for the job.

    The pickles are searched as bytes. Loading one would run code from a colleague's folder.
    """
    elements: dict[int, list[AttemptId]] = {}
    job_ids = set()
    for path in submission.glob("*_submitted.pkl"):
        if name := _PICKLE.fullmatch(path.name):
            with suppress(OSError):
                found = _PICKLED_ATTEMPT.findall(path.read_bytes())
                elements[int(name[2] or 0)] = [(run.decode(), int(n)) for run, n in found]
                job_ids.add(name[1])
    if len(job_ids) != 1 or sorted(elements) != list(range(len(elements))):
        return None
    return job_ids.pop(), [elements[index] for index in range(len(elements))]
