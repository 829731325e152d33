"""The stages of a measurement on one rank: warm-up, the timed window, extra steps, the result."""

import json
import math
import os
import sys
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcbench.cluster.kit.network import TrafficMeter
from hpcbench.launch.results import corrections, result_builder
from hpcbench.launch.results.metrics import Figures
from hpcbench.probe import stopping
from hpcbench.probe.alone import AloneTimer
from hpcbench.probe.facts import EngineNotes, RankReport
from hpcbench.probe.progress import Progress
from hpcbench.probe.rank_sync import RankSync
from hpcbench.probe.sensors import environment, host, loaders
from hpcbench.probe.sensors.devices import Device, find_device
from hpcbench.probe.sensors.memory import MemoryStages
from hpcbench.probe.sensors.nvml import Monitor
from hpcbench.probe.sensors.tracing import Tracer
from hpcbench.probe.stopping import StepHistory, StopDecision
from hpcbench.probe.timeline import Lap, Timeline
from hpcbench.probe.warmup import WarmupSigns
from hpcbench.spec.measure import Measure
from hpcbench.store.job import Job, attempt_folder
from hpcbench.text import one_line

if TYPE_CHECKING:
    import torch

    from hpcbench.probe.communication.probe import CommunicationProbe
    from hpcbench.probe.flops.batch_shapes import BatchShapes
    from hpcbench.probe.sensors.checkpoint import CheckpointProbe
    from hpcbench.probe.sensors.model import ModelProbe

_HASHED_BATCHES = 8
_COUNTED_BATCHES = 64
_READ_EVERY = 64
_WAIT_AFTER_ERROR = timedelta(seconds=30)


class Overrun(BaseException):
    """Ends a loop that goes on long after the measurement. The Recorder's block swallows it."""


class Measurement:
    """One rank's measurement, driven by the Recorder, the Trainer callback or an engine.

    Callers use its public names, and add their own facts to `notes`. The order of calls is
    `watch`, `begin`, then `mark`, `saw` and `step` for each step until `done`, then `finish`.
    """

    def __init__(self) -> None:
        self._folder = attempt_folder()
        self.job = Job.load(self._folder) if self._folder else None
        if self.job and self.job.workload.timing != "recorder":
            # The launcher times this program as a whole, so it must not be cut short.
            self._folder = self.job = None
        self._measure = self.job.measure if self.job else Measure()
        self.notes = EngineNotes()
        self._report = RankReport()
        self._progress = Progress()
        self._memory = MemoryStages()
        self.announce, self.tick = self._progress.enter, self._progress.tick
        self.computing, self.memory_stage = self._progress.computing, self._memory.enter
        self._rank_sync = RankSync(self.job.hang_timeout if self.job else None)
        self._inference = bool(self.job and self.job.workload.mode == "inference")
        self._timeline = Timeline(keep_batches=self._inference)
        self._model: ModelProbe | None = None
        self._communication: CommunicationProbe | None = None
        self._checkpoint: CheckpointProbe | None = None
        self._collector: environment.CollectorClock | None = None
        self._device: Device | None = None
        self._loader: Iterable[Any] | None = None
        self.done = False

        self._began, self._training = time.time(), False
        self._passes = self._batches = self._batches_in_pass = self._grace_steps = 0
        self._data_digest = b""
        self._monitor: Monitor | None = None
        self._traffic: TrafficMeter | None = None
        self._signs = WarmupSigns()
        self._next_check = 1
        self._after_window: Generator[None] | None = None
        if self.rank == 0 and self._folder:
            self._progress.start(self._folder)

    @property
    def rank(self) -> int:
        self._rank_sync.look_for_group()
        return self._rank_sync.rank

    def watch(self, model: "torch.nn.Module") -> None:
        """Name the model, inside its DDP or FSDP wrapper if any. A later call replaces it."""
        from hpcbench.probe.communication.probe import CommunicationProbe  # these load torch
        from hpcbench.probe.sensors.checkpoint import CheckpointProbe
        from hpcbench.probe.sensors.model import ModelProbe

        if self._model:
            self._model.close()
        self._model = ModelProbe(model)
        self._communication = CommunicationProbe(self._model, self._report.communication)
        if self.job:
            self._model.watch_precision()
        if self._checkpoint:
            self._checkpoint.model = model
        elif self._measure.checkpoint:
            self._checkpoint = CheckpointProbe(model, training=not self._inference)

    def watch_loader(self, loader: Iterable[Any] | None) -> None:
        """Name the training data's loader, to be timed on its own. The first call counts."""
        if self._loader is None:
            self._loader = loader

    def mark(self, lap: Lap) -> None:
        """Book the time since the previous mark or step as `lap`."""
        if not self.done:
            self._timeline.mark(lap)

    def saved_checkpoint(self, seconds: float, files: Mapping[Any, int]) -> None:
        """Note the sizes of files that the script saved. Those of one step are one checkpoint."""
        before_s, known = self._report.saves.get(self._timeline.steps, (0.0, {}))
        sizes = known | {str(path): size for path, size in files.items()}
        self._report.saves[self._timeline.steps] = before_s + seconds, sizes

    def count_flops(self, shapes: "BatchShapes", model: "torch.nn.Module") -> None:
        """Count the unwrapped model's FLOPs per sample, on the rank that writes the result."""
        if self.job and self.rank == 0:
            with self.computing("counting FLOPs"):
                flops = shapes.flops_per_sample(model, training=not self._inference)
                self.notes.flops_per_sample = flops

    def begin(self) -> None:
        """End the set-up, and start the first step."""
        if not self._training:
            self._began = time.time()
            if device := find_device(self._model.model if self._model else None):
                device.clock()
            self._start_training()
            self._timeline.mark("setup")

    def saw(self, batch: Any) -> None:
        """Count a batch that goes into the model, and add the first few to the data checksum."""
        self._batches += 1
        self._batches_in_pass += 1
        self.tick()
        if self._batches <= _COUNTED_BATCHES and (rows := loaders.rows_of(batch)):
            self._report.rows.append(rows)
        if self._batches <= _HASHED_BATCHES and self.job and self.job.run.gpus > 1:
            warmup = self._measure.warmup_steps
            if self._timeline.steps < (stopping.MIN_WARMUP if warmup == "auto" else warmup or 1):
                self._data_digest = loaders.digest(batch, self._data_digest)

    def end_pass(self) -> None:
        """Count a complete pass over the data."""
        self._passes += 1
        self._batches_in_pass = 0
        if self._passes == self._measure.epochs and self._timeline.steps and not self._after_window:
            now = self._history()
            warmup = stopping.warmup_of(self._measure, now.times, now.floor)
            self._agree_on("epochs", stopping.close(self._measure, now, "epochs", warmup))

    def step(
        self, samples: Any, tokens: Any = None, loss: Any = None, skipped: Any = False
    ) -> None:
        """End an optimizer step. The values may be tensors on the device, and are read later.

        A count that cannot be known is None.
        """
        if self.done:
            self.overrun()
            return
        timeline = self._timeline
        close_step = timeline.close_step if timeline.steps else self._first_step
        close_step(samples, tokens, loss, skipped)
        self.tick(timeline.steps)
        if self._after_window:
            next(self._after_window, None)
        elif not self.job:
            if timeline.steps % _READ_EVERY == 0:
                timeline.read(wait=False)
        elif timeline.steps >= self._next_check:
            self._agree_on(str(timeline.steps), stopping.decide(self._measure, self._history()))

    def overrun(self) -> None:
        """Count a step after the measurement has ended, and raise `Overrun` after too many."""
        self.tick()
        self._grace_steps -= 1
        if self._grace_steps < 0:
            raise Overrun

    def finish(self) -> None:
        """Collect every rank's report on rank 0, which writes the result."""
        self._rank_sync.look_for_group()
        if self._after_window:
            self._after_window.close()
        else:
            self._close_window()
        self._describe_rank()
        if self.job and self._folder:
            self._time_alone(self.job, self._folder)
            lines = self._record(self.job, self._folder)
        else:
            figures = Figures([self._report], self._measure, self.notes)
            lines = result_builder.summary(figures, self._rank_sync.size)
        if self._rank_sync.rank == 0:
            print("".join(f"hpcbench: {line}\n" for line in lines), end="", flush=True)

    def finish_after(self, error: BaseException) -> None:
        """Keep the window's figures if the script failed in the extra steps, which may be why."""
        if self._after_window and not self.done and isinstance(error, Exception):
            self._report.late_error = one_line(f"{type(error).__name__}: {error}", 300)
            # The other ranks may be stuck in a collective that this one will never join.
            self._rank_sync.timeout = _WAIT_AFTER_ERROR
            with suppress(Exception):
                self.finish()
                self._rank_sync.wait_for_rank_0("recorded")  # torchrun ends all ranks with one

    def close(self) -> None:
        """Remove all hooks and stop all threads, whether or not the script succeeded."""
        self._progress.stop()
        if self._after_window:
            self._after_window.close()
        for watcher in filter(None, [self._monitor, self._collector]):
            watcher.stop()
        for probe in filter(None, [self._model, self._checkpoint]):
            probe.close()

    def _start_training(self) -> None:
        self._training = True
        self._rank_sync.look_for_group()
        if self.job:
            self._memory.enter("train")
            self._collector = environment.CollectorClock(lambda: self._timeline.steps)
            if self.job.run.nodes > 1 and os.environ.get("LOCAL_RANK") == "0":
                self._traffic = TrafficMeter()
        warmup, steps = self._measure.warmup_steps, self._measure.steps
        self.announce("measuring", None if warmup == "auto" or steps == "auto" else warmup + steps)

    def _first_step(self, *values: Any) -> None:
        """Choose the clock: the script's device is certain only after its first step."""
        self._device = find_device(self._model.model if self._model else None)
        clock = self._device.clock() if self._device else None
        self._timeline.close_step(*values)
        if not self._training:
            self._start_training()
        self._rank_sync.look_for_group()
        if self.job and self._device and self._device.kind == "cuda":
            self._monitor = Monitor(self._device.uuid)
        if self._batches:
            ahead = loaders.prefetched_by(self._loader)
            self._report.floor += math.ceil(ahead / self._batches)
        if clock:
            self._timeline.switch_to(clock)

    def _history(self) -> StepHistory:
        assert self.job
        self._rank_sync.look_for_group()
        steps, series = self._timeline.steps, self._timeline.read(wait=False)
        self._memory.note_peak(self._device)
        self._report.floor = max(self._report.floor, self._signs.floor(steps, series, self._device))
        diverged, ranks = not math.isfinite(series.loss[-1] or 0.0), self._rank_sync.size
        return StepHistory(
            steps=steps,
            times=series.time_s,
            floor=self._report.floor,
            ranks=ranks,
            time_left_s=host.time_left_s(),
            invalid=diverged or ranks != self.job.run.gpus,
            can_skip_exchange=ranks > 1 and not self._exchange_obstacle(),
            on_gpu=bool(self._device and self._device.kind == "cuda"),
        )

    def _exchange_obstacle(self) -> str | None:
        if not self._measure.communication_steps:
            return "measure.communication_steps is 0"
        if not self._communication:
            return "the model is unknown; write Recorder(model)"
        return self._communication.obstacle()

    def _agree_on(self, topic: str, proposal: StopDecision) -> None:
        decision = StopDecision(
            **json.loads(self._rank_sync.agree(topic, json.dumps(asdict(proposal))))
        )
        self._next_check = decision.next_check
        if decision.stopped_by:
            self._report.stopped_by, self._report.warmup = decision.stopped_by, decision.warmup
            self._report.position = self._passes, self._batches_in_pass
            self._grace_steps = decision.grace_steps
            self._close_window()
            self._after_window = self._extra_steps(decision)
            next(self._after_window, None)

    def _close_window(self) -> None:
        report = self._report
        report.end = len(self._timeline.read().time_s)
        report.compile_s = environment.compile_seconds()
        report.graph_breaks = environment.graph_breaks()
        report.batches, report.passes = self._batches, self._passes
        report.communication.obstacle = self._exchange_obstacle()
        if self._collector:
            report.gc_s = self._collector.stop()
        if self._monitor:
            report.gpu_samples, report.driver = self._monitor.stop(), self._monitor.driver
        if self.job:
            self._memory.enter(None)
            if self._model:
                report.weights_checksum, report.weights_finite = self._model.weights()

    def _extra_steps(self, decision: StopDecision) -> Generator[None]:
        """The steps after the window. Each `yield` lets the script run one more step."""
        if (steps := decision.communication_steps) and self._communication:
            self.announce("measuring communication")
            yield from self._communication.steps_without_exchange(steps, self._timeline)
        if decision.trace_steps:
            yield from self._traced_steps(decision.trace_steps)
        self.announce("finishing")
        self.done = True

    def _traced_steps(self, steps: int) -> Generator[None]:
        self.announce("tracing")
        settings, rank, tracer = self._measure.profile, self._rank_sync.rank, None
        if settings and rank in settings.ranks and self._device and self._folder:
            tracer = Tracer(settings, self._device, self._folder, rank, self._progress)
        try:
            for _ in range(steps):
                yield
                if tracer:
                    tracer.step()
        finally:
            if tracer:
                self._report.operators, self._report.traces = tracer.stop(), tracer.files

    def _time_alone(self, job: Job, folder: Path) -> None:
        timer = AloneTimer(job, self._report, self._rank_sync, self._progress)
        timer.loader(self._loader)
        timer.collectives(self._communication, self._device)
        # Before the checkpoint, which a network file system would add to it.
        self._report.network = self._traffic.read() if self._traffic else None
        timer.checkpoint(self._checkpoint, folder)

    def _record(self, job: Job, folder: Path) -> list[str]:
        """On rank 0: write the result, and return what to say of it."""
        if not (gathered := self._rank_sync.gather(self._report.model_dump_json().encode())):
            return []
        reports = [RankReport.model_validate_json(data) for data in gathered]
        corrections.correct(job, reports, self.notes)
        figures = Figures(reports, self._measure, self.notes)
        result = result_builder.build(job, figures, self._device)
        lines = result_builder.describe(result, figures)
        if not result.write(folder):
            lines.append("not recorded: this attempt has its result already, or was stopped")
        self._rank_sync.wait_for_rank_0("recorded")
        return lines

    def _describe_rank(self) -> None:
        report, device, model, notes = self._report, self._device, self._model, self.notes
        report.rank, report.series = self._rank_sync.rank, self._timeline.read()
        report.host, report.node_rank = host.host_name(), os.environ.get("GROUP_RANK")
        report.affinity = host.affinity()
        report.physical_cores = host.physical_cores(report.affinity)
        report.loader_workers = loaders.workers_of(self._loader)
        report.loader_batch_size = loaders.batch_size_of(self._loader)
        report.data_checksum = self._data_digest.hex()[:16] or None
        report.memory, report.startup_s = self._memory.stages, host.since_start_s(self._began)
        if device:
            report.device, report.device_name = device.kind, device.name
            report.device_id = device.identity
            report.threads = sys.modules["torch"].get_num_threads()
            report.dtype = model.precision(device) if model else None
        if model:
            notes.parameters, notes.trainable_parameters = model.parameters()
            notes.parallel = model.parallel()
            notes.gradient_bytes = model.gradient_bytes() if notes.parallel else None
