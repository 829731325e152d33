"""A script's #SBATCH lines, as sbatch reads them."""

import re
import shlex
from typing import NamedTuple

from hpcbench.errors import InputError

_SHORT = {
    **{"A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint"},
    **{"c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile"},
    **{"G": "gpus", "H": "hold", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses"},
    **{"M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "O": "overcommit"},
    **{"o": "output", "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec"},
    **{"s": "oversubscribe", "t": "time", "v": "verbose", "W": "wait", "w": "nodelist"},
    "x": "exclude",
}
_LONG = (
    *_SHORT.values(),
    *("ntasks-per-node", "ntasks-per-gpu", "ntasks-per-core", "ntasks-per-socket", "cpus-per-gpu"),
    *("gres", "gres-flags", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "gpu-bind"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "mem-bind", "mail-type", "mail-user", "open-mode"),
    *("requeue", "no-requeue", "signal", "time-min", "deadline", "exclusive", "reservation"),
    *("wait-all-nodes", "kill-on-invalid-dep", "export", "comment", "container"),
)
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "tasks": "ntasks", "cluster": "clusters"}
_WITHOUT_VALUE = ("hold", "no-kill", "overcommit", "quiet", "oversubscribe", "verbose", "wait")


class Directive(NamedTuple):
    value: str | bool
    line: int


def directives_of(text: str, source: str) -> dict[str, Directive]:
    """Each option by its long name. The last of a name counts, and none after the first command."""
    found: dict[str, Directive] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if not re.match(r"#SBATCH\s", line):
            continue
        try:
            options = _options(shlex.split(line.removeprefix("#SBATCH"), comments=True))
        except ValueError as error:
            raise InputError(f"{source}:{number}: cannot read this #SBATCH line: {error}") from None
        found |= {name: Directive(value, number) for name, value in options}
    return found


def _options(words: list[str]) -> list[tuple[str, str | bool]]:
    options: list[tuple[str, str | bool]] = []
    while words:
        word = words.pop(0)
        if word in ("hetjob", "packjob"):
            raise ValueError("a heterogeneous job has no one size to change")
        if word.startswith("--"):
            given, equals, value = word[2:].partition("=")
            name, has_value = _long_name(given), bool(equals)
        elif word.startswith("-") and word[1:2] in _SHORT:
            name, value, has_value = _SHORT[word[1]], word[2:], len(word) > 2
        else:
            raise ValueError(f"{word!r} is not an option of sbatch")
        if not has_value and words and not words[0].startswith("-") and name not in _WITHOUT_VALUE:
            value, has_value = words.pop(0), True
        options.append((name, value if has_value else True))
    return options


def _long_name(given: str) -> str:
    """sbatch takes any beginning of a name that fits only one."""
    given = _SYNONYMS.get(given, given)
    meant = [name for name in _LONG if name.startswith(given)]
    return meant[0] if len(meant) == 1 else given
