"""What each rank of a check runs: it describes itself, and times its device and the network.

It runs as a user's script would, so it needs only torch, from Python 3.9. The MODULEs are those
that the spec's own workload would import.

    rank_program.py DEVICE FILE [MODULE ...]
"""

from __future__ import annotations

import importlib
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hpcbench.cluster.kit import topology
from hpcbench.cluster.kit.collectives import PASSES, allocate, bus_bandwidth

_SMALLEST_BYTES = 2**10
_LARGEST_BYTES = {"cuda": 2**30, "cpu": 2**26}
_ALWAYS_BYTES = 2**18
"""Sizes up to this are all timed, since on a busy machine even a small message can take long."""
_LONG_ENOUGH_S = 0.1
"""A collective gets no larger message once it takes this long."""
_TRANSFER_S = 0.3
_REPEATS, _MOST_REPEATS = 3, 21
_NEIGHBOURS = 2
"""Each node is paired with this many on either side."""
_SUSPECT = 0.75
"""A link under this share of the best one is timed again, in case the first time was disturbed."""


def main(kind: str, path: str, *modules: str) -> None:
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]) if kind == "cuda" else 0)
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=timedelta(seconds=90))
    own = _describe(device)
    nodes = list(dict.fromkeys(_gathered(own["node"])))
    collectives, links = [], []
    if dist.get_world_size() > 1:
        collectives = [row for name in PASSES for row in _collective_sizes(name, device)]
    if len(nodes) > 1:
        reduced = [each for each in collectives if each["name"] == "all-reduce"]
        links = _links(device, nodes, max(each["bus_bytes_per_s"] for each in reduced))
        per_node = dist.get_world_size() // len(nodes)
        if per_node > 1:
            largest = reduced[-1]
            largest["node_bus_bytes_per_s"] = _inside_node(device, per_node, largest["bytes"])
    # Last, so that the libraries' threads and settings disturb no timing.
    own["import_error"] = _import_error(modules)
    ranks = _gathered(own)
    if dist.get_rank() == 0:
        found = {"ranks": ranks, "collectives": collectives, "links": links}
        Path(path).write_text(json.dumps(found))
    _slowest(device, 0)
    dist.destroy_process_group()


def pairings(count: int) -> list[list[tuple[int, int]]]:
    """Rounds of disjoint pairs, in which each node meets its neighbours in SLURM's order.

    Neighbours mostly share a switch, so a sound node has a fast link even beside a slow node.
    """
    pairs = []
    for distance in range(1, _NEIGHBOURS + 1):
        for node in range(count):
            partner = (node + distance) % count
            pairs.append((min(node, partner), max(node, partner)))
    rounds: list[list[tuple[int, int]]] = []
    waiting = [(a, b) for a, b in dict.fromkeys(pairs) if a != b]
    while waiting:
        busy: set[int] = set()
        rounds.append([])
        for pair in waiting:
            if busy.isdisjoint(pair):
                busy.update(pair)
                rounds[-1].append(pair)
        waiting = [pair for pair in waiting if pair not in rounds[-1]]
    return rounds


def _describe(device: torch.device) -> dict[str, Any]:
    name, near = platform.processor() or "CPU", None
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        near = topology.cpus_near_gpu(device.index) or None
    # Where the system hides its cores, each CPU counts as one.
    cpus = topology.affinity()
    cores = sorted(topology.cpu_list(core)[0] for core in topology.cores_of(cpus))
    return {
        "rank": dist.get_rank(),
        "node": topology.host_name(),
        "python": sys.executable,
        "python_version": platform.python_version(),
        "torch": str(torch.__version__),
        "device": name,
        "cpus": cpus,
        "cores": cores or cpus,
        "node_cores": len(topology.machine_cores()) or os.cpu_count() or 1,
        "cpus_near_gpu": near,
        "flops_per_s": _matrix_product(device),
    }


def _import_error(modules: Sequence[str]) -> str:
    """Really importing them also finds a Python or a library that is too old."""
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception as error:  # a library may raise anything as it loads
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return ""


def _matrix_product(device: torch.device) -> float:
    """The best of many, which other processes on the node do not disturb."""
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (384, torch.float32)
    torch.set_num_threads(1)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    out = torch.empty_like(matrix)
    best_s = min(_timed(device, partial(torch.mm, matrix, matrix, out=out)) for _ in range(40))
    return 2 * size**3 / best_s


def _collective_sizes(name: str, device: torch.device) -> Iterator[dict[str, Any]]:
    """One collective's times, at sizes that grow by factors of 4."""
    ranks = dist.get_world_size()
    least = 4 * ranks  # one float32 for each rank
    wanted = _SMALLEST_BYTES
    while wanted < least:
        wanted *= 4
    while wanted <= _LARGEST_BYTES[device.type]:
        size = wanted - wanted % least
        time_s = _collective_s(name, size, device)
        if time_s is None:
            return
        yield {
            "name": name,
            "ranks": ranks,
            "bytes": size,
            "time_s": time_s,
            "bus_bytes_per_s": bus_bandwidth(name, size, ranks, time_s),
        }
        wanted *= 4
        if time_s >= _LONG_ENOUGH_S and wanted > _ALWAYS_BYTES:
            return


def _collective_s(name: str, size: int, device: torch.device) -> float | None:
    """The slowest rank's time; None if a rank has no room, or the backend no such collective."""
    collective = allocate(name, size, device)
    if _slowest(device, collective is None) or collective is None:
        return None
    try:
        first_s = _slowest(device, collective.time(calls=1, rounds=1))
    except RuntimeError as error:
        # The gloo of torch 2.1 has only all-reduce. Every rank is told so before anything is sent.
        if re.search("no support for|does not support", str(error)):
            return None
        raise
    rounds = max(_REPEATS, min(_MOST_REPEATS, int(_LONG_ENOUGH_S / first_s)))
    return _slowest(device, collective.time(calls=1, rounds=rounds))


def _inside_node(device: torch.device, per_node: int, size: int) -> float | None:
    """All-reduce's bus bandwidth among the first node's ranks, which no network can better."""
    group = dist.new_group(list(range(per_node)))
    is_member = dist.get_rank() < per_node
    collective = allocate("all-reduce", size, device, group) if is_member else None
    if _slowest(device, is_member and collective is None):
        return None
    time_s = _slowest(device, collective.time(calls=1, rounds=_REPEATS) if collective else 0)
    return bus_bandwidth("all-reduce", size, per_node, time_s)


def _links(device: torch.device, nodes: list[str], bus_bytes_per_s: float) -> list[dict[str, Any]]:
    """The rate between each pair of nodes, in both directions."""
    per_node = dist.get_world_size() // len(nodes)
    size = min(bus_bytes_per_s * _TRANSFER_S / per_node, _LARGEST_BYTES[device.type])
    message = torch.zeros(int(size) // 4 + 1, device=device)
    rounds = pairings(len(nodes))
    turns = rounds + [[(b, a) for a, b in pairs] for pairs in rounds]
    rates = {pair: 0.0 for pairs in turns for pair in pairs}

    def keep_best(pairs: list[tuple[int, int]], repeats: int) -> None:
        _transfer(device, pairs, message[:1], per_node)  # makes the connections
        for _ in range(repeats):
            times = _transfer(device, pairs, message, per_node)
            for pair in pairs:
                rates[pair] = max(rates[pair], message.nbytes * per_node / times[pair[0]])

    for pairs in turns:
        keep_best(pairs, _REPEATS - 1)
    floor = _SUSPECT * max(rates.values())
    for pairs in turns:
        if suspects := [pair for pair in pairs if rates[pair] < floor]:
            keep_best(suspects, _REPEATS)

    switches = _gathered(topology.leaf_switch())[::per_node]
    links = []
    for a, b in sorted(pair for pair in rates if pair[0] < pair[1]):
        if rates[a, b] > rates[b, a]:
            a, b = b, a  # the slower direction comes first
        links.append(
            {
                "nodes": [nodes[a], nodes[b]],
                "bytes_per_s": rates[a, b],
                "reverse_bytes_per_s": rates[b, a],
                "crosses_switches": switches[a] != switches[b] if all(switches) else None,
            }
        )
    return links


def _transfer(
    device: torch.device, pairs: list[tuple[int, int]], message: torch.Tensor, per_node: int
) -> list[float]:
    """In each pair, all ranks of the first node send to the second's. Returns each node's time."""
    node, local = divmod(dist.get_rank(), per_node)
    receivers, senders = dict(pairs), {b: a for a, b in pairs}
    receipt = torch.zeros(1, device=device)
    times = torch.zeros(dist.get_world_size() // per_node, device=device)

    def send(peer: int) -> None:
        dist.send(message, peer)
        dist.recv(receipt, peer)

    _slowest(device, 0)
    if node in receivers:
        times[node] = _timed(device, partial(send, receivers[node] * per_node + local))
    elif node in senders:
        dist.recv(message, senders[node] * per_node + local)
        dist.send(receipt, senders[node] * per_node + local)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times.tolist()


def _timed(device: torch.device, operation: Callable[[], object]) -> float:
    if on_gpu := device.type == "cuda":
        torch.cuda.synchronize()
    began = time.perf_counter()
    operation()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def _slowest(device: torch.device, own: float) -> float:
    """The largest of the ranks' values. It also serves as a barrier."""
    value = torch.tensor([float(own)], device=device)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def _gathered(own: object) -> list[Any]:
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


if __name__ == "__main__":
    main(*sys.argv[1:])
