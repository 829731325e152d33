"""One module per kind of training task, named after it and holding its class as `TASK`.

These modules import torch and transformers only inside methods, since `plan` reads their classes.
"""

from importlib import import_module
from typing import get_args

from hpcbench.spec.workload import Workload
from hpcbench.store.job import Prepared
from hpcbench.workloads.tasks.base import Task

TASK_NAMES: tuple[str, ...] = get_args(Workload.model_fields["task"].annotation)


def task_class(name: str) -> type[Task]:
    found: type[Task] = import_module(f"{__name__}.{name.replace('-', '_')}").TASK
    return found


def load_task(workload: Workload, prepared: Prepared) -> Task:
    """The workload's task, on its prepared files."""
    return task_class(workload.task)(workload, prepared)
