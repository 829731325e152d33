"""Files that a command writes for the user, and may replace or delete later.

Only a file that is still as hpcbench wrote it is touched. Its digest is kept beside it, in
`.hpcbench-written/<name>`. Any other file is the user's, as is one from a release that kept no
digests, and the output then goes under another name: `request.new.tex` for `request.tex`.
"""

import hashlib
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path

from hpcbench.atomic_files import write_atomic
from hpcbench.findings import Finding

logger = logging.getLogger(__name__)

PRIVATE = 0o600
"""The mode of a file that may hold a credential."""
_DIGESTS = ".hpcbench-written"


def write(path: Path, content: bytes, *, mode: int = 0o666) -> Path:
    """Write at `path`, or beside it if the user's file is there. Returns where."""
    place = next(name for name in _names_for(path) if _is_free(name, content))
    _store(place, content, mode)
    if place != path:
        _say_kept(path, place)
    return place


def write_with_folder(path: Path, content: bytes, files: Mapping[str, bytes]) -> Path:
    """Write a document, and the files that go with it in its `files_folder`. Returns its place.

    The two keep matching names, so both move aside if either cannot be written.
    """
    for place in _names_for(path):
        if _is_free(place, content) and _can_hold(files_folder(place), files):
            break
    folder = files_folder(place)
    written = {write(folder / name, data) for name, data in files.items()}
    _remove_earlier(folder, written, {folder / name for name in files})
    _store(place, content, 0o666)
    if place != path:
        _say_kept(files_folder(path) if _is_free(path, content) else path, place)
    return place


def files_folder(document: Path) -> Path:
    return document.with_name(f"{document.stem}-files")


def _names_for(path: Path) -> Iterator[Path]:
    yield path
    yield path.with_stem(f"{path.stem}.new")
    for number in count(2):
        yield path.with_stem(f"{path.stem}.new-{number}")


def _is_free(path: Path, content: bytes) -> bool:
    """Whether writing `content` there would lose nothing of the user's."""
    try:
        path.lstat()
    except FileNotFoundError:
        return True
    # An empty file is what `mktemp` leaves for a command to fill.
    return _digest_of(path) in (*_recorded(path), _digest(content), _digest(b""))


def _can_hold(folder: Path, files: Mapping[str, bytes]) -> bool:
    """Not a folder of someone else's files under these names, among which ours would be lost."""
    if not folder.is_dir():
        return not os.path.lexists(folder)
    is_ours = (folder / _DIGESTS).is_dir()
    return is_ours or all(_is_free(folder / name, data) for name, data in files.items())


def _remove_earlier(folder: Path, written: set[Path], wanted: set[Path]) -> None:
    """Delete what an earlier command wrote there, and this one did not."""
    for path in sorted(set(folder.iterdir()) - written - wanted):
        recorded = _recorded(path)
        if _digest_of(path) in recorded:
            path.unlink(missing_ok=True)
            _record_of(path).unlink(missing_ok=True)
        elif recorded:
            message = f"{path} was edited, so it is kept, but it is from an earlier command"
            logger.warning("%s", Finding("file-kept", message, "its figures may be out of date"))


def _store(path: Path, content: bytes, mode: int) -> None:
    digests = [_digest(content)]
    earlier = _digest_of(path)
    if earlier:
        digests.append(earlier)  # which the file still has if this command is killed halfway
        mode &= stat.S_IMODE(path.stat().st_mode)
    record = _record_of(path)
    record.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(record, "\n".join(digests), sync=False, mode=mode)
    write_atomic(path, content, sync=False, mode=mode)


def _record_of(path: Path) -> Path:
    return path.parent / _DIGESTS / path.name


def _recorded(path: Path) -> list[str]:
    try:
        return _record_of(path).read_text(encoding="ascii").split()
    except (OSError, ValueError):
        return []


def _digest_of(path: Path) -> str | None:
    """None for what hpcbench never leaves: a link, a folder, a read-only or unreadable file."""
    try:
        mode = path.lstat().st_mode
        if not (stat.S_ISREG(mode) and mode & stat.S_IWUSR):
            return None
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _say_kept(path: Path, place: Path) -> None:
    why = "was edited" if _recorded(path) else "may hold your own work"
    message = f"{path} {why}, so it is kept as it is, and the new version is {place}"
    logger.warning("%s", Finding("file-kept", message, f"remove {path.name} to have it replaced"))
