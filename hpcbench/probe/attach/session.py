"""The probe in a process that has no Recorder: it attaches, measures, and ends the process."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from hpcbench.errors import HpcbenchError
from hpcbench.probe.attach import libraries
from hpcbench.probe.attach.imports import on_import
from hpcbench.probe.failures import ProbeError, is_success
from hpcbench.probe.rank_sync import has_group
from hpcbench.probe.settings import Settings

if TYPE_CHECKING:
    from hpcbench.probe.attach.hooks import TorchHooks
    from hpcbench.probe.attach.loop import LoopWatcher

_OWN_MEASURING = ("hpcbench.recorder", "hpcbench.callback")
_IDLE_THREADS_S = 3
_PATIENCE_AT_EXIT_S = 10
"""Python does not tell whether it exits with 0. If not, the other ranks will never finish."""

_session: Session | None = None


class NoStepError(HpcbenchError):
    """The script shows no training step."""

    failure_cause = "error"

    def __init__(self, what: str) -> None:
        super().__init__(
            f"no training step was seen: {what}. hpcbench looks for a backward pass and then the "
            "step() of a torch.optim.Optimizer, in the main thread of each rank. For another kind "
            "of loop add hpcbench.Recorder, or set workload.timing to wall or workload.output"
        )


class EnoughMeasured(SystemExit):
    """Ends the script after a step, as `sys.exit(0)` would."""


def start() -> Session | None:
    """This process's session, begun by the first call. None where no steps are to be timed."""
    global _session
    if _session is None:
        settings = Settings.from_environment()
        if settings:
            _session = Session(settings)
    return _session


class Session:
    """Measures whatever training the process does, unless a Recorder takes over."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.watching = True
        """Until it has finished, or given way."""
        self.hooks: TorchHooks | None = None
        self._undo = ExitStack()
        self._stopped_script = False
        callbacks: dict[str, Callable[[Any], None]] = dict.fromkeys(_OWN_MEASURING, self._give_way)
        callbacks["torch"] = self._hook_torch
        callbacks |= libraries.hook_installers(lambda: self.hooks if self.watching else None)
        on_import(callbacks)

    @property
    def loop(self) -> LoopWatcher | None:
        """The training loop, from its first optimizer on."""
        return self.hooks.loop if self.hooks else None

    @property
    def steps(self) -> int:
        return self.loop.steps if self.loop else 0

    def program_ended(self, error: BaseException | None, patience_s: float | None = None) -> None:
        """Record the steps of a program that ended by itself, with this exception or none."""
        try:
            if self.watching and self.steps:
                self._finish(error, provisional=True, patience_s=patience_s)
        finally:
            self.detach()

    def detach(self) -> None:
        self.watching = False
        self._undo.close()

    def _give_way(self, _: object) -> None:
        self.detach()

    def _hook_torch(self, _: object) -> None:
        if not self.watching:
            return
        try:
            from hpcbench.probe.attach.hooks import TorchHooks

            self.hooks = TorchHooks(self.settings, self._stop, self._no_step)
        except Exception as error:
            self.detach()
            if self.settings.requires_steps:
                raise ProbeError(error) from None
            print(f"hpcbench: {ProbeError(error)}", file=sys.stderr)
            return
        self._undo.callback(self.hooks.remove)
        os.register_at_fork(after_in_child=self._after_fork)
        # Unlike `atexit`, this runs before Python waits for threads, and also in mp.spawn's forks.
        with suppress(RuntimeError):  # torch may first be imported during the exit
            threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _after_fork(self) -> None:
        """A fork of a process that trains is a helper. Any other may be a rank, as in mp.spawn."""
        if self.hooks and self.loop:
            self.watching = self._stopped_script = False
            self._undo.pop_all()
            self.hooks.ignore_events()

    def _no_step(self, what: str) -> None:
        if self.settings.requires_steps:
            raise NoStepError(what)
        self.detach()

    def _finish(self, error: BaseException | None = None, **options: Any) -> None:
        assert self.hooks and self.loop
        self.watching = False
        self.hooks.ignore_events()
        if error is None or is_success(error):
            self.hooks.saves.wait()
            self.loop.describe()
            self.loop.measurement.finish(**options)
        elif self.loop.measurement.has_window:
            with suppress(Exception):  # the script's own error is the one to show
                self.loop.describe()
            self.loop.measurement.finish_after(error)

    def _stop(self) -> NoReturn:
        """Called between two steps, the same two on every rank, so never inside a checkpoint."""
        assert self.hooks
        self._finish()
        self._stopped_script = True
        self.hooks.on_next_update = _exit_at_once  # the script may catch anything, and train on
        threading.Thread(target=_exit_despite_idle_threads, daemon=True).start()
        raise EnoughMeasured

    def _at_exit(self) -> None:
        self.program_ended(getattr(sys, "last_value", None), _PATIENCE_AT_EXIT_S)
        if self._stopped_script and has_group():
            sys.modules["torch.distributed"].destroy_process_group()


def module_running_in(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return str(frame and frame.f_globals.get("__name__"))


def _exit_despite_idle_threads() -> None:
    """Python would wait for the threads that the code after the loop was to end."""
    threading.main_thread().join()
    while True:
        time.sleep(_IDLE_THREADS_S)
        left = [each for each in threading.enumerate() if each.is_alive() and not each.daemon]
        # One that does anything but wait for a queue or an event may be writing a checkpoint.
        if left and all(module_running_in(thread) == "threading" for thread in left):
            _exit_at_once()


def _exit_at_once() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
