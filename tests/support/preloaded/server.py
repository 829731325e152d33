"""Imports torch and transformers once, then forks for each process that `sitecustomize` hands over.

A rank spends 7 s on those imports. The forks are outside the job's process tree, so tests of how
processes start and end, and of their memory, do not use this.
"""

import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

LIBRARIES = (
    "torch.distributed.run",
    "torch.distributed.fsdp",
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
)


def serve(address, *packages):
    """Returns a request in each fork. Exits when its standard input is closed."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen(64)
    print("listening", flush=True)
    for library in LIBRARIES:
        if library.partition(".")[0] in packages:
            import_module(library)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request, streams, *_ = socket.recv_fds(connection, 2**20, 3)
            if fork := os.fork():
                supervise(fork, connection)
            connection.close()
            return json.loads(request), streams
        connection.close()
    os._exit(0)


def supervise(fork, connection):
    """Report the fork's end to its stand-in, or kill it if the stand-in ends first."""
    with suppress(OSError):
        connection.send(b"%d" % fork)
        while not select.select([connection], [], [], 0.05)[0]:
            ended, status = os.waitpid(fork, os.WNOHANG)
            if ended:
                connection.send(b"%d" % os.waitstatus_to_exitcode(status))
                os._exit(0)
    with suppress(OSError):
        os.killpg(fork, signal.SIGKILL)
    os._exit(0)


def join_namespaces(pid):
    """On a `Fabric`, take the network, host name and mounts of the stand-in's node."""
    for kind in ("net", "uts", "mnt"):
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if not theirs.samefile(f"/proc/self/ns/{kind}"):
            with theirs.open("rb") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def run(request, streams):
    """Do what `python [-u] [-P] (-m MODULE | SCRIPT) ...` would."""
    import numpy
    import torch

    os.setsid()
    join_namespaces(request["pid"])
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.sched_setaffinity(0, request["cores"])
    os.environ.clear()
    os.environ.update(request["env"])
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    torch.seed()  # as in a new process, each rank has random numbers of its own
    numpy.random.seed()
    sys.orig_argv, sys.argv = request["argv"], request["argv"][1:]
    while sys.argv[0] in ("-u", "-P"):
        del sys.argv[0]
    is_module = sys.argv[0] == "-m"
    first = request["cwd"] if is_module else str(Path(sys.argv[0]).resolve().parent)
    extra = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = [*([] if request["safe_path"] else [first]), *extra]
    with suppress(ModuleNotFoundError):  # as the sitecustomize of a job does
        import_module("_hpcbench_start")
    if not is_module:
        runpy.run_path(sys.argv[0], run_name="__main__")
        return
    del sys.argv[0]
    sys.modules.pop(sys.argv[0], None)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    run(*serve(*sys.argv[1:]))
