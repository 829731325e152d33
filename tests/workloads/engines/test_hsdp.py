"""HSDP on two nodes of two ranks: over a real network, and on the simulated CUDA device."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.spec.layout import Layout
from hpcbench.spec.run import Run
from support import models
from support.ranks import (
    DRIVER,
    checks,
    result_in,
    run_attempts,
    write_job,
)

MODES = ["ddp", "fsdp", "hsdp"]


@given(st.sampled_from(MODES), st.integers(1, 64), st.integers(1, 8))
def test_replicas_and_shards_make_up_the_ranks(parallel, nodes, per_node):
    gpus = nodes * per_node
    run = Run.model_construct(
        gpus=gpus, nodes=nodes, global_batch=gpus, micro_batch=1, grad_accum=1
    )
    layout = Layout.of(parallel, run)
    assert layout.replicas == run.gpus
    assert layout.dp_replicate == {"ddp": run.gpus, "fsdp": 1, "hsdp": nodes}[parallel]


def write_jobs(root, cache, workloads):
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_layer": 1}
    base = {"model": str(models.tiny_gpt2(root)), "config": still, "seq_len": 16}
    base |= {"learning_rate": 0.01, "data": {"documents": 200, "eval_documents": 10}}
    return [
        write_job(
            root / name,
            ranks=4,
            cache=cache,
            workload=base | changes,
            slurm={"gpus_per_node": 2},
            batch={"per_device": 2, "grad_accum": 2},
            measure={"warmup_steps": 0, "steps": 5, "checkpoint": True},
        )
        for name, changes in workloads.items()
    ]


def valid_result(folder):
    for error in folder.glob("error-*"):
        pytest.fail(error.read_text())
    result = result_in(folder)
    assert checks(result.invalid) == set()
    assert (result.observed.world_size, result.observed.nodes) == (4, 2)
    return result


@pytest.fixture(scope="module")
def on_two_nodes(fabric, tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("hsdp")
    folders = write_jobs(
        root, cache, {mode: {"parallel": mode, "evaluate": True} for mode in MODES}
    )
    env = {"MASTER_ADDR": fabric.address("n1"), "MASTER_PORT": "29511", "OMP_NUM_THREADS": "1"}
    env = os.environ | env | {"GLOO_SOCKET_IFNAME": "eth0", "HF_HUB_OFFLINE": "1"}
    env |= {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    program, ranks = [sys.executable, DRIVER, "--one-process", "node_attempts", *folders], []
    for rank in range(4):
        node, local = divmod(rank, 2)
        place = {"RANK": str(rank), "LOCAL_RANK": str(local), "GROUP_RANK": str(node)}
        ranks.append(subprocess.Popen([*fabric.inside(f"n{node + 1}"), *program], env=env | place))
    assert [rank.wait(600) for rank in ranks] == [0] * 4
    return root


def test_hsdp_has_the_losses_of_ddp(on_two_nodes):
    ddp, hsdp = (valid_result(on_two_nodes / mode) for mode in ("ddp", "hsdp"))
    assert hsdp.steps.loss == pytest.approx(ddp.steps.loss, rel=1e-5)
    assert hsdp.parameters == ddp.parameters
    assert hsdp.evaluation["samples"] == 10 and 3 < hsdp.evaluation["loss"] < 6


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_holds_the_weights_and_adamws_moments_once(on_two_nodes, mode):
    result = valid_result(on_two_nodes / mode)
    assert 3 * 4 * result.parameters < result.checkpoint.bytes < 4 * 4 * result.parameters


def test_hsdp_sends_the_gradients_between_nodes_once_a_step(on_two_nodes):
    gradients = 4 * valid_result(on_two_nodes / "hsdp").parameters
    valid_result(on_two_nodes / "fsdp")
    fsdp, hsdp = (
        sum(int(path.read_text()) for path in (on_two_nodes / mode).glob("sent-*")) / 4
        for mode in ("fsdp", "hsdp")
    )
    print(f"bytes a step and node: FSDP {fsdp:,.0f}, HSDP {hsdp:,.0f}, gradients {gradients:,}")
    assert gradients <= hsdp < 1.7 * gradients and hsdp < fsdp / 3


@pytest.mark.slow
def test_both_engines_run_hsdp_on_the_simulated_gpu(tmp_path, cache):
    hsdp = {"parallel": "hsdp", "device": "cuda", "precision": "fp32"}
    folders = write_jobs(tmp_path, cache, {"loop": hsdp, "trainer": hsdp | {"engine": "trainer"}})
    for folder in folders:
        (folder / "plant.txt").write_text("two_nodes")
    run_attempts(4, "simulated_attempts", folders)
    loop, trainer = map(valid_result, folders)
    assert trainer.steps.loss == pytest.approx(loop.steps.loss, rel=1e-5)
    assert trainer.checkpoint.bytes == pytest.approx(loop.checkpoint.bytes, rel=0.05)
    by_loop, by_trainer = (json.loads((folder / "gpu-3.json").read_text()) for folder in folders)
    assert (by_loop["faults"], by_loop["syncs"], by_trainer["faults"]) == ({}, {}, {})
    # In two steps, the block's gradients and the rest cross between the replicas once each.
    assert by_loop["collectives"]["allreduce_"] == 2 * 2
    assert by_trainer["collectives"]["allreduce_"] >= 2 * 2
