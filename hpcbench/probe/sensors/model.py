"""Observing a model: its precision, parameters, weights and gradient exchange."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from hpcbench.probe.sensors.devices import Device, is_sharded
from hpcbench.probe.sensors.placement import fingerprint, may_be_split, sampled_values
from hpcbench.probe.work_facts import WeightPart

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_SHARD_MARKS = ("placements", "_fsdp_flattened", "_is_flat_param", "ds_id")
_serial = count()
_output_types: defaultdict[tuple[str, bool], set[Any]] = defaultdict(set)
"""By probe, and by whether gradients were on."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(probe: str, with_gradients: bool, dtype: Any) -> None:
    """`torch.compile` runs this once as it traces, and leaves it out of the graph."""
    _output_types[probe, with_gradients].add(dtype)


@dataclass(frozen=True)
class _OutputTypeHook:
    probe: str

    def __call__(self, module: object, inputs: object, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            _remember(self.probe, torch.is_grad_enabled(), output.dtype)


class _Weight(NamedTuple):
    """A whole parameter, of which this rank may hold only a shard."""

    elements: int
    element_bytes: int
    trains: bool


class ModelProbe:
    """Watches a model, bare or wrapped, without changing what it computes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, modules = model, list(model.modules())
        self.wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        self._layers = list(filter(_is_matmul_layer, modules))
        self._name = f"probe {next(_serial)}"
        self._hooks: list[Any] = []
        self.may_be_split = may_be_split(model)

    def watch_precision(self) -> None:
        # They stay until the end, since removing a hook would make a compiled model recompile.
        hook = _OutputTypeHook(self._name)
        self._hooks = [layer.register_forward_hook(hook) for layer in self._layers[:4]]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def precision(self, device: Device) -> str | None:
        """The lowest precision in which the first layers' matrix products really ran."""
        seen = _output_types[self._name, True] or _output_types[self._name, False]
        found = next((name for dtype, name in _PRECISIONS.items() if dtype in seen), None)
        if found == "fp32" and device.kind == "cuda":
            convolutions = sum(isinstance(layer, _CONVOLUTIONS) for layer in self._layers)
            if _uses_tf32(device.index, convolutional=2 * convolutions > len(self._layers)):
                return "tf32"
        return found

    def parallel(self) -> str | None:
        """ddp, fsdp or hsdp; None for a bare model, and for other kinds of wrapper."""
        module: Any
        for module in self.model.modules():
            if strategy := getattr(vars(module).get("sharding_strategy"), "name", None):
                return "hsdp" if "HYBRID" in strategy else "ddp" if "NO_" in strategy else "fsdp"
            if hasattr(module, "set_requires_gradient_sync"):
                places = (p for w in module.parameters() for p in getattr(w, "placements", [])[:1])
                return "hsdp" if any(place.is_replicate() for place in places) else "fsdp"
        return "ddp" if self.wrappers else None

    def gradient_bytes(self) -> int:
        """The whole model's."""
        return sum(w.elements * w.element_bytes for w in self._whole_weights() if w.trains)

    def parameters(self) -> tuple[int, int]:
        """How many the whole model has, and how many of them train."""
        weights = list(self._whole_weights())
        return sum(w.elements for w in weights), sum(w.elements for w in weights if w.trains)

    def weights(self) -> tuple[str | None, bool]:
        """A checksum of the replicated weights, if there are any, and whether they are finite."""
        if is_sharded(self.model):
            return None, True
        digest, finite = hashlib.sha256(), True
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
        for parameter in self._built_parameters():
            # Such as this rank's own experts, under DDP and under DeepSpeed or Megatron.
            if getattr(parameter, "_ddp_ignored", 0) or not getattr(parameter, "allreduce", True):
                continue
            with suppress(RuntimeError):  # sparse, offloaded and quantized weights lack operators
                flat = parameter.detach().reshape(-1)
                # Sums of the bit patterns are exact in any order, and need no copy to the host.
                bits = flat.view(integers.get(flat.element_size(), torch.int32))
                digest.update(str(bits.sum(dtype=bits.dtype).item()).encode())
                if parameter.requires_grad and flat.numel() and flat.is_floating_point():
                    finite = finite and bool(torch.stack(flat.aminmax()).isfinite().all())
        return digest.hexdigest()[:16], finite

    def weight_parts(self) -> list[WeightPart]:
        """The parameters that FSDP, ZeRO or a DTensor does not manage, to compare across ranks."""
        parts = []
        for weight in self._built_parameters() if self.may_be_split else ():
            if any(hasattr(weight, mark) for mark in _SHARD_MARKS):
                continue
            is_slice = bool(getattr(weight, "tensor_model_parallel", False))
            values, varies = torch.zeros(0), False
            with suppress(RuntimeError):
                values = sampled_values(weight).cpu()
                varies = len(values.unique()) > 1
            name = fingerprint(tuple(weight.shape), values)
            trains, may_be_tied = weight.requires_grad, varies and weight.ndim == 2
            parts.append(WeightPart(name, weight.numel(), trains, may_be_tied, is_slice))
        return parts

    def _built_parameters(self) -> Iterator[torch.nn.Parameter]:
        unbuilt = torch.nn.parameter.UninitializedParameter
        return (each for each in self.model.parameters() if not isinstance(each, unbuilt))

    def _whole_weights(self) -> Iterator[_Weight]:
        for module in self.model.modules():
            # FSDP 1 joins a module's parameters into one, and keeps their sizes there.
            if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
                originals = flat._params or [flat] * len(flat._numels)
                for elements, original in zip(flat._numels, originals):
                    yield _Weight(elements, flat.element_size(), original.requires_grad)
        for parameter in self._built_parameters():
            if not getattr(parameter, "_fsdp_flattened", False):
                elements = getattr(parameter, "ds_numel", parameter.numel())  # under ZeRO-3
                yield _Weight(elements, parameter.element_size(), parameter.requires_grad)


def _uses_tf32(index: int, *, convolutional: bool) -> bool:
    """Whether this GPU does fp32 work in TF32. By default, convolutions may and matmuls may not."""
    properties: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        # ROCm gives an MI250X the capability 9.0, but only MI300 and later have TF32.
        able = properties.gcnArchName.startswith(("gfx94", "gfx95")) and not convolutional
    else:
        able = properties.major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    library: Any = torch.backends.cudnn if convolutional else torch.backends.cuda.matmul
    # From torch 2.9, reading the old switch raises once the new one has been set.
    mode = getattr(getattr(library, "conv", library), "fp32_precision", None)
    return bool(able and (mode == "tf32" if mode else library.allow_tf32))


def _is_matmul_layer(module: torch.nn.Module) -> bool:
    # transformers' Conv1D, which GPT-2 is made of, is a linear layer with no such base class.
    kinds = (torch.nn.Linear, *_CONVOLUTIONS)
    is_layer = isinstance(module, kinds) or type(module).__name__ == "Conv1D"
    return is_layer and not isinstance(module, torch.jit.ScriptModule)
