"""The built-in engine for `driver.py`, showing what `compile` hands to inductor.

The graphs run eagerly. Each rank leaves `compiled-RANK.json`, with the attention calls in them,
their breaks and largest outputs, and the gradient exchanges that DDP made in each step.
"""

import json
import os
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from hpcbench.probe.measurement import Measurement
from hpcbench.workloads.engines import parallel
from support import engine_attempts


@contextmanager
def observed(folder):
    attention, outputs, exchanges = [], [], [0]
    distribute, step = parallel.distribute, Measurement.step

    def backend(graph, inputs):
        for part in graph.modules():
            for node in getattr(getattr(part, "graph", None), "nodes", ()):
                if "scaled_dot_product_attention" in str(node.target):
                    attention.append("causal" if node.kwargs["attn_mask"] is None else "masked")

        def run(*values):
            results = graph.forward(*values)
            outputs.append({"largest": max(r.numel() for r in results), "trains": trains})
            return results

        trains = torch.is_grad_enabled()
        return run

    def count_exchange(state, bucket):
        exchanges[-1] += bucket.is_last()
        return allreduce_hook(state, bucket)

    def distribute_and_count(*args):
        model = distribute(*args)
        if isinstance(model, DistributedDataParallel):
            model.register_comm_hook(None, count_exchange)
        return model

    torch.compiler.reset()
    counters.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        patch.setattr(parallel, "distribute", distribute_and_count)
        patch.setattr(Measurement, "step", lambda *args: (step(*args), exchanges.append(0)))
        yield
    seen = {
        "attention": attention,
        "breaks": list(counters["graph_break"]),
        "outputs": outputs,
        "exchanges": exchanges,
    }
    (folder / f"compiled-{os.environ['RANK']}.json").write_text(json.dumps(seen))


def attempt(folder):
    with observed(folder):
        engine_attempts.attempt(folder)
