"""`job.json`: everything that one attempt needs to run, fixed when it is submitted."""

from datetime import timedelta
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue

from hpcbench import __version__
from hpcbench.files import FORMAT, Record, read_record
from hpcbench.probe.settings import PROGRESS
from hpcbench.spec import BatchSpec
from hpcbench.spec.measure import Measure
from hpcbench.spec.run import Run
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.stated import is_among, stated_keys
from hpcbench.spec.workload import Workload
from hpcbench.store.stored import read_stored

JOB = "job.json"
RESULT = "result.json"
USER_FILES = "files"
"""The folder in an attempt that `{attempt_dir}` names, apart from hpcbench's own files."""


class Prepared(Record):
    """Where `prepare` put a workload's files."""

    model: str | None = None
    data: str | None = None


class Resources(Record):
    """What an attempt asks of SLURM. Attempts with equal resources share an array."""

    nodes: int
    gpus_per_node: int
    cpus_per_node: int
    time_s: int
    memory_mb: int | None = None
    """Per node. None leaves it to SLURM."""
    exclude: tuple[str, ...] = ()

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def gpu_hours(self) -> float:
        """The cost of running to the time limit."""
        return self.gpus * self.time_s / 3600


class Job(Record):
    """One attempt at a run. Its workload has `vary` and `--set` applied, and no `auto` device."""

    format: int = FORMAT
    version: str = __version__
    campaign: str
    run: Run
    attempt: int = 1
    workload: Workload
    batch: BatchSpec
    measure: Measure
    loader_workers: int
    threads: int
    resources: Resources
    prepared: Prepared = Prepared()
    slurm: Slurm = Field(default_factory=Slurm)
    workdir: str = "."
    overrides: dict[str, JsonValue] = {}
    """Everything that `resubmit --set` has set for this run, by dotted key."""
    changes: dict[str, JsonValue] = {}
    """The overrides that make the measurement differ from the spec's."""
    program_files: dict[str, str] = {}
    """The SHA-256 of the user's program and of the local modules that it imports, by path."""
    script_sha256: str | None = None
    """One digest of them all."""
    submission: str = ""
    """The name of the submission that carries it, which is also the SLURM job's name."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        return read_stored(cls, folder / JOB, to_run=True)

    def states(self, key: str) -> bool:
        """Whether a dotted key such as `batch.per_device`, or any key of a section, was set.

        The spec, its site, `vary`, `--set` or a trial may have set it, also to its default value.
        `workload.device` and `workload.precision` always count, since a job has them resolved.
        """
        return is_among(key, stated_keys(self))

    @property
    def step_timeout(self) -> timedelta:
        """How long a program whose steps are timed may go without progress."""
        return self.measure.hang_timeout or timedelta(minutes=15 if self.workload.compile else 5)

    @property
    def hang_timeout(self) -> timedelta | None:
        """The same from the job's start. A program that may never train has none by default."""
        return self.step_timeout if self.workload.requires_steps else self.measure.hang_timeout

    @property
    def states_batch(self) -> bool:
        """Whether the spec says what the batch is. A default says nothing of a user's program."""
        placeholders = ("{micro_batch}", "{global_batch}")
        passed_on = any(name in self.workload.command_line for name in placeholders)
        return passed_on or self.states("batch")


def describe_progress(folder: Path) -> str:
    """Such as `measuring, step 12 of 40`."""
    progress = read_record(folder / PROGRESS) or {}
    step, of = progress.get("step"), progress.get("of")
    steps = "" if step is None else f", step {step}" + (f" of {of}" if of else "")
    return f"{progress.get('phase', '')}{steps}"
