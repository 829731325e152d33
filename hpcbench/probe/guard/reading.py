"""Where a program finds what it reads. A loader may open a file a sample, so this must be quick."""

from __future__ import annotations

import os
import posix
import stat
from time import monotonic

from hpcbench.probe.guard.files import GuardedFiles
from hpcbench.probe.guard.overlay import Entry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_MANY_FILES = 32
_MAX_FOLDERS = 16
_MAX_COUNTED_FOLDERS = 4096
_TRUSTED_S = 1.0


class Reader:
    """Looks each path up in the overlay, but for those in a folder of many files that it has read.

    Of such a folder, it asks only once a second whether anything in it has been diverted.
    """

    def __init__(self, files: GuardedFiles) -> None:
        self.overlay, self._rules = files.overlay, files.rules
        self.data_folders: tuple[str, ...] = ()
        """As the program spells them, with a slash at the end."""
        self.trusted_until = 0.0
        self._names_read: dict[str, set[str]] = {}

    def locate(self, path: str, *, follow: bool = True, dir_fd: int | None = None) -> str | None:
        """The path to read in place of the program's, if any."""
        if not self.overlay.is_empty():
            location = self.overlay.find(path, follow=follow, dir_fd=dir_fd).location
            if location:
                return location
        if dir_fd is None:
            self._count(path)
        return None

    def note_missing(self, path: str) -> None:
        if not self._rules.training:
            self._rules.note_missing(self.overlay.find(path).path)

    def distrust(self) -> None:
        """This process has changed a file, or its working folder."""
        self.trusted_until = 0.0

    def _count(self, path: str) -> None:
        if monotonic() > self.trusted_until:
            self.data_folders = tuple(filter(self._is_untouched, self.data_folders))
            self.trusted_until = monotonic() + _TRUSTED_S
        if path.startswith(self.data_folders):
            return
        if len(self._names_read) > _MAX_COUNTED_FOLDERS:
            self._names_read.clear()
        for _ in range(3):  # a data set may have a folder for each class, or for each sample
            path, _, name = path.rpartition("/")
            if not path:
                return
            names = self._names_read.setdefault(path, set())
            names.add(name)
            if len(names) >= _MANY_FILES:
                names.clear()
                if self._is_untouched(path):
                    self.data_folders = (f"{path}/", *self.data_folders[: _MAX_FOLDERS - 1])

    def _is_untouched(self, folder: str) -> bool:
        entry = self.overlay.find(folder)
        may_change_soon = self._rules.is_broad(entry.path) or self._rules.is_checkpoint(entry.path)
        return not (entry.mirrored or entry.redirected or may_change_soon)

    def listing(self, folder: Entry, given: Any) -> Listing:
        """What `os.scandir` gives for a folder in which something has been diverted."""
        written, removed = self.overlay.changed_names(folder)
        entries: list[Any] = []
        if folder.redirected:
            written = set(self.overlay.names(folder))
        else:
            with posix.scandir(given) as really_there:
                for each in really_there:
                    name = os.fsdecode(each.name)
                    if name in written or name in removed:
                        continue
                    if each.is_symlink():  # what it leads to may have changed
                        written.add(name)
                    else:
                        entries.append(each)
        for name in sorted(written):
            entries.append(DivertedEntry(given, name, f"{folder.path}/{name}"))
        return Listing(entries)


class Listing:
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class DivertedEntry:
    """An `os.DirEntry`, which Python does not let anyone else make."""

    def __init__(self, folder: Any, name: str, absolute: str) -> None:
        self.name: Any = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)
        self._absolute = absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_a(stat.S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is_a(stat.S_IFREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is_a(stat.S_IFLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is_a(self, kind: int, follow: bool) -> bool:
        try:
            return stat.S_IFMT(self.stat(follow_symlinks=follow).st_mode) == kind
        except OSError:
            return False
