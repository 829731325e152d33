"""The live cluster's configuration: its partitions, nodes, qualities of service and accounts.

A query that fails leaves its part of the survey empty, and is not an error.
"""

import getpass
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

from hpcbench.slurm.client import on_cluster, try_query
from hpcbench.units import parse_clock

TRES_LIMITS = ("GrpTRES", "MaxTRESPerJob", "MaxTRESPerNode", "MaxTRESPerUser", "MaxTRESPerAccount")
"""Those of a QOS. An association has the first three."""

_MULTIPLES = {"": 1, "K": 1024, "M": 1024**2}


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one shape in a partition."""

    count: int
    cpus: int
    memory_mb: int
    gpus: dict[str, int]
    """By type; GPUs without a type are under the empty name."""
    names: str = ""
    """A SLURM host list, such as `n[1-4]`."""
    threads: int = 1
    """How many of SLURM's CPUs a physical core is."""

    @property
    def gpu_count(self) -> int:
        return sum(self.gpus.values())


@dataclass(frozen=True)
class Partition:
    name: str
    groups: tuple[NodeGroup, ...]
    settings: dict[str, str]
    """Its record from `scontrol show partition`."""

    @property
    def default(self) -> bool:
        return self.settings.get("Default") == "YES"

    def limit(self, key: str) -> int | None:
        """A count, or for `MaxTime` seconds; None if it is unlimited."""
        text = self.settings.get(key, "")
        return _seconds(text) if key == "MaxTime" else _number(text)

    def admits(self, kind: Literal["Accounts", "Groups", "Qos"], name: str) -> bool:
        allowed = self.settings.get(f"Allow{kind}", "ALL")
        if allowed != "ALL":  # SLURM then ignores the list of those denied
            return name in _names(allowed)
        return name not in _names(self.settings.get(f"Deny{kind}", ""))


@dataclass(frozen=True, kw_only=True)
class LimitRecord:
    """The limits of a QOS or an association."""

    max_time_s: int | None = None
    tres: dict[str, dict[str, int]] = field(default_factory=dict)
    """By kind of limit and then by resource: `{"MaxTRESPerUser": {"gres/gpu": 4}}`."""


@dataclass(frozen=True)
class Qos(LimitRecord):
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Association(LimitRecord):
    """The user's membership of an account, on every partition or on one."""

    account: str
    partition: str | None = None
    qos: tuple[str, ...] = ()
    default_qos: str | None = None


@dataclass(frozen=True)
class Account(LimitRecord):
    parent: str = ""


@dataclass(frozen=True)
class Survey:
    config: dict[str, str] = field(default_factory=dict)
    partitions: dict[str, Partition] = field(default_factory=dict)
    qos: dict[str, Qos] = field(default_factory=dict)
    associations: tuple[Association, ...] = ()
    default_account: str | None = None
    accounts: dict[str, Account] = field(default_factory=dict)


def take_survey(cluster: str | None = None) -> Survey:
    """Ask SLURM. The queries run together, so a silent controller costs one timeout."""
    user = getpass.getuser()
    accounting = ("sacctmgr", "--noheader", "--parsable2", "show")
    queries = (
        ("scontrol", "show", "config"),
        ("scontrol", "--all", "--oneliner", "show", "partition"),
        ("sinfo", "--all", "--noheader", "--exact", "--format=%R|%D|%c|%m|%G|%N|%z"),
        (*accounting, "qos", f"format=Name,Flags,MaxWall,{','.join(TRES_LIMITS)}"),
        (*accounting, "association", f"user={user}",
         f"format=Cluster,Account,Partition,QOS,DefaultQOS,MaxWall,{','.join(TRES_LIMITS[:3])}"),
        (*accounting, "user", f"name={user}", "format=DefaultAccount"),
        (*accounting, "association", "user=", "format=Cluster,Account,ParentName,GrpTRES"),
    )  # fmt: skip

    def ask(argv: tuple[str, ...]) -> str:
        with on_cluster(cluster):
            return try_query(*argv)

    with ThreadPoolExecutor(len(queries)) as pool:
        return parse_survey(*pool.map(ask, queries))


def parse_survey(
    config: str,
    partitions: str,
    nodes: str,
    qos: str,
    associations: str,
    default_account: str,
    accounts: str,
) -> Survey:
    """The survey from the output of `take_survey`'s queries."""
    settings = dict(re.findall(r"^(\w+) *= (.*?) *$", config, flags=re.MULTILINE))
    cluster = settings.get("ClusterName")
    return Survey(
        config=settings,
        partitions=_parse_partitions(partitions, nodes),
        qos=_parse_qos(qos),
        associations=tuple(_parse_associations(associations, cluster)),
        default_account=next(iter(default_account.split()), None),
        accounts=_parse_accounts(accounts, cluster),
    )


def settings_in(line: str) -> dict[str, str]:
    """The `Key=value` words of one of scontrol's records."""
    return dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", line))


def _parse_partitions(records: str, nodes: str) -> dict[str, Partition]:
    groups = _parse_node_groups(nodes)
    partitions = {}
    for line in records.splitlines():
        settings = settings_in(line)
        name = settings.get("PartitionName")
        if name:
            partitions[name] = Partition(name, tuple(groups.get(name, ())), settings)
    return partitions


def _parse_node_groups(text: str) -> dict[str, list[NodeGroup]]:
    """By partition."""
    groups = defaultdict(list)
    for partition, nodes, cpus, memory, gres, names, sockets_cores_threads in _rows(text, 7):
        count = _number(nodes)
        if not count:
            continue
        cpu_count = _number(cpus) or 0
        # A site may count cores as SLURM's CPUs, whatever threads the hardware has.
        cores = math.prod(_number(part) or 0 for part in sockets_cores_threads.split(":")[:2])
        threads = max(1, cpu_count // cores) if cores else 1
        group = NodeGroup(count, cpu_count, _number(memory) or 0, _gpus(gres), names, threads)
        groups[partition].append(group)
    return groups


def _parse_qos(text: str) -> dict[str, Qos]:
    return {name: Qos(_names(flags), **_limits(*limits)) for name, flags, *limits in _rows(text, 8)}


def _parse_associations(text: str, cluster: str | None) -> Iterator[Association]:
    for account, partition, qos, default_qos, *limits in _rows_of_cluster(text, 9, cluster):
        yield Association(
            account, partition or None, _names(qos), default_qos or None, **_limits(*limits)
        )


def _parse_accounts(text: str, cluster: str | None) -> dict[str, Account]:
    rows = _rows_of_cluster(text, 4, cluster)
    return {name: Account(parent, **_limits("", group_tres)) for name, parent, group_tres in rows}


def _rows_of_cluster(text: str, width: int, cluster: str | None) -> Iterator[list[str]]:
    """sacctmgr answers for every cluster, each by its name in lower case in the first cell."""
    for name, *cells in _rows(text, width):
        own_name = name if cluster is None else cluster
        if name == own_name.lower():
            yield cells


def _rows(text: str, width: int) -> Iterator[list[str]]:
    rows = (line.strip().split("|") for line in text.splitlines())
    return (row for row in rows if len(row) == width)


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def _number(text: str) -> int | None:
    """None for `UNLIMITED` and the like. sinfo marks a least value with `+`."""
    match = re.fullmatch(r"([0-9]{1,18})\+?", text)
    return int(match[1]) if match else None


def _seconds(text: str) -> int | None:
    seconds = parse_clock(text)
    return None if seconds is None else int(seconds)


def _limits(wall: str, *tres: str) -> dict[str, Any]:
    """The fields of a `LimitRecord`, from MaxWall and the first few of `TRES_LIMITS`."""
    amounts = {kind: _amounts(text) for kind, text in zip(TRES_LIMITS, tres, strict=False)}
    return {"max_time_s": _seconds(wall), "tres": amounts}


def _amounts(tres: str) -> dict[str, int]:
    """By resource, from `cpu=2K,gres/gpu=4`."""
    found = re.findall(r"([^,=]+)=(\d{1,18})([KM]?)(?=,|$)", tres)
    return {name: int(number) * _MULTIPLES[suffix] for name, number, suffix in found}


def _gpus(gres: str) -> dict[str, int]:
    """Counts by type from `gpu:a100:4(S:0,1),tmpfs:10T`."""
    counts: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *rest = entry.split(":")
        if name != "gpu":
            continue
        # Both the type and the count may be left out.
        count = _number(rest[-1]) if rest else None
        if count is None:
            count = 1
        else:
            rest.pop()
        counts[rest[0] if rest else ""] += count
    return counts
