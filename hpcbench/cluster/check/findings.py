"""From a check's measurements to its findings, each with a remedy. All are pure functions."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high, mode

from hpcbench.cluster.check.links import SLOW, by_fabric, expected_rates
from hpcbench.cluster.check.records import (
    FASTER_INTERFACE,
    LAUNCH,
    NEEDED,
    RANKS,
    RENDEZVOUS,
    Collective,
    Connection,
    Connections,
    Link,
    RankFacts,
)
from hpcbench.findings import Finding, Severity
from hpcbench.launch.results.network_use import (
    SLOW_NETWORK,
    below_site,
    exclude_flag,
    fast_kind,
    interface_flags,
    rate,
)
from hpcbench.spec.slurm import Slurm
from hpcbench.store.job import Job
from hpcbench.store.network import SOCKETS, Network
from hpcbench.text import counted, listing, short_number

Findings = Iterator[Finding]

_SLOW_DEVICE = {"cuda": 0.8, "cpu": 0.3}
_LAUNCH_REMEDIES = {
    "hyperthreads": ("binding", "--set slurm.physical_cores=true"),
    "binding": ("binding", "--set slurm.options.exclusive=true"),
    "gpu-locality": ("binding", "--set slurm.bind=auto"),
    "other-python": ("environment", "--set slurm.python=python3"),
}


@dataclass(frozen=True)
class _Exclusion(Finding):
    """A finding whose remedy is to exclude nodes, until `combined` has merged such remedies."""

    excluded: tuple[str, ...] = ()


def unreachable(found: Connections, slurm: Slurm, routes: Iterable[str] = NEEDED) -> Findings:
    """One finding for the first of these routes that fails."""
    failed = next(filter(None, map(found.failed, routes)), None)
    if not failed:
        return
    route, names = failed[0].route, list(found.nodes)
    blamed, message = _describe_failure(found, failed)
    if blamed and (len(blamed) < len(names) or route == LAUNCH):
        yield _avoiding("unreachable", blamed, message, slurm, severity="error")
        return
    if len(names) == 2 and all(each.node != each.peer for each in failed):
        message += ". If one node is at fault, --nodes 4 tells which"
    remedy = _another_route(found, slurm) if route in NEEDED else None
    if remedy:
        yield Finding("unreachable", message, remedy, "error", names)
    else:
        yield _avoiding("unreachable", names, message, slurm, bad=names[1:2], severity="error")


def _describe_failure(found: Connections, failed: Sequence[Connection]) -> tuple[list[str], str]:
    """The nodes to blame for the failures of one route, and a message."""
    lacking = [each.node for each in failed if not each.address]
    if lacking:
        setting = found.nodes[lacking[0]].setting
        return lacking, f"{listing(lacking)}: no interface that is up matches {setting}"
    route = failed[0].route
    blamed = [each.peer for each in failed] if route == LAUNCH else _culprits(found, failed)
    # The most telling failure is one between two nodes, as a blamed node saw it.
    first = max(failed, key=lambda each: (each.node != each.peer, each.node in blamed))
    purpose = {
        LAUNCH: "to start a task",
        RENDEZVOUS: "for the rendezvous",
        RANKS: f"on {found.nodes[first.peer].ranks_interface}, where its ranks listen",
    }.get(route, f"on {route}")
    message = f"{first.node} cannot reach {first.peer} at {first.address} {purpose}: {first.error}"
    if len(failed) > 1:
        message += f"; {counted(len(failed), 'connection')} failed in all"
    return blamed, message


def slow_network(
    job: Job,
    found: Connections,
    network: Network | None,
    collectives: Sequence[Collective],
) -> Findings:
    """The run's own verdict goes by the kinds of device. For CPU ranks, measured rates beat it."""
    nodes, rates = list(found.nodes), found.bytes_per_s
    network = network or Network()
    used = _socket_interface(job, found, network)
    fast = {name for each in found.nodes.values() for name in each.interfaces if fast_kind(name)}
    rates_decide = job.workload.device == "cpu" and {used, *fast} <= rates.keys()
    if network.problem and not rates_decide:
        if used and not fast_kind(used):
            yield from unreachable(found, job.slurm, sorted(fast))
        yield Finding(SLOW_NETWORK, network.problem, network.remedy or "", nodes=nodes)
        return
    best = max(rates, key=rates.__getitem__, default="")
    if used in rates and rates[best] > FASTER_INTERFACE * rates[used]:
        message = (
            f"the ranks talk over {used} at {rate(rates[used])}, and {best} carries "
            f"{rate(rates[best])}"
        )
        yield Finding(SLOW_NETWORK, message, interface_flags(best), nodes=nodes)
        return
    reduced = [each.bus_bytes_per_s for each in collectives if each.name == "all-reduce"]
    # The sizes have grown until the bandwidth set the time, so the message counts as large.
    allreduce = (max(reduced), float("inf")) if reduced else None
    inside_node = max((each.node_bus_bytes_per_s or 0 for each in collectives), default=None)
    if problem := below_site(job, network, allreduce, inside_node):
        remedy = "show this to the site's support, or correct slurm.interconnect_gbit_per_s"
        yield Finding(SLOW_NETWORK, problem, remedy, nodes=nodes)


def _socket_interface(job: Job, found: Connections, network: Network) -> str | None:
    """The interface that the ranks talked over, if they used sockets."""
    if network.transport == SOCKETS:
        return network.interface
    if job.workload.device == "cpu" and found.nodes and not network.transport:
        return next(iter(found.nodes.values())).ranks_interface  # gloo has nothing but sockets
    return None


def slow_links(links: Sequence[Link], slurm: Slurm) -> Findings:
    """A node is slow if all its links are. Any other slow link is named by both its ends."""
    for fabric in by_fabric(links):
        rated = zip(fabric, expected_rates(fabric), strict=True)
        slow = [(link, usual) for link, usual in rated if link.bytes_per_s < SLOW * usual]
        partners = Counter(node for each in fabric for node in each.nodes)
        suspects = _slow_nodes([link for link, _ in slow], partners)
        for node in sorted(suspects):
            own, usual = max(
                (each.bytes_per_s, usual) for each, usual in slow if node in each.nodes
            )
            message = (
                f"{node} gets {rate(own)} at best with each of "
                f"{counted(partners[node], 'partner')}, where other nodes get {rate(usual)}"
            )
            yield _avoiding("slow-node", [node], message, slurm)
        for link, usual in slow:
            if not set(link.nodes) & set(suspects):
                yield _slow_link(link, usual, slurm, is_only=len(links) == 1)


def _slow_link(link: Link, usual: float, slurm: Slurm, *, is_only: bool) -> Finding:
    sender, receiver = link.nodes
    message = f"{sender} sends to {receiver} at {rate(link.bytes_per_s)}"
    if is_only:
        message += f", and receives from it at {rate(usual)}; --nodes 4 tells which is at fault"
    else:
        message += f", where other links carry {rate(usual)}"
    return _avoiding("slow-link", link.nodes, message, slurm, bad=[sender])


def _slow_nodes(slow: Sequence[Link], partners: Counter[str]) -> list[str]:
    """Those that have several links, all of them slow. `partners` counts each node's links."""
    faults = Counter(node for each in slow for node in each.nodes)
    suspects = [node for node in faults if faults[node] == partners[node] > 1]
    if len(suspects) < len(partners):
        return suspects
    # No link is sound, so go by who sends slowly.
    senders = Counter(each.nodes[0] for each in slow)
    return [node for node in suspects if senders[node] == partners[node]]


def slow_devices(job: Job, ranks: Sequence[RankFacts]) -> Findings:
    for name in dict.fromkeys(each.device for each in ranks):
        alike = [each for each in ranks if each.device == name]
        usual = median_high(each.flops_per_s for each in alike)
        slow = [r for r in alike if r.flops_per_s < _SLOW_DEVICE[job.workload.device] * usual]
        if nodes := _nodes_of(slow):
            worst = min(slow, key=lambda each: each.flops_per_s)
            message = (
                f"rank {worst.rank} on {worst.node} multiplies matrices at "
                f"{flops(worst.flops_per_s)}, and the others at {flops(usual)}"
            )
            yield _avoiding("slow-node", nodes, message, job.slurm)


def binding(job: Job, ranks: Sequence[RankFacts]) -> Findings:
    """Where hyperthreads stand in for cores, or `bind: gpu` finds none, the launcher says so."""
    asked = job.run.cpus_per_gpu * job.run.ranks_per_node
    cpus: dict[str, set[int]] = {node: set() for node in _nodes_of(ranks)}
    # No setting helps where SLURM is configured with more cores than the node has.
    for each in (each for each in ranks if each.node_cores >= asked):
        cpus[each.node].update(each.cpus)
    if short := [node for node in cpus if 0 < len(cpus[node]) < asked]:
        message = f"the ranks on {short[0]} have {counted(len(cpus[short[0]]), 'CPU')}, not {asked}"
        arguments = shlex.join([*job.slurm.srun_args, "--cpu-bind=none"])
        remedy = f"--set slurm.srun_args={shlex.quote(arguments)}"
        yield Finding("binding", message, remedy, nodes=short)
    far = [r for r in ranks if r.cpus_near_gpu and not set(r.cpus) & set(r.cpus_near_gpu)]
    if far and job.slurm.bind != "gpu":
        message = (
            f"rank {far[0].rank} on {far[0].node} runs on CPUs {spans(far[0].cpus)}, and those "
            f"beside its GPU are {spans(far[0].cpus_near_gpu or ())}"
        )
        remedy = "--set slurm.bind=gpu --set slurm.options.gres-flags=enforce-binding"
        yield Finding("binding", message, remedy, nodes=_nodes_of(far))


def environment(job: Job, ranks: Sequence[RankFacts]) -> Findings:
    """A Python that cannot run the built-in workload, and ranks that are unlike the others."""
    if lacking := [each for each in ranks if each.import_error]:
        first = lacking[0]
        message = (
            f"the ranks' Python {first.python_version}, {first.python}, cannot import the built-in "
            f"workload: {first.import_error}"
        )
        remedy = (
            "it needs Python 3.11 or later and hpcbench's dependencies: install those with "
            f"{shlex.quote(first.python)} -m pip"
        )
        if job.slurm.container:
            remedy += ", in the image"
        elif job.slurm.python:
            remedy += ", or remove slurm.python to use hpcbench's own"
        yield Finding("environment", message, remedy, "error", _nodes_of(lacking))
    if not ranks:
        return
    for check, key in (("environment", "torch"), ("mixed-devices", "device")):
        usual = mode(getattr(each, key) for each in ranks)
        if odd := [each for each in ranks if getattr(each, key) != usual]:
            message = (
                f"the {key} of rank {odd[0].rank} on {odd[0].node} is {getattr(odd[0], key)}, and "
                f"that of the others {usual}"
            )
            yield _avoiding(check, _nodes_of(odd), message, job.slurm)


def from_launch(warnings: Iterable[Finding], ranks: Sequence[RankFacts]) -> Findings:
    """What the job's launchers warned of, as any run's would, with the remedy as a flag."""
    for warning in warnings:
        if warning.check in _LAUNCH_REMEDIES:
            check, remedy = _LAUNCH_REMEDIES[warning.check]
            yield Finding(check, warning.message, remedy, nodes=_nodes_of(ranks))


def combined(found: Sequence[Finding], slurm: Slurm) -> list[Finding]:
    """A later `--set` of a key replaces an earlier one, so each excludes all the bad nodes."""
    bad = {node for each in found if isinstance(each, _Exclusion) for node in each.excluded}
    remedy = exclude_flag(sorted(bad), slurm)
    merged = []
    for each in found:
        if isinstance(each, _Exclusion):
            each = Finding(each.check, each.message, remedy, each.severity, each.nodes)
        merged.append(each)
    return merged


def flops(per_s: float) -> str:
    unit, scale = ("TFLOP/s", 1e12) if per_s >= 1e12 else ("GFLOP/s", 1e9)
    return f"{short_number(per_s / scale)} {unit}"


def spans(cpus: Iterable[int]) -> str:
    """`0-7,64-71`."""
    ordered = set(cpus)
    starts, ends = (sorted(n for n in ordered if n + step not in ordered) for step in (-1, 1))
    return ",".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True))


def _another_route(found: Connections, slurm: Slurm) -> str | None:
    """The settings that avoid a network that fails for all nodes, if another one works."""
    names, routes = list(found.nodes), {each.route for each in found.blocking}
    working = [name for name in found.nodes[names[0]].interfaces if found.works(name)]
    if not working:
        return None
    flags = []
    if RENDEZVOUS in routes:
        suffix = None if slurm.hostname_suffix else found.suffixes.get(working[0])
        if not (suffix or slurm.hostname_suffix):
            return f"set slurm.hostname_suffix to what a node's name gains on {working[0]}"
        flags.append(f"--set slurm.hostname_suffix={suffix or 'null'}")
    if RANKS in routes:
        flags.append(interface_flags(working[0]))
    return " ".join(flags)


def _culprits(found: Connections, failed: Sequence[Connection]) -> list[str]:
    """The nodes in failed connections and in no working one on that network; none if all are."""
    working = {
        node
        for each in found.tried
        if each.route == failed[0].route and not each.error and each.node != each.peer
        for node in (each.node, each.peer)
    }
    # A node may also fail in one direction only, or with some of its peers.
    common = set.intersection(*({each.node, each.peer} for each in failed))
    involved = {node for each in failed for node in (each.node, each.peer)}
    if working:
        return sorted(involved - working or common or involved)
    # Every rendezvous goes to the first node, so only another route tells if that is at fault.
    first = failed[0].peer
    if failed[0].route == RENDEZVOUS and _is_cut_off(found, first):
        return [first]
    return []


def _is_cut_off(found: Connections, node: str) -> bool:
    """Whether no other node reaches this one's ranks, while they do reach each other's."""
    tried = [each for each in found.tried if each.route == RANKS]
    to_it = [each.error for each in tried if each.peer == node]
    among_others = [each.error for each in tried if node not in (each.node, each.peer)]
    return all(to_it) and bool(among_others) and not any(among_others)


def _nodes_of(ranks: Iterable[RankFacts]) -> list[str]:
    return list(dict.fromkeys(each.node for each in ranks))


def _avoiding(
    check: str,
    nodes: Sequence[str],
    message: str,
    slurm: Slurm,
    *,
    bad: Sequence[str] = (),
    severity: Severity = "warning",
) -> Finding:
    """A finding whose remedy is to exclude its nodes, or only the `bad` ones."""
    excluded = tuple(bad or nodes)
    remedy = exclude_flag(excluded, slurm)
    return _Exclusion(check, message, remedy, severity, list(nodes), excluded)
