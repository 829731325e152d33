"""A model and a batch to profile, made from the model's config alone."""

from pathlib import Path

import numpy as np
import torch

from hpcbench.errors import SettingError
from hpcbench.spec.workload import Workload
from hpcbench.workloads.models import architecture
from hpcbench.workloads.models.pretrained import quiet
from hpcbench.workloads.preparation import prepare_config
from hpcbench.workloads.tasks.base import Task, Tensors

MAX_BATCH_TOKENS = 2**24


def step_inputs(
    workload: Workload, cache: Path, size: int
) -> tuple[Task, torch.nn.Module, Tensors]:
    """The task with random weights, its model on the meta device, and a batch of random tokens."""
    if size * workload.seq_len > MAX_BATCH_TOKENS:
        raise SettingError("batch.per_device", f"makes over {MAX_BATCH_TOKENS:,} tokens a batch")
    with quiet():
        config = prepare_config(workload, cache)
        task = architecture.task_without_data(
            workload.model_copy(update={"weights": "random"}), config
        )
        model = task.skeleton()
    samples = task.random_samples(size, np.random.default_rng(workload.seed))
    return task, model, task.batch(samples)
