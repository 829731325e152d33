"""A local file's rows, in whatever encoding and CSV dialect it was saved."""

import bz2
import csv
import glob
import gzip
import io
import json
import lzma
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from hpcbench.decoding import decode
from hpcbench.errors import SettingError
from hpcbench.workloads.data import local_files
from hpcbench.workloads.data.columns import USUAL_NAMES

_KEY = "workload.data.source"
_HEAD_BYTES = 100_000
_NOT_ASCII = bytes(range(128, 256))
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


def stream_file(path: Path, named: Collection[str]) -> Any:
    """The file's rows. `named` are columns that the spec names, which help to find a header.

    Unlike `load_dataset`, these readers of `datasets` never contact the hub.
    """
    kind, pattern = local_files.format_of(path), glob.escape(str(path))
    if kind == "arrow":
        return datasets.IterableDataset.from_file(str(path))
    if kind == "parquet":
        return datasets.Dataset.from_parquet(pattern, streaming=True)
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
        start = stream.read(_HEAD_BYTES)
    if len(start) == _HEAD_BYTES:  # end on a whole character, in UTF-8 and in UTF-16
        start = start[: len(start.rstrip(_NOT_ASCII)) // 2 * 2]
    try:
        head, encoding = decode(start)
    except ValueError as error:
        raise SettingError(_KEY, f"{path} is {error}") from None
    if not head.strip():
        return []
    options = {"streaming": True, "encoding": encoding, "encoding_errors": "replace"}
    if kind == "csv":
        # The header is read as a row: pandas then refuses a longer row, where it would cut it.
        rows = datasets.Dataset.from_csv(pattern, **options, **_dialect(path, head, named))
        return islice(rows, 1, None)
    if kind in ("json", "jsonl"):
        if kind == "jsonl":
            _check_lines(path, head)
        return datasets.Dataset.from_json(pattern, **options)
    return datasets.Dataset.from_text(pattern, **options)


def _check_lines(path: Path, head: str) -> None:
    """Name the line of a mistake near the start, which pyarrow's message would not."""
    for number, line in enumerate(head.split("\n")[:-1], 1):
        try:
            json.loads(line.strip() or "{}")
        except json.JSONDecodeError as error:
            raise SettingError(
                _KEY, f"{path}:{number}: not JSON ({error.msg}); write one object on each line"
            ) from None


def _dialect(path: Path, head: str, named: Collection[str]) -> dict[str, Any]:
    """pandas' options for a table, whose header is the first row to name most known columns."""
    known = USUAL_NAMES | {name.lower() for name in named}
    candidates = [
        ([cell.strip() for cell in row], number, separator)
        for separator in _SEPARATORS
        for number, row in enumerate(
            islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator), 10)
        )
        if any(map(str.strip, row))
    ]
    if not candidates:
        raise SettingError(_KEY, f"{path} has no header in its first 10 lines; add one")

    def likeness(candidate: tuple[list[str], int, str]) -> tuple[int, int, int]:
        cells, number, _ = candidate
        return len(known & {cell.lower() for cell in cells}), -number, len(cells)

    header, number, separator = max(candidates, key=likeness)
    names = [name or f"column {place}" for place, name in enumerate(header, 1)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SettingError(_KEY, f"{path} has two columns named {twice}; rename one")
    return {
        "sep": separator if len(names) > 1 else _NO_SEPARATOR,
        "skiprows": number,
        "header": None,
        "names": names,
        "na_filter": False,
        "skipinitialspace": True,
        "features": datasets.Features(dict.fromkeys(names, datasets.Value("string"))),
    }
