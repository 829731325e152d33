"""The batch script and the srun line of an array, as pure functions of the plan."""

import math
import shlex
import sys
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from hpcbench.slurm.planning import Array
from hpcbench.spec.slurm import Slurm
from hpcbench.store.job import Resources
from hpcbench.units import format_memory


def parameters(array: Array, name: str) -> dict[str, Any]:
    """The arguments of submitit's `update_parameters`."""
    slurm, shape = array.slurm, array.resources
    options: dict[str, Any] = {
        key: value for key, value in slurm.options.items() if value is not False
    }
    own = {"exclude": _joined(*shape.exclude)} | _gpu_option(slurm, shape)
    for key, value in (own | _memory_option(slurm, shape)).items():
        given = [options.pop(name) for name in list(options) if key.startswith(name)]
        options[key] = _joined(value, *given)
    if slurm.counts_cores and not (slurm.option("hint") or slurm.option("threads-per-core")):
        options["hint"] = "nomultithread"
    options["clusters"] = slurm.cluster
    # Held until its id is on record. A requeued job would be an attempt that nobody recorded.
    options |= {"hold": True, "no-requeue": True}
    return {
        "job_name": name,
        **{
            key: _escaped(getattr(slurm, key))
            for key in ("account", "partition", "qos", "constraint")
        },
        "time": shape.time_s // 60,
        "nodes": shape.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": shape.cpus_per_node,
        "array_parallelism": slurm.max_parallel or len(array.elements),
        "wckey": None,
        # By default submitit signals a job 90 s before its limit, which ends it.
        "signal_delay_s": 0,
        "stderr_to_stdout": True,
        # The job calls srun itself, once it has a port, and for each attempt that it holds.
        "use_srun": False,
        "setup": _setup(array),
        "additional_parameters": {k: _escaped(v) for k, v in options.items() if v is not None},
    }


def script(array: Array, name: str, folder: Path) -> str:
    """The text that submitit gives sbatch for this array."""
    # submitit has no public way to show a script without submitting it; a test compares the two.
    from submitit.slurm.slurm import _make_sbatch_string

    count = len(array.elements)
    return _make_sbatch_string(
        command=f"{shlex.quote(sys.executable)} -u -m submitit.core._submit "
        + shlex.quote(str(folder)),
        folder=folder,
        map_count=count if count > 1 else None,
        **parameters(array, name),
    )


def srun_command(slurm: Slurm, shape: Resources, *, shared: bool) -> list[str]:
    """srun for one attempt. In an allocation that is `shared`, it takes only its own GPUs."""
    gpus = _gpu_option(slurm, shape) if shared else {}
    return [
        "srun",
        f"--nodes={shape.nodes}",
        f"--ntasks={shape.nodes}",
        "--ntasks-per-node=1",
        # Some releases of SLURM do not pass the count on from sbatch. To bind ranks, the node's
        # launcher chooses among all of the job's cores.
        "--cpu-bind=none" if slurm.bind == "gpu" else f"--cpus-per-task={shape.cpus_per_node}",
        *(f"--{key}={value}" for key, value in gpus.items()),
        "--kill-on-bad-exit=1",
        # Otherwise sbatch's --export=NONE would keep the set-up's variables from the ranks.
        "--export=ALL",
        *slurm.srun_args,
    ]


def _gpu_option(slurm: Slurm, shape: Resources) -> dict[str, str]:
    amount = (f"{slurm.gpu_type}:" if slurm.gpu_type else "") + str(shape.gpus_per_node)
    if slurm.gpu_request == "none":
        return {}
    return {"gres": f"gpu:{amount}"} if slurm.gpu_request == "gres" else {"gpus-per-node": amount}


def _memory_option(slurm: Slurm, shape: Resources) -> dict[str, str]:
    if shape.memory_mb is None or slurm.memory_request == "none":
        return {}
    shares = {"mem": 1, "mem-per-cpu": shape.cpus_per_node, "mem-per-gpu": shape.gpus_per_node}
    each = math.ceil(shape.memory_mb / shares[slurm.memory_request])
    return {slurm.memory_request: format_memory(each)}


def _escaped(value: object) -> object:
    """On an #SBATCH line a backslash escapes the next character, even inside quotes."""
    return value.replace("\\", "\\\\") if isinstance(value, str) else value


def _joined(*values: object) -> str | None:
    return ",".join(str(value) for value in values if value) or None


def _setup(array: Array) -> list[str]:
    slurm, first = array.slurm, array.elements[0]
    lines = [f"module load {shlex.join(module.split())}" for module in slurm.modules]
    if lines:
        lines[:0] = [
            "type module >/dev/null 2>&1 || { set +e; source /etc/profile; set -e; }",
            *(f"module use {shlex.quote(folder)}" for folder in slurm.module_paths),
        ]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in slurm.env.items()]
    for name in slurm.local_caches:
        lines.append(f'export {name}="${{{name}:-/tmp/hpcbench-cache-$UID-$SLURM_JOB_ID}}"')
    lines += slurm.setup
    template = files("hpcbench.slurm_templates").joinpath("setup.sh").read_text(encoding="utf-8")
    srun = srun_command(slurm, first[0].resources, shared=len(first) > 1)
    text = Template(template).substitute(
        setup="\n".join([f"cd {shlex.quote(str(Path(first[0].workdir).absolute()))}", *lines]),
        program="the command" if first[0].workload.command else "torchrun",
        srun=" ".join(shlex.join(srun).split()),
    )
    return text.rstrip("\n").split("\n")
