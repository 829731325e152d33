"""How the conductor asks the nodes' launchers to end a program whose figure is known.

The node's launcher uses this, so it needs only the standard library, from Python 3.9.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from hpcbench.launch import processes

_FILE = "stop-request"
"""Empty until the stop. NFS shows a file's new content at once, and a new file much later."""
_OTHERS_S = 0.75
"""Time for the other launchers to pause their ranks, which would fail on losing a peer."""


class StopRequest:
    """Make it after `expect`; in any other attempt it is never made, and reads no file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._is_expected = self._path.exists()

    @classmethod
    def expect(cls, folder: Path) -> StopRequest:
        (folder / _FILE).write_bytes(b"")
        return cls(folder)

    def make(self) -> None:
        self._path.write_text("the figure is known\n")

    def obey(self, mark: str) -> bool:
        """If the request is made, end this launcher's program, and return True.

        None of its code runs again: no signal handler saves a checkpoint or requeues the job, and
        no shell goes on to its next line.
        """
        is_made = False
        with suppress(OSError):
            is_made = self._is_expected and bool(self._path.read_bytes())
        if is_made:
            processes.pause_processes(mark, os.getpid())
            time.sleep(_OTHERS_S)
            processes.end_processes(mark, os.getpid())
        return is_made
