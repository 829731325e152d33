"""The built-in engine for `driver.py`, on the simulated CUDA device.

An attempt's `plant.txt` names a function below, which plants a delay or a bug. Each rank leaves
`gpu-RANK.json`: the device's faults, and its syncs and collectives in the third and fourth step.
"""

import json
import os
from contextlib import contextmanager

import pytest
import torch

from support import simulated_cuda, simulated_profiler

gpu = simulated_cuda.install()
simulated_profiler.install()

from hpcbench.probe.measurement import Measurement  # noqa: E402
from hpcbench.workloads.engines import optimizer  # noqa: E402
from hpcbench.workloads.engines.batch_shapes import BatchShapes  # noqa: E402
from hpcbench.workloads.tasks.base import Task  # noqa: E402
from support import engine_attempts  # noqa: E402

RANK = int(os.environ["RANK"])
DELAY_S = 0.2


def slow_loader(patch):
    collate = Task.collate
    patch.setattr(Task, "collate", lambda *args: gpu.sleep(DELAY_S) or collate(*args))


def slow_loader_of_rank_1(patch):
    if RANK == 1:
        slow_loader(patch)


def slow_gpu_of_rank_1(patch):
    patch.setattr(gpu, "kernel_s", gpu.kernel_s * (1 + RANK))


def slow_exchange(patch):
    patch.setattr(gpu, "collective_s", DELAY_S)


def no_cupti(patch):
    patch.setattr(simulated_profiler.Profile, "_kernel", lambda *args: None)


def two_nodes(patch):
    """For four ranks: two on each."""
    patch.setenv("GROUP_RANK", str(RANK // 2))


def shared_gpu(patch):
    patch.setattr(gpu, "serial", 7)


def mixed_devices(patch):
    patch.setattr(gpu, "name", ["NVIDIA H100 80GB HBM3", "NVIDIA A40"][RANK])


def tf32_by_default(patch):
    """As under TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1. Nothing is compiled, whatever the job asks."""
    torch.set_float32_matmul_precision("high")
    patch.setattr(torch, "compile", lambda model, **options: model)


def no_record_stream(patch):
    patch.setattr(torch.Tensor, "record_stream", lambda *args: None)


def no_wait_stream(patch):
    patch.setattr(torch.cuda.Stream, "wait_stream", lambda *args: None)


def event_read_early(patch):
    patch.setattr(torch.cuda.Event, "synchronize", lambda *args: None)


def tensor_left_on_host(patch):
    patch.setattr(optimizer.Updater, "backward", lambda self, loss: loss * torch.ones(1))


def loss_read_in_step(patch):
    backward = optimizer.Updater.backward
    patch.setattr(
        optimizer.Updater, "backward", lambda self, loss: (loss.item(), backward(self, loss))
    )


@contextmanager
def observed(folder):
    step, counts = Measurement.step, []

    def counted_step(*args, **kwargs):
        step(*args, **kwargs)
        counts.append((gpu.syncs.copy(), gpu.collectives.copy()))

    gpu.faults.clear()
    torch.set_float32_matmul_precision("highest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Measurement, "step", counted_step)
        if (plant := folder / "plant.txt").exists():
            patch.setattr(BatchShapes, "flops_per_sample", lambda *a, **k: None)  # to save time
            globals()[plant.read_text()](patch)
        yield
    syncs, collectives = (
        after - before for before, after in zip(counts[1], counts[3], strict=True)
    )
    seen = {"faults": gpu.faults, "syncs": syncs, "collectives": collectives}
    (folder / f"gpu-{RANK}.json").write_text(json.dumps(seen))


def attempt(folder):
    with observed(folder):
        engine_attempts.attempt(folder)
