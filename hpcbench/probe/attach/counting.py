"""The samples and tokens in a step, from the model's inputs and the DataLoader's batches.

The model's input is preferred, because it belongs to the step even if the loop fetches ahead. Where
the two disagree, as with two views of an image or a GAN, the DataLoader's samples count.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from hpcbench.probe.attach.model_search import sequence_first_layer, unwrapped

_MAX_NESTING = 4
_MAX_LIST_ITEMS = 16
_TOKEN_TYPES = (torch.int64, torch.int32)
_IGNORED_LABEL = -100
_USE_RECORDER = "use the Recorder, with step(samples=..., tokens=...)"


@dataclass(slots=True)
class ForwardPass:
    """The model's inputs between two backward passes."""

    callee: object
    """The first module that was called. Only its inputs are counted."""
    shape: Sequence[int] = ()
    rows: int = 0
    """Of its first call."""
    all_rows: int = 0
    elements: int = 0
    tokens: Any = None


@dataclass(slots=True)
class StepWork:
    """What one step did on this rank, or the sum of several."""

    samples: int = 0
    elements: int = 0
    """Of the model's main input."""
    passes: int = 0
    backwards: int = 0

    def add(self, other: "StepWork") -> None:
        self.samples += other.samples
        self.elements += other.elements
        self.passes += other.passes
        self.backwards += other.backwards


def named_tensors(batch: Any, name: str = "", depth: int = 0) -> list[tuple[str, torch.Tensor]]:
    """The batch's tensors that have dimensions, each with the nearest key above it."""
    if isinstance(batch, torch.Tensor):
        return [(name, batch)] if batch.ndim else []
    if depth == _MAX_NESTING or batch is None:
        return []
    items: Any
    if isinstance(batch, list | tuple):
        items = [(name, item) for item in batch[:_MAX_LIST_ITEMS]]
    elif isinstance(batch, Mapping):
        items = batch.items()
    elif dataclasses.is_dataclass(batch):
        items = [(field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch)]
    else:
        return []
    return [found for key, item in items for found in named_tensors(item, key, depth + 1)]


def _main_input(tensors: list[tuple[str, torch.Tensor]]) -> torch.Tensor:
    for name, tensor in tensors:
        if name == "input_ids":
            return tensor
    return next((tensor for _, tensor in tensors if tensor.ndim > 1), tensors[0][1])


class LoaderPass:
    """One pass over a DataLoader, which tells how many samples each batch has."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.batches = 0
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

    def samples_in_an_epoch(self, ranks: int) -> int | None:
        """The dataset's length, if a pass on all ranks goes through it once."""
        with suppress(TypeError, NotImplementedError):
            items, in_a_round = len(self.loader.dataset), self._size * ranks
            if self._size > 1 and abs(len(self.loader) * in_a_round - items) < in_a_round:
                return items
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


class StepCounter:
    """Adds up one step after another."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        """The spec's samples in a step on one rank."""
        self.fetched: list[int | None] = []
        self.passes: list[ForwardPass] = []
        self.open: ForwardPass | None = None
        self.batch_dimension = 0
        self.steps_without_count = 0
        self.sample_is = self.token_is = ""
        self._other_passes: list[ForwardPass] = []
        self._source = "model"
        self._last_fetch = (0, 0)
        """The samples and input elements of the last step that fetched any."""
        self._has_decoder = False
        self._embedding: torch.nn.Embedding | None = None
        self._argument_names: dict[type, list[str]] = {}

    def use_model(self, model: torch.nn.Module) -> None:
        tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
        self._embedding = max(tables, key=lambda table: table.num_embeddings, default=None)
        config = getattr(unwrapped(model), "config", None)
        self._has_decoder = getattr(config, "is_encoder_decoder", False) is True

    def look_for_batch_dimension(self, callee: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Let a layer without `batch_first` show, in this call, where the batch is."""
        layer, tensors = sequence_first_layer(callee), self._inputs(callee, args, kwargs)
        if layer is None or not tensors:
            return
        outer = _main_input(tensors).shape

        def compare(module: Any, inputs: Any) -> None:
            handle.remove()
            if inputs and torch.is_tensor(inputs[0]) and inputs[0].ndim == 3:
                self.batch_dimension = int(inputs[0].shape[:2] == outer[:2])

        handle = layer.register_forward_pre_hook(compare)

    def forward(self, callee: Any, args: Any, kwargs: Any, *, repeated: bool) -> None:
        """A call that trains. It is `repeated` if an optimizer evaluates the same batch again."""
        if self.open is None:
            self.open = ForwardPass(callee)
            if not repeated:
                self.passes.append(self.open)
        counted = self.open
        if callee is not counted.callee and len(counted.shape) > 1:
            return
        tensors = self._inputs(callee, args, kwargs)
        if not tensors:
            return
        by_name, main = dict(tensors), _main_input(tensors)
        if len(counted.shape) < min(2, main.ndim):
            # Whatever came first was not the batch, but positions to embed or the like.
            counted.callee, counted.shape, counted.all_rows, counted.elements = callee, (), 0, 0
        elif callee is not counted.callee:
            return
        rows = main.size(min(self.batch_dimension, main.ndim - 1))
        if not counted.shape:
            counted.shape, counted.rows = main.size() if not main.is_nested else (rows,), rows
        counted.all_rows += rows
        counted.elements += main.numel()
        if (tokens := self._tokens(main, by_name)) is not None:
            if self._has_decoder and "labels" in by_name:  # as the built-in seq2seq task counts
                tokens = tokens + (by_name["labels"] != _IGNORED_LABEL).count_nonzero()
                self.token_is += ", or a label"
            counted.tokens = tokens if counted.tokens is None else counted.tokens + tokens

    def other_update(self) -> None:
        """The passes so far trained another optimizer's weights, usually on the same samples."""
        self._other_passes, self.passes, self.open = self.passes or self._other_passes, [], None

    def end_step(self, *, decide: bool) -> tuple[int | None, Any, StepWork]:
        """The step's samples, tokens and work. `decide` chooses what a sample is."""
        passes = self.passes or self._other_passes
        if decide:
            self._decide(passes)
        tokens, elements = None, 0
        for counted in passes:
            elements += counted.elements
            if counted.tokens is not None:
                tokens = counted.tokens if tokens is None else tokens + counted.tokens
        samples = self._from_loader(elements) if self._source == "loader" else self._rows(passes)
        self.steps_without_count += samples is None and not decide
        self.fetched, self.passes, self._other_passes, self.open = [], [], [], None
        return samples, tokens, StepWork(samples or 0, elements, len(passes))

    @property
    def knows_samples(self) -> bool:
        return self._source != "nothing"

    def unknown(self) -> dict[str, str]:
        """Why a count is missing, by metric."""
        reasons = {}
        if not self.knows_samples:
            reasons["samples_per_s"] = f"{self.sample_is}; {_USE_RECORDER}"
        elif self.steps_without_count:
            reasons["samples_per_s"] = f"the script changed its model or its data; {_USE_RECORDER}"
        if not self.token_is:
            reasons["tokens_per_s"] = (
                f"the model's input holds no token ids; if it has tokens, {_USE_RECORDER}"
            )
        return reasons

    def _from_loader(self, elements: int) -> int | None:
        if samples := sum(size or 0 for size in self.fetched):
            self._last_fetch = samples, elements
            return samples
        # `itertools.cycle` replays batches, and an input of the same size holds the same samples.
        samples, then = self._last_fetch
        return samples if elements == then and samples else None

    def _rows(self, passes: list[ForwardPass]) -> int | None:
        if self._source == "nothing" or not passes:
            return None
        return sum(one.all_rows if self._source == "every call" else one.rows for one in passes)

    def _decide(self, passes: list[ForwardPass]) -> None:
        first, every = sum(p.rows for p in passes), sum(p.all_rows for p in passes)
        fetched = [size for size in self.fetched if size]
        # More batches than passes were fetched ahead, unless another optimizer trained on them.
        enough = len(passes) <= len(fetched) and not self._other_passes
        matches = enough and all(p.rows in fetched for p in passes)
        if fetched and not (first and first == every and (matches or first == sum(fetched))):
            self._source = "loader"
            self.sample_is = f"an item of the DataLoader's dataset; {sum(fetched):,} in a step"
        elif not first:
            self._source = "nothing"
            self.sample_is = "neither a DataLoader's batch nor a tensor for the model was seen"
        elif first != every and self._expected not in (first, every):
            self._source = "nothing"
            self.sample_is = (
                f"the model is called several times before a backward pass, so a step may have "
                f"{first:,} samples or {every:,}, and the spec's batch is neither"
            )
        else:
            self._source = "every call" if self._expected == every != first else "model"
            along = "second" if self.batch_dimension else "first"
            self.sample_is = (
                f"an entry in the {along} dimension of the model's input, of shape "
                f"{list(passes[0].shape)}; {self._rows(passes):,} in a step"
            )

    def _inputs(self, callee: Any, args: Any, kwargs: Any) -> list[tuple[str, torch.Tensor]]:
        if len(args) < 2 or not isinstance(callee, torch.nn.Module):
            return named_tensors(args) + named_tensors(kwargs) if kwargs else named_tensors(args)
        # Only the signature tells which positional argument is a mask.
        module = unwrapped(callee)
        if (names := self._argument_names.get(type(module))) is None:
            names = self._argument_names[type(module)] = []
            with suppress(TypeError, ValueError, AttributeError):
                names += list(inspect.signature(type(module).forward).parameters)[1:]
        named = dict(zip([*names, *map(str, range(len(args)))], args, strict=False))
        return named_tensors(named | kwargs)

    def _tokens(self, main: torch.Tensor, by_name: dict[str, torch.Tensor]) -> Any:
        like_ids = self._embedding is not None and main.ndim == 2 and main.dtype in _TOKEN_TYPES
        if not (like_ids or "input_ids" in by_name):
            return None
        mask = by_name.get("attention_mask")
        if mask is not None and mask.shape == main.shape and not mask.is_floating_point():
            self.token_is = "a position that `attention_mask` keeps"
            return mask.count_nonzero()
        padding = None if self._embedding is None else self._embedding.padding_idx
        if padding is not None and "input_ids" not in by_name:
            self.token_is = "an id in the model's input, other than the embedding's `padding_idx`"
            return (main != padding).count_nonzero()
        self.token_is = "an id in the model's input, including any padding"
        return main.numel()
