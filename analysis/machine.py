"""A machine's node shape, limits and billing, and what a job holds and is charged there."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from hpcbench.errors import SettingError
from hpcbench.spec.billing import Billing
from hpcbench.spec.slurm import Slurm

GPUS = "GPUs"
CPU_RANKS = "CPU ranks"
GPU_UNITS = (GPUS, "devices")
"""The units of size that a job's shape counts as GPUs."""
NEEDS_NODE_SIZE = "needs the size of a node; set slurm.gpus_per_node or slurm.site"


@dataclass(frozen=True, slots=True)
class JobShape:
    """What one job holds. What cannot be known is None."""

    gpus: int | None
    nodes: int | None
    cores: float | None
    charge: float | None
    """An hour's, in the site's unit."""
    billed_nodes: float | None
    """The nodes that it pays for, which is a part of one where jobs share nodes."""


@dataclass(frozen=True)
class Machine:
    """Where a benchmark ran, or what a proposal asks for. By default, nothing is known of it."""

    slurm: Slurm = field(default_factory=Slurm, repr=False)
    gpus_per_node: int | None = None
    """None unless something says: the spec's default is no fact about a table's machine."""
    is_local: bool = False
    """One computer without SLURM."""

    @classmethod
    def cluster(cls, slurm: Slurm) -> Self:
        return cls(slurm, slurm.gpus_per_node)

    @property
    def is_cluster(self) -> bool:
        """Whether its nodes are known, and so what a size is billed."""
        return self.gpus_per_node is not None

    @property
    def name(self) -> str | None:
        return self.slurm.machine

    @property
    def interconnect(self) -> str | None:
        return self.slurm.interconnect

    @property
    def gpu_name(self) -> str | None:
        return self.slurm.gpu_name

    @property
    def cpus_per_node(self) -> int | None:
        return self.slurm.cpus_per_node

    @property
    def max_nodes(self) -> int | None:
        return self.slurm.max_nodes

    @property
    def limit_hours(self) -> float | None:
        """The wall limit of a job."""
        return self.slurm.max_time.total_seconds() / 3600 if self.slurm.max_time else None

    @property
    def billing(self) -> Billing:
        return self.slurm.billing

    @property
    def bills_whole_nodes(self) -> bool:
        return self.slurm.whole_nodes

    def hourly_charge(self, gpus: int, cores: float | None) -> float:
        """What an hour of a job of `gpus` and `cores` in all costs, in the site's unit."""
        return self.slurm.charge(gpus, (cores or 0) / gpus, 1)

    def can_run(self, gpus: int) -> bool:
        """Whether a job of this size fills its nodes evenly, and is within the limit on them."""
        if self.gpus_per_node is None:
            return True
        nodes, left_over = divmod(gpus, self.gpus_per_node)
        if nodes and left_over:
            return False
        return self.max_nodes is None or nodes <= self.max_nodes

    def likely_nodes(self, shape: JobShape) -> int:
        """The job's nodes; where those are not known, as many as its GPUs fill at a usual size."""
        return shape.nodes or math.ceil((shape.gpus or 1) / self.slurm.gpus_per_node)

    def job_of_gpus(self, gpus: int, cores: float | None = None) -> JobShape:
        """Without `cores`, a job is taken to have its GPUs' share of a node."""
        if not self.gpus_per_node:
            if self.bills_whole_nodes:
                raise SettingError("slurm.billing", f"billing by whole nodes {NEEDS_NODE_SIZE}")
            return JobShape(gpus, None, cores, self.hourly_charge(gpus, cores), None)
        if cores is None and self.cpus_per_node:
            cores = gpus * self.cpus_per_node / self.gpus_per_node
        charge = self.hourly_charge(gpus, cores)
        node_charge = (self.billing.gpus_per_node or self.gpus_per_node) * self.billing.per_gpu_hour
        nodes = math.ceil(gpus / self.gpus_per_node)
        return JobShape(gpus, nodes, cores, charge, charge / node_charge)

    def job_of_nodes(self, nodes: int, cores: float | None = None) -> JobShape:
        if self.gpus_per_node:
            return self.job_of_gpus(nodes * self.gpus_per_node, cores)
        if not cores and self.cpus_per_node:
            cores = nodes * self.cpus_per_node
        return JobShape(None, nodes, cores, None, nodes)

    def job_of_size(self, unit: str, size: int, nodes: int | None, cores: int | None) -> JobShape:
        """A job of `size`, counted in a series' `unit`, which had these `nodes` and `cores`."""
        if unit in GPU_UNITS:
            shape = self.job_of_gpus(size, cores)
            # Of a machine that is not known, nothing says that its nodes are shared.
            return shape if shape.nodes else replace(shape, nodes=nodes, billed_nodes=nodes)
        if unit == "nodes":
            return self.job_of_nodes(size, cores)
        cores = cores or size
        if unit == CPU_RANKS and self.gpus_per_node:
            nodes = math.ceil(size / self.gpus_per_node)
        elif self.cpus_per_node:
            nodes = math.ceil(cores / self.cpus_per_node)
        billed_nodes: float | None = nodes
        if self.cpus_per_node and not self.bills_whole_nodes:
            billed_nodes = cores / self.cpus_per_node
        return JobShape(None, nodes, cores, None, billed_nodes)


UNKNOWN = Machine()
LOCAL = Machine(is_local=True)
