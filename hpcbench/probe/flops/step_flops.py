"""The FLOPs of a user's model, from one warm-up step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hpcbench.probe.flops.counting import FlopCounter, Product, count_on_copy
from hpcbench.probe.flops.fake_tensors import to_host
from hpcbench.probe.flops.hidden_kernels import watch_functions, watching_triton
from hpcbench.probe.flops.scaling import Shapes, growth
from hpcbench.probe.sensors.model_search import unwrapped
from hpcbench.probe.sensors.placement import fingerprint

_SAME_WORK = 0.02
_COPIED_CALLS = 4
"""Of a step's micro-batches, those that are counted on a copy. Each can take seconds."""
_ADD_FLOPS = "set workload.flops_per_sample"


@dataclass
class StepWork:
    """What one step did on this rank, or the sum of several."""

    samples: int = 0
    elements: int = 0
    """Of the model's main input."""
    passes: int = 0
    backwards: int = 0
    shapes: Counter[Shapes] = field(default_factory=Counter)
    """Of the inputs, with the number of calls that had them."""

    @property
    def calls(self) -> int:
        return sum(self.shapes.values())


class RunFlops:
    """The FLOPs of a mean step: those of the counted one, if the later steps are like it."""

    def __init__(self, counted_step: int) -> None:
        self.counting: StepFlops | None = None
        """Only during the step that is counted."""
        self._counted_step = counted_step
        self._may_be_split = False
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
        if self.counting and self._may_be_split:
            self.counting.keep_operands()

    def may_be_split(self) -> None:
        """Other ranks may have a share in each sample, and some of its work may be done twice."""
        self._may_be_split = True
        if self.counting:
            self.counting.keep_operands()

    @property
    def on_copy(self) -> bool:
        return bool(self._counted and self._counted.on_copy)

    def shares(self) -> dict[str, float]:
        return self._counted.shares() if self._counted else {}

    def call_without_gradients(self, module: object) -> None:
        self._called_now.add(module)
        if self.counting:
            self.counting.next_call_is_of = module

    def end_step(self, samples: int, elements: int, passes: int, shapes: list[Shapes]) -> None:
        backwards, self.backwards = self.backwards, 0
        if self.counting:
            self._counted, work = self.counting, self._work
        elif self._counted:
            work = self._later
            self._later_steps += 1
            for module in self._called_now:
                self._steps_calling[module] += 1
        else:
            work = StepWork()
        self._called_now.clear()
        work.samples += samples
        work.elements += elements
        work.passes += passes
        work.backwards += backwards
        for each in shapes:
            work.shapes[each] += 1

    def per_step(self) -> tuple[float | None, str]:
        """This rank's FLOPs in a mean step, or why they are not known."""
        counted, work, later = self._counted, self._work, self._later
        flops = counted and counted.total(work.elements)
        if not counted:
            reason = "they are counted in a warm-up step, and the run had none"
        elif not flops:
            reason = counted.failure
        elif not later.passes:
            return flops, ""
        elif self._steps_differ(counted):
            reason = "some steps make passes that the counted step did not"
        else:
            for module, its_flops in counted.without_gradients.items():
                flops -= its_flops * (1 - self._steps_calling[module] / self._later_steps)
            if not work.elements:
                return flops * (later.samples / self._later_steps / (work.samples or 1) or 1), ""
            calls = later.calls / work.calls
            longer = later.elements / work.elements / calls
            grown = growth(counted.products, list(work.shapes), later.shapes, longer)
            return flops * grown * calls / self._later_steps, ""
        return None, f"{reason}; {_ADD_FLOPS}"

    def per_sample(self, per_step: float) -> float | None:
        if self._later.samples:
            # Rounded, so that steps which are all alike give a whole number.
            return round(per_step * self._later_steps / self._later.samples, 3)
        return per_step / self._work.samples if self._work.samples else None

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
        self._counter = FlopCounter(on_real_step=True)
        self.products: list[Product] = self._counter.products
        self._left_out = 0
        self._calls: list[tuple[torch.nn.Module, Any, Any, int]] = []

    @contextmanager
    def counting(self, *, backward: bool) -> Iterator[None]:
        """Around a call of the model or a backward pass, either of which may hold the other."""
        counter, module = self._counter, self.next_call_is_of
        self.next_call_is_of = None
        if self.on_copy or self.failure:
            yield
            return
        was_backward, was_active, before = counter.in_backward, self._active, counter.total
        counter.in_backward, self._active = backward, True
        if not was_active:
            counter.in_call = 0
        try:
            with ExitStack() as stack:
                if not was_active:
                    stack.enter_context(counter)
                    stack.enter_context(watching_triton(self._cannot_count))
                yield
        finally:
            counter.in_backward, self._active = was_backward, was_active
        if module:
            self.without_gradients[module] += counter.total - before

    @property
    def so_far(self) -> int:
        """The number of products."""
        return len(self.products)

    def leave_out(self, start: int, stop: int | None) -> None:
        """These products have proved to be no part of training."""
        for number in range(start, self.so_far if stop is None else stop):
            self._left_out += self.products[number].flops
            self.products[number] = self.products[number]._replace(flops=0)

    def keep_operands(self) -> None:
        if self._counter.operands is None:
            self._counter.operands = {}

    def shares(self) -> dict[str, float]:
        """The products' shares of the FLOPs, by a fingerprint that is equal for the same work."""
        operands = self._counter.operands
        total = sum(product.flops for product in self.products)
        if not (operands and total):
            return {}
        names = {
            place: place[0] + fingerprint(place, *values) for place, values in operands.items()
        }
        flops: Counter[str] = Counter()
        for product in self.products:
            flops[names.get(product.place, "")] += product.flops
        return {name: part / total for name, part in flops.items()}

    def keep_call(self, model: torch.nn.Module, args: Any, kwargs: Any, elements: int) -> None:
        """Remember a call for the copy. Its main input has this many elements."""
        if elements and len(self._calls) < _COPIED_CALLS:
            args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
            self._calls.append((model, args, kwargs, elements))

    def before_backward(self, roots: Any) -> None:
        if not (self.on_copy or self.failure):
            watch_functions(roots, lambda: self._counter.total, self._cannot_count)

    def _cannot_count(self, what: str) -> None:
        self._counter.missed = what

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
            self.failure = f"there is no FLOP formula for {counter.missed}"
        elif counter.backward_total > 0.675 * counter.total:
            # A backward pass needs at most twice the work of its forward pass.
            self.failure = "part of the forward pass runs outside an nn.Module"
        return counter.total - self._left_out

    def _per_element_of_copy(self) -> float:
        if not self._calls:
            self.failure = "the model was not called as a module"
            return 0
        by_size: dict[int, int] = {}
        for model, args, kwargs, elements in self._calls:
            if elements in by_size:
                continue
            try:
                counter = count_on_copy(unwrapped(model), kwargs, args)
            except Exception as error:
                self.failure = f"a copy of the model does not run on fake tensors: {error!r:.100}"
                return 0
            by_size[elements] = counter.total
            self.products += counter.products
        sizes = [elements for *_, elements in self._calls]
        return sum(by_size[size] for size in sizes) / sum(sizes)
