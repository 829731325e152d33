"""The guarded `open` and functions of `os`, on which pathlib, shutil and most libraries build."""

from __future__ import annotations

import io
import os
import posix
import sys
from stat import S_IFDIR
from time import monotonic

from hpcbench.probe.guard.files import GuardedFiles
from hpcbench.probe.guard.overlay import Entry
from hpcbench.probe.guard.patching import like_builtin, rebind
from hpcbench.probe.guard.reading import Reader
from hpcbench.probe.guard.rules import SYSTEM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_open = io.open
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READ_MODES = frozenset(("r", "rb", "rt"))
_READS = ("stat", "access", "statvfs", "getxattr", "listxattr")
_READS_OF_LINKS = ("lstat", "readlink")
_ATTRIBUTES = ("chmod", "chown", "utime", "setxattr", "removexattr")
_AUDITED = {
    "open": "write to",
    "os.truncate": "shorten",
    "os.remove": "delete",
    "os.rmdir": "delete",
    "os.rename": "rename",
}


def install(files: GuardedFiles) -> None:
    calls = Calls(files)
    functions: dict[str, Callable[..., Any]] = {
        "open": calls.os_open,
        "listdir": calls.listdir,
        "scandir": calls.scandir,
        "chdir": calls.chdir,
        "getcwd": calls.getcwd,
        "mkdir": calls.mkdir,
        "symlink": calls.symlink,
        "link": calls.link,
        "rename": calls.rename,
        "replace": calls.rename,
        "remove": calls.remove,
        "unlink": calls.remove,
        "rmdir": calls.rmdir,
        "truncate": calls.truncate,
    }
    for name in _READS + _READS_OF_LINKS + _ATTRIBUTES:
        if hasattr(posix, name):
            guarded = calls.setting if name in _ATTRIBUTES else calls.reading
            functions[name] = guarded(getattr(posix, name), name not in _READS_OF_LINKS)
    replacements = {id(_open): like_builtin(_open, calls.open, "builtins")}
    for name, function in functions.items():
        original = getattr(posix, name)
        replacements[id(original)] = like_builtin(original, function, "os")
    abilities = os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks
    for able in (*abilities, os.supports_effective_ids):
        able.update([replacements[id(each)] for each in able if id(each) in replacements])
    rebind(replacements, list(sys.modules))
    sys.addaudithook(_backstop(calls))


class Calls:
    """Each has the arguments of the function that it replaces."""

    def __init__(self, files: GuardedFiles) -> None:
        self.files, self._overlay, self._reader = files, files.overlay, Reader(files)
        self._unguarded = (*SYSTEM, self._overlay.folder + "/")

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in _READ_MODES and self._is_data(file):
            try:
                return _open(file, mode, *args, **kwargs)
            except FileNotFoundError:
                pass
        # With an opener, the file keeps the name that the program gave. A program's own opener
        # calls os.open.
        if len(args) < 6 and not kwargs.get("opener"):
            kwargs["opener"] = self._opener
        return _open(file, mode, *args, **kwargs)

    def _opener(self, path: Any, flags: int) -> int:
        return self.os_open(path, flags, 0o666)

    def os_open(
        self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        follow = not flags & (os.O_NOFOLLOW | os.O_EXCL)
        if not flags & _WRITING:
            return int(self._read(posix.open, path, follow, (flags, mode), {"dir_fd": dir_fd}))
        entry = self.changed(path, dir_fd, follow=follow)
        place = entry and self.files.to_write(entry, flags)
        return int(_call(posix.open, place, path, (flags, mode), {"dir_fd": dir_fd}))

    def reading(self, function: Any, follows: bool) -> Callable[..., Any]:
        def read(path: Any = None, *args: Any, **kwargs: Any) -> Any:
            follow = follows and kwargs.get("follow_symlinks", True)
            return self._read(function, path, follow, args, kwargs)

        return read

    def setting(self, function: Any, follows: bool) -> Callable[..., Any]:
        """The times, owner and mode of the user's file stay as they are."""

        def set_attribute(path: Any, *args: Any, **kwargs: Any) -> None:
            follow = follows and kwargs.get("follow_symlinks", True)
            entry = self.changed(path, kwargs.get("dir_fd"), follow=follow)
            if entry is None or entry.status is None or self.files.may_change(entry):
                _call(function, entry and entry.location, path, args, kwargs)

        return set_attribute

    def listdir(self, path: Any = None) -> list[Any]:
        folder = self._changed_folder(path)
        if folder is None or not folder.is_a(S_IFDIR):
            return list(_call(posix.listdir, folder and folder.location, path, (), {}))
        names = self._overlay.names(folder)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        folder = self._changed_folder(path)
        if folder is None or not folder.is_a(S_IFDIR):
            return _call(posix.scandir, folder and folder.location, path, (), {})
        given = "." if path is None else path if isinstance(path, int) else os.fspath(path)
        return self._reader.listing(folder, given)

    def chdir(self, path: Any) -> None:
        entry = self.changed(path, None, follow=True)
        _call(posix.chdir, entry and entry.location, path, (), {})

    def getcwd(self) -> str:
        return self._overlay.as_seen(posix.getcwd())

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        entry = self.changed(path, dir_fd)
        place = entry and self.files.to_create(entry)
        _call(posix.mkdir, place, path, (mode,), {"dir_fd": dir_fd})

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        link, place = self.changed(dst, dir_fd), None
        if link:
            target = os.path.join(os.path.dirname(link.path), os.fsdecode(src))
            # In place, a link to a diverted file would lead nowhere.
            place = self.files.to_create(link, weights=self._overlay.find(target).diverted)
        posix.symlink(src, place or dst, dir_fd=dir_fd)

    def link(self, src: Any, dst: Any, **options: Any) -> None:
        follow = options.get("follow_symlinks", True)
        source = self._find(src, options.get("src_dir_fd"), follow)
        self.files.link(source, self._find(dst, options.get("dst_dir_fd"), False))

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        self.files.rename(self._find(src, src_dir_fd, False), self._find(dst, dst_dir_fd, False))

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.files.remove(self._find(path, dir_fd, False), folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.files.remove(self._find(path, dir_fd, False), folder=True)

    def truncate(self, path: Any, length: int) -> None:
        entry = self.changed(path, None, follow=True)
        place = entry and self.files.to_write(entry, os.O_WRONLY if length else os.O_TRUNC)
        _call(posix.truncate, place, path, (length,), {})

    def changed(self, path: Any, dir_fd: int | None, *, follow: bool = False) -> Entry | None:
        """What is at a path that is about to change; None if the guard has no say in it."""
        return None if self._text(path) is None else self._find(path, dir_fd, follow)

    def _find(self, path: Any, dir_fd: int | None, follow: bool) -> Entry:
        self._reader.distrust()
        text = os.fsdecode(path)
        if not text:
            posix.stat(text)  # raises, as the call would; it does not name the working folder
        return self._overlay.find(text, follow=follow, dir_fd=dir_fd)

    def _text(self, path: Any) -> str | None:
        """None for an open file, for the system's own files, and for what is no path at all."""
        try:
            text = os.fsdecode(path)
        except TypeError:
            return None
        return None if not text or text.startswith(self._unguarded) else text

    def _is_data(self, path: Any) -> bool:
        reader = self._reader
        try:
            is_inside: bool = os.fspath(path).startswith(reader.data_folders)
        except TypeError:
            return False
        return is_inside and monotonic() < reader.trusted_until

    def _read(self, function: Any, path: Any, follow: bool, args: Any, kwargs: Any) -> Any:
        if self._is_data(path):
            try:
                return function(path, *args, **kwargs)
            except FileNotFoundError:
                pass
        text, dir_fd = self._text(path), kwargs.get("dir_fd")
        place = text and self._reader.locate(text, follow=follow, dir_fd=dir_fd)
        try:
            return _call(function, place, path, args, kwargs)
        except FileNotFoundError:
            if text and dir_fd is None:
                self._reader.note_missing(text)
            raise

    def _changed_folder(self, path: Any) -> Entry | None:
        is_open = isinstance(path, int)
        text = "." if is_open or path is None else self._text(path)
        if text is None or self._overlay.is_empty():
            return None
        folder = self._overlay.find(text, dir_fd=path if is_open else None)
        return folder if folder.mirrored or folder.redirected else None


def _call(function: Any, place: str | Entry | None, given: Any, args: Any, kwargs: Any) -> Any:
    """Call it with `place` if there is one. An error names the path that the program gave."""
    if not place:
        return function(given, *args, **kwargs)
    try:
        return function(place, *args, **kwargs)
    except OSError as error:
        error.filename = given if isinstance(given, int) else os.fspath(given)
        raise


def _backstop(calls: Calls) -> Callable[[str, Any], None]:
    """An audit hook, for a change that comes by none of the guarded functions, such as FileIO's."""
    files = calls.files

    def check(event: str, args: Any) -> None:
        if event not in _AUDITED or (event == "open" and not args[2] & _WRITING):
            return
        if sys._getframe(1).f_globals.get("__package__") == __package__:
            return
        for path in args[: 2 if event == "os.rename" else 1]:
            entry = calls.changed(path, None, follow=event in ("open", "os.truncate"))
            if entry is None:
                continue
            if entry.status is None:
                harmless = files.to_create(entry) is None
            else:
                harmless = not entry.redirected and files.may_change(entry)
            if not harmless:
                files.refuse(entry.path, _AUDITED[event], "in a way that cannot be diverted")

    return check
