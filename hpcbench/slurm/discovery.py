"""The `slurm` keys that suit the live cluster, for `init` to write."""

import re
from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta
from typing import Any

from hpcbench.slurm.client import on_cluster, try_query
from hpcbench.slurm.limits import association_for, default_qos, gives_whole_nodes, partition_limits
from hpcbench.slurm.survey import NodeGroup, Partition, Survey, settings_in
from hpcbench.spec.slurm import Slurm
from hpcbench.units import format_duration, format_memory

_HOST_MEMORY_MB = 8 * 1024
"""What a rank of the starter spec may need, with its loader workers."""

_SPECIAL_PURPOSE = re.compile(r"debug|dbg|dev|test|interactive|preempt|scavenge|vis|viz|jupyter")
_MIG_SLICE = re.compile(r"(?<![a-z0-9])(\dg[._-]?\d+gb?|mig)", re.IGNORECASE)
"""As in `a100_1g.5gb`. NCCL cannot join slices, and a slice's speed is not its GPU's."""


def discover(given: Slurm, survey: Survey) -> dict[str, Any]:
    """Keys for the best partition that fits what is `given`; none if the cluster offers none."""
    # The empty name gets a user whose groups have no names into a partition that is open to all.
    unix_groups = ["", *try_query("id", "-Gn").split()]
    choice = choose(given, survey, unix_groups)
    if choice is None:
        return {}
    slurm, partition = choice
    with on_cluster(slurm.cluster):
        group = _usable(main_group(partition, slurm.gpu_type))
    return describe(slurm, survey, partition, group)


def choose(
    given: Slurm, survey: Survey, unix_groups: Collection[str]
) -> tuple[Slurm, Partition] | None:
    """A partition that is open to the user, and `given` with the account and QOS that it takes."""
    for partition in sorted(survey.partitions.values(), key=_preference, reverse=True):
        if given.partition:
            eligible = partition.name == given.partition.partition(",")[0]
        else:
            is_up = partition.settings.get("State", "UP") == "UP"
            eligible = is_up and any(partition.admits("Groups", name) for name in unix_groups)
        if not (eligible and partition.groups):
            continue
        access = _access(given, survey, partition)
        if access is not None:
            update = {"partition": given.partition or partition.name, **access}
            return given.model_copy(update=update), partition
    return None


def main_group(partition: Partition, gpu_type: str | None) -> NodeGroup:
    """The shape of node that holds the most of the partition's GPUs. MIG slices come last."""
    return max(
        partition.groups,
        key=lambda group: (
            gpu_type in group.gpus,
            _whole_gpus(group),
            group.count * group.gpu_count,
            group.count,
        ),
    )


def describe(
    slurm: Slurm, survey: Survey, partition: Partition, group: NodeGroup
) -> dict[str, Any]:
    """The keys for jobs on one shape of node in a partition."""
    gpu_type = slurm.gpu_type or _main_gpu_type(group)
    gpus = group.gpus.get(gpu_type, 0)
    physical_cores = _counts_physical_cores(slurm, group)
    cpus = group.cpus // group.threads if physical_cores else group.cpus
    whole_nodes = gives_whole_nodes(survey, partition)

    # Only nodes with as many of these GPUs can take the jobs, so only they set the limits.
    alike = tuple(each for each in partition.groups if each.gpus.get(gpu_type, 0) >= gpus)
    chosen = {"physical_cores": physical_cores, "gpu_type": gpu_type or None}
    slurm = slurm.model_copy(update=chosen)
    limits = partition_limits(slurm, survey, replace(partition, groups=alike))

    keys = slurm.model_dump(include={"account", "partition", "qos"})
    if not whole_nodes:
        keys["mem_per_gpu"] = _memory(survey, partition, group, gpus)
    if not gpus:
        keys["gpu_request"] = "none"
    # A series needs one kind of GPU, and some sites refuse a request that names their only kind.
    if len({name for each in partition.groups for name in each.gpus}) > 1:
        keys["gpu_type"] = gpu_type
    keys["gpu_name"] = gpu_type
    if gpus:
        keys["gpus_per_node"] = min(gpus, limits.gpus_per_node or gpus)
    else:  # CPU ranks, with at least a CPU each
        keys["gpus_per_node"] = min(slurm.gpus_per_node, cpus)
    keys["cpus_per_node"] = min(cpus, limits.cpus_per_node or cpus)
    keys["physical_cores"] = physical_cores
    if group.memory_mb > 1:  # SLURM gives 1 for a node whose memory is not configured
        keys["mem_per_node"] = format_memory(group.memory_mb)
    if limits.max_time_s:
        keys["max_time"] = format_duration(timedelta(seconds=limits.max_time_s))
    keys["max_nodes"] = limits.max_nodes
    if whole_nodes:
        keys["billing"] = {"whole_nodes": True}
    return {key: value for key, value in keys.items() if value}


def accounts_of(survey: Survey) -> list[str]:
    """The user's accounts, the default one first."""
    names = {association.account for association in survey.associations}
    return sorted(names, key=lambda name: (name != survey.default_account, name))


def is_mig_slice(gpu_type: str | None) -> bool:
    return bool(_MIG_SLICE.search(gpu_type or ""))


def _main_gpu_type(group: NodeGroup) -> str:
    """The type that a node has most of. MIG slices come last."""
    return max(group.gpus, key=lambda name: (not is_mig_slice(name), group.gpus[name]), default="")


def _counts_physical_cores(slurm: Slurm, group: NodeGroup) -> bool:
    """As the user chose, or else wherever SLURM's CPUs are hyperthreads."""
    if "physical_cores" in slurm.model_fields_set or slurm.option("hint"):
        return slurm.counts_cores
    return group.threads > 1


def _whole_gpus(group: NodeGroup) -> int:
    return group.count * sum(n for name, n in group.gpus.items() if not is_mig_slice(name))


def _preference(partition: Partition) -> tuple[int, ...]:
    gpus = sum(map(_whole_gpus, partition.groups))
    any_gpus = any(group.gpus for group in partition.groups)
    shown = partition.settings.get("Hidden") != "YES"
    return (
        gpus > 0,
        any_gpus,
        shown,
        not _SPECIAL_PURPOSE.search(partition.name),
        partition.default,
        gpus,
    )


def _access(given: Slurm, survey: Survey, partition: Partition) -> dict[str, str] | None:
    """The account, and a QOS if the default will not do, that the partition admits."""
    if not survey.associations:
        return {}
    for account in [given.account] if given.account else accounts_of(survey):
        association = association_for(account, survey, partition.name)
        if association is None or not partition.admits("Accounts", account):
            continue
        default = default_qos(association)
        usable = [name for name in association.qos or [default] if partition.admits("Qos", name)]
        if given.qos or default in usable:
            return {"account": account}
        if usable:
            ordinary = min(usable, key=lambda name: bool(_SPECIAL_PURPOSE.search(name)))
            return {"account": account, "qos": ordinary}
    # SLURM also admits an account through its parents, which the survey does not know.
    return {} if given.partition else None


def _memory(survey: Survey, partition: Partition, group: NodeGroup, gpus: int) -> str | None:
    """A request per GPU, only where SLURM's default is too little for a rank with two CPUs."""
    if "MEMORY" not in survey.config.get("SelectTypeParameters", "").upper():
        return None
    wanted_mb = min(_HOST_MEMORY_MB, group.memory_mb // (gpus or 4))
    units_per_rank = {"DefMemPerGPU": 1, "DefMemPerCPU": 2, "DefMemPerNode": 1 / max(1, gpus)}
    for settings in (partition.settings, survey.config):  # the partition's default comes first
        for key, units in units_per_rank.items():
            if settings.get(key, "").isdecimal():
                default_mb = int(settings[key]) * units
                return format_memory(wanted_mb) if default_mb < wanted_mb else None
    return None


def _usable(group: NodeGroup) -> NodeGroup:
    """Without the cores and memory that a node keeps for its system, which sinfo counts."""
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", group.names).partition(",")[0]
    node = settings_in(try_query("scontrol", "--oneliner", "show", "node", first_node))
    if node.get("CPUEfctv", "").isdecimal():
        group = replace(group, cpus=int(node["CPUEfctv"]))
    if node.get("MemSpecLimit", "").isdecimal():
        group = replace(group, memory_mb=group.memory_mb - int(node["MemSpecLimit"]))
    return group
