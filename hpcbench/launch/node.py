"""The one task on each node: starts torchrun or the command, and leaves no process behind.

It reads the JSON of `command_line.node_input` from its standard input, since any user of a node can
read command lines. Its standard output is a `NodeEnd` record, and its standard error goes to
`launch.log`. The program writes to `node-<rank>.log`. It may run in an image's Python, so it needs
only the standard library, from Python 3.9.
"""

from __future__ import annotations

import errno
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcbench.cluster.kit.network import TrafficMeter
from hpcbench.cluster.kit.reachability import Probe
from hpcbench.findings import Finding
from hpcbench.launch import processes
from hpcbench.launch.cores import add_warning, keep_to_cores
from hpcbench.launch.early_stop import StopRequest
from hpcbench.text import counted

NODE_RANK = "\0node rank\0"
"""Stands for this node's rank in the command and its environment."""
EXPORTS = "HPCBENCH_EXPORTS"
"""A shell command that sets the job's variables again, after an image has set its own."""
DISK_FULL_STATUS = 74
"""The exit status that says "the disk is full" when no file can (EX_IOERR)."""
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_POLL_S = 0.25
_AS_TORCHRUN = {
    "RANK": "SLURM_PROCID",
    "LOCAL_RANK": "SLURM_LOCALID",
    "GROUP_RANK": "SLURM_NODEID",
    "WORLD_SIZE": "SLURM_NTASKS",
    "LOCAL_WORLD_SIZE": "HPCBENCH_GPUS_PER_NODE",
}


def main() -> None:
    launch = json.loads(sys.stdin.readline())
    try:
        sys.exit(_run(launch))
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        sys.exit(DISK_FULL_STATUS)


def _run(launch: dict[str, Any]) -> int:
    hosts = launch["hosts"]
    rank = hosts.index(os.environ.get("SLURMD_NODENAME", "")) if len(hosts) > 1 else 0
    signals = processes.catch_stop_signals(launch["signal"], lambda: _note_stop(launch))
    _keep_to_cores(launch, rank)
    probe = Probe(launch["routes"], launch["port"], launch["mark"], hosts, rank)
    probe.start()
    parent, oom_kills = os.getppid(), processes.oom_kills()

    def must_stop() -> bool:
        unreachable = probe.problem and launch["rendezvous"]
        return bool(signals or unreachable or os.getppid() != parent)

    end = _run_program(launch, rank, must_stop)
    if end["status"] == 0 and launch["slurm"]:
        # SLURM signals a step's processes one by one, so the program may have had its signal first.
        time.sleep(_POLL_S)
    while end["status"] and probe.is_alive() and not signals:  # it may yet explain the failure
        probe.join(_POLL_S)
    if signals:
        # Checkpointing programs exit with 0 when they are stopped.
        end |= {"status": 128 + signals[0], "signal": signals[0]}
    if end["status"] and probe.problem:
        end |= {"cause": "network", "message": probe.problem, "advice": probe.advice}
    end |= {"node": rank, "oom_kills": processes.oom_kills() - oom_kills}
    # For whoever reads the log; the conductor reads only the record.
    line = f"node {rank} ({hosts[rank]}) ended with status {end['status']}"
    reason = f": {end['message']}" if "message" in end else ""
    sys.stderr.write(f"hpcbench: {line} after {end['elapsed_s']:.3f} s{reason}\n")
    sys.stdout.write(f"{json.dumps(end)}\n")
    return int(end["status"])


def _run_program(
    launch: dict[str, Any], rank: int, must_stop: Callable[[], bool]
) -> dict[str, Any]:
    """Run it to its end, or until it must stop. Returns fields of a `NodeEnd`."""
    task = os.environ["SLURM_LOCALID"] if launch.get("task_per_rank") else "0"
    mark = f"{launch['mark']}/{rank}/{task}/"
    command = [word.replace(NODE_RANK, str(rank)) for word in launch["command"]]
    environment = _environment(launch, rank, mark)
    path = Path(launch["folder"], f"node-{rank}.log")
    meter = TrafficMeter(environment, path) if len(launch["hosts"]) > 1 and task == "0" else None
    with path.open("ab", buffering=0) as log:
        started = time.monotonic()
        try:
            program = subprocess.Popen(
                command,
                env=environment,
                cwd=launch["workdir"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            message = f"could not start the program: {error.filename}: {error.strerror}"
            return {"status": 127, "elapsed_s": 0, "cause": "environment", "message": message}
    try:
        # Popen.wait with a timeout polls, which would take time from the ranks' cores.
        waiter = threading.Thread(target=program.wait, daemon=True)
        waiter.start()
        request, is_measured = StopRequest(Path(launch["folder"])), False
        while waiter.is_alive() and not must_stop() and not is_measured:
            waiter.join(_POLL_S)
            is_measured = request.obey(mark)
        status = -signal.SIGHUP if program.returncode is None else program.returncode
        if is_measured:
            status = 0
        elapsed_s = round(time.monotonic() - started, 3)
        network = meter.read() if meter and status == 0 else None
        return {"status": processes.exit_status(status), "elapsed_s": elapsed_s, "network": network}
    finally:
        processes.end_processes(mark, os.getpid(), grace_s=2)


def _environment(launch: dict[str, Any], rank: int, mark: str) -> dict[str, str]:
    own = {key: text.replace(NODE_RANK, str(rank)) for key, text in launch["env"].items()}
    environment = {**launch["unless_set"], **os.environ, **own, processes.MARK: mark}
    if launch.get("task_per_rank"):
        environment |= {name: environment[source] for name, source in _AS_TORCHRUN.items()}
    folder = launch.get("python_path")
    if launch["over_image"]:
        environment[EXPORTS] = _exports(launch["over_image"], environment, folder)
    elif folder:
        inherited = environment.get("PYTHONPATH")
        # An empty entry would stand for the working folder.
        environment["PYTHONPATH"] = f"{folder}{os.pathsep}{inherited}" if inherited else folder
    return environment


def _exports(names: list[str], environment: dict[str, str], python_path: str | None) -> str:
    """An image's own PYTHONPATH is known only inside it, so the shell there extends it."""
    assignments = [f"{name}={environment[name]}" for name in names if name in environment]
    command = shlex.join(["export", *assignments])
    if python_path:
        command += f'; export PYTHONPATH={shlex.quote(python_path)}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    return command


def _note_stop(launch: dict[str, Any]) -> None:
    """Tell the Recorder, at once, that a loop which ends from now on was cut short."""
    with suppress(OSError):
        Path(launch["stopped_file"]).touch()


def _keep_to_cores(launch: dict[str, Any], rank: int) -> None:
    if launch["bind"] == "none":
        return
    name, count = launch["hosts"][rank], launch["cpus"]
    cores = keep_to_cores(count, launch["granted"].get(name), rank, narrow=launch["bind"] == "auto")
    if cores and rank == 0:
        message = (
            f"the {count} CPUs on {name} are hyperthreads of {counted(cores, 'physical core')}, "
            "so cpus_per_gpu does not count cores"
        )
        remedy = "set slurm.physical_cores to true" if launch["slurm"] else ""
        add_warning(Path(launch["warnings_file"]), Finding("hyperthreads", message, remedy))


if __name__ == "__main__":
    main()
