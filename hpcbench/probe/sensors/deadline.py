"""How long the attempt has run, and how much of its time limit is left."""

from __future__ import annotations

import math
import os
import time

from hpcbench.probe.settings import DEADLINE_VARIABLE, STARTED_VARIABLE


def since_start_s(moment: float) -> float | None:
    """Seconds from the attempt's start to this Unix time."""
    started = os.environ.get(STARTED_VARIABLE)
    return moment - float(started) if started else None


def time_left_s() -> float:
    """Seconds until the job is killed, less a reserve to finish in."""
    deadline = float(os.environ.get(DEADLINE_VARIABLE) or 0)
    if not deadline:
        return math.inf
    limit_s = since_start_s(deadline) or math.inf
    return deadline - time.time() - reserve_s(limit_s)


def reserve_s(limit_s: float) -> float:
    """A tenth of the time limit, from 5 to 60 s."""
    return min(max(limit_s / 10, 5), 60)
