"""Numbers and times in a table's cells, however the spreadsheet's locale wrote them."""

import re
from collections.abc import Iterable
from functools import lru_cache

from hpcbench import units
from hpcbench.units import Decimal

Cell = str | float
"""Text, or a number that a workbook stored as one."""

SECONDS = {
    **dict.fromkeys(("ns", "nanosecond", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "μs", "usec", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DIGITS = r"\d[\d.,'’ ]*"
MULTIPLES = {
    **dict.fromkeys(("k", "K", "thousand", "thousands"), 1e3),
    **dict.fromkeys(("M", "million", "millions"), 1e6),
    **dict.fromkeys(("B", "billion", "billions"), 1e9),
}
_ASIDES = re.compile(
    r"^(?:~|≈|ca\.|approx\.?) ?|[*†‡]+$| ?(?:±|\+/?-) ?[\d.,]+%?| ?\([±+~-]?[\d.,]+ ?[%x×]?\)$|"
    r" ?[\u2600-\u27bf\u2b50\ufe0f\U0001f300-\U0001faff]+ ?"
)


def parse_number(cell: Cell, decimal: Decimal) -> float | None:
    return cell if isinstance(cell, float) else units.parse_number(cell, decimal)


def without_asides(cell: Cell) -> Cell:
    """`380` from `~380`, `380*`, `380 ± 4` or `380 (3.8x)`, and without emoji."""
    return _ASIDES.sub("", cell) if isinstance(cell, str) else cell


def split_unit(cell: Cell) -> tuple[Cell, float, str]:
    """`12.5k tokens/s` as its digits, its multiple and its unit."""
    pattern = rf"({_DIGITS}(?:[eE][+-]?\d+)?) ?(?:({'|'.join(MULTIPLES)})(?: |$))?"
    pattern += r"(?:([^\W\d].*?)(?: \d.*)?)?"  # Of `9 img/s 2.9 TFLOPS`, the first figure.
    if not isinstance(cell, str) or len(cell) >= 80:
        return cell, 1.0, ""
    match = re.fullmatch(pattern, cell)
    if not match:
        return cell, 1.0, ""
    digits, multiple, unit = match.groups()
    return digits.strip(), MULTIPLES.get(multiple, 1.0), unit or ""


def shown(cell: Cell) -> str:
    return cell if isinstance(cell, str) else f"{cell:.12g}"


@lru_cache(maxsize=4096)
def parse_size(cell: Cell) -> int | None:
    """A whole number, in which `1,024` and `1.024` can only mean one thing."""
    if isinstance(cell, str) and _EITHER_WAY.fullmatch(cell) and not cell.endswith("000"):
        cell = re.sub("[.,]", "", cell)
    for value in parse_number(cell, "point"), parse_number(cell, "comma"):
        if value is not None and value.is_integer() and value >= 1:
            return int(value)
    return None


def parse_time(cell: Cell, decimal: Decimal, unit_s: float | None) -> float | None:
    """Seconds, from a number in the column's unit, a clock time, or `1h 30m`."""
    value = parse_number(cell, decimal)
    if value is not None:
        return value * (unit_s or 1)
    text = str(cell).casefold()
    if len(text) > 60:
        return None
    if ":" in text and not re.search(r":(?:[6-9]\d|\d{3})", text):
        return units.parse_clock(text, hours_first=unit_s == 3600)
    parts = re.findall(rf"({_DIGITS})([^\W\d]+) *", text)
    matched = "".join(digits + unit for digits, unit in parts)
    if not parts or matched.replace(" ", "") != text.replace(" ", ""):
        return None
    total = 0.0
    for digits, unit in parts:
        value = parse_number(digits.strip(), decimal)
        if value is None or unit not in SECONDS:
            return None
        total += value * SECONDS[unit]
    return total


def ambiguous_mark(cell: Cell) -> str | None:
    """The mark in a number like `1,234`, which may be a decimal mark or group thousands."""
    digits = _leading_digits(cell)
    return digits[-4] if _EITHER_WAY.fullmatch(digits) else None


def decimals_shown(cells: Iterable[Cell]) -> set[Decimal]:
    """The decimal marks that some cell can only be read with."""
    marks: set[Decimal] = set()
    for digits in set(map(_leading_digits, cells)):
        as_point, as_comma = parse_number(digits, "point"), parse_number(digits, "comma")
        if (as_point is None) != (as_comma is None):
            marks.add("comma" if as_point is None else "point")
    return marks


def _leading_digits(cell: Cell) -> str:
    """A number without what comes after it; nothing for a date, a clock time or a word."""
    text = without_asides(cell)
    match = isinstance(text, str) and re.match(r"(\d[\d.,'’ ]{0,40}+)(?![\d:/-])", text)
    return match[1].strip() if match else ""
