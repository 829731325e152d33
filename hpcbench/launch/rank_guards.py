"""Keeps a user's script from wasting its allocation under torchrun. It runs in the user's Python.

A script may be written for srun or for a port of its own, start its own ranks, or never train.
"""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from hpcbench.errors import HpcbenchError
from hpcbench.probe import failures
from hpcbench.probe.attach.imports import on_import
from hpcbench.probe.attach.session import NoStepError, Session, module_running_in
from hpcbench.probe.rank_sync import has_group
from hpcbench.probe.settings import ATTEMPT_VARIABLE

OWN_RANKS = "own-ranks"
"""An empty file in the attempt's folder, left by a rank that was about to start ranks."""

_AS_SRUN_NAMES_THEM = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS": "WORLD_SIZE",
    "SLURM_CPUS_PER_TASK": "HPCBENCH_CPUS_PER_GPU",
}
_POLL_S = 0.25


class OwnRanksError(HpcbenchError):
    """Ends the first start of a script that calls `mp.spawn`."""

    failure_cause = "error"


def name_ranks_as_srun_would() -> None:
    """srun started one task a node, so all of a node's ranks would take themselves for one."""
    if "SLURM_PROCID" in os.environ:
        for name, source in _AS_SRUN_NAMES_THEM.items():
            os.environ[name] = os.environ.get(source, "1")
        tasks, nodes = os.environ["SLURM_NTASKS_PER_NODE"], os.environ.get("HPCBENCH_NODES", "1")
        per_node = tasks if nodes == "1" else f"{tasks}(x{nodes})"
        os.environ["SLURM_TASKS_PER_NODE"] = os.environ["SLURM_STEP_TASKS_PER_NODE"] = per_node


def redirect_rendezvous() -> None:
    """Under torchrun no rank starts a store, so they would wait for ever at any other port."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    def redirect(rendezvous: Any) -> None:
        create_store = rendezvous._create_c10d_store

        def join_torchruns_store(_host: str, _port: int, *args: Any, **kwargs: Any) -> Any:
            return create_store(host, port, *args, **kwargs)

        rendezvous._create_c10d_store = join_torchruns_store

    on_import({"torch.distributed.rendezvous": redirect})


@contextmanager
def requiring_steps(session: Session | None) -> Iterator[None]:
    """Fail the script in the block if the probe is to time its steps, and it makes none."""
    if session is None:
        yield
        return
    own_pid = os.getpid()
    threading.Thread(target=_await_first_step, args=(session,), daemon=True).start()
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if os.getpid() == own_pid:
            made_no_step = session.watching and not session.steps
            session.program_ended(error)
            if made_no_step and failures.is_success(error):
                raise NoStepError("the script ended without one") from None


def watch_for_own_ranks() -> None:
    """Each rank would start a whole set of ranks, so the conductor starts the program anew."""
    own_pid, has_optimizer = os.getpid(), threading.Event()

    def watch_optimizers(module: Any) -> None:
        initialize = module.Optimizer.__init__

        @wraps(initialize)
        def note_and_initialize(*args: Any, **kwargs: Any) -> None:
            has_optimizer.set()
            initialize(*args, **kwargs)

        module.Optimizer.__init__ = note_and_initialize

    def watch_processes(multiprocessing: Any) -> None:
        start = multiprocessing.start_processes

        @wraps(start)
        def start_helpers(*args: Any, **kwargs: Any) -> Any:
            # Those of a process that has an optimizer or a process group are helpers, not ranks.
            if not (has_optimizer.is_set() or has_group()) and os.getpid() == own_pid:
                Path(os.environ[ATTEMPT_VARIABLE], OWN_RANKS).touch()
                raise OwnRanksError("the script starts its own ranks, so it runs once on each node")
            return start(*args, **kwargs)

        for module in (multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            vars(module)["start_processes"] = start_helpers

    on_import({"torch.optim.optimizer": watch_optimizers, "torch.multiprocessing": watch_processes})


def _await_first_step(session: Session) -> None:
    """The conductor ends a silent script. One that prints, but never trains, is ended here."""
    timeout_s = session.settings.hang_timeout_s
    waited_s = 0.0  # counted in polls, so that a suspended job does not wake up late
    while session.watching and not session.steps:
        in_rendezvous = module_running_in(threading.main_thread()).startswith("torch.distributed")
        # Just before the conductor would, if this is the better explanation.
        limit_s = 3 * timeout_s if session.loop or in_rendezvous else 0.9 * timeout_s
        if waited_s > limit_s:
            what = "the first step did not end" if session.loop else "no optimizer was made"
            error = NoStepError(
                f"{what} in {max(limit_s, timeout_s):,.0f} s; if the set-up takes longer, raise "
                "measure.hang_timeout"
            )
            failures.record(error)
            print(f"hpcbench: {error}", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(sys.__stderr__ or 2)
            os._exit(1)
        time.sleep(_POLL_S)
        waited_s += _POLL_S
