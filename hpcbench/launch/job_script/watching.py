"""The reasons for which the conductor ends a job script that cannot give a right result."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hpcbench.launch.job_script.files import VARIABLES
from hpcbench.probe.job_script.marks import FOLDER, MARKS, REFUSAL
from hpcbench.probe.settings import PROGRESS


def note_unguarded_process(attempt: Path) -> None:
    """Refuse the run if a process on this node has loaded torch without the probe and its guard."""
    if (attempt / PROGRESS).exists():
        return
    for process in _job_processes():
        with suppress(OSError, psutil.Error):
            # Asked again, since a process that is ending has closed its files.
            if _has_torch(process) and not _has_probe(process) and _has_torch(process):
                message = (
                    "the script's Python started without hpcbench's probe, so it was ended before "
                    "it could change any file. Put `env PYTHONPATH=$PYTHONPATH` directly before "
                    "it, without -I, -E or -S; in a container, also mount $_HPCBENCH_MOUNTS. It "
                    "must be Python 3.9 or later"
                )
                (attempt / FOLDER / MARKS / REFUSAL).write_text(message, encoding="utf-8")
                return


def _has_torch(process: psutil.Process) -> bool:
    if "python" not in Path(process.exe()).name:
        return False
    return b"/libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()


def _has_probe(process: psutil.Process) -> bool:
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # it has been closed meanwhile
            if descriptor.readlink().match(f"{FOLDER}/{VARIABLES}"):
                return True
    return False


def _job_processes() -> Iterator[psutil.Process]:
    """The script's own, and those of its steps, which SLURM's daemon starts."""
    roots = [psutil.Process()]
    step = f"slurmstepd: [{os.environ['SLURM_JOB_ID']}."
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"] == "slurmstepd":
                title = " ".join(process.cmdline())
                if title.startswith(step) and not title.startswith(f"{step}batch"):
                    roots.append(process)
    for root in roots:
        with suppress(psutil.Error):
            yield from root.children(recursive=True)
