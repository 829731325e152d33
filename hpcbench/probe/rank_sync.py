"""How the ranks' probes agree with each other.

They use the process group's key-value store, not its collectives. So they cannot get in the way of
the script's own collectives, no rank waits for another while steps are timed, and the script may
destroy its group whenever it likes.
"""

from __future__ import annotations

import itertools
import os
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any

from hpcbench.errors import HpcbenchError

_serial = itertools.count()


def has_group() -> bool:
    """Whether this process is in a torch process group right now."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


class RankSync:
    """Messages between the ranks of a process group. Its size is 1 until it finds a group."""

    def __init__(self, timeout_s: float) -> None:
        self.rank = int(os.environ.get("RANK") or 0)
        self.size = 1
        self._timeout_s = timeout_s
        self._prefix = f"hpcbench/{next(_serial)}"
        self._store: Any = None

    def look_for_group(self) -> None:
        if self._store is None and has_group():
            import torch.distributed as dist

            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._store = dist.distributed_c10d._get_default_store()

    def agree(self, topic: str, proposal: str) -> str:
        """The first proposal that any rank made on this topic. Never waits for a rank."""
        if self.size == 1:
            return proposal
        return str(self._store.compare_set(f"{self._prefix}/{topic}", "", proposal).decode())

    def meet(self, topic: str, patience_s: float | None = None) -> bool:
        """Wait for the other ranks. Returns whether all came before any had given up.

        All ranks get the same answer, however late they come.
        """
        if self.size == 1:
            return True
        key = f"{self._prefix}/{topic}"
        with suppress(RuntimeError):  # the store ends with the process that holds it
            if self._store.add(f"{key}/arrived", 1) == self.size:
                self._store.set(f"{key}/all", "")
            outcome = "missed"
            with suppress(RuntimeError):
                self._store.wait([f"{key}/all"], timedelta(seconds=patience_s or self._timeout_s))
                outcome = "met"
            return self.agree(topic, outcome) == "met"
        return False

    def all(self, topic: str, vote: bool) -> bool:
        """Whether every rank votes yes. Waits for them all."""
        if self.size == 1:
            return vote
        against = f"{self._prefix}/{topic}/against"
        self._store.add(against, int(not vote))
        if not self.meet(topic):
            raise HpcbenchError("another rank stopped answering after the timed steps")
        return bool(self._store.add(against, 0) == 0)
