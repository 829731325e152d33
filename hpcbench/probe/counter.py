"""The one counter of a step's samples, tokens and FLOPs.

The hooks, the Trainer callback and the Recorder feed it a loop's events: batches, calls of the
model, backward passes and the step's end.

The model's input is preferred, because it belongs to the step even if the loop fetches ahead. Where
the two disagree, as with two views of an image or a GAN, the DataLoader's samples count.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from hpcbench.probe.facts import Notes
from hpcbench.probe.flops.step_flops import RunFlops, StepWork
from hpcbench.probe.sensors.batches import count_tokens, main_input, named_tensors
from hpcbench.probe.sensors.model_search import sequence_first_layer, unwrapped

_USE_RECORDER = "use the Recorder, with step(samples=..., tokens=...)"


@dataclass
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


class StepCounter:
    """Adds up one step after another."""

    def __init__(self, expected: int, flops_step: int) -> None:
        self.flops = RunFlops(flops_step)
        self._expected = expected
        """The spec's samples in a step on one rank."""
        self.fetched: list[int | None] = []
        self.passes: list[ForwardPass] = []
        self.open: ForwardPass | None = None
        self.batch_dimension = 0
        self._steps_without_count = 0
        self._sample_is = self._token_is = ""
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
        outer = main_input(tensors).shape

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
        by_name, main = dict(tensors), main_input(tensors)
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
        flops = self.flops.counting
        if flops and flops.on_copy and isinstance(callee, torch.nn.Module):
            flops.keep_call(callee, args, kwargs, main.numel())
        tokens, token_is = count_tokens(
            main, by_name, self._embedding, has_decoder=self._has_decoder
        )
        if tokens is not None:
            self._token_is = token_is
            counted.tokens = tokens if counted.tokens is None else counted.tokens + tokens

    def whole_batch(self, model: Any, batch: Any) -> None:
        """A micro-batch as the loader gave it, where the model's calls are not seen."""
        self.forward(model, (batch,), {}, repeated=False)
        self.backward()

    def backward(self) -> None:
        """A backward pass begins, so the model's next call has another micro-batch."""
        self.open = None
        self.flops.backwards += 1

    def other_update(self) -> None:
        """The passes so far trained another optimizer's weights, usually on the same samples."""
        self._other_passes, self.passes, self.open = self.passes or self._other_passes, [], None

    def end_step(self, *, decide: bool) -> tuple[int | None, Any]:
        """The step's samples and tokens. `decide` chooses what a sample is."""
        passes = self.passes or self._other_passes
        if decide:
            self._decide(passes)
        tokens, elements = None, 0
        for counted in passes:
            elements += counted.elements
            if counted.tokens is not None:
                tokens = counted.tokens if tokens is None else tokens + counted.tokens
        samples = self._from_loader(elements) if self._source == "loader" else self._rows(passes)
        self._steps_without_count += samples is None and not decide
        self.fetched, self.passes, self._other_passes, self.open = [], [], [], None
        self.flops.end_step(StepWork(samples or 0, elements, len(passes)))
        return samples, tokens

    @property
    def knows_samples(self) -> bool:
        return self._source != "nothing"

    def describe(self, notes: Notes) -> None:
        """Say what was taken as a sample and a token, or why a count is missing."""
        if not self.knows_samples:
            notes.unknown["samples_per_s"] = f"{self._sample_is}; {_USE_RECORDER}"
        else:
            notes.taken_as["sample"] = self._sample_is
            if self._steps_without_count:
                changed = "the script changed its model or its data"
                notes.unknown["samples_per_s"] = f"{changed}; {_USE_RECORDER}"
        if self._token_is:
            notes.taken_as["token"] = self._token_is
        else:
            no_ids = "the model's input holds no token ids"
            notes.unknown["tokens_per_s"] = f"{no_ids}; if it has tokens, {_USE_RECORDER}"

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
            self._sample_is = f"an item of the DataLoader's dataset; {sum(fetched):,} in a step"
        elif not first:
            self._source = "nothing"
            self._sample_is = "neither a DataLoader's batch nor a tensor for the model was seen"
        elif first != every and self._expected not in (first, every):
            self._source = "nothing"
            self._sample_is = (
                f"the model is called several times before a backward pass, so a step may have "
                f"{first:,} samples or {every:,}, and the spec's batch is neither"
            )
        else:
            self._source = "every call" if self._expected == every != first else "model"
            along = "second" if self.batch_dimension else "first"
            self._sample_is = (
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
        named = dict(zip([*names, *map(str, range(len(args)))], args))
        return named_tensors(named | kwargs)
