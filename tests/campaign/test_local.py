"""Campaigns on this machine: their causes, their retries, their growth, and stopping them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import AS_COMMAND, AS_SCRIPT, FAULTY, ONE, Bench
from support.cluster import wait_for
from support.commands import hpcbench as cli

pytestmark = pytest.mark.slow

OOM = "torch.OutOfMemoryError: CUDA out of memory."


def python(code, **rest):
    return {"command": [sys.executable, "-S", "-c", code], "device": "cpu"} | rest


def attempt(bench, number=1, run=ONE):
    return hpcbench.status(bench.folder).campaign.attempt(run, number)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_without_sbatch_submit_names_local_and_starts_nothing():
    bench = Bench()
    assert "--local" in cli("submit", bench.spec, status=1, env={"PATH": "/nowhere"}).stderr
    assert not Path("runs").exists()


def test_a_ranks_exception_ends_the_others_and_is_the_cause():
    bench = Bench("raise bad shape", workload=AS_SCRIPT, grid={"gpus": 2})
    output = cli("submit", bench.spec, "--local", status=1).stdout
    assert (
        "weak-g2-c1-r1: failed (error)\n  RuntimeError: bad shape\n"
        "  runs/bench/runs/weak-g2-c1-r1/attempt-1/node-0.log\n"
    ) in output
    assert output.endswith("rank-hours spent.\nNext: hpcbench resubmit runs/bench\n")
    assert max(map(len, output.splitlines())) <= 80
    assert bench.processes() == []


def test_a_killed_rank_is_named_although_another_will_not_stop():
    bench = Bench("stubborn", workload=AS_SCRIPT, grid={"gpus": 2})
    runner = subprocess.Popen([sys.executable, "-m", "hpcbench", "submit", bench.spec, "--local"])
    os.kill(int(wait_for(bench.up(2)[1].read_text, "its pid")), signal.SIGKILL)
    assert runner.wait() == 1
    (run,) = bench.runs()
    assert run.cause == "error"
    assert re.fullmatch(r"local rank 1 on \S+ was killed by SIGKILL", run.detail)
    assert bench.processes() == []


def test_gpu_oom_is_never_the_same_again_and_a_change_is_recorded():
    bench = Bench(f"print {OOM}", batch={"per_device": 8, "grad_accum": 2})
    bench.submit(local=True, wait=True)
    for options in ({}, {"force": True}, {"overrides": ["slurm.time=1h", "measure.steps=5"]}):
        (decision,) = hpcbench.resubmit(bench.folder, **options).decisions
        assert not decision.retried
    assert decision.reason.endswith("--set batch.per_device=4 --set batch.grad_accum=4")
    before = snapshot(bench.folder)
    smaller = ("batch.per_device=4", "batch.grad_accum=4")
    assert bench.resubmit(*smaller, dry_run=True)[0].retried
    assert snapshot(bench.folder) == before
    bench.recovers(*smaller)
    asked = attempt(bench, 2).result().asked
    assert asked.changes == {"batch.per_device": 4, "batch.grad_accum": 4}
    assert (asked.run.micro_batch, asked.run.grad_accum, asked.run.global_batch) == (4, 4, 16)
    assert before.items() <= snapshot(bench.folder).items()


def test_a_retry_in_other_surroundings_is_labelled_with_them():
    bench = Bench("print ncclSystemError")
    bench.submit(local=True)
    bench.recovers("slurm.env.NCCL_IB_DISABLE=1")
    (series,) = hpcbench.analysis.analyze(bench.folder).series
    assert dict(series.setup.traits)["slurm.env.NCCL_IB_DISABLE"] == "1"


def test_wait_stops_at_the_stated_number_of_attempts():
    bench = Bench("print ncclSystemError", slurm={"max_attempts": 2})
    output = cli("submit", bench.spec, "--local", "--wait", status=1).stdout
    assert "2 attempts failed (slurm.max_attempts)" in output
    assert len(bench.starts()) == 2


@pytest.mark.parametrize(
    ("key", "reason"), [("grid.gpus=2", "cannot change here"), ("slurm.tme=1", "did you mean time")]
)
def test_resubmit_refuses_bad_overrides(key, reason):
    bench = Bench("print x")
    bench.submit(local=True)
    with pytest.raises(hpcbench.InputError, match=reason):
        bench.resubmit(key)


def test_submit_again_continues_adds_or_refuses():
    bench = Bench(grid={"gpus": [1, 2], "scaling": "strong"})
    bench.submit(local=True)
    before = snapshot(bench.folder)
    bench.submit(local=True)
    assert snapshot(bench.folder) == before
    grown = bench.submit("grid.gpus=[1,2,4]", local=True)
    assert [(each.state, each.run.global_batch) for each in grown.runs] == [("done", 16)] * 3
    assert len(bench.starts()) == 3
    assert before.items() <= snapshot(bench.folder).items()
    refusal = cli("submit", bench.spec, "--local", "--set", "batch.per_device=2", status=2).stderr
    assert "batch.per_device: is 2, but runs/bench was run with 8; use --out" in refusal
    with pytest.raises(hpcbench.InputError, match="was submitted with --local"):
        bench.submit()


def test_smoke_runs_the_smallest_point_apart():
    bench = Bench(grid={"gpus": [2, 1], "repeats": 3})
    for number in ("1", "2"):
        status = bench.submit(local=True, smoke=True)
        assert status.folder == bench.folder / "smoke" / number
    assert [(each.run.id, each.state) for each in status.runs] == [(ONE, "done")]
    assert status.campaign.spec.measure.steps == 3
    assert [path.name for path in bench.folder.iterdir()] == ["smoke"]


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL", "cancel"])
def test_no_process_outlives_the_runner(how):
    bench = Bench("stubborn", grid={"repeats": 2})
    runner = subprocess.Popen(
        [sys.executable, "-m", "hpcbench", "submit", bench.spec, "--local"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    bench.up()
    assert bench.states() == ["running", "pending"]
    assert not any(each.retried for each in bench.resubmit(only=["*"], force=True))
    hpcbench.cancel(bench.folder) if how == "cancel" else runner.send_signal(getattr(signal, how))
    assert runner.wait() == {"SIGINT": 130, "SIGKILL": -9, "cancel": 1}[how]
    wait_for(lambda: not bench.processes(), "the ranks' end", timeout=30 * (how == "SIGKILL"))
    assert (
        bench.states()
        == {
            "SIGINT": ["cancelled", "unsubmitted"],
            "SIGKILL": ["lost", "unsubmitted"],
            "cancel": ["cancelled", "cancelled"],
        }[how]
    )
    bench.recovers(only=["*"])


def test_logs_follow_until_the_run_ends():
    bench = Bench("wait")
    runner = subprocess.Popen([sys.executable, "-m", "hpcbench", "submit", bench.spec, "--local"])
    bench.up()
    text = ""
    for _, piece in hpcbench.logs(bench.folder, ONE, follow=True):
        text += piece
        bench.fault(None)
    assert text.startswith("rank 0 is up\nhpcbench: node 0")
    assert runner.wait() == 0
    assert "did you mean weak-g1-c1-r1" in cli("logs", bench.folder, "weak-g1-r1", status=2).stderr
    assert (
        json.loads(cli("status", bench.folder, "--watch", "--json").stdout)["runs"][0]["state"]
        == "done"
    )


def test_a_changed_module_stops_the_retry_until_it_is_forced():
    shutil.copy(FAULTY, "helper.py")
    Path("main.py").write_text("import helper\n")
    bench = Bench(
        "print EADDRINUSE", workload=AS_COMMAND | {"command": [sys.executable, "main.py"]}
    )
    bench.submit(local=True)
    Path("helper.py").write_text("pass\n")
    assert "helper.py has changed; restore it" in bench.resubmit()[0].reason
    assert "starts a new series" in bench.recovers(force=True)[0].reason
    assert attempt(bench, 1).job().script_sha256 != attempt(bench, 2).result().asked.script_sha256


def test_grid_values_reach_the_program_as_text():
    code = "import os, sys; print(sys.argv[1:], os.environ['HPCBENCH_GPUS'], os.environ['X'])"
    args = ["{micro_batch}", "$(id); `id`", '{"a": 1}', "${gpus}"]
    bench = Bench(workload=python(code, args=args), slurm={"env": {"X": "$HOME"}})
    bench.submit(local=True)
    log = (attempt(bench).folder / "node-0.log").read_text()
    assert log == f"{['8', *args[1:]]} 1 $HOME\n"
    with pytest.raises(hpcbench.InputError, match=r"did you mean \{micro_batch\}"):
        Bench(workload=python(code, args="{microbatch}"), out="other").submit(local=True)


@pytest.mark.parametrize(("status", "state"), [(0, "done"), (1, "error")])
def test_the_programs_own_files_are_not_taken_for_hpcbenchs(status, state):
    code = (
        "import os, sys\n"
        "for name in ('result.json', 'error-norms.json', 'error-0.json'):\n"
        "    open(os.path.join(sys.argv[1], name), 'w').write('{\"l2\": 1}')\n"
        "open(os.environ['HPCBENCH_ATTEMPT'] + '/error-norms.json', 'w').write('{\"l2\": 1}')\n"
        f"sys.exit({status})"
    )
    bench = Bench(workload=python(code, args=["{attempt_dir}"]))
    bench.submit(local=True)
    assert bench.states() == [state]


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("rate 3.0\\nrate 12.5 items/s", 12.5),
        ("nothing", "no line of output matches"),
        ("rate 1.25e+01", "is only part of the number"),
        ("rate 1,250.5", "is only part of the number"),
    ],
)
def test_a_figure_read_from_the_output(printed, expected):
    output = {"pattern": r"rate ([\d.]+)", "kind": "throughput"}
    bench = Bench(workload=python(f"print('{printed}')", output=output))
    (run,) = bench.submit(local=True).runs
    if isinstance(expected, str):
        assert run.cause == "error"
        assert expected in run.detail
    else:
        result = attempt(bench).result()
        assert (result.timing, result.metrics.program_rate) == ("output", expected)


@pytest.mark.parametrize(
    ("workload", "cause", "detail"),
    [
        (python("pass", timing="recorder"), "error", "ended without a result"),
        (python("import os; os.kill(os.getpid(), 11)"), "error", "killed by SIGSEGV"),
        (python("import missing"), "environment", "No module named 'missing'"),
        ({"command": "no-such-program", "device": "cpu"}, "environment", "could not start"),
    ],
)
def test_causes_of_local_failures(workload, cause, detail):
    (run,) = Bench(workload=workload).submit(local=True).runs
    assert run.cause == cause
    assert detail in run.detail


def test_a_rank_gets_its_cores_and_threads():
    code = "import os; print(len(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])"
    bench = Bench(workload=python(code), slurm={"launcher": "env OMP_PROC_BIND=false"})
    bench.submit(local=True)
    assert (attempt(bench).folder / "node-0.log").read_text() == "1 1\n"
