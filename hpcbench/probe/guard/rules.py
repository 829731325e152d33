"""Which paths a program may change, and which of its new files must not be left where it puts them.

A new file stays in place, so that native code and later runs find the data that a script prepares.
The exception is whatever the real training could take for a checkpoint of its own.
"""

from __future__ import annotations

import os
import posix

from hpcbench.probe.guard.overlay import Overlay, status_of

SYSTEM = ("/dev/", "/proc/", "/sys/")
PROBES_OWN = ".hpcbench-timing-"
"""Begins the name of the file with which the probe times a folder's own disk."""

_CACHE_VARIABLES = (
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"),
    *("JAX_COMPILATION_CACHE_DIR", "MPLCONFIGDIR"),
)
_IN_USER_CACHE = ("torch_extensions", "torch/kernels", "matplotlib", "keops", "flashinfer")
_IN_HF_HOME = ("hub", "datasets", "modules", "xet", "assets", "evaluate", "metrics")

_WEIGHTS = (".pt", ".pth", ".pth.tar", ".safetensors", ".distcp", ".keras", ".msgpack")
_PICKLES = (".bin", ".pkl", ".pickle", ".npz", ".h5", ".state", ".tar")
_NUMBERED = ("step", "steps", "global_step", "epoch", "iter", "iteration")
_NAMES_READ = 3
"""How many of a path's last names say what it is. Those above may only name a disk or a project."""
_ENTRIES_SEARCHED = 1000
_MAX_SOUGHT = 10_000


class Rules:
    def __init__(self, overlay: Overlay, attempt: str, workdir: str, writes: list[str]) -> None:
        self.training = False
        """Whether this process has begun a backward pass."""
        self._overlay, self._workdir = overlay, workdir
        self._allowed = [attempt, *writes]
        self._resolved: dict[str, str] = {}
        self._sought: set[str] = set()
        self._holds_checkpoints: dict[str, bool] = {}

    def is_free(self, path: str) -> bool:
        """Whether the program may do as it likes there."""
        if path.startswith(SYSTEM) or "/__pycache__/" in f"{path}/" or f"/{PROBES_OWN}" in path:
            return True
        if path.startswith(f"{self._resolve(_temporary_folder())}/torchinductor_"):
            return True
        caches = [folder for folder in map(self._resolve, _caches()) if not self.is_broad(folder)]
        folders = [*map(self._resolve, self._allowed), *caches]
        return any(_is_within(path, folder) for folder in folders)

    def is_broad(self, folder: str) -> bool:
        """Whether it holds too many different things to be a folder of checkpoints, or a cache."""
        inner = (self._workdir, os.environ.get("HOME", "/"), _temporary_folder())
        return any(_is_within(self._resolve(each), folder) for each in inner)

    def note_missing(self, path: str) -> None:
        """A script that looks for a file before it trains, and writes it later, resumes from it."""
        if not self.training and len(self._sought) < _MAX_SOUGHT:
            self._sought.add(path)

    def is_checkpoint(self, path: str) -> bool:
        """Whether it may be one, by its name and by when it is written."""
        names = self._telling_names(path)
        if any(map(_says_checkpoint, names)):
            return True
        if not self.training or not names or any(map(_says_data, names)):
            return False
        name = names[-1]
        is_state = name.endswith(_WEIGHTS + _PICKLES) or name == "latest"
        return is_state or name.isdigit() or _is_numbered(name) or path in self._sought

    def is_among_checkpoints(self, path: str) -> bool:
        """Whether it is in a folder of checkpoints, which is to stay exactly as it is."""
        names, folder = self._telling_names(path), os.path.dirname(path)
        if any(map(_says_data, names)) or self.is_broad(folder):
            return False
        if _search(self._overlay.files + folder, depth=1) or self._has_checkpoints(folder):
            return True
        # A log may lie deeper, as in out/lightning_logs/version_1. Data that is prepared there
        # must stay in place for native code to read.
        if not (self.training or any(map(_says_log, names))):
            return False
        above = os.path.dirname(folder)
        return self._has_checkpoints(above) or self._has_checkpoints(os.path.dirname(above))

    def _has_checkpoints(self, folder: str) -> bool:
        if folder not in self._holds_checkpoints:
            is_theirs = not (self.is_broad(folder) or self._overlay.is_own(folder))
            self._holds_checkpoints[folder] = is_theirs and _search(folder, depth=3)
        return self._holds_checkpoints[folder]

    def _telling_names(self, path: str) -> list[str]:
        shared = os.path.commonpath([path or "/", self._resolve(self._workdir)])
        return path[len(shared) :].lower().strip("/").split("/")[-_NAMES_READ:]

    def _resolve(self, folder: str) -> str:
        if folder not in self._resolved:
            self._resolved[folder] = self._overlay.find(folder).path
        return self._resolved[folder]


def _caches() -> list[str]:
    """The libraries' own, by the variables as they are now, since scripts set them too."""
    variables = os.environ
    home = variables.get("HOME", "/")
    user_cache = variables.get("XDG_CACHE_HOME") or f"{home}/.cache"
    hugging_face = variables.get("HF_HOME") or f"{user_cache}/huggingface"
    torch_home = variables.get("TORCH_HOME") or f"{user_cache}/torch"
    return [
        *(variables[name] for name in _CACHE_VARIABLES if variables.get(name)),
        *(f"{user_cache}/{name}" for name in _IN_USER_CACHE),
        *(f"{hugging_face}/{name}" for name in _IN_HF_HOME),
        f"{torch_home}/hub",
        f"{variables.get('TRITON_HOME') or home}/.triton",
    ]


def _temporary_folder() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _says_checkpoint(name: str) -> bool:
    return "checkpoint" in name.replace("checkpointing", "") or "ckpt" in name


def _says_data(name: str) -> bool:
    return "cache" in name or name.startswith("data")


def _says_log(name: str) -> bool:
    return "log" in name or name in ("runs", "tb", "tensorboard", "wandb")


def _is_numbered(name: str) -> bool:
    return name[-1:].isdigit() and name.rstrip("0123456789").rstrip("_-=") in _NUMBERED


def _search(top: str, depth: int) -> bool:
    """Whether a checkpoint is within `depth` levels, as far as a short look can tell."""
    folders, left = [top] if status_of(top) else [], _ENTRIES_SEARCHED
    for _ in range(depth):
        inner = []
        for folder in folders:
            try:
                with posix.scandir(folder) as entries:
                    for entry in entries:
                        if _names_a_checkpoint(entry.name.lower()):
                            return True
                        left -= 1
                        if not left:
                            return False
                        if entry.is_dir(follow_symlinks=False) and not _says_data(entry.name):
                            inner.append(entry.path)
            except OSError:
                continue
        folders = inner
    return False


def _names_a_checkpoint(name: str) -> bool:
    is_code = name.endswith((".py", ".pyc", ".ipynb_checkpoints"))
    return not is_code and (_says_checkpoint(name) or name.endswith(_WEIGHTS) or _is_numbered(name))
