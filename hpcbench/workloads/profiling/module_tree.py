"""Attributing a step's cost, in FLOPs or in seconds, to a model's modules."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Costs = dict[str, float]
"""By dotted name, each module's cost with that of the modules inside it. The model's name is ''."""
PassCosts = tuple[Costs, Costs]


def cost_by_module(
    model: torch.nn.Module, forward: Callable[[], Any], read: Callable[[], float]
) -> PassCosts:
    """Run `forward` and its loss's backward pass, and split the growth of `read()` over each."""
    ledger = _Attribution(read)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            enter = partial(ledger.enter, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(ledger.leave, always_call=True))
        loss = forward().loss
        forward_shares = ledger.close()
        if loss is not None and loss.requires_grad:
            loss.backward()
        return forward_shares, ledger.close()


class _Attribution:
    """Charges the running module. An autograd node runs for the module that made it."""

    def __init__(self, read: Callable[[], float]) -> None:
        self.read = read
        self.last = read()
        self.owner = ""
        self.callers: list[str] = []
        self.own: Costs = defaultdict(float)
        self.claimed: set[Any] = set()

    def enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        self.callers.append(self.owner)
        self.switch(name, made=(args, kwargs))

    def leave(self, module: Any, args: Any, output: Any) -> None:
        self.switch(self.callers.pop(), made=output)

    def switch(self, owner: str, made: Any = None) -> None:
        self.own[self.owner] += self.read() - self.last
        nodes = [getattr(leaf, "grad_fn", None) for leaf in tree_leaves(made)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self.claimed:
                self.claimed.add(node)
                node.register_prehook(lambda _, maker=self.owner: self.switch(maker))
                nodes += [earlier for earlier, _ in node.next_functions]
        self.owner, self.last = owner, self.read()  # read again: to leave the bookkeeping out

    def close(self) -> Costs:
        self.switch("")
        shares: Costs = defaultdict(float)
        for name, cost in self.own.items():
            parts = name.split(".") if name else []
            for depth in range(len(parts) + 1):
                shares[".".join(parts[:depth])] += cost
        self.own.clear()
        return shares
