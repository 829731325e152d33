"""The device memory of one step: estimated on fake tensors, and measured on real ones."""

import gc
import os
import weakref
from contextlib import ExitStack, nullcontext
from itertools import accumulate, chain
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpcbench.probe.flops.fake_tensors import DEVICE_QUERY, ModelInputs, WithoutValues, stand_in
from hpcbench.workloads.engines import step
from hpcbench.workloads.engines.optimizations import HALF_TYPES
from hpcbench.workloads.profiling.footprint import Footprint
from hpcbench.workloads.tasks.base import Task

_IS_CPU: Any = vars(torch._C.TensorBase)["is_cpu"].__get__
_FP32_UNDER_CUDA_AUTOCAST = ("pow", "__pow__", "softmax", "log_softmax", "layer_norm")


def estimate_memory(
    task: Task,
    model: torch.nn.Module,
    batch: ModelInputs,
    *,
    accumulating: bool,
    sharded: bool = False,
) -> Footprint:
    """Follow every tensor of a step without making any. The model may be on the meta device.

    `sharded` leaves out the 16-bit copies of the weights, which FSDP frees layer by layer.
    """
    workload = task.workload
    trained = [p for p in model.parameters() if p.requires_grad and workload.mode == "train"]
    gradients = sum(parameter.nbytes for parameter in trained)
    optimizer = 2 * gradients if workload.optimizer == "adamw" else 0
    rewrite = _AsOnCuda if workload.device == "cuda" else WithoutValues
    with stand_in(model, batch, rewrite) as (twin, inputs):
        # The backward pass runs outside the rewriting, so recomputed layers have to enter it anew.
        step.set_up(task, twin, context_fn=lambda: (nullcontext(), rewrite()))
        weights = sum(tensor.nbytes for tensor in chain(twin.parameters(), twin.buffers()))
        if accumulating:  # a new gradient is added to the one that is there, and freed
            for parameter in filter(lambda p: p.requires_grad, twin.parameters()):
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        with _LiveBytes(twin, weight_casts=not sharded) as live:
            output = _loss_or_logits(step.forward(task, twin, inputs, "cpu"))
            activations = live.now
            if trained:
                output.backward()
    return Footprint(
        weights_bytes=weights,
        gradients_bytes=gradients,
        optimizer_bytes=optimizer,
        activations_bytes=activations,
        peak_bytes=weights + optimizer + gradients * accumulating + live.peak,
    )


def measure_memory(task: Task, batch: ModelInputs, *, accumulating: bool) -> Footprint:
    """Build the model on its device, run two steps, and ask the allocator."""
    workload, device = task.workload, task.workload.device
    inputs = {name: tensor.to(device) for name, tensor in batch.items()}
    # cuBLAS takes a workspace for each pass when it is first used, which is no part of the model.
    torch.nn.Linear(8, 8, device=device)(torch.ones(8, 8, device=device)).sum().backward()
    gc.collect()  # or an earlier model could be freed between two marks
    with _Allocator(device) as allocator:
        model = task.model().to(device)
        step.set_up(task, model)
        allocator.mark()
        output = _loss_or_logits(step.forward(task, model, inputs, device))
        allocator.mark()
        if output.requires_grad:
            output.backward()
        del output
        allocator.mark()
        if workload.mode == "train":
            optimizer = step.make_optimizer(workload, model)
            optimizer.step()
            allocator.mark()
            # The peak comes once the optimizer's state exists.
            optimizer.zero_grad(set_to_none=not accumulating)
            step.forward(task, model, inputs, device).loss.backward()
    load, forward, backward, *updated = allocator.marks
    return Footprint(
        weights_bytes=load,
        gradients_bytes=backward - load if updated else 0,
        optimizer_bytes=updated[0] - backward if updated else 0,
        activations_bytes=forward - load,
        peak_bytes=allocator.peak,
        after_load_bytes=load,
        after_forward_bytes=forward,
        after_backward_bytes=backward if updated else None,
    )


def _loss_or_logits(outputs: Any) -> Any:
    return outputs.logits if outputs.loss is None else outputs.loss


class _LiveBytes(TorchDispatchMode):
    """Adds up the storages that operations make, for as long as each is referred to."""

    def __init__(self, model: torch.nn.Module, *, weight_casts: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weight_casts = weight_casts
        existing = chain(model.parameters(), model.buffers())
        self.now = self.peak = 0
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE_QUERY:
            return args[0].fake_device
        result = func(*args, **(kwargs or {}))
        cast = func is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter)
        if cast and not self.weight_casts:
            self.known.add(result.untyped_storage())
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in self.known:
                storage = tensor.untyped_storage()
                self.known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


class _AsOnCuda(WithoutValues):
    """Makes fake CPU tensors keep for the backward pass what CUDA's kernels keep."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _IS_CPU:
            return False
        if func is functional.scaled_dot_product_attention:
            # With dropout, or T5's trained bias as its mask, the CPU would store the attention
            # matrix. CUDA's fused kernels do not.
            mask = kwargs.get("attn_mask")
            kwargs = kwargs | {"dropout_p": 0.0, "attn_mask": None if mask is None else mask.data}
        elif func is functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # a mask of bytes
        elif func is torch.softmax and args[0].dtype == torch.float16 and kwargs.get("dtype"):
            return torch._softmax(args[0], args[1], True)  # widens as it goes, with no copy
        elif (
            getattr(func, "__name__", "") in _FP32_UNDER_CUDA_AUTOCAST
            and torch.is_autocast_enabled("cpu")
            and getattr(args[0], "dtype", None) in HALF_TYPES.values()
        ):
            args = (args[0].float(), *args[1:])
        return super().__torch_function__(func, types, args, kwargs)


class _Allocator(ExitStack):
    """The bytes in tensors on a device at each mark, and their peak, known once it has exited."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self.marks: list[int] = []
        self.peak: int | None = None
        if device == "cpu":
            # The CPU's allocator keeps no totals, but reports each block to the profiler.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces itself on stderr
            profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
            self.callback(self._read_profile, profiler)
            self.enter_context(profiler)
        else:
            self.start = self._allocated()
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.callback(self._read_cuda_peak)

    def mark(self) -> None:
        if self.device == "cpu":
            with torch.profiler.record_function("hpcbench.mark"):
                return
        self.marks.append(self._allocated() - self.start)

    def _allocated(self) -> int:
        if self.device == "mps":
            return torch.mps.current_allocated_memory()
        return torch.cuda.memory_allocated()

    def _read_cuda_peak(self) -> None:
        self.peak = torch.cuda.max_memory_allocated() - self.start

    def _read_profile(self, profiler: Any) -> None:
        names = ("[memory]", "hpcbench.mark")
        events = [event for event in profiler.kineto_results.events() if event.name() in names]
        events.sort(key=lambda event: event.start_ns())
        totals = list(accumulate(event.nbytes() for event in events))
        places = [place for place, event in enumerate(events) if event.name() == names[1]]
        self.marks = [totals[place] for place in places]
        self.peak = max(totals[places[0] :]) if places else None  # building it is not the step
