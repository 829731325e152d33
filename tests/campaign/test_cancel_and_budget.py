"""A cancel and the budget hold against other commands, on real Slurm daemons."""

import json
import sys
from pathlib import Path

import pytest

import hpcbench
from hpcbench.store.attempt_files import Ended
from hpcbench.store.result import Asked, Metrics, Observed, Result
from support.campaigns import ONE, Bench, closed_queue, start, wrap
from support.cluster import Cluster, wait_for
from support.commands import hpcbench as cli

TWO = "weak-g1-c1-r2"


def queued_gpu_hours(cluster):
    """Of jobs of one GPU, by SLURM's own count."""
    limits = (limit.split(":") for (limit,) in cluster.queue("%l"))
    return sum(int(clock[-2]) / 60 + int(clock[0]) * (len(clock) == 3) for clock in limits)


def test_cancel_stops_a_waiter_that_has_more_to_send(cluster):
    limit = ("sacctmgr", "-i", "modify", "user", cluster.user, "set")
    cluster.run(*limit, "MaxSubmitJobs=2")
    try:
        wait_for(lambda: "MaxSubmitJobs=2" in cluster.run("scontrol", "show", "assoc"), "the limit")
        bench = Bench("stubborn", grid={"repeats": 5})
        waiter = start("submit", bench.spec, "--wait")
        bench.up(2)
        assert hpcbench.cancel(bench.folder) == [ONE, TWO]
        assert waiter.wait(120) == 1
    finally:
        cluster.run(*limit, "MaxSubmitJobs=-1")
    assert bench.states() == ["cancelled"] * 2 + ["unsubmitted"] * 3
    assert len(bench.starts()) == 2


@pytest.mark.parametrize("only", [[], ["--only", ONE]])
def test_cancel_while_a_submit_is_at_work(cluster, monkeypatch, only):
    cancel = f"{sys.executable} -m hpcbench cancel runs/bench {' '.join(only)} >&2"
    wrap(monkeypatch, "sbatch", f'[ "$1" = --test-only ] || {cancel}; exec $real "$@"')
    bench = Bench(grid={"repeats": 2})
    with closed_queue(cluster):
        bench.submit()
        assert bench.states() == ["cancelled", "pending" if only else "cancelled"]
        assert len(cluster.queue()) == bool(only)
        cluster.clear()


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("scancel", "status"),
    [("kill -KILL $PPID", -9), ("echo Access/permission denied >&2; exit 1", 1), ("exit 0", 1)],
    ids=["interrupted", "refused", "refused in silence"],
)
def test_a_cancel_that_fails_leaves_the_jobs_as_they_were(
    cluster, monkeypatch, scancel, status, pack
):
    bench = Bench(grid={"gpus": [1, 2]}, slurm={"pack": pack})
    with closed_queue(cluster):
        bench.submit()
        before = cluster.queue()
        wrapper = wrap(monkeypatch, "scancel", scancel)
        cli("cancel", bench.folder, status=status)
        wrapper.unlink()
        assert bench.states() == ["pending"] * 2
        assert not any(each.retried for each in bench.resubmit(only=["*"]))
        assert cluster.queue() == before
        assert not list(bench.folder.rglob("cancelled"))
        cluster.clear()


def test_a_job_with_nothing_left_to_run_goes_before_another_is_queued(cluster):
    bench = Bench(grid={"gpus": [1, 2]}, slurm={"pack": True})
    with closed_queue(cluster):
        first = bench.submit().runs[0].job_id
        for attempt in bench.folder.glob("runs/*/attempt-1"):  # as 0.1.0's interrupted cancel did
            (attempt / "cancelled").touch()
        bench.resubmit(only=["*"])
        ((second, _),) = cluster.queue()
        assert second != first
        cluster.clear()


def test_two_resubmits_at_once_share_one_budget(cluster, monkeypatch):
    bench = Bench(grid={"repeats": 2}, budget={"max_gpu_hours": 1})
    with closed_queue(cluster):
        bench.submit()
        hpcbench.cancel(bench.folder)
        # Each waits, with its decision made, until the other has made its own.
        meet = "touch met-$PPID; until [ $(ls met-* | wc -l) = 2 ]; do sleep 0.01; done"
        wrap(monkeypatch, "sbatch", f'{meet}; exec $real "$@"')
        flags = ("--set", "slurm.time=1h")
        both = [start("resubmit", bench.folder, "--only", run, *flags) for run in (ONE, TWO)]
        assert [each.wait(120) for each in both] == [0, 0]
        assert queued_gpu_hours(cluster) == 1
        assert sorted(bench.states()) == ["cancelled", "pending"]
        cluster.clear()


def test_a_waiter_counts_and_waits_for_runs_that_are_added_later(cluster):
    fail_once = "[ -e up-1 ] && exit; touch up-1; until [ -e go ]; do sleep 0.1; done; sleep 1; "
    workload = {"command": ["sh", "-c", f"{fail_once}echo EADDRINUSE; exit 1"], "device": "cpu"}
    bench = Bench(workload=workload, slurm={"time": "30m"}, budget={"max_gpu_hours": 1})
    with Path("said").open("w") as said:
        waiter = start("submit", bench.spec, "--wait", stdout=said)
    bench.up()
    with closed_queue(cluster):
        bench.submit("grid.repeats=2")
        Path("go").touch()
        wait_for(lambda: "(network)" in Path("said").read_text(), "the waiter's decision")
        assert "could pass the budget" in " ".join(Path("said").read_text().split())
        assert queued_gpu_hours(cluster) == 0.5
    assert waiter.wait(120) == 0
    assert bench.states() == ["done", "done"]


def test_the_budget_counts_the_idle_gpus_of_whole_nodes(cluster):
    slurm = {"time": "15m", "options": {"exclusive": True}}
    bench = Bench(slurm=slurm, budget={"max_gpu_hours": 0.6})
    with closed_queue(cluster):
        assert bench.submit().committed_gpu_hours == 0.5
        assert [run.state for run in bench.submit("grid.gpus=2").runs] == ["pending", "unsubmitted"]
        cluster.clear()


@pytest.mark.slow
@pytest.mark.parametrize("elapsed_s", [-3600, float("nan"), 1e308])
def test_a_wrong_time_on_record_gives_no_hours_back(elapsed_s):
    bench = Bench()
    bench.submit(local=True)
    (path,) = bench.folder.glob("runs/*/*/ended.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"elapsed_s": elapsed_s}))
    assert 0 <= json.loads(cli("status", bench.folder, "--json").stdout)["gpu_hours"] < 0.1
    assert "1 done" in cli("status", bench.folder).stdout


def test_a_program_that_goes_on_after_its_result_still_counts(cluster):
    bench = Bench("wait", slurm={"time": "30m"})
    bench.submit()
    bench.up()
    campaign = hpcbench.status(bench.folder).campaign
    attempt = campaign.attempt(ONE, 1)
    asked = Asked.of(attempt.job())
    Result(format=1, asked=asked, observed=Observed(), metrics=Metrics()).write(attempt.folder)
    status = hpcbench.status(bench.folder)
    assert (status.done, status.committed_gpu_hours) == (True, pytest.approx(0.5))


def test_a_stopped_program_that_the_first_release_timed_is_not_done(cluster):
    bench = Bench("wait")
    status = bench.submit()
    bench.up()
    cluster.clear()
    # What 0.1.0 left of a program that answers SIGTERM by exiting with 0.
    attempt = status.campaign.attempt(ONE, 1)
    (attempt.folder / Ended.FILE).write_text(Ended(time=0, elapsed_s=9, status=0).model_dump_json())
    result = Result(
        format=1,
        timing="wall",
        asked=Asked.of(attempt.job()),
        observed=Observed(),
        metrics=Metrics(program_time_s=9),
        versions={"hpcbench": "0.1.0"},
    )
    (attempt.folder / "result.json").write_text(result.model_dump_json())
    refusal = cli("analyze", bench.folder, status=2).stderr
    assert "SLURM stopped the program" in " ".join(refusal.split())
    assert bench.states() == ["cancelled"]


def test_a_stale_user_variable_hides_no_job(cluster, monkeypatch):
    monkeypatch.setenv("LOGNAME", "nobody")
    bench = Bench()
    with closed_queue(cluster):
        bench.submit()
        assert bench.states() == ["pending"]
        assert hpcbench.cancel(bench.folder) == [ONE]
        assert cluster.queue() == []


def test_a_requeued_job_is_retried_and_takes_no_second_allocation(cluster):
    bench = Bench("wait")
    (run,) = bench.submit().runs
    bench.up()
    cluster.run("scontrol", "update", f"job={run.job_id}", "requeue=1")
    cluster.run("scontrol", "requeue", run.job_id)
    (failed,) = bench.ended()
    assert (failed.state, failed.cause) == ("failed", "preempted")
    bench.recovers()
    wait_for(lambda: not cluster.queue(), "the requeued job's end", timeout=60)
    assert len(bench.starts()) == 2


@pytest.mark.slurm
def test_jobs_that_the_controller_forgot_are_lost_and_a_real_cancel_is_not():
    with Cluster() as cluster:
        bench = Bench(grid={"gpus": [1, 2], "repeats": 2})
        with closed_queue(cluster):
            runs = bench.submit().runs
            cluster.run("scancel", runs[1].job_id.partition("_")[0])
            jobs = ",".join(run.job_id.partition("_")[0] for run in runs)
            account = ("sacct", "--noheader", "--parsable2", "--format=state", f"--jobs={jobs}")
            states = {"PENDING", "CANCELLED"}
            wait_for(lambda: states <= set(cluster.run(*account).split()), "the accounts")
            with cluster.down("slurmctld"):
                for path in (cluster.folder / "state").glob("job_state*"):
                    path.unlink()
        assert bench.states() == ["lost", "cancelled"] * 2
        assert [each.run for each in bench.resubmit(dry_run=True) if each.retried] == [ONE, TWO]
        assert not Path("starts").exists()
