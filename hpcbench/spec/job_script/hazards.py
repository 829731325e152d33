"""The shell lines that would change a user's files, and the edits that make logs harmless.

The guard in `probe/guard/` covers what Python programs do. It cannot see the shell's own commands.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hpcbench.spec.job_script.shell import Edit, Word
from hpcbench.spec.job_script.steps import UNIQUE, UNKNOWN, WRAPPERS, Step, base_name
from hpcbench.spec.job_script.training import Training, find_training, until_training_ends

_REMOVE = ("rm", "unlink", "shred", "truncate")
_COPY = ("cp", "mv", "rsync", "scp", "install", "ln", "sbcast")
_OTHER = (
    "tee",
    "find",
    "sed",
    "perl",
    "dd",
    "git",
    "tar",
    "unzip",
    "wget",
    "curl",
    "gzip",
    "gunzip",
)
_GIT_CHANGES = {
    "clean",
    "reset",
    "checkout",
    "switch",
    "restore",
    "stash",
    "pull",
    "merge",
    "rebase",
}
_LOG = re.compile(r"\.(log|out|err)$|(?<![a-z])logs?(?![a-z])[^/]*(/[^/]*)?$")
_HOST_FILE = re.compile(r"[\w.-]*(host|node|machine)_?(file|list|s)[\w.-]*", re.IGNORECASE)


class Hazard(NamedTuple):
    step: Step
    verb: str
    """`remove` or `overwrite`."""
    path: str

    def __str__(self) -> str:
        what = "files" if UNKNOWN in self.path else self.path
        return f"{self.step.place}: `{self.step.shown}` would {self.verb} {what}"


def hazards(steps: Sequence[Step], training: Training, writes: Sequence[str]) -> list[Hazard]:
    """What is left once `log_edits` and `host_file_edits` are made. `writes` may be changed."""
    edits = log_edits(steps, training)
    renamed = _host_files(steps)
    found: list[Hazard] = []
    for step in until_training_ends(steps, training):
        handled = [each for each in edits if step.command.start <= each.start < step.command.end]
        found += _of_step(step, training, handled)
    return [
        hazard
        for hazard in found
        if base_name(hazard.path) not in renamed
        and not any(Path(hazard.path).is_relative_to(allowed) for allowed in writes)
    ]


def log_edits(steps: Sequence[Step], training: Training) -> list[Edit]:
    """The training's output comes to the run's log, and other logs go to its `{attempt_dir}`."""
    edits, has_begun = [], False
    for step in steps:
        has_begun = has_begun or step in training.certain
        # A redirect or a `tee` after the training may belong to a group around it.
        holds_training = has_begun or step in training.possible
        for redirect, target in zip(step.command.redirects, step.targets, strict=True):
            operator = redirect.operator
            if not redirect.writes_a_file or target.startswith("/dev/"):
                continue
            is_output = re.match(r"[12&]?>", operator.text)
            if is_output and (holds_training or step.argv == ["exec"]):
                # A group needs no redirect, but a command without words needs something.
                stream = "2>&2" if operator.text.startswith("2") else ">&1"
                edits.append(Edit(operator.start, redirect.target.end, stream))
            elif _is_shared_log(target):
                edits.append(_into_attempt(redirect.target, target))
        if step.name == "tee" and len(step.argv) == len(step.command.words):
            for word, target in zip(step.command.words[1:], step.argv[1:], strict=True):
                if not target.startswith(("-", "/dev/")) and (has_begun or _is_shared_log(target)):
                    edits.append(_into_attempt(word, target))
    return edits


def host_file_edits(text: str, steps: Sequence[Step]) -> list[Edit]:
    """Runs of different sizes would write one list of nodes, so each gets a name of its own."""
    edits = []
    for name in _host_files(steps):
        for found in re.finditer(rf"(?<![\w${{.-]){re.escape(name)}(?![\w=./-])", text):
            edits.append(Edit(found.end(), found.end(), ".${SLURM_JOB_ID}"))
    return edits


def _host_files(steps: Sequence[Step]) -> set[str]:
    names = set()
    for step in steps:
        for redirect, target in zip(step.command.redirects, step.targets, strict=True):
            if redirect.writes_a_file and UNIQUE not in target:
                names.add(base_name(target))
    written = " ".join(step.written for step in steps)
    return {name for name in names if _HOST_FILE.fullmatch(name) and name in written}


def _is_shared_log(target: str) -> bool:
    return bool(_LOG.search(target)) and UNIQUE not in target


def _into_attempt(word: Word, target: str) -> Edit:
    name = re.sub(r"[^\w.-]", "_", base_name(target), flags=re.ASCII).lstrip(".") or "log"
    return Edit(word.start, word.end, f'"$HPCBENCH_ATTEMPT_DIR"/{name}')


def _of_step(step: Step, training: Training, edits: Sequence[Edit] = ()) -> Iterator[Hazard]:
    changes = []
    for redirect, target in zip(step.command.redirects, step.targets, strict=True):
        is_edited = any(edit.end == redirect.target.end for edit in edits)
        if redirect.writes_a_file and not is_edited:
            # In `> >(tee FILE)`, the file is the last word.
            is_piped = target.startswith(">(")
            if not is_piped or "tee" in target:
                changes.append(
                    ("overwrite", target.split()[-1].rstrip(")") if is_piped else target)
                )
    if not (step.name == "tee" and edits):
        changes += _changes(step)
    for verb, word in changes:
        path = step.path(word)
        if _harms(verb, path):
            yield Hazard(step, verb, path)
    # A script that holds the training ends with it. Any other runs to its end.
    holds_training = step in training.possible
    within = find_training(step.inner if holds_training else [])
    for inner in until_training_ends(step.inner, within):
        yield from _of_step(inner, within)


def _harms(verb: str, path: str) -> bool:
    if UNIQUE in path or (path.startswith("/dev/") and not path.startswith("/dev/shm/")):
        return False
    if verb == "remove":  # the real job may have made it by the time that a run starts
        return True
    known = re.split(rf"[{UNKNOWN}*?{{]", path)[0]
    return os.path.lexists(path if known == path else os.path.dirname(known))  # noqa: PTH120


def _changes(step: Step) -> list[tuple[str, str]]:
    """What a command does to which of its arguments."""
    names = [base_name(word) for word in step.argv]
    known = [index for index, name in enumerate(names) if name in (*_REMOVE, *_COPY, *_OTHER)]
    if not known or step.inner or (known[0] and step.name not in WRAPPERS):
        return []
    if any(re.fullmatch(r"python[\d.]*|pip3?|.*\.py", name) for name in names[: known[0]]):
        return []
    name, arguments = names[known[0]], step.argv[known[0] + 1 :]
    options = [word for word in arguments if word.startswith("-")]
    files = [word for word in arguments if not word.startswith("-")]
    if name in _REMOVE:
        return [("remove", word) for word in files or [UNKNOWN]]
    if name in _COPY:
        return _of_copy(step, name, options, files)
    return _of_other(name, arguments, options, files)


def _of_copy(step: Step, name: str, options: list[str], files: list[str]) -> list[tuple[str, str]]:
    if len(files) < 2:
        return []
    *sources, target = [*files[1:], files[0]] if "-t" in options else files
    changes = []
    if name == "mv" or "--remove-source-files" in options:
        changes += [("remove", source) for source in sources]
    if any(option.startswith("--delete") for option in options) or re.match(r"[\w@.-]+:", target):
        return [*changes, ("remove", target)]
    keeps = {"--no-clobber", "--ignore-existing"} & set(options) or _has_flag(options, "n")
    if (name == "ln" and not _has_flag(options, "f")) or (name != "ln" and keeps):
        return changes
    if not os.path.isdir(step.path(target)):  # noqa: PTH112 - Path's raises for a long name
        return [*changes, ("overwrite", target)]
    return changes + [("overwrite", f"{target}/{base_name(source)}") for source in sources]


def _of_other(
    name: str, arguments: list[str], options: list[str], files: list[str]
) -> list[tuple[str, str]]:
    if name == "find" and {"-delete", "rm", "mv"} & set(arguments):
        return [("remove", files[0] if files else ".")]
    if name in ("gzip", "gunzip") and not (_has_flag(options, "c") or _has_flag(options, "k")):
        return [("remove", word) for word in files]
    return [("overwrite", word) for word in _written_by(name, arguments, options, files)]


def _written_by(name: str, arguments: list[str], options: list[str], files: list[str]) -> list[str]:
    if name == "tee":
        return files
    if name in ("sed", "perl"):
        in_place = any(re.match(r"-[a-zA-Z]*i|--in-place", option) for option in options)
        return files[1:] if in_place else []
    if name == "git" and _GIT_CHANGES & set(files[:2]):
        return _values_of(arguments, "-C") or ["."]
    if name in ("dd", "wget", "curl"):
        output_flag = {"dd": "of", "wget": "-O", "curl": "-o"}[name]
        return _values_of(arguments, output_flag)
    if name == "unzip" and not _has_flag(options, "n"):
        return _values_of(arguments, "-d") or ["."]
    if name == "tar":
        return _written_by_tar(arguments, options, files)
    return []


def _written_by_tar(arguments: list[str], options: list[str], files: list[str]) -> list[str]:
    keeps_old_files = {"-k", "--skip-old-files"} & set(options)
    if not arguments or keeps_old_files:
        return []
    flags = [f"-{arguments[0].lstrip('-')}", *options]  # the first needs no dash: `tar xf`
    if _has_flag(flags, "x") or "--extract" in options:
        return _values_of(arguments, "-C", "--directory") or ["."]
    if _has_flag(flags, "c"):
        archives = [word for word in files if re.search(r"\.t(ar|gz)", word)]
        return archives[:1]
    return []


def _values_of(arguments: list[str], *flags: str) -> list[str]:
    """What follows any of the flags, as the next word or after `=`."""
    words = [part for word in arguments for part in word.split("=", 1)]
    return [value for flag, value in pairwise(words) if flag in flags]


def _has_flag(options: Sequence[str], letter: str) -> bool:
    return any(re.fullmatch(rf"-[a-zA-Z]*{letter}[a-zA-Z]*", option) for option in options)
