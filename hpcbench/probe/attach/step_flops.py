"""The FLOPs of an unchanged script's model, counted during one warm-up step."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hpcbench.probe.attach.counting import StepWork
from hpcbench.probe.attach.model_search import unwrapped
from hpcbench.probe.flops.counting import FlopCounter
from hpcbench.probe.flops.fake_tensors import stand_in

_MULTIPLIES = re.compile(r"attn|attention|encoder_layer|rnn|gemm|_mm$|matmul|\.(linear|conv\dd)$")
"""Operators whose work would be missed, if torch has no formula for them."""
_SAME_WORK = 0.02
_ADD_FLOPS = "use Recorder(model, flops_per_sample=...)"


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

    def begin_step(self, number: int, *, compiled: bool) -> None:
        self.counting = StepFlops(compiled=compiled) if number == self._counted_step else None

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

    def _steps_differ(self, counted: "StepFlops") -> bool:
        """As when a generator is trained in every fifth step, or a teacher joins later."""
        work, later = self._work, self._later
        uncounted = self._steps_calling.keys() - counted.without_gradients.keys()
        return any(
            self._steps_calling[module] > _SAME_WORK * self._later_steps for module in uncounted
        ) or not math.isclose(
            later.backwards * work.passes, work.backwards * later.passes, rel_tol=_SAME_WORK
        )


class StepFlops:
    """Counts the real operators of a step, or for compiled code those of a copy of the model."""

    def __init__(self, *, compiled: bool) -> None:
        self.compiled = compiled
        self.failure = "the model was not called as a module" if compiled else ""
        self.without_gradients: Counter[object] = Counter()
        """By module, the FLOPs of such calls. They may prove to be rare, as sampling is."""
        self.next_call_is_of: object = None
        """The module, if the call that is about to be counted is one of those."""
        self.active = False
        self._counter = _WithoutRecomputation()
        self._per_element = 0.0

    @contextmanager
    def counting(self, *, backward: bool) -> Iterator[None]:
        counter, module, self.next_call_is_of = self._counter, self.next_call_is_of, None
        outer_backward, counter.backward = counter.backward, backward
        was_active, self.active, before = self.active, not self.compiled, counter.total
        try:
            with counter if self.active and not was_active else nullcontext():
                yield
        finally:
            counter.backward, self.active = outer_backward, was_active
        if module and not self.compiled:
            self.without_gradients[module] += counter.total - before

    def count_copy(self, model: torch.nn.Module, args: Any, kwargs: Any, elements: int) -> None:
        """Count one call and its backward pass. A compiled graph hides its operators."""
        if self._per_element or not elements:
            return
        self._per_element = -1
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                stand_in(unwrapped(model), {}) as (twin, _),
            ):
                args, kwargs = tree_map_only(torch.Tensor, _on_cpu, (args, kwargs))
                with self._counter:
                    outputs: list[Any] = tree_leaves(twin(*args, **kwargs))
                    self._counter.backward = True
                    loss: Any = sum(x.sum() for x in outputs if getattr(x, "requires_grad", False))
                    # Not `backward`, which the hooks would take for the script's own.
                    weights = [weight for weight in twin.parameters() if weight.requires_grad]
                    torch.autograd.grad(loss, weights, allow_unused=True)
        except Exception as error:
            self.failure = f"the compiled model does not run on fake tensors: {error!r:.100}"
        else:
            self._per_element, self.failure = self._counter.total / elements, ""

    def backward_within_call(self) -> None:
        if not (self.active or self.compiled):
            self.give_up("a step begins inside a module's call, as in a GAN under Lightning")

    def give_up(self, reason: str) -> None:
        self.failure, self._per_element = reason, -1

    def total(self, elements: int) -> float | None:
        """The FLOPs of the step, whose inputs had this many elements. If None, see `failure`."""
        if self._counter.missed:
            self.failure = f"torch has no FLOP formula for {self._counter.missed}"
        # A backward pass needs at most twice the work of its forward pass. With more, part of
        # that ran outside any module.
        elif not self.failure and self._counter.backward_total > 0.675 * self._counter.total:
            self.failure = "the backward passes did more work than the module calls account for"
        flops = self._per_element * elements if self.compiled else self._counter.total
        if not (flops or self.failure):
            self.failure = "no matrix product or convolution was seen"
        return None if self.failure else flops


class _WithoutRecomputation(FlopCounter):
    backward = False
    backward_total = 0
    missed = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The script's own function modes have seen this call, and must not see it again.
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        # Within a backward pass, only activation checkpointing turns gradients on again.
        if self.backward and torch.is_grad_enabled():
            return result
        name, before = str(func.overloadpacket), self.total
        try:
            super().__torch_dispatch__(
                _AlreadyRun(func.overloadpacket, result), types, args, kwargs
            )
        except Exception:  # a formula that fails must not end the script
            self.missed = name
        if self.total == before and _MULTIPLIES.search(name):
            self.missed = name
        if name.endswith("attention_backward"):
            # A GPU's fused kernels recompute the scores: one of the five products in the formula.
            self.total -= (self.total - before) // 5
        if self.backward:
            self.backward_total += self.total - before
        return result


class _AlreadyRun(NamedTuple):
    """Stands for an operator, so that it can be counted without running twice."""

    overloadpacket: Any
    result: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.result


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
