"""Runs an attempt's program on its nodes, watches it, and writes its result."""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from hpcbench.cluster.kit.network import nccl_log_environment, remove_nccl_logs
from hpcbench.cluster.kit.reachability import answering, routes
from hpcbench.errors import HpcbenchError
from hpcbench.findings import Finding
from hpcbench.launch.allocation import (
    Allocation,
    step_environment,
    time_limit_signal,
    unused_python,
)
from hpcbench.launch.attempt import Ending, RunningAttempt
from hpcbench.launch.command_line import Launch, command_line, entered_files, node_input
from hpcbench.launch.processes import end_processes, exit_status
from hpcbench.launch.results.program_result import program_result
from hpcbench.slurm import client
from hpcbench.store import attempt_files
from hpcbench.store.attempt_files import CANCELLED, LAUNCH_LOG, StopReason
from hpcbench.store.job import PROGRESS, RESULT, USER_FILES, Job
from hpcbench.store.program import edited_modules, has_intact_copy
from hpcbench.units import format_duration

_POLL_S = 0.5
_STOP_S = 6
_TEARDOWN_S = 15
"""How long hpcbench's own ranks get to exit after their result; a process group can hang there."""


def run_program(attempt: RunningAttempt) -> Ending:
    """The work of an ordinary attempt."""
    job, folder, allocation = attempt.job, attempt.folder, attempt.allocation
    if edited := edited_modules(job):
        return Ending(1, "edit", f"{edited[0]} was changed after the run was submitted")
    if not has_intact_copy(folder.parents[2], job):
        return Ending(1, "lost", f"the campaign's copy of {job.workload.script} is gone or damaged")
    _warn_of_python(job, folder, allocation)
    status, stopped = _run(job, folder, allocation, attempt.since, attempt.interrupted)
    if re.search(attempt_files.MEMORY_KILL, attempt_files.read_ends(folder / LAUNCH_LOG)):
        # The program may have gone on without the process that was killed.
        with suppress(FileNotFoundError):
            (folder / RESULT).rename(folder / f"discarded-{RESULT}")
        return Ending(status or 1, stopped)
    if stopped == "hang" and (folder / RESULT).exists():
        return Ending(0)
    if stopped == "hang" and job.hang_timeout:
        waited = format_duration(job.hang_timeout)
        return Ending(status, stopped, f"no progress for {waited} (measure.hang_timeout)")
    if status == 0 and not stopped:
        _finish(job, folder, allocation)
        remove_nccl_logs(folder)
    return Ending(status, stopped)


def _warn_of_python(job: Job, folder: Path, allocation: Allocation) -> None:
    if not allocation.local and (python := unused_python(job)):
        message = (
            f"the job's set-up provides {python}, with another torch, but the ranks ran "
            f"{sys.executable}; to use it, set slurm.python to {Path(python).name}"
        )
        print(f"hpcbench: {message}", file=sys.stderr)
        attempt_files.add_launch_warning(folder, Finding("other-python", message))


def _run(
    job: Job, folder: Path, allocation: Allocation, since: float, interrupted: Callable[[], bool]
) -> tuple[int, StopReason | None]:
    (folder / USER_FILES).mkdir(exist_ok=True)
    address, mark = allocation.address(job), os.urandom(8).hex()
    ways, variables = [], {}
    if job.run.nodes > 1:
        plain = client.node_address(allocation.hosts[0]) if job.slurm.hostname_suffix else address
        ways = routes(address, plain, job.workload.device, os.environ)
        variables = nccl_log_environment(folder, os.environ)
    with (
        _reserved_port() as port,
        answering(mark, ways) if ways else nullcontext(0) as probe_port,
        (folder / LAUNCH_LOG).open("ab") as log,
        (folder / attempt_files.NODE_ENDS).open("ab") as records,
    ):
        launch = Launch(folder, allocation, address, port, since, mark, ways, probe_port, variables)
        launcher = subprocess.Popen(
            command_line(job, launch),
            env=None if allocation.local else step_environment(),
            stdin=subprocess.PIPE,
            stdout=records,
            stderr=log,
            # Away from the terminal, so that Ctrl-C stops the ranks in order, through this process.
            start_new_session=allocation.local,
        )
        try:
            assert launcher.stdin
            with suppress(BrokenPipeError), launcher.stdin:
                launcher.stdin.write(f"{node_input(job, launch)}\n".encode())
            stopped = _watch(launcher, job, launch, interrupted)
        finally:
            _stop(launcher)
            end_processes(mark)
    for first in attempt_files.node_ends(folder)[:1]:
        if not stopped and first.signal and first.signal == time_limit_signal(job):
            stopped = "time-limit"
    return exit_status(launcher.returncode), stopped


def _watch(
    launcher: subprocess.Popen[bytes], job: Job, launch: Launch, interrupted: Callable[[], bool]
) -> StopReason | None:
    """Wait for the attempt's end, or return the reason to end it."""
    hang_s = job.hang_timeout.total_seconds() if job.hang_timeout else float("inf")
    # SLURM itself ends a job that holds one attempt.
    enforces_limit = launch.allocation.local or launch.allocation.shared
    # Time is counted in polls, so that a suspended job does not wake up to find itself late.
    awake_s = last_sign_s = 0.0
    last_sign = _sign_of_life(launch.folder)
    awaited = entered_files(job, launch.folder)
    while True:
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(_POLL_S)
        awake_s += _POLL_S
        if (launch.folder / CANCELLED).exists() and launcher.returncode != 0:
            return "cancel"
        if interrupted() and launcher.returncode != 0:
            return "signal"
        if launcher.returncode is not None:
            return None
        # The import of an image is silent, and can take longer than any hang timeout.
        awaited = [path for path in awaited if not path.exists()]
        if (sign := _sign_of_life(launch.folder)) != last_sign or awaited:
            last_sign, last_sign_s = sign, awake_s
        if job.workload.built_in and (launch.folder / RESULT).exists():
            hang_s = _TEARDOWN_S
        if awake_s - last_sign_s > hang_s:
            return "hang"
        if enforces_limit and awake_s > job.resources.time_s:
            return "time-limit"


def _sign_of_life(folder: Path) -> object:
    """A value that changes as the attempt progresses. While the Recorder runs, only steps count."""
    with suppress(OSError):
        if not (folder / RESULT).exists():
            return (folder / PROGRESS).stat().st_mtime_ns
    with suppress(OSError):
        return (folder / "node-0.log").stat().st_size
    return None


def _stop(launcher: subprocess.Popen[bytes]) -> None:
    launcher.terminate()  # like kill, this does nothing once it has ended
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_STOP_S)
    launcher.kill()
    launcher.wait()


def _finish(job: Job, folder: Path, allocation: Allocation) -> None:
    if job.workload.timing != "recorder":
        finished = {end.node for end in attempt_files.node_ends(folder) if end.status == 0}
        if len(finished) < job.run.nodes:
            raise HpcbenchError(f"only {len(finished)} of {job.run.nodes} nodes reported their end")
        program_result(job, folder, allocation.hosts, allocation.job_id).write(folder)
    elif not (folder / RESULT).exists():
        raise HpcbenchError(
            "the program ended without a result; use the Recorder or BenchmarkCallback that it "
            "imports, remove that import so that hpcbench measures it unchanged, or set "
            "workload.timing to wall"
        )


@contextmanager
def _reserved_port() -> Iterator[int]:
    """A free port, which the kernel gives to no other job while this socket is bound to it.

    The socket never listens, so torchrun, which also sets SO_REUSEADDR, can.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()  # elsewhere it would be in torchrun's way
        yield port
