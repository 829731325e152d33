"""The FLOPs of a user's model, from one warm-up step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hpcbench.probe.flops.counting import FlopCounter, count_flops
from hpcbench.probe.flops.fake_tensors import to_host
from hpcbench.probe.sensors.model_search import unwrapped

_SAME_WORK = 0.02
_COPIED_CALLS = 4
"""Of a step's micro-batches, those that are counted on a copy. Each can take seconds."""
_ADD_FLOPS = "use Recorder(model, flops_per_sample=...)"


@dataclass
class StepWork:
    """What one step did on this rank, or the sum of several."""

    samples: int = 0
    elements: int = 0
    """Of the model's main input."""
    passes: int = 0
    backwards: int = 0

    def add(self, other: StepWork) -> None:
        self.samples += other.samples
        self.elements += other.elements
        self.passes += other.passes
        self.backwards += other.backwards


class RunFlops:
    """The FLOPs of a mean step: those of the counted one, if the later steps are like it."""

    def __init__(self, counted_step: int) -> None:
        self.counting: StepFlops | None = None
        """Only during the step that is counted."""
        self._counted_step = counted_step
        self._counted: StepFlops | None = None
        self._work = StepWork()
        self._later = StepWork()
        self._later_steps = 0
        self.backwards = 0
        """Of the step in progress."""
        self._called_now: set[object] = set()
        self._steps_calling: Counter[object] = Counter()
        """By module, the later steps that called it without gradients."""

    def begin_step(self, number: int, *, on_copy: bool) -> None:
        self.counting = StepFlops(on_copy=on_copy) if number == self._counted_step else None

    def call_without_gradients(self, module: object) -> None:
        self._called_now.add(module)
        if self.counting:
            self.counting.next_call_is_of = module

    def end_step(self, work: StepWork) -> None:
        work.backwards, self.backwards = self.backwards, 0
        if self.counting:
            self._counted, self._work = self.counting, work
        elif self._counted:
            self._later.add(work)
            self._later_steps += 1
            for module in self._called_now:
                self._steps_calling[module] += 1
        self._called_now.clear()

    def per_sample(self) -> tuple[float | None, str]:
        """The FLOPs, or why they are not known."""
        counted, work = self._counted, self._work
        flops = counted and counted.total(work.elements)
        if not counted:
            reason = "they are counted in a warm-up step, and the run had none"
        elif not flops:
            reason = counted.failure
        elif not work.samples:
            reason = "the samples are not known"
        elif not self._later.samples:
            return flops / work.samples, ""
        elif self._steps_differ(counted):
            reason = "some steps make passes that the counted step did not"
        else:
            for module, its_flops in counted.without_gradients.items():
                flops -= its_flops * (1 - self._steps_calling[module] / self._later_steps)
            # Batches may differ in length, so the counted step is scaled to the mean input.
            if not work.elements:
                return flops / work.samples, ""
            return flops * self._later.elements / work.elements / self._later.samples, ""
        return None, f"{reason}; {_ADD_FLOPS}"

    def _steps_differ(self, counted: StepFlops) -> bool:
        """As when a generator is trained in every fifth step, or a teacher joins later."""
        work, later = self._work, self._later
        uncounted = self._steps_calling.keys() - counted.without_gradients.keys()
        return any(
            self._steps_calling[module] > _SAME_WORK * self._later_steps for module in uncounted
        ) or not math.isclose(
            later.backwards * work.passes, work.backwards * later.passes, rel_tol=_SAME_WORK
        )


class StepFlops:
    """Counts the real operators of a step; or, `on_copy`, its calls on a copy with fake weights.

    The copy is for compiled code, whose operators cannot be seen. It is made after the run.
    """

    def __init__(self, *, on_copy: bool) -> None:
        self.on_copy = on_copy
        self.failure = ""
        self.without_gradients: Counter[object] = Counter()
        """By module, the FLOPs of such calls. They may prove to be rare, as sampling is."""
        self.next_call_is_of: object = None
        """The module, if the call that is about to be counted is one of those."""
        self._active = False
        self._counter = FlopCounter()
        self._calls: list[tuple[torch.nn.Module, Any, Any, int]] = []

    @contextmanager
    def counting(self, *, backward: bool) -> Iterator[None]:
        """Around a call of the model or a backward pass, either of which may hold the other."""
        counter, module = self._counter, self.next_call_is_of
        self.next_call_is_of = None
        if self.on_copy:
            yield
            return
        was_backward, was_active, before = counter.in_backward, self._active, counter.total
        counter.in_backward, self._active = backward, True
        try:
            with nullcontext() if was_active else counter:
                yield
        finally:
            counter.in_backward, self._active = was_backward, was_active
        if module:
            self.without_gradients[module] += counter.total - before

    def keep_call(self, model: torch.nn.Module, args: Any, kwargs: Any, elements: int) -> None:
        """Remember a call for the copy. Its main input has this many elements."""
        if elements and len(self._calls) < _COPIED_CALLS:
            args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
            self._calls.append((model, args, kwargs, elements))

    def backward_within_call(self) -> None:
        if not (self._active or self.on_copy):
            self.give_up("a step begins inside a module's call, as in a GAN under Lightning")

    def give_up(self, reason: str) -> None:
        self.failure = reason

    def total(self, elements: int) -> float | None:
        """The FLOPs of the step, whose inputs had this many elements. If None, see `failure`."""
        if self.failure:
            return None
        flops = self._per_element_of_copy() * elements if self.on_copy else self._counted()
        if not (flops or self.failure):
            self.failure = "no matrix product or convolution was seen"
        return None if self.failure else flops

    def _counted(self) -> float:
        counter = self._counter
        if counter.missed:
            self.failure = f"torch has no FLOP formula for {counter.missed}"
        elif counter.backward_total > 0.675 * counter.total:
            # A backward pass needs at most twice the work of its forward pass.
            self.failure = "part of the forward pass runs outside an nn.Module"
        return counter.total

    def _per_element_of_copy(self) -> float:
        if not self._calls:
            self.failure = "the model was not called as a module"
            return 0
        by_size: dict[int, int] = {}
        for model, args, kwargs, elements in self._calls:
            if elements in by_size:
                continue
            try:
                by_size[elements] = sum(count_flops(unwrapped(model), kwargs, args))
            except Exception as error:
                self.failure = f"a copy of the model does not run on fake tensors: {error!r:.100}"
                return 0
        sizes = [elements for *_, elements in self._calls]
        return sum(by_size[size] for size in sizes) / sum(sizes)
