"""The unit of time that a program printed beside a figure."""

import re

from hpcbench.spec.output import Output

_SPELLINGS = {
    1e-9: "ns|nsecs?|nanoseconds?",
    1e-6: "[uµμ]s|[uµμ]secs?|microseconds?",
    1e-3: "ms|msecs?|millis|milliseconds?",
    1.0: "s|secs?|seconds?",
    60.0: "m|mins?|minutes?",
    3600.0: "h|hrs?|hours?",
}
_UNIT = f"(?i:{'|'.join(_SPELLINGS.values())})"
_LENGTHS = [(re.compile(names, re.IGNORECASE), seconds) for seconds, names in _SPELLINGS.items()]

_FOLLOWS = re.compile(
    rf"({_UNIT})(?![^\W\d])"  # 250ms
    rf"|\s*[(\[]({_UNIT})[)\]]"  # 250 (ms)
    # 250 ms, but not the name of the next figure, as in `0.25 min 0.2` or `0.25 h=512`
    rf"|\s+(?!(?i:min|[mh])\s+[\d.]+(?![\d.]|\s?(?:s|m|sec|min)\b))({_UNIT})(?![\w-]|\s?[:=])"
)
_PRECEDES = re.compile(
    rf"(?:[(\[]({_UNIT})(?:/\w+)?[)\]]"  # time (ms): 250
    r"|(?<=[A-Za-z]_)([mun]s|msec|millis|s|sec|seconds)"  # time_ms=250
    r"|(?<![\w/])(?<!\d )(ms|msecs?|(?i:milli|micro)seconds)(?:(?:/|[ _]per[ _])\w+)?"  # ms/step 25
    r""")["']?\s*[:=]?\s*$"""
)
_PER = re.compile(rf"\s*+[A-Za-z]*\s*+(?:/\s*|per\s+)({_UNIT})\b")
_NAMES_MILLISECONDS = re.compile(r"(?i)(?<![a-z\d])(?<!\d )(ms|msecs?|milliseconds?)(?![a-z])")
_SMALLER_PART = re.compile(r"\s?(?:h|m|min)\s?[\d.]+\s?(?:s|m|sec|min)\b")
_LARGER_PART = re.compile(r"(?<![\w.])(?:\d+h)?0*[1-9]\d*(?:h|m|min)( ?)$")
_LABEL_LENGTH = 32


def scale_of(match: re.Match[str], output: Output) -> float:
    """What turns the match's figure into seconds, or into work a second.

    A unit that is printed counts before `time_unit`. Raises `ValueError`, saying what is unclear.
    """
    text, (start, end) = match.string, match.span(1)
    if output.kind == "throughput":
        per = None if "/" in output.unit else _PER.match(text, end)
        return 1 / _seconds(per) if per else 1
    if ":" in match[1]:  # a clock
        return output.seconds
    before = text[max(0, start - _LABEL_LENGTH) : start]
    unit = _FOLLOWS.match(text, end)
    if unit and _is_one_of_several_parts(match, before, _seconds(unit)):
        raise ValueError("is only part of a time in several units; print it in one, or as a clock")
    unit = unit or _PRECEDES.search(before)
    if unit:
        return _seconds(unit)
    if "time_unit" not in output.model_fields_set and _NAMES_MILLISECONDS.search(match[0]):
        raise ValueError("may be in milliseconds; set workload.output.time_unit to ms or s")
    return output.seconds


def _seconds(unit: re.Match[str]) -> float:
    name = unit[unit.lastindex or 0]
    return next(seconds for spellings, seconds in _LENGTHS if spellings.fullmatch(name))


def _is_one_of_several_parts(match: re.Match[str], before: str, seconds: float) -> bool:
    """As in `1m30.5s` or `2h 5m`."""
    if seconds < 1:
        return False
    if _SMALLER_PART.match(match.string, match.end(1)):
        return True
    larger = _LARGER_PART.search(before)
    # In `eta 5m 0.25s`, the two are figures of their own.
    return bool(larger and (not larger[1] or match[1].isdecimal()))
