"""Communication between the ranks' Recorders.

They use the process group's key-value store, not its collectives. So they cannot get in the way of
the script's own collectives, no rank waits for another while steps are timed, and the script may
destroy its group whenever it likes.
"""

import itertools
import os
import sys
import zlib
from datetime import timedelta
from typing import Any

from hpcbench.errors import HpcbenchError

_CHUNK_BYTES = 4 * 2**20  # The store refuses values over 8 MiB.
_serial = itertools.count()


def has_group() -> bool:
    """Whether this process is in a torch process group right now."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


class RankSync:
    """Messages between the ranks of a process group. Its size is 1 until it finds a group."""

    def __init__(self, timeout: timedelta | None) -> None:
        self.rank = int(os.environ.get("RANK") or 0)
        self.size = 1
        self.timeout = timeout or timedelta(minutes=30)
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

    def all(self, topic: str, vote: bool) -> bool:
        """Whether every rank votes yes. Waits for them all."""
        if self.size == 1:
            return vote
        key = f"{self._prefix}/{topic}"
        self._store.add(f"{key}/against", int(not vote))
        if self._store.add(f"{key}/votes", 1) == self.size:
            self._store.set(key, "counted")
        self._wait(key, "another rank")
        return bool(self._store.add(f"{key}/against", 0) == 0)

    def wait_for_rank_0(self, topic: str) -> None:
        """Returns once rank 0 has called it too. Other ranks need not call it."""
        if self.rank:
            self._wait(f"{self._prefix}/{topic}", "rank 0")
        elif self.size > 1:
            self._store.add(f"{self._prefix}/{topic}", 1)

    def gather(self, data: bytes) -> list[bytes]:
        """On rank 0, what every rank passed; on the others, which do not wait, nothing."""
        if self.rank == 0:
            return [data, *map(self._receive, range(1, self.size))]
        if self.size > 1:
            key, packed = f"{self._prefix}/report/{self.rank}", zlib.compress(data, 1)
            starts = range(0, len(packed), _CHUNK_BYTES)
            for part, start in enumerate(starts):
                self._store.set(f"{key}/{part}", packed[start : start + _CHUNK_BYTES])
            # Unlike `set`, `add` returns only once the server has it all.
            self._store.add(key, len(starts))
        return []

    def _receive(self, rank: int) -> bytes:
        key = f"{self._prefix}/report/{rank}"
        self._wait(key, f"rank {rank}")
        parts = range(int(self._store.get(key)))
        return zlib.decompress(b"".join(self._store.get(f"{key}/{part}") for part in parts))

    def _wait(self, key: str, whom: str) -> None:
        try:
            self._store.wait([key], self.timeout)
        except RuntimeError as error:
            raise HpcbenchError(
                f"{whom} did not finish its measurement; every rank must run the measured loop"
            ) from error
