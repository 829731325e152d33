"""`trainer.add_callback(BenchmarkCallback())`: measures a Hugging Face Trainer."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hpcbench.probe.measurement import Measurement
from hpcbench.probe.rank_sync import has_group
from hpcbench.probe.sensors.batches import LoaderPass
from hpcbench.probe.stopping import MIN_WARMUP
from hpcbench.probe.timeline import Pause


class BenchmarkCallback(TrainerCallback):
    """Does for a Trainer what the Recorder does for a loop, and stops it when enough is measured.

    Outside an hpcbench job it never stops the training, and only prints a summary.
    """

    def __init__(self) -> None:
        self._shared: Measurement | None = None
        self._on_batch: Callable[[dict[str, Any]], None] | None = None
        self._undo = ExitStack()
        self._in_step = self._awaits_batch = self._fetched = False
        self._idle_since = time.perf_counter()
        self._loader_pass: LoaderPass | None = None
        self._losses: list[torch.Tensor] = []
        self._loss_is_partial = False
        self._trained = 0
        self._loss_scale: Any = 0.0

    @classmethod
    def within(
        cls, measurement: Measurement, on_batch: Callable[[dict[str, Any]], None]
    ) -> BenchmarkCallback:
        """For hpcbench's own engine: drive a measurement that the caller will finish."""
        callback = cls()
        callback._shared, callback._on_batch = measurement, on_batch
        return callback

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._is_training():  # an error ended the last run, as under `auto_find_batch_size`
            self._abandon()
        self._measurement = measurement = self._shared or Measurement()
        self._model = model = objects["model"]
        trainer = _calling_trainer()
        # On the outermost wrapper, hooks stay out of compiled graphs and DataParallel's replicas.
        outer = trainer.model_wrapped if trainer else model
        measurement.watch(outer)
        measurement.watch_loader(objects.get("train_dataloader"))
        measurement.counter.use_model(model)
        untraced: Any = torch.compiler.disable
        self._undo.callback(
            outer.register_forward_pre_hook(untraced(self._before_forward), with_kwargs=True).remove
        )
        self._undo.callback(outer.register_forward_hook(untraced(self._after_forward)).remove)
        if fetch := getattr(trainer, "get_batch_samples", None):
            own = vars(trainer)
            own["get_batch_samples"] = lambda batches, *rest, **options: fetch(
                self._timed(batches), *rest, **options
            )
            self._undo.callback(own.pop, "get_batch_samples")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        loader = objects.get("train_dataloader")
        self._loader_pass = LoaderPass(loader) if hasattr(loader, "batch_sampler") else None
        self._micro_batch = args.per_device_train_batch_size
        self._measurement.begin()

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        # Trainer has fetched the step's batches, and then added up their labels over all ranks.
        self._measurement.mark("collective" if self._fetched else "wait")
        self._fetched = False
        self._in_step = self._awaits_batch = True
        if not self._shared:
            # The callback is not told where the backward pass begins, so it counts on a copy.
            self._measurement.counter.flops.begin_step(self._measurement.steps + 1, on_copy=True)

    def on_substep_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._measurement.mark("other" if self._awaits_batch else "backward")
        self._measurement.counter.backward()
        self._awaits_batch = True

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.on_substep_end(args, state, control)
        self._in_step = False

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        measurement = self._measurement
        measurement.mark("optimizer")
        samples, tokens = measurement.counter.end_step(decide=measurement.steps < MIN_WARMUP)
        measurement.step(samples, tokens, self._loss(args), self._skipped(objects["optimizer"]))
        self._trained += (samples or 0) * args.world_size
        self._idle_since = time.perf_counter()
        self._losses = []
        if measurement.done:
            control.should_training_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        # Trainer also calls this when it stops part of the way through.
        if state.epoch % 1 == 0:
            self._measurement.end_pass()
        if self._measurement.done:
            control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not self._is_training():
            return
        seconds, sizes = self._leave_out("checkpoint"), {}
        if self._measurement.settings and args.should_save:
            files = Path(args.output_dir, f"checkpoint-{state.global_step}").rglob("*")
            sizes = {file: file.stat().st_size for file in files if file.is_file()}
            self._measurement.mark("checkpoint")
        self._measurement.saved_checkpoint(seconds, sizes)

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._is_training():
            self._leave_out("validation")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._is_training():
            self._measurement.tick()

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        logs = objects.get("logs") or {}
        if "train_runtime" not in logs or not self._is_training():
            return
        own = {"train_runtime": float(logs["train_runtime"])}
        rate = float(logs.get("train_samples_per_second", 0))
        # Some releases divide the samples that were planned by the time until the early stop.
        if 0 < rate * own["train_runtime"] < 2 * self._trained:
            own["train_samples_per_second"] = rate
        self._measurement.notes.trainer = own

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._undo.close()
        if not self._shared:
            with closing(self._measurement) as measurement:
                measurement.counter.describe(measurement.notes)
                measurement.count_flops()
                measurement.finish()
        del self._measurement

    def _is_training(self) -> bool:
        """Whether `train` is running: a script may evaluate or log before it, or after."""
        return hasattr(self, "_measurement")

    def _abandon(self) -> None:
        self._undo.close()
        if not self._shared:
            self._measurement.close()
        self._in_step, self._losses = False, []

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._measurement.mark("other")
        self._fetched = True
        for batch in batches:
            self._measurement.mark("wait")
            if self._loader_pass:
                samples = self._loader_pass.samples_in(batch, self._micro_batch)
                self._measurement.counter.fetched(samples, batch)
            yield batch
        self._measurement.mark("wait")

    def _leave_out(self, pause: Pause) -> float:
        """Book the time since the step as a pause, and return it."""
        # Only rank 0 writes, and the others must not wait for it inside their next step.
        if self._measurement.settings and has_group():
            torch.distributed.barrier()
        self._measurement.mark(pause)
        since, self._idle_since = self._idle_since, time.perf_counter()
        return self._idle_since - since

    def _before_forward(self, model: object, inputs: Any, batch: dict[str, Any]) -> None:
        # A call without gradients, such as a rollout's, is part of the step but trains on nothing.
        if not (self._in_step and torch.is_grad_enabled()):
            return
        self._measurement.counter.forward(self._model, inputs, batch, repeated=False)
        if not self._awaits_batch:
            return
        self._awaits_batch = False
        self._measurement.saw([*inputs, *batch.values()])
        if self._on_batch:
            self._on_batch(batch)
        self._loss_is_partial = batch.get("num_items_in_batch") is not None

    def _after_forward(self, model: object, inputs: object, outputs: Any) -> None:
        if self._in_step:
            self._measurement.mark("forward")
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
            if torch.is_tensor(loss):
                # Copied, because Trainer goes on to scale it in place.
                self._losses.append(loss.detach().mean().clone())

    def _loss(self, args: Any) -> torch.Tensor | None:
        """This rank's part in the step's loss, which is the mean over the ranks."""
        if not self._losses:
            return None
        losses = torch.stack(self._losses)
        if not self._loss_is_partial:
            return losses.mean()
        return losses.sum() * (args.world_size if args.average_tokens_across_devices else 1)

    def _skipped(self, optimizer: Any) -> Any:
        """Whether fp16 overflowed, which lowers the scale. `get_scale` would make the host wait."""
        scale = getattr(getattr(optimizer, "scaler", None), "_scale", None)
        if scale is None:
            return False
        before, self._loss_scale = self._loss_scale, scale.clone()
        return scale < before


def _calling_trainer() -> Any:
    """Trainer hands its callbacks neither itself nor the model's wrappers."""
    callers = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
    return next((caller for caller in callers if isinstance(caller, Trainer)), None)
