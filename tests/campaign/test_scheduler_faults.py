"""What can go wrong with SLURM itself, or with the command that talks to it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import Bench, closed_queue, wrap
from support.cluster import Cluster, wait_for
from support.commands import hpcbench as cli

REFUSED = "print ncclSystemError: socket"


def test_slurmctld_down_is_unknown_and_blocks_resubmission(cluster):
    bench = Bench("wait")
    bench.submit()
    bench.up()
    with cluster.down("slurmctld"):
        output = cli("resubmit", bench.folder, "--force", status=1).stdout
    assert "(unknown): it may still be alive" in output
    bench.until("running")
    bench.recovers()
    assert len(bench.starts()) == 1


def test_slurmdbd_down_leaves_unknown_only_what_squeue_cannot_tell(cluster):
    bench = Bench("wait", grid={"repeats": 3}, slurm={"max_parallel": 1})
    bench.submit()
    bench.up()
    _, second, _ = bench.until("running", "pending", "pending")
    with cluster.down("slurmdbd"):
        cluster.run("scancel", second.job_id)
        assert bench.states() == ["running", "unknown", "pending"]
        assert not any(each.retried for each in bench.resubmit(only=["*"], force=True))
    bench.until("running", "cancelled", "pending")
    bench.recovers(only=[second.run.id])


@pytest.mark.slurm
def test_without_accounting_or_arrays_and_after_jobs_are_purged():
    settings = {"MinJobAge": 2, "MaxArraySize": 0}
    with Cluster(accounting=False, settings=settings) as cluster:
        bench = Bench(REFUSED, grid={"repeats": 2})
        assert all("_" not in run.job_id for run in bench.submit().runs)
        wait_for(lambda: not cluster.queue(), "the jobs' end")
        # Jobs are purged once a minute. A restart without the saved state forgets them now.
        with cluster.down("slurmctld"):
            for path in (cluster.folder / "state").glob("job_state*"):
                path.unlink()
        cluster.wait_until_idle()
        assert cluster.run("squeue", "-h", "-t", "all") == ""
        assert bench.states() == ["network", "network"]
        # Job ids start again, so the new jobs have the ids of the failed ones.
        bench.recovers()
    assert bench.states() == ["done", "done"]


@pytest.mark.slurm
def test_arrays_are_cut_to_the_largest_size():
    with Cluster(accounting=False, settings={"MaxArraySize": 2}):
        bench = Bench(grid={"repeats": 5})
        jobs = [run.job_id.partition("_") for run in bench.submit().runs]
        assert [index for _, _, index in jobs] == ["0", "1", "0", "1", ""]
        bench.has_one_result_per_run()


def test_a_submit_limit_leaves_a_remainder_for_resubmit(cluster):
    limit = ("sacctmgr", "-i", "modify", "user", cluster.user, "set")
    cluster.run(*limit, "MaxSubmitJobs=3")
    try:
        wait_for(lambda: "MaxSubmitJobs=3" in cluster.run("scontrol", "show", "assoc"), "the limit")
        bench = Bench("wait", grid={"repeats": 5})
        assert "2 runs did not go in" in cli("submit", bench.spec).stderr
        assert bench.states()[3:] == ["unsubmitted"] * 2
        bench.resubmit()
        assert [run.attempt for run in bench.runs()] == [1, 1, 1, None, None]
        bench.recovers(wait=True)
    finally:
        cluster.run(*limit, "MaxSubmitJobs=-1")
    assert len(bench.starts()) == 5


def test_sbatch_timing_out_after_creating_the_job(cluster, monkeypatch):
    wrap(
        monkeypatch,
        "sbatch",
        '[ "$1" = --test-only -o -e timed-out ] && exec $real "$@"\n'
        '$real --parsable "$@" > timed-out\n'
        "echo 'sbatch: error: Batch job submission failed: "
        "Socket timed out on send/recv operation' >&2; exit 1",
    )
    bench = Bench(grid={"repeats": 2})
    bench.submit()
    bench.has_one_result_per_run()
    orphan = Path("timed-out").read_text().strip()
    assert cluster.run("squeue", "-h", "-t", "all", "-j", orphan, "-o", "%T") == "CANCELLED"
    assert len(bench.starts()) == 2


STAGES = {
    "before sbatch": ("sbatch", '[ "$1" = --test-only ] && exec $real "$@"', "unsubmitted"),
    "after sbatch": (
        "sbatch",
        '[ "$1" = --test-only ] && exec $real "$@"; $real "$@"',
        "unsubmitted",
    ),
    "before release": ("scontrol", '[ "$1" = release ] || exec $real "$@"', "pending"),
    "after release": ("scontrol", '[ "$1" = release ] || exec $real "$@"; $real "$@"', None),
}


@pytest.mark.parametrize("stage", STAGES)
def test_the_submitter_killed(cluster, monkeypatch, stage):
    program, body, state = STAGES[stage]
    wrapper = wrap(monkeypatch, program, f"{body}\nkill -KILL $PPID")
    bench = Bench(grid={"gpus": [1, 2], "repeats": 2})
    cli("submit", bench.spec, status=-9)
    wrapper.unlink()
    first, second, _, _ = bench.runs()
    assert second.state == "unsubmitted"
    if state:
        assert (first.state, first.stuck) == (state, state == "pending")
        assert bench.starts() == []
    bench.recovers()
    assert len(bench.starts()) == 4
    wait_for(lambda: not cluster.queue(), "no job left held")


def test_two_resubmits_at_once(cluster, monkeypatch):
    bench = Bench(REFUSED, grid={"repeats": 4})
    bench.submit()
    bench.until(*["network"] * 4)
    bench.fault(None)
    # Each waits, with its decisions made, until the other has made the same ones.
    meet = "touch met-$PPID; until [ $(ls met-* | wc -l) = 2 ]; do sleep 0.01; done"
    wrap(monkeypatch, "sbatch", f'{meet}; exec $real "$@"')
    command = [sys.executable, "-m", "hpcbench", "resubmit", bench.folder]
    both = [subprocess.Popen(command) for _ in range(2)]
    assert [each.wait() for each in both] == [0, 0]
    bench.has_one_result_per_run()
    assert len(bench.starts()) == 8


def test_submitting_from_inside_an_allocation(cluster):
    bench = Bench(grid={"gpus": 4, "cpus_per_gpu": 2}, slurm={"time": "7m"})
    cluster.run(
        *("srun", "--ntasks=1", "--cpus-per-task=3", "--mem=2G", "env", "SBATCH_TIMELIMIT=1"),
        *(sys.executable, "-m", "hpcbench", "submit", bench.spec),
    )
    bench.has_one_result_per_run()
    job_id = bench.runs()[0].job_id
    assert cluster.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%l %D %C") == "7:00 2 8"


@pytest.mark.parametrize("name", ["it's a #1 $HOME `id` é", '100%j "sure" back\\slash'])
def test_awkward_folders(cluster, monkeypatch, name):
    Path(name).mkdir()
    monkeypatch.chdir(name)
    bench = Bench(REFUSED, name=name, out=f"runs/{name}", grid={"repeats": 2})
    bench.submit()
    assert all(run.log.is_file() for run in bench.until("network", "network"))
    bench.recovers()


def test_a_shape_that_sbatch_refuses_stops_everything_before_it_is_written(cluster):
    bench = Bench(grid={"gpus": [1, 2]}, slurm={"account": "nobody"})
    with pytest.raises(hpcbench.InputError, match="Invalid account"):
        bench.submit()
    assert not bench.folder.exists()
    assert cluster.queue() == []


def test_a_reason_that_never_clears_is_flagged_and_ends_the_wait(cluster):
    bench = Bench(slurm={"options": {"begin": "now+1hour"}})
    (run,) = bench.submit().runs
    cluster.run("scontrol", "update", "partition=gpu", "MaxTime=1")
    try:
        cluster.run("scontrol", "update", f"job={run.job_id}", "StartTime=now")
        wait_for(lambda: bench.runs()[0].stuck, "SLURM's reason")
        output = " ".join(cli("resubmit", bench.folder, "--wait", status=1).stdout.split())
        (row,) = json.loads(cli("status", bench.folder, "--json").stdout)["runs"]
    finally:
        cluster.run("scontrol", "update", "partition=gpu", "MaxTime=02:00:00")
    assert "PartitionTimeLimit, which waiting will not clear" in output
    assert (row["state"], row["job_id"], row["attempt"]) == ("pending", run.job_id, 1)


def test_a_job_over_a_limit_that_came_later_is_flagged(cluster):
    bench = Bench(grid={"gpus": 4})
    limit = ("sacctmgr", "-i", "modify", "qos", "normal", "set")
    try:
        with closed_queue(cluster):
            bench.submit()
            cluster.run(*limit, "MaxTRESPerUser=gres/gpu=2")
            shown = ("scontrol", "show", "assoc", "flags=qos")
            wait_for(lambda: "gres/gpu=2" in cluster.run(*shown), "the limit")
        wait_for(lambda: bench.runs()[0].stuck, "SLURM's reason")
        assert bench.runs()[0].detail == "QOSMaxGRESPerUser"
        cluster.clear()
    finally:
        cluster.run(*limit, "MaxTRESPerUser=gres/gpu=-1")


def test_on_another_cluster_a_queued_run_is_unknown(cluster):
    bench = Bench(slurm={"options": {"begin": "now+1hour"}})
    bench.submit()
    with Cluster(accounting=False, nodes=1, settings={"ClusterName": "other"}):
        (run,) = bench.runs()
    assert (run.state, run.detail) == ("unknown", "it was submitted to test, and this is other")
    assert bench.states() == ["pending"]
