"""The built-in engine for `driver.py`, on a real GPU.

An attempt's `plant.txt` names a function below, which changes or watches the attempt.
"""

import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hpcbench.probe.measurement import Measurement
from hpcbench.store.job import Job
from hpcbench.workloads.engines import optimizer
from hpcbench.workloads.engines.context import EngineContext
from support import engine_attempts


def after_each_step(patch, action):
    step, numbers = Measurement.step, iter(range(1, 10**9))
    patch.setattr(Measurement, "step", lambda *a, **k: (step(*a, **k), action(next(numbers))))


def set_sync_debug_mode(mode):
    if torch.cuda.is_initialized():
        torch.cuda.set_sync_debug_mode(mode)


def group_of_one(patch, job, folder):
    """One rank would run the bare model. This makes it go through NCCL."""
    if not dist.is_initialized():
        dist.init_process_group("nccl" if job.workload.device == "cuda" else "gloo")
    sharded = job.workload.parallel != "ddp"
    layout = SimpleNamespace(dp_replicate=1 if sharded else 2, dp_shard=1, replicas=1)
    patch.setattr(EngineContext, "layout", layout)
    patch.setattr(EngineContext, "sharded", sharded)


def syncs_raise(patch, job, folder):
    """In all timed steps but the last, at whose end the Recorder reads its clocks."""
    first, count = job.measure.warmup_steps, job.measure.steps
    modes = {first: "error", first + count - 1: "default"}
    after_each_step(patch, lambda n: n in modes and set_sync_debug_mode(modes[n]))


def wall_clock(patch, job, folder):
    """Leaves the timed window's length in `wall.txt`. On a GPU, the host runs far ahead."""
    device, times = torch.get_device_module(job.workload.device), []
    update, matrix = optimizer.Updater.update, torch.ones(64, 64)
    if job.workload.device == "cuda":
        matrix = torch.ones(8192, 8192, device="cuda")
    patch.setattr(optimizer.Updater, "update", lambda self: (matrix @ matrix, update(self))[1])
    step, first = Measurement.step, job.measure.warmup_steps
    numbers = iter(range(1, 10**9))

    def timed_step(*args):
        if next(numbers) in (first, first + job.measure.steps):
            device.synchronize()
            times.append(time.perf_counter())
            (folder / "wall.txt").write_text(str(times[-1] - times[0]))
        step(*args)

    patch.setattr(Measurement, "step", timed_step)


@contextmanager
def planted(folder):
    job = Job.load(folder)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as after:
        after.callback(set_sync_debug_mode, "default")
        if (plant := folder / "plant.txt").exists():
            globals()[plant.read_text()](patch, job, folder)
        yield


def attempt(folder):
    with planted(folder):
        engine_attempts.attempt(folder)
