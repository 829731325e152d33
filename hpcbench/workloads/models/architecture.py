"""A model's config with the spec's overrides, and whether that model can do what is asked."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from hpcbench.errors import SettingError, suggest
from hpcbench.files import read_text
from hpcbench.probe.flops.fake_tensors import stand_in
from hpcbench.spec.workload import Workload
from hpcbench.store.job import Prepared
from hpcbench.workloads.data import hub, local_files
from hpcbench.workloads.data.cache import DataInfo
from hpcbench.workloads.tasks import TASK_NAMES, load_task, task_class
from hpcbench.workloads.tasks.base import Task

MAX_CONFIG_BYTES = 16 * 2**20
MAX_LAYERS = 1_000
MIN_VOCABULARY = 4


def write_config(workload: Workload, folder: Path) -> None:
    """Save the model's config, with `workload.config` applied, in `folder`."""
    values = _stored_config(workload)
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise SettingError(
            "workload.model",
            f"transformers {transformers.__version__} has no architecture {kind}; upgrade it, or "
            "run the model from your own script",
        )
    if workload.config.get("model_type", kind) != kind:
        raise SettingError(
            "workload.config.model_type", f"{workload.model} is a {kind}; remove workload.model"
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    try:
        # Built anew rather than changed, so that what follows from an override is derived again.
        stored = config_class.from_dict(json.loads(json.dumps(values)))
        config = config_class.from_dict(_overridden(values, stored, workload.config))
        config.save_pretrained(folder)
    except (SettingError, OSError):
        raise
    except Exception as error:
        raise _unbuildable(workload, error) from error


def task_without_data(workload: Workload, config: Path) -> Task:
    """The task without its data: enough to build the model, and batches of random tokens."""
    task = load_task(workload, Prepared(model=str(config)))
    labels = list(workload.data.labels or "01")
    task.info = DataInfo(fields=[], samples=0, documents=0, labels=labels, pad_id=0)
    return task


def check_model(workload: Workload, config: Path, *, trace: bool = False) -> None:
    """Build the model without weights, and refuse what it cannot do.

    With `trace`, also run a forward pass on fake tensors, which takes a second or two.
    """
    task = task_without_data(workload, config)
    settings = task.config()
    _check_task(task, settings)
    if getattr(settings.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
        raise SettingError("workload.config", f"has over the limit of {MAX_LAYERS:,} layers")
    if getattr(settings.get_text_config(), "vocab_size", 0) < MIN_VOCABULARY:
        raise SettingError("workload.config", f"needs a vocab_size of {MIN_VOCABULARY} or more")
    with torch.device("meta"):
        try:
            model = task.from_config()
        except Exception as error:
            raise _unbuildable(workload, error) from error
        _check_lengths(workload, model)
        if workload.activation_checkpointing and not model.supports_gradient_checkpointing:
            raise SettingError(
                "workload.activation_checkpointing", f"{type(model).__name__} lacks it; remove it"
            )
        _check_lora(task, model)
    if trace:
        _check_shapes(task, model)


def check_vocabulary(workload: Workload, config: Path, tokens: int) -> None:
    """Refuse a tokenizer with tokens that the model has no embedding for."""
    known = task_without_data(workload, config).config().get_text_config().vocab_size
    if tokens > known:
        raise SettingError(
            "workload.tokenizer",
            f"the tokenizer has {tokens:,} tokens and the model only {known:,}; raise vocab_size "
            "in workload.config, or name the model's own tokenizer",
        )


def _stored_config(workload: Workload) -> dict[str, Any]:
    if workload.model == workload.config.get("model_type"):
        if workload.model not in transformers.CONFIG_MAPPING:
            hint = suggest(workload.model, sorted(transformers.CONFIG_MAPPING.keys()))
            raise SettingError("workload.config.model_type", f"no such architecture; {hint}")
        return {"model_type": workload.model}
    with hub.explained("workload.model", workload.model):
        local = local_files.local_path("workload.model", workload.model)
        path = (
            local_files.config_file(local)
            if local
            else hf_hub_download(workload.model, "config.json")
        )
        return dict(json.loads(read_text(Path(path), MAX_CONFIG_BYTES)))


def _overridden(
    values: dict[str, Any], stored: Any, overrides: dict[str, Any], key: str = "workload.config"
) -> dict[str, Any]:
    known = stored.to_dict()
    values = dict(values)
    for given, value in overrides.items():
        name = stored.attribute_map.get(given, given)
        if name not in known:
            hint = suggest(given, sorted([*known, *stored.attribute_map]))
            raise SettingError(f"{key}.{given}", f"{stored.model_type} has no such setting; {hint}")
        inner = getattr(stored, name, None)
        if isinstance(inner, transformers.PreTrainedConfig) and isinstance(value, dict):
            value = _overridden(values.get(name) or {}, inner, value, f"{key}.{given}")
        if name == "num_hidden_layers" and "layer_types" not in overrides:
            values.pop("layer_types", None)
        values[name] = value
    return values


def _unbuildable(workload: Workload, error: Exception) -> SettingError:
    key = "workload.config" if workload.config else "workload.model"
    return SettingError(key, f"transformers cannot build this model: {hub.first_line(error)}")


def _check_task(task: Task, config: Any) -> None:
    if not task.supports(config):
        others = [name for name in reversed(TASK_NAMES) if task_class(name).supports(config)]
        hint = f"try {' or '.join(others)}" if others else "choose another model"
        problem = f"{config.model_type} is no {task.workload.task} model"
        raise SettingError("workload.task", f"{problem}; {hint}")


def _check_lengths(workload: Workload, model: Any) -> None:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for name, module in model.named_modules():
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None):
            longest = module.num_embeddings - module.padding_idx - 1  # RoBERTa counts from there
    for key in ("seq_len", "target_len"):
        length = getattr(workload, key)
        if length and longest and 0 < longest < length:
            raise SettingError(
                f"workload.{key}",
                f"{length:,} tokens are more than the model's {longest:,} positions; use at most "
                "that, or raise max_position_embeddings in workload.config",
            )


def _check_shapes(task: Task, model: Any) -> None:
    """Overrides can give layers that are built without complaint, but do not fit each other."""
    batch = task.batch(task.random_samples(1, np.random.default_rng(0)))
    try:
        with stand_in(model, batch) as (twin, inputs), torch.no_grad():
            twin(**inputs)
    except Exception as error:
        # Anything else may just be a limit of fake tensors.
        if re.search("broadcast|must match|invalid for input|reduction dim|negative", str(error)):
            raise SettingError(
                "workload.config",
                "these sizes do not fit together; check those of the heads and the width "
                f"({hub.first_line(error)})",
            ) from error


def _check_lora(task: Task, model: Any) -> None:
    if not (lora := task.workload.lora):
        return
    key = "workload.lora.target_modules"
    paths = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    linear = (torch.nn.Linear, transformers.Conv1D)
    names = sorted(
        {path.rpartition(".")[2] for path in paths if isinstance(model.get_submodule(path), linear)}
    )
    for target in lora.target_modules or ():
        # peft is content if just one of them matches.
        if target != "all-linear" and not any(f".{path}".endswith(f".{target}") for path in paths):
            raise SettingError(key, f"the model has no layer {target}; {suggest(target, names)}")
    try:
        task.adapted(model)
    except ValueError as error:
        problem = "cannot adapt these" if lora.target_modules else "has no default for this model"
        raise SettingError(key, f"peft {problem}; choose from {', '.join(names)}") from error
