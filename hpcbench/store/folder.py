"""The campaign folder: plain files that are written once, and can be moved anywhere.

campaign.json                   the format, the kind, the resolved spec and the runs
additions/2.json                a later spec that added runs, in the same form
copies/1.json, 2.json           a copy of each of those, in case it is purged
runs/<run>/attempt-1/           job.json, logs, result.json or verdict.json, and the user's files/
scripts/<sha256>/               the user's script as it was submitted
submissions/<name>/             an array's batch script, job id and SLURM's own logs
"""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, JsonValue, ValidationError

from hpcbench import __version__
from hpcbench.atomic_files import draft_name, write_once, writing
from hpcbench.errors import HpcbenchError, InputError, suggest
from hpcbench.files import FORMAT, Record, read_record, user_path
from hpcbench.spec import Spec
from hpcbench.spec.grid import strong_batch
from hpcbench.spec.run import Run, vary_key
from hpcbench.store import migrate
from hpcbench.store.job import JOB, RESULT, Job, Prepared
from hpcbench.store.migrate import UNFINISHED as UNFINISHED
from hpcbench.store.privacy import access_mode
from hpcbench.store.recovery import stored_jobs, warn_missing
from hpcbench.store.result import Result, read_result
from hpcbench.store.revision import Revision
from hpcbench.store.stored import read_stored, stored_json
from hpcbench.store.verdict import Verdict

MANIFEST = "campaign.json"
VERDICT = "verdict.json"
BATCH_SCRIPT = "batch.sh"
_COPIES = "copies"
SMOKE = "smoke"
"""The sub-folder for smoke tests and checks, each of which is a campaign of its own."""

Kind = Literal["benchmark", "smoke", "tune", "check"]
"""What a campaign is for, which decides the work that its jobs do."""


class FolderGoneError(HpcbenchError):
    """A campaign's folder is no longer at the path that a job or a command knows it by."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"{folder}: was moved or deleted while its runs were under way")


class JobInputs(Record):
    """The files that the runs with these `vary` values were submitted with."""

    vary: dict[str, JsonValue] = {}
    prepared: Prepared = Prepared()
    program_files: dict[str, str] = {}
    revision: Revision | None = None


class Manifest(Record):
    """`campaign.json`, or an addition to it."""

    format: int = FORMAT
    id: str = ""
    """The name in plain characters, a dot and a random ending. `Campaign.create` sets it."""
    created: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    version: str = __version__
    kind: Kind = "benchmark"
    local: bool
    auto_device: str
    """What `device: auto` stands for in this campaign."""
    workdir: str
    """The jobs' working directory."""
    inputs: list[JobInputs] = []
    spec: Spec
    runs: list[Run]


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at a run."""

    folder: Path
    number: int

    def job(self) -> Job:
        return read_stored(Job, self.folder / JOB)

    def result(self) -> Result | None:
        """Its result, valid or not; None if it has none. Raises `InputError` for a damaged one."""
        path = self.folder / RESULT
        if not path.exists():
            return None
        return migrate.upgrade_result(read_result(path), self.folder)

    def valid_result(self) -> Result | None:
        """Its result, if the figures in it may be used."""
        with suppress(InputError):
            if (result := self.result()) and not result.invalid:
                return result
        return None

    def verdict(self) -> Verdict | None:
        """How it ended, once `status` has found that it left no valid result."""
        with suppress(OSError, ValidationError):
            return Verdict.model_validate_json((self.folder / VERDICT).read_bytes())
        return None


def counted_attempt(attempts: Sequence[Attempt]) -> tuple[Attempt, Result] | None:
    """Of a run's attempts, the one that counts, with its result: the latest with a valid one."""
    for attempt in reversed(attempts):
        if result := attempt.valid_result():
            return attempt, result
    return None


@dataclass(frozen=True)
class Campaign:
    """A campaign folder. Its manifest has the latest spec, and the runs of all additions."""

    folder: Path
    manifest: Manifest
    revision: int = 1

    @classmethod
    def open(cls, folder: str | os.PathLike[str], *, to_run: bool = False) -> Self:
        """With `to_run`, a spec that only a later release can run is refused."""
        folder = user_path(folder)
        if not is_campaign(folder):
            problem = f"holds no {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder}: {problem}; give the folder that `submit` made, in runs/")
        if to_run:
            require_utf8(folder)
        parts, revision = _read_manifests(folder, to_run)
        # Runs that were recovered from their jobs come first, in a part without an id.
        first = next((part for part in parts if part.id), parts[0])
        first = migrate.upgrade_manifest(first, folder)
        # Two commands may have recovered and added the same runs.
        runs = {run.id: run for part in parts for run in part.runs}
        merged = {
            "id": first.id,
            "kind": first.kind,
            "runs": list(runs.values()),
            "inputs": [each for part in parts for each in part.inputs],
        }
        return cls(folder, parts[-1].model_copy(update=merged), revision)

    @classmethod
    def create(cls, folder: Path, manifest: Manifest) -> Self:
        """Start a campaign in `folder`, or open the one that another process just started."""
        plain = re.sub(r"[^A-Za-z0-9_]+", "-", manifest.spec.name).strip("-")[:24] or "hpcbench"
        manifest = manifest.model_copy(update={"id": f"{plain}.{os.urandom(6).hex()}"})
        _write_revision(folder, 1, manifest)
        return cls.open(folder)

    def reopen(self, *, to_run: bool = False) -> Self:
        """This campaign with its latest additions. Another that has taken its path is refused."""
        if is_campaign(self.folder):
            now = self.open(self.folder, to_run=to_run)
            if now.id == self.id:
                return now
        raise FolderGoneError(self.folder)

    def add(self, addition: Manifest) -> bool:
        """Record a later spec and its new runs. False if another process added some first."""
        addition = addition.model_copy(update={"id": self.id, "kind": self.kind})
        return _write_revision(self.folder, self.revision + 1, addition)

    @property
    def id(self) -> str:
        """Tells this campaign from any other of its name, wherever its folder is moved."""
        return self.manifest.id

    @property
    def plain_name(self) -> str:
        """The name in plain characters. With a random ending, it names each of its jobs."""
        return self.id.partition(".")[0]

    @property
    def kind(self) -> Kind:
        return self.manifest.kind

    @property
    def spec(self) -> Spec:
        return self.manifest.spec

    @property
    def runs(self) -> list[Run]:
        return self.manifest.runs

    @cached_property
    def whole_spec(self) -> Spec:
        """The latest spec, with a grid that covers the runs of every addition."""
        return self.spec if self.revision == 1 else _covering(self.spec, self.runs)

    @property
    def is_smoke(self) -> bool:
        return self.kind == "smoke"

    def select(self, patterns: Iterable[str]) -> list[str]:
        """The runs that these ids or patterns name. One that names none is an error."""
        ids = [run.id for run in self.runs]
        chosen: dict[str, None] = {}
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (matching := [run_id for run_id in ids if fnmatchcase(run_id, pattern)]):
                raise InputError(f"{self.folder}: has no run {pattern}; {suggest(pattern, ids)}")
            chosen |= dict.fromkeys(matching)
        return list(chosen)

    def attempts(self, run_id: str) -> list[Attempt]:
        """A run's attempts, oldest first."""
        home = self.folder.joinpath("runs", run_id)
        numbers = (name[8:] for name in _names(home) if name.startswith("attempt-"))
        return [
            Attempt(home / f"attempt-{number}", number)
            for number in sorted(int(number) for number in numbers if number.isdecimal())
        ]

    def attempt(self, run_id: str, number: int) -> Attempt:
        return Attempt(self.folder.joinpath("runs", run_id, f"attempt-{number}"), number)

    def claim(self, job: Job) -> bool:
        """Create the job's attempt, whole. Of several processes that try, exactly one succeeds."""
        folder = self.attempt(job.run.id, job.attempt).folder
        draft = draft_name(folder)
        mode = access_mode(job)
        draft.mkdir(mode, parents=True)
        try:
            with writing(folder / JOB):
                (draft / JOB).touch(mode & 0o666)
                (draft / JOB).write_text(stored_json(job), encoding="utf-8")
            draft.rename(folder)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
        return True

    def submission_folder(self, name: str) -> Path:
        return self.folder / "submissions" / name

    def batch_script(self, job: Job) -> str | None:
        """The script that SLURM ran for a job; None for a local one."""
        path = self.submission_folder(job.submission) / BATCH_SCRIPT
        return path.read_text(encoding="utf-8") if path.is_file() else None


def is_campaign(folder: Path) -> bool:
    """Whether the folder holds a campaign, even one whose `campaign.json` is gone."""
    # An attempt's folder alone is no sign: the program of a campaign that is gone may remake it.
    signs = (MANIFEST, f"{_COPIES}/1.json", f"runs/*/attempt-[0-9]*/{JOB}")
    return any(any(folder.glob(sign)) for sign in signs)


def require_utf8(path: Path) -> None:
    """Jobs get their paths from JSON, which cannot hold other bytes."""
    if re.search("[\ud800-\udfff]", str(path.absolute())):
        raise InputError(f"{path.absolute()}: jobs need a path in UTF-8; rename the folder")


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 - four times as fast, over 10,000 runs
    except (FileNotFoundError, NotADirectoryError):
        return []


def _revision_path(folder: Path, revision: int) -> Path:
    return folder / "additions" / f"{revision}.json" if revision > 1 else folder / MANIFEST


def _copy_path(folder: Path, revision: int) -> Path:
    return folder / _COPIES / f"{revision}.json"


def _write_revision(folder: Path, revision: int, manifest: Manifest) -> bool:
    text, mode = stored_json(manifest), access_mode(manifest) & 0o666
    for path in (_revision_path(folder, revision), _copy_path(folder, revision)):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not write_once(path, text, mode=mode):
            return False
    return True


def _read_manifests(folder: Path, to_run: bool) -> tuple[list[Manifest], int]:
    """The manifest and its additions, or what is left of them, and the latest one's number."""
    # Listed first: a run gets its folder only after it is on record.
    run_folders = _names(folder / "runs")
    revisions = {1}
    for name in _names(folder / "additions") + _names(folder / _COPIES):
        if re.fullmatch(r"\d+\.json", name):
            revisions.add(int(name.removesuffix(".json")))
    found = {}
    for revision in sorted(revisions):
        part = _read_revision(folder, revision, to_run)
        if part:
            found[revision] = part
    parts = list(found.values())

    on_record = {run.id for part in parts for run in part.runs}
    stray_jobs = list(stored_jobs(folder, sorted(set(run_folders) - on_record)))
    if not parts and (to_run or not stray_jobs):
        raise InputError(
            f"{folder / MANIFEST}: is missing, so the campaign's spec is not known; restore "
            "it, or start a new campaign with --out"
        )
    first_lost = min(set(range(1, len(found) + 2)) - found.keys())
    if stray_jobs or first_lost < max(revisions):
        consequence = "its runs are read from their job.json"
        if parts:
            consequence = (
                "its submitted runs are read from their job.json. Submit its spec again to restore "
                "its other runs and its budget"
            )
        warn_missing(_revision_path(folder, first_lost), consequence)
    if stray_jobs:
        parts.insert(0, _manifest_of(folder, stray_jobs))
    return parts, max(revisions)


def _read_revision(folder: Path, revision: int, to_run: bool) -> Manifest | None:
    path, copy = _revision_path(folder, revision), _copy_path(folder, revision)
    if path.exists():
        try:
            return read_stored(Manifest, path, to_run=to_run)
        except InputError as error:
            if not _is_cut_short(path, copy):
                if read_record(path) or not os.access(path, os.R_OK):
                    raise
                advice = "restore it, or remove it to read what the other files hold"
                raise InputError(f"{error}; {advice}") from None
    if not copy.exists():
        return None
    warn_missing(path, f"its copy, {copy}, is read instead")
    return read_stored(Manifest, copy, to_run=to_run)


def _is_cut_short(path: Path, copy: Path) -> bool:
    """As by a full disk or a crash. Any other difference may be an edit, to be put right."""
    with suppress(OSError):
        part, whole = path.read_bytes().rstrip(b"\0"), copy.read_bytes()
        return whole != part and whole.startswith(part)
    return False


def _manifest_of(folder: Path, jobs: list[Job]) -> Manifest:
    """The runs that these attempts belong to, and as much of their spec as they hold."""
    originals = sorted(jobs, key=lambda job: (bool(job.changes), job.attempt))
    runs: dict[str, Run] = {}
    inputs: dict[str, JobInputs] = {}
    for job in originals:
        runs.setdefault(job.run.id, job.run)
        files = JobInputs(vary=job.run.vary, prepared=job.prepared, program_files=job.program_files)
        inputs.setdefault(vary_key(job.run.vary), files)
    job, ordered = originals[0], sorted(runs.values(), key=lambda run: (run.repeat, run.gpus))
    sections = {name: getattr(job, name) for name in ("workload", "batch", "measure", "slurm")}
    return Manifest(
        created="",
        local=not any(folder.glob(f"submissions/*/{BATCH_SCRIPT}")),
        auto_device=job.workload.device,
        workdir=job.workdir,
        inputs=list(inputs.values()),
        spec=_covering(Spec(name=job.campaign, **sections), ordered),
        runs=ordered,
    )


def _covering(spec: Spec, runs: list[Run]) -> Spec:
    """The spec with the smallest grid that holds these runs."""
    grid = spec.grid.model_copy(
        update={
            "gpus": tuple(sorted({run.gpus for run in runs})),
            "cpus_per_gpu": tuple(sorted({run.cpus_per_gpu for run in runs})),
            "scaling": tuple(dict.fromkeys(run.scaling for run in runs)),
            "repeats": max(run.repeat for run in runs),
            "vary": {
                key: tuple({repr(run.vary[key]): run.vary[key] for run in runs}.values())
                for key in runs[0].vary
            },
        }
    )
    # Strong scaling keeps the global batch that the first grid implied.
    batch, kept = spec.batch, {run.global_batch for run in runs if run.scaling == "strong"}
    if len(kept) == 1 and (
        spec.workload.ranks_per_replica or kept != {strong_batch(batch, grid.gpus)}
    ):
        batch = batch.model_copy(update={"global_": kept.pop()})
    return spec.model_copy(update={"grid": grid, "batch": batch})
