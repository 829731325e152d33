"""Reading a batch: its tensors, its tokens, and how many of a data set's samples it holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from hpcbench.probe.work_facts import Epoch

_MAX_NESTING = 4
_MAX_LIST_ITEMS = 16
_TOKEN_TYPES = (torch.int64, torch.int32)
_IGNORED_LABEL = -100


def named_tensors(batch: Any, name: str = "", depth: int = 0) -> list[tuple[str, torch.Tensor]]:
    """The batch's tensors that have dimensions, each with the nearest key above it."""
    if isinstance(batch, torch.Tensor):
        return [(name, batch)] if batch.ndim else []
    if depth == _MAX_NESTING or batch is None:
        return []
    items: Any
    if isinstance(batch, (list, tuple)):
        items = [(name, item) for item in batch[:_MAX_LIST_ITEMS]]
    elif isinstance(batch, Mapping):
        items = batch.items()
    elif dataclasses.is_dataclass(batch):
        items = [(field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch)]
    else:
        return []
    return [found for key, item in items for found in named_tensors(item, key, depth + 1)]


def output_tensors(output: Any, depth: int = 0) -> list[torch.Tensor]:
    """The tensors that a call returned, scalars included."""
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    if depth == _MAX_NESTING or not isinstance(output, (list, tuple)):
        return []
    return [found for item in output for found in output_tensors(item, depth + 1)]


def shapes_in(batch: Any, depth: int = 0) -> list[Sequence[int]] | None:
    """Those of a batch's arrays. None if it holds an object that may hide others, as a graph."""
    if getattr(batch, "is_nested", False) is True:
        return None
    if isinstance(shape := getattr(batch, "shape", None), tuple):
        return [shape] if shape else []
    if isinstance(batch, (Mapping, list, tuple)) and depth <= _MAX_NESTING:
        items = list(batch.values() if isinstance(batch, Mapping) else batch[:_MAX_LIST_ITEMS])
        parts = [shapes_in(item, depth + 1) for item in items]
        return None if None in parts else [shape for part in parts for shape in part or []]
    return [] if batch is None or isinstance(batch, (str, bytes, int, float)) else None


def main_input(tensors: list[tuple[str, torch.Tensor]]) -> torch.Tensor:
    for name, tensor in tensors:
        if name == "input_ids":
            return tensor
    return next((tensor for _, tensor in tensors if tensor.ndim > 1), tensors[0][1])


def count_tokens(
    main: torch.Tensor,
    by_name: Mapping[str, torch.Tensor],
    embedding: torch.nn.Embedding | None = None,
    *,
    has_decoder: bool = False,
) -> tuple[Any, str]:
    """A batch's tokens, or None if it has none, and what was taken as one.

    The count is a number, or a tensor that stays on its device. `embedding` is the model's largest.
    """
    like_ids = embedding is not None and main.ndim == 2 and main.dtype in _TOKEN_TYPES
    if not (like_ids or "input_ids" in by_name):
        return None, ""
    mask = by_name.get("attention_mask")
    padding = None if embedding is None or "input_ids" in by_name else embedding.padding_idx
    tokens: Any
    if mask is not None and mask.shape == main.shape and not mask.is_floating_point():
        tokens, token_is = mask.count_nonzero(), "a position that `attention_mask` keeps"
    elif padding is not None:
        tokens = (main != padding).count_nonzero()
        token_is = "an id in the model's input, other than the embedding's `padding_idx`"
    else:
        tokens, token_is = main.numel(), "an id in the model's input, including any padding"
    if has_decoder and "labels" in by_name:
        labels = (by_name["labels"] != _IGNORED_LABEL).count_nonzero()
        return tokens + labels, f"{token_is}, or a label"
    return tokens, token_is


class LoaderPass:
    """One pass over a DataLoader, which tells how many samples each batch has."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.batches = 0
        self.trains = False
        """Whether the model has been seen to train on one of them."""
        sampler = loader.batch_sampler
        # Accelerate can cut each of a sampler's batches into one part for each rank.
        parts = sampler.num_processes if getattr(sampler, "split_batches", False) else 1
        self._size = (getattr(sampler, "batch_size", None) or 0) // parts
        self._dispatched = type(loader).__name__ == "DataLoaderDispatcher"
        self._rows_are_samples = False

    @property
    def complete(self) -> bool:
        with suppress(TypeError, NotImplementedError):
            return self.batches >= len(self.loader)
        return False

    @property
    def epoch(self) -> Epoch | None:
        with suppress(TypeError, NotImplementedError):
            if self._size > 1:
                return Epoch(len(self.loader.dataset), len(self.loader), self._size)
        return None

    def samples_in(self, batch: Any, micro_batch: int) -> int | None:
        """None where the dataset may have made the batches itself."""
        self.batches += 1
        if self._dispatched:
            return None
        if self._size < 2:
            return 1 if self._size == micro_batch else None
        tensors = named_tensors(batch)
        rows = tensors[0][1].shape[0] if tensors else None
        if self.batches == 1:
            self._rows_are_samples = rows == self._size
        if self._rows_are_samples:
            return rows
        with suppress(TypeError, AttributeError, NotImplementedError):
            left = len(self.loader.batch_sampler.sampler) - (self.batches - 1) * self._size
            return int(min(self._size, left))
        return self._size
