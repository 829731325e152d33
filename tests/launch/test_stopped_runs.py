"""A run is done only if it finished, whatever its program's exit status."""

import sys
from pathlib import Path

import pytest

from support.campaigns import Bench, wrap
from support.cluster import wait_for

CHECKPOINTS = {
    "command": ["sh", "-c", "trap 'exit 0' TERM URG; touch up-$$; sleep 600 & wait"],
    "device": "cpu",
}
LEAVES_ITS_LOOP = """
import pathlib, signal, time
from hpcbench import Recorder

stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
with Recorder() as recorder:
    for step in recorder.timed(range(10**6)):
        time.sleep(0.01)
        recorder.step(samples=8)
        if step == 20:
            pathlib.Path("up-0").touch()
        if stop:
            break
"""


def test_a_program_that_exits_with_0_when_it_is_stopped(cluster):
    bench = Bench(
        workload=CHECKPOINTS, grid={"repeats": 4}, slurm={"options": {"signal": "TERM@90"}}
    )
    timed_out, cancelled, warned, also_cancelled = (run.job_id for run in bench.submit().runs)
    bench.up(4)
    cluster.run("scontrol", "update", f"job={timed_out}", "EndTime=now+1")
    cluster.run("scancel", cancelled, also_cancelled)
    cluster.run("scancel", "--signal=TERM", warned)
    bench.ended()
    assert bench.states() == ["time-limit", "cancelled", "time-limit", "cancelled"]
    assert not list(bench.folder.rglob("result.json"))


def test_a_stop_by_a_signal_that_others_ignore(cluster):
    bench = Bench(workload=CHECKPOINTS, slurm={"options": {"signal": "URG@90"}})
    (run,) = bench.submit().runs
    bench.up()
    cluster.run("scancel", "--signal=URG", run.job_id)
    assert bench.ended()[0].cause == "time-limit"


def test_a_recorder_whose_loop_is_left_on_a_signal(cluster):
    Path("train.py").write_text(LEAVES_ITS_LOOP)
    workload = {"command": [sys.executable, "train.py"], "device": "cpu", "timing": "recorder"}
    bench = Bench(workload=workload, measure={"warmup_steps": 1, "steps": 100_000})
    (run,) = bench.submit().runs
    bench.up()
    cluster.run("scancel", run.job_id)
    wait_for(lambda: not cluster.queue(), "the job's end")
    assert bench.states() == ["cancelled"]


def test_a_step_that_lost_a_process_to_memory(cluster, monkeypatch):
    line = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
    wrap(monkeypatch, "srun", f"$real \"$@\"; echo '{line}' >&2")
    bench = Bench()
    bench.submit()
    (run,) = bench.ended()
    assert (run.cause, run.detail) == ("host-oom", line)


@pytest.mark.slow
def test_a_healthy_program_may_print_anything():
    command = ["sh", "-c", "echo Sending process 5 closing signal SIGTERM; sleep 5"]
    (run,) = Bench(workload={"command": command, "device": "cpu"}).submit(local=True).runs
    assert run.state == "done"
