"""Reading the figures that a program printed, from logs of any size."""

import io
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from hpcbench.launch.results.printed_fields import (
    Field,
    Name,
    fields_of,
    name_of,
    tells_of_skipped_update,
)
from hpcbench.launch.results.printed_units import scale_of
from hpcbench.launch.results.progress_bars import Bars
from hpcbench.spec.output import Output
from hpcbench.text import one_line, without_colours
from hpcbench.units import Decimal, parse_clock, parse_figure

_PIECE = 2**16
_OVERLAP = 2**12
"""A longer line than `_PIECE` is searched in pieces, for matches of up to this many characters."""
_MOST_AT_ONCE = 2**21
"""Of a growing log, so that a flood of output does not keep the conductor from its other work."""
_MOST_NAMES = 200

_NOT_A_NUMBER = re.compile(r"(?<![a-z])(?:nan|inf)(?!o|[a-z]{3})", re.IGNORECASE)
# A pattern for 12.5 would also take 1.25 from 1.25e+01, 1 from 1:23.45 and 234 from 1,234.
_MORE_DIGITS = re.compile(r"[eE][+-]?\d|[.,'’_\u00a0\u202f]?\d|:[0-5]\d(?!\d)")
_MULTIPLE = re.compile(r"[kKMGBT](?![A-Za-z])|[kKM](?=tok|sam|im)")
_EARLIER_DIGITS = re.compile(r"(?:\d(?:[.,'’\u00a0\u202f]|[eE][+-]?)?|(?<![\w.])\.)$")
_SIGN = re.compile(r"(?<![\w-])[-−]$")
_MINUTES = re.compile(r"(?<![A-Za-z\d])\d+:$")

_SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}
_IN_SECONDS = re.compile(r"\(s\): +(\d+\.\d+)")


@dataclass
class Figures:
    """A pattern's matches in one log, in seconds or work a second. NaN cannot be read."""

    values: "array[float]" = field(default_factory=lambda: array("d"))
    refusal: str = ""
    """Why the last of the NaNs cannot be read."""
    title: str = ""
    """For a progress bar, its description."""
    doubt: str = ""
    """For a progress bar, why it may be the wrong one."""
    is_training: bool = True
    """False for a progress bar that may only prepare the data, before the one that trains."""
    updates: int = 0
    """How often any progress bar was drawn."""
    fields: "dict[Field, array[float]]" = field(default_factory=dict)
    """What each match's line says beside it. NaN, or an early end, where a line does not."""
    names: dict[Name, int] = field(default_factory=dict)
    """Numbered in the order of their first matches."""
    name_numbers: "array[int]" = field(default_factory=lambda: array("H"))


class Window(NamedTuple):
    """The figures that a result is made of."""

    figures: Figures
    stopped_by: str | None = None
    """Why the program was ended, if it did not end by itself."""
    warm_up: int = 0
    """The least number of figures to leave out."""


class FigureReader:
    """Reads one log, whole or as it grows."""

    def __init__(self, output: Output) -> None:
        self._output, self._pattern = output, re.compile(output.pattern)
        self._figures = Figures()
        self._bars = Bars() if output.reads_progress_bars else None
        self._offset = 0
        self._skipped_updates = 0

    @property
    def count(self) -> int:
        """The matches so far."""
        return self._bars.updates if self._bars else len(self._figures.values)

    def figures(self) -> Figures:
        if not self._bars:
            return self._figures
        bar, doubt = self._bars.training_bar()
        return Figures(bar.rates, "", bar.title, doubt, bar.shows_training, self._bars.updates)

    def follow(self, path: Path) -> None:
        """Read the lines that were completed since the last call."""
        # Opened anew each time, since only then does NFS show what another node has written.
        with path.open("rb") as log:
            log.seek(self._offset)
            new = log.read(_MOST_AT_ONCE)
        end = max(new.rfind(b"\n"), new.rfind(b"\r")) + 1
        self._offset += end
        if end:
            self.read(io.BytesIO(new[:end]))
        elif len(new) == _MOST_AT_ONCE:  # no step prints a line as long as this
            self._offset += len(new)

    def read(self, log: BinaryIO) -> None:
        with io.TextIOWrapper(log, encoding="utf-8-sig", errors="replace") as lines:
            for text, start, end in _pieces(lines):
                if not self._bars:
                    self._read_piece(text, start, end)
                elif not start:
                    self._bars.read(text)

    def _read_piece(self, text: str, start: int, end: int) -> None:
        if self._output.preset == "megatron":  # Megatron-DeepSpeed prints seconds
            text = _IN_SECONDS.sub(lambda found: f"(ms): {1000 * float(found[1]):f}", text)
        if tells_of_skipped_update(text):
            self._skipped_updates += 1
        for match, shown in _matches(self._pattern, text, start, end):
            fields = fields_of(match)
            if self._skipped_updates:
                fields.setdefault("skipped", self._skipped_updates)
            elif "skipped" in self._figures.fields:
                fields.setdefault("skipped", 0)
            self._skipped_updates = 0
            _add_line(self._figures, fields, name_of(match))
            _add(self._figures, match, shown, self._output)


def read_figures(path: Path, output: Output) -> Figures:
    """The figures in a log that is complete."""
    reader = FigureReader(output)
    with path.open("rb") as log:
        reader.read(log)
    return reader.figures()


def _pieces(log: TextIO) -> Iterator[tuple[str, int, int]]:
    """Each line or piece of one, with the range in which a match that is new may start."""
    rest = ""
    while piece := log.readline(_PIECE):
        text, start = rest + piece, _OVERLAP if rest else 0
        rest = text[-2 * _OVERLAP :] if len(piece) == _PIECE and piece[-1] != "\n" else ""
        yield text, start, len(text) - _OVERLAP if rest else len(text)
    if rest:
        yield rest, _OVERLAP, len(rest)


def _add_line(figures: Figures, fields: dict[Field, float], name: Name) -> None:
    """What the line of the next match says beside it."""
    for key, value in fields.items():
        column = figures.fields.setdefault(key, array("d"))
        unsaid = 0.0 if key == "skipped" else math.nan
        column.extend([unsaid] * (len(figures.values) - len(column)))
        column.append(value)
    if name not in figures.names and len(figures.names) >= _MOST_NAMES:
        name = name._replace(words="")  # the lines hold words that change, such as files' names
    figures.name_numbers.append(figures.names.setdefault(name, len(figures.names)))


def _matches(
    pattern: re.Pattern[str], text: str, start: int, end: int
) -> list[tuple[re.Match[str], str]]:
    """The matches, each with its figure as printed, which may be a `nan` in a figure's place."""
    readings = [text]
    if end - start == len(text):
        plain = without_colours(text) if "\x1b" in text else text
        readings = [_in_patterns_unit(pattern.pattern, plain), *([text] if plain != text else [])]
    for reading in readings:
        found = {match.start(1): match for match in pattern.finditer(reading)}
        lowered = reading.lower()
        if ("nan" in lowered or "inf" in lowered) and _NOT_A_NUMBER.search(reading):
            for stand_in in ("777", "7.7"):
                for match in pattern.finditer(_NOT_A_NUMBER.sub(stand_in, reading)):
                    found.setdefault(match.start(1), match)
        if found:
            return [
                (match, reading[match.start(1) : match.end(1)])
                for _, match in sorted(found.items())
                if start <= match.start() < end or (not start and end == len(text))
            ]
    return []


def _in_patterns_unit(pattern: str, line: str) -> str:
    """tqdm turns `it/s` into `s/it` when a step takes over a second. This turns it back."""
    for wanted, other in (("it/s", "s/it"), ("s/it", "it/s")):
        if other in line and wanted in pattern and other not in pattern:
            found = re.search(rf"(\d+\.\d+) ?{other}\b", line)
            if found and float(found[1]):
                return line.replace(found[0], f"{1 / float(found[1]):.9f}{wanted}")
    return line


def _add(figures: Figures, match: re.Match[str], shown: str, output: Output) -> None:
    start, end = match.span(1)
    try:
        value = _number(shown, output.decimal, output.kind == "time")
        if _is_part(match):
            line = one_line(match.string[max(0, start - 60) : end + 60])
            raise ValueError(f"is only part of the number in {line!r}")
        value *= scale_of(match, output)
    except ValueError as error:
        value, figures.refusal = math.nan, f"{shown[:60]!r} {error}"
    figures.values.append(value)


@lru_cache(maxsize=4096)
def _number(text: str, decimal: Decimal | None, is_time: bool) -> float:
    if is_time and ":" in text and (seconds := parse_clock(text.strip())):
        return seconds
    if len(text) > 1 and text[-1] in _SCALES and text[-2].isdigit():
        return _number(text[:-1], decimal, is_time=False) * _SCALES[text[-1]]
    try:
        return parse_figure(text.rstrip(","), decimal)
    except ValueError as error:
        if decimal is None and re.fullmatch(r"[1-9]\d{0,2},\d{3},?", text):
            raise ValueError(f"{error}; set workload.output.decimal to point or comma") from None
        raise


def _is_part(match: re.Match[str]) -> bool:
    """Whether the group holds only a part of a number. What the pattern spells out is meant."""
    text, (start, end) = match.string, match.span(1)
    if _MORE_DIGITS.match(text, end) or (end == match.end() and _MULTIPLE.match(text, end)):
        return True
    if not start or text[start - 1] == " ":
        return False
    before = text[max(0, start - 24) : start]
    is_seconds = _MINUTES.search(before) and re.fullmatch(r"[0-5]\d(\.\d+)?", match[1])
    if (is_seconds or _SIGN.search(before)) and f"{before[-1]}(" not in match.re.pattern:
        return True
    return bool(_EARLIER_DIGITS.search(before))
