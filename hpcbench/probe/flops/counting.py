"""Counting a model's floating-point operations, without doing them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from hpcbench.probe.flops.fake_tensors import DEVICE_QUERY, ModelInputs, stand_in


class Flops(NamedTuple):
    """Operations in matrix products and attention; a multiply-add is two."""

    forward: int
    backward: int


def count_flops(model: torch.nn.Module, batch: ModelInputs) -> Flops:
    """The FLOPs of `model(**batch)` and of its loss's backward pass, for the whole batch.

    Give it the model before DDP, FSDP or `torch.compile` wraps it. It may be on any device.
    """
    with counting(model, batch) as (twin, inputs, counted):
        loss = twin(**inputs).loss
        forward = counted()
        if loss is not None and loss.requires_grad:
            loss.backward()
        return Flops(forward, counted() - forward)


@contextmanager
def counting(
    model: torch.nn.Module, batch: ModelInputs
) -> Iterator[tuple[Any, ModelInputs, Callable[[], int]]]:
    """A stand-in for the model, its batch, and a function that gives the FLOPs so far."""
    with stand_in(model, batch) as (twin, inputs):
        for module in twin.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False  # recomputation is not the model's work
        with FlopCounter() as counter:
            yield twin, inputs, lambda: counter.total


class FlopCounter(TorchDispatchMode):
    """torch's formulas, without FlopCounterMode's tracking of modules, which doubles the time."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE_QUERY:
            return args[0].fake_device
        result = func(*args, **(kwargs or {}))
        # torch has no formula for the CPU's fused attention, and its others count recomputation.
        operator, aten = func.overloadpacket, torch.ops.aten
        if operator is aten._scaled_dot_product_flash_attention_for_cpu:
            self.total += _attention(*args[:3])
        elif operator is aten._scaled_dot_product_flash_attention_for_cpu_backward:
            self.total += 2 * _attention(*args[1:4])
        elif formula := flop_registry.get(operator):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    """Every query with every key, and the scores with the values."""
    scores = query.shape[:-1].numel() * key.shape[-2]
    return 2 * scores * (key.shape[-1] + value.shape[-1])
