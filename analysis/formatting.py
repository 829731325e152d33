"""Formats that only reports need: intervals, amounts to request, wall times and sources."""

import math
from collections.abc import Iterable
from typing import Any

from hpcbench.text import counted, number, short_number

MISSING = "–"


def rounded_up(value: float) -> str:
    """An amount to ask for: never less than `value`, and whole from 100 up."""
    scale = 10 ** max(0, 2 - math.floor(math.log10(value)))
    return number(math.ceil(round(value * scale, 6)) / scale, 3)


def rounded(value: float, digits: int = 4) -> str:
    """Exactly `digits` significant digits: `63,840`, `0.1280`."""
    return number(float(f"{value:.{digits}g}"), digits)


def about(value: float) -> str:
    """A measured figure in a sentence: `499`, `63,800`, `1.14 million`."""
    value = float(f"{value:.3g}")
    return large(value) if 1e6 <= value < 1e15 else short_number(value)


def factor(value: float) -> str:
    return f"{value:,.2f}"


def span(bounds: tuple[float, float]) -> str:
    return f"{factor(bounds[0])}–{factor(bounds[1])}"


def percent_span(bounds: tuple[float, float]) -> str:
    return f"{100 * bounds[0]:,.1f}–{100 * bounds[1]:,.1f}%"


def large(value: float) -> str:
    """`300 billion`."""
    for scale, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if value >= scale:
            return f"{value / scale:,.6g} {word}"
    return f"{value:,.6g}"


def duration(hours: float) -> str:
    """A wall time in the unit that suits it."""
    for scale, word, least in ((24, "days", 3), (1, "hours", 1), (1 / 60, "minutes", 2)):
        if hours / scale >= least:
            return counted(float(f"{hours / scale:.3g}"), word)
    return counted(float(f"{hours * 3600:.3g}"), "seconds")


def sources(names: Iterable[str]) -> str:
    """`gpt2/a, gpt2/b` as `gpt2: a, b`."""
    homes: dict[str, list[str]] = {}
    for name in names:
        home, _, rest = name.partition("/")
        homes.setdefault(home, []).append(rest)
    parts = (f"{home}: {', '.join(rests)}" if all(rests) else home for home, rests in homes.items())
    return "; ".join(parts)


def plain_cells(row: dict[str, Any]) -> dict[str, Any]:
    """A row of plain cells: an interval becomes two columns, and flags become text.

    A mapping, such as `loss`, becomes a column for each of its keys.
    """
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, dict):
            stem = key.removesuffix("_ci")
            ending = key.removeprefix(stem)
            cells |= plain_cells({f"{stem}_{name}{ending}": each for name, each in value.items()})
        elif key.endswith(("_ci", "_range")):
            stem = key.rpartition("_")[0]
            cells[f"{stem}_low"], cells[f"{stem}_high"] = value or (float("nan"),) * 2
        else:
            cells[key] = ", ".join(value) if isinstance(value, tuple) else value
    return cells
