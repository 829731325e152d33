"""What a log's line says beside its figure: the step, the batch, a skipped update, and a name."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

Field = Literal["step", "global_batch", "batch", "seq_len", "skipped", "skipped_count"]
"""`batch` may be one device's. `skipped` counts since the line before, and `skipped_count` may
count since the start."""

_IS = r"""["']?\s*[:=]?\s*(\d{1,15})(?![.,]?\d)"""
_FIELDS: dict[Field, tuple[tuple[str, ...], re.Pattern[str]]] = {
    "step": (
        ("step", "it", "batch"),
        re.compile(rf"(?<![a-z/])(?<!per[ _])(?:step|it|iter|iteration|batch(?==\d+/)){_IS}"),
    ),
    "global_batch": (
        ("global", "gbs"),
        re.compile(rf"(?:global[ _-]batch[ _-]size|global_batch|\bgbs){_IS}"),
    ),
    "batch": (
        ("batch", "bs"),
        re.compile(rf"(?<!global[ _-])(?:batch[ _-]?size|\bm?bsz?){_IS}"),
    ),
    "seq_len": (("seq",), re.compile(rf"seq(?:uence)?[ _-]?len(?:gth)?{_IS}")),
    "skipped": (("skipped",), re.compile(rf"number of skipped iterations{_IS}")),
    "skipped_count": (("skipped",), re.compile(rf"skipped(?:[ _](?:steps|updates|iters))?{_IS}")),
}
"""Each with the words of which a line must hold one, since most lines have few fields."""
_SKIPPED_UPDATE = re.compile(
    r"overflow.*\bskipping|skipping (?:the )?(?:step|update)|(?:step|update) (?:was )?skipped(?!\w)"
    r"""(?!\W*(?:\d|false))|(?:skipped|overflow)["']?\s*[:=]\s*true|[(\[]skipped[)\]]"""
)

_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:e[-+]?\d+)?|\b(?:nan|inf)\b")
_UNIT_AFTER = re.compile(r" ?\(?(?:[a-zµ]+(?:(?:/| per |_per_)[a-z]+)+)\b(?![/_]|\s*[:=])")
_OTHER_QUANTITY = re.compile(r"\S*(?:flop|\b[kmg]i?b\b|mem)\S*(?: per \w+)*")
_DEVICE = "(?:gpu|device|rank|chip|gcd|card|accelerator|[tx]pu)"
_PER_DEVICE = re.compile(rf"(?:per[ _-]?|/){_DEVICE}(?![a-z])|(?<![a-z]){_DEVICE}/|\btgs\b")
_PER_NODE = re.compile(r"(?:per[ _-]?|/)(?:node|host)(?![a-z])")
_EVALUATION = re.compile(r"(?<![a-z])(?:val|valid|validation|validate|eval\w*|test)(?![a-z])")
_LINE_LENGTH = 2000
_NAME_LENGTH = 120


class Name(NamedTuple):
    """The words around a figure. Matches with the same ones are the same figure."""

    words: str
    """The line up to the figure and its unit, with `#` for each number."""
    per: Literal["device", "node"] | None
    is_evaluation: bool


def fields_of(match: re.Match[str]) -> dict[Field, float]:
    """The other numbers on the match's line."""
    start, end = match.span(1)
    # Without the figure itself, which in `ms/step 250` is no step's number.
    before = match.string[max(0, start - _LINE_LENGTH) : start]
    line = f"{before}#{match.string[end : end + _LINE_LENGTH]}".lower()
    fields: dict[Field, float] = {}
    for name, (words, pattern) in _FIELDS.items():
        for word in words:
            if word in line:
                found = pattern.search(line)
                if found:
                    fields[name] = float(found[1])
                break
    return fields


def tells_of_skipped_update(line: str) -> bool:
    """As DeepSpeed and Apex do after an fp16 overflow, on a line of its own."""
    lowered = line[:_LINE_LENGTH].lower()
    return ("skipp" in lowered or "overflow" in lowered) and bool(_SKIPPED_UPDATE.search(lowered))


def name_of(match: re.Match[str]) -> Name:
    text, (start, end) = match.string, match.span(1)
    before = _NUMBER.sub("#", text[max(0, start - _LINE_LENGTH) : start].lower())
    after = text[end : end + _NAME_LENGTH].lower()
    unit = _UNIT_AFTER.match(after)
    is_named_before = any(map(str.isalpha, text[match.start() : start]))
    # In `tps 300 samples/s/gpu 50`, what follows the figure names the next one.
    if unit and end == match.end() and re.match(r" +[\d.]+(?! ?[a-z\d.]*/)", after[unit.end() :]):
        unit = None
    return _name(" ".join(before.split())[-_NAME_LENGTH:], unit[0] if unit else "", is_named_before)


@lru_cache(maxsize=1024)
def _name(before: str, unit: str, is_named_before: bool) -> Name:
    label = re.split(r"[#|,;]", before)[-1]
    if label.endswith((":", "=")):
        # In `50 samples/s/gpu total: 300`, the first word is the unit of the figure before.
        first, _, rest = label.strip().partition(" ")
        if "/" in first and f"#{label}" in before and re.fullmatch(r"\S+\s?[:=]", rest):
            label = rest
    elif unit and not is_named_before:
        label = ""
    own = _OTHER_QUANTITY.sub("", f"{label} {unit}")
    per: Literal["device", "node"] | None = None
    if _PER_DEVICE.search(own):
        per = "device"
    elif _PER_NODE.search(own):
        per = "node"
    return Name(f"{before} #{unit}".strip(), per, bool(_EVALUATION.search(before)))
