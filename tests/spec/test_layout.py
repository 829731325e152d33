"""The global batch of a plan follows the replicas."""

import random

import pytest

from hpcbench.errors import SettingError
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.layout import Layout, replicas_by_size


def spec_of(stated, variables=None, **grid):
    workload = {"script": "train.py", "ranks_per_replica": stated, "vars": variables or {}}
    grid = {"cpus_per_gpu": 1, "repeats": 1} | grid
    return Spec.model_validate({"workload": workload, "grid": grid, "batch": {"per_device": 4}})


def test_weak_scaling_grows_the_batch_with_the_replicas():
    runs = expand(spec_of(2, gpus=[2, 8]), local=True)
    assert [(run.replicas, run.global_batch) for run in runs] == [(1, 4), (4, 16)]


def test_strong_scaling_shares_the_batch_among_the_replicas():
    spec = spec_of(2, gpus=[2, 4, 8], scaling="strong")
    runs = expand(spec, local=True)
    assert [(run.micro_batch, run.grad_accum) for run in runs] == [(4, 4), (4, 2), (4, 1)]
    assert {run.global_batch for run in runs} == {16}


def test_a_varied_layout_runs_at_the_sizes_that_it_fits():
    vary = {"workload.vars.tp": [1, 2]}
    spec = spec_of("{tp} * {pp}", {"tp": 1, "pp": 2}, gpus=[2, 4], vary=vary)
    assert [(run.gpus, run.replicas) for run in expand(spec, local=True)] == [
        (2, 1),
        (4, 2),
        (4, 1),
    ]


def test_one_replica_may_take_all_the_gpus():
    assert replicas_by_size("{gpus}", {}, [1, 2, 8]) == {1: 1, 2: 1, 8: 1}


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        (4, "a size of 2"),
        ("{tp} * 8", "no size in the grid"),
        ("{pt}", "not in workload.vars"),
        ("{name}", "not 'big'"),
        ("2 + 2", "not '2 \\+ 2'"),
        ("0 * {tp}", "not '0'"),
    ],
)
def test_a_value_that_fits_no_run_is_refused(stated, cause):
    with pytest.raises(SettingError, match=cause):
        replicas_by_size(stated, {"tp": "2", "name": "big"}, [2, 4])


def test_a_runs_layout_always_gives_its_batch_and_its_gpus():
    draw = random.Random(0)
    for _ in range(30):
        size, scaling = draw.choice([1, 2, 3, 8]), draw.choice(["weak", "strong"])
        gpus = [size * 2**n for n in draw.sample(range(5), 3)]
        for run in expand(spec_of(size, gpus=gpus, scaling=scaling), local=True):
            layout = Layout.of("ddp", run)
            assert layout.global_batch(run.micro_batch, run.grad_accum) == run.global_batch
            assert (layout.tp, layout.replicas * size) == (size, run.gpus)
