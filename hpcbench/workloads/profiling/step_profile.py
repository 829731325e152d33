"""The parameters, FLOPs and memory of one step on one device."""

import time
from functools import partial
from pathlib import Path

import psutil
import torch

from hpcbench.errors import HpcbenchError, SettingError
from hpcbench.files import Record
from hpcbench.probe.flops.counting import counting
from hpcbench.probe.flops.fake_tensors import ModelInputs
from hpcbench.spec import BatchSpec
from hpcbench.spec.workload import Workload
from hpcbench.workloads.data import hub
from hpcbench.workloads.engines import step
from hpcbench.workloads.models.pretrained import quiet
from hpcbench.workloads.profiling.footprint import Footprint
from hpcbench.workloads.profiling.module_tree import PassCosts, cost_by_module
from hpcbench.workloads.profiling.step_inputs import step_inputs
from hpcbench.workloads.profiling.step_memory import estimate_memory, measure_memory
from hpcbench.workloads.tasks.base import Task


class Passes(Record):
    """A figure for the forward pass and for the backward pass."""

    forward: int | float
    backward: int | float


class _Figures(Record):
    parameters: int
    trainable_parameters: int
    flops_per_sample: Passes
    macs_per_sample: Passes
    latency_s: Passes | None
    """For the whole micro-batch."""


class Module(_Figures):
    """A module with everything inside it. The model itself has the name ''."""

    name: str
    type: str


class Memory(Record):
    estimated: Footprint
    measured: Footprint | None


class Profile(_Figures):
    """One step of a workload. What was not measured is None."""

    model: str
    device: str
    precision: str
    micro_batch: int
    seq_len: int
    modules: list[Module]
    """Each module before those inside it."""
    memory: Memory


def profile_step(workload: Workload, sizes: BatchSpec, cache: Path, *, estimate: bool) -> Profile:
    """Profile one micro-batch. With `estimate`, only on fake tensors."""
    size, accumulating = sizes.per_device, sizes.grad_accum > 1
    with quiet():
        task, model, batch = step_inputs(workload, cache, size)
        try:
            estimated = estimate_memory(task, model, batch, accumulating=accumulating)
            with counting(model, batch) as (twin, inputs, counter):
                run = partial(step.forward, task, twin, inputs, "cpu")
                flops = cost_by_module(twin, run, lambda: counter.total)
        except (RuntimeError, AssertionError) as error:
            raise HpcbenchError(
                f"{workload.model} cannot run on fake tensors, so it cannot be "
                f"profiled; `submit --smoke` measures it ({hub.first_line(error)})"
            ) from error
        measured, seconds = None, None
        if not estimate:
            _check_room(workload.device, estimated)
            measured = measure_memory(task, batch, accumulating=accumulating)
            seconds = _latency(task, batch)
    modules = [
        _module(name, module, flops, seconds, size) for name, module in model.named_modules()
    ]
    return Profile(
        model=workload.model,
        device=workload.device,
        precision=workload.precision,
        micro_batch=size,
        seq_len=workload.seq_len,
        modules=modules,
        memory=Memory(estimated=estimated, measured=measured),
        **modules[0].model_dump(exclude={"name", "type"}),
    )


def _check_room(device: str, estimated: Footprint) -> None:
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().available
    if (need := estimated.peak_bytes or 0) > free:
        raise SettingError(
            "batch.per_device",
            f"a step needs about {need / 2**30:,.1f} GiB, and the {device} here has "
            f"{free / 2**30:,.1f} GiB free; lower it, or use --estimate",
        )


def _latency(task: Task, batch: ModelInputs) -> PassCosts:
    model, device = task.model(), task.workload.device
    inputs = {name: tensor.to(device) for name, tensor in batch.items()}

    def clock() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def timed() -> PassCosts:
        model.zero_grad()
        return cost_by_module(model, lambda: step.forward(task, model, inputs, device), clock)

    model.to(device).train(task.workload.mode == "train")
    timed()  # warm-up
    return timed()


def _module(
    name: str,
    module: torch.nn.Module,
    flops: PassCosts,
    seconds: PassCosts | None,
    size: int,
) -> Module:
    forward, backward = (round(shares[name] / size) for shares in flops)
    return Module(
        name=name,
        type=type(module).__name__,
        parameters=sum(p.numel() for p in module.parameters()),
        trainable_parameters=sum(p.numel() for p in module.parameters() if p.requires_grad),
        flops_per_sample=Passes(forward=forward, backward=backward),
        macs_per_sample=Passes(forward=forward // 2, backward=backward // 2),
        latency_s=seconds and Passes(forward=seconds[0][name], backward=seconds[1][name]),
    )
