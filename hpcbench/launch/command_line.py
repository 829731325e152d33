"""The command line that starts one attempt on its nodes, as a pure function of the job."""

import json
import os
import sys
from pathlib import Path

from hpcbench.launch import containers, protection
from hpcbench.launch.allocation import time_limit_signal
from hpcbench.launch.attempt import Launch
from hpcbench.launch.launchers import PROBE_FOLDER, START, Launcher, launcher_of, python_of
from hpcbench.launch.node import EXPORTS, NODE_RANK
from hpcbench.launch.probe_settings import probe_settings
from hpcbench.probe.settings import (
    ATTEMPT_VARIABLE,
    DEADLINE_VARIABLE,
    SETTINGS_VARIABLE,
    STARTED_VARIABLE,
    STOPPED,
)
from hpcbench.slurm.batch_script import srun_command
from hpcbench.store.attempt_files import WARNINGS
from hpcbench.store.job import Job

_PACKAGE = Path(__file__).parents[1]


def command_line(job: Job, launch: Launch) -> list[str]:
    """What the conductor runs: the launcher of each node, through srun unless it is local."""
    slurm, container = job.slurm, job.slurm.container
    launcher = [sys.executable, "-u", "-P", "-m", "hpcbench.launch.node"]
    kind, shared = launcher_of(job, launch), launch.allocation.shared
    if launch.allocation.local or not kind.uses_srun:
        return launcher
    srun = srun_command(slurm, job.resources, shared=shared, task_per_rank=kind.task_per_rank)
    if launch.allocation.shared:
        srun.append(f"--nodelist={','.join(launch.allocation.hosts)}")
    if container and container.runtime == "pyxis":
        srun += containers.srun_arguments(container, _mounts(job, launch), job.workdir, slurm.env)
        launcher = [python_of(job), "-u", START, "hpcbench.launch.node"]
    return [*srun, *launcher]


def node_input(job: Job, launch: Launch) -> str:
    """All that a node's launcher needs to know. The launcher's own files are written first."""
    launcher = launcher_of(job, launch)
    environment = _environment(launcher)
    bind = job.slurm.bind
    if bind == "gpu" and not launcher.binds_each_rank:
        bind = "auto"
    if launcher.task_per_rank or not launcher.uses_srun:
        bind = "none"  # srun binds the tasks
    workdir = job.slurm.option("chdir") if job.workload.sbatch else None
    return json.dumps(
        {
            "folder": str(launch.folder),
            "workdir": workdir or job.workdir,
            "hosts": launch.allocation.hosts[: None if launcher.uses_srun else 1],
            "task_per_rank": launcher.task_per_rank,
            "mark": launch.mark,
            "command": [*_prefix(job, launch), *launcher.command()],
            "env": environment,
            "python_path": str(PROBE_FOLDER) if launcher.uses_srun else None,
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
            "bind": bind,
            "routes": launch.routes if launcher.uses_srun else [],
            "port": launch.probe_port,
            "rendezvous": launcher.needs_rendezvous(),
        }
    )


def entered_files(job: Job, folder: Path) -> list[Path]:
    """The files that show, where hangs are watched for, that each node has entered its image."""
    watched = job.slurm.container and job.hang_timeout
    return [Path(_entered_file(folder, node)) for node in range(job.run.nodes)] if watched else []


def _entered_file(folder: Path, node: int | str) -> str:
    return f"{folder}/entered-{node}"


def _environment(launcher: Launcher) -> dict[str, str]:
    job, launch = launcher.job, launcher.launch
    defaults = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    meeting_place = {}
    if launcher.uses_srun:  # a job script sets whichever of these it wants
        defaults |= {
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_OFFLINE": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2",
            # Left alone, torchrun gives two ranks one thread each, and a single rank every core.
            "OMP_NUM_THREADS": str(job.threads),
            "MKL_NUM_THREADS": str(job.threads),
        }
        meeting_place = {"MASTER_ADDR": launch.address, "MASTER_PORT": str(launch.port)}
    guard = protection.guard_environment(job, launch.folder)
    settings = probe_settings(job, launch.folder)
    for_the_probe = {
        **{name: value for name, value in guard.items() if name not in job.slurm.env},
        SETTINGS_VARIABLE: settings.to_json() if settings else "",
        ATTEMPT_VARIABLE: str(launch.folder),
        STARTED_VARIABLE: str(launch.started),
        DEADLINE_VARIABLE: str(launch.started + job.resources.time_s),
    }
    return {
        **launcher.environment(),
        **launch.variables,
        **{name: value for name, value in defaults.items() if name not in job.slurm.env},
        # On SLURM the batch script has set slurm.env already, and its set-up may have built on it.
        **(job.slurm.env if launch.allocation.local else {}),
        **{f"HPCBENCH_{name.upper()}": value for name, value in launcher.placeholders.items()},
        **meeting_place,
        **launcher.prepare(for_the_probe),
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


def _mounts(job: Job, launch: Launch) -> list[str]:
    folders = [launch.campaign, job.workdir, job.prepared.model, job.prepared.data, _PACKAGE]
    if job.workload.script:
        folders.append(Path(job.workload.script).parent)
    return list(dict.fromkeys(str(folder) for folder in folders if folder))
