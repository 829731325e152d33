"""What can befall a job, on real Slurm daemons."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import AS_SCRIPT, ONE, Bench
from support.cluster import wait_for
from support.commands import hpcbench as cli


def test_time_limit_gets_more_time(cluster):
    bench = Bench("wait", slurm={"time": "3m"})
    (run,) = bench.submit().runs
    bench.up()
    cluster.run("scontrol", "update", f"job={run.job_id}", "EndTime=now+1")
    (run,) = bench.ended()
    assert (run.state, run.cause) == ("failed", "time-limit")
    assert "DUE TO TIME LIMIT" in run.detail
    (decision,) = bench.recovers()
    assert decision.reason == "time 00:03:00 -> 00:06:00"
    job_id = bench.runs()[0].job_id
    assert cluster.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%l") == "6:00"


def test_host_memory_gets_more_memory_and_wait_retries_it(cluster):
    bench = Bench("memory 260", slurm={"mem": "250M"})
    status = bench.submit(wait=True)
    first, second = status.campaign.attempts(ONE)
    assert first.verdict().cause == "host-oom"
    assert second.job().resources.memory_mb == 500
    bench.has_one_result_per_run()


def test_a_node_set_down_is_avoided(cluster):
    bench = Bench("wait")
    (run,) = bench.submit().runs
    bench.up()
    node = cluster.run("squeue", "-h", "-j", run.job_id, "-o", "%N")
    cluster.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    try:
        assert bench.ended()[0].cause == "node-failure"
    finally:
        cluster.run("scontrol", "update", f"nodename={node}", "state=resume")
        cluster.wait_until_idle()
    (decision,) = bench.recovers()
    assert decision.reason == f"avoiding {node}"
    assert (
        node not in hpcbench.status(bench.folder).campaign.attempt(ONE, 2).result().observed.hosts
    )


def test_a_job_that_needs_every_node_waits_for_the_one_that_failed(cluster, caplog):
    bench = Bench("wait", grid={"gpus": 4})
    bench.submit()
    bench.up(2)
    cluster.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    try:
        assert bench.ended()[0].cause == "node-failure"
        bench.fault(None)
        bench.resubmit()
        assert bench.states() == ["pending"]
        assert "down or drained" in caplog.text
    finally:
        cluster.run("scontrol", "update", "nodename=n2", "state=resume")
    bench.has_one_result_per_run()


def test_preemption_gets_the_same_again(cluster):
    bench = Bench("wait")
    bench.submit()
    bench.up()
    cluster.run("sbatch", "-p", "urgent", "-N2", "--gres=gpu:2", "--wrap", "true")
    assert bench.ended()[0].cause == "preempted"
    assert bench.recovers()[0].reason == "the same again"


def test_scancel_of_a_running_and_of_a_pending_element(cluster):
    bench = Bench("wait", grid={"repeats": 3}, slurm={"max_parallel": 1})
    bench.submit()
    bench.up()
    running, pending, _ = bench.until("running", "pending", "pending")
    cluster.run("scancel", pending.job_id)
    bench.until("running", "cancelled", "pending")
    cluster.run("scancel", running.job_id)
    bench.until("cancelled", "cancelled", "running")
    bench.fault(None)
    bench.until("cancelled", "cancelled", "done")
    assert bench.resubmit() == []
    assert len(bench.recovers(only=[running.run.id, pending.run.id])) == 2


def test_a_suspended_job_is_not_hung_and_is_measured_again(cluster):
    bench = Bench("wait", measure={"hang_timeout": "9s"})
    (run,) = bench.submit().runs
    bench.up()
    cluster.run("scontrol", "suspend", run.job_id)
    time.sleep(11)
    (run,) = bench.runs()
    assert (run.state, run.detail) == ("running", "suspended")
    assert bench.resubmit() == []
    bench.fault(None)
    cluster.run("scontrol", "resume", run.job_id)
    (run,) = bench.ended()
    assert run.cause == "preempted" and "suspended" in run.detail
    with pytest.raises(hpcbench.InputError, match="SLURM suspended the job"):
        hpcbench.analysis.analyze(bench.folder)
    assert [decision.reason for decision in bench.resubmit()] == ["the same again"]
    (run,) = bench.ended()
    assert (run.state, run.attempt, run.warnings, len(bench.starts())) == ("done", 2, (), 2)


def test_a_rank_killed_on_the_second_node_ends_the_job_and_gets_the_blame(cluster):
    bench = Bench("collective", workload=AS_SCRIPT, grid={"gpus": 4})
    bench.submit()
    last = bench.up(4)[3]
    os.kill(int(wait_for(last.read_text, "its pid")), signal.SIGKILL)
    (run,) = bench.ended()
    assert (run.cause, run.detail) == ("error", "local rank 1 on n2 was killed by SIGKILL")
    assert run.log.name == "node-1.log"
    assert bench.processes() == []
    assert not bench.resubmit()[0].retried
    bench.recovers(force=True)


def test_a_hung_rank_ends_the_job_at_the_timeout(cluster):
    workload = AS_SCRIPT | {"timing": "recorder"}
    bench = Bench("hang", workload=workload, grid={"gpus": 2}, measure={"hang_timeout": "12s"})
    bench.submit()
    (run,) = bench.ended()
    assert run.cause == "network"
    assert run.detail == "a rank hung: no progress for 00:00:12 (measure.hang_timeout)"
    assert bench.processes() == []
    bench.recovers("workload.timing=wall", "measure.hang_timeout=5m")


def test_a_truncated_result_is_lost_and_measured_again(cluster):
    bench = Bench()
    bench.submit()
    bench.ended()
    wait_for(lambda: not cluster.queue(), "the job's end")
    path = bench.folder / "runs" / ONE / "attempt-1" / "result.json"
    path.write_bytes(half := path.read_bytes()[:200])
    (run,) = bench.runs()
    assert (run.cause, run.detail) == ("lost", "result.json: damaged: not complete JSON")
    bench.recovers()
    assert path.read_bytes() == half


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    disk = Path("disk").absolute()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk(cluster, small_disk):
    bench = Bench("fill", out=small_disk / "bench")
    bench.submit()
    assert bench.ended()[0].cause == "disk"
    assert "No space left" in cli("resubmit", bench.folder, "--force", status=1).stderr
    next(small_disk.rglob("filler")).unlink()
    assert "free some space" in bench.resubmit()[0].reason
    bench.recovers(force=True)


def test_a_failing_set_up_is_the_environment(cluster):
    bench = Bench(slurm={"setup": ["source venv/bin/activate"]})
    bench.submit()
    (run,) = bench.ended()
    assert run.cause == "environment"
    assert "venv/bin/activate: No such file" in run.detail
    bench.recovers("slurm.setup=[]")


def test_jobs_work_where_they_were_first_submitted_whatever_lies_there(cluster, monkeypatch):
    Path("cloudpickle.py").write_text("raise SystemExit('not the real one')")
    Path("run.py").write_text("import beside")
    Path("beside.py").touch()
    workload = {"command": [sys.executable, "run.py"], "device": "cpu"}
    bench = Bench(workload=workload, slurm={"setup": "source settings.sh"})
    bench.submit()
    assert bench.ended()[0].cause == "environment"
    Path("settings.sh").touch()
    monkeypatch.chdir("runs")
    bench.recovers(force=True)


def test_cancel_leaves_no_process_and_spares_other_jobs(cluster):
    bench = Bench("stubborn", grid={"repeats": 2}, slurm={"max_parallel": 1})
    other = cluster.run("sbatch", "--parsable", "--hold", "--job-name=bench", "--wrap", "true")
    bench.submit()
    bench.up()
    assert "rank 0 is up" in cli("logs", bench.folder, ONE).stdout
    assert cli("cancel", bench.folder).stdout == "Cancelled 2 runs.\n"
    bench.until("cancelled", "cancelled")
    assert bench.processes() == []
    assert cluster.queue() == [[other, "PENDING"]]


def test_jobs_on_one_node_get_different_ports_and_an_edit_does_not_reach_them(cluster):
    script = Path("train.py")
    script.write_text(Path(AS_SCRIPT["script"]).read_text())
    slurm = {"options": {"nodelist": "n1", "begin": "now+1hour"}}
    bench = Bench("wait", workload=AS_SCRIPT | {"script": script}, grid={"repeats": 2}, slurm=slurm)
    job_id = bench.submit().runs[0].job_id.partition("_")[0]
    script.write_text("raise SystemExit('edited')")
    cluster.run("scontrol", "update", f"job={job_id}", "StartTime=now")
    bench.up(2)
    assert len({port for _, _, port in bench.starts()}) == 2
    bench.fault(None)
    bench.has_one_result_per_run()
    with pytest.raises(hpcbench.InputError, match="files of the program have changed"):
        bench.submit()
