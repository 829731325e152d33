"""Reads a running program's log, and has the program ended once its printed figure is known."""

import math
import time
from contextlib import suppress
from statistics import median

from hpcbench.launch.attempt import RunningAttempt
from hpcbench.launch.early_stop import StopRequest
from hpcbench.launch.probe_settings import stop_rule
from hpcbench.launch.results import recording
from hpcbench.launch.results.printed_figures import FigureReader, Figures, Window
from hpcbench.launch.results.program_result import program_result
from hpcbench.probe.sensors.deadline import reserve_s
from hpcbench.probe.step_statistics import relative_error
from hpcbench.probe.stopping import StepHistory, StopDecision, decide
from hpcbench.spec.output import Output
from hpcbench.store.attempt_files import StopReason, node_logs
from hpcbench.store.job import Job

_OBEY_S = 3
"""How long the nodes' launchers get to end the program themselves."""
_ALL_LOGS_EVERY = 10
_FEWEST_FOR_LAST = 10
_ENOUGH_TO_REFUSE = 200


class OutputWatch:
    """Does nothing for a program that is not timed by its steps' printed figures."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._attempt, self._output = attempt, attempt.job.workload.output
        self._request = None
        if self._output and not self._output.asks_for_last and not attempt.job.measure.epochs:
            self._request = StopRequest.expect(attempt.folder)
        self._readers: dict[int, FigureReader] = {}
        self._polls = self._next_check = 0
        self._first_seen: tuple[int, float] | None = None
        """How many matches there were when the first were read, and the time."""
        self._last_seen = (0, 0.0)
        self._window: Window | None = None
        self._asked_at = math.inf

    def poll(self) -> bool:
        """Read what is new. True once the program should have ended on request, and has not."""
        if self._request and not self._window:
            self._window = self._look()
            if self._window:
                self._request.make()
                self._asked_at = time.monotonic()
        return time.monotonic() - self._asked_at > _OBEY_S

    def record(self, stopped: StopReason | None) -> bool:
        """Write the result if the program was ended for its figure, and say whether it was."""
        if not self._window or stopped in ("cancel", "lost", "protected-file", "edit"):
            return False
        job, folder, allocation = self._attempt.job, self._attempt.folder, self._attempt.allocation
        result = program_result(job, folder, allocation.hosts, self._window)
        recording.completed(result, job, folder, allocation.job_id).write(folder)
        return True

    def _look(self) -> Window | None:
        job, reader = self._attempt.job, self._read()
        if not reader or not self._output:
            return None
        if reader.count != self._last_seen[0]:
            self._last_seen = (reader.count, time.monotonic())
            self._first_seen = self._first_seen or self._last_seen
        limit_s = job.resources.time_s
        left_s = self._attempt.since + limit_s - reserve_s(limit_s) - time.time()
        if reader.count < self._next_check and left_s > 0:
            return None
        figures = reader.figures()
        if not figures.values or not figures.is_training:
            return None
        assert self._first_seen
        new, span_s = reader.count - self._first_seen[0], self._last_seen[1] - self._first_seen[1]
        window, wanted = judge(job, self._output, figures, span_s / new if new else None, left_s)
        self._next_check = reader.count + wanted
        return window

    def _read(self) -> FigureReader | None:
        """That of the first node that has printed a figure."""
        assert self._output
        logs = node_logs(self._attempt.folder)
        self._polls += 1
        for node, log in logs.items():
            reader = self._readers.setdefault(node, FigureReader(self._output))
            # Programs print on their first or last rank, and there may be hundreds of logs.
            is_likely = reader.count or node in (0, len(logs) - 1)
            if is_likely or self._polls % _ALL_LOGS_EVERY == 0:
                with suppress(OSError):
                    reader.follow(log)
            if reader.count:
                return reader
        return None


def judge(
    job: Job, output: Output, figures: Figures, match_s: float | None, time_left_s: float
) -> tuple[Window | None, int]:
    """The window if the figure is known, or else the matches to wait for.

    `match_s` is the time from one match to the next, by the clock.
    """
    import numpy as np  # a tenth of a second, which other jobs need not pay

    from hpcbench.launch.results.printed_series import printed_series

    series, rule = printed_series(figures, output), stop_rule(job.measure)
    warm_up = series.warm_up(output)
    if series.doubts or np.isnan(series.costs[warm_up:]).any():
        count = len(figures.values)
        has_lasted = count >= _FEWEST_FOR_LAST and count * (match_s or 0) >= rule.max_time_s
        # With `last`, a bad figure on the way says nothing of the one that will count.
        if output.use != "last" and (count >= _ENOUGH_TO_REFUSE or has_lasted):
            return Window(figures, "invalid"), 0
        return None, 1 + count // 8

    firsts = np.flatnonzero(series.first_of_each_step())
    floor = int(np.searchsorted(firsts, warm_up))
    costs = np.nan_to_num(series.costs[firsts])
    if floor >= len(costs):
        return None, 1
    # A figure may be a rate, or one step's of many: the clock says how long the window has lasted.
    if match_s and not output.reads_progress_bars:
        matches_each = (
            np.diff(series.places[firsts[floor:]]).mean() if len(costs) > floor + 1 else 1
        )
        costs = costs * (match_s * matches_each / costs[floor:].mean())
    elif match_s:
        costs = costs * (match_s * figures.updates / len(costs) / costs[floor:].mean())
    elif output.kind != "time":
        costs = costs * (1e-3 / costs[floor:].mean())  # they came all at once
    if output.skip is not None:
        rule = rule._replace(warmup_steps=floor)
    times = costs.tolist()
    on_gpu = job.workload.device != "cpu" and match_s is not None
    history = StepHistory(len(times), times, floor, time_left_s=time_left_s, on_gpu=on_gpu)
    decision = decide(rule, history)
    if not decision.stopped_by:
        return None, max(1, decision.next_check - len(times))
    if output.use == "last" and not _is_steady(times, decision):
        return None, 1 + len(times) // 8
    return Window(figures, decision.stopped_by, int(firsts[decision.warmup])), 0


def _is_steady(times: list[float], decision: StopDecision) -> bool:
    """Whether any match could stand for the last one, which may otherwise be a total."""
    window = times[decision.warmup :]
    if len(window) < _FEWEST_FOR_LAST or (relative_error(window) or 0) > 0.1:
        return False
    is_rising = window == sorted(window) and len(set(window)) > len(window) / 2
    third = len(window) // 3
    return not is_rising and abs(median(window[-third:]) / median(window[:third]) - 1) < 0.1
