"""Attaches to a script, ends it once enough is measured, and fails it if it makes no step."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from hpcbench.errors import HpcbenchError
from hpcbench.probe.attach import libraries
from hpcbench.probe.attach.imports import on_import
from hpcbench.probe.attach.process_group import Rendezvous, name_ranks_as_srun_would
from hpcbench.probe.rank_sync import has_group
from hpcbench.store.job import Job, attempt_folder
from hpcbench.units import format_duration

if TYPE_CHECKING:
    from hpcbench.probe.attach.hooks import TorchHooks

_OWN_MEASURING = ("hpcbench.recorder", "hpcbench.callback")
_IDLE_THREADS_S = 3


class NoStepError(HpcbenchError):
    """The script shows no training step."""

    failure_cause = "error"

    def __init__(self, what: str) -> None:
        super().__init__(
            f"no training step was seen: {what}. hpcbench looks for a backward pass and then the "
            "step() of a torch.optim.Optimizer, in the main thread of each rank. For another kind "
            "of loop add hpcbench.Recorder, or set workload.timing to wall or workload.output"
        )


class OwnRanksError(HpcbenchError):
    """The script would train in processes of its own, where no step can be seen."""

    failure_cause = "error"

    def __init__(self) -> None:
        super().__init__(
            "the script starts its own ranks with torch.multiprocessing, but torchrun has already "
            "started it once per rank. Have it call its worker function with the LOCAL_RANK "
            "variable instead (in Lightning, use the strategy ddp), or run it as workload.command"
        )


class EnoughMeasured(SystemExit):
    """Ends the script after a step, as `sys.exit(0)` would."""


class Session:
    """Measures whatever training runs in its block. `record` writes down an error for `status`."""

    def __init__(self, record: Callable[[BaseException], None]) -> None:
        folder = attempt_folder()
        assert folder
        self._job, self._record = Job.load(folder), record
        self._hooks: TorchHooks | None = None
        self._undo = ExitStack()
        self._left = threading.Event()
        self._pid = os.getpid()
        self._rendezvous = Rendezvous()

    def __enter__(self) -> None:
        name_ranks_as_srun_would()
        callbacks: dict[str, Callable[[Any], None]] = {"torch": self._hook_torch}
        callbacks |= libraries.hook_installers(lambda: self._hooks)
        # A Recorder that `plan` could not see, such as one in an installed package, takes over.
        unseen = [name for name in _OWN_MEASURING if name not in sys.modules]
        callbacks |= dict.fromkeys(unseen, lambda _: self._detach())
        self._undo.enter_context(on_import(callbacks))
        threading.Thread(target=self._watch_for_steps, daemon=True).start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
            if ended_well and not self._left.is_set() and os.getpid() == self._pid:
                if not self._steps():
                    raise NoStepError("the script ended without one") from None
                self._finish()
        finally:
            self._detach()
        if self._hooks and self._hooks.on_next_update:
            threading.Thread(target=_exit_despite_threads, daemon=True).start()
        if isinstance(error, EnoughMeasured) and has_group():
            sys.modules["torch.distributed"].destroy_process_group()
        return isinstance(error, EnoughMeasured)

    def _hook_torch(self, torch: Any) -> None:
        from hpcbench.probe.attach.hooks import TorchHooks

        self._hooks = hooks = TorchHooks(self._job, self._stop, NoStepError)
        self._undo.callback(hooks.remove)
        if rendezvous := sys.modules.get("torch.distributed.rendezvous"):
            hooks.patch(rendezvous, "_create_c10d_store", self._rendezvous.redirect)
        for module in (sys.modules["torch.multiprocessing.spawn"], torch.multiprocessing):
            hooks.patch(module, "start_processes", self._refusing_ranks)

    def _refusing_ranks(self, start: Any) -> Any:
        """Processes that are started after an optimizer was made are helpers, not ranks."""

        def start_helpers(*args: Any, **kwargs: Any) -> Any:
            if self._hooks and not self._hooks.loop and os.getpid() == self._pid:
                raise OwnRanksError
            return start(*args, **kwargs)

        return start_helpers

    def _steps(self) -> int:
        return self._hooks.loop.steps if self._hooks and self._hooks.loop else 0

    def _detach(self) -> None:
        self._left.set()
        self._undo.close()

    def _finish(self) -> None:
        assert self._hooks and self._hooks.loop
        self._left.set()
        self._hooks.ignore_events()
        self._hooks.saves.wait()
        self._hooks.loop.finish()

    def _stop(self) -> NoReturn:
        """Called between two steps, the same two on every rank, so never inside a checkpoint."""
        assert self._hooks
        self._finish()
        if has_group():
            # Whatever a rank's `finally` block does must not cost rank 0 the result.
            sys.modules["torch.distributed"].barrier()
        self._hooks.on_next_update = _exit_at_once  # the script may catch anything, and train on
        raise EnoughMeasured

    def _watch_for_steps(self) -> None:
        """The conductor ends a silent script. One that prints, but never trains, is ended here."""
        timeout = self._job.hang_timeout
        assert timeout
        waited_s = 0.0  # counted in polls, so that a suspended job does not wake up late
        while not self._left.wait(0.25) and not self._steps():
            waited_s += 0.25
            has_optimizer = self._hooks and self._hooks.loop
            # Just before the conductor would, if this is the better explanation.
            waits = _module_running_in(threading.main_thread()).startswith("torch.distributed")
            share = 3 if has_optimizer or waits else 0.9
            if waited_s > share * timeout.total_seconds():
                what = "the first step did not end" if has_optimizer else "no optimizer was made"
                error = NoStepError(
                    f"{what} in {format_duration(timeout * max(1, share))}; if the set-up takes "
                    "longer, raise measure.hang_timeout"
                )
                self._record(error)
                print(f"hpcbench: {error}", file=sys.stderr, flush=True)
                faulthandler.dump_traceback(sys.__stderr__ or 2)
                os._exit(1)


def _module_running_in(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return str(frame and frame.f_globals.get("__name__"))


def _exit_despite_threads() -> None:
    """Python waits for the threads that the code after the loop would have ended."""
    threading.main_thread().join()
    while True:
        time.sleep(_IDLE_THREADS_S)
        left = [each for each in threading.enumerate() if each.is_alive() and not each.daemon]
        # One that does anything but wait for a queue or an event may be writing a checkpoint.
        if left and all(_module_running_in(thread) == "threading" for thread in left):
            _exit_at_once()


def _exit_at_once() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
