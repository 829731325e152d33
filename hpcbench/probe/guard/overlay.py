"""What the program sees of the file system: the user's files, under the changes that it has made.

The changes are plain files in the attempt's folder, so every process on every node sees the same.
Each of three trees there repeats the absolute paths that it speaks of:

    files/    what was written. A file that was only renamed is a link to the user's file
    removed/  a marker for each of the user's files and folders that the program has removed
    own/      a marker for each file and folder that the program has made in place

`posix` has the operating system's own calls, which the guard replaces only in `os`.
"""

from __future__ import annotations

import errno
import os
import posix
import stat

DIVERTED = "diverted"
"""The folder of the three trees, in the attempt's folder."""
FILES = "files"

_REMOVED = "/.hpcbench-removed"
_BORROWED = "//."
"""Begins the target of a link that stands for a renamed file. To the kernel it means nothing."""
_MAX_LINKS = 64


class Entry:
    """What the program finds at one path."""

    def __init__(self, path: str, parent: Entry | None) -> None:
        self.path = path
        """Absolute and without links; empty for the root."""
        self.parent = parent
        self.real = path
        """Where its content is."""
        self.status: os.stat_result | None = None
        """None if there is nothing at the path."""
        self.mirrored = False
        """Whether `files/` has it, if only as a folder on the way to a diverted file."""
        self.diverted = self.borrowed = False
        self.hidden = False
        """Whether anything that is really at the path is out of the program's sight."""
        self.redirected = False
        """Whether the path, as the program spelled it, would lead the kernel elsewhere."""

    @property
    def location(self) -> str | None:
        """The path to use in place of the program's, if any."""
        return (self.real or "/") if self.redirected else None

    def is_a(self, kind: int) -> bool:
        return self.status is not None and stat.S_IFMT(self.status.st_mode) == kind


class Overlay:
    def __init__(self, attempt: str) -> None:
        self.folder = f"{attempt}/{DIVERTED}"
        self.files = f"{self.folder}/{FILES}"
        self._resolved_files = os.path.realpath(self.files)
        self._removed, self._own = f"{self.folder}/removed", f"{self.folder}/own"

    def is_empty(self) -> bool:
        return not posix.access(self.files, os.F_OK)

    def as_seen(self, real_folder: str) -> str:
        """A folder that the kernel has named, such as the working one, as the program knows it."""
        return real_folder.removeprefix(self._resolved_files) or "/"

    def find(self, path: str, *, follow: bool = True, dir_fd: int | None = None) -> Entry:
        redirected = False
        if not path.startswith("/"):
            start = posix.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}")
            redirected = start.startswith(self._resolved_files)
            path = f"{self.as_seen(start)}/{path}"
        entry = Entry("", None)
        entry.status, entry.mirrored = posix.lstat("/"), not self.is_empty()
        root, names, links = entry, path.split("/")[::-1], 0
        while names:
            name = names.pop()
            if name == "..":
                entry = entry.parent or root
            elif name not in ("", "."):
                folder, entry = entry, self.child(entry, name)
                redirected = redirected or entry.redirected
                if entry.is_a(stat.S_IFLNK) and (follow or any(names)):
                    links += 1
                    if links > _MAX_LINKS:
                        raise os_error(errno.ELOOP, path)
                    target = posix.readlink(entry.real)
                    names += target.split("/")[::-1]
                    entry = root if target.startswith("/") else folder
        entry.redirected = redirected
        return entry

    def child(self, folder: Entry, name: str) -> Entry:
        entry = Entry(f"{folder.path}/{name}", folder)
        entry.hidden = folder.hidden or folder.diverted
        written = None
        if folder.mirrored:
            entry.hidden = entry.hidden or self._is_removed(entry.path)
            written = status_of(self.files + entry.path)
        entry.status = None if entry.hidden else status_of(entry.path)
        entry.mirrored = written is not None
        if written and not (stat.S_ISDIR(written.st_mode) and entry.is_a(stat.S_IFDIR)):
            entry.diverted, entry.status = True, written
        if entry.diverted or entry.hidden:
            entry.real, entry.redirected = self.files + entry.path, True
        if entry.diverted and entry.is_a(stat.S_IFLNK):
            target = posix.readlink(entry.real)
            if target.startswith(_BORROWED):
                entry.borrowed, entry.real = True, target.removeprefix(_BORROWED)
                entry.status = status_of(entry.real)
        return entry

    def changed_names(self, folder: Entry) -> tuple[set[str], set[str]]:
        """The names in a folder that were written, and those that were removed."""
        if not folder.mirrored:
            return set(), set()
        marked = names_in(self._removed + folder.path)
        removed = {name for name in marked if self._is_removed(f"{folder.path}/{name}")}
        return set(names_in(self.files + folder.path)), removed

    def names(self, folder: Entry) -> list[str]:
        written, removed = self.changed_names(folder)
        really_there = [] if folder.diverted else posix.listdir(folder.path or "/")
        return sorted(written.union(name for name in really_there if name not in removed))

    def make_room(self, path: str) -> str:
        """Where to write the file that the program will find at `path`."""
        self._make_folder(os.path.dirname(self.files + path))
        return self.files + path

    def borrow(self, real: str, path: str) -> None:
        """Show one of the user's files at another path, without copying it."""
        draft = self._draft()
        posix.symlink(_BORROWED + real, draft)
        posix.replace(draft, self.make_room(path))

    def copy(self, real: str | None, path: str, *, replace: bool) -> None:
        """Divert `path` to a copy of `real`, or to an empty file. It appears whole."""
        draft, target = self._draft(), self.make_room(path)
        mode = stat.S_IMODE(posix.stat(real).st_mode) | stat.S_IWUSR if real else 0o666
        writer = posix.open(draft, os.O_WRONLY | os.O_CREAT, mode)
        try:
            if real:
                _copy_content(real, writer)
        finally:
            posix.close(writer)
        if replace or status_of(target) is None:
            posix.replace(draft, target)
        else:  # another rank was first, and may be writing to its copy
            posix.unlink(draft)

    def hide(self, path: str) -> None:
        self.make_room(path)
        self._mark(self._removed + path + _REMOVED)

    def note_as_own(self, path: str) -> None:
        if not self.is_own(path):
            self._mark(self._own + path)

    def is_own(self, path: str) -> bool:
        """Whether the program made it in place, or a folder above it."""
        try:
            return stat.S_ISREG(posix.lstat(self._own + path).st_mode)
        except OSError as error:
            return error.errno == errno.ENOTDIR  # the marker of a folder above is in the way

    def _is_removed(self, path: str) -> bool:
        return posix.access(self._removed + path + _REMOVED, os.F_OK)

    def _mark(self, marker: str) -> None:
        self._make_folder(os.path.dirname(marker))
        posix.close(posix.open(marker, os.O_WRONLY | os.O_CREAT, 0o666))

    def _draft(self) -> str:
        return f"{self.folder}/draft-{os.urandom(8).hex()}"

    def _make_folder(self, path: str) -> None:
        """It never makes the attempt's folder, which is gone if the campaign has been moved."""
        if path == self.folder or status_of(path):
            return
        self._make_folder(os.path.dirname(path))
        try:
            posix.mkdir(path)
        except FileExistsError:  # another process has just made it
            pass


def status_of(path: str) -> os.stat_result | None:
    try:
        return posix.lstat(path)
    except OSError:
        return None


def names_in(folder: str) -> list[str]:
    try:
        return posix.listdir(folder)
    except OSError:
        return []


def os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _copy_content(source: str, writer: int) -> None:
    reader = posix.open(source, os.O_RDONLY)
    try:
        while block := posix.read(reader, 2**22):
            while block:
                block = block[posix.write(writer, block) :]
    finally:
        posix.close(reader)
