"""What each fix is worth, at the size that loses most."""

import math
import shlex
from collections.abc import Iterator
from statistics import fmean, median_low

from pydantic import JsonValue

from hpcbench.analysis.loss import what_if
from hpcbench.analysis.loss.batch_remedies import larger_batch
from hpcbench.analysis.loss.case import Case, Remedy, steps_of
from hpcbench.analysis.loss.shares import NOTABLE
from hpcbench.analysis.loss.step import Step
from hpcbench.analysis.measurements import CPU_RANKS, Repeat
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series
from hpcbench.launch.results.network_use import exclude_flag
from hpcbench.text import counted, listing, one_line

_LEAST_SPEEDUP = 1.03
_SPARE_LOADING = 1.25
"""Workers are asked for that could load this much faster than the step needs."""
_SLOW = 0.05
"""A rank is slow if its compute exceeds the others' by this share of a step."""


def worst_point(series: Series) -> Point:
    """The least efficient of the sizes whose loss is known, or else the baseline."""
    known = [point for point in series.points[1:] if point.loss.known]
    return min(known, key=lambda point: point.efficiency, default=series.baseline)


def remedies(series: Series, point: Point | None = None) -> list[Remedy]:
    """Those that are worth a try, from the highest efficiency down; by default at `worst_point`."""
    case = Case(series, point or worst_point(series))
    if not case.point.loss.known or series.why_no_hours or case.point.is_too_noisy:
        return []
    found = []
    for propose in (_loader, _interface, _hsdp, larger_batch, _slow_ranks, _even_batches, _host):
        found += [each for each in propose(case) if each.speedup >= _LEAST_SPEEDUP]
    if not any(each.cause == "communication" for each in found):
        found += [each for each in _less_traffic(case) if each.speedup >= _LEAST_SPEEDUP]
    return sorted(found, key=lambda each: (-each.efficiency_after, -each.speedup))


def _loader(case: Case) -> Iterator[Remedy]:
    step = max(case.steps, key=lambda each: each.data_s or 0)
    trial, workers = case.trial, step.loader_workers
    cores = case.series.setup.cpus_per_gpu or 1
    # A CPU rank computes on the cores that its workers leave, and must keep as many.
    kept = max(cores - (workers or 0), 1) if case.series.setup.unit == CPU_RANKS else 1
    most = trial.most_cores - kept if trial else math.inf
    working = min(workers or 0, max(cores - kept, 1))
    if workers is None or most <= working:
        yield case.remedy(
            "cheaper loading",
            "data",
            lambda _, each: what_if.with_free_data(each),
            "Make a sample cheaper to load: decode or tokenize the data beforehand, or copy it to "
            "the nodes' own disks.",
            is_upper_bound=True,
        )
        return
    free_s = max(what_if.with_free_data(step), 1e-3 * step.time_s)
    needed = math.ceil(_SPARE_LOADING * what_if.loader_work_s(step, working) / free_s)
    wanted = int(min(max(needed, working + 1), most))
    new_cores = max(cores, kept + wanted)
    changes: dict[str, JsonValue] = {"grid.cpus_per_gpu": new_cores}
    on_cores = f"{counted(new_cores, 'core')} per {case.series.rank}"
    message = f"Use {counted(wanted, 'loader worker')}, on {on_cores}."
    if wanted <= workers:
        message = f"Give the loader's {counted(workers, 'worker')} {on_cores}."
    elif not case.series.setup.is_program or (trial and trial.takes("loader_workers")):
        changes["workload.loader_workers"] = wanted
    else:
        message = f"Set `num_workers={wanted}` in the program's DataLoader, on {on_cores}."
        trial = None
    command = trial.command(f"workers{wanted}", changes) if trial else None
    yield case.remedy(
        "more loader workers",
        "data",
        lambda _, each: what_if.with_workers(each, working, wanted),
        message,
        command,
    )


def _one_node_comm_s(case: Case) -> float | None:
    """What a step loses to communication on one full node, if the series shows it."""
    per_node = case.point.size // (case.point.nodes or 1)
    for point in case.series.points:
        if point.size == per_node:
            return fmean(step.comm_s or 0 for step in steps_of(point)) if point.loss.known else None
    return None


def _between_nodes(case: Case, repeat: Repeat, step: Step, factor: float) -> float:
    """The step with the communication that one node does not have multiplied by `factor`."""
    if (repeat.nodes or 1) == 1 or step.comm_s is None:
        return step.time_s
    inside_s = min(_one_node_comm_s(case) or 0, step.comm_s)
    return what_if.with_comm(step, inside_s + factor * (step.comm_s - inside_s))


def _interface(case: Case) -> Iterator[Remedy]:
    network = next((s.network for s in case.steps if s.network and s.network.remedy), None)
    if network is None or network.remedy is None:
        return
    gbit_per_s = case.series.machine.slurm.interconnect_gbit_per_s
    measured = case.point.metrics.allreduce_bytes_per_s
    factor = min(8 * measured / (gbit_per_s * 1e9), 1) if measured and gbit_per_s else 0
    message, command = f"Fix the network: {one_line(network.remedy)}.", None
    if case.trial and network.remedy.startswith("--set"):
        message = "Use the fast network."
        command = case.trial.command("network", {}, shlex.split(network.remedy))
    yield case.remedy(
        "the fast network",
        "communication",
        lambda repeat, step: _between_nodes(case, repeat, step, factor),
        message,
        command,
        is_upper_bound=not factor,
    )


def _hsdp(case: Case) -> Iterator[Remedy]:
    nodes = case.point.nodes or 1
    if case.first.parallel != "fsdp" or nodes in (1, case.point.size) or case.degree("tp") > 1:
        return

    def step_s(repeat: Repeat, step: Step) -> float:
        # Each node then sends its gradients' all-reduce, and none of the weights' all-gathers.
        moved = sum(each.bytes for each in repeat.exchanges)
        gradients = sum(each.bytes for each in repeat.exchanges if each.name == "reduce-scatter")
        share = gradients / moved if gradients else 1 / 3
        sent = 2 * share * (1 - 1 / (repeat.nodes or 1))
        return _between_nodes(case, repeat, step, sent / (1 - 1 / max(repeat.size, 2)))

    message, command = "Shard within each node only (HSDP)", None
    if case.series.setup.is_program:
        message += ": give FSDP a mesh of nodes by ranks a node, or `HYBRID_SHARD`"
    elif case.trial:
        command = case.trial.command("hsdp", {"workload.parallel": "hsdp"})
    if _one_node_comm_s(case) is None:
        message += ". The model's state must then fit in one node"
    yield case.remedy("sharding within nodes", "communication", step_s, f"{message}.", command)


def _less_traffic(case: Case) -> Iterator[Remedy]:
    """Where no setting helps, the most that a change of the program or the cluster could."""
    if case.lost("communication") < NOTABLE:
        return
    nodes = case.point.nodes or 1
    message = "Send less, as with gradients in bf16, or overlap the collectives with compute."
    split = case.point.size // case.first.replicas // case.degree("pp")
    if split > case.point.size // nodes:
        message = "Keep tensor parallelism within a node, and use data parallelism between nodes."
    elif split > 1:
        message = "Lower the degree of tensor parallelism, if memory allows."
    elif nodes > 1:
        message += f" `hpcbench check --nodes {nodes}` shows whether a link is slow."
    yield case.remedy(
        "less communication",
        "communication",
        lambda _, step: what_if.with_comm(step, 0),
        message,
        is_upper_bound=True,
    )


def _slowdowns(step: Step) -> dict[int, float]:
    """For each slow rank, how many times as long as the fast ones it takes for the same input."""
    evened = step.evened_compute_s()
    bound_s = min(evened) + 2 * _SLOW * step.time_s
    usual_s = median_low([time_s for time_s in evened if time_s <= bound_s])
    return {
        rank: time_s / usual_s
        for rank, time_s in enumerate(evened)
        if usual_s > 0 and time_s - usual_s > _SLOW * step.time_s
    }


def _slow_ranks(case: Case) -> Iterator[Remedy]:
    if not case.has_ranks or case.degree("pp") > 1:  # A pipeline's stages do different work.
        return
    by_host: dict[str, float] = {}
    slow_ranks = []
    for step in case.steps:
        slow = _slowdowns(step)
        slow_ranks.append(set(slow))
        by_host |= {step.ranks[rank].host: slowdown for rank, slowdown in slow.items()}
    if not by_host:
        return
    ranks = sorted(set.union(*slow_ranks))
    hosts = {rank.host for step in case.steps for rank in step.ranks}
    baseline_hosts = {step.ranks[0].host for step in steps_of(case.series.baseline)}
    # Rank 0 often has work of its own, such as logging, and then any node seems slow under it.
    is_program = all(each == {0} for each in slow_ranks) and (
        len(by_host) > 1 or (case.lost("compute") > -NOTABLE and baseline_hosts >= set(by_host))
    )
    is_node = not is_program and hosts > set(by_host)

    def step_s(repeat: Repeat, step: Step) -> float:
        slow = _slowdowns(step)
        if is_node and not slow and repeat.size < case.point.size:  # It may have had no other node.
            slow = {n: by_host[r.host] for n, r in enumerate(step.ranks) if r.host in by_host}
            slow = slow if len(slow) == len(step.ranks) else {}
        if is_node:  # Its slow disk goes with it.
            step = what_if.with_other_nodes(step, by_host)
        return what_if.with_compute(step, {rank: 1 / slowdown for rank, slowdown in slow.items()})

    longer = f"{max(by_host.values()) - 1:.0%} longer than the others for the same input"
    if is_node:
        names = sorted(by_host)
        takes = "takes" if len(names) == 1 else "take up to"
        message = f"Leave out {one_line(listing(names))}, which {takes} {longer}."
        trial, command = case.trial, None
        if trial and not trial.campaign.manifest.local:
            flags = shlex.split(exclude_flag(names, trial.campaign.spec.slurm))
            command = trial.command(f"without-{names[0]}", {}, flags)
        yield case.remedy("no slow node", "imbalance", step_s, message, command)
        return
    who = f"rank {ranks[0]} takes" if len(ranks) == 1 else f"ranks {listing(map(str, ranks))} take"
    message = f"Find why {who} {longer}: work of its own, such as logging, or a slow device."
    yield case.remedy("equally fast ranks", "imbalance", step_s, message)


def _even_batches(case: Case) -> Iterator[Remedy]:
    if not case.has_ranks or case.degree("pp") > 1 or case.lost("imbalance") < NOTABLE:
        return
    step, trial, command = case.steps[0], case.trial, None
    lasting_s = max(rank.compute_s for rank in step.ranks) - max(step.evened_compute_s())
    is_seen = lasting_s > step.latest.wait_s - step.passing_data_s
    message = "Give every rank inputs of the same size: pack the samples, or group them by length."
    if not is_seen:
        message = f"The latest rank changes from step to step. {message} If they are even, look "
        message += "for pauses such as garbage collection."
    workload = trial.job.workload if trial else None
    is_packable = workload and workload.built_in and workload.task == "causal-lm"
    if trial and workload and is_packable and workload.data.layout == "dynamic":
        changes = {"workload.data.layout": "packed", "workload.data.tokenize": "prepare"}
        command = trial.command("packed", changes)
    yield case.remedy(
        "even batches",
        "imbalance",
        lambda _, each: what_if.with_even_batches(each),
        message,
        command,
        is_upper_bound=not is_seen,
    )


def _host(case: Case) -> Iterator[Remedy]:
    """In weak scaling each rank's work stays the same, so what slows it is shared with others."""
    share = case.lost("compute")
    if case.series.setup.scaling != "weak" or not case.has_ranks or share < NOTABLE:
        return

    def step_s(repeat: Repeat, step: Step) -> float:
        if repeat.size != case.point.size:
            return step.time_s
        factor = 1 - share * step.time_s / step.latest.compute_s
        return what_if.with_compute(step, dict.fromkeys(range(len(step.ranks)), max(factor, 0)))

    message = (
        "Every rank computes more slowly than at the baseline. Look for what they share: cores, "
        "memory bandwidth or a power limit, or collectives that run beside the compute."
    )
    yield case.remedy("no contention", "compute", step_s, message, is_upper_bound=True)
