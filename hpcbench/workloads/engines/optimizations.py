"""The loop engine's speed-ups, which keep the arithmetic. benchmarks/README.md lists them."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.modeling_outputs import CausalLMOutput

from hpcbench.spec.workload import Workload
from hpcbench.workloads.engines import allocator
from hpcbench.workloads.models import attention, cpu_layers
from hpcbench.workloads.models.fused_loss import FusedHead, pad_frozen_vocabulary, pad_vocabulary
from hpcbench.workloads.tasks.base import Task

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
"""The types that autocast computes in. Weights stay in fp32."""

_HEAP_PER_WEIGHT = 5
"""Gradients, AdamW's two moments, and room for activations."""


def fuse_layers(task: Task, model: Any) -> list[str]:
    """Put in the fused layers that suit the model and the device, and return their names."""
    workload, applied = task.workload, []
    if _replace(model, NewGELUActivation, lambda _: torch.nn.GELU("tanh")):
        applied.append("fused-gelu")
    if attention.use_host_side_masks(model):
        applied.append("host-side-masks")
    bare = getattr(model, "get_base_model", lambda: model)()  # inside any LoRA wrapper
    if not (task.predicts_next_token and workload.device != "mps" and FusedHead.suits(bare)):
        return applied
    if fused := workload.mode == "train" and not compiles_whole_model(workload):
        applied.append("fused-head-loss")
        if FusedHead(bare).share_gradient():
            applied.append("shared-embedding-gradient")
    if workload.device == "cuda" and bare.config.vocab_size % 8:
        if workload.mode == "inference":
            pad_frozen_vocabulary(bare, HALF_TYPES.get(workload.precision, torch.float32))
        elif not fused:
            pad_vocabulary(bare)
        applied.append("padded-vocabulary")
    return applied


def compiles_whole_model(workload: Workload) -> bool:
    """A model that may be sharded is compiled block by block instead, at every size.

    FSDP's hooks would break one graph at each block, and a speed-up needs the same kernels
    in its one-GPU baseline.
    """
    return workload.compile and workload.parallel == "ddp"


def return_only_the_loss(model: Any) -> None:
    """While training. A compiled model would fill a gradient of zeros for every other output."""
    forward = model.forward

    def loss_only(**batch: torch.Tensor) -> Any:
        outputs = forward(**batch)
        return CausalLMOutput(loss=outputs.loss) if model.training else outputs

    model.forward = loss_only


def tune_for_cpu(workload: Workload, model: torch.nn.Module) -> list[str]:
    """Speed up this process's malloc and the model's dropout, and return what was applied."""
    applied = []
    if allocator.keep_freed_memory():
        applied.append("keep-freed-memory")
        if allocator.use_huge_pages(_HEAP_PER_WEIGHT * sum(p.nbytes for p in model.parameters())):
            applied.append("huge-pages")
    if workload.mode == "train" and not workload.compile:
        cpu_layers.use_fast_attention(model)
        if _replace(model, torch.nn.Dropout, lambda old: cpu_layers.Dropout(old.p)):
            applied.append("fast-dropout")
    return applied


def _replace(model: torch.nn.Module, kind: type, make: Callable[[Any], torch.nn.Module]) -> bool:
    """Put `make(layer)` in place of every layer of exactly this class."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) is kind
    ]
    for parent, name, child in places:
        setattr(parent, name, make(child))
    return bool(places)


def checkpoint_activations(model: Any, **options: Any) -> None:
    """Recompute each block's activations in the backward pass, instead of keeping them."""
    renamed = getattr(model, "activation_checkpointing_enable", None)  # in later transformers
    (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False, **options})
