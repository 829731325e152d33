"""How long a measured step would take after a change. Times are in seconds."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from statistics import median_low

from hpcbench.analysis.loss.step import Step

STARVED = 0.05
"""The share of a step in waits for data from which the loader sets the pace."""


def with_free_data(step: Step) -> float:
    if not step.ranks:
        return step.time_s - (step.data_s or 0)
    ranks = [replace(rank, data_s=0.0) for rank in step.ranks]
    return step.with_ranks(ranks).time_s - step.passing_data_s


def loader_work_s(step: Step, workers: int) -> float:
    """The time that one process needs for a step's data, if `workers` load it now."""
    if workers == 0:
        return step.data_s or 0.0
    # Workers load while the step computes, so where they set the pace they are never idle.
    return workers * step.time_s


def with_workers(step: Step, workers: int, new_workers: int) -> float:
    return max(with_free_data(step), loader_work_s(step, workers) / new_workers)


def with_comm(step: Step, comm_s: float) -> float:
    """With this much unhidden communication. A loader that sets the pace would go on doing so."""
    return max(step.time_s - (step.comm_s or 0) + comm_s, _loader_pace_s(step))


def with_compute(step: Step, factors: Mapping[int, float]) -> float:
    """With the compute of some ranks multiplied."""
    ranks = [
        replace(rank, compute_s=rank.compute_s * factors.get(index, 1))
        for index, rank in enumerate(step.ranks)
    ]
    return max(step.with_ranks(ranks).time_s, _loader_pace_s(step))


def with_other_nodes(step: Step, hosts: Collection[str]) -> Step:
    """The step if the ranks on these hosts waited no longer for data than the others do."""
    others = [rank.data_s for rank in step.ranks if rank.host not in hosts]
    if not others:
        return step
    usual_s = median_low(others)
    ranks = [
        replace(rank, data_s=min(rank.data_s, usual_s)) if rank.host in hosts else rank
        for rank in step.ranks
    ]
    return step.with_ranks(ranks)


def with_even_batches(step: Step) -> float:
    """With equal inputs on every rank in every step. A slow rank stays slow."""
    pairs = zip(step.ranks, step.evened_compute_s(), strict=True)
    evened = step.with_ranks([replace(rank, compute_s=time_s) for rank, time_s in pairs])
    passing_s = step.latest.wait_s - step.passing_data_s
    return max(evened.time_s - passing_s, _loader_pace_s(step))


def with_batch(
    step: Step, samples: float, compute: float, comm: float, *, is_pipeline: bool = False
) -> float:
    """With the samples, the compute and the communication of a step multiplied by these factors.

    The result is the time for as many samples as the step has now.
    """
    latest, comm_s = step.latest, step.comm_s or 0
    own_s = max(rank.data_s * samples + rank.compute_s * compute for rank in step.ranks)
    # Chance delays partly cancel over a longer step, and a pipeline fills once in each.
    wait_s = latest.wait_s * (1 if is_pipeline else math.sqrt(samples))
    other_s = step.time_s - latest.own_s - latest.wait_s - comm_s
    time_s = own_s + wait_s + comm_s * comm + other_s * samples
    return max(time_s / samples, _loader_pace_s(step))


def _loader_pace_s(step: Step) -> float:
    """The shortest step that the loader's workers are known to allow."""
    longest_s = max((rank.data_s for rank in step.ranks), default=step.data_s or 0)
    is_starved = step.loader_workers and longest_s > STARVED * step.time_s
    return step.time_s if is_starved else 0.0
