"""Keeps a user's program from changing the user's files and from logging to the user's trackers.

Every Python process of the job starts it, so these modules import nothing that takes time.
"""

from __future__ import annotations

import os
import sys

from hpcbench.probe.attach.imports import on_import
from hpcbench.probe.guard import calls
from hpcbench.probe.guard.files import GuardedFiles

GUARD_VARIABLE = "_HPCBENCH_GUARD"
"""One a line: the attempt's folder, the working folder, the trackers to turn off, and then each
path that the program may change."""

_NATIVE_WRITERS = (
    *("torch", "torch.serialization", "safetensors", "tokenizers"),
    *("numpy", "pyarrow", "pyarrow.parquet", "h5py", "sqlite3"),
)


def start() -> None:
    attempt, workdir, trackers, *writes = os.environ[GUARD_VARIABLE].split("\n")
    files = GuardedFiles(attempt, workdir, writes)
    calls.install(files)
    imported_before = set(sys.modules)

    def redirect_paths(module: object) -> None:
        from hpcbench.probe.guard import native

        native.redirect_paths(module, files, imported_before)

    def turn_off(module: object) -> None:
        from hpcbench.probe.guard import trackers

        trackers.turn_off(module, imported_before)

    on_import(
        dict.fromkeys(_NATIVE_WRITERS, redirect_paths) | dict.fromkeys(trackers.split(), turn_off)
    )
