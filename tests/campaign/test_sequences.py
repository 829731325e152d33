"""Seeded sequences of commands, failures, crashes and lost files, on real Slurm daemons."""

import os
import random
import subprocess
import sys
from collections import Counter

import pytest

import hpcbench
from hpcbench.files import read_record
from hpcbench.store.submissions import read_submissions
from support.campaigns import Bench, closed_queue, start
from support.cluster import wait_for

# Runs a command, and dies by SIGKILL just before its n-th change to a file or call of a program.
CRASH = """
import os, sys
from hpcbench.cli import main
left = int(sys.argv.pop(1))
def hook(event, args):
    global left
    if event in ("os.mkdir", "os.rename", "os.link") or (
        event == "subprocess.Popen" and "release" in args[1]
    ):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
main()
"""


def check(bench, cluster, results):
    """At most one job that can run holds each run, and no result has gone."""
    queued = dict(cluster.queue("%i %.7r"))
    holders = Counter()
    for submission in read_submissions(hpcbench.status(bench.folder).campaign).values():
        for index, members in enumerate(submission.outcome.elements):
            if queued.pop(submission.element_id(index), None):
                holders.update(run for run, _ in members)
    assert set(holders.values()) <= {1}
    assert set(queued.values()) <= {"JobHeld"}, "a job that is not on record can run"
    now = {path: path.read_bytes() for path in bench.folder.glob("runs/*/*/result.json")}
    assert results.items() <= now.items()
    assert len({path.parts[-3] for path in now}) == len(now)
    results |= now


@pytest.mark.parametrize("seed", range(3))
def test_at_most_one_live_attempt_per_run_and_no_result_lost(cluster, seed):
    draw, results = random.Random(seed), {}
    bench = Bench(grid={"gpus": [1, 2]})

    def open_queue(state):
        cluster.run("scontrol", "update", "partition=gpu", f"state={state}")

    def crash(*command):
        argv = [sys.executable, "-B", "-c", CRASH, str(draw.randint(1, 26)), *map(str, command)]
        return subprocess.Popen(argv, stdout=subprocess.DEVNULL)

    def let_run(fault):
        bench.fault(fault)
        open_queue("up")
        wait_for(lambda: {r for (r,) in cluster.queue("%.7r")} <= {"JobHeld"}, "the jobs' end")
        open_queue("down")

    try:
        open_queue("down")
        bench.submit()
        for repeats in (2, 2, 3, 3):
            grow = ("submit", bench.spec, "--set", f"grid.repeats={repeats}")
            retry = ("resubmit", bench.folder, "--only", "*")
            event = draw.choice(["cancel", "fail", "fail", "succeed"])
            if event != "cancel":
                let_run("print EADDRINUSE" if event == "fail" else None)
            elif queue := cluster.queue():
                cluster.run("scancel", draw.choice(queue)[0])
            check(bench, cluster, results)
            for process in [crash(*draw.choice([grow, retry])) for _ in range(2)]:
                assert process.wait() in (0, -9)
            check(bench, cluster, results)
    finally:
        open_queue("up")
    bench.fault(None)
    bench.resubmit()
    bench.ended()
    bench.recovers(only=["*"])
    check(bench, cluster, results)
    assert len(results) == len(bench.runs())
    assert len({(run, attempt) for run, attempt, _ in bench.starts()}) == len(bench.starts())


class Ledger:
    """What the test itself has seen of a campaign, which outlasts the files that it deletes."""

    def __init__(self, bench, cluster, budget):
        self.bench, self.cluster, self.budget = bench, cluster, budget
        self.holds = {}

    def check(self):
        """No run is in two jobs that can run, and these cannot pass the budget."""
        for path in self.bench.folder.glob("submissions/*/outcome.json"):
            outcome = read_record(path) or {"elements": []}
            for index, members in enumerate(outcome["elements"]):
                job = outcome["job_id"] + (f"_{index}" if len(outcome["elements"]) > 1 else "")
                self.holds[job] = [run for run, _ in members]
        queued = [row for row in self.cluster.queue("%i %.7r %l") if row[1] != "JobHeld"]
        holders = Counter(run for job, _, _ in queued for run in self.holds[job])
        assert set(holders.values()) <= {1}
        assert sum(int(limit.partition(":")[0]) for _, _, limit in queued) <= self.budget * 60
        runs = {each.run.id: each.state for each in self.bench.runs()}
        assert {runs.get(run) for run in holders} <= {"pending"}, "a queued job is out of sight"
        return holders


@pytest.mark.parametrize("seed", range(2))
def test_cancel_and_the_budget_hold_among_waiters_crashes_and_lost_files(cluster, seed):
    draw, quiet = random.Random(seed), {"stdout": subprocess.DEVNULL}
    bench = Bench(grid={"repeats": 2}, slurm={"time": "10m"}, budget={"max_gpu_hours": 0.7})
    ledger = Ledger(bench, cluster, 0.7)
    ids = [f"weak-g1-c1-r{repeat}" for repeat in (1, 2)]

    def race():
        """Two commands at once, each of which may die."""
        for each in [
            subprocess.Popen(
                [sys.executable, "-B", "-c", CRASH, str(draw.randint(1, 40)), *command()], **quiet
            )
            for _ in range(2)
        ]:
            assert each.wait(120) in (0, -9)

    def command():
        if draw.random() < 0.3:
            return ["submit", bench.spec, "--set", f"grid.repeats={draw.randint(3, 4)}"]
        longer = f"slurm.time={draw.choice([10, 25, 40])}m"
        return ["resubmit", bench.folder, "--only", draw.choice([*ids, "*"]), "--set", longer]

    def lose_a_file():
        """All or the end of any one, of a kind that is drawn first, so that rare ones come up."""
        kinds = {}
        for path in sorted(bench.folder.rglob("[!.]*"), key=lambda path: path.stat().st_mtime_ns):
            if path.is_file() and path.parent.name != "copies":
                kinds.setdefault(
                    path.name if path.stem.isalpha() else path.parent.name[:3], []
                ).append(path)
        path = draw.choice(kinds[draw.choice(sorted(kinds))])
        os.truncate(path, path.stat().st_size // 2) if draw.random() < 0.3 else path.unlink()

    def cancel_some():
        chosen = draw.choice(ids)
        hpcbench.cancel(bench.folder, only=[chosen])
        assert chosen not in ledger.check()

    def cancel_under_a_waiter():
        bench.resubmit("slurm.time=10m", only=["*"])
        with start(
            "resubmit", bench.folder, "--wait", "--only", "*", stdout=subprocess.PIPE
        ) as waiter:
            assert waiter.stdout.readline()  # it has begun
            hpcbench.cancel(bench.folder)
            waiter.communicate(timeout=120)
        assert not ledger.check()

    with closed_queue(cluster):
        bench.submit()
        events = [race, lose_a_file, cancel_some] * 3 + [lose_a_file, cancel_under_a_waiter]
        for event in draw.sample(events, len(events)):
            ledger.check()
            event()
        ledger.check()
        hpcbench.cancel(bench.folder)
        assert cluster.queue() == []
    bench.resubmit("slurm.time=10m", only=["*"])
    assert {run.state for run in bench.ended()} == {"done"}
    assert sorted(run for run, _, _ in bench.starts()) == sorted(e.run.id for e in bench.runs())
