"""A job script's own request of SLURM, and the same request at another size."""

import math
from typing import Annotated, Literal, NamedTuple

from hpcbench.spec.values import AnyCase, Count, Section, Several

SizeOption = Literal[
    "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu",
    "gres", "gpus", "gpus-per-node", "gpus-per-task", "mem",
]  # fmt: skip
GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")


class Size(NamedTuple):
    nodes: int
    gpus_per_node: int
    tasks_per_node: int
    cpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def tasks(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def cpus_per_task(self) -> int:
        return max(1, self.cpus_per_node // self.tasks_per_node)

    @property
    def gpus_per_task(self) -> int:
        return max(1, self.gpus_per_node // self.tasks_per_node)


class Request(Section):
    """A job script's own size, and how it spells that. It is read from the script."""

    options: Several[Annotated[SizeOption, AnyCase]] = ()
    """The sbatch options, besides `nodes`, that state it. `mem` stands for `--mem=0`."""
    nodes: Count = 1
    """Its nodes."""
    gpus: Count = 1
    """Its GPUs on each node."""
    tasks: Count | None = None
    """Its tasks on each node, where they grow with the GPUs. By default a node has one."""
    cpus: Count = 1
    """Its CPUs on each node."""

    @property
    def size(self) -> Size:
        return Size(self.nodes, self.gpus, self.tasks or 1, self.cpus)

    @property
    def cpus_per_gpu(self) -> int:
        return max(1, self.cpus // self.gpus)

    def tasks_for(self, gpus: int) -> int:
        """On a node with this many GPUs."""
        return max(1, (self.tasks or 0) * gpus // self.gpus)

    def cpus_for(self, gpus: int, cpus_per_gpu: int) -> int:
        """On a node. At the script's own share, 10 CPUs for 4 GPUs stay 10."""
        cpus = gpus * cpus_per_gpu
        if cpus_per_gpu == self.cpus_per_gpu:
            cpus = math.ceil(self.cpus * gpus / self.gpus)
        tasks = self.tasks_for(gpus)
        return math.ceil(cpus / tasks) * tasks

    def at(self, nodes: int, gpus_per_node: int, cpus_per_node: int) -> Size:
        return Size(nodes, gpus_per_node, self.tasks_for(gpus_per_node), cpus_per_node)

    def spelled(self, size: Size, gpu_type: str | None) -> dict[str, str]:
        """sbatch's options for the tasks, CPUs and GPUs of `size`."""
        kind = f"{gpu_type}:" if gpu_type else ""
        values = {
            "ntasks": size.tasks,
            "ntasks-per-node": size.tasks_per_node,
            "ntasks-per-gpu": max(1, size.tasks // size.gpus),
            "cpus-per-task": size.cpus_per_task,
            "cpus-per-gpu": max(1, size.cpus_per_node // size.gpus_per_node),
            "gres": f"gpu:{kind}{size.gpus_per_node}",
            "gpus": f"{kind}{size.gpus}",
            "gpus-per-node": f"{kind}{size.gpus_per_node}",
            "gpus-per-task": f"{kind}{size.gpus_per_task}",
        }
        names = set(self.options)
        states_tasks = names & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}
        is_spread = "ntasks-per-gpu" in names or size.nodes == 1 or size.tasks == size.nodes
        # With totals alone, SLURM may put three tasks or GPUs on one node and one on the other.
        if (states_tasks and not is_spread) or (size.tasks_per_node > 1 and not states_tasks):
            names.add("ntasks-per-node")
        if "gpus-per-task" in names and not states_tasks:
            names.add("ntasks-per-node")
        if names & set(GPU_OPTIONS) == {"gpus"} and size.nodes > 1 and size.gpus_per_node > 1:
            names.add("gpus-per-node")
        has_own_cpus = size.cpus_per_node == self.cpus_for(size.gpus_per_node, self.cpus_per_gpu)
        if not has_own_cpus and "cpus-per-gpu" not in names:
            names.add("cpus-per-task")
        return {name: str(value) for name, value in values.items() if name in names}
