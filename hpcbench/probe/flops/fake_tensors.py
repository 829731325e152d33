"""Running a model on tensors that have shapes, but no values and no memory."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

ModelInputs = Mapping[str, torch.Tensor]
DEVICE_QUERY = torch.ops.prim.device.default
"""Most of what a dispatch mode sees. Answering it there, with `fake_device`, saves seconds."""

# It logs a traceback for each error that it goes on to raise, and callers put those in words.
logging.getLogger(FakeTensor.__module__).setLevel(logging.CRITICAL)


class WithoutValues(TorchFunctionMode):
    """Rewrites the two operations in common models that fake tensors cannot follow."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "grouped_mm" in getattr(func, "__name__", ""):
            # Whichever experts the router picks, each routed token meets one expert's weights.
            tokens, experts = args[:2]
            with torch.autocast("cpu", enabled=False):
                return tokens @ experts[0]
        if func is torch.Tensor.__getitem__ and isinstance(args[0], FakeTensor):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            return func(args[0], tuple(chain.from_iterable(map(_as_positions, parts))))
        return func(*args, **(kwargs or {}))


@contextmanager
def stand_in(
    model: torch.nn.Module, batch: ModelInputs, rewrite: type[WithoutValues] = WithoutValues
) -> Iterator[tuple[Any, ModelInputs]]:
    """A copy of the model with fake weights, and the batch to give it.

    The batch stays real, so that code that looks at masks and tokens takes its usual branch.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            shaped = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, torch.nn.Parameter):
                return torch.nn.Parameter(shaped, tensor.requires_grad)
            return shaped

    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        fakes = {id(tensor): fake(tensor) for tensor in chain(model.parameters(), model.buffers())}
        twin = copy.deepcopy(model, fakes)
        with rewrite():
            yield twin, {name: to_host(tensor) for name, tensor in batch.items()}


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of an input, to give to a stand-in."""
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _as_positions(index: Any) -> tuple[Any, ...]:
    """A real mask as the positions that it picks, from which the result's shape follows."""
    if type(index) is torch.Tensor and index.dtype == torch.bool:
        return index.nonzero(as_tuple=True)
    return (index,)
