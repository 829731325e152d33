"""Writing files that no reader ever sees half of. The probe uses this too."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def draft_name(path: Path) -> Path:
    """A hidden name beside `path`, unique across hosts, to build it under."""
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Where there is no room, the error names `path`. By itself it names no file, or a draft."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def _draft(path: Path, content: str | bytes, *, sync: bool, mode: int) -> Iterator[Path]:
    draft = draft_name(path)
    with writing(path):
        try:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                if sync:
                    stream.flush()
                    os.fsync(stream.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes, *, sync: bool = True, mode: int = 0o666) -> None:
    """Create or replace `path` in one step. The umask applies to `mode`."""
    with _draft(path, content, sync=sync, mode=mode) as draft:
        draft.replace(path)


def write_once(path: Path, content: str | bytes, *, sync: bool = True, mode: int = 0o666) -> bool:
    """Create `path` in one step unless it exists. Of several writers, exactly one gets True."""
    with _draft(path, content, sync=sync, mode=mode) as draft:
        try:
            os.link(draft, path)
        except FileExistsError:
            # NFS reports this when it repeats a link whose first reply was lost.
            return draft.stat().st_nlink == 2
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return False
            draft.replace(path)
        return True
