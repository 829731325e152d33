"""A grid in one allocation."""

import os
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import Bench, wrap
from support.cluster import wait_for

GRID = {"gpus": [1, 2, 4], "cpus_per_gpu": [1, 2]}


def test_the_packed_grid_gives_the_same_runs_each_on_its_own_share(cluster):
    show = "echo $SLURM_STEP_NUM_NODES $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES"
    workload = {"command": ["sh", "-c", show], "device": "cpu"}
    seen = {}
    for pack in (False, True):
        grid, slurm = GRID | {"repeats": 2}, {"pack": pack, "time": "5m"}
        bench = Bench(workload=workload, out=f"runs/{pack}", grid=grid, slurm=slurm)
        campaign = bench.submit().campaign
        bench.has_one_result_per_run()
        seen[pack] = {}
        for run in campaign.runs:
            attempt = campaign.attempt(run.id, 1)
            nodes, cpus, gpus = (attempt.folder / "node-0.log").read_text().split()
            seen[pack][run.id] = (
                attempt.result().asked.run,
                int(nodes),
                int(cpus),
                gpus.count(",") + 1,
            )
    assert seen[True] == seen[False]
    assert seen[True]["weak-g1-c2-r1"][1:] == (1, 2, 1)
    assert seen[True]["weak-g4-c2-r2"][1:] == (2, 4, 2)
    jobs = {(each.run.repeat, each.job_id) for each in bench.runs()}
    assert len(jobs) == len({job_id for _, job_id in jobs}) == 2


def test_a_failed_or_cancelled_point_does_not_stop_the_others(cluster):
    bench = Bench("wait", grid={"gpus": [1, 2, 4]}, slurm={"pack": True})
    bench.submit()
    bench.up(2)
    bench.until("pending", "pending", "running")
    assert hpcbench.cancel(bench.folder, only=["weak-g4-c1-r1", "weak-g1-c1-r1"])
    Path("fault").write_text("print EADDRINUSE")
    bench.until("cancelled", "network", "cancelled")
    wait_for(lambda: not cluster.queue(), "the job's end")
    assert [run for run, _, _ in bench.starts()] == ["weak-g4-c1-r1", "weak-g2-c1-r1"]
    bench.recovers(only=["*"])


def test_points_whose_turn_never_came_are_unsubmitted(cluster):
    bench = Bench("wait", grid={"gpus": [1, 2]}, slurm={"pack": True})
    bench.submit()
    bench.up()
    cluster.run("sbatch", "-p", "urgent", "-N2", "--gres=gpu:2", "--wrap", "true")
    bench.until("unsubmitted", "preempted")
    bench.recovers()


def slurm_seconds(cluster):
    ((clock,),) = cluster.queue("%M")
    minutes, seconds = clock.split(":")
    return 60 * int(minutes) + int(seconds)


@pytest.mark.parametrize("end", ["fails", "is cancelled", "goes on to the second point"])
def test_the_set_up_counts_as_spent_whichever_way_it_ends(cluster, monkeypatch, end):
    setup = ["until [ -e go ]; do sleep 0.1; done", "[ ! -e broken ]"]
    bench = Bench(grid={"gpus": [1, 2]}, slurm={"pack": True, "time": "15m", "setup": setup})
    job_id = bench.submit().runs[0].job_id
    wait_for(lambda: slurm_seconds(cluster) >= 4, "the set-up")
    hpcbench.cancel(bench.folder, only=["weak-g2-c1-r1"])
    status = hpcbench.status(bench.folder)
    assert status.gpu_hours >= 2 * 4 / 3600
    assert status.committed_gpu_hours == pytest.approx(1)

    if end == "is cancelled":
        hpcbench.cancel(bench.folder)
    elif end == "fails":
        Path("broken").touch()
    Path("go").touch()
    bench.ended()
    ask = ("squeue", "--noheader", "--states=all", f"--jobs={job_id}")
    wait_for(lambda: not cluster.queue(), "the job's end")
    seconds = int(cluster.run(*ask, "-o", "%M").split(":")[1])
    status = hpcbench.status(bench.folder)
    assert status.gpu_hours * 3600 == pytest.approx(2 * seconds, abs=3)

    wrap(monkeypatch, "squeue", "touch asked; exit 1")
    assert hpcbench.status(bench.folder).committed_gpu_hours == status.gpu_hours
    assert not Path("asked").exists()
    Path("bin/squeue").unlink()


@pytest.mark.parametrize("pack", [False, True])
def test_the_set_up_counts_though_slurm_has_forgotten_the_job(cluster, monkeypatch, pack):
    setup = ["sleep 4", "source absent.sh"]
    bench = Bench(grid={"gpus": 2, "cpus_per_gpu": [1, 2]}, slurm={"pack": pack, "setup": setup})
    bench.submit()
    wait_for(lambda: not cluster.queue(), "the jobs' end")
    silent = [wrap(monkeypatch, program, "exit 0") for program in ("squeue", "sacct")]
    for path in bench.folder.rglob("*"):  # long ago, so that no file is awaited
        os.utime(path, (path.stat().st_mtime - 3600,) * 2)
    assert hpcbench.status(bench.folder).gpu_hours * 3600 >= 2 * 3.9 * (1 if pack else 2)
    for wrapper in silent:
        wrapper.unlink()


def test_a_set_up_that_used_all_the_time_gets_no_more_unasked(cluster):
    bench = Bench(grid={"gpus": [1, 2]}, slurm={"pack": True, "setup": ["touch up-0", "sleep 999"]})
    job_id = bench.submit().runs[0].job_id
    bench.up()
    cluster.run("scontrol", "update", f"job={job_id}", "EndTime=now")
    bench.until("time-limit", "time-limit")
    decisions = bench.resubmit()
    assert [(each.retried, "slurm.setup" in each.reason) for each in decisions] == [
        (False, True)
    ] * 2
    bench.recovers("slurm.setup=[]")
