"""Follows an unchanged training loop through its calls into torch, and drives a Measurement.

A step ends with an update by the optimizer that updates most often. The time between two calls is
booked when the second comes, so a lap can still be relabelled: a batch is known to be validation
data only when the model is called on it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from hpcbench.errors import HpcbenchError
from hpcbench.probe.attach.callees import Callee, Callees, Recurrence
from hpcbench.probe.attach.step_log import Fetch, StepLog
from hpcbench.probe.counter import Call
from hpcbench.probe.measurement import Measurement
from hpcbench.probe.sensors import model_search, placement
from hpcbench.probe.sensors.batches import LoaderPass, main_input, named_tensors
from hpcbench.probe.settings import Settings
from hpcbench.probe.stopping import MIN_WARMUP
from hpcbench.probe.timeline import Lap

_KEPT_BATCHES = 8


class LoopWatcher:
    """Its methods are the events of a loop. `hooks` reports only those that the script causes."""

    def __init__(self, settings: Settings, stop: Callable[[], None]) -> None:
        self.steps = 0
        self.paused = False
        self.searching = True
        """Whether it still needs to see every module that the script calls."""
        self.compiled = False
        """Whether a model has been compiled, or a compiled function has run."""
        self.may_compile = False
        """Whether `torch.compile` has been called at all."""
        self.measurement = Measurement()
        self._stop, self._settings = stop, settings
        self._counter = self.measurement.counter
        self._mark = self.measurement.mark
        self.flops = self._counter.flops
        self._lap: Lap = "excluded"
        self._begun = self._trained = self._fresh_batch = False

        self._model: torch.nn.Module | None = None
        self._callees = Callees()
        self._doubtful_call: tuple[Any, Any, Any] | None = None
        self._lead: Any = None
        self._since_lead: set[int] = set()
        self._update_names: dict[str, None] = {}
        self._backwards_in_update: int | None = None
        self._skipped: Any = False
        self._replayed_passes = 0

        self._training_data: set[int] = set()
        """The ids of the datasets that were trained on. A script may make new loaders for them."""
        self._main_pass: LoaderPass | None = None
        self._validation_pass: LoaderPass | None = None
        self._undecided: list[Fetch] = []
        """Batches that the model has yet to be called on."""
        self._on_trial: list[Fetch] = []
        """Batches that it was called on with gradients, none of which has reached a weight yet."""
        self._log = StepLog()
        self._untrained_calls = Recurrence(last_step=-1)
        self._call: Call | None = None
        self._messages: int | None = None
        """This rank's count when a forward pass of the first steps began."""

    @property
    def training(self) -> bool:
        return self._begun and not self.paused

    def optimizer_made(self, optimizer: torch.optim.Optimizer) -> None:
        self._callees.add_optimizer(optimizer)

    # Data

    def before_new_pass(self, loader: Any) -> None:
        """Starting a loader's workers is part of the wait for its first batch."""
        if self._trained_on(loader) or not self.steps:
            self._begin()
            if self._lap != "wait":
                self._enter("wait")

    def before_fetch(self, loader_pass: LoaderPass) -> Lap | None:
        """Returns the lap to go back to afterwards, if the batch is sure to be training data."""
        self._begin()
        if loader_pass is self._validation_pass:
            return None
        if self._undecided and self._undecided[-1][0] is loader_pass:
            if self._trained_on(loader_pass.loader):
                self._resume()
            elif self.steps:
                self.pause("validation")
                return None
        earlier = self._lap
        if earlier != "wait":
            self._enter("wait")
        self._log.events.append((self.measurement.laps_in_step, loader_pass))
        # A new pass over the training data may be for the training set's accuracy.
        return earlier if loader_pass.trains and not self.paused else None

    def after_fetch(self, loader_pass: LoaderPass, batch: Any, earlier: Lap | None) -> None:
        samples = loader_pass.samples_in(batch, self._settings.micro_batch)
        if loader_pass is self._validation_pass:
            self.measurement.tick()
        elif earlier is None:
            # A script may go through much data before it trains, as when it skips to resume.
            waiting = len(self._undecided) + len(self._on_trial)
            kept = batch if waiting < _KEPT_BATCHES or loader_pass.batches == 1 else None
            self._undecided.append(Fetch(loader_pass, samples, kept))
            self.measurement.tick()
        else:
            self._enter("other" if earlier == "wait" else earlier)
            self._take_batch(loader_pass, samples, batch)

    def loader_ended(self, loader_pass: LoaderPass) -> None:
        if loader_pass is self._validation_pass or not self._trained_on(loader_pass.loader):
            self.pause("validation" if self.steps else "setup")
            return
        if not self.paused or self._undecided:
            self._resume()
            self._enter("other")
        if loader_pass is self._main_pass:
            # As in the Recorder, what a script does between epochs is not part of a step.
            self.pause("excluded")
            self._end_pass()

    # The model

    def before_call(self, callee: Any, args: Any, kwargs: Any) -> bool:
        """Returns whether the call is part of a training step."""
        known = self._callees[callee]
        if not known.has_weights:
            return self._counter.open is not None and not self.paused
        self._begin()
        train_mode = getattr(callee, "training", True)
        if not (known.trainable and torch.is_grad_enabled()):
            is_module = isinstance(callee, torch.nn.Module)
            if self._backwards_in_update is not None and not is_module:
                return False  # an optimizer's own compiled function, such as Muon's
            if self._belongs_to_step(known, train_mode):
                if is_module:
                    self.flops.call_without_gradients(known)
                if self._lap == "other":
                    self._enter("forward")
                return True
        elif train_mode or known.trains_in_eval_mode or not self.steps or self._counter.open:
            known.trains_in_eval_mode = not train_mode
            self._forward(callee, args, kwargs)
            return True
        else:
            # Validation that leaves gradients on, unless a backward pass follows.
            self.pause("validation")
            self._enter("validation")
            self._doubtful_call = callee, args, kwargs
            return False
        self.pause("validation")
        return False

    def after_call(self, output: Any) -> None:
        if call := self._call:
            self._call = None
            self._counter.returned(call, output)
        if self._counter.open is not None or self._lap == "forward":
            self._lap = "forward"
            self._enter("other")

    def before_backward(self, roots: Any) -> None:
        if self.searching:
            self._note_traffic(roots)
        if self._doubtful_call:
            self._callees[self._doubtful_call[0]].trains_in_eval_mode = True
            self._lap = "forward"
            self._counter.forward(*self._doubtful_call, repeated=False)
        self._begin()
        if self.paused or self._undecided:
            self._resume()
        if flops := self.flops.counting:
            flops.before_backward(roots)
        self._enter("backward")
        self._end_span()
        self._counter.backward()
        self._trained = True

    def before_gradient(self) -> None:
        """`torch.autograd.grad`, as for a penalty or an attack: the batch may go on being used."""
        self._enter("backward")
        self._counter.gradient()
        if (flops := self.flops.counting) and flops.on_copy:
            flops.give_up("the script uses torch.compile and torch.autograd.grad")

    def after_backward(self, gradients: Any, *, of_weights: bool) -> None:
        self._counter.gradients_done(gradients, of_weights=of_weights)
        if of_weights and self._on_trial:
            untrained = {call for call in self._counter.calls if not call.trained_in}
            self._take_batches_on_trial(self._log.unused_passes(untrained))
        self.measurement.tick()
        if self._backwards_in_update is None:
            self._enter("other")
        else:
            self._backwards_in_update += 1
            self._enter("optimizer")

    # CUDA graphs

    def before_replay(self) -> None:
        self._begin()
        self._resume()
        self._take_batches_on_trial(())
        self._enter("other")

    def after_replay(self, backward_passes: int, has_update: bool) -> None:
        self._replayed_passes += backward_passes
        self._trained = self._trained or backward_passes > 0
        if has_update and self._trained:
            self._end_step()

    # The optimizers

    def before_update(self) -> None:
        self._backwards_in_update = 0
        if self._begun:
            if self.paused or self._undecided:
                self._resume()
            self._enter("optimizer")
            self._end_span()

    def after_update(self, optimizer: Any, skipped: Any) -> None:
        self._backwards_in_update = None
        if not self._begun:
            return
        self._enter("other")
        key = id(optimizer)
        if self.steps <= MIN_WARMUP:
            self._update_names[type(optimizer).__name__] = None
        if skipped is not False:
            self._skipped = skipped
        if self._lead is None or (self._trained and key in self._since_lead):
            self._lead = key
        if key != self._lead:
            self._since_lead.add(key)
            self._counter.other_update()
        elif self._trained:
            self._end_step()

    # Everything else

    def pause(self, lap: Lap) -> None:
        """Leave out the time since the last event, and until training goes on."""
        if self._begun:
            if self._lap in ("validation", "checkpoint") and lap != self._lap:
                self._enter(lap)
            self._lap, self.paused, self._doubtful_call = lap, True, None
            if lap == "validation" and self._undecided:
                last_pass = self._undecided[-1][0]
                self._validation_pass = None if last_pass is self._main_pass else last_pass
            self._undecided.clear()
            self.measurement.tick()

    def describe(self) -> None:
        """Once the loop is over, add what was learnt of it to the measurement's notes."""
        measurement, notes = self.measurement, self.measurement.notes
        if self._main_pass and self._main_pass.complete and not measurement.done:
            self._main_pass = None
            measurement.end_pass()
        if self._model is not None:
            notes.taken_as["model"] = model_search.describe(self._model)
        updates = " and ".join(self._update_names)
        notes.taken_as["step"] = f"everything from one update by {updates} to the next"
        self._counter.describe(notes)
        if not self._training_data:
            notes.unknown["data_wait_share"] = (
                "no DataLoader was seen in the loop's thread; use the Recorder, with timed(batches)"
            )
        self._counter.counts.several_datasets = len(self._training_data) > 1
        if len(self._training_data) > 1 or not self._counter.knows_samples:
            self._counter.counts.epoch = None
        measurement.count_flops()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self.measurement.begin()
            self._lap = "other"
            self.flops.begin_step(1, on_copy=self.may_compile)

    def _enter(self, lap: Lap) -> None:
        self._mark(self._lap)
        self._lap = lap

    def _end_span(self) -> None:
        """What follows is training, whatever the last call proves to be. One call alone trains."""
        if len(self._counter.calls) > 1:
            self._log.events.append((self.measurement.laps_in_step, None))

    def _resume(self) -> None:
        """Training goes on, so the batches just fetched may be its own."""
        self.paused, self._doubtful_call, self._validation_pass = False, None, None
        if self._undecided:
            undecided, self._undecided = self._undecided, []
            self._on_trial += undecided
            self._fresh_batch = True
            main = self._main_pass
            # Lightning never asks for the batch after the last.
            if main and main.complete and undecided[-1].loader_pass is not main:
                self._end_pass()

    def _take_batches_on_trial(self, unused: Collection[LoaderPass]) -> None:
        fetches, self._on_trial = self._on_trial, []
        for fetch in fetches:
            if fetch.loader_pass in unused:
                self._on_trial.append(fetch)
            else:
                self._training_data.add(id(fetch.loader_pass.loader.dataset))
                self._take_batch(*fetch)

    def _leave_out_validation(self) -> None:
        """Calls that did not train are validation, unless they are part of how steps train."""
        untrained = set(self._counter.untrained_calls())
        unused = self._log.unused_passes(untrained)
        self._take_batches_on_trial(unused)
        self._on_trial.clear()
        validation: set[object] = {*unused, *(call for calls in unused.values() for call in calls)}
        # An attack on the input comes in every step, and a GAN's generator trains in some.
        trained = {id(call.callee) for call in self._counter.calls if call not in untrained}
        others = {call for call in untrained - validation if id(call.callee) in trained}
        if others and not self._untrained_calls.happens_in(self.steps):
            validation |= others
        if validation:
            self._counter.leave_out(validation)
            for start, end in self._log.spans(validation):
                self.measurement.relabel(start, end, "validation")

    def _note_traffic(self, roots: Any) -> None:
        """What shows a model that the script splits among ranks by its own means."""
        place = self._counter.placement
        place.sends |= any(isinstance(root, torch.Tensor) and root.numel() > 1 for root in roots)
        if self._messages is not None:
            place.communicates = placement.messages_so_far() > self._messages

    def _trained_on(self, loader: Any) -> bool:
        return id(loader.dataset) in self._training_data

    def _take_batch(self, loader_pass: LoaderPass, samples: int | None, batch: Any) -> None:
        main = self._main_pass
        if main is not loader_pass and (main is None or main.complete):
            self._main_pass = loader_pass
            self.measurement.watch_loader(loader_pass.loader)
            self._counter.counts.epoch = loader_pass.epoch
        loader_pass.trains = self._fresh_batch = True
        self._counter.fetched(samples, batch)
        self.measurement.saw(batch)

    def _end_pass(self) -> None:
        self._main_pass = None
        self.measurement.end_pass()
        if self.measurement.done:
            self._stop()

    def _belongs_to_step(self, known: Callee, train_mode: bool) -> bool:
        """Whether a call without gradients is training, such as a teacher's, or else validation."""
        every_step = known.without_gradients.happens_in(self.steps)
        if self.paused and not (every_step and self._undecided and not known.optimized):
            return False
        on_training_batch = self._fresh_batch and not self._undecided
        if on_training_batch or self._counter.open is not None:
            # A rollout, whose output the next few steps train on, is part of the training.
            return every_step or train_mode or self._counter.reuses_batches
        return every_step and (train_mode or not known.optimized)

    def _forward(self, callee: Any, args: Any, kwargs: Any) -> None:
        counter = self._counter
        last = counter.open
        first = last is None
        if last is None or callee is last.callee or self.paused or self._undecided:
            self._resume()
            self._enter("forward")
        self._trained = True
        if self.searching:
            self._search(callee, args, kwargs, first=first)
        self._call = counter.forward(callee, args, kwargs, repeated=bool(self._backwards_in_update))
        if self._call:
            self._log.events.append((self.measurement.laps_in_step, self._call))
        flops = self.flops.counting
        is_part = isinstance(callee, torch.nn.Module) and callee is not self._model
        if flops and flops.on_copy and is_part:
            flops.give_up("the script uses torch.compile, and calls its model in several parts")

    def _search(self, callee: Any, args: Any, kwargs: Any, *, first: bool) -> None:
        model, is_module = self._model, isinstance(callee, torch.nn.Module)
        if model is None or (is_module and self._is_trained_outside(callee, model)):
            weights = model_search.optimized_weights(self._callees.optimizers)
            model = model_search.find_model(callee, weights, self._callees.modules())
            if model is not None:
                self._model = model
                self._counter.use_model(model)
                self.measurement.watch(model)
                if placement.may_be_split(model):
                    self.flops.may_be_split()
        if first:
            self._messages = placement.messages_so_far()
        has_loader = self._training_data or self._on_trial
        if first and not has_loader and (callee is model or not is_module):
            self.measurement.saw([tensor for _, tensor in named_tensors([args, kwargs])])
        if first and is_module and not self.steps and not self.compiled:
            self._inspect_first_input(callee, args, kwargs)

    def _is_trained_outside(self, module: Any, model: Any) -> bool:
        """Whether an optimizer updates `module`, though it is no part of `model`."""
        if not self._callees[module].optimized:
            return False
        return all(module is not part for part in model.modules())

    def _inspect_first_input(self, module: Any, args: Any, kwargs: Any) -> None:
        """Look for the batch's dimension, and for a sequence that is split over ranks."""
        self._counter.look_for_batch_dimension(module, args, kwargs)
        tensors = named_tensors([args, kwargs])
        if tensors and not self._counter.calls:
            own = main_input(tensors).shape
            placement.watch_first_layer(module, own, self._counter.placement)

    def _end_step(self) -> None:
        if self._on_trial or len(self._counter.calls) > 1:
            self._leave_out_validation()
        self._log.events.clear()
        if self._replayed_passes:
            samples, tokens = self._counter.end_replayed_step(self._replayed_passes)
            self._replayed_passes = 0
        else:
            samples, tokens = self._counter.end_step(decide=self.searching)
        skipped, self._skipped = self._skipped, False
        self._trained = self._fresh_batch = False
        self._since_lead.clear()
        self.steps += 1
        # A step in which no known module was called means that the script has a new model.
        self.searching = self.steps < MIN_WARMUP or (
            samples is None and self._counter.knows_samples
        )
        if self._settings.stop.epochs and self.steps == MIN_WARMUP and not self._training_data:
            raise HpcbenchError(
                "measure.epochs counts passes over a DataLoader, and the script's steps use none; "
                "set measure.steps instead"
            )
        self.flops.begin_step(self.steps + 1, on_copy=self.compiled)
        self.measurement.step(samples, tokens, None, skipped)
        if self.measurement.done:
            self._stop()
