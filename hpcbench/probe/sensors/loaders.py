"""Observing a data loader of any kind: its workers, its speed and a checksum of its batches."""

from __future__ import annotations

import gc
import hashlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from hpcbench.probe.sensors.deadline import time_left_s

_HASHED_ELEMENTS = 2**16
_ALONE_S = 0.5
_ALONE_ROUNDS = 50


def workers_of(loader: object) -> int | None:
    workers = getattr(_unwrapped(loader), "num_workers", None)
    return workers if isinstance(workers, int) else None


def batch_size_of(loader: object) -> int | None:
    """The samples in a full batch of a DataLoader, unless its sampler varies them."""
    size = getattr(getattr(_unwrapped(loader), "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def prefetched_by(loader: object) -> int:
    """How many batches a DataLoader has ready before anyone asks."""
    return (workers_of(loader) or 0) * (getattr(_unwrapped(loader), "prefetch_factor", None) or 2)


def time_alone(loader: Iterable[Any], tick: Callable[[], None]) -> float | None:
    """The steady time per batch of a fresh pass with nothing else running, if one can be made."""
    loader = _unwrapped(loader)
    if isinstance(loader, Iterator):
        return None
    # Workers deliver in bursts, a batch each, so only whole rounds count. The first is start-up.
    size = workers_of(loader) or 1
    batches = _start_workers(loader)
    ends: list[float] = []
    while time_left_s() > 0 and sum(1 for _ in islice(batches, size)) == size:
        ends.append(time.perf_counter())
        tick()
        if len(ends) > _ALONE_ROUNDS or (len(ends) > 3 and ends[-1] - ends[0] > _ALONE_S):
            break
    # A worker that started early has its second batch waiting too.
    steady = ends[1:] if len(ends) > 2 else ends
    return (steady[-1] - steady[0]) / (len(steady) - 1) / size if len(steady) > 1 else None


def digest(batch: Any, earlier: bytes) -> bytes:
    """The digest of the `earlier` batches, extended by this one's arrays and texts, if any."""
    contents = b"".join(islice(_contents(batch), 1024))
    return hashlib.sha256(earlier + contents).digest() if contents else earlier


def rows_of(batch: Any) -> int | None:
    """The first dimension of the batch's first array."""
    if isinstance(batch, (Mapping, list, tuple)):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, map(rows_of, islice(parts, 16))), None)
    return len(batch) if getattr(batch, "ndim", 0) and not getattr(batch, "is_nested", 0) else None


def _start_workers(loader: Iterable[Any]) -> Iterator[Any]:
    """A forked worker must not collect this process's garbage.

    That may hold a process group which the script is done with, and whose destructor would wait
    for ever for threads that the worker does not have.
    """
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        return iter(loader)
    finally:
        if not was_frozen:
            gc.unfreeze()


def _unwrapped(loader: Any) -> Any:
    """The loader inside a progress bar, and inside Accelerate's wrapper, which uses collectives."""
    if type(loader).__module__.startswith("tqdm"):
        loader = loader.iterable
    return getattr(loader, "base_dataloader", loader)


def _contents(value: Any) -> Iterator[bytes]:
    """Plain numbers are left out: `range(100)` counts steps, and is not the data."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item)
    elif isinstance(value, str):
        yield value.encode(errors="replace")
    elif torch and type(value) is torch.Tensor:
        if value.dim() and value.layout == torch.strided and not value.is_nested:
            with suppress(RuntimeError):  # a meta tensor, or one inside `vmap`, has no values
                yield _subsample(value.detach().reshape(-1))
    elif numpy and isinstance(value, numpy.ndarray):
        yield _subsample(value.reshape(-1))


def _subsample(flat: Any) -> bytes:
    # An odd stride does not fall on the same column of every row.
    return repr(flat[:: len(flat) // _HASHED_ELEMENTS | 1].tolist()).encode()
