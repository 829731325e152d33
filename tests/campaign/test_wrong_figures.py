"""Real runs whose figures would be wrong, and that must reach no efficiency and no request."""

import os
import sys
from pathlib import Path

import pytest

import hpcbench
from hpcbench.analysis import analyze
from support.campaigns import Bench

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"
CATCHES = """
import sys, traceback, torch
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
try:
    for step in range(10**6):
        if step == int(sys.argv[1]):
            raise RuntimeError(sys.argv[2])
        net(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
except RuntimeError:
    if sys.argv[2] == "again":
        raise
    traceback.print_exc()
"""


def printing(rate):
    output = {"pattern": r"rate (\d+)", "kind": "throughput"}
    return {"command": ["sh", "-c", f"echo rate $(({rate}))"], "device": "cpu", "output": output}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "error", "cause", "detail"),
    [(2, OOM, "gpu-oom", OOM), (9, OOM, "gpu-oom", OOM), (2, "bad", "invalid", "during warm-up")],
)
def test_a_script_that_swallows_its_error_is_not_done(preloaded, step, error, cause, detail):
    Path("train.py").write_text(CATCHES)
    workload = {"script": "train.py", "args": [str(step), error], "device": "cpu"}
    bench = Bench(workload=workload, measure={"steps": 50})
    (run,) = bench.submit(local=True).runs
    assert run.cause == cause and detail in run.detail
    with pytest.raises(hpcbench.InputError, match="no usable result"):
        analyze(bench.folder)


@pytest.mark.slow
def test_a_shell_that_swallows_its_scripts_failure_is_not_timed_by_the_wall_clock(preloaded):
    Path("train.py").write_text(CATCHES)
    command = ["sh", "-c", f"{sys.executable} train.py 1 again; echo finished"]
    (run,) = Bench(workload={"command": command, "device": "cpu"}).submit(local=True).runs
    assert run.cause == "invalid" and "training steps were seen" in run.detail


@pytest.mark.parametrize(("then", "state"), [("echo bye", "gpu-oom"), ("echo rate 5", "done")])
def test_a_program_that_ran_out_of_memory_counts_only_if_it_went_on(then, state):
    command = ["sh", "-c", f"echo rate 5; echo {OOM}; {then}"]
    bench = Bench(workload=printing(5) | {"command": command})
    bench.submit(local=True)
    assert bench.states() == [state]


def test_runs_with_another_environment_are_another_series():
    bench = Bench(workload=printing("SPEED"), slurm={"env": {"SPEED": "100"}})
    bench.submit(local=True)
    bench.submit("grid.repeats=2", "slurm.env.SPEED=50", local=True)
    found = {each.short_label: each.baseline.throughput for each in analyze(bench.folder).series}
    assert found == pytest.approx({"slurm.env.SPEED 50": 50, "slurm.env.SPEED 100": 100})


@pytest.mark.parametrize("too_many", ["gpus", "cpus_per_gpu"])
def test_local_ranks_that_share_cores_are_done_and_kept_out(too_many):
    cores = len(os.sched_getaffinity(0))
    grid = {"gpus": [1, 2 * cores]} if too_many == "gpus" else {"gpus": [1, 2], too_many: cores}
    bench = Bench(workload=printing(5), grid=grid)
    assert bench.submit(local=True).done
    assert "shared the" in bench.runs()[1].warnings[0]
    analysis = analyze(bench.folder)
    assert list(analysis.points["size"]) == [1]
    (reason,) = analysis.excluded["reason"]
    assert "shared the" in reason
    assert "shared the" in analysis.findings_of("kept-out")[0].message
