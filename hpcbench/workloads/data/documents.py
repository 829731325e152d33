"""From a source's rows to the documents to train on: their text, labels and selection."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hpcbench.errors import SettingError
from hpcbench.spec.workload import MAX_LABELS

MAX_CHARACTERS = 1_000_000
"""Longer documents are cut: a tokenizer needs about a hundred times a text's size in memory."""

Document = dict[str, Any]
T = TypeVar("T")


def documents_of(
    rows: Iterable[dict[str, Any]], columns: dict[str, str], source: str
) -> Iterator[Document]:
    """Each row's values by role, as text. Rows without text or without a label are left out."""
    for number, row in enumerate(rows, 1):
        document = {}
        for role, column in columns.items():
            value = row.get(column)
            if column not in row or isinstance(value, list | bytes):
                problem = "holds no plain text in" if column in row else "has no"
                raise SettingError(
                    f"workload.data.{role}_column",
                    f"row {number:,} of {source} {problem} column {column}; name another",
                )
            text = "" if value is None else str(value)[:MAX_CHARACTERS]
            document[role] = plain_label(text) if role == "label" else text
        if all(value.strip() for value in document.values()):
            yield document


def plain_label(label: str) -> str:
    """One spelling for ` 1`, `1` and `1.0`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label.strip())


def sampled(items: Iterable[T], count: int, seed: int) -> list[T]:
    """`count` of the items, each as likely as any other, without holding them all."""
    generator = random.Random(seed)
    kept: list[T] = []
    for position, item in enumerate(items):
        if position < count:
            kept.append(item)
        elif (place := generator.randint(0, position)) < count:
            kept[place] = item
    return kept


def labels_found(documents: Sequence[Document], column: str) -> list[str]:
    """The distinct labels in the documents, in order."""
    labels = {document["label"] for document in documents}
    key = "workload.data.label_column"
    if len(labels) < 2:
        raise SettingError(
            key,
            f"the documents read all have the same {column}; read more with data.documents, or "
            "give data.labels",
        )
    fractional = any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels)
    if fractional or len(labels) > min(MAX_LABELS, max(20, len(documents) // 2)):
        raise SettingError(
            key,
            f"{column} holds {len(labels):,} different values that do not look like classes; "
            "name another column, or give data.labels",
        )
    numeric = all(re.fullmatch(r"-?\d{1,18}", label) for label in labels)
    return sorted(labels, key=int if numeric else str)


def numbered(documents: Sequence[Document], labels: Sequence[str]) -> list[Document]:
    """The documents with each label replaced by its position in `labels`."""
    positions = {plain_label(label): position for position, label in enumerate(labels)}
    for document in documents:
        if document["label"] not in positions:
            raise SettingError(
                "workload.data.labels",
                f"the data has the label {document['label'][:40]}, which is not among "
                f"{', '.join(labels[:20])}; list them all",
            )
    return [document | {"label": positions[document["label"]]} for document in documents]
