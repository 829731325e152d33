"""The checkpoints that a script writes: their time, which is left out of steps, and their files."""

from __future__ import annotations

import inspect
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from hpcbench.probe.attach.loop import LoopWatcher

_CLOCK_SLACK_S = 2.0
"""File systems stamp files coarsely, and by another machine's clock."""


class SaveWatcher:
    """`listener` gives the loop that a save interrupts, if there is one."""

    def __init__(self, listener: Callable[[], LoopWatcher | None]) -> None:
        self._listener, self._thread = listener, threading.get_ident()
        self._places: list[Path] | None = None
        """Of the save in progress, and of those that it makes in turn."""
        self._in_background: list[threading.Event] = []

    def watched(self, save: Callable[..., Any], argument: str | None) -> Callable[..., Any]:
        """`save`, reporting what it writes to the place that `argument` names."""

        def watched_save(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return self._save_in_background(save, args, kwargs)
            place = _destination(save, argument, args, kwargs)
            # For torch.save, a buffer is usually for another rank, and a lone tensor is a log.
            if argument == "f" and (place is None or (args and torch.is_tensor(args[0]))):
                return save(*args, **kwargs)
            return self._save(save, [place] if place else [], args, kwargs)

        return watched_save

    def wait(self) -> None:
        """Let other threads finish their checkpoints, which the process's end would cut off."""
        for ended in list(self._in_background):
            ended.wait()

    def _save(self, save: Any, places: list[Path], args: Any, kwargs: Any) -> Any:
        loop = self._listener()
        if self._places is not None:
            self._places += places
        if self._places is not None or loop is None or not loop.steps:
            return save(*args, **kwargs)
        loop.pause("checkpoint")
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or the step's queued kernels would count as saving
        self._places, since, began = places, time.time(), time.perf_counter()
        try:
            outcome = save(*args, **kwargs)
        finally:
            self._places = None
        seconds, measurement = time.perf_counter() - began, loop.measurement
        if files := _written_files(places, since, list_folders=measurement.rank == 0):
            measurement.saved_checkpoint(seconds, files)
        return outcome

    def _save_in_background(self, save: Any, args: Any, kwargs: Any) -> Any:
        self._in_background.append(ended := threading.Event())
        try:
            return save(*args, **kwargs)
        finally:
            ended.set()
            self._in_background.remove(ended)


def _destination(
    saver: Callable[..., Any], argument: str | None, args: Any, kwargs: Any
) -> Path | None:
    """The file or folder that a call of `saver` writes; None for a buffer, or if it is not said."""
    with suppress(TypeError, ValueError, KeyError):
        given = inspect.signature(saver).bind(*args, **kwargs).arguments
        place = given.get(argument or "") or getattr(given.get("storage_writer"), "path", None)
        place = place if isinstance(place, (str, os.PathLike)) else getattr(place, "name", None)
        return Path(place).absolute()  # type: ignore[arg-type]
    return None


def _written_files(places: Iterable[Path], since: float, *, list_folders: bool) -> dict[str, int]:
    """The size of each file in these places. Of a folder, only what was written `since` counts."""
    sizes = {}
    for place in places:
        with suppress(OSError):
            if place.is_file():
                sizes[str(place)] = place.stat().st_size
            for path in place.rglob("*") if list_folders else ():
                if path.is_file() and (status := path.stat()).st_mtime > since - _CLOCK_SLACK_S:
                    sizes[str(path)] = status.st_size
    return sizes
