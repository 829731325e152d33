"""Turns trackers off where a script turns them on in its code, which beats any variable."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from hpcbench.probe.guard.patching import wrap
from hpcbench.probe.settings import ATTEMPT_VARIABLE

Function = Callable[..., Any]

_PUSHES = (
    *("create_commit", "upload_file", "upload_folder", "upload_large_folder"),
    *("create_branch", "create_tag", "delete_file", "delete_folder", "super_squash_history"),
)


def _with_arguments(function: Function, **forced: Any) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        positional = list(inspect.signature(function).parameters)[: len(args)]
        values = [forced.get(name, value) for name, value in zip(positional, args)]
        kwargs |= {name: value for name, value in forced.items() if name not in positional}
        return function(*values, *args[len(values) :], **kwargs)

    return call


def _local_store(_: Function) -> Function:
    """MLflow cannot be turned off, so each process logs to a folder of the attempt's."""
    return lambda *_, **__: Path(os.environ[ATTEMPT_VARIABLE], "mlflow", str(os.getpid())).as_uri()


def _no_push(_: Function) -> Function:
    def skip(*_: Any, run_as_future: bool = False, **__: Any) -> Any:
        finished: Future[None] = Future()
        finished.set_result(None)
        return finished if run_as_future else None

    return skip


def _no_repository(_: Function) -> Function:
    def name_only(*args: Any, **kwargs: Any) -> Any:
        from huggingface_hub import RepoUrl

        name = kwargs.get("repo_id") or next(each for each in args if isinstance(each, str))
        return RepoUrl(name if "/" in name else f"user/{name}")

    return name_only


_WRAPPERS: dict[str, dict[str, Callable[[Function], Function]]] = {
    "wandb": {"init": partial(_with_arguments, mode="disabled")},
    "mlflow.tracking._tracking_service.utils": {
        "get_tracking_uri": _local_store,
        "_resolve_tracking_uri": _local_store,
    },
    "mlflow.tracking._model_registry.utils": {"_resolve_registry_uri": _local_store},
    # The run or experiment that a script resumes is not in that folder.
    "mlflow.tracking.fluent": {
        "start_run": partial(_with_arguments, run_id=None, experiment_id=None)
    },
    "comet_ml": {
        "start": partial(_with_arguments, online=False),
        "Experiment.__init__": partial(_with_arguments, disabled=True),
        "ExistingExperiment.__init__": partial(_with_arguments, disabled=True),
    },
    "neptune": {"Run.__init__": partial(_with_arguments, mode="debug", with_id=None)},
    "neptune_scale": {"Run.__init__": partial(_with_arguments, mode="disabled")},
    "huggingface_hub.hf_api": {
        **{f"{owner}{name}": _no_push for name in _PUSHES for owner in ("", "HfApi.")},
        "create_repo": _no_repository,
        "HfApi.create_repo": _no_repository,
    },
}


def turn_off(module: Any, earlier: set[str]) -> None:
    for name, wrapper_of in _WRAPPERS[module.__name__].items():
        wrap(module, name, wrapper_of, earlier)
