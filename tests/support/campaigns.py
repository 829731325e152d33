"""A campaign of `faulty.py` in a folder of its own, and the checks that every fault must pass."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

import hpcbench
from support.cluster import wait_for
from support.commands import write_spec

FAULTY = Path(__file__).with_name("faulty.py")
AS_COMMAND = {"command": [sys.executable, "-S", str(FAULTY)], "device": "cpu"}
AS_SCRIPT = {"script": str(FAULTY), "timing": "wall", "device": "cpu", "writes": "starts"}
ONE = "weak-g1-c1-r1"


class Bench:
    """Lives in the working directory, which the test has to itself."""

    def __init__(self, fault=None, *, workload=AS_COMMAND, out="runs/bench", **sections):
        self.folder = Path(out).absolute()
        sections["grid"] = {"gpus": 1, "cpus_per_gpu": 1} | sections.get("grid", {})
        sections["slurm"] = {"gpus_per_node": 2} | sections.get("slurm", {})
        self.spec = write_spec(Path.cwd(), workload=workload, **sections)
        self.fault(fault)

    @staticmethod
    def fault(text):
        Path("fault").write_text(text) if text else Path("fault").unlink(missing_ok=True)

    def submit(self, *overrides, **options):
        return hpcbench.submit(hpcbench.load_spec(self.spec, overrides), self.folder, **options)

    def resubmit(self, *overrides, **options):
        return hpcbench.resubmit(self.folder, overrides=overrides, **options).decisions

    def runs(self):
        return hpcbench.status(self.folder).runs

    def states(self):
        return [run.cause or run.state for run in self.runs()]

    def until(self, *states):
        wait_for(lambda: self.states() == list(states), states)
        return self.runs()

    def ended(self):
        """The runs, once none is pending, running or unknown."""
        wait_for(lambda: not {"pending", "running", "unknown"} & set(self.states()), "the end")
        return self.runs()

    def up(self, count=1):
        """The files of the ranks that wait, once there are `count` of them."""
        wait_for(lambda: len(list(Path().glob("up-*"))) >= count, "the ranks")
        return sorted(Path().glob("up-*"))

    def starts(self):
        lines = Path("starts").read_text().splitlines() if Path("starts").exists() else []
        return [line.split() for line in lines]

    def processes(self):
        """Whatever is still alive of its attempts."""
        found = []
        for process in psutil.process_iter(["environ", "status"]):
            attempt = (process.info["environ"] or {}).get("HPCBENCH_ATTEMPT", "")
            if attempt.startswith(str(self.folder)) and process.info["status"] != "zombie":
                found.append(process)
        return found

    def recovers(self, *overrides, keep_fault=False, **options):
        """Resubmit, and check that every run then has exactly one result."""
        if not keep_fault:
            self.fault(None)
        decisions = self.resubmit(*overrides, **options)
        self.has_one_result_per_run()
        return decisions

    def has_one_result_per_run(self):
        runs = self.ended()
        assert [(run.state, run.detail) for run in runs] == [("done", "")] * len(runs)
        campaign = hpcbench.status(self.folder).campaign
        for run in runs:
            attempts = campaign.attempts(run.run.id)
            assert [a.number for a in attempts if a.verdict() is None] == [run.attempt]
        assert self.resubmit() == []


def wrap(monkeypatch, program, body):
    """Put a shell script in front of one of SLURM's programs, which it can call as $real."""
    folder = Path("bin").absolute()
    folder.mkdir(exist_ok=True)
    path = folder / program
    path.write_text(f"#!/bin/bash\nreal={shutil.which(program)}\n{body}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return path


@contextmanager
def closed_queue(cluster):
    """Jobs are accepted, and stay pending."""
    cluster.run("scontrol", "update", "partition=gpu", "state=down")
    try:
        yield
    finally:
        cluster.run("scontrol", "update", "partition=gpu", "state=up")


def start(*arguments, **options):
    """Start the command line, as in another terminal."""
    return subprocess.Popen([sys.executable, "-m", "hpcbench", *map(str, arguments)], **options)
