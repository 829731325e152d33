"""A program that is timed by its output is ended once its figure is known."""

import math
import random
import sys
from pathlib import Path

import pytest

from hpcbench.launch.output_watch import judge
from hpcbench.launch.results.printed_figures import read_figures
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.result import read_result
from support.campaigns import Bench

LAST = {"pattern": r"took ([\d.]+)", "kind": "time"}
TIME = LAST | {"use": "median"}
ENDLESS = """
import itertools, os, signal, time
signal.signal(signal.SIGTERM, lambda *_: open("saved", "w").close())
for step in itertools.count():
    time.sleep(0.01)
    if (os.environ.get("NODE") or os.environ["SLURM_PROCID"]) == os.environ["PRINTS"]:
        print(f"step {step} took {0.25 if step else 30}")
"""


def ended(lines, output=TIME, match_s=1.0, left_s=math.inf, device="cpu", **measure):
    """Why it is stopped after these lines, if it is."""
    workload = {"command": "train", "output": output}
    spec = Spec.model_validate({"workload": workload, "measure": measure})
    job = make_jobs(spec, expand(spec), device)[0]
    Path("log").write_text("".join(f"{line}\n" for line in lines))
    figures = read_figures(Path("log"), job.workload.output)
    window, _ = judge(job, job.workload.output, figures, match_s, left_s)
    return window and window.stopped_by


def steps(count, spread=0.0, ranks=1):
    noise = random.Random(0)
    times = [9, *(1 + noise.uniform(-spread, spread) for _ in range(count - 1))]
    return [f"step {n} took {each:.4f}" for n, each in enumerate(times) for _ in range(ranks)]


def test_the_rule_is_that_of_timed_steps():
    assert ended(steps(20)) is None
    assert ended(steps(35)) == "target-error"
    assert ended(steps(60, 0.5)) is None
    assert ended(steps(250, 0.5)) == "cap"
    assert ended(steps(20, 0.5), left_s=0) == "time-limit"
    assert ended(steps(2), left_s=0) is None
    assert [ended(steps(count), steps=5) for count in (5, 6)] == [None, "steps"]
    assert ended(steps(35), TIME | {"skip": 30}) is None


def test_the_clock_says_how_long_the_window_is():
    rates, output = ["rate 5000"] * 15, {"pattern": r"rate (\d+)", "kind": "throughput"}
    assert [ended(rates, output, match_s) for match_s in (1, 5)] == [None, "target-error"]
    assert ended(steps(150), match_s=0.01) == "target-error"
    assert ended(steps(150), match_s=0.01, device="cuda") is None


def test_a_step_that_every_rank_prints_counts_once():
    assert ended(steps(20, ranks=8), match_s=1 / 8) is None
    assert ended(steps(35, ranks=8), match_s=1 / 8) == "target-error"


def test_without_use_only_steady_figures_stand_for_the_last():
    assert ended(steps(35), LAST) == "target-error"
    assert ended([f"took {1000 + n}" for n in range(300)], LAST) is None
    assert ended(steps(6), LAST, match_s=100) is None


def test_no_more_time_goes_to_figures_that_cannot_be_used():
    lines = ["data took 0.1", "step took 0.5"]
    assert [ended(lines * count) for count in (20, 100)] == [None, "invalid"]


def test_a_bar_that_may_only_prepare_the_data_is_not_known_to_train():
    bar = "".join(f"\r 1%|#| {n}/900 [00:{n:02}<09:00, 4.00it/s]" for n in range(1, 50))
    output = Spec.model_validate({"workload": {"command": "x", "output": "tqdm"}}).workload.output
    for text, is_training in [(bar, False), (f"{bar}\n{{'loss': 2.1}}\n", True)]:
        Path("log").write_text(text)
        assert read_figures(Path("log"), output).is_training == is_training


def endless(prints, **sections):
    """A shell that would go on after the program, which has no torch and saves on SIGTERM."""
    Path("endless.py").write_text(ENDLESS)
    line = f"trap : TERM; NODE={{node_rank}} PRINTS={prints} {sys.executable} -S endless.py; >next"
    workload = {"command": ["bash", "-c", line], "output": TIME, "device": "cpu"}
    return Bench(workload=workload, **sections)


def check_stopped(bench):
    bench.has_one_result_per_run()
    result = read_result(next(bench.folder.glob("runs/*/attempt-1/result.json")))
    assert (result.metrics.step_time_s, result.steps.stopped_by) == (0.25, "target-error")
    assert not Path("saved").exists()
    assert not Path("next").exists()
    assert bench.processes() == []
    return result


@pytest.mark.slow
def test_an_endless_program_is_stopped_and_runs_nothing_more():
    bench = endless(0)
    bench.submit(local=True)
    check_stopped(bench)


def test_on_two_nodes_of_which_the_last_prints(cluster):
    bench = endless(1, grid={"gpus": 4})
    bench.submit()
    assert check_stopped(bench).observed.network.reason != "no node reported its traffic"


@pytest.mark.slow
def test_a_real_progress_bar_is_stopped():
    code = (
        "import time, tqdm\n"
        "for _ in tqdm.trange(10**6, desc='train', mininterval=0): time.sleep(0.01)"
    )
    workload = {"command": [sys.executable, "-c", code], "output": "tqdm", "device": "cpu"}
    bench = Bench(workload=workload, measure={"steps": 20})
    bench.submit(local=True)
    bench.has_one_result_per_run()
    result = read_result(next(bench.folder.glob("runs/*/attempt-1/result.json")))
    assert result.steps.stopped_by == "steps"
    assert result.metrics.step_time_s >= 0.01


def test_a_job_script_that_starts_its_ranks_with_srun(cluster):
    Path("endless.py").write_text(ENDLESS)
    Path("job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --ntasks-per-node=2 --gres=gpu:2 --cpus-per-task=1 --time=10\n"
        f"export PRINTS=0\nsrun {sys.executable} endless.py\ntouch next\n"
    )
    bench = Bench(
        workload={"sbatch": "job.sbatch", "output": TIME, "device": "cpu"}, grid={"gpus": 4}
    )
    bench.submit()
    check_stopped(bench)
