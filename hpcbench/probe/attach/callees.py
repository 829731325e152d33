"""The modules and compiled functions that a script calls itself, and how regularly it does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet, ref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hpcbench.probe.sensors.model_search import optimized_weights


@dataclass
class Recurrence:
    """The latest run of consecutive steps in which something happened."""

    first_step: int = 0
    last_step: int = 0

    def happens_in(self, step: int) -> bool:
        """Note that it does. Returns whether it does in every step, as a teacher's call does.

        A run may start with the second step: a GAN's first ends halfway through its loop's body.
        """
        if step > self.last_step + 1:
            self.first_step = step
        self.last_step = step
        return self.first_step == 0 or step >= self.first_step + 2


@dataclass(eq=False)
class Callee:
    """What is known of one of them."""

    has_weights: bool = True
    trainable: bool = True
    optimized: bool = False
    """Whether an optimizer holds some of its weights."""
    trains_in_eval_mode: bool = False
    without_gradients: Recurrence = field(default_factory=Recurrence)


class Callees:
    """Looks each one up by identity, since a torchmetrics module defines `==` and its own hash."""

    def __init__(self) -> None:
        self.optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._known = WeakIdKeyDictionary()
        self._last: tuple[ref[Any], Callee] | None = None
        """Most loops call one module, and the dictionary is slow."""

    def __getitem__(self, callee: Any) -> Callee:
        if self._last and self._last[0]() is callee:
            return self._last[1]
        known: Callee | None = self._known.get(callee)
        if known is None:
            known = self._known[callee] = Callee()
            self._look_at_weights(callee, known)
        self._last = ref(callee), known
        return known

    def modules(self) -> list[torch.nn.Module]:
        return [callee for callee in self._known if isinstance(callee, torch.nn.Module)]

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.add(optimizer)
        for callee, known in self._known.items():
            self._look_at_weights(callee, known)

    def _look_at_weights(self, callee: Any, known: Callee) -> None:
        if isinstance(callee, torch.nn.Module):
            weights = list(callee.parameters())
            known.has_weights = bool(weights)
            known.optimized = not optimized_weights(self.optimizers).isdisjoint(map(id, weights))
            known.trainable = known.optimized or any(weight.requires_grad for weight in weights)
