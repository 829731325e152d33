import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench import InputError, load_spec
from hpcbench.campaign.init import init, starter_grid
from hpcbench.slurm.limits import Limits
from hpcbench.spec.grid import nodes_for
from hpcbench.spec.loading import shipped_sites
from support.commands import hpcbench


@pytest.fixture(autouse=True)
def no_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_without_slurm_it_writes_a_spec_that_plans():
    assert "No partition was found" in hpcbench("init").stdout
    plan = json.loads(hpcbench("plan", "bench.yaml", "--json").stdout)
    assert {run["gpus"] for run in plan["runs"]} == {1, 2, 4, 8}


@pytest.mark.slow
@pytest.mark.parametrize("site", shipped_sites())
def test_the_spec_is_short_and_every_line_on_offer_works(site):
    first, *lines = init(site=site).read_text().splitlines()
    assert Path(first.partition("$schema=")[2]).is_file()
    assert len(lines) < 36
    assert max(map(len, lines)) <= 80
    offers = [line for line in lines if line.lstrip().startswith("# ")]
    assert any("openwebtext" in line for line in offers)
    taken = [line.replace("# ", "", line in offers) for line in lines if "synthetic" not in line]
    Path("taken.yaml").write_text("\n".join(taken))
    spec = load_spec("taken.yaml")
    assert (spec.workload.config["n_layer"], spec.budget.max_gpu_hours) == (2, 100)


@pytest.mark.slow
def test_the_batch_suits_the_sites_gpu_unless_one_is_given():
    def batch(name, *overrides):
        return load_spec(init(name, site="leonardo", overrides=overrides)).batch.per_device

    assert batch("a.yaml") > batch("b.yaml", "slurm.gpu_memory=8G")
    assert batch("c.yaml", "batch.per_device=3") == 3


def test_a_gpus_memory_is_taken_from_its_name():
    written = init(overrides=["slurm.gpu_name=h100", "batch.per_device=3"])
    assert load_spec(written).slurm.gpu_memory == 80 * 1024


def test_it_never_overwrites():
    Path("bench.yaml").write_text("mine")
    assert "already exists" in hpcbench("init", status=2).stderr
    assert Path("bench.yaml").read_text() == "mine"


def test_set_values_land_in_the_file():
    flags = [
        "name=run #1: 'a'", "workload.config.n_layer=2", "workload.config.window=null",
        "workload.data.documents=50", "grid.gpus=1,2", "grid.vary.workload.precision=fp16,bf16",
        "slurm.account=007", "slurm.time=1:00:00", "slurm.options={exclusive: true}",
        "slurm.env.A=null ", "measure.steps=5", "cache=my cache",
    ]  # fmt: skip
    plain, written = init("plain.yaml"), init("deep/written.yaml", overrides=flags)
    assert load_spec(written).model_dump() == load_spec(plain, flags).model_dump()


def test_a_spec_for_your_own_script_has_no_model():
    assert "model" not in init(overrides=["workload.script=train.py"]).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": "lumy"}, "--site: .* did you mean lumi"),
        ({"overrides": ["grid.gpu=2"]}, "--set: .* did you mean gpus"),
        ({"overrides": ["grid.gpus=6"]}, "--set: .* use 4 or 8"),
    ],
)
def test_a_refusal_leaves_no_file(arguments, message):
    with pytest.raises(InputError, match=message):
        init(**arguments)
    assert not os.listdir()  # noqa: PTH208


@pytest.mark.slow
def test_it_says_when_the_site_needs_an_account_and_takes_an_exported_one(monkeypatch):
    assert (
        "set slurm.account"
        in hpcbench("init", "--site", "lumi", "--set", "batch.per_device=4").stderr
    )
    monkeypatch.setenv("SBATCH_ACCOUNT", "project_1")
    assert load_spec(init("b.yaml", site="lumi")).slurm.account == "project_1"


@given(st.integers(1, 16), st.integers(1, 40), st.integers(1, 200))
def test_the_grid_fits_a_users_limits(per_node, gpus, cpus):
    grid = starter_grid(per_node, Limits(max_nodes=9, max_gpus=gpus, max_cpus=cpus))
    assert 1 == grid["gpus"][0] <= grid["gpus"][-1] <= gpus
    assert 1 <= grid["cpus_per_gpu"][0] <= grid["cpus_per_gpu"][-1] <= cpus / grid["gpus"][-1]


@given(st.integers(1, 16), st.integers(1, 16), st.integers(1, 100))
def test_the_grid_fits_any_node(gpus, cpus_per_gpu, nodes):
    grid = starter_grid(gpus, Limits(max_nodes=nodes, cpus_per_node=gpus * cpus_per_gpu))
    assert grid["gpus"] == sorted({1, gpus, *grid["gpus"]})
    assert min(nodes, 2) <= max(nodes_for(size, gpus) for size in grid["gpus"]) <= nodes
    assert 1 <= min(grid["cpus_per_gpu"]) <= max(grid["cpus_per_gpu"]) <= cpus_per_gpu
