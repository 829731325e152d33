"""From a check's measurements to its findings, each with a remedy. All are pure functions."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high

from hpcbench.cluster.check.records import (
    FASTER_INTERFACE,
    LAUNCH,
    NEEDED,
    RANKS,
    RENDEZVOUS,
    CheckFinding,
    Collective,
    Connection,
    Connections,
    Link,
    RankFacts,
)
from hpcbench.findings import Finding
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

Findings = Iterator[CheckFinding]

_SLOW_LINK = 0.6
"""A link that has fallen back to half of its lanes is under this share of the others."""
_SLOW_DEVICE = {"cuda": 0.8, "cpu": 0.3}
_LAUNCH_REMEDIES = {
    "hyperthreads": ("binding", "--set slurm.physical_cores=true"),
    "binding": ("binding", "--set slurm.options.exclusive=true"),
    "other-python": ("environment", "--set slurm.python=python3"),
}


def unreachable(found: Connections, slurm: Slurm, routes: Iterable[str] = NEEDED) -> Findings:
    """One finding for the first of these routes that fails."""
    if not (failed := next(filter(None, map(found.failed, routes)), None)):
        return
    route, names = failed[0].route, list(found.nodes)
    lacking = [each.node for each in failed if not each.address]
    if route == LAUNCH:
        blamed = [each.peer for each in failed]
    else:
        blamed = lacking or _culprits(found, failed)
    first = max(failed, key=lambda each: (each.node != each.peer, each.node in blamed))
    if lacking:
        setting = found.nodes[lacking[0]].setting
        message = f"{listing(lacking)}: no interface that is up matches {setting}"
    else:
        purpose = {
            LAUNCH: "to start a task",
            RENDEZVOUS: "for the rendezvous",
            RANKS: f"on {found.nodes[first.peer].ranks_interface}, where its ranks listen",
        }.get(route, f"on {route}")
        message = (
            f"{first.node} cannot reach {first.peer} at {first.address} {purpose}: {first.error}"
        )
        if len(failed) > 1:
            message += f"; {counted(len(failed), 'connection')} failed in all"
    if blamed and (len(blamed) < len(names) or route == LAUNCH):
        yield _avoiding("unreachable", blamed, message, slurm)
        return
    if len(names) == 2 and all(each.node != each.peer for each in failed):
        message += ". If one node is at fault, --nodes 4 tells which"
    if route in NEEDED and (remedy := _another_route(found, slurm)):
        yield CheckFinding(check="unreachable", nodes=names, message=message, remedy=remedy)
    else:
        yield _avoiding("unreachable", names, message, slurm, names[1:2])


def slow_network(
    job: Job,
    found: Connections,
    network: Network | None,
    collectives: Sequence[Collective],
) -> Findings:
    """The run's own verdict goes by the kinds of device. For CPU ranks, measured rates beat it."""
    nodes, rates, on_cpu = list(found.nodes), found.bytes_per_s, job.workload.device == "cpu"
    network = network or Network()
    used = network.interface if network.transport == SOCKETS else None
    if on_cpu and nodes and not network.transport:
        used = found.nodes[nodes[0]].ranks_interface
    fast = {name for each in found.nodes.values() for name in each.interfaces if fast_kind(name)}
    best = max(rates, key=rates.__getitem__, default="")
    message = remedy = None
    if network.problem and not (on_cpu and {used, *fast} <= rates.keys()):
        message, remedy = network.problem, network.remedy
        if used and not fast_kind(used):
            yield from unreachable(found, job.slurm, sorted(fast))
    elif used in rates and rates[best] > FASTER_INTERFACE * rates[used]:
        message = f"the ranks talk over {used} at {rate(rates[used])}"
        message, remedy = (
            f"{message}, and {best} carries {rate(rates[best])}",
            interface_flags(best),
        )
    elif reduced := [each.bus_bytes_per_s for each in collectives if each.name == "all-reduce"]:
        message = below_site(job, network, (max(reduced), float("inf")))
        remedy = "show this to the site's support, or correct slurm.interconnect_gbit_per_s"
    if message and remedy:
        yield CheckFinding(check=SLOW_NETWORK, nodes=nodes, message=message, remedy=remedy)


def slow_links(links: Sequence[Link], slurm: Slurm) -> Findings:
    """A node is slow if all its links are. Any other slow link is named by both its ends."""
    if not links:
        return
    # In a small job one bad node is in most links, so the median link may be a slow one.
    rates = sorted(each.reverse_bytes_per_s for each in links)
    usual = rates[-1 - len(rates) // 4]
    slow = [each for each in links if each.bytes_per_s < _SLOW_LINK * usual]
    partners = Counter(node for each in links for node in each.nodes)
    faults = Counter(node for each in slow for node in each.nodes)
    suspects = [node for node in faults if faults[node] == partners[node] > 1]
    if len(suspects) == len(partners):  # no link is sound, so go by who sends slowly
        senders = Counter(each.nodes[0] for each in slow)
        suspects = [node for node in suspects if senders[node] == partners[node]]
    for node in sorted(suspects):
        own = max(each.bytes_per_s for each in slow if node in each.nodes)
        message = (
            f"{node} gets {rate(own)} at best with each of {counted(partners[node], 'partner')}, "
            f"where other nodes get {rate(usual)}"
        )
        yield _avoiding("slow-node", [node], message, slurm)
    for link in (each for each in slow if not set(each.nodes) & set(suspects)):
        sender, receiver = link.nodes
        message = f"{sender} sends to {receiver} at {rate(link.bytes_per_s)}"
        if len(links) == 1:
            message += f", and receives from it at {rate(usual)}; --nodes 4 tells which is at fault"
        else:
            message += f", where other links carry {rate(usual)}"
        yield _avoiding("slow-link", link.nodes, message, slurm, [sender])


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
        yield CheckFinding(check="binding", nodes=short, message=message, remedy=remedy)
    far = [r for r in ranks if r.cpus_near_gpu and not set(r.cpus) & set(r.cpus_near_gpu)]
    if far and job.slurm.bind != "gpu":
        message = (
            f"rank {far[0].rank} on {far[0].node} runs on CPUs {spans(far[0].cpus)}, and those "
            f"beside its GPU are {spans(far[0].cpus_near_gpu or ())}"
        )
        remedy = "--set slurm.bind=gpu --set slurm.options.gres-flags=enforce-binding"
        yield CheckFinding(check="binding", nodes=_nodes_of(far), message=message, remedy=remedy)


def environment(job: Job, ranks: Sequence[RankFacts], *, needs_hpcbench: bool) -> Findings:
    if needs_hpcbench and (lacking := [each for each in ranks if not each.hpcbench]):
        python = lacking[0].python
        message = f"the ranks' Python, {python}, does not have hpcbench, which the workload needs"
        where = "in the image, " if job.slurm.container else ""
        remedy = f"{where}install hpcbench with {shlex.quote(python)} -m pip"
        yield CheckFinding(
            check="environment", nodes=_nodes_of(lacking), message=message, remedy=remedy
        )
    for check, key in (("environment", "torch"), ("mixed-devices", "device")):
        kinds = Counter(getattr(each, key) for each in ranks)
        if odd := [each for each in ranks if getattr(each, key) != kinds.most_common(1)[0][0]]:
            message = (
                f"the {key} of rank {odd[0].rank} on {odd[0].node} is {getattr(odd[0], key)}, and "
                f"that of the others {kinds.most_common(1)[0][0]}"
            )
            yield _avoiding(check, _nodes_of(odd), message, job.slurm)


def from_launch(warnings: Iterable[Finding], ranks: Sequence[RankFacts]) -> Findings:
    """What the job's launchers warned of, as any run's would."""
    for warning in warnings:
        if warning.check in _LAUNCH_REMEDIES:
            check, remedy = _LAUNCH_REMEDIES[warning.check]
            nodes = _nodes_of(ranks)
            yield CheckFinding(check=check, nodes=nodes, message=warning.message, remedy=remedy)


def combined(found: Sequence[CheckFinding], slurm: Slurm) -> list[CheckFinding]:
    """A later `--set` of a key replaces an earlier one, so each excludes all the bad nodes."""
    bad = sorted({node for each in found for node in each.avoids})
    return [
        each.model_copy(update={"remedy": exclude_flag(bad, slurm)}) if each.avoids else each
        for each in found
    ]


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
    if not working:
        first = failed[0].peer
        others = [c for c in found.tried if c.route == RANKS and first not in (c.node, c.peer)]
        own = [c for c in found.tried if c.route == RANKS and c.peer == first]
        first_is_cut_off = others and not any(c.error for c in others) and all(c.error for c in own)
        return [first] if failed[0].route == RENDEZVOUS and first_is_cut_off else []
    return sorted(involved - working or common or involved)


def _nodes_of(ranks: Iterable[RankFacts]) -> list[str]:
    return list(dict.fromkeys(each.node for each in ranks))


def _avoiding(
    check: str, nodes: Sequence[str], message: str, slurm: Slurm, bad: Sequence[str] = ()
) -> CheckFinding:
    """A finding whose remedy is to exclude its nodes, or only the `bad` ones."""
    bad = list(bad or nodes)
    remedy = exclude_flag(bad, slurm)
    return CheckFinding(check=check, nodes=list(nodes), message=message, remedy=remedy, avoids=bad)
