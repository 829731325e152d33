"""torchrun, with its store kept to loopback on one node, a prompt stop, and binding of ranks.

It takes torchrun's arguments. It is started by its path in the ranks' Python, so it needs only
torch and the standard library, from Python 3.9.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

BIND_VARIABLE = "HPCBENCH_BIND_CORES"
"""The number of cores to give each rank as its own."""

_GRACE_S = 0.25


def main() -> None:
    if Path(sys.path[0]) == Path(__file__).resolve().parent:
        del sys.path[0]
    from torch.distributed import run

    arguments = run.parse_args(sys.argv[1:])
    if (count := os.environ.get(BIND_VARIABLE)) and hasattr(os, "sched_getaffinity"):
        _bind(int(arguments.nproc_per_node), int(count), warn=arguments.node_rank == 0)
    _kill_survivors_promptly()
    store = _loopback_store(arguments.master_port) if arguments.nnodes == "1" else None
    run.main(sys.argv[1:])
    del store


def _loopback_store(port: int) -> Any:
    """torchrun's own store would let any machine in. It joins this one, which has its port."""
    import torch

    store: Any = torch.distributed.TCPStore  # type: ignore[attr-defined]
    options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    with socket.create_server(("127.0.0.1", port)) as listener:
        # In some releases, only the older backend takes a socket. Before torch 2.1, neither does.
        for backend in ({}, {"use_libuv": False}):
            descriptor = os.dup(listener.fileno())
            try:
                return store("127.0.0.1", port, master_listen_fd=descriptor, **options, **backend)
            except (RuntimeError, TypeError, ValueError):
                os.close(descriptor)
    return None


def _kill_survivors_promptly() -> None:
    """When a rank fails, torchrun gives the others 30 s, which one in a collective uses up."""
    try:
        from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
    except ImportError:  # before torch 2.3
        return
    close = SubprocessHandler.close

    def kill(handler: Any) -> None:
        with suppress(OSError):
            if handler.proc.returncode is None:
                os.killpg(handler.proc.pid, signal.SIGKILL)

    def close_then_kill(self: Any, death_sig: Any = None) -> None:
        close(self, death_sig)
        timer = threading.Timer(_GRACE_S, kill, [self])
        timer.daemon = True
        timer.start()

    SubprocessHandler.close = close_then_kill  # type: ignore[method-assign]


def _bind(ranks: int, count: int, *, warn: bool) -> None:
    """Choose each rank's cores, which it takes as it starts."""
    if "hpcbench" not in sys.modules:
        # This Python may have no hpcbench, or another release.
        package = sys.modules["hpcbench"] = ModuleType("hpcbench")
        package.__path__ = [str(Path(__file__).parents[1])]
    from hpcbench.launch.cores import add_warning, cores_by_rank

    shares, warning = cores_by_rank(ranks, count, os.environ.get("HPCBENCH_DEVICE", ""))
    os.environ["HPCBENCH_RANK_CORES"] = json.dumps(shares)
    if warning and warn:
        add_warning(Path(os.environ["HPCBENCH_ATTEMPT"], "warnings.jsonl"), warning)


if __name__ == "__main__":
    main()
