"""The evaluation pass, after the timed window, with its own speed and memory."""

import math
import time
from typing import Any

import torch
import torch.distributed as dist

from hpcbench.workloads.data.samples import Samples
from hpcbench.workloads.engines import dataloader, step
from hpcbench.workloads.engines.context import EngineContext
from hpcbench.workloads.models.attention import assuming


@torch.no_grad()
def evaluate(context: EngineContext, model: torch.nn.Module, dataset: Samples) -> dict[str, float]:
    """The task's scores and the loss over each sample exactly once, and the pass's speed."""
    measurement, run, size = context.measurement, context.job.run, len(dataset)
    starts = range(0, size, run.micro_batch)
    mine = [
        list(range(size)[start : start + run.micro_batch])
        for start in starts[context.rank :: run.gpus]
    ]
    # FSDP needs every rank in every forward pass, so a rank with a batch less runs a spare one.
    spare = [[0]] * (len(starts[:: run.gpus]) - len(mine))
    measurement.announce("evaluating", len(mine))
    model.eval()
    measurement.memory_stage("eval")
    began = time.perf_counter()
    loader = dataloader.loader_of(context, dataset, mine + spare)
    rows = []
    for number, batch in enumerate(dataloader.on_device(loader, context.device)):
        with (
            torch.compiler.set_stance("force_eager"),  # or compiling would be timed with the pass
            step.autocast(context.job.workload, context.device.type),
            assuming(batch.padding),
        ):
            outputs = model(**batch.tensors)
        if number < len(mine):
            predictions, labels = (t.cpu() for t in context.task.predict(outputs, batch.tensors))
            rows.append((predictions, labels, outputs.loss.item() * batch.targets, batch.tokens))
        del outputs  # or two batches' logits would be held at once
        measurement.tick(number + 1)
    seconds = time.perf_counter() - began
    measurement.memory_stage(None)

    ranks: list[Any] = [(seconds, rows)] * run.gpus
    if run.gpus > 1:
        dist.all_gather_object(ranks, (seconds, rows))
    seconds = max(seconds for seconds, _ in ranks)
    predicted, labelled, losses, tokens = zip(
        *(row for _, rows in ranks for row in rows), strict=True
    )
    labels = torch.cat(labelled)
    figures = context.task.score(torch.cat(predicted), labels) | {
        "loss": sum(losses) / len(labels),
        "samples": size,
        "time_s": seconds,
        "samples_per_s": size / seconds,
        "tokens_per_s": sum(tokens) / seconds,
    }
    return {name: value for name, value in figures.items() if math.isfinite(value)}
