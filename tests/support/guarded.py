"""Running a Python as a job's program runs, under the guard; and seeing what became of files."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

from hpcbench.launch import protection
from hpcbench.launch.launchers import PROBE_FOLDER
from hpcbench.probe.settings import ATTEMPT_VARIABLE
from hpcbench.store.job import Job
from support.ranks import write_job


def snapshot(folder):
    """All that a backup would hold of each file and link, by its relative path."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink():
                content = path.readlink()
            elif path.is_dir():
                content = "folder"
            else:
                content = path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode
            found[str(path.relative_to(folder))] = content
    return found


class Guarded:
    """One attempt, whose program works in `home`."""

    def __init__(self, tmp_path, **workload):
        self.home = tmp_path / "home"
        self.home.mkdir(exist_ok=True)
        self.attempt = tmp_path / "link"  # as a running attempt's folder is
        self.attempt.symlink_to(write_job(tmp_path / "attempt", workload=workload))
        protection.prepare(self.attempt)
        job = Job.load(self.attempt).model_copy(update={"workdir": str(self.home)})
        self.variables = protection.guard_environment(job, self.attempt)
        self.variables |= {ATTEMPT_VARIABLE: str(self.attempt), "PYTHONPATH": str(PROBE_FOLDER)}

    def python(self, *arguments, python=sys.executable, status=0):
        done = subprocess.run(
            [python, *map(str, arguments)],
            env=os.environ | self.variables,
            cwd=self.home,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout

    def run(self, code, **options):
        return self.python("-c", dedent(code), **options)

    def unguarded(self, code):
        subprocess.run([sys.executable, "-c", dedent(code)], cwd=self.home, check=True)
