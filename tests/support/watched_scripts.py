"""Scripts whose collectives are known, for `driver.py` on two ranks. Sleeping stands for compute.

An attempt's folder is named after the function to run in it.
"""

import hashlib
import os
import time
from contextlib import nullcontext
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from hpcbench import Recorder
from support.skipped_sync import SkippedExchange
from support.slow_network import slow_down
from support.wrapped_scripts import DELAY_S, RANK, WIDTH, batches, layers, note, sharded, train


def average(model):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)


def split_layers():
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    return parallel.parallelize_module(layers(), init_device_mesh("cpu", (2,)), plan)


def by_hand():
    """Two transfers of half the delay each, after rank 1 has computed for longer on more."""
    model = layers()
    restore, steps = slow_down("allreduce_", DELAY_S / 2), iter(range(100))
    train(
        model,
        loader=(batch.repeat(1, 1 + RANK).view(2, -1, WIDTH) for batch in batches()),
        before=lambda _: time.sleep(DELAY_S * (1 + RANK)),
        after=lambda _: [average(model), next(steps) == 10 and restore()],
    )


def hidden():
    """Rank 0 is early, but has other work until rank 1 has come and the transfer is over."""

    def work(_):
        time.sleep(DELAY_S * RANK)
        handle = dist.all_reduce(torch.ones(8), async_op=True)
        time.sleep(DELAY_S * (2 - RANK))
        handle.wait()

    train(DistributedDataParallel(layers()), before=work)


def tensor_parallel():
    model = split_layers()
    slow_down("allreduce_", DELAY_S)
    train(model, loader=[torch.ones(2, WIDTH)] * 100, before=lambda _: time.sleep(DELAY_S * RANK))


def pipeline():
    """Each stage waits while the other computes, and the first learns late that it has sent."""

    def stage(_):
        message = torch.ones(100)
        if RANK == 0:
            time.sleep(DELAY_S)
            sending = dist.isend(torch.ones(100), 1)
            dist.recv(message, 1)
            sending.wait()
        else:
            dist.recv(message, 0)
            time.sleep(DELAY_S)
            dist.send(message, 0)

    train(layers(), before=stage)


def collectives_in_a_pause():
    def validate(recorder):
        with recorder.paused("validation"):
            dist.broadcast(torch.ones(1), 0)

    model = DistributedDataParallel(layers())
    slow_down("broadcast_", DELAY_S)
    train(model, before=lambda _: time.sleep(2 * DELAY_S), after=validate)


def no_collectives():
    train(layers())


def against_skipped_sync(model, operator):
    def step():
        began = time.perf_counter()
        time.sleep(DELAY_S)
        model(torch.ones(2, WIDTH)).sum().backward()
        return time.perf_counter() - began

    slow_down(operator, DELAY_S)
    train(model, before=lambda _: time.sleep(DELAY_S))
    with_sync = median(step() for _ in range(3))
    with SkippedExchange() as skipped:
        skipped.cut_off(model, [])
        note(gain_s=with_sync - median(step() for _ in range(3)))


def ddp_against_skipped_sync():
    against_skipped_sync(DistributedDataParallel(layers()), "allreduce_")


def fsdp_against_skipped_sync():
    against_skipped_sync(sharded((2,)), "_reduce_scatter_base_")


def weights_after(model, measured, after=lambda _: None):
    """A digest of them after 14 steps, which outlast the measurement."""
    optimizer = torch.optim.AdamW(model.parameters())
    with Recorder(model) if measured else nullcontext() as recorder:
        for _, batch in zip(range(14), batches(), strict=False):
            torch.nn.functional.dropout(model(batch)).square().mean().backward()
            after(model)
            optimizer.step()
            optimizer.zero_grad()
            if measured:
                recorder.step(samples=2)
    shards = (getattr(weight, "_local_tensor", weight).detach() for weight in model.parameters())
    return hashlib.sha256(b"".join(shard.numpy().tobytes() for shard in shards)).hexdigest()


def twice(make, **options):
    note(weights=[weights_after(make(), measured, **options) for measured in (False, True)])


def weights_ddp():
    twice(lambda: DistributedDataParallel(layers()))


def weights_fsdp():
    twice(lambda: sharded((2,)))


def weights_tensor_parallel():
    twice(split_layers)


def weights_by_hand():
    twice(layers, after=average)


def dies_in_a_watched_step():
    steps = iter(range(100))
    train(DistributedDataParallel(layers()), before=lambda _: next(steps) == 6 and os._exit(0))


def dies_timing_collectives():
    dist.all_reduce = lambda *args, **options: os._exit(0)  # DDP does not call it
    train(DistributedDataParallel(layers()))


def watching_fails():
    dist.get_process_group_ranks = None
    train(layers(), after=lambda _: dist.all_reduce(torch.ones(1)))


def untouched_window():
    seen = []

    def look(_):
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        seen.append(has_kernel("c10d::allreduce_", "BackendSelect"))

    wait = vars(dist.Work)["wait"]
    train(DistributedDataParallel(layers()), before=look)
    look(None)
    note(watched=seen, restored=vars(dist.Work)["wait"] is wait)


def attempt(folder):
    dist.init_process_group("gloo")
    globals()[folder.name]()
