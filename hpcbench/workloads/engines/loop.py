"""The loop engine: Trainer's arithmetic, without its overheads."""

import gc
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from hpcbench.workloads.engines import dataloader, optimizations, parallel, step
from hpcbench.workloads.engines.context import EngineContext
from hpcbench.workloads.engines.dataloader import MicroBatch
from hpcbench.workloads.engines.optimizer import Updater


def run(context: EngineContext, model: torch.nn.Module) -> None:
    """Train or infer until the Recorder has enough."""
    workload = context.job.workload
    if context.device.type == "cpu":
        context.note(*optimizations.tune_for_cpu(workload, model))
    if workload.compile:
        _compile(context, model)
    wrapped = parallel.distribute(context, model)
    context.measurement.watch(wrapped)
    # Ranks build the same model from one seed, and must not draw the same dropout masks.
    torch.manual_seed(workload.seed + context.rank)
    if workload.mode == "train":
        _train(context, wrapped)
    else:
        _infer(context, wrapped)


def _compile(context: EngineContext, model: torch.nn.Module) -> None:
    """Only `forward`, so that DDP's and FSDP's own code stays outside the graph."""
    context.note("compile")
    if optimizations.compiles_whole_model(context.job.workload):
        optimizations.return_only_the_loss(model)
        parts = [model]
    else:
        context.note("compile-per-block")
        parts = parallel.blocks_of(model) or [model]
    for part in parts:
        part.forward = torch.compile(part.forward)


def _train(context: EngineContext, model: torch.nn.Module) -> None:
    recorder, updater = context.recorder, Updater(context, model)
    samples = context.job.run.micro_batch * context.job.run.grad_accum
    for batches in _steps(context):
        targets = max(1, sum(batch.targets for batch in batches))
        losses = []
        for batch in batches:
            with parallel.accumulating(model, last=batch is batches[-1]):
                loss = _forward(context, model, batch).loss
                # Weighted so that every label counts the same, as in one large batch.
                loss = loss * (batch.targets / targets)
                recorder.mark("forward")
                updater.backward(loss)
                recorder.mark("backward")
            losses.append(loss.detach())
        skipped = updater.update()
        recorder.mark("optimizer")
        tokens = sum(batch.tokens for batch in batches)
        recorder.measurement.step(samples, tokens, sum(losses[1:], losses[0]), skipped)


def _infer(context: EngineContext, model: torch.nn.Module) -> None:
    samples = context.job.run.micro_batch * context.job.run.grad_accum
    # One region for all steps, so that autocast converts the weights once.
    with step.autocast(context.job.workload, context.device.type):
        for batches in _steps(context):
            for batch in batches:
                _forward(context, model, batch)
                context.recorder.mark("forward")
            context.recorder.step(samples, sum(batch.tokens for batch in batches))


def _forward(context: EngineContext, model: torch.nn.Module, batch: MicroBatch) -> Any:
    return step.forward(context.task, model, batch.tensors, context.device.type, batch.padding)


def _steps(context: EngineContext) -> Iterator[list[MicroBatch]]:
    """Each step's micro-batches, on the device."""
    run, recorder = context.job.run, context.recorder
    size, ranks, seed = len(context.dataset), context.layout.replicas, context.job.workload.seed
    # One endless pass, so that the workers neither restart nor run dry between epochs.
    order = dataloader.Shuffled(size, run.micro_batch, context.rank, ranks, seed)
    loader = dataloader.loader_of(context, context.dataset, order)
    context.measurement.watch_loader(loader)
    stream = dataloader.on_device(loader, context.device)
    if context.device.type == "cuda":
        context.note("pinned-prefetch")
    per_epoch = size // (run.micro_batch * ranks)
    # A full collection walks every object of torch and transformers, for some 100 ms of a step.
    gc.collect()
    gc.freeze()
    while not recorder.done:
        epoch = recorder.timed(islice(stream, per_epoch))
        while batches := list(islice(epoch, run.grad_accum)):
            for batch in batches:
                context.shapes.add(batch.tensors)
            yield batches
