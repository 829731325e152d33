"""A campaign that is moved or deleted under its jobs, while another takes its path."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import ONE, Bench, closed_queue, start, wrap
from support.cluster import wait_for

TRAIN = """
import os, time
from hpcbench import Recorder
with Recorder() as recorder:
    while not recorder.done:
        open("up-0", "w").close()
        while os.path.exists("fault"):
            time.sleep(0.02)
        time.sleep(0.01)
        recorder.step(samples=8)
"""
GONE = "was moved or deleted while its runs were under way"


def move(folder):
    folder.rename("old")


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def has_left(cluster, job_id):
    return job_id not in [each for each, _ in cluster.queue()]


@pytest.mark.parametrize(("remove", "pack"), [(move, False), (shutil.rmtree, True)])
def test_ranks_that_wake_up_write_nothing_into_the_new_campaign(cluster, remove, pack):
    Path("train.py").write_text(TRAIN)
    workload = {"script": "train.py", "device": "cpu"}
    grid = {"cpus_per_gpu": [1, 2] if pack else [1]}
    measure = {"warmup_steps": 1, "steps": 3}
    bench = Bench("wait", workload=workload, grid=grid, measure=measure, slurm={"pack": pack})
    old_job = bench.submit().runs[0].job_id
    bench.up()
    cluster.run("scontrol", "suspend", old_job)
    wait_for(lambda: {each.status() for each in bench.processes()} == {"stopped"}, "the stop")
    with closed_queue(cluster):
        remove(bench.folder)
        bench.submit()
        before = files(bench.folder)
        bench.fault(None)
        cluster.run("scontrol", "resume", old_job)
        wait_for(lambda: has_left(cluster, old_job), "the old job's end")
        assert files(bench.folder) == before
        assert set(bench.states()) == {"pending"}
    bench.has_one_result_per_run()
    wait_for(lambda: not cluster.queue(), "the new job's end")
    assert not list(Path().rglob(".running-*"))


def test_a_running_job_ends_and_the_moved_folder_says_why(cluster):
    bench = Bench("stubborn", grid={"gpus": [1, 2]}, slurm={"pack": True})
    bench.submit()
    bench.up()
    home, bench.folder = bench.folder, bench.folder.rename(Path("old").absolute())
    wait_for(lambda: not cluster.queue(), "the job's end")
    assert not home.exists()
    assert len(bench.starts()) == 1
    run = bench.ended()[1]
    assert run.cause == "lost"
    assert run.detail == f"its job ended, since this folder was moved from {home}"
    assert run.gpu_hours > 0
    bench.recovers()


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_queued_job_that_starts_later_ends_before_its_set_up(cluster, caplog, repeats):
    bench = Bench(grid={"repeats": repeats}, slurm={"setup": ["echo >> set-ups"]})
    with closed_queue(cluster):
        (old,) = bench.submit().submissions
        shutil.rmtree(bench.folder)
        (new,) = bench.submit().submissions
        (bench.folder / "submissions" / old).mkdir()  # as SLURM does for a log, from 23.02 on
    bench.has_one_result_per_run()
    wait_for(lambda: not cluster.queue(), "the old job's end")
    assert len(bench.starts()) == Path("set-ups").read_text().count("\n") == repeats
    assert [path.name for path in (bench.folder / "submissions").iterdir()] == [new]
    assert "missing" not in caplog.text


def test_a_local_runner_stops_and_takes_none_of_the_new_runs(cluster):
    bench = Bench("wait", grid={"repeats": 2})
    runner = start("submit", bench.spec, "--local", stderr=subprocess.PIPE, text=True)
    bench.up()
    runner.send_signal(signal.SIGSTOP)
    with closed_queue(cluster):
        move(bench.folder)
        bench.submit()
        before = files(bench.folder)
        runner.send_signal(signal.SIGCONT)
        assert GONE in runner.communicate(timeout=120)[1]
        assert (runner.returncode, bench.processes(), len(bench.starts())) == (1, [], 1)
        assert files(bench.folder) == before
        cluster.clear()


def test_a_waiter_does_not_adopt_the_new_campaign(cluster):
    bench = Bench()
    with closed_queue(cluster):
        waiter = start("submit", bench.spec, "--wait", stderr=subprocess.PIPE, text=True)
        wait_for(lambda: list(bench.folder.glob("submissions/*/released")), "its job")
        waiter.send_signal(signal.SIGSTOP)
        move(bench.folder)
        bench.submit()
        waiter.send_signal(signal.SIGCONT)
        assert GONE in waiter.communicate(timeout=120)[1]
        cluster.clear()


def test_a_slow_status_records_no_verdict_in_the_new_campaign(cluster, monkeypatch):
    bench = Bench()
    with closed_queue(cluster):
        bench.submit()
        hpcbench.cancel(bench.folder)
        again = f"mv runs/bench old; {sys.executable} -m hpcbench submit bench.yaml >&2"
        wrap(monkeypatch, "squeue", f'[ -e old ] || {{ {again}; }}; exec $real "$@"')
        with pytest.raises(hpcbench.HpcbenchError, match=GONE):
            bench.states()
        assert bench.states() == ["pending"]
        cluster.clear()


def test_a_search_ends_and_leaves_no_trial_in_the_new_one(cluster):
    script = "touch up-0; while [ -e fault ]; do sleep 0.05; done; echo took 2 s # {micro_batch}"
    output = {"pattern": r"took (\d+) s", "kind": "time"}
    workload = {"command": ["sh", "-c", script], "output": output, "device": "cpu"}
    bench = Bench("wait", workload=workload)
    old_job = hpcbench.tune(bench.spec, bench.folder).status.runs[0].job_id
    bench.up()
    with closed_queue(cluster):
        move(bench.folder)
        hpcbench.tune(bench.spec, bench.folder)
        before = files(bench.folder)
        wait_for(lambda: has_left(cluster, old_job), "the old job's end")
        assert files(bench.folder) == before
        cluster.clear()


def test_a_folder_that_the_old_program_made_again_is_no_attempt_of_the_new_campaign():
    bench = Bench()
    left = bench.folder / "runs" / ONE / "attempt-1" / "files"
    left.mkdir(parents=True)
    (run,) = bench.submit(local=True).runs
    assert (run.state, run.attempt) == ("done", 2)
