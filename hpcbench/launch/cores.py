"""Keeping a node's processes to the cores that were asked for, and each rank to its own.

The node's launcher and torchrun use this, so it needs only the standard library, from Python 3.9.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict

from hpcbench.cluster.kit.topology import (
    Core,
    affinity,
    cores_of,
    cpus_near_gpu,
    machine_cores,
    socket_cpus,
)
from hpcbench.findings import Finding

_LOAD_WINDOW_S = 0.1
_FOR_JOBS = 7 / 8
"""The share of a domain's cores that a whole node surely gives. LUMI keeps one in eight."""


class Granted(TypedDict):
    """The job's part of a node, as SLURM sees it."""

    cores: list[int]
    """Their positions among the node's cores."""
    of: int
    threads_per_core: int


def keep_to_cores(count: int, granted: Granted | None, node: int, *, narrow: bool) -> int | None:
    """Bind this process to `count` of the job's cores, or to all of them unless `narrow`.

    Returns the number of physical cores if hyperthreads have to stand in for the rest.
    """
    allowed = affinity()
    if not allowed:  # macOS cannot bind
        return None
    machine = machine_cores()
    cores = own_cores(machine, set(allowed), granted)
    slurm_chose = granted and granted["of"] == len(machine)
    if narrow and len(cores) > count and not slurm_chose:
        # Nothing says which cores are this job's, so take idle ones. SLURM's nodes can be parts of
        # one machine, and each then starts its search elsewhere.
        busy = busy_cpus()
        first = node * count % len(cores)
        cores = cores[first:] + cores[:first]
        cores.sort(key=lambda core: not busy.isdisjoint(core))
    cpus = one_thread_a_core(cores, count if narrow else max(count, len(cores)))
    os.sched_setaffinity(0, cpus)
    if granted and granted["threads_per_core"] > 1 and len(granted["cores"]) < count:
        return len(granted["cores"])
    return len(cores) if len(cores) < len(cpus) else None


def own_cores(
    machine: Sequence[Core], allowed: Collection[int], granted: Granted | None
) -> list[Core]:
    """The cores that the job may use, with only their allowed threads."""
    cores = [tuple(cpu for cpu in core if cpu in allowed) for core in machine]
    # Without a task plug-in, SLURM allots cores and then allows the whole machine.
    if granted and granted["of"] == len(machine) and all(cores):
        return [cores[position] for position in granted["cores"]]
    return [core for core in cores if core] or [(cpu,) for cpu in sorted(allowed)]


def one_thread_a_core(cores: Sequence[Core], count: int) -> list[int]:
    """`count` CPUs. A core's second thread is taken only when every core is in use."""
    turns = range(max(map(len, cores)))
    return [core[turn] for turn in turns for core in cores if turn < len(core)][:count]


def busy_cpus() -> set[int]:
    """Those that work for over half of the next moment."""
    before = _cpu_ticks()
    time.sleep(_LOAD_WINDOW_S)
    busy = set()
    for cpu, (working, idle) in _cpu_ticks().items():
        working_before, idle_before = before.get(cpu, (working, idle))
        if working - working_before > idle - idle_before:
            busy.add(cpu)
    return busy


def _cpu_ticks() -> dict[int, tuple[int, int]]:
    """The clock ticks for which each CPU has worked, and has been idle or waited for a disk."""
    ticks = {}
    with suppress(OSError):
        for line in Path("/proc/stat").read_text().splitlines():
            name, *columns = line.split()
            if name.startswith("cpu") and name != "cpu":
                user, nice, system, idle, iowait, *rest = map(int, columns[:8])
                ticks[int(name[3:])] = user + nice + system + sum(rest), idle + iowait
    return ticks


def cores_by_rank(ranks: int, count: int, device: str) -> tuple[list[list[int]], Finding | None]:
    """`count` of this process's CPUs for each local rank, and a warning if some are far off.

    torchrun's `--numa-binding` would give a rank a whole domain, and raise if the job has none.
    """
    allowed = affinity()
    if device != "cuda":
        return share_cores(allowed, [set()] * ranks, count), None
    near = [set(cpus_near_gpu(rank)) for rank in range(ranks)]
    if not all(near):
        # GPUs are seldom numbered as their cores are, so a guess would hold most ranks far off.
        message = "the cores near each GPU are not known, so a node's ranks share their cores"
        remedy = "use a newer torch, or set slurm.bind to auto"
        return [allowed[: ranks * count]] * ranks, Finding("gpu-locality", message, remedy)
    shares = share_cores(allowed, near, count, [socket_cpus(cpus) for cpus in near])
    far = []
    for rank, share in enumerate(shares):
        # No request gets a rank more near cores than the node has for it.
        domain = len(cores_of(near[rank]) or near[rank])
        available = max(1, int(_FOR_JOBS * domain) // near.count(near[rank]))
        if len(near[rank].intersection(share)) < min(len(share), available):
            far.append(str(rank))
    if not far:
        return shares, None
    message = f"the job has too few cores near the GPUs of local ranks {', '.join(far)}"
    return shares, Finding("binding", message, "ask for whole nodes with slurm.options.exclusive")


def share_cores(
    allowed: list[int], near: list[set[int]], count: int, sockets: Sequence[set[int]] = ()
) -> list[list[int]]:
    """`count` CPUs for each rank: those `near` its GPU, then those of its socket, then any.

    With too few, ranks share.
    """
    if len(allowed) < len(near):
        return [[allowed[rank % len(allowed)]] for rank in range(len(near))]
    count = min(count, len(allowed) // len(near))
    free = list(allowed)
    shares: list[list[int]] = [[] for _ in near]
    anywhere = [set(allowed)] * len(near)
    for wanted in (near, sockets or near, anywhere):
        for rank, share in enumerate(shares):
            share += [cpu for cpu in free if cpu in wanted[rank]][: count - len(share)]
            free = [cpu for cpu in free if cpu not in share]
    return shares


def add_warning(path: Path, warning: Finding) -> None:
    """Append to an attempt's `warnings.jsonl`."""
    with path.open("a", encoding="utf-8") as warnings:
        print(json.dumps(asdict(warning)), file=warnings)
