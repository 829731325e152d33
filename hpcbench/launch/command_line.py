"""The command line that starts one attempt on its nodes, as a pure function of the job."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcbench.cluster.kit.reachability import Route
from hpcbench.launch import containers, torchrun
from hpcbench.launch.allocation import Allocation, time_limit_signal
from hpcbench.launch.node import EXPORTS, NODE_RANK
from hpcbench.redaction import credentials
from hpcbench.slurm.batch_script import srun_command
from hpcbench.store import program
from hpcbench.store.attempt_files import STOPPED, WARNINGS
from hpcbench.store.job import (
    ATTEMPT_VARIABLE,
    DEADLINE_VARIABLE,
    STARTED_VARIABLE,
    USER_FILES,
    Job,
)

_PACKAGE = Path(__file__).parents[1]
_HOST_LAUNCHER = (
    "import runpy, sys; package = sys.modules['hpcbench'] = type(sys)('hpcbench'); "
    "package.__path__ = [sys.argv.pop(1)]; runpy.run_module('hpcbench.launch.node', {}, '__main__')"
)
"""Runs this release's node launcher inside an image, which may hold another release."""


@dataclass(frozen=True)
class Launch:
    """Where and when an attempt runs."""

    folder: Path
    allocation: Allocation
    """Narrowed to the attempt's own nodes."""
    address: str
    port: int
    started: float
    mark: str
    """Unique to the attempt: its processes carry it."""
    routes: Sequence[Route] = ()
    probe_port: int = 0
    """Where the first node answers the others, on each of `routes`."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Further ones for the ranks."""

    @property
    def campaign(self) -> Path:
        return self.folder.parents[2]


def command_line(job: Job, launch: Launch) -> list[str]:
    """What the conductor runs: the launcher of each node, through srun unless it is local."""
    slurm, container = job.slurm, job.slurm.container
    launcher = [sys.executable, "-u", "-P", "-m", "hpcbench.launch.node"]
    if launch.allocation.local:
        return launcher
    srun = srun_command(slurm, job.resources, shared=launch.allocation.shared)
    if launch.allocation.shared:
        srun.append(f"--nodelist={','.join(launch.allocation.hosts)}")
    if container and container.runtime == "pyxis":
        srun += containers.srun_arguments(container, _mounts(job, launch), job.workdir, slurm.env)
        launcher = [_python(job), "-u", "-P", "-c", _HOST_LAUNCHER, str(_PACKAGE)]
    return [*srun, *launcher]


def node_input(job: Job, launch: Launch) -> str:
    """All that a node's launcher needs to know."""
    command = job.workload.command
    values = program.grid_values(job) | {
        "attempt_dir": str(launch.folder / USER_FILES),
        "master_addr": launch.address,
        "master_port": str(launch.port),
        "node_rank": NODE_RANK,
    }
    environment = _environment(job, launch, values)
    return json.dumps(
        {
            "folder": str(launch.folder),
            "workdir": job.workdir,
            "hosts": launch.allocation.hosts,
            "mark": launch.mark,
            "command": [*_prefix(job, launch), *_program(job, launch, values)],
            "env": environment,
            # Loader workers fork after NCCL has started, which Slingshot's driver must be told.
            "unless_set": {"CXI_FORK_SAFE": "1", "CXI_FORK_SAFE_HP": "1"},
            "over_image": containers.overriding([*environment, *job.slurm.env])
            if job.slurm.container
            else [],
            "slurm": not launch.allocation.local,
            "signal": time_limit_signal(job),
            "stopped_file": str(launch.folder / STOPPED),
            "warnings_file": str(launch.folder / WARNINGS),
            "cpus": job.resources.cpus_per_node,
            "granted": launch.allocation.cores,
            # A command's ranks are its own, so they can only be bound together.
            "bind": "auto" if command and job.slurm.bind == "gpu" else job.slurm.bind,
            "routes": launch.routes,
            "port": launch.probe_port,
            # Another command may well do without a connection between the nodes.
            "rendezvous": not command
            or "master_addr" in " ".join((*command, *job.workload.args)).lower(),
        }
    )


def entered_files(job: Job, folder: Path) -> list[Path]:
    """The files that show, where hangs are watched for, that each node has entered its image."""
    watched = job.slurm.container and job.hang_timeout
    return [Path(_entered_file(folder, node)) for node in range(job.run.nodes)] if watched else []


def _entered_file(folder: Path, node: int | str) -> str:
    return f"{folder}/entered-{node}"


def _program(job: Job, launch: Launch, values: dict[str, str]) -> list[str]:
    workload = job.workload
    arguments = program.fill(workload.args, values)
    if workload.command:
        return [*program.fill(workload.command, values), *arguments]
    return [
        _python(job),
        torchrun.__file__,
        f"--nnodes={job.run.nodes}",
        f"--nproc-per-node={job.run.ranks_per_node}",
        f"--node-rank={NODE_RANK}",
        f"--master-addr={launch.address}",
        f"--master-port={launch.port}",
        # One node may still be importing the image when the usual 10 minutes are over.
        *([f"--rdzv-conf=timeout={job.resources.time_s}"] if job.slurm.container else []),
        *job.slurm.torchrun_args,
        # After this, torchrun takes no argument of the script's for an abbreviation of its own.
        "--",
        str(_PACKAGE / "launch" / "rank.py"),
        *program.rank_arguments(job, launch.campaign, [] if _holds_secret(job) else arguments),
    ]


def _holds_secret(job: Job) -> bool:
    """Whether a script's arguments must stay off the command lines, which any user can read."""
    given = {"args": program.fill(job.workload.args, program.grid_values(job))}
    return not job.workload.command and any(credentials(given))


def _environment(job: Job, launch: Launch, values: dict[str, str]) -> dict[str, str]:
    defaults = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2",
    }
    for_torchrun = {}
    if _holds_secret(job):
        arguments = json.dumps(program.fill(job.workload.args, values))
        escaped = json.dumps(NODE_RANK).strip('"')
        for_torchrun["HPCBENCH_ARGUMENTS"] = arguments.replace(escaped, NODE_RANK)
    if job.slurm.bind == "gpu":
        for_torchrun[torchrun.BIND_VARIABLE] = str(job.run.cpus_per_gpu)
    return {
        **for_torchrun,
        **launch.variables,
        **{name: value for name, value in defaults.items() if name not in job.slurm.env},
        # On SLURM the batch script has set slurm.env already, and its set-up may have built on it.
        **(job.slurm.env if launch.allocation.local else {}),
        **{f"HPCBENCH_{name.upper()}": value for name, value in values.items()},
        # Left alone, torchrun gives two ranks one thread each, and a single rank every core.
        "OMP_NUM_THREADS": str(job.threads),
        "MKL_NUM_THREADS": str(job.threads),
        "MASTER_ADDR": launch.address,
        "MASTER_PORT": str(launch.port),
        ATTEMPT_VARIABLE: str(launch.folder),
        STARTED_VARIABLE: str(launch.started),
        DEADLINE_VARIABLE: str(launch.started + job.resources.time_s),
    }


def _prefix(job: Job, launch: Launch) -> list[str]:
    slurm, device = job.slurm, job.workload.device
    if not slurm.container:
        return list(slurm.launcher)
    runtime = containers.command_prefix(
        slurm.container, _mounts(job, launch), job.workdir, device=device, gpu_name=slurm.gpu_name
    )
    entered = _entered_file(launch.folder, NODE_RANK) if job.hang_timeout else os.devnull
    inside = f'true >"$0"; eval "${EXPORTS}"; unset {EXPORTS}; exec "$@"'
    return [*slurm.launcher, *runtime, "/bin/sh", "-c", inside, entered]


def _python(job: Job) -> str:
    return job.slurm.python or ("python" if job.slurm.container else sys.executable)


def _mounts(job: Job, launch: Launch) -> list[str]:
    folders = [launch.campaign, job.workdir, job.prepared.model, job.prepared.data, _PACKAGE]
    if job.workload.script:
        folders.append(Path(job.workload.script).parent)
    return list(dict.fromkeys(str(folder) for folder in folders if folder))
