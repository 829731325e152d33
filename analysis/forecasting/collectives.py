"""How the collectives that a run was seen to make grow with the job.

A job grows by more replicas, or by more shards of one, so the groups that do that get larger.
Those of a fixed tensor or pipeline split, and those inside a node, stay as they are.
"""

import math
from collections.abc import Iterator
from statistics import fmean

from hpcbench.analysis.measurements import CPU_RANKS, Repeat
from hpcbench.analysis.points import Point
from hpcbench.probe.records import Exchange

_MESSAGES = ("send", "recv")
_SHARDING = ("all-gather", "reduce-scatter")


def are_timed(point: Point) -> bool:
    """Whether every run has the time of some collectives that grow."""
    return all(sum(map(_time_s, _growing(each))) for each in point.measurements)


def growing_s(point: Point, size: int, passes: float) -> float:
    """A step's time in the collectives that grow, at `size` with `passes` times the passes."""
    return fmean(
        sum(_grown_s(each, exchange, size, passes) for exchange in _growing(each))
        for each in point.measurements
    )


def growing_share(point: Point, largest: Point) -> float:
    """The share of a point's collective time that is in kinds which grow beyond `largest`."""
    seen = largest.measurements[0]
    fixed = {_kind(each) for each in seen.exchanges if not _grows(seen, each)}
    exchanges = [exchange for each in point.measurements for exchange in each.exchanges]
    total_s = sum(map(_time_s, exchanges))
    fixed_s = sum(_time_s(each) for each in exchanges if _kind(each) in fixed)
    return 1 - fixed_s / total_s if total_s else 1.0


def gathers_between_nodes(repeat: Repeat) -> bool:
    """Whether most of what grows is the sharding of weights, as under FSDP and ZeRO-3."""
    growing = list(_growing(repeat))
    gathered = sum(each.bytes for each in growing if each.name == "all-gather")
    return gathered > sum(each.bytes for each in growing) / 4


def _growing(repeat: Repeat) -> Iterator[Exchange]:
    return (each for each in repeat.exchanges if _grows(repeat, each))


def _grows(repeat: Repeat, exchange: Exchange) -> bool:
    if exchange.nodes == 1 or exchange.name in _MESSAGES:
        return False
    degrees = dict(repeat.layout)
    if exchange.ranks in (repeat.size, repeat.replicas):
        return True
    splits = [degrees.get("tp"), degrees.get("cp"), repeat.size // repeat.replicas]
    if (degrees.get("dp_replicate") or 1) > 1 and exchange.name in _SHARDING:
        splits.append(degrees.get("dp_shard"))
    return exchange.ranks not in splits


def _kind(exchange: Exchange) -> tuple[str, int, int]:
    return exchange.name, exchange.ranks, exchange.nodes


def _time_s(exchange: Exchange) -> float:
    """In the step if that is known, and else with no training beside it."""
    return exchange.time_s or exchange.alone_s or 0.0


def _grown_s(repeat: Repeat, exchange: Exchange, size: int, passes: float) -> float:
    is_sharding = exchange.name in _SHARDING
    # Gloo, and any gather or scatter, pass data round one ring of ranks. NCCL's trees reduce inside
    # a node first, so two nodes exchange half as much each as very many do.
    is_ring = is_sharding or repeat.setup.unit == CPU_RANKS
    known = exchange.ranks if is_ring else exchange.nodes
    peers = known * size / repeat.size
    hops = (peers - 1) / (known - 1) if is_ring else math.log2(peers) / math.log2(known)
    # An all-reduce is a reduce-scatter and an all-gather, and has the latency of both.
    latency_s = (repeat.metrics.allreduce_latency_s or 0) / (2 if is_sharding else 1)
    time_s = _time_s(exchange)
    waits_s = min(latency_s * exchange.calls, time_s / 2)
    grown_s = (time_s - waits_s) * (1 - 1 / peers) / (1 - 1 / known) + waits_s * hops
    return grown_s * passes if is_sharding and gathers_between_nodes(repeat) else grown_s
