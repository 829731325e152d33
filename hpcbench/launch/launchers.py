"""How a program is started on each of its nodes. No launcher has any measuring code."""

import json
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from hpcbench.launch import torchrun
from hpcbench.launch.attempt import Launch
from hpcbench.launch.node import NODE_RANK
from hpcbench.launch.rank import ARGUMENTS_VARIABLE
from hpcbench.probe import site
from hpcbench.redaction import credentials
from hpcbench.store import program
from hpcbench.store.job import Job

PROBE_FOLDER = Path(site.__file__).parent
"""On a job's PYTHONPATH, it brings the probe to every Python process."""
START = str(PROBE_FOLDER / "_hpcbench_start.py")
"""`python START MODULE` runs one of this release's modules, in a Python that may lack hpcbench."""


@dataclass(frozen=True)
class Launcher(ABC):
    """One way to start a job's program."""

    job: Job
    launch: Launch

    binds_each_rank: ClassVar[bool] = False
    """If not, a node's ranks can only be bound to their cores together."""

    @abstractmethod
    def command(self) -> list[str]:
        """What each node runs."""

    def environment(self) -> dict[str, str]:
        """Variables that only this launcher needs."""
        return {}

    def needs_rendezvous(self) -> bool:
        """Whether the program must fail if a node cannot reach the first one."""
        return True

    @property
    def placeholders(self) -> dict[str, str]:
        return program.grid_values(self.job) | {
            "attempt_dir": str(self.launch.user_files),
            "master_addr": self.launch.address,
            "master_port": str(self.launch.port),
            "node_rank": NODE_RANK,
        }

    @property
    def arguments(self) -> list[str]:
        return program.fill(self.job.workload.args, self.placeholders)


class Command(Launcher):
    """`workload.command`, once on each node."""

    def command(self) -> list[str]:
        return [*program.fill(self.job.workload.command or (), self.placeholders), *self.arguments]

    def needs_rendezvous(self) -> bool:
        return "master_addr" in self.job.workload.command_line.lower()


class Torchrun(Launcher):
    """A script, a module or a built-in workload, once for each rank."""

    binds_each_rank = True

    def command(self) -> list[str]:
        job, launch = self.job, self.launch
        options = [
            f"--nnodes={job.run.nodes}",
            f"--nproc-per-node={job.run.ranks_per_node}",
            f"--node-rank={NODE_RANK}",
            f"--master-addr={launch.address}",
            f"--master-port={launch.port}",
        ]
        if job.slurm.container:
            # One node may still be importing the image when the usual 10 minutes are over.
            options.append(f"--rdzv-conf=timeout={job.resources.time_s}")
        rank = [START, "hpcbench.launch.rank", *self._program()]
        if not self._holds_secret():
            rank += self.arguments
        # After `--`, torchrun takes no argument of the script's for an abbreviation of its own.
        return [python_of(job), torchrun.__file__, *options, *job.slurm.torchrun_args, "--", *rank]

    def environment(self) -> dict[str, str]:
        variables = {}
        if self._holds_secret():
            escaped = json.dumps(NODE_RANK).strip('"')
            variables[ARGUMENTS_VARIABLE] = json.dumps(self.arguments).replace(escaped, NODE_RANK)
        if self.job.slurm.bind == "gpu":
            variables[torchrun.BIND_VARIABLE] = str(self.job.run.cpus_per_gpu)
        return variables

    def _program(self) -> list[str]:
        workload = self.job.workload
        if workload.script:
            return [str(program.script_copy(self.launch.campaign, self.job)), workload.script]
        if workload.module:
            return ["--module", workload.module]
        return ["--own", "hpcbench.workloads"]

    def _holds_secret(self) -> bool:
        """Whether the arguments must stay off the command lines, which any user can read."""
        arguments = program.fill(self.job.workload.args, program.grid_values(self.job))
        return any(credentials({"args": arguments}))


def launcher_of(job: Job, launch: Launch) -> Launcher:
    return Command(job, launch) if job.workload.command else Torchrun(job, launch)


def python_of(job: Job) -> str:
    """The Python that runs the ranks."""
    return job.slurm.python or ("python" if job.slurm.container else sys.executable)
