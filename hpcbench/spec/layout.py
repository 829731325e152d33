"""Which of a run's ranks share data and which share weights, and so its global batch."""

from dataclasses import dataclass
from typing import Self

from hpcbench.spec.run import Run


@dataclass(frozen=True)
class Layout:
    """The sizes of a run's device mesh. Consecutive ranks share one copy of the model."""

    dp_replicate: int
    """Whole copies of the model, which average their gradients."""
    dp_shard: int = 1
    """The ranks that one copy's weights, gradients and optimizer state are split among."""

    @classmethod
    def of(cls, parallel: str, run: Run) -> Self:
        """For a value of `workload.parallel`."""
        return cls.of_size(parallel, run.gpus, run.nodes)

    @classmethod
    def of_size(cls, parallel: str, gpus: int, nodes: int) -> Self:
        shards = {"ddp": 1, "fsdp": gpus, "hsdp": gpus // nodes}[parallel]
        return cls(dp_replicate=gpus // shards, dp_shard=shards)

    @property
    def replicas(self) -> int:
        """The ranks that get different data."""
        return self.dp_replicate * self.dp_shard

    def global_batch(self, micro_batch: int, grad_accum: int) -> int:
        """The samples in a step, over all ranks."""
        return micro_batch * grad_accum * self.replicas
