"""Forecasts for sharded and tensor-parallel jobs, from the collectives that their runs made."""

import pytest

from hpcbench.analysis import analyze
from support.results import empty_campaign, finish

PER_NODE, LINK, NVLINK, GIB = 4, 5e9, 1e11, 2**30


def collective(name, ranks, nodes, calls, size):
    """With the time that a ring takes; an all-reduce goes round twice, between nodes only."""
    rounds, peers = (2, nodes if nodes > 1 else ranks) if name == "all-reduce" else (1, ranks)
    time_s = rounds * size * (1 - 1 / peers) / (LINK if nodes > 1 else NVLINK)
    group = {"name": name, "ranks": ranks, "nodes": nodes}
    return group | {"calls": calls, "bytes": size, "time_s": time_s}


def zero_3(run):
    passes = run.grad_accum
    return {"dp_replicate": 1, "dp_shard": run.gpus, "tp": 1}, [
        collective("all-gather", run.gpus, run.nodes, 48 * passes, 2 * GIB * passes),
        collective("reduce-scatter", run.gpus, run.nodes, 24 * passes, GIB * passes),
    ]


def tensor_in_a_node(run):
    exchanges = [collective("all-reduce", PER_NODE, 1, 96, 20 * GIB)]
    if run.nodes > 1:
        exchanges.append(collective("all-reduce", run.nodes, run.nodes, 4, GIB))
    return {"dp_replicate": run.nodes, "dp_shard": 1, "tp": PER_NODE}, exchanges


def tensor_over_two_nodes(run):
    replicas = run.gpus // 8
    exchanges = [collective("all-reduce", 8, 2, 96, 2 * GIB)]
    if replicas > 1:
        exchanges.append(collective("all-reduce", replicas, replicas, 4, GIB))
    return {"dp_replicate": replicas, "dp_shard": 1, "tp": 8}, exchanges


def series_of(folder, job, sizes, scaling):
    ranks = {zero_3: 1, tensor_in_a_node: PER_NODE, tensor_over_two_nodes: 2 * PER_NODE}[job]
    campaign = empty_campaign(
        folder,
        workload={"script": "train.py", "ranks_per_replica": ranks},
        batch={"per_device": 8, "global": 512},
        grid={"gpus": sizes, "scaling": scaling},
    )
    for run in campaign.runs:
        layout, exchanges = job(run)
        comm_s = sum(each["time_s"] for each in exchanges)
        step_s = 0.05 * run.micro_batch * run.grad_accum + comm_s
        metrics = {"samples_per_s": run.global_batch / step_s, "step_time_s": step_s}
        seen = {"layout": layout | {"pp": 1, "cp": 1}}
        finish(campaign, run, metrics | {"comm_s": comm_s}, observed=seen, exchanges=exchanges)
    return analyze(folder).headline


@pytest.mark.parametrize(
    ("job", "base", "scaling"),
    [
        (zero_3, 4, "weak"),
        (zero_3, 4, "strong"),
        (tensor_in_a_node, 4, "weak"),
        (tensor_over_two_nodes, 8, "weak"),
    ],
)
def test_two_sizes_forecast_the_next_two(tmp_path, job, base, scaling):
    forecast = series_of(tmp_path / "small", job, [base, 2 * base], scaling).forecast
    truth = series_of(tmp_path / "all", job, [base, 4 * base, 8 * base], scaling).points[1:]
    for ahead, real in zip(forecast, truth, strict=True):
        assert (ahead.size, ahead.basis) == (real.size, "network")
        assert ahead.speedup == pytest.approx(real.speedup, rel=0.01)
