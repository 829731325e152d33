"""A language model's output layer and its loss in one step, without copies of the logits."""

from typing import Any

import torch
import torch.nn.functional as F

from hpcbench.workloads.tasks.base import IGNORED

PLAIN_HEADS = ("gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3")
"""Architectures that pass their output layer's result to the loss as it is."""

_ALIGNMENT = 64
_CPU_BLOCK = 2048


class FusedHead:
    """Makes a causal model train through `_HeadLoss`.

    While it trains, the model's `logits` are then its hidden states. In eval mode it is unchanged.
    """

    def __init__(self, model: Any) -> None:
        self._head, self._embedding = model.get_output_embeddings(), model.get_input_embeddings()
        self._plain_loss = model.loss_function
        self._handover: list[torch.Tensor] | None = None
        self._head.forward, model.loss_function = self._project, self._loss

    @staticmethod
    def suits(model: Any) -> bool:
        if model.config.model_type not in PLAIN_HEADS:
            return False
        head = model.get_output_embeddings()
        return type(head) is torch.nn.Linear and head.bias is None

    def share_gradient(self) -> bool:
        """With tied weights, let the embedding add its few rows to the output layer's gradient.

        Autograd would fill a second matrix of that size with zeros, and add the two.
        """
        embedding = self._embedding
        tied = type(embedding) is torch.nn.Embedding and embedding.weight is self._head.weight
        if not tied or not embedding.weight.requires_grad:
            return False
        handover = self._handover = []
        embedding.forward = lambda ids: _look_up(
            embedding.weight, ids, embedding.padding_idx, handover
        )
        return True

    def _project(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden if self._head.training else F.linear(hidden, self._head.weight)

    def _loss(self, logits: torch.Tensor, labels: torch.Tensor, **others: Any) -> Any:
        if not self._head.training:
            return self._plain_loss(logits, labels, **others)
        kind = logits.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else logits.dtype
        hidden = logits.flatten(0, 1).to(dtype)
        following = F.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        with torch.autocast(kind, enabled=False):
            return _head_loss(hidden, self._head.weight, following, self._handover)


def pad_vocabulary(model: Any) -> None:
    """Only align the output layer's product for tensor cores; `torch.compile` fuses the rest."""
    head = model.get_output_embeddings()
    head.forward = lambda hidden: F.linear(hidden, _padded(head.weight))[..., : len(head.weight)]


def pad_frozen_vocabulary(model: Any, dtype: torch.dtype) -> None:
    """The same for inference, where the padded matrix can be made once, in the type it is used."""
    head = model.get_output_embeddings()
    words = len(head.weight)
    head.register_buffer("padded", _padded(head.weight.detach().to(dtype)), persistent=False)
    head.forward = lambda hidden: F.linear(hidden, head.padded)[..., :words]


def _padded(matrix: torch.Tensor) -> torch.Tensor:
    padding = -len(matrix) % _ALIGNMENT
    return F.pad(matrix, (0, 0, 0, padding)) if padding else matrix


def _logits(hidden: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrix that was used, and logits in aligned rows, filled up with impossible words."""
    matrix = weight.to(hidden.dtype)
    if hidden.is_cpu and hidden.dtype == torch.float32:
        logits = hidden.new_empty(len(hidden), len(matrix) + -len(matrix) % _ALIGNMENT)
        # MKL is slow on one very wide product.
        blocks = logits[:, : len(matrix)].split(_CPU_BLOCK, dim=1)
        for rows, block in zip(matrix.split(_CPU_BLOCK), blocks, strict=True):
            torch.mm(hidden, rows.T, out=block)
    else:
        matrix = _padded(matrix)
        logits = hidden @ matrix.T
    logits[:, len(weight) :] = -torch.inf
    return matrix, logits


class _HeadLoss(torch.autograd.Function):
    """The mean cross-entropy of `hidden @ weight.T`, with the softmax in fp32.

    Autograd would make four tensors the size of the logits. The gradient of the logits is just
    their softmax less one at the label, so one is enough.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        handover: list[torch.Tensor] | None,
    ) -> torch.Tensor:
        ctx.words, ctx.dtype, ctx.handover = len(weight), weight.dtype, handover
        matrix, logits = _logits(hidden, weight)
        counted = (labels != IGNORED).unsqueeze(1)
        places = labels.clamp(min=0).unsqueeze(1)
        behind = logits.amax(1, keepdim=True).float() - logits.gather(1, places).float()
        if logits.is_cpu and logits.dtype == torch.float32:
            slopes = torch.softmax(logits, 1, out=logits)
        elif logits.dtype == torch.bfloat16:
            # Asked for fp32, torch would first copy the logits; it widens only fp16 as it reads.
            # The kernel still computes in fp32, and bf16 has the range for every probability.
            slopes = torch.softmax(logits, 1)
        else:
            slopes = torch.softmax(logits, 1, dtype=torch.float32)
        # By way of the likeliest word, since the label's own probability can underflow.
        losses = behind - slopes.amax(1, keepdim=True).float().log()
        slopes.scatter_add_(1, places, torch.full_like(losses, -1, dtype=slopes.dtype))
        shares = counted / counted.sum()
        ctx.save_for_backward(hidden, matrix, slopes, shares)
        return (losses * shares).sum()

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, matrix, slopes, shares = ctx.saved_tensors
        scale, slopes = shares * outer[0], slopes[:, : len(matrix)]
        if hidden.dtype == slopes.dtype:
            # Scaling the two narrow matrices spares a pass over the wide one.
            to_hidden = ((slopes @ matrix) * scale).to(hidden.dtype)
            hidden = (hidden * scale).to(hidden.dtype)
        else:
            # In fp16 the loss scale must come first, or small probabilities would vanish.
            slopes = torch.mul(slopes, scale, out=torch.empty_like(slopes, dtype=hidden.dtype))
            to_hidden = slopes @ matrix
        to_weight = None
        if ctx.needs_input_grad[1]:
            to_weight = (slopes.T @ hidden)[: ctx.words].to(ctx.dtype)
            if ctx.handover is not None:
                ctx.handover[:], to_weight = [to_weight], None
        return to_hidden, to_weight, None, None


class _Lookup(torch.autograd.Function):
    """An embedding whose backward pass completes the gradient that `_HeadLoss` handed over."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: torch.Tensor,
        ids: torch.Tensor,
        padding: int | None,
        handover: list[torch.Tensor],
    ) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.handover = padding, handover
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ids, rows = ctx.saved_tensors[0].flatten(), outer[0].flatten(0, -2)
        if ctx.padding is not None:
            rows = rows * (ids != ctx.padding).unsqueeze(1)
        return ctx.handover.pop().index_add_(0, ids, rows), None, None, None


_head_loss: Any = _HeadLoss.apply
_look_up: Any = _Lookup.apply
