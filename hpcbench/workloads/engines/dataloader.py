"""Getting a rank's share of the data to its device."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Subset

from hpcbench.workloads.engines.context import EngineContext
from hpcbench.workloads.models.attention import Padding, padding_of
from hpcbench.workloads.tasks.base import Task, Tensors


class MicroBatch(NamedTuple):
    """A micro-batch, with the counts that would make the host wait if taken on the device."""

    tensors: Tensors
    tokens: int
    targets: int
    """The labels that its loss is a mean over."""
    padding: Padding


def whole_steps(dataset: Any, global_batch: int) -> Subset[Any]:
    """The data cut to a whole number of steps, or repeated to fill one."""
    size = len(dataset)
    if size < global_batch:
        return Subset(dataset, [index % size for index in range(global_batch)])
    return Subset(dataset, range(size - size % global_batch))


@dataclass(frozen=True)
class Shuffled:
    """A rank's micro-batches, epoch after epoch without end, in the order that Trainer has."""

    size: int
    micro_batch: int
    rank: int
    ranks: int
    seed: int

    def __iter__(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            generator = torch.Generator().manual_seed(self.seed + epoch)
            order = torch.randperm(self.size, generator=generator)
            for batch in order.view(-1, self.ranks, self.micro_batch)[:, self.rank]:
                yield batch.tolist()


def _collate(task: Task, samples: list[Any]) -> MicroBatch:
    tensors = task.collate(samples)
    padding = padding_of(tensors)
    if padding == "none" and task.workload.compile and task.workload.data.source != "synthetic":
        padding = "right"  # or a rare batch of full rows would be compiled anew, in a timed step
    return MicroBatch(tensors, int(task.tokens(tensors)), int(task.targets(tensors)), padding)


def loader_of(
    context: EngineContext, dataset: Any, batches: Iterable[list[int]]
) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_sampler=batches,
        collate_fn=partial(_collate, context.task),
        num_workers=context.job.loader_workers,
        pin_memory=context.device.type == "cuda",
    )


def on_device(loader: Iterable[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    """The loader's batches on the device. On CUDA, a copy overlaps the work queued before it."""
    if device.type != "cuda":
        for batch in loader:
            yield batch._replace(tensors={name: t.to(device) for name, t in batch.tensors.items()})
        return
    compute, copies = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    for batch in loader:
        with torch.cuda.stream(copies):
            tensors = {name: t.to(device, non_blocking=True) for name, t in batch.tensors.items()}
        compute.wait_stream(copies)
        for tensor in tensors.values():
            # Or the allocator could hand this memory to the next copy while it is still read.
            tensor.record_stream(compute)
        yield batch._replace(tensors=tensors)
