"""The probe arrives through the environment, in a Python that has torch and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hpcbench
from hpcbench.launch.launchers import PROBE_FOLDER
from hpcbench.spec import Spec
from support import plain_training, pythons
from support.plain_training import LENGTH, ROWS, STEP_S, WIDTH, WORDS
from support.ranks import checks, job_environment, write_job

pytestmark = pytest.mark.slow

SCRIPT = plain_training.__file__
FLOPS_PER_SAMPLE = 3 * 2 * LENGTH * WIDTH * WORDS


@pytest.fixture(scope="module")
def torch_only(tmp_path_factory):
    return pythons.torch_only(tmp_path_factory.mktemp("torch-only"))


@pytest.fixture(params=["this torch", "the oldest"])
def python(request):
    if request.param == "this torch":
        return request.getfixturevalue("torch_only")
    return pythons.OLDEST or pytest.skip("needs OLDEST_PYTHON: Python 3.9 with torch 2.1")


def run(folder, workload, *, slurm=None, local=True, steps=6):
    """The one run of a campaign on 2 ranks, once it has ended."""
    spec = Spec(
        workload={"device": "cpu"} | workload,
        grid={"gpus": 2, "cpus_per_gpu": 1},
        batch={"per_device": ROWS},
        measure={"warmup_steps": 3, "steps": steps},
        slurm={"gpus_per_node": 2, "max_attempts": 1} | (slurm or {}),
    )
    hpcbench.submit(spec, folder / "runs", local=local, wait=True)
    status = hpcbench.status(folder / "runs")
    (only,) = status.runs
    return only, status.campaign.attempts(only.run.id)[-1]


def result_of(*arguments, **options):
    only, attempt = run(*arguments, **options)
    assert only.state == "done", (only.detail, (attempt.folder / "node-0.log").read_text())
    return attempt.valid_result()


def assert_timed_by_steps(result, steps=6):
    metrics = result.metrics
    assert result.timing == "recorder"
    assert (result.observed.world_size, len(result.steps.time_s)) == (2, steps)
    assert metrics.step_time_s > STEP_S
    assert metrics.samples_per_s * metrics.step_time_s == pytest.approx(2 * ROWS)
    assert metrics.tokens_per_s * metrics.step_time_s == pytest.approx(2 * ROWS * LENGTH)


@pytest.mark.parametrize("how", ["attached", "recorder"])
def test_a_script_is_measured_on_two_ranks(tmp_path, python, how):
    result = result_of(tmp_path, {"script": SCRIPT, "args": [how]}, slurm={"python": python})
    assert_timed_by_steps(result)
    assert result.metrics.comm_s is not None
    assert [json.loads(path.read_text()) for path in tmp_path.rglob("packages.json")] == [[]]
    if how == "attached":
        flops = result.metrics.flops_per_s / result.metrics.samples_per_s
        assert flops == pytest.approx(FLOPS_PER_SAMPLE)


def test_a_recorder_leaves_each_rank_its_slurm_number(tmp_path, cluster, torch_only):
    workload = {"script": SCRIPT, "args": ["srun"]}
    assert_timed_by_steps(result_of(tmp_path, workload, slurm={"python": torch_only}, local=False))


@pytest.mark.parametrize("launcher", ["spawn", "torchrun", "accelerate"])
def test_a_command_is_timed_by_its_steps(tmp_path, torch_only, launcher):
    command = {
        "spawn": f"{torch_only} {SCRIPT} spawn",
        "torchrun": f"{torch_only} -m torch.distributed.run --nproc-per-node 2 "
        f"--master-addr {{master_addr}} --master-port {{master_port}} {SCRIPT} attached",
        # Without GPUs, Accelerate starts several ranks only for FSDP.
        "accelerate": f"{sys.executable} -m accelerate.commands.launch --use_fsdp "
        f"--num_processes 2 --main_process_port {{master_port}} {SCRIPT} attached",
    }[launcher]
    assert_timed_by_steps(result_of(tmp_path, {"command": command}))


def test_a_command_that_ends_by_itself_gives_the_steps_that_there_were(tmp_path, torch_only):
    result = result_of(tmp_path, {"command": f"{torch_only} {SCRIPT} spawn short"}, steps=100)
    assert_timed_by_steps(result, steps=5)


def test_a_command_is_timed_by_the_wall_clock_if_the_spec_says_so(tmp_path, torch_only):
    workload = {"command": f"{torch_only} {SCRIPT} spawn short", "timing": "wall"}
    result = result_of(tmp_path, workload)
    assert (result.timing, result.metrics.step_time_s) == ("wall", None)


def test_a_command_without_steps_is_timed_by_the_wall_clock(tmp_path, torch_only):
    result = result_of(tmp_path, {"command": [torch_only, "-c", "import torch; torch.ones(1)"]})
    assert (result.timing, checks(result.warnings) - {"short"}) == ("wall", set())


def test_the_word_recorder_in_a_script_decides_nothing(tmp_path, torch_only):
    assert "from hpcbench import Recorder" in Path(SCRIPT).read_text()
    workload = {"script": SCRIPT, "args": ["attached"]}
    result = result_of(tmp_path, workload, slurm={"python": torch_only})
    assert "step" in result.observed.taken_as


def in_a_job(folder, python, code, *other_paths):
    variables = job_environment(write_job(folder / "attempt"))
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [PROBE_FOLDER, *other_paths]))
    return subprocess.check_output([python, "-c", code], env=os.environ | variables, text=True)


def test_a_python_that_does_not_train_imports_nothing_more(tmp_path, python):
    code = "import sys; print(*sys.modules)"
    usual = subprocess.check_output([python, "-c", code], text=True).split()
    more = set(in_a_job(tmp_path, python, code).split()) - set(usual)
    assert more - {"sitecustomize"} == {"_hpcbench_start"}


def test_the_sitecustomize_that_ours_hides_still_runs(tmp_path, python):
    (tmp_path / "sitecustomize.py").write_text("print('theirs ran'); NAME = 'theirs'")
    code = "import sitecustomize; print(sitecustomize.NAME)"
    assert in_a_job(tmp_path, python, code, tmp_path) == "theirs ran\ntheirs\n"


def test_the_callback_needs_only_transformers():
    code = (
        "import sys, transformers.trainer; before = set(sys.modules); import hpcbench.callback;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    added = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert added - sys.stdlib_module_names - {"torch", "transformers"} == {"hpcbench"}
