"""Finding a script's model, from the weights that its optimizers hold."""

from __future__ import annotations

import gc
from collections.abc import Iterable

import torch
from torch.nn import Module

_WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


def optimized_weights(optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
    """The ids of the optimizers' parameters."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(weight) for group in groups for weight in group["params"]}


def find_model(callee: object, weights: set[int], seen: Iterable[Module]) -> Module | None:
    """The module that was called, if it has all these weights; or else the outermost that do.

    After `gc.freeze()`, only the modules that were `seen` to be called can be found.
    """
    called = callee if isinstance(callee, Module) else None
    if called is not None and weights <= set(map(id, called.parameters())):
        return called
    # `type`, because `isinstance` would wake every proxy and lazy object in the process.
    modules: list[Module] = [each for each in gc.get_objects() if issubclass(type(each), Module)]
    modules = list({id(m): m for m in (*modules, *seen) if "_modules" in vars(m)}.values())
    children = {id(child) for module in modules for child in module._modules.values()}
    outermost = [
        module
        for module in modules
        if id(module) not in children and not weights.isdisjoint(map(id, module.parameters()))
    ]
    if len(outermost) > 1:
        return torch.nn.ModuleList(outermost)
    # DeepSpeed's optimizers, for one, hold copies of the weights.
    return outermost[0] if outermost else called


def unwrapped(module: Module) -> Module:
    """The module inside DDP, FSDP and `torch.compile`."""
    while name := _WRAPPED.get(type(module).__name__):
        module = getattr(module, name)
    return module


def describe(model: Module) -> str:
    """Such as `GPT in DistributedDataParallel`."""
    if type(model) is torch.nn.ModuleList:
        return " and ".join(map(describe, model))
    name = type(model).__name__
    if name not in _WRAPPED:
        return name
    inner = describe(getattr(model, _WRAPPED[name]))
    return f"{inner}, compiled" if name == "OptimizedModule" else f"{inner} in {name}"


def sequence_first_layer(model: Module) -> Module | None:
    """A recurrent or attention layer that takes the batch in its input's second dimension."""
    kinds = (torch.nn.RNNBase, torch.nn.MultiheadAttention)
    return next((m for m in model.modules() if isinstance(m, kinds) and not m.batch_first), None)
