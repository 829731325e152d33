"""Finding a source's columns by their usual names, in any letter case."""

from collections.abc import Sequence

from hpcbench.errors import SettingError, suggest

_USUAL = {
    "text": (
        "text", "sentence", "content", "document", "article", "dialogue", "review", "source",
        "input", "prompt", "question", "code",
    ),
    "pair": (),
    "label": ("label", "labels", "class", "category", "sentiment", "target"),
    "target": (
        "target", "summary", "highlights", "abstract", "output", "completion", "response",
        "answer", "translation",
    ),
}  # fmt: skip
_PAIRS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
)
USUAL_NAMES = {name for names in (*_USUAL.values(), *_PAIRS) for name in names}


def find_column(role: str, given: str | None, names: Sequence[str]) -> str:
    """The column that holds `role`: the one given, one with a usual name, or the only one."""
    key = f"workload.data.{role}_column"
    plain = _by_plain_name(names)
    if given:
        if given in names:
            return given
        if given.lower() in plain:
            return plain[given.lower()]
        hint = suggest(given, names) if names else "the data has no further column"
        raise SettingError(key, f"the data has no column {given}; {hint}")
    for name in _USUAL[role]:
        if name in plain:
            return plain[name]
    if len(names) == 1 and role != "label":
        return names[0]
    shown = ", ".join(name[:40] for name in names[:20])
    raise SettingError(key, f"no column is clearly the {role}; name it. The data has: {shown}")


def find_pair(names: Sequence[str]) -> tuple[str, str] | None:
    """Two columns whose names mark them as a pair of texts."""
    plain = _by_plain_name(names)
    pairs = ((plain[one], plain[two]) for one, two in _PAIRS if one in plain and two in plain)
    return next(pairs, None)


def _by_plain_name(names: Sequence[str]) -> dict[str, str]:
    return {name.strip().lower(): name for name in reversed(names)}
