"""Libraries that open files in native code, out of Python's sight. They are given other paths."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from stat import S_IFDIR, S_IFREG
from typing import Any
from urllib.parse import quote

from hpcbench.probe.guard.files import MAX_COPY_BYTES, GuardedFiles
from hpcbench.probe.guard.overlay import Entry
from hpcbench.probe.guard.patching import wrap

_REWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_UPDATE = os.O_RDWR | os.O_CREAT
_NAMES_IN_A_STATE = ("weight", "bias", "param_groups", "state_dict", "optimizer")


class Call:
    """The arguments of one call, to be read and changed by position or by name."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), kwargs

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def set(self, position: int, name: str, value: Any) -> None:
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value


Access = Callable[[GuardedFiles, Entry, Call], "str | None"]
"""Gives the path to pass in place of the program's, or None for its own."""


def _read(files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    if entry.status is None:
        files.rules.note_missing(entry.path)
    return entry.location


def _write(files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    return files.to_write(entry, _REWRITE)


def _save(files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    """Whatever its name, it is a checkpoint if it holds weights."""
    saved = call.args[0] if call.args else next(iter(call.kwargs.values()))
    return files.to_write(entry, _REWRITE, weights=_holds_weights(saved))


def _write_into(files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    """For a function that chooses the names of its files in a folder."""
    if not entry.is_a(S_IFDIR) or files.may_change(entry):
        return entry.location
    return os.path.dirname(files.overlay.make_room(f"{entry.path}/any"))


def _by_mode(position: int, files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    mode = call.get(position, "mode") or "r"
    if mode in ("r", "rb"):
        return _read(files, entry, call)
    creation = {"w": _REWRITE, "wb": _REWRITE, "x": _UPDATE | os.O_EXCL, "r+": os.O_RDWR}
    return files.to_write(entry, creation.get(mode.replace("w-", "x"), _UPDATE))


def _map(files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    """numpy maps a file for writing by default, even a data set that is only read."""
    if call.get(3, "mode", "r+") in ("r+", "readwrite") and _is_too_large_to_copy(files, entry):
        call.set(3, "mode", "c")  # changes stay in this process's memory
    return None  # it uses Python's `open`


def _connect(files: GuardedFiles, entry: Entry, call: Call) -> str | None:
    from urllib.parse import parse_qs, unquote, urlsplit

    given, options = os.fsdecode(call.get(0, "database")), ""
    if given.startswith("file:") and call.get(7, "uri"):
        address = urlsplit(given)
        given, options = unquote(address.path), address.query
        entry = files.overlay.find(given)
    mode = parse_qs(options).get("mode", [""])[0]
    if given in ("", ":memory:") or mode == "memory":
        return None
    if mode == "ro" or "immutable=1" in options:
        place = entry.location
    elif _is_too_large_to_copy(files, entry):
        place, options = entry.real, "mode=ro"
    else:
        journal = files.overlay.find(f"{entry.path}-wal")
        place = files.to_write(entry, _UPDATE)
        if place and journal.status:  # it may hold the latest transactions
            files.to_write(journal, _UPDATE)
    if place is None:
        return None
    call.set(7, "uri", True)
    return f"file:{quote(place)}?{options}"


_PATHS: dict[str, list[tuple[str, int, str, Access]]] = {
    "torch.serialization": [("save", 1, "f", _save), ("load", 0, "f", _read)],
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "", _write),
        ("_C.PyTorchFileReader.__init__", 1, "", _read),
        ("jit.RecursiveScriptModule.save", 1, "f", _save),
        ("jit.load", 0, "f", _read),
        ("profiler.profile.export_chrome_trace", 1, "path", _write),
        ("autograd.profiler.profile.export_chrome_trace", 1, "path", _write),
    ],
    "safetensors": [("serialize_file", 1, "filename", _save), ("safe_open", 0, "filename", _read)],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", _write),
        ("Tokenizer.from_file", 0, "path", _read),
        ("models.Model.save", 1, "folder", _write_into),
    ],
    "numpy": [("memmap.__new__", 1, "filename", _map)],
    "pyarrow": [("memory_map", 0, "path", partial(_by_mode, 1))],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", 1, "where", _write),
        ("ParquetFile.__init__", 1, "source", _read),
        ("read_table", 0, "source", _read),
    ],
    "h5py": [("File.__init__", 1, "name", partial(_by_mode, 2))],
    "sqlite3": [("connect", 0, "database", _connect), ("dbapi2.connect", 0, "database", _connect)],
}
"""By module, each function with the position and the name of its path, and what it does there."""


def redirect_paths(module: Any, files: GuardedFiles, earlier: set[str]) -> None:
    for name, position, keyword, access in _PATHS[module.__name__]:
        wrap(module, name, partial(_redirected, files, position, keyword, access), earlier)
    if module.__name__ == "torch":
        _note_first_backward_pass(module.autograd, files)


def _redirected(
    files: GuardedFiles, position: int, name: str, access: Access, function: Any
) -> Callable[..., Any]:
    def with_other_path(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        path = call.get(position, name)
        if isinstance(path, (str, bytes, os.PathLike)) and path:
            place = access(files, files.overlay.find(os.fsdecode(path)), call)
            if place:
                call.set(position, name, place)
        return function(*call.args, **call.kwargs)

    return with_other_path


def _note_first_backward_pass(autograd: Any, files: GuardedFiles) -> None:
    backward = autograd.backward

    def first_backward(*args: Any, **kwargs: Any) -> Any:
        files.rules.training = True
        if autograd.backward is first_backward:
            autograd.backward = backward
        return backward(*args, **kwargs)

    autograd.backward = first_backward


def _holds_weights(saved: Any, depth: int = 2) -> bool:
    if hasattr(saved, "state_dict"):
        return True
    if not isinstance(saved, Mapping) or not depth:
        return False
    return any(
        str(key).endswith(_NAMES_IN_A_STATE) or _holds_weights(value, depth - 1)
        for key, value in list(saved.items())[:64]
    )


def _is_too_large_to_copy(files: GuardedFiles, entry: Entry) -> bool:
    if not (entry.status and entry.is_a(S_IFREG)):
        return False
    return entry.status.st_size > MAX_COPY_BYTES and not files.may_write(entry)
