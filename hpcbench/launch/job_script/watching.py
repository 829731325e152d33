"""The reasons for which the conductor ends a job script that cannot give a right result."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hpcbench.atomic_files import write_once
from hpcbench.launch.job_script.files import VARIABLES
from hpcbench.probe.job_script.marks import FOLDER, MARKS, REFUSAL
from hpcbench.probe.settings import PROGRESS


def note_unguarded_process(attempt: Path, submit_dir: str) -> None:
    """Refuse the run if a process on this node has loaded torch without the probe and its guard."""
    # From then on the training is known to have both, and may start helpers without.
    if (attempt / FOLDER / MARKS / "trained").exists() or (attempt / PROGRESS).exists():
        return
    for process in _job_processes():
        with suppress(OSError, psutil.Error):
            if _is_unguarded(process) and not _is_another_jobs(process, submit_dir):
                message = (
                    "the script's Python started without hpcbench's probe, so it was ended before "
                    "it could change any file. Put `env PYTHONPATH=$PYTHONPATH` directly before "
                    "it, without -I, -E or -S; in a container, also mount $_HPCBENCH_MOUNTS. It "
                    "must be Python 3.9 or later"
                )
                write_once(attempt / FOLDER / MARKS / REFUSAL, message, sync=False)
                return


def _is_unguarded(process: psutil.Process) -> bool:
    if not _has_torch(process) or _has_probe(process):
        return False
    # A process closes its files as it ends, and so does a fork that is about to start a program.
    is_fork = process.cmdline() == psutil.Process(process.ppid()).cmdline()
    return not is_fork and _has_torch(process)


def _is_another_jobs(process: psutil.Process, submit_dir: str) -> bool:
    """Where several clusters share a machine, so may their jobs' ids."""
    return process.environ().get("SLURM_SUBMIT_DIR", submit_dir) != submit_dir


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
