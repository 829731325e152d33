"""What both engines share: the rank's device, its model and data, and what follows the steps."""

import os

import torch
import torch.distributed as dist
from accelerate import PartialState

from hpcbench.errors import HpcbenchError
from hpcbench.recorder import Recorder
from hpcbench.store.job import Job
from hpcbench.text import counted
from hpcbench.workloads.engines import dataloader, evaluation, loop, step
from hpcbench.workloads.engines.context import EngineContext
from hpcbench.workloads.tasks import load_task


class DeviceError(HpcbenchError):
    """The node lacks the device that the job needs."""

    failure_cause = "environment"


def run(job: Job, recorder: Recorder) -> None:
    workload, measurement = job.workload, recorder.measurement
    measurement.announce("joining the other ranks")
    device = _join_group(job)
    measurement.memory_stage("init")
    with measurement.computing("loading the model"):
        task = load_task(workload, job.prepared)
        model = task.model()
    dataset = dataloader.whole_steps(task.dataset(), job.run.global_batch)
    context = EngineContext(job, task, dataset, device, recorder)
    context.note(*step.set_up(task, model))
    measurement.notes.samples_per_epoch = len(dataset)
    measurement.notes.independent_ranks = workload.mode == "inference" and not context.sharded

    if workload.engine == "loop":
        loop.run(context, model)
    else:
        from hpcbench.workloads.engines import trainer  # takes seconds, which the loop need not pay

        trainer.run(context, model)

    if (held_out := task.eval_dataset()) is not None:
        measurement.notes.evaluation = evaluation.evaluate(context, model, held_out)
    if context.rank == 0:
        with measurement.computing("counting FLOPs"):
            flops = context.shapes.flops_per_sample(
                task.skeleton(), training=workload.mode == "train"
            )
        measurement.notes.flops_per_sample = flops


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join_group(job: Job) -> torch.device:
    kind, precision = job.workload.device, job.workload.precision
    torch.set_num_threads(job.threads)
    _require_gpus(kind, job.run.ranks_per_node)
    if job.run.gpus == 1:
        # The baseline of a speed-up must not pay for DDP, as Trainer would under torchrun.
        os.environ.pop("LOCAL_RANK", None)
        device = torch.device(kind)
    else:
        backend = "gloo" if kind == "cpu" else "nccl"
        device = PartialState(cpu=kind == "cpu", backend=backend, timeout=job.step_timeout).device
    if kind == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        name = torch.cuda.get_device_name(device)
        raise DeviceError(f"{name} has no bf16; set workload.precision to fp16 or fp32")
    if kind == "cuda":
        # Containers set TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which changes the default to tf32.
        torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    return device


def _require_gpus(kind: str, needed: int) -> None:
    if kind == "mps" and not torch.backends.mps.is_available():
        raise DeviceError("no GPUs found: this torch has no mps device; use device: cpu")
    if kind == "cuda" and not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        cause = "check the job's GPU request and the driver" if built else "this torch is CPU-only"
        raise DeviceError(f"no GPUs found, and the job is to run on cuda: {cause}")
    found = torch.cuda.device_count() if kind == "cuda" else 1
    if kind != "cpu" and found < needed:
        raise DeviceError(f"{needed} ranks need a GPU each; the node has {counted(found, 'GPU')}")
