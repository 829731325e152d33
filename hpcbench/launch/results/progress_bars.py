"""The rate of a training loop, from the progress bars that tqdm or Rich drew into a log."""

import re
from array import array
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from hpcbench.text import counted, without_colours
from hpcbench.units import parse_clock

_STEP = r"(?:it|iters?|iterations?|steps?|batch|batches)"
_RATE = re.compile(rf"(?<![\w.])(\d{{1,12}}(?:\.\d+)?) ?(?:{_STEP}/s|(s)/{_STEP})\b")
_TITLE = re.compile(r"(.*?):? *(?:\d+%|[|━]|\d+\w* \[|$)")
_COUNT = re.compile(r"\b(\d{1,12})(?:/(\d{1,12}|\?) +\[?|[a-z]+ \[)(\d+(?::\d\d){1,2})")
_NOT_TRAINING = re.compile(
    r"(?i)loading|fetch|writing|saving|sanity|valid|\bval\b|eval|\btest|predict|tokeniz|\bmap\b"
)
_TRAINING = re.compile(r"(?i)epoch|train|steps?\b|iter")
_ROUNDING = 0.005
"""Rates are printed with two decimals."""
_TOLERANCE = 0.01


class _Update(NamedTuple):
    """The step that a bar showed, and the bounds on the time since the pass began."""

    step: int
    least_s: float
    most_s: float


@dataclass
class Bar:
    """The progress bars of one loop. Each epoch is a pass."""

    title: str = ""
    total: int = 0
    rates: "array[float]" = field(default_factory=lambda: array("d"))
    """Steps per second."""
    shows_training: bool = False
    """Whether its title says so, or a loss was printed while it ran."""
    passes: int = 0
    duration_s: float = 0
    _first: int = 0
    """Where the current pass begins in `rates`."""
    _clock_s: float = 0
    _averaged: list[_Update] | None = field(default_factory=list)
    """The pass's updates, as long as each rate may be the average since its start."""

    def add(self, step: int, clock_s: float, shown: float, *, per_step: bool) -> None:
        """One update. `shown` is a rate, or the seconds `per_step`."""
        if clock_s < self._clock_s - 1:
            self.end_pass()
        self._clock_s = max(self._clock_s, clock_s)
        self.rates.append(1 / shown if per_step else shown)
        updates = self._averaged
        if updates is None or (updates and updates[-1].step == step):
            return
        edges = (shown - _ROUNDING, shown + _ROUNDING)
        least, most = sorted(step * each if per_step else step / each for each in edges)
        update = _Update(step, max(least, clock_s), min(most, clock_s + 1))
        earlier = updates[-1] if updates else _Update(0, 0, 0)
        if update.least_s <= update.most_s >= earlier.least_s and step > earlier.step:
            updates.append(update)
        else:
            self._averaged = None

    def end_pass(self) -> None:
        """Lightning shows an epoch's average, which never sheds the warm-up. This takes it out."""
        shown = self.rates[self._first :]
        if not shown:
            return
        still_rising = max(shown[len(shown) // 2 :]) > shown[len(shown) // 2] * (1 + _TOLERANCE)
        too_coarse = shown[-1] == round(shown[-1], 2) and _ROUNDING / shown[-1] > _TOLERANCE
        if self._averaged and len(self._averaged) > 2 and (still_rising or too_coarse):
            self.rates[self._first :] = array("d", list(_rates_between(self._averaged)) or shown)
        self.passes += 1
        self.duration_s += self._clock_s
        self._first, self._clock_s, self._averaged = len(self.rates), 0, []


class Bars:
    """The bars of a log that is read line by line."""

    def __init__(self) -> None:
        self._bars: dict[tuple[str, str], Bar] = {}
        self._latest: Bar | None = None
        self.updates = 0

    def read(self, line: str) -> None:
        if "/s" in line or "s/" in line:
            self._read_bar(without_colours(line[:2000]).strip())
        if self._latest and "loss" in line.lower():
            self._latest.shows_training = True

    def training_bar(self) -> tuple[Bar, str]:
        """The bar of the training steps so far, and a warning if it could be another."""
        bars = [deepcopy(bar) for bar in self._bars.values() if bar.rates]
        for bar in bars:
            bar.end_pass()
        return _longest(bars)

    def _read_bar(self, line: str) -> None:
        rate = _RATE.search(line)
        head = line[: rate.start()] if rate else line
        title = title_match[1] if (title_match := _TITLE.match(head)) else ""
        if _NOT_TRAINING.search(title) and not re.match(r"(?i)epoch|train", title):
            self._latest = None
            return
        count = _COUNT.search(head)
        step, total, clock = count.groups("") if count else ("0", "", "0")
        # Programs put changing figures into a description, so only its first word names the bar.
        key = re.split(r"[^A-Za-z]", title)[0] if count else "", total
        if rate and float(rate[1]) > _ROUNDING:
            if key not in self._bars:
                is_named = bool(_TRAINING.match(title))
                self._bars[key] = Bar(title, int(total.strip("?") or 0), shows_training=is_named)
            bar = self._bars[key]
            bar.add(int(step), parse_clock(clock) or 0, float(rate[1]), per_step=bool(rate[2]))
            self._latest = bar if step != total else None
            self.updates += 1
        elif count and step == "0":
            self._latest = self._bars.get(key)
            if self._latest:
                self._latest.end_pass()


def _longest(bars: list[Bar]) -> tuple[Bar, str]:
    steps = [bar for bar in bars if not any(_counts_epochs(bar, other) for other in bars)]
    steps.sort(key=lambda bar: (bar.duration_s, len(bar.rates)), reverse=True)
    best, rival, *_ = *steps, Bar(), Bar()
    if rival.duration_s <= best.duration_s / 2:
        return best, ""
    return best, (
        f"workload.output: took the progress bar {_describe(best)}, but another, "
        f"{_describe(rival)}, ran nearly as long; if that one trains, give a pattern for it"
    )


def _counts_epochs(outer: Bar, inner: Bar) -> bool:
    """Whether each step of `outer` is a whole pass of `inner`."""
    return outer.total < inner.total and 0 < outer.total * outer.passes <= inner.passes


def _describe(bar: Bar) -> str:
    name = f"`{bar.title[:30]}`" if bar.title else "without a title"
    return f"{name} of {counted(bar.total, 'step')}" if bar.total else name


def _rates_between(updates: list[_Update]) -> Iterator[float]:
    """The rates over the first update, and over stretches long enough for rounding not to count."""
    marks = [_Update(0, 0, 0), updates[0]]
    for update in updates[1:]:
        start = marks[-1]
        doubt_s = (update.most_s - update.least_s + start.most_s - start.least_s) / 2
        if doubt_s < 2 * _TOLERANCE * (update.least_s - start.most_s):
            marks.append(update)
    marks[max(2, len(marks) - 1) :] = updates[-1:]
    for start, end in pairwise(marks):
        if (seconds := (end.least_s + end.most_s - start.least_s - start.most_s) / 2) > 0:
            yield (end.step - start.step) / seconds
