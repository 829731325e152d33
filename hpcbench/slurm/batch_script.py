"""The batch script and the srun line of an array, as pure functions of the plan."""

import math
import shlex
import sys
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from hpcbench.slurm.planning import Array
from hpcbench.spec.request import GPU_OPTIONS
from hpcbench.spec.slurm import Slurm
from hpcbench.store.job import Resources
from hpcbench.units import format_memory

_SUBMITITS_OWN = ("ntasks-per-node", "cpus-per-task")


def parameters(array: Array, name: str) -> dict[str, Any]:
    """The arguments of submitit's `update_parameters`."""
    slurm, shape = array.slurm, array.resources
    options: dict[str, Any] = {
        key: value for key, value in slurm.options.items() if value is not False
    }
    size = _size_options(array)
    tasks = {key.replace("-", "_"): size.pop(key, None) for key in _SUBMITITS_OWN}
    own = {"exclude": _joined(*shape.exclude)} | size
    for key, value in (own | _memory_option(slurm, shape)).items():
        abbreviations = [name for name in options if key.startswith(name) and name != "gpus"]
        given = [options.pop(name) for name in abbreviations]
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
        **{key: int(value) for key, value in tasks.items() if value},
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


def srun_command(
    slurm: Slurm, shape: Resources, *, shared: bool, task_per_rank: bool = False
) -> list[str]:
    """srun for one attempt. In an allocation that is `shared`, it takes only its own GPUs."""
    tasks = shape.gpus_per_node if task_per_rank else 1
    chooses_cores = slurm.bind == "gpu" and not task_per_rank
    gpus = _gpu_option(slurm, shape) if shared else {}
    return [
        "srun",
        f"--nodes={shape.nodes}",
        f"--ntasks={shape.nodes * tasks}",
        f"--ntasks-per-node={tasks}",
        # Some releases of SLURM do not pass the count on from sbatch. To bind ranks, the node's
        # launcher chooses among all of the job's cores.
        "--cpu-bind=none" if chooses_cores else f"--cpus-per-task={shape.cpus_per_node // tasks}",
        *(f"--{key}={value}" for key, value in gpus.items()),
        "--kill-on-bad-exit=1",
        # Otherwise sbatch's --export=NONE would keep the set-up's variables from the ranks.
        "--export=ALL",
        *slurm.srun_args,
    ]


def _size_options(array: Array) -> dict[str, str]:
    """Tasks, CPUs and GPUs. A job script must find the variables of its own options."""
    slurm, shape = array.slurm, array.resources
    request = slurm.request
    if request is None:
        by_srun = all(job.workload.launch == "srun" for job in array.jobs)
        tasks = shape.gpus_per_node if by_srun else 1
        cpus = math.ceil(shape.cpus_per_node / tasks)
        options = {"ntasks-per-node": str(tasks), "cpus-per-task": str(cpus)}
        return options | _gpu_option(slurm, shape)
    size = request.at(shape.nodes, shape.gpus_per_node, shape.cpus_per_node)
    options = request.spelled(size, slurm.gpu_type)
    if slurm.gpu_request == "none":
        options = {key: value for key, value in options.items() if key not in GPU_OPTIONS}
    elif not options.keys() & set(GPU_OPTIONS):
        options |= _gpu_option(slurm, shape)
    if "mem" in request.options and shape.memory_mb is None and slurm.memory_request != "none":
        options["mem"] = "0"
    return options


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
    workload, shared = first[0].workload, len(first) > 1
    by_srun = workload.launch == "srun"
    srun = srun_command(slurm, first[0].resources, shared=shared, task_per_rank=by_srun)
    program = "torchrun" if workload.launch == "torchrun" else "the program"
    text = Template(template).substitute(
        setup="\n".join([f"cd {shlex.quote(str(Path(first[0].workdir).absolute()))}", *lines]),
        program="the command" if workload.command else program,
        srun=" ".join(shlex.join(srun).split()),
    )
    lines = text.rstrip("\n").split("\n")
    if workload.sbatch:
        lines[-2:] = ["# On its first node, the job runs the campaign's copy of your job script."]
    return lines
