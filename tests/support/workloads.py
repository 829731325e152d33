"""Workloads prepared and loaded in this process."""

import os
from pathlib import Path

import pytest

from hpcbench.errors import SettingError
from hpcbench.spec.workload import Workload
from hpcbench.workloads.preparation import prepare_workload
from hpcbench.workloads.tasks import load_task
from support.models import SPECIAL, WORDS


def workload_of(model, source="synthetic", data=None, **settings):
    data = {"source": str(source), "documents": 500} | (data or {})
    defaults = {"weights": "random", "seq_len": 32}
    return Workload(model=str(model), data=data, **defaults | settings)


def task_of(*args, **settings):
    workload = workload_of(*args, **settings)
    return load_task(workload, prepare_workload(workload, Path(os.environ["HPCBENCH_CACHE"])))


def refusal(*args, **settings):
    with pytest.raises(SettingError) as caught:
        task_of(*args, **settings)
    return str(caught.value)


def batch_of(task, size=None, dataset=None):
    """The first `size` samples, or all of them, as one batch."""
    dataset = dataset or task.dataset()
    return task.collate([dataset[index] for index in range(size or len(dataset))])


def texts_of(rows):
    """Rows of the tiny tokenizer's tokens as the words that they stand for."""
    return [
        " ".join(WORDS[token - len(SPECIAL)] for token in row if token >= len(SPECIAL))
        for row in rows.tolist()
    ]
