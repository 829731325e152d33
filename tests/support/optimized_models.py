"""Comparing a language model whose output layer is tuned with the stock one."""

import copy

import torch
import transformers

from hpcbench.workloads.engines.optimizations import HALF_TYPES
from hpcbench.workloads.models.fused_loss import FusedHead, pad_vocabulary

HEAD_TUNINGS = {"fused": lambda model: FusedHead(model).share_gradient(), "padded": pad_vocabulary}


def tiny(kind, head="CausalLM", **changes):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"vocab_size": 2500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    if kind == "gpt2":
        shape |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        shape |= {"intermediate_size": 16, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | changes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def loss_and_gradients(model, half=None):
    ids = torch.randint(2500, (3, 9), generator=torch.Generator().manual_seed(1)).to(model.device)
    ids[:, 2] = 0
    labels = ids.clone()
    labels[0, 5:] = -100
    for _ in range(2):  # gradients accumulate
        with torch.autocast(model.device.type, half, enabled=half is not None):
            loss = model(input_ids=ids, labels=labels).loss
        (loss * 1024).backward()
    return loss, torch.cat([p.grad.flatten() / 1024 for p in model.parameters()])


def assert_same_in_half_precision(tuning, precision, device):
    stock, half = tiny("gpt2").to(device), HALF_TYPES[precision]
    tuned = copy.deepcopy(stock)
    HEAD_TUNINGS[tuning](tuned)
    (loss, gradients), (stock_loss, stock_gradients) = (
        loss_and_gradients(model, half) for model in (tuned, stock)
    )
    torch.testing.assert_close(loss, stock_loss, rtol=1e-4, atol=0)
    assert (gradients - stock_gradients).norm() < torch.finfo(half).eps * stock_gradients.norm()
