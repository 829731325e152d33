import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcbench
from hpcbench.errors import SettingError
from hpcbench.slurm import batch_script
from hpcbench.slurm.planning import make_arrays, make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand, split_cores
from support.campaigns import Bench
from support.commands import hpcbench as cli

SPEC = """\
name: gpt2
batch: {per_device: 128, grad_accum: 2}
grid:
  gpus: [1, 2, 4, 8]
  cpus_per_gpu: [2, 4, 8]
  scaling: [weak, strong]
  repeats: 3
slurm: {account: my_account, partition: gpu, time: "00:20:00", gpus_per_node: 4}
budget: {max_gpu_hours: 400}
"""
NO_SLURM = {"PATH": "/nowhere"}
powers = st.lists(st.sampled_from([1, 2, 4, 8, 16, 64]), min_size=1, unique=True)
specs = st.fixed_dictionaries(
    {
        "batch": st.fixed_dictionaries(
            {"per_device": st.integers(1, 48), "grad_accum": st.integers(1, 4)}
        ),
        "grid": st.fixed_dictionaries(
            {
                "gpus": powers,
                "cpus_per_gpu": powers,
                "scaling": st.just(["weak", "strong"]),
                "repeats": st.integers(1, 3),
            }
        ),
        "slurm": st.fixed_dictionaries(
            {"gpus_per_node": st.sampled_from([1, 4, 8]), "pack": st.booleans()}
        ),
    }
).map(Spec.model_validate)


@pytest.fixture(autouse=True)
def bench_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bench.yaml").write_text(SPEC)


def array_of(**slurm):
    spec = Spec.model_validate({"grid": {"gpus": 8, "repeats": 3}, "slurm": slurm})
    return make_arrays(make_jobs(spec, expand(spec), "cuda"))[0]


def test_the_plan_of_the_designs_example():
    plan = json.loads(cli("plan", "bench.yaml", "--json", env=NO_SLURM).stdout)
    runs = {run["id"]: run for run in plan["runs"]}
    keys = ("nodes", "micro_batch", "grad_accum", "global_batch")
    assert [runs["weak-g1-c2-r1"][key] for key in keys] == [1, 128, 2, 256]
    assert [runs["strong-g1-c2-r1"][key] for key in keys] == [1, 128, 16, 2048]
    assert [runs["strong-g8-c8-r3"][key] for key in keys] == [2, 128, 2, 2048]
    assert (len(runs), len(plan["arrays"])) == (72, 12)
    assert plan["max_gpu_hours"] == pytest.approx(15 * 18 / 3)
    assert list(Path().iterdir()) == [Path("bench.yaml")]


def test_the_cost_in_the_sites_unit_counts_whole_nodes_and_both_ways():
    billing = "slurm.billing={unit: core-hours, per_gpu_hour: 8, whole_nodes: true}"
    output = cli("plan", "bench.yaml", "--set", billing, env=NO_SLURM).stdout
    assert max(map(len, output.splitlines())) <= 80
    text = " ".join(output.split())
    assert "90 GPU-hours in 72 jobs, billed as 960 core-hours for whole nodes" in text
    assert "With slurm.pack: true it would be 192 GPU-hours in 3 jobs" in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "4, 8]\n  cpus",
            "6]\n  cpus",
            "4: grid.gpus: 6 GPUs do not fill nodes of 4 evenly; use 4 or 8",
        ),
        (
            "accum: 2",
            "accum: 2, global: 100",
            "2: batch.global: .* of 100 .* 8 GPUs; use 96 or 104",
        ),
        (
            "400",
            "50",
            "9: budget.max_gpu_hours: the worst case of 90 hours is over the budget of 50",
        ),
        ("repeats: 3", "repeats: 5000", "3: grid: 120,000 runs are over the limit of 100,000"),
        ("repeats: 3", "vary: {slurm.time: [1]}", "7: grid.vary.slurm.time: only workload, batch"),
        (
            "repeats: 3",
            "vary: {workload.precision: [fp16, FP16]}",
            "7: grid.vary: lists a value twice",
        ),
        (
            "repeats: 3",
            "vary: {workload.precison: [fp16]}",
            "7: workload.precison: .*mean precision",
        ),
    ],
)
def test_refusals_name_the_line_and_the_remedy(old, new, message):
    Path("bench.yaml").write_text(SPEC.replace(old, new))
    with pytest.raises(hpcbench.InputError, match=f"^bench.yaml:{message}"):
        hpcbench.submit("bench.yaml")
    assert not Path("runs").exists()


@pytest.mark.parametrize("helper", ["", "from hpcbench import Recorder", "import mace.cli"])
def test_a_script_that_would_end_without_a_result_gets_a_warning(helper):
    Path("train.py").write_text("import helper")
    Path("helper.py").write_text(helper)
    warnings = cli("plan", "bench.yaml", "--set", "workload.script=train.py", env=NO_SLURM).stderr
    assert ("workload.timing" in warnings) == (not helper)


@given(specs)
def test_weak_keeps_the_ranks_batch_and_strong_the_global_one(spec):
    runs, per_device = expand(spec), spec.batch.per_device
    assert len({run.id for run in runs}) == len(runs)
    for run in runs:
        assert run.micro_batch * run.grad_accum * run.gpus == run.global_batch
        assert run.ranks_per_node * run.nodes == run.gpus <= run.nodes * spec.slurm.gpus_per_node
        if run.scaling == "weak":
            assert (run.micro_batch, run.grad_accum) == (per_device, spec.batch.grad_accum)
        else:
            assert run.global_batch == per_device * spec.batch.grad_accum * max(spec.grid.gpus)
            share = run.global_batch // run.gpus
            assert run.micro_batch == max(n for n in range(1, per_device + 1) if share % n == 0)


@given(specs, st.integers(1200, 10_000))
def test_arrays_carry_every_run_once_in_a_shape_that_holds_it(spec, max_time_s):
    runs = expand(spec)
    arrays = make_arrays(make_jobs(spec, runs, "cuda"), max_time_s)
    assert sorted(job.run.id for a in arrays for job in a.jobs) == sorted(run.id for run in runs)
    assert len({array.resources for array in arrays}) == len(arrays)
    for array in arrays:
        for element in array.elements:
            assert len({job.run.repeat for job in element}) == 1
            assert (
                sum(job.resources.time_s for job in element) == array.resources.time_s <= max_time_s
            )
        for key in ("nodes", "gpus_per_node", "cpus_per_node"):
            assert all(
                getattr(j.resources, key) <= getattr(array.resources, key) for j in array.jobs
            )


@given(st.integers(1, 256), st.sampled_from(["cpu", "cuda"]))
def test_workers_and_threads_fill_the_cores(cpus, device):
    workers, threads = split_cores(cpus, device, None)
    assert workers + threads == cpus
    assert threads >= 1


@pytest.mark.slow
@given(st.lists(st.text(max_size=30) | st.integers() | st.booleans(), min_size=1, max_size=4))
def test_any_vary_values_give_distinct_ids_that_are_safe_in_a_path(values):
    spec = Spec.model_validate({"grid": {"vary": {"workload.config.x": values}}})
    if len({json.dumps(value) for value in values}) < len(values):
        with pytest.raises(SettingError, match="twice"):
            expand(spec)
    else:
        ids = {run.id for run in expand(spec)}
        assert len(ids) == len(values)
        assert all(re.fullmatch(r"[\w.-]+", each, re.ASCII) for each in ids)


@pytest.mark.parametrize(
    ("name", "meant"),
    [("arr", "array"), ("job", "job-name"), ("part", "partition"), ("outp", "output")],
)
def test_an_abbreviated_option_does_not_pass_the_guard(name, meant):
    with pytest.raises(hpcbench.InputError, match=f"options.{name}: sbatch reads it as --{meant},"):
        hpcbench.load_spec("bench.yaml", [f"slurm.options.{name}=0-3"])
    # A campaign from before the guard still opens.
    assert Spec.model_validate_json(json.dumps({"slurm": {"options": {name: "1"}}})).slurm.options


def test_an_abbreviated_option_joins_the_one_that_hpcbench_adds():
    script = batch_script.script(array_of(options={"gre": "tmpfs:1g"}), "JOB", Path("/runs/x"))
    assert re.findall(r"--gre\S*", script) == ["--gres=gpu:4,tmpfs:1g"]


def test_cores_and_modules_in_the_script():
    array = array_of(physical_cores=True, module_paths=["/our modules"], modules=["pytorch"])
    script = batch_script.script(array, "JOB", Path("/runs/x"))
    assert "#SBATCH --hint=nomultithread\n" in script
    assert "module use '/our modules'\nmodule load pytorch\n" in script
    unused = batch_script.script(array_of(module_paths=["/m"]), "JOB", Path("/runs/x"))
    assert "module use" not in unused


def test_a_credential_in_the_spec_gets_a_warning(caplog):
    hpcbench.plan(hpcbench.load_spec("bench.yaml", ["slurm.env.HF_TOKEN=hunter2"]))
    assert "slurm.env.HF_TOKEN: this looks like a credential" in caplog.text
    assert "hunter2" not in caplog.text


def test_the_batch_script_is_as_recorded():
    array = array_of(
        account="007",
        partition="boost",
        mem_per_gpu="30G",
        gpu_type="a100",
        modules=["cuda/12.1"],
        env={"NCCL_DEBUG": "WARN"},
        setup=["ulimit -l unlimited"],
        options={"exclusive": True, "gres": "tmpfs:10g"},
    )
    script = batch_script.script(array, "JOB", Path("/runs/x"))
    expected = (Path(__file__).parents[1] / "fixtures" / "batch.sh").read_text()
    script = script.replace(sys.executable, "python").replace(str(Path.cwd()), "/project")
    assert script == expected


@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        ({}, ["--gres=gpu:4"]),
        ({"gpu_request": "gpus-per-node", "gpu_type": "h100"}, ["--gpus-per-node=h100:4"]),
        (
            {"gpu_request": "none", "mem": "64G", "memory_request": "mem-per-cpu"},
            ["--mem-per-cpu=4G"],
        ),
    ],
)
def test_one_gpu_flag_and_no_default_that_a_site_may_refuse(slurm, expected):
    script = batch_script.script(array_of(**slurm), "JOB", Path("/runs/x"))
    assert re.findall(r"(?m)^#SBATCH (--(?:gres|gpus|mem|wckey)\S*)", script) == expected


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20))
def test_a_variables_value_stays_text_in_the_shell(value):
    setup = batch_script.parameters(array_of(env={"X": value}), "JOB")["setup"]
    shell = subprocess.run(
        ["bash", "-c", "\n".join([*setup, 'printf %s "$X"'])], capture_output=True
    )
    assert shell.stdout.decode() == value


def test_memory_that_a_site_ignores_is_left_out_with_a_warning(caplog):
    flags = ["slurm.site=jean-zay", "slurm.mem=64G", "workload.device=cpu"]
    assert "--mem" not in "".join(hpcbench.plan(hpcbench.load_spec("bench.yaml", flags)).scripts())
    assert "slurm.mem is left out" in caplog.text


# Last, since the cluster then stays in reach until the module ends.
def test_plan_shows_the_script_that_submit_sends(cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "science")
    bench = Bench(grid={"repeats": 2}, slurm={"options": {"begin": "now+1hour"}})
    (shown,) = hpcbench.plan(bench.spec).scripts()
    campaign = bench.submit().campaign
    cluster.clear()
    job = campaign.attempt(campaign.runs[0].id, 1).job()
    assert campaign.batch_script(job) == shown.replace("JOB_NAME", job.submission)
    assert "--account=science" in shown
