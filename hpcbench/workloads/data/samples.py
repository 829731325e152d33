"""Prepared samples on disk: flat arrays that ranks map into memory and share."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Sample = tuple[Array, ...]
"""One array per field. Not a dict, from which Trainer would drop what the model does not take."""
Columns = Mapping[str, Sequence[Any]]
"""Several samples or documents, as a sequence of values per field."""

TEXT_FIELDS = ("text", "pair", "target")
"""Stored as UTF-8, for tokenizing in the loader. Every other field holds integers."""


def write_samples(folder: Path, chunks: Iterable[Columns]) -> tuple[list[str], int]:
    """Store samples as they come, and return their fields and their number."""
    folder.mkdir()
    lengths: dict[str, list[Array]] = {}
    with ExitStack() as stack:
        streams = {}
        for chunk in chunks:
            for field, values in chunk.items():
                if field not in streams:
                    streams[field] = stack.enter_context((folder / f"{field}.values").open("wb"))
                    lengths[field] = [np.zeros(1, np.int64)]
                encoded = [_encoded(field, value) for value in values]
                streams[field].writelines(encoded)
                lengths[field].append(np.array([len(value) for value in encoded], np.int64))
    count = 0
    for field, parts in lengths.items():
        offsets = np.concatenate(parts).cumsum() // _dtype(field).itemsize
        offsets.astype("<i8").tofile(folder / f"{field}.offsets")
        count = len(offsets) - 1
    return list(lengths), count


def as_columns(fields: Sequence[str], samples: Sequence[Sample]) -> Columns:
    """Stored samples by field, with text decoded."""
    return {
        field: [value.tobytes().decode() for value in values] if field in TEXT_FIELDS else values
        for field, values in zip(fields, zip(*samples, strict=True), strict=True)
    }


class Samples:
    """A map-style data set over what `write_samples` stored."""

    def __init__(self, folder: Path, fields: Sequence[str]) -> None:
        self._arguments = (folder, fields)
        self._arrays = [
            # Plain views, because slicing np.memmap itself is several times slower.
            (
                np.asarray(np.memmap(folder / f"{field}.values", _dtype(field), "r")),
                np.asarray(np.memmap(folder / f"{field}.offsets", "<i8", "r")),
            )
            for field in fields
        ]

    def __len__(self) -> int:
        return len(self._arrays[0][1]) - 1

    def __getitem__(self, index: int) -> Sample:
        return tuple(values[ends[index] : ends[index + 1]] for values, ends in self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        # Loader workers that are spawned, not forked, map the files again instead of copying them.
        return type(self), self._arguments


def _dtype(field: str) -> np.dtype[Any]:
    return np.dtype("u1" if field in TEXT_FIELDS else "<i4")


def _encoded(field: str, value: Any) -> bytes:
    if field in TEXT_FIELDS:
        return str(value).encode()
    return np.asarray(value, _dtype(field)).tobytes()
