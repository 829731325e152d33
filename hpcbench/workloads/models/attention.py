"""Masks for SDPA that never make the host wait for the device.

transformers reads a batch's mask and positions on the device to see whether it can do without a
mask, which is a sync in every forward pass. Under `torch.compile` it cannot read them, and makes
a dense mask, which rules out FlashAttention. hpcbench knows the answer on the host.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from transformers import AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

Padding = Literal["none", "right", "anywhere"]

# Two flags, so that a compiled decoder need not be compiled again for a batch without padding.
_padded = _padded_anywhere = True


def padding_of(batch: Mapping[str, torch.Tensor]) -> Padding:
    """Where a batch has padding. Ask while it is still on the host."""
    mask = batch.get("attention_mask")
    if mask is None or mask.all():
        return "none"
    return "anywhere" if (mask[:, 1:] > mask[:, :-1]).any() else "right"


@contextmanager
def assuming(padding: Padding) -> Iterator[None]:
    """Say where the inputs of the forward passes inside may have padding."""
    global _padded, _padded_anywhere
    before = _padded, _padded_anywhere
    _padded, _padded_anywhere = padding != "none", padding == "anywhere"
    try:
        yield
    finally:
        _padded, _padded_anywhere = before


def use_host_side_masks(model: Any) -> bool:
    """Give a model with SDPA these masks. Outside `assuming`, they are transformers' own."""
    if model.config._attn_implementation != "sdpa":
        return False
    # Not under a name of our own, since some models compute something else unless it is "sdpa".
    AttentionMaskInterface.register("sdpa", _mask)
    model.register_forward_pre_hook(_with_padding_mask, with_kwargs=True)
    return True


def _with_padding_mask(model: Any, args: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Given no mask, transformers searches the tokens for padding and the positions for packing."""
    if "attention_mask" in batch:
        return args, batch
    return args, {**batch, "attention_mask": torch.ones_like(batch["input_ids"], dtype=torch.bool)}


def _mask(**given: Any) -> torch.Tensor | None:
    """None where SDPA needs no mask. transformers allows a skip only for a plain pattern."""
    if _padded_anywhere:
        return sdpa_mask(**given)
    window, keys = given.get("local_size"), given["kv_length"]
    if window is None or keys < window:
        # Causal attention hides padding on the right from every real token.
        if given.get("allow_is_causal_skip", True) and given["q_length"] == keys:
            return None
        unpadded = given.get("allow_is_bidirectional_skip") and (
            given.get("attention_mask") is None or not _padded
        )
        if unpadded:
            return None
    no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(**{**given, **no_skips})
