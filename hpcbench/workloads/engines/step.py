"""What a step does to a model. The engines run these functions, and the profiler traces them."""

from collections.abc import Mapping
from typing import Any

import torch

from hpcbench.spec.workload import Workload
from hpcbench.workloads.engines import optimizations
from hpcbench.workloads.engines.optimizations import HALF_TYPES
from hpcbench.workloads.models.attention import Padding, assuming
from hpcbench.workloads.tasks.base import Task

MAX_GRAD_NORM = 1.0
"""Trainer's default, which the loop keeps."""


def set_up(task: Task, model: Any, **checkpointing: Any) -> list[str]:
    """Give the model the workload's mode and layers. Returns the optimizations applied."""
    workload = task.workload
    model.train(workload.mode == "train")
    if workload.activation_checkpointing:
        optimizations.checkpoint_activations(model, **checkpointing)
    return optimizations.fuse_layers(task, model) if workload.engine == "loop" else []


def autocast(workload: Workload, device: str) -> torch.autocast:
    half = HALF_TYPES.get(workload.precision)
    return torch.autocast(device, half, enabled=half is not None)


def forward(
    task: Task,
    model: Any,
    batch: Mapping[str, torch.Tensor],
    device: str,
    padding: Padding = "none",
) -> Any:
    """The model's outputs at the workload's precision, with a loss if it trains."""
    training = task.workload.mode == "train"
    with torch.set_grad_enabled(training), autocast(task.workload, device), assuming(padding):
        return model(**(batch if training else task.inference_inputs(batch)))


def make_optimizer(workload: Workload, model: torch.nn.Module) -> Any:
    """AdamW or SGD with Trainer's defaults. It is fused, except on mps, where fp16 forbids that."""
    kind = torch.optim.AdamW if workload.optimizer == "adamw" else torch.optim.SGD
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return kind(trained, workload.learning_rate, weight_decay=0, fused=workload.device != "mps")
