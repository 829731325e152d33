"""Writing a workload's samples: random tokens, or documents read, tokenized and packed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console
from rich.progress import track

from hpcbench.errors import SettingError
from hpcbench.spec.workload import Workload
from hpcbench.workloads.data.cache import DATA_INFO, DataInfo
from hpcbench.workloads.data.documents import (
    MAX_CHARACTERS,
    Document,
    documents_of,
    labels_found,
    numbered,
    sampled,
)
from hpcbench.workloads.data.samples import Columns, write_samples
from hpcbench.workloads.models.architecture import task_without_data
from hpcbench.workloads.models.pretrained import load_tokenizer
from hpcbench.workloads.tasks.base import Task

if TYPE_CHECKING:
    from hpcbench.workloads.data.sources import Source

MAX_SYNTHETIC_TOKENS = 2**31
MAX_CHARACTERS_READ = 2**31
_CHUNK = 1024


def write_data(workload: Workload, config: Path, folder: Path, progress: bool) -> None:
    """Fill `folder` with the samples for the model whose config is in `config`."""
    task = task_without_data(workload, config)
    if workload.data.source == "synthetic":
        info = _write_synthetic(task, folder)
    else:
        info = _write_text(task, folder, progress)
    (folder / DATA_INFO).write_text(info.model_dump_json(indent=1), encoding="utf-8")


def packed(chunks: Iterable[Columns], length: int) -> Iterator[Columns]:
    """The documents' tokens end to end, cut into samples of `length`; the remainder is dropped."""
    left = np.zeros(0, np.int32)
    for chunk in chunks:
        tokens = np.concatenate([left, np.fromiter(chain(*chunk["input_ids"]), np.int32)])
        whole = len(tokens) // length * length
        left = tokens[whole:]
        yield {"input_ids": list(tokens[:whole].reshape(-1, length))}


def _write_synthetic(task: Task, folder: Path) -> DataInfo:
    workload, data = task.workload, task.workload.data
    documents = data.sample or data.documents
    if documents * workload.seq_len > MAX_SYNTHETIC_TOKENS:
        raise SettingError(
            "workload.data.documents",
            f"would make over {MAX_SYNTHETIC_TOKENS:,} tokens; use fewer, as runs repeat the data",
        )
    generator = np.random.default_rng(workload.seed)

    def write(split: str, count: int) -> tuple[list[str], int]:
        sizes = (min(_CHUNK, count - start) for start in range(0, count, _CHUNK))
        return write_samples(folder / split, (task.random_samples(n, generator) for n in sizes))

    fields, samples = write("train", documents)
    return DataInfo(
        fields=fields,
        samples=samples,
        eval_samples=write("eval", data.eval_documents)[1] if workload.evaluate else 0,
        documents=documents,
        labels=task.info.labels if "label" in fields else [],
        pad_id=task.info.pad_id,
    )


def _write_text(task: Task, folder: Path, progress: bool) -> DataInfo:
    workload = task.workload
    tokenizer = load_tokenizer(workload)
    columns, labels, splits = _read_splits(task, progress)
    if workload.data.tokenize == "loader":
        tokenizer.save_pretrained(folder / "tokenizer")
    counts = {}
    for split, documents in splits.items():
        chunks = _chunks(documents, progress)
        if workload.data.tokenize == "prepare":
            chunks = (task.encode(tokenizer, chunk) for chunk in chunks)
        if task.layout == "packed":
            chunks = packed(chunks, workload.seq_len)
        fields, counts[split] = write_samples(folder / split, chunks)
        if not counts[split]:
            raise SettingError(
                "workload.data.source" if split == "train" else "workload.evaluate",
                f"{workload.data.source} has too little text for one {split} sample of "
                f"{workload.seq_len:,} tokens; give more, or lower workload.seq_len",
            )
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return DataInfo(
        fields=fields,
        samples=counts["train"],
        eval_samples=counts.get("eval", 0),
        documents=len(splits["train"]),
        columns=columns,
        labels=labels,
        pad_id=next(token for token in pads if token is not None),
        vocabulary=len(tokenizer),
    )


def _read_splits(
    task: Task, progress: bool
) -> tuple[dict[str, str], list[str], dict[str, list[Document]]]:
    """The columns used, the labels, and the documents of each split."""
    from hpcbench.workloads.data.sources import (
        open_source,  # synthetic data does without `datasets`
    )

    workload, data = task.workload, task.workload.data
    source, held_out = open_source(data, evaluate=workload.evaluate)
    first = next(source.rows, None)
    if first is None:
        raise SettingError("workload.data.source", f"{source.name} is empty")
    source.rows = chain([first], source.rows)
    columns = task.columns(list(first))
    read = _read(source, columns, data.documents, progress)
    train = sampled(read, data.sample, workload.seed) if data.sample else _collect(read)
    if not train:
        raise SettingError(
            "workload.data.source",
            f"{source.name} has no row with {' and '.join(columns.values())}",
        )
    splits = {"train": train}
    if workload.evaluate:
        rows = _read(held_out, columns, data.eval_documents, progress) if held_out else ()
        splits["eval"] = _collect(rows)
        if not splits["eval"]:
            size = min(data.eval_documents, len(train) // 10)
            chosen = set(sampled(range(len(train)), size, workload.seed))
            splits["train"] = [one for place, one in enumerate(train) if place not in chosen]
            splits["eval"] = [train[place] for place in sorted(chosen)]
    if "label" not in columns:
        return columns, [], splits
    labels = list(data.labels or map(str, range(source.labels.get(columns["label"], 0))))
    labels = labels or labels_found([*chain(*splits.values())], columns["label"])
    return columns, labels, {name: numbered(part, labels) for name, part in splits.items()}


def _read(
    source: "Source", columns: dict[str, str], most: int, progress: bool
) -> Iterator[Document]:
    documents = documents_of(source.rows, columns, source.name)
    if columns.get("label") in source.labels:  # where -1 stands for no label, as in SNLI
        documents = (document for document in documents if document["label"] != "-1")
    yield from _bar(islice(documents, most), "Reading", most, progress)


def _collect(documents: Iterable[Document]) -> list[Document]:
    held, size = [], 0
    for document in documents:
        held.append(document)
        size += sum(map(len, document.values()))
        if size > MAX_CHARACTERS_READ:
            raise SettingError(
                "workload.data.documents",
                f"the first {len(held):,} hold over {MAX_CHARACTERS_READ:,} characters; use fewer",
            )
    return held


def _chunks(documents: list[Document], progress: bool) -> Iterator[Columns]:
    chunk: dict[str, list[Any]] = defaultdict(list)
    characters = 0
    for document in _bar(documents, "Tokenizing", len(documents), progress):
        for role, value in document.items():
            chunk[role].append(value)
        characters += len(document["text"])
        if characters >= MAX_CHARACTERS:
            yield chunk
            chunk, characters = defaultdict(list), 0
    if chunk:
        yield chunk


def _bar(documents: Iterable[Document], what: str, total: int, shown: bool) -> Iterable[Document]:
    console = Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    return track(documents, what, total, console=console, transient=True, disable=hidden)
