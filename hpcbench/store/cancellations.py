"""The record of each `cancel`, which stops commands that were already at work from sending more."""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from hpcbench.atomic_files import write_once
from hpcbench.files import read_record
from hpcbench.store.submissions import current_user

_FOLDER = "cancellations"


def record_cancel(campaign: Path, run_ids: Iterable[str] | None) -> None:
    """None stands for every run, also those that a `submit` is about to add."""
    runs = None if run_ids is None else sorted(run_ids)
    (campaign / _FOLDER).mkdir(exist_ok=True)
    record = {"time": time.time(), "user": current_user(), "runs": runs}
    write_once(campaign / _FOLDER / f"{os.urandom(6).hex()}.json", json.dumps(record))


class CancelWatch:
    """The runs cancelled since it was made. It goes by file names, since hosts' clocks differ."""

    def __init__(self, campaign: Path, home: Path | None = None) -> None:
        """A smoke test or a check also stops at a cancel of everything in its `home`."""
        self._home = CancelWatch(home) if home else None
        self._folder = campaign / _FOLDER
        self._seen = set(self._folder.glob("[!.]*.json"))
        self._all = False
        self._runs: set[str] = set()

    def among(self, run_ids: Iterable[str]) -> set[str]:
        """Those of these runs that have been cancelled by now."""
        self._read_new()
        if self._home:
            self._home._read_new()
            self._all |= self._home._all
        return {run_id for run_id in run_ids if self._all or run_id in self._runs}

    def _read_new(self) -> None:
        for path in set(self._folder.glob("[!.]*.json")) - self._seen:
            if record := read_record(path):
                self._seen.add(path)
                self._all |= record.get("runs") is None
                self._runs.update(record.get("runs") or ())
