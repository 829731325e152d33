"""Dropout and attention for CPU ranks, where torch draws a mask at some 10 ns an element."""

from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """Dropout by a faster generator: each element is kept with probability 1 - rate, to 2**-32."""
    count = values.numel()
    # Seeded from torch, so that the workload's seed holds, and checkpointing replays the mask.
    source = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = source.random_raw((count + 1) // 2).view(np.uint32)[:count]
    mask = torch.empty(values.shape)
    np.multiply(draws >= int(rate * 2**32), np.float32(1 / (1 - rate)), out=mask.view(-1).numpy())
    return (values * mask).to(values.dtype)


class Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training and 0 < self.p < 1 else input


def use_fast_attention(model: torch.nn.Module) -> None:
    """Put `attention` behind the name "sdpa". Other models in the process keep torch's."""
    AttentionInterface.register("sdpa", attention)
    for module in model.modules():
        vars(module)["fast_dropout"] = True


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """SDPA with the dropout above. With dropout, torch has no fused kernel for a CPU anyway."""
    rate = options.get("dropout", 0.0)
    plain = query.shape == key.shape == value.shape and options.get("position_bias") is None
    wanted = getattr(module, "fast_dropout", False) and 0 < rate < 1
    if not (wanted and plain and query.dtype == torch.float32 and query.is_cpu):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    length, width = query.shape[-2:]
    scores = (query * (options.get("scaling") or width**-0.5)) @ key.transpose(-1, -2)
    causal = options.get("is_causal")
    lowest = torch.finfo(scores.dtype).min
    if attention_mask is None:
        if getattr(module, "is_causal", True) if causal is None else causal:
            scores += torch.full((length, length), lowest).triu_(1)
    elif attention_mask.dtype == torch.bool:
        scores += torch.where(attention_mask, 0.0, lowest)
    else:
        scores += attention_mask
    attended = dropout(scores.softmax(-1), rate) @ value
    return attended.transpose(1, 2).contiguous(), None
