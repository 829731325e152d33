"""Which of a run's ranks share data and which share weights, and so its global batch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from hpcbench.errors import SettingError
from hpcbench.spec.run import Run

_KEY = "workload.ranks_per_replica"


@dataclass(frozen=True)
class Layout:
    """The sizes of a run's device mesh. A replica is the ranks that work on the same samples."""

    dp_replicate: int
    """Whole copies of the model, which average their gradients."""
    dp_shard: int = 1
    """The replicas that one copy's weights, gradients and optimizer state are split among."""
    tp: int = 1
    """The ranks that split each layer. A plan knows only a replica's size, and puts it here."""
    pp: int = 1
    """The ranks that hold different layers."""
    cp: int = 1
    """The ranks that split each sequence."""

    @classmethod
    def of(cls, parallel: str, run: Run) -> Self:
        """For a value of `workload.parallel`."""
        return cls.of_size(parallel, run.gpus, run.nodes, run.replicas)

    @classmethod
    def of_size(cls, parallel: str, gpus: int, nodes: int, replicas: int | None = None) -> Self:
        if replicas and replicas < gpus:
            return cls(dp_replicate=replicas, tp=gpus // replicas)
        shards = {"ddp": 1, "fsdp": gpus, "hsdp": gpus // nodes}[parallel]
        return cls(dp_replicate=gpus // shards, dp_shard=shards)

    @property
    def replicas(self) -> int:
        """The ranks that get different data."""
        return self.dp_replicate * self.dp_shard

    def global_batch(self, micro_batch: int, grad_accum: int) -> int:
        """The samples in a step, over all ranks."""
        return micro_batch * grad_accum * self.replicas


def replicas_by_size(
    stated: int | str | None, variables: Mapping[str, str], sizes: Iterable[int]
) -> dict[int, int]:
    """The replicas on each number of GPUs, for a value of `workload.ranks_per_replica`.

    A value made of variables leaves out the sizes that it does not fit, so that one grid can hold
    every layout.
    """
    replicas = {}
    for gpus in sizes:
        ranks = _product(stated or 1, {**variables, "gpus": str(gpus)})
        if gpus % ranks == 0:
            replicas[gpus] = gpus // ranks
        elif "{" not in str(stated):
            raise SettingError(
                _KEY, f"a size of {gpus} is no whole number of replicas of {ranks} ranks; change it"
            )
    if not replicas:
        raise SettingError(_KEY, f"no size in the grid is a multiple of {ranks} ranks; add one")
    return replicas


def _product(stated: int | str, variables: Mapping[str, str]) -> int:
    """The value of a number, or of a text such as `{tp} * {pp}`."""
    product = 1
    for factor in map(str.strip, str(stated).split("*")):
        value = factor
        if factor.startswith("{") and factor.endswith("}"):
            if factor[1:-1] not in variables:
                raise SettingError(_KEY, f"{factor} is not in workload.vars")
            value = variables[factor[1:-1]]
        if not (value.isdecimal() and len(value) < 10 and int(value)):
            raise SettingError(
                _KEY, f'takes a whole number from 1, or a product like "{{tp}} * 2"; not {value!r}'
            )
        product *= int(value)
    return product
