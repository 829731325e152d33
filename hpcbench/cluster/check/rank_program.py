"""What each rank of a check runs: it describes itself, and times its device and the network.

It runs as a user's script would, in a Python that may be older and lack hpcbench,
so it uses only torch.

    rank_program.py DEVICE FILE
"""

import importlib.util
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

_SMALLEST_BYTES = 2**10
_LARGEST_BYTES = {"cuda": 2**30, "cpu": 2**26}
_LONG_ENOUGH_S = 0.1
"""A collective gets no larger message once it takes this long."""
_TRANSFER_S = 0.3
_REPEATS, _MOST_REPEATS = 3, 21
_ROUNDS = 3
_SUSPECT = 0.75
"""A link under this share of the best one is timed again, in case the first time was disturbed."""
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def main(kind: str, path: str) -> None:
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]) if kind == "cuda" else 0)
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", timeout=timedelta(seconds=90))
    ranks = _gathered(_describe(device))
    collectives = list(_collectives(device)) if len(ranks) > 1 else []
    nodes = list(dict.fromkeys(each["node"] for each in ranks))
    links = []
    if len(nodes) > 1:
        bus = max(each["bus_bytes_per_s"] for each in collectives if each["name"] == "all-reduce")
        links = _links(device, nodes, bus)
    if dist.get_rank() == 0:
        found = {"ranks": ranks, "collectives": collectives, "links": links}
        Path(path).write_text(json.dumps(found))
    _slowest(device, 0)
    dist.destroy_process_group()


def pairings(count: int) -> list[list[tuple[int, int]]]:
    """Rounds of disjoint pairs, in which each node gets a new partner: the circle method."""
    seats = list(range(count + count % 2))
    rounds = []
    for _ in range(min(_ROUNDS, len(seats) - 1)):
        pairs = [(seats[index], seats[-1 - index]) for index in range(len(seats) // 2)]
        rounds.append([pair for pair in pairs if count not in pair])
        seats.insert(1, seats.pop())
    return rounds


def _describe(device: torch.device) -> dict[str, Any]:
    cpus = sorted(os.sched_getaffinity(0))
    name, near = platform.processor() or "CPU", None
    if device.type == "cuda":
        gpu: Any = torch.cuda.get_device_properties(device)
        name = gpu.name
        with suppress(AttributeError):  # older releases of torch do not say where a GPU is
            bus = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
            near = _cpu_list(f"/sys/bus/pci/devices/{bus}/local_cpulist") or None
    return {
        "rank": dist.get_rank(),
        "node": os.environ.get("SLURMD_NODENAME") or platform.node(),
        "python": sys.executable,
        "python_version": platform.python_version(),
        "torch": torch.__version__,
        "hpcbench": importlib.util.find_spec("hpcbench") is not None,
        "device": name,
        "cpus": cpus,
        "cores": sorted(set(map(_core_of, cpus))),
        "node_cores": len(set(map(_core_of, range(os.cpu_count() or 1)))),
        "cpus_near_gpu": near,
        "flops_per_s": _matrix_product(device),
    }


def _core_of(cpu: int) -> int:
    siblings = _cpu_list(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return min(siblings, default=cpu)


def _cpu_list(path: str) -> list[int]:
    with suppress(OSError, ValueError):
        spans = [span.split("-") for span in Path(path).read_text().split(",")]
        return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]
    return []


def _matrix_product(device: torch.device) -> float:
    """The best of many, which other processes on the node do not disturb."""
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (384, torch.float32)
    torch.set_num_threads(1)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    out = torch.empty_like(matrix)
    best_s = min(_timed(device, partial(torch.mm, matrix, matrix, out=out)) for _ in range(40))
    return 2 * size**3 / best_s


def _collectives(device: torch.device) -> Iterator[dict[str, Any]]:
    ranks = dist.get_world_size()
    for name, passes in (("all-reduce", 2), ("all-gather", 1), ("reduce-scatter", 1)):
        wanted, time_s = _SMALLEST_BYTES, 0.0
        while wanted < 4 * ranks:
            wanted *= 4
        # On a busy machine even a small message can take long, so the time alone does not end it.
        while wanted <= _LARGEST_BYTES[device.type] and (
            time_s < _LONG_ENOUGH_S or wanted <= 2**18
        ):
            share = wanted // 4 // ranks
            size = 4 * share * ranks
            whole, part = (torch.zeros(count, device=device) for count in (share * ranks, share))
            operation = {
                "all-reduce": partial(dist.all_reduce, whole),
                "all-gather": partial(_ALL_GATHER, whole, part),
                "reduce-scatter": partial(_REDUCE_SCATTER, part, whole),
            }[name]
            # The first call sets up buffers, and lines the ranks up.
            first_s = _slowest(device, _timed(device, operation))
            repeats = max(_REPEATS, min(_MOST_REPEATS, int(_LONG_ENOUGH_S / first_s)))
            time_s = _slowest(device, median(_timed(device, operation) for _ in range(repeats)))
            bus = size * passes * (ranks - 1) / ranks / time_s
            yield {
                "name": name,
                "ranks": ranks,
                "bytes": size,
                "time_s": time_s,
                "bus_bytes_per_s": bus,
            }
            wanted *= 4


def _links(device: torch.device, nodes: list[str], bus_bytes_per_s: float) -> list[dict[str, Any]]:
    per_node = dist.get_world_size() // len(nodes)
    size = min(bus_bytes_per_s * _TRANSFER_S / per_node, _LARGEST_BYTES[device.type])
    message = torch.zeros(int(size) // 4 + 1, device=device)
    rounds = pairings(len(nodes))
    turns = [*rounds, *([(b, a) for a, b in pairs] for pairs in rounds)]
    rates = dict.fromkeys((pair for pairs in turns for pair in pairs), 0.0)
    for again in (False, True):
        floor = _SUSPECT * max(rates.values())
        for pairs in turns:
            if pairs := [pair for pair in pairs if not again or rates[pair] < floor]:
                _transfer(device, pairs, message[:1], per_node)  # makes the connections
                for _ in range(_REPEATS if again else _REPEATS - 1):
                    times = _transfer(device, pairs, message, per_node)
                    for pair in pairs:
                        rates[pair] = max(rates[pair], message.nbytes * per_node / times[pair[0]])
    links = []
    for a, b in sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs):
        a, b = (a, b) if rates[a, b] <= rates[b, a] else (b, a)
        rate, reverse = rates[a, b], rates[b, a]
        links.append(
            {"nodes": [nodes[a], nodes[b]], "bytes_per_s": rate, "reverse_bytes_per_s": reverse}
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


def _slowest(device: torch.device, time_s: float) -> float:
    """The largest of the ranks' times. It also serves as a barrier."""
    value = torch.tensor([float(time_s)], device=device)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def _gathered(facts: dict[str, Any]) -> list[Any]:
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, facts)
    return everyone


if __name__ == "__main__":
    main(*sys.argv[1:])
