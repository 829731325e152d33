"""A series' identity: the settings that results must share to differ only in size.

Values are as the user gave them, credentials included. Redact them for display, never before.
"""

import json
import shlex
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from hpcbench.errors import InputError
from hpcbench.nested import flatten
from hpcbench.spec import BatchSpec
from hpcbench.spec.disclosure import shown
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.workload import PROGRAM_KEYS as PROGRAM_KEYS
from hpcbench.spec.workload import Workload
from hpcbench.store.folder import SMOKE, Attempt, Campaign
from hpcbench.store.result import Result

Traits = tuple[tuple[str, str], ...]
"""Settings as pairs of a dotted key and its value in text."""

CHANGED = "resubmitted with"
_SOFTWARE = ("torch", "transformers", "accelerate", "peft", "cuda", "rocm", "nccl")
"""The versions that can change a speed."""
_PLACEMENT = {"site", "partition", "constraint", "gpu_type", "gpus_per_node"}
_ENVIRONMENT = {"modules", "env", "setup", "launcher", "container", "srun_args"}
_STARTING = {"python", "torchrun_args", "bind", "physical_cores", "hostname_suffix"}
"""These are traits only where they are not at their default."""


def as_traits(values: Mapping[str, Any], prefix: str = "") -> Traits:
    """The settings that hold a value."""
    flat = flatten(values, prefix).items()
    return tuple((key, _text(value)) for key, value in flat if value is not None and value != [])


@lru_cache(maxsize=4096)
def displayed(traits: Traits, varied: tuple[str, ...] = ()) -> Traits:
    """The traits as a document may show them. Those that were `varied` are labels."""
    return tuple((key, shown(text, key, as_label=key in varied)) for key, text in traits)


def asked_traits(result: Result) -> Traits:
    """What the run was asked to do, with the settings that people know best first."""
    asked, run = result.asked, result.asked.run
    changes = [  # Only a label: the changed values are among the settings too.
        f"{key}={text}"
        for key, text in sorted(displayed(as_traits(asked.changes)))
        if key.startswith(("workload.", "batch.")) and key != "workload.writes"
    ]
    if run.scaling == "weak":
        batch = {"batch.per_device": run.micro_batch, "batch.grad_accum": run.grad_accum}
    else:
        # The micro-batch shrinks as the size grows; its cap is what stays the same.
        batch = {"batch.global": run.global_batch, "batch.per_device": asked.batch["per_device"]}
    if asked.workload.get("sbatch") and asked.batch == BatchSpec().model_dump(mode="json"):
        batch = {}  # A job script has a batch of its own, which its steps show.
    settings = {
        CHANGED: " ".join(changes) or None,
        **_workload(json.dumps(asked.workload, sort_keys=True), result.timing),
        **batch,
        "script checksum": asked.script_sha256 and asked.script_sha256[:12],
        "prepared": dict(sorted(asked.inputs.items())),
    }
    traits = dict(as_traits(settings))
    varied = {key.removeprefix("workload."): _text(value) for key, value in run.vary.items()}
    return (*traits.items(), *sorted(pair for pair in varied.items() if pair[0] not in traits))


def observed_traits(result: Result) -> Traits:
    """What the run found itself running on. A run may fail to record any of these."""
    facts = {
        "device name": result.observed.device_name,
        "observed precision": result.observed.dtype,
        "parameters": result.parameters,
        **{f"file {name}": digest[:24] for name, digest in result.observed.argument_files.items()},
    }
    return as_traits(facts | {name: result.versions.get(name) for name in _SOFTWARE})


def cluster_traits(campaign: Campaign, slurm: Slurm) -> Traits:
    """Where and in what environment the jobs ran, which results do not record."""
    keys = _ENVIRONMENT if campaign.manifest.local else _ENVIRONMENT | _PLACEMENT
    settings = slurm.model_dump(mode="json", include=keys) | {
        "env": dict(sorted(slurm.env.items()))
    }
    settings |= slurm.model_dump(mode="json", include=_STARTING, exclude_defaults=True)
    return as_traits({SMOKE: "test" if campaign.is_smoke else None, "slurm": settings})


def attempt_traits(campaign: Campaign, attempt: Attempt) -> Traits:
    """Those of one attempt, which a later spec or `resubmit --set` may have made its own."""
    try:
        slurm = attempt.job().slurm
    except InputError:  # Its record is lost.
        slurm = campaign.spec.slurm
    return cluster_traits(campaign, slurm)


@lru_cache(maxsize=256)
def _workload(stored_json: str, timing: str) -> dict[str, Any]:
    """A stored workload, with the defaults of the keys that were added since it was written."""
    stored, defaults = json.loads(stored_json), flatten(Workload().model_dump(mode="json"))
    try:
        filled = flatten(Workload.model_validate(stored, extra="ignore").model_dump(mode="json"))
    except (ValueError, InputError):  # A value that only a later release knows.
        filled = defaults
    workload = filled | flatten(stored) | {"timing": timing}
    workload.pop("writes", None)  # A permission, and the remedy for `protected-file`.
    if not any(workload[key] for key in PROGRAM_KEYS):
        return workload
    # A user's program does not use the default model or data set, so these are left out.
    defaults["timing"] = "recorder"
    return {key: value for key, value in workload.items() if value != defaults.get(key)}


def _text(value: object) -> str:
    if isinstance(value, list):
        return shlex.join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
