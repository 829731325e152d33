"""Checks before submitting, for jobs that would wait for ever or fail as soon as they start."""

import re
import shutil
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Literal

import psutil

import hpcbench
from hpcbench.errors import SettingError
from hpcbench.findings import Finding
from hpcbench.slurm import job_python
from hpcbench.slurm.client import on_cluster, try_query
from hpcbench.slurm.limits import Limits, find_limits
from hpcbench.spec import Spec
from hpcbench.spec.slurm import Slurm
from hpcbench.store.job import Resources
from hpcbench.text import counted
from hpcbench.units import format_duration, format_memory

Locality = Literal["shared", "doubtful", "local"]

_IN_MEMORY = ("tmpfs", "ramfs")
_ON_DISK = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "rootfs")
_OTHER_QUEUE = "choose another partition or QOS"
_TEMPORARY = ("/tmp", "/var/tmp")
_SHARED_LIMIT = re.compile(r"(Max(GRES|Cpu|Node)Per(User|Account)|Grp(GRES|Cpu|Node))(Limit)?$")
"""SLURM's reasons for a limit that several jobs count against."""


def check_limits(spec: Spec, shapes: Iterable[Resources], limits: Limits) -> None:
    """Raise `SettingError` for a job that the limits rule out."""
    for shape in shapes:
        for key, problem in _exceeded_limits(spec.slurm, shape, limits):
            raise SettingError(key, problem)


def waits_for_ever(slurm: Slurm, shape: Resources, reason: str) -> bool:
    """Whether a job that is pending for a limit on a user, account or group exceeds it alone.

    SLURM gives the same reason while other jobs use up the limit. Only then does this ask it.
    """
    if not _SHARED_LIMIT.search(reason):
        return False
    exceeded = _exceeded_limits(slurm, shape, find_limits(slurm))
    return any(key.startswith("grid.") for key, _ in exceeded)


def check_environment(spec: Spec, folder: Path, *, device: str) -> list[Finding]:
    """Raise `SettingError` if jobs for the campaign in `folder` cannot work; return warnings."""
    slurm = spec.slurm
    if slurm.needs_account and not slurm.account:
        raise SettingError(
            "slurm.account",
            "this site needs an account; `sacctmgr show user $USER withassoc` lists yours",
        )
    if spec.workload.sbatch and ":" in str(folder):
        raise SettingError("--out", f"PYTHONPATH cannot hold the colon in {folder}; choose another")
    warnings = _check_python(spec, device)
    if slurm.container:
        image = slurm.container.image
        is_pyxis_name = slurm.container.runtime == "pyxis" and not image.startswith("/")
        is_in_a_registry = "://" in image or is_pyxis_name
        if not is_in_a_registry and not Path(image).exists():
            raise SettingError("slurm.container.image", f"there is no file or folder {image}")
    warnings += _check_storage(spec, folder)
    return [*warnings, *_billing_warnings(spec), *_setting_warnings(spec)]


def locality(path: Path, mounts: Mapping[Path, str]) -> Locality:
    """Whether other nodes see `path`, given the type of file system at each mount point.

    A local disk is only doubtful: small clusters export the login node's disk to the others.
    """
    mount = next((folder for folder in (path, *path.parents) if folder in mounts), None)
    if mount is None or mounts[mount] not in _IN_MEMORY + _ON_DISK:
        return "shared"
    # A root in memory is a diskless node's image, which the other nodes probably boot too.
    in_memory = mounts[mount] in _IN_MEMORY and mount != mount.parent
    is_temporary = any(path.is_relative_to(folder) for folder in _TEMPORARY)
    return "local" if in_memory or is_temporary else "doubtful"


def _exceeded_limits(slurm: Slurm, shape: Resources, limits: Limits) -> Iterator[tuple[str, str]]:
    """The key to change and the problem, for each limit that a job is over."""
    where = f"partition {slurm.partition}" if slurm.partition else "the default partition"
    yield from _over_time(slurm, shape, limits, where)
    yield from _over_node_shape(slurm, shape, limits, where)
    yield from _over_job_totals(slurm, shape, limits, where)
    yield from _over_memory(slurm, shape, limits, where)


def _over_time(
    slurm: Slurm, shape: Resources, limits: Limits, where: str
) -> Iterator[tuple[str, str]]:
    if limits.max_time_s is None or shape.time_s <= limits.max_time_s:
        return
    limit = timedelta(seconds=limits.max_time_s)
    asked = format_duration(timedelta(seconds=shape.time_s))
    if slurm.pack:
        asked = f"a packed job of {asked}"
    remedy = f"shorten it, or {_OTHER_QUEUE}"
    if slurm.max_time == limit:
        remedy += " and change slurm.max_time"
    problem = f"{asked} is over the limit of {format_duration(limit)} on {where}"
    yield "slurm.time", f"{problem}; {remedy}"


def _over_node_shape(
    slurm: Slurm, shape: Resources, limits: Limits, where: str
) -> Iterator[tuple[str, str]]:
    """The number of nodes, and the GPUs and CPUs of each."""
    gpus, cpus = shape.gpus_per_node, shape.cpus_per_node
    most = limits.gpus_per_node
    if most == 0:
        remedy = "choose one that has, or set slurm.gpu_request to none"
        yield "slurm.partition", f"{where} has no GPUs; {remedy}"
    if most is not None and gpus > most:
        yield "slurm.gpus_per_node", f"{gpus} GPUs do not fit a node of {where}; use {most}"

    most = limits.max_nodes
    if most is not None and shape.nodes > most:
        problem = (
            f"{shape.gpus} GPUs take {shape.nodes} nodes, and a job on {where} may have {most}"
        )
        remedy = f"use at most {most * gpus}, or {_OTHER_QUEUE}"
        if slurm.max_nodes == most:
            remedy += " and change slurm.max_nodes"
        yield "grid.gpus", f"{problem}; {remedy}"

    most = limits.cpus_per_node
    if most is not None and cpus > most:
        problem = f"a job needs {cpus} CPUs on a node, and those of {where} have {most}"
        yield "grid.cpus_per_gpu", f"{problem}; use at most {most // max(1, gpus)}"


def _over_job_totals(
    slurm: Slurm, shape: Resources, limits: Limits, where: str
) -> Iterator[tuple[str, str]]:
    """The GPUs and CPUs of all of its nodes together."""
    allows = f"on {where}, your QOS or account allows"
    held_gpus = slurm.held_gpus(shape.gpus)
    most = limits.max_gpus
    if most is not None and held_gpus > most:
        job = f"a job of {counted(shape.gpus, 'GPU')}"
        if held_gpus > shape.gpus:
            problem = f"{job} holds {held_gpus} on whole nodes: {allows} {most}"
        else:
            problem = f"{job} would never start: {allows} {most}"
        yield "grid.gpus", f"{problem}; use no more, or {_OTHER_QUEUE}"

    cpus = shape.cpus_per_node * shape.nodes
    most = limits.max_cpus
    if most is not None and cpus > most:
        problem = f"a job of {cpus} CPUs would never start: {allows} {most}"
        if most >= shape.gpus:
            remedy = f"use at most {most // shape.gpus} with {shape.gpus} GPUs"
        else:
            remedy = "use fewer GPUs"
        yield "grid.cpus_per_gpu", f"{problem}; {remedy}, or {_OTHER_QUEUE}"


def _over_memory(
    slurm: Slurm, shape: Resources, limits: Limits, where: str
) -> Iterator[tuple[str, str]]:
    memory_mb = shape.memory_mb or 0
    most = limits.mem_per_node_mb
    if most is not None and memory_mb > most:
        problem = f"a job needs {format_memory(memory_mb)} on a node, and those of {where} have"
        yield _memory_key(slurm), f"{problem} {format_memory(most)}; ask for less"


def _memory_key(slurm: Slurm) -> str:
    return "slurm.mem" if slurm.mem else "slurm.mem_per_gpu"


def _billing_warnings(spec: Spec) -> Iterator[Finding]:
    slurm = spec.slurm
    share = (slurm.cpus_per_node or 0) // slurm.gpus_per_node
    bill_counts_them = slurm.whole_nodes or slurm.billing.charges_extra_cores
    if 0 < share < max(spec.grid.cpus_per_gpu) and not bill_counts_them:
        yield Finding(
            "extra-cores",
            f"grid.cpus_per_gpu exceeds a GPU's share of {share} CPUs; many sites charge such a "
            "job for more GPUs than it uses, which the cost shown does not count",
            "if yours does, set slurm.billing.extra_cores",
        )


def _setting_warnings(spec: Spec) -> Iterator[Finding]:
    """Of settings that will have no effect."""
    slurm = spec.slurm
    if slurm.memory_request == "none" and (slurm.mem or slurm.mem_per_gpu):
        message = f"{_memory_key(slurm)} is left out, since this site takes no memory request"
        yield Finding("unused-setting", message)
    with_a_python = [name for name in slurm.modules if re.search("(?i)torch|python|conda", name)]
    if with_a_python and job_python.runs_hpcbenchs_python(spec):
        yield Finding(
            "unused-setting",
            f"slurm.modules loads {with_a_python[0]}, but the ranks run {sys.executable}",
            "to use the module's Python, add --set slurm.python=python",
        )


def _check_python(spec: Spec, device: str) -> list[Finding]:
    """Refuse a Python that cannot run the ranks, if it is certain to start on nodes as here."""
    slurm = spec.slurm
    if job_python.runs_hpcbenchs_python(spec):
        job_python.check_hpcbenchs_python(device)
        return []
    set_up_may_change_it = slurm.modules or slurm.setup or slurm.launcher or slurm.option("export")
    python = _named_python(spec)
    if python and not python.startswith("/"):
        # Another one may well come first on the job's PATH.
        python = None if set_up_may_change_it else shutil.which(python, path=slurm.env.get("PATH"))
    if python is None:
        return []
    try:
        job_python.check_named_python(spec, python, device)
    except SettingError as error:
        if not set_up_may_change_it and _is_the_same_on_nodes(slurm, Path(python).parent):
            raise
        # A module often brings torch, but seldom all that a built-in workload needs.
        if spec.workload.built_in:
            message = f"the jobs will fail unless their Python differs from the one here: {error}"
            return [Finding("job-python", message)]
    return []


def _named_python(spec: Spec) -> str | None:
    """`slurm.python`, if the ranks run it outside any image."""
    if spec.slurm.container or spec.workload.brings_its_python:
        return None
    return spec.slurm.python


def _is_the_same_on_nodes(slurm: Slurm, folder: Path) -> bool:
    if _locality_for(slurm, folder.resolve(), _mounts()) == "shared":
        return True
    return _is_only_this_machine(_compute_hosts(slurm))


def _check_storage(spec: Spec, folder: Path) -> list[Finding]:
    """Refuse a path that the compute nodes do not see, and warn of those that they may not."""
    mounts = _mounts()
    suspects = []
    for key, what, path in _needed_on_nodes(spec, folder):
        real_path = path.resolve()
        found = _locality_for(spec.slurm, real_path, mounts)
        if found != "shared":
            suspects.append((key, f"{what}, {real_path}", found))
    # Away from the cluster, this machine's disks say nothing of where the files will be.
    if not suspects or not shutil.which("sinfo"):
        return []
    hosts = _compute_hosts(spec.slurm)
    if _is_only_this_machine(hosts):
        return []
    way_out = "if every node does see it, list it in slurm.shared_paths"
    for key, described, found in suspects:
        if found == "local" and hosts:
            raise SettingError(
                key,
                f"{described}, is on this node's own storage, which compute nodes do not see; "
                f"put it on a shared file system, or, {way_out}",
            )
    listed = "".join(f"\n  {described}" for _, described, _ in suspects)
    message = "compute nodes may not see what is on this node's own disk"
    return [Finding("local-disk", message, f"{way_out}:{listed}")]


def _mounts() -> dict[Path, str]:
    return {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}


def _locality_for(slurm: Slurm, path: Path, mounts: Mapping[Path, str]) -> Locality:
    """As `locality`, but taking the user's word in `slurm.shared_paths`."""
    if any(path.is_relative_to(Path(shared).resolve()) for shared in slurm.shared_paths):
        return "shared"
    return locality(path, mounts)


def _compute_hosts(slurm: Slurm) -> set[str]:
    """The short host names of the nodes that jobs may run on; none if SLURM does not answer."""
    scope = f"--partition={slurm.partition}" if slurm.partition else "--all"
    with on_cluster(slurm.cluster):
        names = try_query("sinfo", "--noheader", "--Node", scope, "--format=%n").split()
    return {name.partition(".")[0] for name in names}


def _is_only_this_machine(hosts: set[str]) -> bool:
    return bool(hosts) and hosts <= {"localhost", socket.gethostname().partition(".")[0]}


def _needed_on_nodes(spec: Spec, folder: Path) -> Iterator[tuple[str, str, Path]]:
    """Each path that a job reads: the key to blame, what it is, and where."""
    slurm, workload = spec.slurm, spec.workload
    yield "--out", "the campaign folder", folder
    if workload.built_in:
        yield "cache", "the cache", spec.cache_folder
    if workload.script:
        yield "workload.script", "the script", Path(workload.script)
    container = slurm.container
    if container and container.image.startswith("/"):
        yield "slurm.container.image", "the image", Path(container.image)
    python = _named_python(spec)
    if python and python.startswith("/"):
        yield "slurm.python", "the ranks' Python", Path(python).parent
    # Whichever Python the ranks run, hpcbench's own starts them, and they load the probe from
    # hpcbench's package folder.
    environment, package = Path(sys.prefix), Path(hpcbench.__file__).parent
    is_on_every_node = sys.prefix == "/usr"  # the system's Python
    if not is_on_every_node:
        yield "slurm", "hpcbench's Python environment", environment
    if not package.is_relative_to(environment):
        yield "slurm", "hpcbench's package folder", package
    yield "slurm", "the working directory", Path.cwd()
