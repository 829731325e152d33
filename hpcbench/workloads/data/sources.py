"""Rows from the hub or from local files, streamed through `datasets`."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from hpcbench.errors import SettingError, suggest
from hpcbench.nested import flatten
from hpcbench.spec.workload import Data
from hpcbench.workloads.data import hub, local_files
from hpcbench.workloads.data.file_formats import stream_file

KEY = "workload.data.source"
_EVAL_SPLITS = ("validation", "valid", "val", "dev", "test")

DatasetRow = dict[str, Any]

# Its readers log each error that they go on to raise, which would show it twice.
logging.getLogger("datasets.packaged_modules").setLevel(logging.CRITICAL)


@dataclass
class Source:
    """One split of a data set."""

    name: str
    rows: Iterator[DatasetRow]
    labels: dict[str, int]
    """By column: how many labels it declares, which it holds as numbers."""


def open_source(data: Data, *, evaluate: bool) -> tuple[Source, Source | None]:
    """The training split and, if asked for and there is one, the split to evaluate on."""
    wanted = () if not evaluate else (data.eval_split,) if data.eval_split else _EVAL_SPLITS
    if path := local_files.local_path(KEY, data.source):
        files = local_files.data_files(path)
        splits = {
            name: local_files.files_of_split(path, files, name) for name in (data.split, *wanted)
        }
        if not splits[data.split] and data.split == "train":
            splits = {"train": files}
        named = [name for name in (data.text_column, data.label_column, data.target_column) if name]
        found = {name: _local_source(path, part, named) for name, part in splits.items() if part}
    else:
        hub.check_dataset_id(data.source)
        with hub.explained(KEY, data.source):
            found = {
                name: Source(data.source, _rows(data.source, rows.__iter__), _declared_labels(rows))
                for name, rows in _hub_splits(data).items()
            }
    for key, name in (("split", data.split), ("eval_split", evaluate and data.eval_split)):
        if name and name not in found:
            hint = "remove it" if path else suggest(name, found)
            raise SettingError(f"workload.data.{key}", f"{data.source} has no split {name}; {hint}")
    others = (found[name] for name in wanted if name in found and name != data.split)
    return found[data.split], next(others, None)


def _hub_splits(data: Data) -> Any:
    try:
        return datasets.load_dataset(data.source, data.subset, streaming=True)
    except ValueError as error:
        if "config" not in str(error).lower():
            raise
        names = datasets.get_dataset_config_names(data.source)
        problem = f"has no subset {data.subset}" if data.subset else "has several subsets"
        raise SettingError(
            "workload.data.subset", f"{data.source} {problem}; {suggest(data.subset or '', names)}"
        ) from None


def _local_source(source: Path, files: list[Path], named: Collection[str]) -> Source:
    rows = (row for path in files for row in _rows(str(path), partial(stream_file, path, named)))
    with hub.explained(KEY, str(files[0])):
        typed = local_files.format_of(files[0]) in ("parquet", "arrow")
        labels = _declared_labels(stream_file(files[0], named)) if typed else {}
    return Source(str(source), rows, labels)


def _rows(name: str, open_stream: Callable[[], Any]) -> Iterator[DatasetRow]:
    with hub.explained(KEY, name):
        yield from map(flatten, open_stream())


def _declared_labels(stream: Any) -> dict[str, int]:
    return {
        name: feature.num_classes
        for name, feature in (getattr(stream, "features", None) or {}).items()
        if isinstance(feature, datasets.ClassLabel)
    }
