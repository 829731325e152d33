"""Writing files that no reader ever sees half of. The probe uses this too."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


def draft_name(path: Path) -> Path:
    """A hidden name beside `path`, unique across hosts, to build it under."""
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}")


@contextmanager
def _draft(path: Path, text: str, *, sync: bool) -> Iterator[Path]:
    draft = draft_name(path)
    try:
        with draft.open("w", encoding="utf-8") as stream:
            stream.write(text)
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_atomic(path: Path, text: str, *, sync: bool = True) -> None:
    """Create or replace `path` in one step."""
    with _draft(path, text, sync=sync) as draft:
        draft.replace(path)


def write_once(path: Path, text: str, *, sync: bool = True) -> bool:
    """Create `path` in one step unless it exists. Of several writers, exactly one gets True."""
    with _draft(path, text, sync=sync) as draft:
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
