"""The Recorder: measures any training loop, in three added lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Literal, SupportsFloat, TypeVar, get_args

from hpcbench.errors import InputError, suggest
from hpcbench.probe.failures import is_success
from hpcbench.probe.measurement import Measurement, Overrun
from hpcbench.probe.stopping import MIN_WARMUP
from hpcbench.probe.timeline import Phase

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
_PHASES = get_args(Phase)
_NAMED_PAUSES = ("validation", "checkpoint")


class Recorder:
    """Times a loop's steps, and inside an hpcbench job records them for its result.

        with Recorder() as recorder:
            for batch in recorder.timed(loader):
                ...
                recorder.step(samples=16, tokens=2048)

    Outside a job it never ends or changes the loop, and only prints a summary.

    Args:
        model: The model as the loop calls it, inside its DDP or FSDP wrapper if any. It lets the
            Recorder check precision and weights, and measure communication.
        flops_per_sample: The model's FLOPs for one sample, forward and backward, for MFU.
    """

    def __init__(
        self, model: torch.nn.Module | None = None, *, flops_per_sample: float | None = None
    ) -> None:
        self._model, self._flops_per_sample = model, flops_per_sample
        self._measurement: Measurement | None = None
        self._between_passes = False
        self._counts_batches = False
        """Until the script has shown that it counts for itself."""

    def __enter__(self) -> Recorder:
        self._measurement = Measurement()
        if self._flops_per_sample is not None:
            self._measurement.notes.flops_per_sample = float(self._flops_per_sample)
            self._measurement.notes.flops_are_given = True
        if self._model is not None:
            self._measurement.watch(self._model)
            self._measurement.counter.use_model(self._model)
            self._counts_batches = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        overrun = isinstance(error, Overrun)
        with closing(self.measurement):
            if self._counts_batches and self.measurement.steps:
                self.measurement.counter.describe(self.measurement.notes)
            if error is None or overrun or is_success(error):
                self.measurement.finish()
            else:
                self.measurement.finish_after(error)
        return overrun

    @property
    def measurement(self) -> Measurement:
        """The measurement itself, for hpcbench's own engines. Not part of the public interface."""
        if self._measurement is None:
            raise InputError("the Recorder has not started; use `with Recorder() as recorder:`")
        return self._measurement

    @property
    def done(self) -> bool:
        """Whether enough is measured. It turns true after the same step on every rank."""
        return self.measurement.done

    def timed(self, loader: Iterable[T]) -> Iterator[T]:
        """One pass over `loader` that times the wait for each batch, and ends once `done`."""
        measurement = self.measurement
        if measurement.done:
            measurement.overrun()
            return
        measurement.watch_loader(loader)
        measurement.begin()
        mark = measurement.mark
        # What a script does between epochs, such as validation, is not part of a step.
        mark("excluded" if self._between_passes else "other")
        self._between_passes = False
        for batch in loader:
            mark("wait")
            measurement.saw(batch)
            if self._counts_batches:
                measurement.counter.whole_batch(self._model, batch)
            yield batch
            if measurement.done:
                return
            mark("other")
        mark("wait")
        self._between_passes = True
        measurement.end_pass()

    def step(
        self,
        samples: SupportsFloat | None = None,
        tokens: SupportsFloat | None = None,
        *,
        loss: SupportsFloat | None = None,
    ) -> None:
        """Count one optimizer step, with this rank's samples and non-padding tokens in it.

        Under gradient accumulation, those are the sums over its batches.
        Each value may be a tensor on the GPU: it is read later, without making the host wait.
        Given the model and no `samples`, the Recorder counts those in the batches of `timed`.
        """
        measurement = self.measurement
        if samples is not None:
            measurement.notes.script_counts, self._counts_batches = True, False
        elif self._counts_batches:
            samples, counted = measurement.counter.end_step(decide=measurement.steps < MIN_WARMUP)
            tokens = counted if tokens is None else tokens
        else:
            raise InputError(
                "recorder.step(): give it samples in every step, or write Recorder(model)"
            )
        measurement.step(samples, tokens, loss)

    def mark(self, phase: Phase) -> None:
        """Say that `forward`, `backward` or `optimizer` work has just ended."""
        if phase not in _PHASES:
            raise InputError(f"recorder.mark({phase!r}): no such phase; {suggest(phase, _PHASES)}")
        self.measurement.mark(phase)

    @contextmanager
    def paused(self, what: Literal["validation", "checkpoint"] | None = None) -> Iterator[None]:
        """Leave something out of the step times. It is reported apart, as `what` or as `other`."""
        if what not in (None, *_NAMED_PAUSES):
            raise InputError(
                f"recorder.paused({what!r}): unknown; {suggest(str(what), _NAMED_PAUSES)}"
            )
        self.measurement.mark("other")
        try:
            yield
        finally:
            self.measurement.mark(what or "excluded")
