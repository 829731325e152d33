"""The one FLOP counter, for a real step and for a copy of a model with fake weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from hpcbench.probe.flops.fake_tensors import DEVICE_QUERY, ModelInputs, stand_in, to_host
from hpcbench.probe.sensors.placement import sampled_values
from hpcbench.probe.work_facts import BATCHED, SPLIT

_MULTIPLIES = re.compile(r"attn|attention|encoder_layer|rnn|gemm|_mm$|matmul|\.(linear|conv\dd)$")
"""Operators whose work would be missed, if there is no formula for them."""
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FUSED_ATTENTION = re.compile(r"aten\._scaled_dot_product_(flash|efficient|cudnn)_attention")


class Flops(NamedTuple):
    """Operations in matrix products and attention; a multiply-add is two."""

    forward: int
    backward: int


class Product(NamedTuple):
    """One operator that had FLOPs."""

    flops: int
    sizes: frozenset[int]
    """Of its operands' dimensions."""
    place: tuple[Any, ...]
    """Its kind, and what is equal for the same operator in another micro-batch."""


class FlopCounter(TorchDispatchMode):
    """Adds up torch's formulas for the operators that run under it, without recomputation.

    `FlopCounterMode` has the same formulas, but cannot watch a real step: it swaps operators for
    their decompositions, and its module hooks make `torch.autograd.grad` raise.
    """

    supports_higher_order_operators = True
    """Or torch would raise at FlexAttention or `torch.cond`."""

    def __init__(self, *, on_real_step: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_real_step = on_real_step
        self._split_operator: Any = None
        self.in_backward = False
        """The caller sets it."""
        self.total = self.backward_total = 0
        self.missed = ""
        """An operator whose work could not be counted."""
        self.products: list[Product] = []
        self.in_call = 0
        """The products so far in this call or backward pass. The caller resets it."""
        self.operands: dict[tuple[Any, ...], list[torch.Tensor]] | None = None
        """If it is set: by place, a few of the operands' values, to compare with other ranks'."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE_QUERY and hasattr(args[0], "fake_device"):
            return args[0].fake_device
        if not hasattr(func, "overloadpacket"):
            # What such an operator runs is out of sight, and FlexAttention skips masked blocks.
            self.missed = str(func)
            return func(*args, **(kwargs or {}))
        # A DTensor has the shape of all ranks' parts. Its operator comes back with this rank's.
        if any(kind.__name__ in _DISTRIBUTED for kind in types):
            self._note_if_split(func, args)
            return NotImplemented
        kwargs = kwargs or {}
        # The script's own function modes have seen this call, and must not see it again.
        with torch._C.DisableTorchFunction():
            result = func(*args, **kwargs)
        # Within a backward pass, only activation checkpointing turns gradients on again.
        if self.in_backward and torch.is_grad_enabled():
            return result
        try:
            flops = _flops_of(func.overloadpacket, args, kwargs, result)
        except Exception:  # a formula that fails must not end the script
            flops = None
        if flops is None:
            self.missed = str(func.overloadpacket)
        elif flops and not self._is_planning(args):
            self._add(func, flops, [each for each in args if isinstance(each, torch.Tensor)])
        return result

    def _note_if_split(self, func: Any, args: Any) -> None:
        """Remember an operator whose DTensor operands are not all replicated."""
        places = [place for each in args for place in getattr(each, "placements", ())]
        # It may come back in between, with the result of a collective that is under way.
        if places:
            is_replicated = all(each.is_replicate() for each in places)
            self._split_operator = None if is_replicated else func

    def _is_planning(self, args: Any) -> bool:
        """DTensor first runs a new operator on fake tensors, to learn the shape of its result."""
        return self._on_real_step and any(hasattr(each, "fake_device") for each in args)

    def _add(self, func: Any, flops: int, operands: list[torch.Tensor]) -> None:
        self.total += flops
        self.backward_total += flops if self.in_backward else 0
        operands = [
            each for each in operands if each.layout == torch.strided and not each.is_nested
        ]
        shapes = tuple(tuple(each.shape) for each in operands)
        kind = BATCHED if any(len(shape) > 2 for shape in shapes) else ""
        if func is self._split_operator:
            kind, self._split_operator = SPLIT, None
        place = kind, self.in_backward, self.in_call, shapes
        self.in_call += 1
        self.products.append(Product(flops, frozenset(sum(shapes, ())), place))
        # A subclass, such as a quantized weight, may not let itself be sliced.
        plain = [each for each in operands[:3] if type(each) in _PLAIN]
        if plain and self.operands is not None and place not in self.operands:
            self.operands[place] = [sampled_values(each) for each in plain]


def count_flops(
    model: torch.nn.Module, kwargs: Mapping[str, Any], args: Sequence[Any] = ()
) -> Flops:
    """The FLOPs of a call of the model and of its backward pass, without doing them.

    Give it the model without its DDP, FSDP or `torch.compile` wrapper. It may be on any device.
    """
    counter = count_on_copy(model, kwargs, args)
    return Flops(counter.total - counter.backward_total, counter.backward_total)


def count_on_copy(
    model: torch.nn.Module, kwargs: Mapping[str, Any], args: Sequence[Any] = ()
) -> FlopCounter:
    """The same, operator by operator."""
    with torch.inference_mode(False):  # a copy that is made in that mode takes no gradient
        args, kwargs = tree_map_only(torch.Tensor, to_host, (tuple(args), dict(kwargs)))
    with _uncompiled(), counting(model, {}) as (twin, _, counter):
        outputs = twin(*args, **kwargs)
        counter.in_backward = True
        # The loss, if the model has worked one out; or else any output may go into one.
        loss = getattr(outputs, "loss", None)
        ends = tree_flatten(outputs if loss is None else loss)[0]
        sums = [end.sum() for end in ends if getattr(end, "requires_grad", False)]
        if sums:
            weights = [weight for weight in twin.parameters() if weight.requires_grad]
            torch.autograd.grad(sums, weights, allow_unused=True)
    if counter.missed:
        raise NotImplementedError(f"torch has no FLOP formula for {counter.missed}")
    return counter


@contextmanager
def counting(
    model: torch.nn.Module, batch: ModelInputs
) -> Iterator[tuple[Any, ModelInputs, FlopCounter]]:
    """A stand-in for the model, its batch, and the counter of what they then do."""
    with stand_in(model, batch) as (twin, inputs):
        for module in twin.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False  # recomputation is not the model's work
        counter = FlopCounter()
        with counter:
            yield twin, inputs, counter


def _uncompiled() -> Any:
    """A compiled graph hides its operators. Before torch 2.6, it cannot be told to stand aside."""
    set_stance = getattr(torch.compiler, "set_stance", None)
    return set_stance("force_eager") if set_stance else nullcontext()


def _flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int | None:
    name = str(operator)
    # torch has no formula for the CPU's fused attention, and its others count recomputation.
    if _FUSED_ATTENTION.match(name):
        return 2 * _attention(*args[1:4]) if name.endswith("backward") else _attention(*args[:3])
    if re.search(r"_scaled_(grouped_)?mm", name):
        return None  # in fp8, a device has another peak, so these cannot be added to the others
    formula = _torch_formula(operator)
    if formula is None:
        return None if _MULTIPLIES.search(name) else 0
    flops = int(formula(*args, **kwargs, out_val=result))
    # One of the five products in these formulas is the scores, computed again.
    return flops * 4 // 5 if name.endswith("attention_backward") else flops


def _torch_formula(operator: Any) -> Callable[..., int] | None:
    module: Any = flop_counter
    if hasattr(module, "flop_registry"):
        formula: Callable[..., int] | None = module.flop_registry.get(operator)
        return formula
    if operator not in module.flop_mapping:
        return None

    def from_shapes(*args: Any, out_val: Any, **kwargs: Any) -> int:  # as torch 2.1 wants them
        args, kwargs, shape = tree_map_only(
            torch.Tensor, torch.Tensor.size, (args, kwargs, out_val)
        )
        return int(module.flop_mapping[operator](*args, **kwargs, out_shape=shape))

    return from_shapes


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> int:
    """Every query with every key, and the scores with the values."""
    scores = query.shape[:-1].numel() * key.shape[-2]
    return 2 * scores * (key.shape[-1] + value.shape[-1])
