"""DDP, FSDP and HSDP, for the loop engine."""

import inspect
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from hpcbench.workloads.engines.context import EngineContext
from hpcbench.workloads.engines.optimizations import HALF_TYPES


def distribute(context: EngineContext, model: torch.nn.Module) -> torch.nn.Module:
    """The model on its device: sharded, or replicated with its gradients averaged."""
    device = context.device
    if context.sharded:
        return _sharded(context, model)
    model.to(device)
    if context.layout.dp_replicate == 1 or context.job.workload.mode == "inference":
        return model
    context.note("ddp-bucket-views")
    # A transformer's buffers are constants, which need not be sent before every step.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if renamed else "broadcast_buffers"
    return DistributedDataParallel(
        model,
        device_ids=[device] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
        # LayerDrop skips layers at random, whose gradients DDP would wait for in vain.
        find_unused_parameters=any(getattr(module, "layerdrop", 0) for module in model.modules()),
        **cast(Any, {option: False}),
    )


def accumulating(model: Any, *, last: bool) -> AbstractContextManager[None]:
    """A micro-batch's passes. Replicas exchange gradients only after a step's last.

    Shards exchange them every time, since waiting would keep whole gradients on every rank.
    `model` is what `distribute` returned.
    """
    if hasattr(model, "set_requires_all_reduce"):
        model.set_requires_all_reduce(last)
    return model.no_sync() if hasattr(model, "no_sync") and not last else nullcontext()


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A transformer's repeated layers, which it names itself."""
    names = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return [layer for layers in lists for layer in layers if type(layer).__name__ in names]


def _sharded(context: EngineContext, model: torch.nn.Module) -> torch.nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    sizes = {"replicate": context.layout.dp_replicate, "shard": context.layout.dp_shard}
    if sizes["replicate"] == 1:
        del sizes["replicate"]
    mesh = init_device_mesh(context.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))
    half = HALF_TYPES.get(context.job.workload.precision)
    policy = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32)
    # The fused loss returns the hidden states as logits, and nothing changes them in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    # Each call moves just its part to the device, so the whole model need never fit there.
    for part in (*blocks_of(model), model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model
