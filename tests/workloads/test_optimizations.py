"""The loop's optimizations against the stock layers that they replace."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from hpcbench.spec.workload import Workload
from hpcbench.workloads.engines.optimizations import fuse_layers
from hpcbench.workloads.models import attention, cpu_layers
from hpcbench.workloads.models.fused_loss import (
    PLAIN_HEADS,
    FusedHead,
    pad_frozen_vocabulary,
)
from support.optimized_models import (
    HEAD_TUNINGS,
    assert_same_in_half_precision,
    loss_and_gradients,
    tiny,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", PLAIN_HEADS)
def test_the_fused_head_keeps_loss_and_gradients(kind, tied):
    stock = tiny(kind, tie_word_embeddings=tied)
    tuned = copy.deepcopy(stock)
    assert FusedHead.suits(tuned)
    assert FusedHead(tuned).share_gradient() == tied
    torch.testing.assert_close(loss_and_gradients(tuned), loss_and_gradients(stock))
    ids = torch.arange(6)[None]
    outputs = [model.eval()(input_ids=ids, labels=ids) for model in (tuned, stock)]
    torch.testing.assert_close(*((output.loss, output.logits) for output in outputs))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("tuning", HEAD_TUNINGS)
def test_a_padded_vocabulary_keeps_them_in_half_precision(precision, tuning):
    assert_same_in_half_precision(tuning, precision, "cpu")


class Allocations(TorchDispatchMode):
    """The shape and type of each new tensor the size of the padded logits or output layer."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        new = not (func.is_view or func._schema.is_mutable)
        if new and isinstance(result, torch.Tensor) and result.shape in [(27, 2560), (2560, 16)]:
            self.sizes.append((tuple(result.shape), result.dtype))
        return result


def test_bf16_logits_are_never_copied_to_fp32():
    model = tiny("gpt2")
    FusedHead(model)
    with Allocations() as made:
        loss_and_gradients(model, torch.bfloat16)
    # In each of two passes, the logits and their softmax.
    assert [dtype for shape, dtype in made.sizes if shape[0] == 27] == [torch.bfloat16] * 4


def test_inference_pads_the_vocabulary_once():
    stock = tiny("gpt2").eval()
    tuned, ids = copy.deepcopy(stock), torch.arange(6)[None]
    pad_frozen_vocabulary(tuned, torch.bfloat16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        with Allocations() as made:
            logits = tuned(input_ids=ids).logits
        torch.testing.assert_close(logits, stock(input_ids=ids).logits)
    assert made.sizes == []
    assert tuned.state_dict().keys() == stock.state_dict().keys()


WINDOW = {"sliding_window": 4, "head_dim": 8}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "num_hidden_layers": 2}
BERT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = {"d_ff": 16, "d_kv": 8, "dropout_rate": 0, "decoder_start_token_id": 0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "dropout": 0}
BART |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
LEFT, PADDED, ALWAYS = {"left"}, {"left", "right"}, {"left", "right", "none"}
FAMILIES = {
    # The architecture, its config, its head, and the paddings for which the first layer has a mask.
    "gpt2": ("gpt2", {}, "CausalLM", LEFT),
    "llama": ("llama", {"num_key_value_heads": 1}, "CausalLM", LEFT),
    "llama labels": ("llama", {}, "SequenceClassification", LEFT),
    "mistral": ("mistral", {}, "CausalLM", LEFT),
    "mistral window": ("mistral", WINDOW, "CausalLM", ALWAYS),
    "qwen2 window": ("qwen2", QWEN_WINDOW, "CausalLM", LEFT),
    "qwen3 window": ("qwen3", QWEN_WINDOW, "CausalLM", LEFT),
    "gemma3 window": ("gemma3_text", WINDOW, "CausalLM", ALWAYS),
    "falcon alibi": ("falcon", {"alibi": True}, "CausalLM", ALWAYS),
    "bert": ("bert", BERT, "SequenceClassification", PADDED),
    "t5": ("t5", T5, "Seq2SeqLM", ALWAYS),  # its position bias goes in as a mask
    "bart": ("bart", BART, "Seq2SeqLM", PADDED),
}


def padded_batch(side, head):
    ids = torch.randint(2, 2500, (3, 9))
    mask = torch.arange(9) < torch.tensor([[9], [5], [2]])
    if side == "none":
        mask[:] = True
    elif side == "left":
        mask = mask.flip(1)
    labels = ids.masked_fill(~mask, -100)
    labels = torch.tensor([0, 1, 0]) if head == "SequenceClassification" else labels
    batch = {"input_ids": ids * mask, "labels": labels}
    packed = side == "none" and head == "CausalLM"
    return batch if packed else batch | {"attention_mask": mask.long()}


@pytest.mark.parametrize("side", ["none", "right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loops_layers_keep_loss_and_gradients(monkeypatch, family, side):
    kind, changes, head, masked = FAMILIES[family]
    stock, batch = tiny(kind, head, **changes), padded_batch(side, head)
    tuned = copy.deepcopy(stock)
    task = SimpleNamespace(workload=Workload(device="cuda"), predicts_next_token=head == "CausalLM")
    assert "host-side-masks" in fuse_layers(task, tuned)
    masks, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **options):
        masks.append(options.get("attn_mask"))
        return sdpa(*args, **options)

    def outcome(model):
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = outcome(stock)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with attention.assuming(attention.padding_of(batch)):
        torch.testing.assert_close(outcome(tuned), expected)
    assert (masks[0] is not None) == (side in masked)
    # CUDA's fused kernels take no other.
    assert side == "left" or all(mask is None or mask.stride(-1) == 1 for mask in masks)
    assert tuned.config._attn_implementation == "sdpa"  # which some models branch on


def test_a_model_with_attention_of_its_own_keeps_its_masks():
    assert not attention.use_host_side_masks(tiny("bloom"))


def test_the_fused_loss_stays_finite_for_a_very_unlikely_label():
    stock = tiny("gpt2", initializer_range=30.0)
    tuned = copy.deepcopy(stock)
    FusedHead(tuned)
    loss = loss_and_gradients(tuned)[0]
    assert loss > 200
    torch.testing.assert_close(loss, loss_and_gradients(stock)[0])


def test_a_model_that_changes_its_logits_is_left_alone():
    assert not FusedHead.suits(tiny("gemma2"))


def test_dropout_has_the_distribution_of_torchs_and_follows_its_seed():
    ones = torch.ones(1001, 999)
    torch.manual_seed(0)
    first, second = cpu_layers.dropout(ones, 0.1), cpu_layers.dropout(ones, 0.1)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    dropped = (first == 0).float()
    assert dropped.mean() == pytest.approx(0.1, abs=0.001)
    assert (dropped[:, 1:] * dropped[:, :-1]).mean() == pytest.approx(0.01, abs=0.0005)
    assert (dropped * (second == 0)).mean() == pytest.approx(0.01, abs=0.0005)
    torch.manual_seed(0)
    assert torch.equal(cpu_layers.dropout(ones, 0.1), first)
    assert cpu_layers.Dropout(0.1).eval()(ones) is ones


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("mask", ["none", "boolean", "additive"])
def test_attention_matches_sdpa_when_nothing_is_dropped(causal, mask):
    torch.manual_seed(0)
    module, allowed = torch.nn.Module(), (torch.arange(5) < 3).expand(2, 1, 5, 5)
    module.is_causal, module.fast_dropout = causal, True
    masks = {"none": None, "boolean": allowed, "additive": torch.where(allowed, 0.0, -1e9)}
    inputs = module, *torch.randn(3, 2, 4, 5, 8), masks[mask]
    ours = cpu_layers.attention(*inputs, dropout=1e-12, scaling=0.2)[0]
    torch.testing.assert_close(ours, sdpa_attention_forward(*inputs, scaling=0.2)[0])
    assert not torch.allclose(ours, cpu_layers.attention(*inputs, dropout=0.5, scaling=0.2)[0])
