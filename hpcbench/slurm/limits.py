"""The most that one job may ask for, from the spec and the live cluster."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from hpcbench.slurm.survey import (
    TRES_LIMITS,
    Association,
    LimitRecord,
    Partition,
    Qos,
    Survey,
    take_survey,
)
from hpcbench.spec.slurm import Slurm

_OF_A_NODE = "MaxTRESPerNode"
_OF_A_WHOLE_JOB = tuple(kind for kind in TRES_LIMITS if kind != _OF_A_NODE)


@dataclass(frozen=True)
class Limits:
    """None where there is no limit, or none is known."""

    max_time_s: int | None = None
    max_nodes: int | None = None
    cpus_per_node: int | None = None
    gpus_per_node: int | None = None
    mem_per_node_mb: int | None = None
    max_array_size: int | None = None
    """The most elements that an array may have; 0 if arrays are disabled."""
    max_gpus: int | None = None
    max_cpus: int | None = None
    """Over all of a job's nodes. A limit on a user, an account or a group binds one job too."""


@dataclass(frozen=True)
class _AccountingRules:
    """The QOS, association and accounts that limit one job."""

    job_qos: Qos
    records: Sequence[LimitRecord] = ()
    """Each QOS and then the association, in SLURM's order."""
    accounts: Sequence[LimitRecord] = ()
    """The job's account, and those above it."""

    @property
    def max_time_s(self) -> int | None:
        """The first record to set one decides."""
        for record in self.records:
            if record.max_time_s is not None:
                return record.max_time_s
        return None

    def per_job(self, *resources: str) -> int | None:
        return _tightest(self._limit(kind, name) for kind in _OF_A_WHOLE_JOB for name in resources)

    def per_node(self, *resources: str) -> int | None:
        return _tightest(self._limit(_OF_A_NODE, name) for name in resources)

    def _limit(self, kind: str, resource: str) -> int | None:
        """The first QOS to set it decides. If none does, the association and each account bind."""
        amounts = []
        for record in (*self.records, *self.accounts):
            amount = record.tres.get(kind, {}).get(resource)
            if amount is not None and isinstance(record, Qos):
                return amount
            amounts.append(amount)
        return _tightest(amounts)


def find_limits(slurm: Slurm) -> Limits:
    return limits_from(slurm, take_survey(slurm.cluster))


def limits_from(slurm: Slurm, survey: Survey) -> Limits:
    """The tighter of the spec's limits and the cluster's."""
    stated = Limits(
        max_time_s=int(slurm.max_time.total_seconds()) if slurm.max_time else None,
        max_nodes=slurm.max_nodes,
        cpus_per_node=slurm.cpus_per_node,
        gpus_per_node=slurm.gpus_per_node,
        mem_per_node_mb=slurm.mem_per_node,
        max_array_size=_array_size(survey.config),
    )
    offers = [partition_limits(slurm, survey, each) for each in partitions_for(slurm, survey)]
    live = astuple(_most_generous(offers))  # a job needs only one of its partitions to take it
    return Limits(*(_tightest(pair) for pair in zip(astuple(stated), live, strict=True)))


def partition_limits(slurm: Slurm, survey: Survey, partition: Partition) -> Limits:
    """What the cluster allows on one partition.

    A site's plugin may give a job any of the user's accounts and QOS that the spec leaves open.
    """
    choices = []
    if _routes_jobs(survey) and not slurm.qos:
        qos_is_checked = "qos" in survey.config.get("AccountingStorageEnforce", "")
        for association in survey.associations:
            if slurm.account and slurm.account.lower() != association.account:
                continue
            for qos in association.qos if qos_is_checked else survey.qos:
                choice = {"account": association.account, "qos": qos}
                choices.append(slurm.model_copy(update=choice))
    return _most_generous([_limits_under(each, survey, partition) for each in choices or [slurm]])


def _limits_under(slurm: Slurm, survey: Survey, partition: Partition) -> Limits:
    """What the partition allows a job with the account and QOS in `slurm`."""
    rules = _accounting_rules(slurm, survey, partition)
    groups = partition.groups

    times = [rules.max_time_s]
    if "PartitionTimeLimit" not in rules.job_qos.flags:
        times.append(partition.limit("MaxTime"))

    # SLURM's limits count hyperthreads, and a job that asks for a core is given all of its threads.
    threads = 1
    node_cpus = [group.cpus for group in groups]
    if slurm.counts_cores:
        threads = min((group.threads for group in groups), default=1)
        node_cpus = [group.cpus // group.threads for group in groups]
    allowed_on_a_node = _tightest([partition.limit("MaxCPUsPerNode"), rules.per_node("cpu")])

    gpus_per_node = max_gpus = None
    if slurm.gpu_request != "none":
        names = _gpu_resources(slurm, partition)
        largest_node = _loosest(group.gpu_count for group in groups)
        gpus_per_node = _tightest([largest_node, rules.per_node(*names)])
        max_gpus = rules.per_job(*names)

    return Limits(
        max_time_s=_tightest(times),
        max_nodes=_max_nodes(slurm, survey, partition, rules),
        cpus_per_node=_tightest([_loosest(node_cpus), _divided(allowed_on_a_node, threads)]),
        gpus_per_node=gpus_per_node,
        mem_per_node_mb=_loosest(group.memory_mb for group in groups),
        max_gpus=max_gpus,
        max_cpus=_divided(rules.per_job("cpu"), threads),
    )


def _max_nodes(
    slurm: Slurm, survey: Survey, partition: Partition, rules: _AccountingRules
) -> int | None:
    limits = [rules.per_job("node")]
    if "PartitionMaxNodes" not in rules.job_qos.flags:
        limits.append(partition.limit("MaxNodes"))
    node_count = sum(group.count for group in partition.groups)
    if node_count:
        limits.append(node_count)
    job_cpus = rules.per_job("cpu")
    if job_cpus and (slurm.whole_nodes or gives_whole_nodes(survey, partition)):
        # All the CPUs of a whole node count against the limit, used or not.
        limits.append(_loosest(job_cpus // max(1, group.cpus) for group in partition.groups))
    return _tightest(limits)


def _gpu_resources(slurm: Slurm, partition: Partition) -> list[str]:
    """The names under which SLURM limits a job's GPUs. Their type counts where it is certain."""
    if slurm.gpu_type:
        types = {slurm.gpu_type}
    else:
        types = {name for group in partition.groups for name in group.gpus}
    if len(types) == 1:
        return ["gres/gpu", f"gres/gpu:{types.pop()}"]
    return ["gres/gpu"]


def gives_whole_nodes(survey: Survey, partition: Partition) -> bool:
    """Whether every job gets whole nodes. Releases of SLURM differ in how they say so."""
    settings = partition.settings
    return (
        settings.get("OverSubscribe") == "EXCLUSIVE"
        or settings.get("Exclusive") in ("NODE", "TOPO")
        or settings.get("ExclusiveTopo") == "YES"
        or survey.config.get("SelectType") == "select/linear"
    )


def with_live_billing(slurm: Slurm, survey: Survey) -> Slurm:
    """`slurm`, with what the cluster shows of its billing and the spec does not say."""
    partitions = partitions_for(slurm, survey)
    billing = slurm.billing
    found: dict[str, object] = {}
    exclusive = partitions and all(gives_whole_nodes(survey, each) for each in partitions)
    if exclusive and "whole_nodes" not in billing.model_fields_set:
        found["whole_nodes"] = True

    # A whole node is charged for all of its GPUs, even if the spec uses fewer on each.
    pays_whole_nodes = "whole_nodes" in found or slurm.whole_nodes
    if pays_whole_nodes and slurm.gpu_request != "none" and not billing.gpus_per_node:
        sizes = {group.gpu_count for each in partitions for group in each.groups} - {0}
        if len(sizes) == 1 and sizes != {slurm.gpus_per_node}:
            found["gpus_per_node"] = sizes.pop()
    return slurm.model_copy(update={"billing": billing.model_copy(update=found)})


def association_for(account: str | None, survey: Survey, partition: str) -> Association | None:
    """The association that a job gets: the one for its partition, before the general one."""
    name = (account or survey.default_account or "").lower()
    own = {each.partition: each for each in survey.associations if each.account == name}
    return own.get(partition) or own.get(None)


def default_qos(association: Association) -> str:
    """The QOS that SLURM gives a job that names none."""
    allowed = association.qos
    return association.default_qos or (allowed[0] if len(allowed) == 1 else "normal")


def partitions_for(slurm: Slurm, survey: Survey) -> list[Partition]:
    """Those that the jobs may run on."""
    known = survey.partitions
    if slurm.partition:
        return [known[name] for name in slurm.partition.split(",") if name in known]
    return [each for each in known.values() if each.default or _routes_jobs(survey)]


def _routes_jobs(survey: Survey) -> bool:
    """Whether a site plugin may choose the partition and QOS of a job that names none."""
    plugins = (survey.config.get(key, "(null)") for key in ("JobSubmitPlugins", "CliFilterPlugins"))
    return any(name != "(null)" for name in plugins)


def _accounting_rules(slurm: Slurm, survey: Survey, partition: Partition) -> _AccountingRules:
    """The order is SLURM's: https://slurm.schedmd.com/resource_limits.html#hierarchy"""
    association = association_for(slurm.account, survey, partition.name)
    name = slurm.qos or (default_qos(association) if association else "")
    job_qos = survey.qos.get(name.lower(), Qos())
    enforced = re.search("limits|safe|all", survey.config.get("AccountingStorageEnforce", ""))
    if not enforced or (_routes_jobs(survey) and not slurm.qos):
        return _AccountingRules(job_qos)
    partition_qos = survey.qos.get(partition.settings.get("QoS", ""), Qos())
    records: list[LimitRecord] = [partition_qos, job_qos]
    if "OverPartQOS" in job_qos.flags:
        records.reverse()
    accounts: dict[str, LimitRecord] = {}
    if association:
        records.append(association)
        name = association.account
        while name in survey.accounts and name not in accounts:
            accounts[name] = survey.accounts[name]
            name = survey.accounts[name].parent
    return _AccountingRules(job_qos, records, list(accounts.values()))


def _array_size(config: dict[str, str]) -> int | None:
    indices = re.match(r"\d+", config.get("MaxArraySize", ""))
    elements = re.search(r"(?<=max_array_tasks=)\d+", config.get("SchedulerParameters", ""))
    return _tightest(int(match[0]) for match in (indices, elements) if match)


def _most_generous(offers: list[Limits]) -> Limits:
    """Each limit at its loosest among the offers."""
    by_field = zip(*(astuple(offer) for offer in offers), strict=True)
    return Limits(*(_loosest(values) for values in by_field))


def _divided(limit: int | None, divisor: int) -> int | None:
    return None if limit is None else limit // divisor


def _tightest(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _loosest(limits: Iterable[int | None]) -> int | None:
    values = list(limits)
    if None in values:  # no limit is the loosest of all
        return None
    return max((value or 0 for value in values), default=None)
