"""The trainer engine: Hugging Face Trainer as it comes, measured by the public callback."""

import tempfile
from typing import Any

import torch
from accelerate import ParallelismConfig
from transformers import PrinterCallback, Trainer, TrainingArguments

from hpcbench.callback import BenchmarkCallback
from hpcbench.workloads.engines import parallel
from hpcbench.workloads.engines.context import EngineContext

_ENDLESS = 10**9


class _Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """A lone process would spread itself over every GPU that it can see."""
        return min(1, int(super().n_gpu))


def run(context: EngineContext, model: torch.nn.Module) -> None:
    """Train or infer until the Recorder has enough."""
    with tempfile.TemporaryDirectory() as unused:
        trainer = Trainer(
            model,
            _arguments(context, model, unused),
            data_collator=context.task.collate,
            train_dataset=context.dataset,
        )
        if context.job.workload.precision == "fp32":
            # With `torch_compile`, both transformers and Accelerate have just turned TF32 on.
            torch.set_float32_matmul_precision("highest")
        trainer.remove_callback(PrinterCallback)
        if context.job.workload.mode == "train":
            trainer.add_callback(BenchmarkCallback.within(context.measurement, context.shapes.add))
            trainer.train()
        else:
            _infer(context, trainer, model)


def _arguments(context: EngineContext, model: torch.nn.Module, folder: str) -> TrainingArguments:
    job, workload = context.job, context.job.workload
    chosen: dict[str, Any] = {}
    if workload.optimizer == "sgd":
        chosen["optim"] = "sgd"
    if context.sharded:
        blocks = sorted({type(block).__name__ for block in parallel.blocks_of(model)})
        settings = {"version": 2, "transformer_layer_cls_to_wrap": blocks}
        chosen |= {"fsdp": True, "fsdp_config": settings}
        if (layout := context.layout).dp_replicate > 1:
            mesh = ParallelismConfig(
                dp_replicate_size=layout.dp_replicate, dp_shard_size=layout.dp_shard
            )
            chosen["parallelism_config"] = mesh
    return _Arguments(
        folder,
        per_device_train_batch_size=job.run.micro_batch,
        gradient_accumulation_steps=job.run.grad_accum,
        max_steps=_ENDLESS,
        ddp_timeout=int(job.step_timeout.total_seconds()),
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        seed=workload.seed,
        use_cpu=workload.device == "cpu",
        fp16=workload.precision == "fp16",
        bf16=workload.precision == "bf16",
        torch_compile=workload.compile,
        dataloader_num_workers=job.loader_workers,
        dataloader_pin_memory=workload.device == "cuda",
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **chosen,
    )


def _infer(context: EngineContext, trainer: Trainer, model: torch.nn.Module) -> None:
    """The steps of `Trainer.predict`, which itself would keep all logits and cannot be stopped."""
    recorder, run = context.recorder, context.job.run
    context.measurement.watch(model)
    prepared = trainer.accelerator.prepare_model(model, evaluation_mode=True).eval()
    loader = trainer.get_train_dataloader()
    while not recorder.done:
        tokens = 0
        for number, batch in enumerate(recorder.timed(loader), 1):
            context.shapes.add(batch)
            tokens = tokens + context.task.tokens(batch)
            context.measurement.mark("other")
            trainer.prediction_step(
                prepared, context.task.inference_inputs(batch), prediction_loss_only=False
            )
            recorder.mark("forward")
            if number % run.grad_accum == 0:
                recorder.step(run.micro_batch * run.grad_accum, tokens)
                tokens = 0
