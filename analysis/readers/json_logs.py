"""Single JSON files: a result, another benchmark's log, or Trainer's own metrics."""

import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from hpcbench.analysis.measurements import GPUS, SAMPLES, Repeat, Setup, usable
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.results import measurement_of
from hpcbench.errors import InputError
from hpcbench.files import read_text
from hpcbench.spec.grid import MAX_GPUS
from hpcbench.spec.layout import Layout
from hpcbench.store.identity import as_traits
from hpcbench.store.job import RESULT
from hpcbench.store.migrate import upgrade_result
from hpcbench.store.result import read_result

MAX_BYTES = 16 * 2**20
_LEGACY_KEYS = {
    *("num_gpus", "num_cpus", "batch_size_per_device", "gradient_accumulation_steps"),
    *("train_runtime", "train_samples_per_second"),
}
_LEGACY_SETTINGS = ("learning_rate", "epochs", "model", "dataset", "precision", "fp16", "bf16")
"""How the names of settings start; people's copies of the script log more than the first two."""


class NotALogError(InputError):
    """Valid JSON of another kind, such as the config beside Trainer's metrics."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__("not a result, a training log or Trainer's train_results.json")
        self.values = values


def read_log(path: Path, name: str, source: str, options: Options) -> Repeat:
    """Raises `InputError` for a file that gives no measurement."""
    values = {"asked": None, "metrics": None} if path.name == RESULT else _load(path)
    if "asked" in values and "metrics" in values:
        return measurement_of(upgrade_result(read_result(path), path.parent), source)
    if len(_LEGACY_KEYS - values.keys()) <= 1:  # The message names one that is missing.
        return _legacy(values, name, source, options)
    if "train_runtime" in values and "num_gpus" not in values:
        return _trainer(path, values, name, source, options)
    raise NotALogError(values)


def _load(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"damaged: not valid JSON{where}") from None
    return values if isinstance(values, dict) else {}


def _legacy(values: dict[str, Any], name: str, source: str, options: Options) -> Repeat:
    size, cpus = _whole(values, "num_gpus"), _whole(values, "num_cpus")
    per_device = _whole(values, "batch_size_per_device")
    grad_accum = _whole(values, "gradient_accumulation_steps")
    global_batch = Layout(dp_replicate=size).global_batch(per_device, grad_accum)
    if options.scaling == "strong":
        batch = {"batch.global": global_batch}
    else:
        batch = {"batch.per_device": per_device, "batch.grad_accum": grad_accum}
    settings = {key: values[key] for key in sorted(values) if key.startswith(_LEGACY_SETTINGS)}
    traits = as_traits(batch | settings)
    throughput, time_s = _speed(values)
    epochs = usable(values.get("epochs"))
    samples_per_epoch = throughput * time_s / epochs if epochs else None
    return Repeat(
        setup=Setup(options.scaling or "weak", GPUS, "legacy", SAMPLES, cpus, traits),
        name=name,
        source=source,
        fingerprint=repr((size, cpus, traits, throughput, time_s)),
        size=size,
        nodes=options.nodes(size),
        per_node=options.per_node,
        throughput=throughput,
        time_s=time_s,
        metrics=RunMetrics(samples_per_epoch=samples_per_epoch),
    )


def _trainer(
    path: Path, values: dict[str, Any], name: str, source: str, options: Options
) -> Repeat:
    if "train_steps_per_second" not in values:
        raise InputError(
            "has no train_steps_per_second, so it is from a Trainer before May 2021, whose "
            "train_samples_per_second counted steps; put the true figure in a table"
        )
    throughput, time_s = _speed(values)
    throughput *= _share_trained(path, values)
    if options.devices is None:
        raise InputError("Trainer does not record how many devices it used; give --devices N")
    return Repeat(
        setup=Setup(options.scaling, "devices", "trainer", SAMPLES),
        name=name,
        source=source,
        fingerprint=repr((options.devices, throughput, time_s, values.get("train_loss"))),
        size=options.devices,
        nodes=options.nodes(options.devices),
        per_node=options.per_node,
        throughput=throughput,
        time_s=time_s,
    )


def _share_trained(path: Path, values: dict[str, Any]) -> float:
    """Trainer divides the samples that it planned by the time that it took, however far it got."""
    loss = values.get("train_loss")
    if loss == 0:
        raise InputError(
            "train_loss is 0, so nothing was trained: the run resumed at its last step"
        )
    state_path = path.with_name("trainer_state.json")
    state = _load(state_path) if state_path.is_file() else {}
    history = state.get("log_history")
    logs = [each for each in history if isinstance(each, dict)] if isinstance(history, list) else []
    runtimes = [each["train_runtime"] for each in logs if "train_runtime" in each]
    steps = usable(state.get("global_step"))
    if steps is None or runtimes[-1:] not in ([], [values["train_runtime"]]):
        return 1  # No state, or that of another run.
    losses = [logged for each in logs if (logged := usable(each.get("loss")))]
    # After resuming, train_loss is the new steps' sum over the count of all steps.
    if len(losses) > 4 and (usable(loss) or math.inf) < min(0.8 * fmean(losses), *losses):
        raise InputError(
            "the run was resumed, going by trainer_state.json, and Trainer may count the earlier "
            "steps in its speed; time a run from the start"
        )
    planned = usable(state.get("max_steps")) or steps
    counted = _positive(values, "train_steps_per_second") * _positive(values, "train_runtime")
    return (
        steps / planned if steps < planned and abs(counted - planned) < abs(counted - steps) else 1
    )


def _speed(values: dict[str, Any]) -> tuple[float, float]:
    return _positive(values, "train_samples_per_second"), _positive(values, "train_runtime")


def _positive(values: dict[str, Any], key: str) -> float:
    if key not in values:
        raise InputError(f"has no {key}")
    try:
        value = usable(float(values[key]) if isinstance(values[key], str) else values[key])
    except ValueError:
        value = None
    if value is None:
        raise InputError(f"{key} is {json.dumps(values[key])[:40]}, not a positive number")
    return value


def _whole(values: dict[str, Any], key: str) -> int:
    value = _positive(values, key)
    if not value.is_integer() or value > MAX_GPUS:
        raise InputError(f"{key} is {value:g}, not a whole number up to {MAX_GPUS:,}")
    return int(value)
