"""The record of the exception that ended a rank, from which `status` finds the cause."""

from __future__ import annotations

import itertools
import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpcbench.errors import HpcbenchError
from hpcbench.probe.settings import ATTEMPT_VARIABLE

_WATCHER = "hpcbench.probe.attach.loop"
"""Its code calls none of the user's, so what goes wrong in it is the probe's own fault."""
_FROM_OUTSIDE = (HpcbenchError, RuntimeError, OSError, MemoryError)
"""But for these: a GPU's error, for one, surfaces in whichever call comes next."""


class ProbeError(HpcbenchError):
    """The probe itself has failed."""

    failure_cause = "environment"

    def __init__(self, error: BaseException) -> None:
        super().__init__(
            f"hpcbench's probe failed, not your program: {type(error).__name__}: {error}. It needs "
            "torch 2.1 or later. Measure with hpcbench.Recorder, or set workload.timing to wall"
        )


def is_success(error: BaseException | None) -> bool:
    """Whether a program that ended with this exception, or with none, exits with 0."""
    return error is None or (isinstance(error, SystemExit) and not error.code)


def record(error: BaseException) -> None:
    """Write `error-<rank>.json`, in a rank that torchrun started."""
    # Hydra, among others, prints an exception and then calls sys.exit(1).
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        error = error.__context__ or error
    earlier = [_describe(each) for each in itertools.islice(_led_to(error), 5)]
    if _is_probes_fault(error):
        error = ProbeError(error)
    rank = int(os.environ["RANK"])
    facts = {
        "rank": rank,
        "node": int(os.environ["GROUP_RANK"]),
        "time": time.time(),
        "message": _describe(error),
        "cause": getattr(error, "failure_cause", None),
        "earlier": earlier,
    }
    with suppress(OSError):  # the error may well be a full disk
        Path(os.environ[ATTEMPT_VARIABLE], f"error-{rank}.json").write_text(json.dumps(facts))


def _is_probes_fault(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, _FROM_OUTSIDE):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == _WATCHER for frame, _ in frames)


def _describe(error: BaseException) -> str:
    if hasattr(error, "failure_cause"):
        text = str(error)
    else:
        text = "".join(traceback.format_exception_only(type(error), error)).strip()
    return text if len(text) < 8000 else f"{text[:4000]}\n{text[-4000:]}"


def _led_to(error: BaseException) -> Iterator[BaseException]:
    """The exceptions behind this one, nearest first."""
    while True:
        context = None if error.__suppress_context__ else error.__context__
        behind = error.__cause__ or context
        if behind is None:
            return
        yield behind
        error = behind
