"""What `compile: true` hands to the compiler, on two real ranks."""

import json

import pytest

from support import models
from support.ranks import (
    checks,
    result_in,
    run_attempts,
    write_job,
)

pytestmark = pytest.mark.slow

WORKLOADS = {
    "eager": {"compile": False},
    "ddp": {"activation_checkpointing": True},
    "fsdp": {"parallel": "fsdp", "activation_checkpointing": True, "evaluate": True},
}


@pytest.fixture(scope="module")
def attempts(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("compile")
    config = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    base = {"model": str(models.tiny_gpt2(root)), "config": config, "seq_len": 16, "compile": True}
    base["data"] = {"documents": 200, "eval_documents": 8}
    for name, changes in WORKLOADS.items():
        write_job(
            root / name,
            ranks=2,
            cache=cache,
            workload=base | changes,
            batch={"per_device": 2, "grad_accum": 4},
            measure={"warmup_steps": 0, "steps": 3},
        )
    run_attempts(2, "compiled_attempts", [root / name for name in WORKLOADS])
    for error in root.glob("*/error-*"):
        pytest.fail(error.read_text())
    return root


def seen(folder):
    return json.loads((folder / "compiled-0.json").read_text())


def test_gradients_are_exchanged_once_a_step(attempts):
    assert seen(attempts / "ddp")["exchanges"][:3] == [1, 1, 1]


def test_checkpointed_attention_is_compiled_without_a_mask(attempts):
    assert set(seen(attempts / "ddp")["attention"]) == {"causal"}


def test_the_compiled_model_returns_no_logits(attempts):
    assert {graph["largest"] for graph in seen(attempts / "ddp")["outputs"]} == {1}


def test_evaluation_compiles_nothing(attempts):
    assert result_in(attempts / "fsdp").evaluation["samples"]
    assert {graph["trains"] for graph in seen(attempts / "fsdp")["outputs"]} == {True}


def test_under_fsdp_each_block_is_compiled_and_keeps_the_fused_loss(attempts):
    assert set(seen(attempts / "fsdp")["attention"]) == {"causal"}
    applied = result_in(attempts / "fsdp").optimizations
    assert {"compile", "compile-per-block", "fused-head-loss"} <= set(applied)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_compiling_changes_no_loss(attempts, name):
    found, eager = result_in(attempts / name), result_in(attempts / "eager")
    assert (seen(attempts / name)["breaks"], found.observed.graph_breaks) == ([], 0)
    assert checks(found.invalid) == set()
    assert found.steps.loss == pytest.approx(eager.steps.loss, rel=1e-5)
