"""The small files that an attempt leaves in its folder as it runs, beside its logs."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar, Literal, Self, TypeVar

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError

from hpcbench.atomic_files import write_once
from hpcbench.files import Record
from hpcbench.findings import Finding
from hpcbench.probe.settings import STOPPED
from hpcbench.store.verdict import Cause

LAUNCH_LOG = "launch.log"
"""What srun, SLURM and the nodes' launchers said."""
NODE_ENDS = "node-ends.jsonl"
"""The standard output of the nodes' launchers: one `NodeEnd` a line."""
WARNINGS = "warnings.jsonl"
"""What the first node saw while it started the ranks: one `Finding` a line."""
CANCELLED = "cancelled"
"""An empty file, left by `hpcbench cancel`."""
SUSPENDED = "suspended"
"""Left in an attempt's folder when its job is woken, as from a suspension."""

MEMORY_KILL = (
    r"oom[-_]kill event|OOM Killed|Exceeded (?:job|step) memory limit|exceeded memory limit \(|"
    ": Out Of Memory"
)
"""How SLURM reports a kill for memory in `launch.log`."""
GPU_OUT_OF_MEMORY = "|".join(
    [
        "(CUDA|HIP|XPU|MPS backend) out of memory(?!.*more than 1EB)",
        r"(CUDA( driver| runtime)? error|HIP error|Error \[(CUDA|HIP)\]): out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
        "(CU|HIP)(BLAS|SPARSE|SOLVER|DNN)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "rocblas_status_memory_error|miopenStatusAllocFailed",
        r"HSA_STATUS_ERROR_OUT_OF_RESOURCES.*Available Free mem : 0 MB",
        "([Cc]uda|HIP) failure:? (2 )?'out of memory'",
        "Failed to CUDA (calloc|malloc)",
        r"(?i:cuda (runtime )?error) ?\(?\d*\)? ?:.{0,80}out of memory",
        "RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|Out of memory allocating",
    ]
)
"""How torch and the GPU's libraries report it in a node's log."""

StopReason = Literal["signal", "cancel", "time-limit", "hang", "edit", "lost", "protected-file"]
_R = TypeVar("_R")


class Note(Record):
    """A record with a fixed file name, written once."""

    model_config = ConfigDict(allow_inf_nan=False)

    FILE: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if it is missing or damaged."""
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((folder / cls.FILE).read_bytes())
        return None

    def write(self, folder: Path) -> bool:
        """False if it was there already."""
        return write_once(folder / self.FILE, self.model_dump_json())


class Started(Note):
    """The attempt has its nodes."""

    FILE = "started.json"

    time: float
    hosts: tuple[str, ...]
    memory_mb: int | None = None
    """Per node, as SLURM granted it."""


class Ended(Note):
    """All of the attempt's processes are gone."""

    FILE = "ended.json"

    time: float
    elapsed_s: float
    status: int
    stopped: StopReason | None = None
    """Why the conductor ended it, if it did."""
    message: str = ""


class NodeEnd(Record):
    """How one node's program ended."""

    node: int
    status: int
    elapsed_s: float
    signal: int | None = None
    """The signal that told the launcher to stop, if one did."""
    oom_kills: int = 0
    """Kills for memory in its control group, which other jobs may share."""
    cause: Cause | None = None
    message: str = ""
    advice: str = ""
    network: dict[str, JsonValue] | None = None
    """On several nodes, what its networks carried."""


class RankError(Record):
    """`error-<rank>.json`: the exception that ended a rank."""

    node: int
    time: float
    message: str
    cause: Cause | None = None
    earlier: tuple[str, ...] = ()
    """The exceptions that were being handled when it was raised, nearest first."""


def node_ends(folder: Path) -> list[NodeEnd]:
    """The nodes that reported, earliest first. `srun --label` and prologs add text of their own."""
    return _valid(NodeEnd, re.findall(r"\{.*\}", read_ends(folder / NODE_ENDS, 2**26)))


def add_launch_warning(folder: Path, warning: Finding) -> None:
    with (folder / WARNINGS).open("a", encoding="utf-8") as warnings:
        print(json.dumps(asdict(warning)), file=warnings)


def launch_warnings(folder: Path) -> list[Finding]:
    return _valid(Finding, read_ends(folder / WARNINGS).splitlines())


def note_wake_up(folder: Path, *_: object) -> None:
    """A handler for SIGCONT, which adds one byte for each."""
    with suppress(OSError), (folder / SUSPENDED).open("ab") as marks:
        marks.write(b"\n")


def was_suspended(folder: Path) -> bool:
    """SLURM also sends one SIGCONT just before it stops a job."""
    try:
        wake_ups = max(1, (folder / SUSPENDED).stat().st_size)
    except OSError:
        return False
    return wake_ups > 1 or not (folder / STOPPED).exists()


def rank_errors(folder: Path) -> list[RankError]:
    """The ranks' exceptions, earliest first."""
    errors = _valid(RankError, map(read_ends, _numbered(folder, "error", "json").values()))
    return sorted(errors, key=lambda error: error.time)


def node_logs(folder: Path) -> dict[int, Path]:
    """Each node's log, in the order of their ranks."""
    return _numbered(folder, "node", "log")


def nccl_logs(folder: Path) -> dict[str, Path]:
    """One of NCCL's own logs that holds a warning, for each host that has any."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("nccl-*.log")):
        host = path.stem.removeprefix("nccl-").rpartition("-")[0]
        if host not in found and "NCCL WARN" in read_ends(path, 2**16):
            found[host] = path
    return found


def _numbered(folder: Path, stem: str, suffix: str) -> dict[int, Path]:
    numbers = {path.stem.partition("-")[2]: path for path in folder.glob(f"{stem}-*.{suffix}")}
    return dict(sorted((int(text), path) for text, path in numbers.items() if text.isdecimal()))


def _valid(kind: type[_R], texts: Iterable[str]) -> list[_R]:
    records, reader = [], TypeAdapter(kind)
    for text in texts:
        with suppress(ValidationError):
            records.append(reader.validate_json(text))
    return records


def read_ends(path: Path, each_bytes: int = 2**19) -> str:
    """A log's text, without its middle if it is long; empty if it cannot be read."""
    try:
        with path.open("rb") as stream:
            head = stream.read(each_bytes)
            start = max(stream.seek(0, 2) - each_bytes, len(head))
            stream.seek(start)
            data = head + b"\n" * (start > len(head)) + stream.read(each_bytes)
    except OSError:
        return ""
    return data.decode(errors="replace")
