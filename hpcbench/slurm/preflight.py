"""Checks before submitting, for jobs that would wait for ever or fail as soon as they start."""

import re
import shutil
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil

import hpcbench
from hpcbench.errors import SettingError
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


def check_limits(spec: Spec, shapes: Iterable[Resources], limits: Limits) -> None:
    """Raise `SettingError` for a job that the limits rule out."""
    for shape in shapes:
        if exceeded := next(_exceeded_limits(spec.slurm, shape, limits), None):
            raise SettingError(*exceeded)


def waits_for_ever(slurm: Slurm, shape: Resources, reason: str) -> bool:
    """Whether a job that is pending for a limit on a user, account or group exceeds it alone.

    SLURM gives the same reason while other jobs use up the limit. Only then does this ask it.
    """
    if not re.search(r"(Max(GRES|Cpu|Node)Per(User|Account)|Grp(GRES|Cpu|Node))(Limit)?$", reason):
        return False
    return any(
        key.startswith("grid.") for key, _ in _exceeded_limits(slurm, shape, find_limits(slurm))
    )


def check_environment(spec: Spec, folder: Path, *, device: str) -> list[str]:
    """Raise `SettingError` if jobs for the campaign in `folder` cannot work; return warnings."""
    slurm = spec.slurm
    if slurm.needs_account and not slurm.account:
        raise SettingError(
            "slurm.account",
            "this site needs an account; `sacctmgr show user $USER withassoc` lists yours",
        )
    if device == "cuda" and not (slurm.container or slurm.python or spec.workload.command):
        _check_torch()
    if slurm.container:
        image = slurm.container.image
        named = "://" in image or (slurm.container.runtime == "pyxis" and not image.startswith("/"))
        if not named and not Path(image).exists():
            raise SettingError("slurm.container.image", f"there is no file or folder {image}")
    return [*_check_storage(spec, folder), *_billing_warnings(spec), *_setting_warnings(spec)]


def locality(path: Path, mounts: Mapping[Path, str]) -> Locality:
    """Whether other nodes see `path`, given the type of file system at each mount point.

    A local disk is only doubtful: small clusters export the login node's disk to the others.
    """
    mount = next((folder for folder in (path, *path.parents) if folder in mounts), None)
    if mount is None or mounts[mount] not in _IN_MEMORY + _ON_DISK:
        return "shared"
    # A root in memory is a diskless node's image, which the other nodes probably boot too.
    in_memory = mounts[mount] in _IN_MEMORY and mount != mount.parent
    return "local" if in_memory or any(map(path.is_relative_to, _TEMPORARY)) else "doubtful"


def _exceeded_limits(slurm: Slurm, shape: Resources, limits: Limits) -> Iterator[tuple[str, str]]:
    """The key to change and the problem, for each limit that a job is over."""
    where = f"partition {slurm.partition}" if slurm.partition else "the default partition"
    gpus, cpus, memory = shape.gpus_per_node, shape.cpus_per_node, shape.memory_mb or 0
    if (most := limits.max_time_s) is not None and shape.time_s > most:
        asked, limit = (format_duration(timedelta(seconds=time)) for time in (shape.time_s, most))
        what = f"a packed job of {asked}" if slurm.pack else asked
        also = " and change slurm.max_time" if slurm.max_time == timedelta(seconds=most) else ""
        problem = f"{what} is over the limit of {limit} on {where}"
        yield "slurm.time", f"{problem}; shorten it, or {_OTHER_QUEUE}{also}"
    if limits.gpus_per_node == 0:
        remedy = "choose one that has, or set slurm.gpu_request to none"
        yield "slurm.partition", f"{where} has no GPUs; {remedy}"
    if (most := limits.gpus_per_node) is not None and gpus > most:
        yield "slurm.gpus_per_node", f"{gpus} GPUs do not fit a node of {where}; use {most}"
    if (most := limits.max_nodes) is not None and shape.nodes > most:
        also = " and change slurm.max_nodes" if slurm.max_nodes == most else ""
        problem = (
            f"{shape.gpus} GPUs take {shape.nodes} nodes, and a job on {where} may have {most}"
        )
        yield "grid.gpus", f"{problem}; use at most {most * gpus}, or {_OTHER_QUEUE}{also}"
    if (most := limits.cpus_per_node) is not None and cpus > most:
        problem = f"a job needs {cpus} CPUs on a node, and those of {where} have {most}"
        yield "grid.cpus_per_gpu", f"{problem}; use at most {most // max(1, gpus)}"
    allows = f"on {where}, your QOS or account allows"
    if (most := limits.max_gpus) is not None and (held := slurm.held_gpus(shape.gpus)) > most:
        whole = f" holds {held} on whole nodes" if held > shape.gpus else " would never start"
        problem = f"a job of {counted(shape.gpus, 'GPU')}{whole}: {allows} {most}"
        yield "grid.gpus", f"{problem}; use no more, or {_OTHER_QUEUE}"
    if (most := limits.max_cpus) is not None and cpus * shape.nodes > most:
        problem = f"a job of {cpus * shape.nodes} CPUs would never start: {allows} {most}"
        remedy = (
            f"use at most {most // shape.gpus} with {shape.gpus} GPUs"
            if most >= shape.gpus
            else "use fewer GPUs"
        )
        yield "grid.cpus_per_gpu", f"{problem}; {remedy}, or {_OTHER_QUEUE}"
    if (most := limits.mem_per_node_mb) is not None and memory > most:
        key = "slurm.mem" if slurm.mem else "slurm.mem_per_gpu"
        problem = f"a job needs {format_memory(memory)} on a node, and those of {where} have"
        yield key, f"{problem} {format_memory(most)}; ask for less"


def _billing_warnings(spec: Spec) -> Iterator[str]:
    slurm = spec.slurm
    share = (slurm.cpus_per_node or 0) // slurm.gpus_per_node
    if 0 < share < max(spec.grid.cpus_per_gpu) and not (
        slurm.whole_nodes or slurm.billing.charges_extra_cores
    ):
        yield (
            f"grid.cpus_per_gpu exceeds a GPU's share of {share} CPUs; many sites charge such a "
            "job for more GPUs than it uses, which the cost shown does not count. If yours does, "
            "set slurm.billing.extra_cores"
        )


def _setting_warnings(spec: Spec) -> Iterator[str]:
    """Of settings that will have no effect."""
    slurm = spec.slurm
    if slurm.memory_request == "none" and (slurm.mem or slurm.mem_per_gpu):
        key = "slurm.mem" if slurm.mem else "slurm.mem_per_gpu"
        yield f"{key} is left out, since this site takes no memory request"
    loaded = next(
        (name for name in slurm.modules if re.search("(?i)torch|python|conda", name)), None
    )
    if loaded and not (slurm.python or slurm.container or spec.workload.command):
        yield (
            f"slurm.modules loads {loaded}, but the ranks run {sys.executable}; to use the "
            "module's Python, add --set slurm.python=python"
        )


def _check_torch() -> None:
    """Refuse a CPU-only torch. This reads its version.py: importing torch takes seconds."""
    found = find_spec("torch")
    path = Path(found.origin).with_name("version.py") if found and found.origin else None
    record = path.read_text(encoding="utf-8") if path and path.is_file() else ""
    toolkits = re.findall(r"^(?:cuda|hip)\b[^=\n]*= *(\S+)", record, flags=re.MULTILINE)
    if set(toolkits) == {"None"}:
        raise SettingError(
            "workload.device",
            f"the jobs need a GPU, and the torch of {sys.executable} is built for CPUs only; "
            "install a CUDA or ROCm build, name another Python in slurm.python, or set "
            "workload.device to cpu",
        )


def _check_storage(spec: Spec, folder: Path) -> list[str]:
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    shared = [Path(path).resolve() for path in spec.slurm.shared_paths]
    suspects = [
        (key, what, path, found)
        for key, what, given in _needed_on_nodes(spec, folder)
        if not any(map((path := given.resolve()).is_relative_to, shared))
        and (found := locality(path, mounts)) != "shared"
    ]
    # Away from the cluster, this machine's disks say nothing of where the files will be.
    if not suspects or not shutil.which("sinfo"):
        return []
    scope = f"--partition={spec.slurm.partition}" if spec.slurm.partition else "--all"
    with on_cluster(spec.slurm.cluster):
        names = try_query("sinfo", "--noheader", "--Node", scope, "--format=%n").split()
    hosts = {name.partition(".")[0] for name in names}
    if hosts and hosts <= {"localhost", socket.gethostname().partition(".")[0]}:
        return []
    way_out = "if every node does see it, list it in slurm.shared_paths"
    for key, what, path, found in suspects:
        if found == "local" and hosts:
            raise SettingError(
                key,
                f"{what}, {path}, is on this node's own storage, which compute nodes do not see; "
                f"put it on a shared file system, or, {way_out}",
            )
    listed = "".join(f"\n  {what}, {path}" for _, what, path, _ in suspects)
    return [f"compute nodes may not see what is on this node's own disk; {way_out}:{listed}"]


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
    if not container and slurm.python and slurm.python.startswith("/"):
        yield "slurm.python", "the ranks' Python", Path(slurm.python).parent
    if not (container and container.runtime == "pyxis"):
        environment, package = Path(sys.prefix), Path(hpcbench.__file__).parent
        if sys.prefix != "/usr":  # the system's Python is installed on every node
            yield "slurm", "hpcbench's Python environment", environment
        if not package.is_relative_to(environment):
            yield "slurm", "hpcbench itself", package
    yield "slurm", "the working directory", Path.cwd()
