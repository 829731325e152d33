"""Everything that an engine works with on one rank."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Subset

from hpcbench.probe.measurement import Measurement
from hpcbench.recorder import Recorder
from hpcbench.spec.layout import Layout
from hpcbench.store.job import Job
from hpcbench.workloads.engines.batch_shapes import BatchShapes
from hpcbench.workloads.tasks.base import Task


@dataclass(frozen=True)
class EngineContext:
    job: Job
    task: Task
    dataset: Subset[Any]
    """The training samples, a whole number of steps long."""
    device: torch.device
    recorder: Recorder
    shapes: BatchShapes = field(default_factory=BatchShapes)

    @property
    def measurement(self) -> Measurement:
        return self.recorder.measurement

    @property
    def layout(self) -> Layout:
        return Layout.of(self.job.workload.parallel, self.job.run)

    @property
    def sharded(self) -> bool:
        """Whether FSDP is in use. With one shard there is nothing to split, and DDP serves."""
        return self.layout.dp_shard > 1

    @property
    def rank(self) -> int:
        return self.measurement.rank

    def note(self, *optimizations: str) -> None:
        """List optimizations in the result."""
        self.measurement.notes.optimizations.extend(optimizations)
