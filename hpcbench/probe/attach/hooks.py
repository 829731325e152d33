"""Hooks into torch that report a training loop's events to a `LoopWatcher`.

Global module hooks would run for every layer, and `torch.compile` would trace them. So modules are
watched through `_compiled_call_impl`, which `Module.__call__` consults and the compiler does not.
During the first steps and during validation it is set on the class, except inside a call; for the
timed steps it is set only on the modules that the script itself was seen to call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

import torch
from torch._compile import _disable_dynamo as never_compiled
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hpcbench.probe.attach import libraries
from hpcbench.probe.attach.checkpoints import SaveWatcher
from hpcbench.probe.attach.cuda_graphs import hook_graphs
from hpcbench.probe.sensors.batches import LoaderPass
from hpcbench.probe.settings import Settings

if TYPE_CHECKING:
    from hpcbench.probe.attach.loop import LoopWatcher

# These two moved in torch 2.3.
is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
_GradScaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler

_CALL = "_compiled_call_impl"
_BACKWARDS_WITHOUT_OPTIMIZER = 100
_BACKWARDS_WITHOUT_STEP = 2048


class TorchHooks:
    """Installed when torch is imported. The loop is watched from the first optimizer on."""

    def __init__(
        self, settings: Settings, stop: Callable[[], None], no_step: Callable[[str], None]
    ) -> None:
        self.loop: LoopWatcher | None = None
        self.on_next_update: Callable[[], NoReturn] | None = None
        self._settings, self._stop, self._no_step = settings, stop, no_step
        self._undo = ExitStack()
        self._thread: int | None = threading.get_ident()
        self._ignoring = self._watching_class = self._may_validate = False
        self._compiled = self._may_compile = False
        self._inside = 0
        """Calls and fetches in progress. What they call in turn is not the script's doing."""
        self._in_backward = False
        self._in_update = self._backwards = self._steps_then = 0
        self._captured_backwards: int | None = None
        """Counted while the script captures a CUDA graph."""
        self._updated: Any = None
        self._found_inf: Any = None
        self._called: WeakSet[Module] = WeakSet()
        self._watched: WeakSet[Module] = WeakSet()
        self.saves = SaveWatcher(self.listener)
        self._module_call = self._module_hook()
        self._hook_models()
        self._hook_backward()
        self._hook_optimizers()
        self._hook_loaders()
        hook_graphs(self)
        libraries.hook_savers(self, torch.serialization)
        self.patch(torch, "save", lambda _: torch.serialization.save)

    def _new_loop(self) -> LoopWatcher:
        # Imported only now, so that a process which uses torch but never trains need not pay.
        from hpcbench.probe.attach.loop import LoopWatcher

        return LoopWatcher(self._settings, self._stop)

    def ignore_events(self) -> None:
        self._ignoring = True
        self._watch_class(False)

    def remove(self) -> None:
        self.ignore_events()
        self._undo.close()
        for module in self._watched:
            vars(module).pop(_CALL, None)
        if self.loop:
            self.loop.measurement.close()

    def patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        self._undo.callback(setattr, owner, name, original)
        wrapper = wrap(original)
        setattr(
            owner, name, wrapper if hasattr(wrapper, "__wrapped__") else wraps(original)(wrapper)
        )

    def listener(self) -> LoopWatcher | None:
        """The loop, if this event is one of its own."""
        return None if self._ignoring or threading.get_ident() != self._thread else self.loop

    def begin_capture(self) -> None:
        """A capture inside a call, as `torch.compile` makes, is no concern of the loop's."""
        if self.listener() and not self._inside:
            self._ignoring, self._captured_backwards = True, 0

    def end_capture(self) -> tuple[int, bool]:
        """The backward passes that were captured, and whether an update was."""
        backwards, self._captured_backwards = self._captured_backwards, None
        if backwards is None or self.loop is None:
            return 0, False
        has_update = self._updated is not None
        self._ignoring, self._updated = False, None
        self.loop.pause("setup")
        return backwards, has_update

    # Models

    def watch_model_method(self, owner: type, name: str, model_attribute: str) -> None:
        """Take a method for a call of the model that its object holds."""

        def wrap(method: Any) -> Any:
            return lambda holder, *args, **kwargs: self._call(
                getattr(holder, model_attribute), MethodType(method, holder), args, kwargs
            )

        self.patch(owner, name, wrap)

    def _module_hook(self) -> Any:
        # Named so that a pickle which includes the hook restores the plain method instead.
        def _call_impl(module: Module, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self._inside:
                return module._call_impl(*args, **kwargs)
            return self._call(module, module._call_impl, args, kwargs, direct=True)

        return _call_impl

    def _hook_models(self) -> None:
        def wrap_compile(compile_: Any) -> Any:
            def compile_and_watch(model: Any = None, *args: Any, **kwargs: Any) -> Any:
                compiled = compile_(model, *args, **kwargs)
                if model is None:  # a decorator, which calls torch.compile again
                    return compiled
                owner = getattr(model, "__self__", None)
                # Libraries compile functions as they are imported, and may never call them.
                is_model = isinstance(compiled, (Module, type))
                self._may_compile = True
                self._compiled |= is_model or isinstance(owner, Module)
                self._tell_of_compiling()
                if is_model:
                    return compiled
                callee = owner if isinstance(owner, Module) else compiled

                @wraps(compiled)
                def call(*args: Any, **kwargs: Any) -> Any:
                    if is_compiling():
                        return compiled(*args, **kwargs)
                    if not (self._compiled or self._in_update):
                        return self._first_compiled_call(call, args, kwargs)
                    return self._call(callee, compiled, args, kwargs)

                return call

            return compile_and_watch

        def wrap_eval(eval_: Any) -> Any:
            def eval_and_watch(module: Module) -> Any:
                if not is_compiling() and not self._inside and self.listener():
                    self._expect_validation()
                return eval_(module)

            return eval_and_watch

        self.patch(torch, "compile", wrap_compile)
        self.patch(Module, "eval", wrap_eval)

    def _tell_of_compiling(self) -> None:
        if self.loop:
            self.loop.compiled, self.loop.may_compile = self._compiled, self._may_compile

    def _first_compiled_call(self, call: Any, args: Any, kwargs: Any) -> Any:
        self._compiled = True
        self._tell_of_compiling()
        flops = self.loop and self.loop.flops.counting
        if not flops or flops.on_copy:
            return call(*args, **kwargs)
        # Under the FLOP counter, torch would leave the function uncompiled.
        flops.give_up("a compiled function first ran in the step whose operators were counted")
        with _disable_current_modes():
            return call(*args, **kwargs)

    def _call(self, callee: Any, run: Any, args: Any, kwargs: Any, *, direct: bool = False) -> Any:
        loop = self.listener()
        # A module without inputs is no model, and may be a trainer that holds the whole loop.
        if loop is None or self._inside or not (args or kwargs):
            return run(*args, **kwargs)
        if self._watching_class:
            self._watch_class(False)
        self._inside += 1
        try:
            if not loop.before_call(callee, args, kwargs):
                return run(*args, **kwargs)
            if direct and loop.searching:
                self._called.add(callee)
            if flops := loop.flops.counting:
                with flops.counting(backward=False):
                    output = run(*args, **kwargs)
            else:
                output = run(*args, **kwargs)
            loop.after_call(output)
            return output
        finally:
            self._inside -= 1
            if loop.searching or loop.paused or self._may_validate:
                self._watch_class(True)

    def _expect_validation(self) -> None:
        """It may call a part or a copy of the model, so watch every module until training shows."""
        self._may_validate = True
        self._watch_class(True)

    def _watch_class(self, watch: bool) -> None:
        watch = watch and not self._ignoring and not self._inside
        if watch != self._watching_class:
            self._watching_class = watch
            setattr(Module, _CALL, self._module_call if watch else None)

    def _watch_called_modules(self) -> None:
        """The search is over: from now on, only the modules that it found are watched."""
        for module in list(self._called):
            inner = module.module if isinstance(module, DistributedDataParallel) else None
            for watched in (module, inner):
                if watched is not None and vars(watched).get(_CALL) is None:
                    vars(watched)[_CALL] = MethodType(self._module_call, watched)
                    self._watched.add(watched)
        self._called.clear()
        self._watch_class(False)

    # Backward passes and updates

    def _hook_backward(self) -> None:
        # `backward` and `grad` both come to the engine, however the script imported them.
        def wrap(engine: Any) -> Any:
            def watched_engine(*args: Any, **kwargs: Any) -> Any:
                accumulates = kwargs.get("accumulate_grad", args[6:] and args[6])
                if accumulates and self._captured_backwards is not None:
                    self._captured_backwards += 1
                if self._ignoring or self._in_backward or threading.get_ident() != self._thread:
                    return engine(*args, **kwargs)
                loop = self.loop
                if accumulates:
                    self._count_backward()
                    if loop and not self._ignoring:
                        loop.before_backward(args[0] if args else kwargs.get("tensors", ()))
                        self._may_validate = False
                        self._watch_class(loop.searching)
                        if self._inside and (flops := loop.flops.counting):
                            flops.backward_within_call()
                        return self._backward(loop, engine, args, kwargs, accumulates=True)
                elif loop and loop.training and not self._inside:
                    loop.before_gradient()
                    return self._backward(loop, engine, args, kwargs, accumulates=False)
                return engine(*args, **kwargs)

            return never_compiled(watched_engine)

        variable: Any = torch.autograd.Variable
        original = variable._execution_engine
        # The engine's own methods cannot be replaced. All of its instances are the one engine.
        members = {"run_backward": staticmethod(wrap(original.run_backward))}
        variable._execution_engine = type("WatchedEngine", (type(original),), members)()
        self._undo.callback(setattr, variable, "_execution_engine", original)

    def _backward(
        self, loop: LoopWatcher, engine: Any, args: Any, kwargs: Any, *, accumulates: bool
    ) -> Any:
        # With `create_graph`, this pass is part of the forward pass of a later one.
        creates_graph = args[3] if len(args) > 3 else kwargs.get("create_graph")
        inputs = args[4] if len(args) > 4 else kwargs.get("inputs")
        of_weights = accumulates and not inputs
        if inputs and (accumulates or not creates_graph):
            of_weights = any(isinstance(each, torch.nn.Parameter) for each in inputs)
        self._inside += 1
        self._in_backward = True
        try:
            if flops := loop.flops.counting:
                with flops.counting(backward=not creates_graph):
                    gradients = engine(*args, **kwargs)
            else:
                gradients = engine(*args, **kwargs)
        finally:
            self._inside -= 1
            self._in_backward = False
        loop.after_backward(gradients, of_weights=of_weights)
        if self._updated is not None and not self._in_update:
            self._report_update(loop)  # the optimizers ran in the backward pass's hooks
        return gradients

    def _count_backward(self) -> None:
        if self.loop and self.loop.steps != self._steps_then:
            self._backwards, self._steps_then = 0, self.loop.steps
        self._backwards += 1
        most = max(_BACKWARDS_WITHOUT_STEP, 2 * self._settings.grad_accum)
        if self._backwards > (most if self.loop else _BACKWARDS_WITHOUT_OPTIMIZER):
            self._no_step(f"{self._backwards - 1:,} backward passes led to no update")

    def _hook_optimizers(self) -> None:
        def wrap_init(init: Any) -> Any:
            def init_and_watch(optimizer: Any, *args: Any, **kwargs: Any) -> None:
                init(optimizer, *args, **kwargs)
                if not self._ignoring and threading.get_ident() == self._thread:
                    self.loop = self.loop or self._new_loop()
                    self._tell_of_compiling()
                    self.loop.optimizer_made(optimizer)
                    self._watch_class(self.loop.searching)

            return init_and_watch

        def before(optimizer: Any, *_: Any) -> None:
            if self.on_next_update:
                self.on_next_update()
            self._in_update += 1
            if self._in_update == 1 and not self._in_backward and (loop := self.listener()):
                loop.before_update()

        def after(optimizer: Any, *_: Any, ran: bool = True) -> None:
            self._in_update -= 1
            if ran:
                # A fused optimizer is called even after an overflow, and skips it on the device.
                self._found_inf = getattr(optimizer, "found_inf", False)
            self._updated = optimizer
            if not self._in_update and not self._in_backward and (loop := self.listener()):
                self._report_update(loop)

        before, after = never_compiled(before), never_compiled(after)

        def wrap_scaler(step: Any) -> Any:
            def watched_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
                before(optimizer)
                outcome = step(scaler, optimizer, *args, **kwargs)
                after(optimizer, ran=False)
                return outcome

            return watched_step

        self.patch(torch.optim.Optimizer, "__init__", wrap_init)
        self.patch(_GradScaler, "step", wrap_scaler)
        self._undo.callback(register_optimizer_step_pre_hook(before).remove)
        self._undo.callback(register_optimizer_step_post_hook(after).remove)

    def _report_update(self, loop: LoopWatcher) -> None:
        optimizer, found_inf = self._updated, self._found_inf
        self._updated = self._found_inf = None
        was_searching = loop.searching
        loop.after_update(optimizer, skipped=True if found_inf is None else found_inf)
        if loop.searching:
            self._watch_class(True)
        elif was_searching:
            self._watch_called_modules()

    # Data

    def watch_loader_wrapper(self, owner: type) -> None:
        """Watch a class whose `__iter__` is a generator over a DataLoader."""

        def wrap(iterate: Any) -> Any:
            def watched_iter(loader: Any) -> Iterator[Any]:
                loader_pass, batches = LoaderPass(loader), iterate(loader)
                while True:
                    try:
                        yield self._fetch(loader_pass, next, batches)
                    except StopIteration:
                        return

            return watched_iter

        self.patch(owner, "__iter__", wrap)

    def _hook_loaders(self) -> None:
        # The iterator's methods, because subclasses of DataLoader replace its `__iter__`.
        def wrap_start(start: Any) -> Any:
            def watched_start(batches: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
                if (loop := self.listener()) and not self._inside:
                    loop.before_new_pass(loader)
                start(batches, loader, *args, **kwargs)
                batches._hpcbench_pass = LoaderPass(loader)

            return watched_start

        def wrap_next(advance: Any) -> Any:
            return lambda batches: self._fetch(
                vars(batches).get("_hpcbench_pass"), advance, batches
            )

        self.patch(_BaseDataLoaderIter, "__init__", wrap_start)
        self.patch(_BaseDataLoaderIter, "_reset", wrap_start)
        self.patch(_BaseDataLoaderIter, "__next__", wrap_next)

    def _fetch(self, loader_pass: LoaderPass | None, advance: Any, batches: Any) -> Any:
        loop = self.listener()
        if loop is None or loader_pass is None or self._inside:
            return advance(batches)
        earlier = loop.before_fetch(loader_pass)
        self._inside += 1
        try:
            batch = advance(batches)
        except StopIteration:
            self._inside -= 1
            loop.loader_ended(loader_pass)
            raise
        except BaseException:
            self._inside -= 1
            raise
        self._inside -= 1
        loop.after_fetch(loader_pass, batch, earlier)
        if earlier is None:
            self._expect_validation()
        return batch

    # Checkpoints

    def watch_saver(self, owner: Any, name: str, argument: str | None) -> None:
        """Take a function for one that writes a checkpoint, to the place that `argument` names."""
        self.patch(owner, name, lambda save: self.saves.watched(save, argument))
