import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from hpcbench.cli import app
from hpcbench.errors import InputError
from hpcbench.probe.flops.counting import count_flops
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.workloads.engines.optimizations import checkpoint_activations
from hpcbench.workloads.profile import profile
from hpcbench.workloads.profiling.estimate import (
    memory_warnings,
    starter_micro_batch,
    suggested_micro_batch,
)
from support.commands import write_spec
from support.models import tiny_bart, tiny_bert, tiny_gpt2, tiny_t5
from support.workloads import batch_of, task_of, workload_of

pytestmark = pytest.mark.slow


def command(*args):
    done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def really_counted(model, batch):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss = model(**batch).loss
        forward = counter.get_total_flops()
        loss.backward()
    return forward, counter.get_total_flops() - forward


def test_gpt2_has_its_published_parameters_and_flops(tmp_path):
    """The figures are from karpathy/nanoGPT's transformer_sizing.ipynb."""
    spec = write_spec(tmp_path, workload={"config": {"model_type": "gpt2"}, "seq_len": 1024})
    found = json.loads(command("profile", spec, "--estimate", "--json"))
    flops = found["flops_per_sample"]
    assert found["parameters"] == found["trainable_parameters"] == 124_439_808
    assert flops["forward"] == 291_648_307_200 == 2 * found["macs_per_sample"]["forward"]
    assert flops["forward"] + flops["backward"] == 874_944_921_600
    assert (found["memory"]["measured"], found["latency_s"]) == (None, None)
    modules = {module["name"]: module["flops_per_sample"] for module in found["modules"]}
    head, mlp = 2 * 1024 * 768 * 50257, 2 * 1024 * 768 * 3072 * 2
    assert modules["lm_head"] == {"forward": head, "backward": 2 * head}
    assert modules["transformer.h.0.mlp"] == {"forward": mlp, "backward": 2 * mlp}


def test_counting_leaves_the_model_alone_and_leaves_recomputation_out(tmp_path):
    task = task_of(tiny_gpt2(tmp_path, attn_pdrop=0.0))
    model, batch = task.model(), batch_of(task, 3)
    checkpoint_activations(model)
    weights, seed = model.lm_head.weight.clone(), torch.get_rng_state()
    with torch.inference_mode():
        flops = count_flops(model, batch)
    assert torch.equal(model.lm_head.weight, weights)
    assert torch.equal(torch.get_rng_state(), seed)
    assert model.transformer.h[0].gradient_checkpointing
    assert all(parameter.grad is None for parameter in model.parameters())
    assert flops == really_counted(task.model(), batch)


@pytest.mark.parametrize(
    ("make", "settings"),
    [(tiny_gpt2, {"lora": {}}), (tiny_bart, {"task": "classification"})],
    ids=["frozen weights", "shapes that depend on tokens"],
)
def test_the_count_is_that_of_a_real_step(tmp_path, make, settings):
    task = task_of(make(tmp_path), **settings)
    batch = batch_of(task, 2)
    assert count_flops(task.skeleton(), batch) == really_counted(task.model(), batch)


def test_a_mixture_counts_only_the_experts_that_a_token_meets():
    config = {"model_type": "mixtral", "num_hidden_layers": 1, "vocab_size": 64}
    task = task_of("mixtral", config=config | {"hidden_size": 64, "intermediate_size": 32})
    model, batch = task.model(), batch_of(task, 2)
    flops = count_flops(model, batch)
    model.set_experts_implementation("eager")
    assert flops == really_counted(model, batch)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (tiny_gpt2, {"precision": "bf16", "activation_checkpointing": True}),
        (tiny_gpt2, {"lora": {}, "optimizer": "sgd"}),
        (tiny_bert, {"task": "classification"}),
        (tiny_t5, {"task": "seq2seq", "mode": "inference"}),
    ],
)
def test_the_memory_estimate_is_near_the_measurement(tmp_path, make, settings):
    workload = workload_of(make(tmp_path), seq_len=128, device="cpu", **settings)
    batch = {"per_device": 8, "grad_accum": 2}
    found = profile(Spec(workload=workload, batch=batch))
    for key in ("weights_bytes", "activations_bytes", "peak_bytes"):
        estimated, measured = (getattr(one, key) for _, one in found.memory)
        assert estimated == pytest.approx(measured, rel=0.15, abs=2**16), key
    inner = [module for module in found.modules if module.name and "." not in module.name]
    assert 0 < sum(module.latency_s.forward for module in inner) <= found.latency_s.forward
    assert (found.flops_per_sample.backward == 0) == (workload.mode == "inference")


@pytest.mark.parametrize(("make", "task"), [(tiny_gpt2, "causal-lm"), (tiny_t5, "seq2seq")])
def test_on_cuda_the_estimate_keeps_no_attention_matrix(tmp_path, make, task):
    def estimated(**settings):
        workload = workload_of(make(tmp_path), task=task, seq_len=128, precision="bf16", **settings)
        return profile(Spec(workload=workload), estimate=True).memory.estimated.activations_bytes

    layers = 2 if task == "causal-lm" else 2 * 3  # the encoder's, the decoder's, and between them
    matrices = layers * 8 * 2 * 128 * 128 * 4  # samples, heads, tokens twice, bytes
    on_cuda = estimated()
    assert estimated(activation_checkpointing=True) < on_cuda < estimated(device="cpu") - matrices


def test_the_tables_fit_a_terminal(tmp_path):
    workload = {"model": tiny_gpt2(tmp_path), "weights": "random", "device": "cpu"}
    shown = command(
        "profile", write_spec(tmp_path, workload=workload), "--set", "workload.lora.r=2"
    )
    assert "of which 512 trainable" in shown
    assert all(part in shown for part in ("0 (first of 2)", "Bwd ms", "After backward"))
    assert max(map(len, shown.splitlines()[1:])) <= 80


def test_a_step_too_large_for_this_machine_is_not_run(tmp_path):
    model = tiny_gpt2(tmp_path, n_embd=2**20, n_layer=1)
    with pytest.raises(InputError, match="use --estimate"):
        profile(Spec(workload=workload_of(model, device="cpu")))


def warnings_of(workload, per_device, gpus=1):
    batch, slurm = {"per_device": per_device}, {"gpu_memory": "16G"}
    spec = Spec(workload=workload, batch=batch, grid={"gpus": gpus}, slurm=slurm)
    return [str(finding) for finding in memory_warnings(spec, expand(spec))]


def test_plan_warns_of_a_batch_that_cannot_fit_and_names_one_that_does(tmp_path, cache):
    workload = workload_of(tiny_gpt2(tmp_path, vocab_size=50_000, n_layer=1), seq_len=128)
    [warning] = warnings_of(workload, 1024)
    assert "weak-g1-c4-r1 needs about" in warning
    assert "set batch.per_device to 256," in warning
    assert warnings_of(workload, 256) == []
    # Trainer keeps several copies of the logits, which the loop does not.
    assert warnings_of(workload.model_copy(update={"engine": "trainer"}), 256)
    times = {path: path.stat().st_mtime_ns for path in cache.glob("estimates/*")}
    assert warnings_of(workload, 1024) == [warning]
    assert times == {path: path.stat().st_mtime_ns for path in cache.glob("estimates/*")} != {}


def test_plan_knows_that_fsdp_shares_the_state_out(tmp_path):
    model = tiny_gpt2(tmp_path, n_embd=12288, n_layer=1)
    assert "try workload.parallel: fsdp" in warnings_of(workload_of(model), 1, gpus=8)[0]
    [warning] = warnings_of(workload_of(model, parallel="fsdp"), 1, gpus=[1, 8])
    assert warning.startswith("1 of the runs may run out of GPU memory: weak-g1-")


def test_the_suggested_batch_grows_with_the_gpu_and_leaves_memory_to_spare(tmp_path, cache):
    workload = workload_of(tiny_gpt2(tmp_path, vocab_size=50_000, n_layer=1), seq_len=128)
    sizes = [suggested_micro_batch(workload, cache, gib << 30) for gib in (1, 12, 16, 640)]
    assert sizes == [None, 128, 256, 256]  # 256 would fit in 12 GiB, but barely
    assert suggested_micro_batch(workload_of(tmp_path), cache, 80 << 30) is None


def test_the_starter_fills_the_sites_gpu_without_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    sizes = [starter_micro_batch(Spec(slurm={"gpu_memory": m})) for m in (None, "16G", "80G")]
    assert sizes == [None, 64, 256]
    assert (
        starter_micro_batch(Spec(workload={"device": "cpu"}, slurm={"gpu_memory": "80G"})) is None
    )


def test_a_model_that_cannot_be_read_does_not_stop_plan(tmp_path):
    assert warnings_of(workload_of(tmp_path), 1024) == []
