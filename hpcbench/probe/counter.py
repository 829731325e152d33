"""The one counter of a step's samples, tokens and FLOPs.

The hooks, the Trainer callback and the Recorder feed it a loop's events: batches, calls of the
model and their outputs, backward passes and the step's end.

A step trained on the inputs of those calls that its weights' gradients flowed back through. The
rows of those inputs are its samples. Where they are the DataLoader's batch in another form, as with
two views of an image, a batch of graphs or a GAN, the DataLoader's items count instead.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from hpcbench.probe.facts import Notes
from hpcbench.probe.flops.step_flops import RunFlops
from hpcbench.probe.sensors import loaders
from hpcbench.probe.sensors.batches import (
    count_tokens,
    main_input,
    named_tensors,
    output_tensors,
    shapes_in,
)
from hpcbench.probe.sensors.model_search import sequence_first_layer, unwrapped
from hpcbench.probe.stopping import MIN_WARMUP
from hpcbench.probe.work_facts import Counts, Placement

_USE_RECORDER = "use the Recorder, with step(samples=..., tokens=...)"


class Call:
    """One call of a module with gradients on."""

    shapes: tuple[Sequence[int], ...] = ()
    shape: Sequence[int] = ()
    """Of its main input, as are the next three."""
    rows = elements = 0
    on_activation = False
    """Whether it needs a gradient, as the output of an earlier layer does."""
    tokens: Any = None
    is_watched = False
    """Whether its output tells when a gradient arrives. If not, the next pass is taken to."""
    reached_by = 0
    """The number of the first backward pass that went through it to weights."""
    gradient_passes = 0
    """Calls of `torch.autograd.grad` that followed it."""
    products_before = 0
    """In the step whose FLOPs are counted."""

    def __init__(self, callee: object, arrivals: list[Call], next_backward: int) -> None:
        self.callee, self.next_backward, self._arrivals = callee, next_backward, arrivals

    @property
    def trained_in(self) -> int:
        """The number of its backward pass, or 0."""
        return self.reached_by if self.is_watched else self.next_backward

    def watch(self, nodes: Sequence[Any]) -> None:
        # The graph holds the call, and not the other way round, so no activation is kept alive.
        for node in nodes:
            if node is not None:
                node.register_prehook(self._arrive)

    def _arrive(self, gradients: object) -> None:
        self._arrivals.append(self)


Pass = list[Call]
"""The calls that one backward pass trained on, of the module that takes the batch."""


class StepCounter:
    """Adds up one step after another."""

    def __init__(self, expected: int, flops_step: int, counts: Counts, place: Placement) -> None:
        self.flops = RunFlops(flops_step)
        self.counts, self.placement = counts, place
        self.calls: list[Call] = []
        """Those of the step in progress."""
        self.open: Call | None = None
        """The last call since a backward pass."""
        self.batch_dimension = 0
        self._expected = expected
        """The spec's samples in a step on one rank."""
        self._fetched: list[int] = []
        self._batches: list[Any] = []
        """The last two, during the steps that decide what a sample is."""
        self._backwards = 0
        self._arrivals: list[Call] = []
        self._held: tuple[Call, list[Any]] | None = None
        """The last call and its output's nodes. Hooks take time, and are needed only in doubt."""
        self._waiting = 0
        """The calls of this step that have hooks, and no gradient yet."""
        self._steps_without_count = 0
        self._last_step: tuple[int, int | None, Any] = 0, None, None
        """Its passes, samples and tokens."""
        self._sample_is = self._token_is = ""
        self._other_calls: list[Call] = []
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

    def fetched(self, samples: int | None, batch: Any) -> None:
        """A batch of training data, with this many of the dataset's items if that is known."""
        if not samples:
            return
        self._fetched.append(samples)
        if len(self.counts.given) < MIN_WARMUP and batch is not None:
            self._batches = [*self._batches[-1:], batch]

    def forward(self, callee: Any, args: Any, kwargs: Any, *, repeated: bool) -> Call | None:
        """A call that may train. It is `repeated` if an optimizer evaluates a batch again.

        Returns None for one that only goes on with the output of another.
        """
        if self._continues_open_call(callee, args):
            return None
        if self._held:
            self._watch_held()
        call = self.open = Call(callee, self._arrivals, self._backwards + 1)
        if not repeated:
            self.calls.append(call)
        if flops := self.flops.counting:
            call.products_before = flops.so_far
        tensors = self._inputs(callee, args, kwargs)
        if not tensors:
            return call
        main = main_input(tensors) if len(tensors) > 1 else tensors[0][1]
        shape = call.shape = (main.size(0),) if main.is_nested else main.shape
        call.rows = shape[self.batch_dimension if len(shape) > 1 else 0]
        call.shapes = (shape,)
        if len(tensors) > 1:
            call.shapes = tuple([tensor.shape for _, tensor in tensors if not tensor.is_nested])
        call.elements, call.on_activation = main.numel(), main.requires_grad
        if flops and flops.on_copy and isinstance(callee, torch.nn.Module):
            flops.keep_call(callee, args, kwargs, call.elements)
        if self.placement.input_checksum is None:
            self.placement.input_checksum = loaders.digest(main, b"").hex()[:16]
        call.tokens, token_is = count_tokens(
            main, dict(tensors), self._embedding, has_decoder=self._has_decoder
        )
        self._token_is = token_is or self._token_is
        return call

    def returned(self, call: Call, output: Any) -> None:
        """Watch for the gradient of a call's output, unless the call has had its backward pass."""
        if call.next_backward > self._backwards and (tensors := output_tensors(output)):
            call.is_watched = True
            if self._held:
                self._watch_held()
            self._held = call, [tensor.grad_fn for tensor in tensors]

    def whole_batch(self, model: Any, batch: Any) -> None:
        """A micro-batch as the loader gave it, where the model's calls are not seen."""
        self.forward(model, (batch,), {}, repeated=False)
        self.backward()

    def backward(self) -> None:
        """A backward pass begins, so the model's next call has another micro-batch."""
        if self._held and self._waiting:
            self._watch_held()
        elif self._held:
            self._held[0].reached_by, self._held = self._backwards + 1, None
        self.open = None
        self._backwards += 1
        self.flops.backwards += 1

    def gradient(self) -> None:
        """`torch.autograd.grad` begins. The batch may go on being used."""
        self.flops.backwards += 1
        if self._held:
            self._watch_held()
        if self.open:
            self.open.gradient_passes += 1

    def gradients_done(self, gradients: Any, *, of_weights: bool) -> None:
        """Either has ended. A gradient that is no weight's, such as a force, is one more output."""
        if of_weights and gradients:
            self._backwards += 1
        for call in self._arrivals:
            if not of_weights:
                call.watch([tensor.grad_fn for tensor in output_tensors(gradients)])
            elif not call.reached_by:
                call.reached_by = self._backwards
                self._waiting = max(0, self._waiting - 1)
        self._arrivals.clear()

    def other_update(self) -> None:
        """The calls so far trained another optimizer's weights, usually on the same samples."""
        self._other_calls, self.calls, self.open = self.calls or self._other_calls, [], None

    def untrained_calls(self) -> list[Call]:
        """Those of this step that no weight's gradient has come through, if it has through any."""
        untrained = [call for call in self.calls if not call.trained_in]
        return untrained if len(untrained) < len(self.calls) else []

    def leave_out(self, validation: set[Any]) -> None:
        """Take the work of these calls out of the step's."""
        flops = self.flops.counting
        for call, following in zip(self.calls, [*self.calls[1:], None]):
            if call in validation:
                self.flops.backwards -= call.gradient_passes
                if flops:
                    end = following.products_before if following else None
                    flops.leave_out(call.products_before, end)

    def end_step(self, *, decide: bool) -> tuple[int | None, Any]:
        """The step's samples and tokens. `decide` chooses what a sample is."""
        passes = _passes(self.calls or self._other_calls)
        if decide:
            self._decide(passes)
        tokens, elements, shapes = None, 0, []
        for calls in passes:
            for call in calls:
                elements += call.elements
                shapes.append(call.shapes)
                if call.tokens is not None:
                    tokens = call.tokens if tokens is None else tokens + call.tokens
        given = sum(self._fetched)
        from_loader = self._source == "loader"
        samples = self._from_loader(given, elements) if from_loader else self._rows(passes)
        self._steps_without_count += samples is None and not decide
        self.counts.given.append(given)
        self._fetched, self.calls, self._other_calls, self.open = [], [], [], None
        self._held, self._waiting = None, 0
        self.flops.end_step(samples or 0, elements, len(passes), shapes)
        self._last_step = len(passes), samples, tokens
        return samples, tokens

    def end_replayed_step(self, passes: int) -> tuple[int | None, Any]:
        """A CUDA graph has the shapes of the steps that were run before it was captured."""
        passes_then, samples, tokens = self._last_step
        if passes != passes_then:
            samples = tokens = None
        if self.flops.counting:
            self.flops.counting.give_up("the counted step was the replay of a CUDA graph")
            self.flops.end_step(0, 0, 0, [])
        self._steps_without_count += samples is None
        self.counts.given.append(sum(self._fetched))
        self._fetched = []
        # A count of what a mask keeps is that of one batch alone.
        return samples, tokens if isinstance(tokens, int) else None

    @property
    def knows_samples(self) -> bool:
        return self._source != "nothing"

    @property
    def reuses_batches(self) -> bool:
        """Whether several steps train on one batch, or on what was made of it."""
        given = self.counts.given
        return self.counts.trains_on_part or (len(given) > 1 and not given[-1])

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

    def _continues_open_call(self, callee: Any, args: Any) -> bool:
        """Whether another part of the model is called on the output of an earlier one."""
        last = self.open
        is_other_part = last is not None and callee is not last.callee and len(last.shape) > 1
        if not is_other_part or not args:
            return False
        return getattr(args[0], "grad_fn", None) is not None

    def _watch_held(self) -> None:
        assert self._held
        (call, nodes), self._held = self._held, None
        call.watch(nodes)
        self._waiting += 1

    def _from_loader(self, given: int, elements: int) -> int | None:
        if given:
            self._last_fetch = given, elements
            return given
        # `itertools.cycle` replays batches, and an input of the same size holds the same samples.
        samples, then = self._last_fetch
        return samples if elements == then and samples else None

    def _rows(self, passes: list[Pass]) -> int | None:
        if self._source == "nothing" or not passes:
            return None
        if self._source == "every call":
            return sum(call.rows for calls in passes for call in calls)
        return passes[0][0].rows if len(passes) == 1 else sum(calls[0].rows for calls in passes)

    def _decide(self, passes: list[Pass]) -> None:
        first = sum(calls[0].rows for calls in passes)
        every = sum(call.rows for calls in passes for call in calls)
        fetched, batches = self._fetched, self._batches
        if len(self.counts.given) + 1 >= MIN_WARMUP:
            self._batches = []
        self.placement.receives = bool(passes) and passes[0][0].on_activation
        # More batches than passes were fetched ahead, unless another optimizer trained on them.
        enough = len(passes) <= len(fetched) and not self._other_calls
        matches = enough and all(calls[0].rows in fetched for calls in passes)
        is_batch = matches or first == sum(fetched)
        self.counts.trains_on_part = bool(
            0 < first == every < sum(fetched)
            and not (is_batch or self._other_calls)
            and all(_is_part(calls[0], min(fetched), batches) for calls in passes)
        )
        rows_are_items = is_batch or self.counts.trains_on_part
        self._choose_source(passes, first, every, rows_are_items=rows_are_items)

    def _choose_source(
        self, passes: list[Pass], first: int, every: int, *, rows_are_items: bool
    ) -> None:
        """`first` counts the rows of each pass's first call, and `every` those of all calls."""
        fetched = self._fetched
        if fetched and not (first and first == every and rows_are_items):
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
                f"{list(passes[0][0].shape)}; {self._rows(passes):,} in a step"
            )

    def _inputs(self, callee: Any, args: Any, kwargs: Any) -> list[tuple[str, torch.Tensor]]:
        if len(args) == 1 and not kwargs:
            return named_tensors(args[0], depth=1)
        if len(args) < 2 or not isinstance(callee, torch.nn.Module):
            return named_tensors(args) + named_tensors(kwargs)
        # Only the signature tells which positional argument is a mask.
        module = unwrapped(callee)
        if (names := self._argument_names.get(type(module))) is None:
            names = self._argument_names[type(module)] = []
            with suppress(TypeError, ValueError, AttributeError):
                names += list(inspect.signature(type(module).forward).parameters)[1:]
        named = dict(zip([*names, *map(str, range(len(args)))], args))
        return named_tensors(named | kwargs)


def _passes(calls: list[Call]) -> list[Pass]:
    """The calls that were trained on, by backward pass, less those of the model's later parts."""
    if len(calls) == 1:
        return [calls]
    # A loss may come from something other than a module's output, such as a hook on a layer.
    any_reached = any(call.trained_in for call in calls)
    by_backward: dict[int, Pass] = {}
    for call in calls:
        if number := call.trained_in if any_reached else call.next_backward:
            by_backward.setdefault(number, []).append(call)
    passes = []
    for together in by_backward.values():
        # What comes first may not be the batch, but positions to embed or the like.
        head = max(together, key=lambda call: min(2, len(call.shape)))
        same = [call for call in together[together.index(head) :] if call.callee is head.callee]
        passes.append(same)
    # A rank may hold several stages of a pipeline, each with its own backward passes.
    takers = {id(each[0].callee) for each in passes if not each[0].on_activation}
    return [each for each in passes if id(each[0].callee) in takers] or passes


def _is_part(call: Call, items: int, batches: list[Any]) -> bool:
    """Whether a call with fewer rows than its batch has items takes only some of those.

    Or else it has them all, in a form whose first dimension is something else.
    """
    by_batch = [shapes_in(batch) for batch in batches]
    shapes = [shape for each in by_batch for shape in each or []]
    is_reshaped = any(math.prod(shape) == call.elements for shape in shapes)
    if not batches or items % call.rows or call.shape in shapes:
        return False
    digests = [loaders.digest(batch, b"") for batch in batches]
    if digests[1:] == digests[:1] != [b""] and not is_reshaped:
        return True  # the loader repeats a batch until all its parts have had their turn
    is_opaque = None in by_batch
    is_sliced = any(shape[1:] == call.shape[1:] for shape in shapes)
    is_transposed = call.shape[1:2] == (items,) and not is_sliced
    is_packed = call.rows == 1 or any(shape[0] != call.rows for shape in call.shapes)
    is_list = len(call.shapes) >= items
    return not (is_reshaped or is_opaque or is_transposed or is_packed or is_list)
