"""Plurals, lists and numbers, written the same way in messages, tables, figures and reports."""

import math
import re
from collections.abc import Iterable

_ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # colours and cursor movements
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # titles, links, the clipboard
    r"|\x1b[ -/]*[0-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)


def singular(noun: str) -> str:
    """`GPU` from `GPUs`, `process` from `processes`. A singular noun is unchanged."""
    return re.sub(r"(?<=ss|ch)es$|(?<!s)s$", "", noun)


def plural(noun: str) -> str:
    """`GPUs` from `GPU`, `batches` from `batch`. A plural noun is unchanged."""
    if noun.endswith(("ss", "ch")) and not noun.endswith("poch"):
        return f"{noun}es"
    return noun if noun.endswith("s") else f"{noun}s"


def counted(amount: float, noun: str) -> str:
    """`1 run`, `2,000 runs`, `0.5 epochs`. The noun may be given in either form."""
    return f"{amount:,.15g} {singular(noun) if amount == 1 else plural(noun)}"


def listing(items: Iterable[str], most: int = 6) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    words = list(items)
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def number(value: float, digits: int = 4) -> str:
    """At least `digits` significant digits, with grouped thousands: `1.500`, `12,345`."""
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    if not -6 <= magnitude < 13:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(0, digits - 1 - magnitude)}f}"


def short_number(value: float, digits: int = 3) -> str:
    """Like `number`, without trailing zeros: `1.5`, `0.0167`, `12,345`."""
    return re.sub(r"(\.\d*[1-9])0+$|\.0+$", r"\1", number(value, digits))


def whole(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


def printable(text: str) -> str:
    """Text from a log or a file, without what a terminal would take for a command."""
    return _ESCAPES.sub("", text)


def one_line(text: str, most: int = 400) -> str:
    """Text from a log or a cell, without colour codes, control characters or line breaks."""
    text = " ".join(map(printable, text.splitlines()))
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    return text if len(text) <= most else f"{text[: most - 1]}…"
