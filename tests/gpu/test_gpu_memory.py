"""The fused loss and the memory estimate against a real GPU's kernels and allocator."""

import pytest

from hpcbench.spec import Spec
from hpcbench.workloads.profile import profile
from support.models import tiny_bert, tiny_gpt2, tiny_t5
from support.optimized_models import HEAD_TUNINGS, assert_same_in_half_precision
from support.workloads import workload_of

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def skip_without(precision, device):
    if precision == "bf16" and device == "cuda" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("needs Ampere or later")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("tuning", HEAD_TUNINGS)
def test_a_tuned_output_layer_keeps_loss_and_gradients(device, precision, tuning):
    skip_without(precision, device)
    assert_same_in_half_precision(tuning, precision, device)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (tiny_gpt2, {"precision": "bf16", "activation_checkpointing": True}),
        (tiny_gpt2, {"lora": {}, "optimizer": "sgd"}),
        (tiny_gpt2, {"engine": "trainer"}),
        (tiny_bert, {"task": "classification"}),
        (tiny_t5, {"task": "seq2seq", "mode": "inference"}),
    ],
    ids=["checkpointing", "lora", "trainer", "bert", "t5-inference"],
)
def test_the_memory_estimate_is_near_the_allocators_count(tmp_path, device, make, settings):
    skip_without(settings.get("precision"), device)
    workload = workload_of(make(tmp_path), seq_len=128, device=device, **settings)
    # On CUDA, the tensors must outweigh cuBLAS's workspaces.
    batch = {"per_device": 8 if device == "cpu" else 8192, "grad_accum": 2}
    memory = profile(Spec(workload=workload, batch=batch)).memory
    for key in ("weights_bytes", "activations_bytes", "peak_bytes"):
        estimated, measured = (getattr(one, key) for _, one in memory)
        assert estimated == pytest.approx(measured, rel=0.15, abs=2**16), key
