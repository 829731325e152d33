"""The rate at which a run paused, from the steps in which it did."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from hpcbench.probe.facts import RankReport
from hpcbench.probe.timeline import PAUSES
from hpcbench.store.pauses import Pause

_LEAST_SHARE = 0.01
"""Of the longest pause of its kind. A shorter one is a script's check of whether one is due."""
_FIRST_STEPS = 2
"""A script that pauses when `step % interval == 0` does so here, however long its interval."""


def pauses_of(reports: Sequence[RankReport]) -> dict[str, Pause]:
    """Each kind of pause up to the window's end, on the rank where it was longest."""
    found = {}
    for name in PAUSES:
        columns = [report.series.laps.get(name, [])[: report.end] for report in reports]
        longest = max(columns, key=sum)
        if sum(longest):
            found["other" if name == "excluded" else name] = pause_in(longest)
    return found


def pause_in(seconds: Sequence[float]) -> Pause:
    """From the time paused before each step.

    The rate is taken over whole periods, so that it does not depend on where the window ended.
    """
    least_s = _LEAST_SHARE * max(seconds[1:], default=0)
    at = [step for step, spent in enumerate(seconds) if step and spent > least_s]
    if not at:
        return Pause(once_s=sum(seconds))
    # The time from the start to the first is a period only if there is no other to go by.
    gaps = [later - earlier for earlier, later in pairwise(at)] or at
    since_last = len(seconds) - at[-1]
    if since_last > max(gaps) + 1:  # The next one was due, and did not come.
        if at[-1] <= _FIRST_STEPS:
            return Pause(once_s=sum(seconds))
        # They are irregular, as when a script saves only its best model: the mean rate stands.
        each_s = fmean(seconds[step] for step in at)
        return Pause(every_steps=len(seconds) / len(at), each_s=each_s, once_s=seconds[0])
    recurring = [seconds[step] for step in at[-len(gaps) :]]
    return Pause(every_steps=fmean(gaps), each_s=fmean(recurring), once_s=seconds[0])
