"""Refusing, from the spec alone, a workload that cannot run."""

import re
from operator import attrgetter
from pathlib import Path

from hpcbench.errors import SettingError
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.workload import Workload
from hpcbench.workloads.tasks import TASK_NAMES, task_class

_BEFORE_AMPERE = re.compile(
    r"(?<![a-z0-9])(?:tesla)?(k[248]0|m[46]0|p100|p40?|g?v100s?|t4|titan[ _-]?(?:v|xp?|rtx)"
    r"|gtx[ _-]?\d+|rtx[ _-]?20[678]0|quadro[ _-]rtx[ _-]?\d+|volta|pascal|turing)(?![0-9])"
)
_AMD_WITHOUT_TF32 = re.compile(r"(?<![a-z0-9])mi[ _-]?(?:[56]0|100|2[15]0x?)(?![0-9])")
_BUILT_IN_ONLY = ("lora", "compile", "activation_checkpointing", "evaluate")
"""hpcbench cannot apply these to a script, whose results they would then mislabel."""


def check_workload(workload: Workload, slurm: Slurm | None) -> None:
    """Raise `SettingError` for a workload, with its device resolved, that cannot run there."""
    if workload.script and not Path(workload.script).is_file():
        raise SettingError(
            "workload.script",
            f"{workload.script} is not a file; give its path from the spec's folder",
        )
    if workload.built_in:
        check_settings(workload)
        _check_engine(workload)
    elif key := next((key for key in _BUILT_IN_ONLY if getattr(workload, key)), None):
        raise SettingError(
            f"workload.{key}", "does not reach your own program; remove it, and use workload.args"
        )
    _check_device(workload, slurm)


def check_settings(workload: Workload) -> None:
    """Refuse settings of a built-in task that contradict each other on any device."""
    data, task = workload.data, task_class(workload.task)
    for name in TASK_NAMES:
        for key in task_class(name).own_keys:
            if key not in task.own_keys and attrgetter(key)(workload):
                raise SettingError(f"workload.{key}", f"applies only with workload.task: {name}")
    if data.layout == "packed" and (not task.predicts_next_token or data.tokenize == "loader"):
        raise SettingError(
            "workload.data.layout",
            "only causal-lm text that is tokenized beforehand can be packed; use padded or dynamic",
        )
    if data.tokenize == "loader" and data.source == "synthetic":
        raise SettingError(
            "workload.data.tokenize", "synthetic data has no text to tokenize; give data.source"
        )
    if task.predicts_next_token and workload.seq_len < 2:
        raise SettingError("workload.seq_len", "one token leaves nothing to predict; use 2 or more")


def _check_engine(workload: Workload) -> None:
    if workload.engine == "trainer":
        cpu, sharded = workload.device == "cpu", workload.parallel != "ddp"
        if cpu and workload.precision == "fp16":
            raise SettingError(
                "workload.precision",
                "on a CPU, Trainer runs fp32 when asked for fp16; use bf16, fp32 or engine: loop",
            )
        if sharded and (cpu or workload.mode == "inference"):
            raise SettingError(
                "workload.parallel", "Trainer shards only for training on GPUs; use engine: loop"
            )
    if workload.mode == "inference" and workload.activation_checkpointing:
        raise SettingError(
            "workload.activation_checkpointing", "inference keeps no activations; remove it"
        )


def _check_device(workload: Workload, slurm: Slurm | None) -> None:
    device, precision = workload.device, workload.precision
    if device == "mps" and slurm:
        raise SettingError("workload.device", "mps runs only on a Mac, with --local; use cuda")
    if device == "mps" and workload.parallel != "ddp":
        raise SettingError("workload.parallel", "FSDP does not run on mps; use ddp")
    if precision == "tf32" and device != "cuda":
        raise SettingError("workload.precision", f"tf32 needs a GPU, not {device}; use fp32")
    if device != "cuda" or not slurm:
        return
    for name in filter(None, (slurm.gpu_type, slurm.gpu_name)):
        old = precision in ("bf16", "tf32") and _BEFORE_AMPERE.search(name.lower())
        if old or (precision == "tf32" and _AMD_WITHOUT_TF32.search(name.lower())):
            raise SettingError(
                "workload.precision",
                f"the site's GPU, {name}, has no {precision}; use fp16 or fp32",
            )
