"""The git commit of the user's program, as it was at submission."""

import subprocess
from collections.abc import Collection
from pathlib import Path

from hpcbench.files import Record

_TIMEOUT_S = 20


class Revision(Record):
    """A commit, and whether the working tree differed from it."""

    commit: str
    dirty: bool


def revision_of(files: Collection[str]) -> Revision | None:
    """Of the repository that tracks the first of a program's files. None if git knows of none."""
    if not files:
        return None
    paths = [Path(name).resolve() for name in files]
    folder = paths[0].parent
    try:
        _git(folder, "ls-files", "--error-unmatch", "--", str(paths[0]))
        root, commit = _git(folder, "rev-parse", "--show-toplevel", "HEAD").splitlines()
        edits = _git(folder, "status", "--porcelain", "--untracked-files=no")
        # A new module that the program imports is a change too; a new log file is not.
        own = [str(path) for path in paths if path.is_relative_to(root)]
        added = _git(folder, "ls-files", "--others", "--", *own)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return Revision(commit=commit, dirty=bool(edits or added))


def _git(folder: Path, *words: str) -> str:
    # Without the first option, `git status` rewrites the user's index.
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *words]
    done = subprocess.run(
        command,
        capture_output=True,
        check=True,
        stdin=subprocess.DEVNULL,
        text=True,
        errors="surrogateescape",
        timeout=_TIMEOUT_S,
    )
    return done.stdout
