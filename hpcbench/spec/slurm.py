"""The spec's `slurm` section. A site file holds defaults for the same keys."""

import math
import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from hpcbench.errors import SettingError
from hpcbench.spec.billing import Billing as Billing
from hpcbench.spec.request import Request
from hpcbench.spec.values import (
    BOOLEANS,
    AnyCase,
    Count,
    Duration,
    Line,
    Mebibytes,
    Section,
    Several,
)
from hpcbench.spec.workload import Words

_SET_ELSEWHERE = {
    **{name: f"slurm.{name}" for name in ("account", "partition", "qos", "constraint", "time")},
    **dict.fromkeys(("cluster", "clusters"), "slurm.cluster"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "slurm.mem or slurm.mem_per_gpu"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), "slurm.gpu_request"),
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"), "grid.gpus"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "grid.cpus_per_gpu"),
    **dict.fromkeys(
        ("array", "hold", "job-name", "output", "error", "open-mode", "requeue", "no-requeue",
         "wait", "wrap", "test-only", "parsable"),
        "hpcbench, which needs it to keep track of the job",
    ),
}  # fmt: skip
_TORCHRUN_OWN = (
    r"--(nnodes|nproc|node.rank|master|rdzv|standalone|max.restarts|no.python|run.path|module)|-m$"
)


def by_long_name(options: Any) -> Any:
    """sbatch options as a mapping without dashes, also from `--exclusive --mail-type=FAIL`."""
    if isinstance(options, str):
        options = re.split(r"\s+(?=--)", options.strip())
    if isinstance(options, list) and all(isinstance(word, str) for word in options):
        parts = (re.split(r"=|\s+", word, maxsplit=1) for word in options)
        options = {name: value[0].strip("'\"") if value else True for name, *value in parts}
    if not isinstance(options, dict):
        return options
    return {str(key).lstrip("-").replace("_", "-"): value for key, value in options.items()}


class Container(Section):
    """Run each node's processes inside an image."""

    image: Line
    """An image file, or a name that the runtime knows."""
    runtime: Annotated[Literal["apptainer", "singularity", "pyxis"], AnyCase] = "apptainer"
    """`pyxis` is Enroot through srun's `--container-image`."""
    mounts: Several[Line] = ()
    """Further folders, as `path` or `host:container`. The campaign and cache are always mounted."""
    args: Words = ()
    """Further arguments for the runtime."""
    gpu_libraries: Annotated[Literal["auto", "nv", "rocm", "none"], AnyCase] = "auto"
    """Apptainer's flag for the host's GPU libraries. `auto` is `rocm` if `slurm.gpu_name` is an
    AMD GPU, and otherwise `nv`."""


class Slurm(Section):
    """What to ask of the cluster, and what is known about it."""

    site: Line = "generic"
    """A shipped site's name, or the path of your own site file."""
    cluster: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The cluster to submit to, where one login node serves several: sbatch's `--clusters`."""
    account: Line | None = None
    """The account to charge."""
    partition: Line | None = None
    """The partition."""
    qos: Line | None = None
    """The quality of service."""
    constraint: Line | None = None
    """Node features to ask for."""
    time: Duration = timedelta(minutes=20)
    """The time limit of each run: `30m`, `1:00:00` or any form that SLURM takes."""
    mem: Mebibytes | None = None
    """Host memory per node, such as `64G`. By default SLURM decides."""
    mem_per_gpu: Mebibytes | None = None
    """Host memory per GPU, used when `mem` is not given."""
    physical_cores: bool = False
    """Whether `grid.cpus_per_gpu` and `cpus_per_node` count physical cores, not hyperthreads."""
    pack: bool = False
    """Run each repeat's points one after another in a single job."""
    max_parallel: Count | None = None
    """The most elements of one array that run at once."""
    max_attempts: Count = 3
    """`--wait` stops retrying a run after this many attempts."""
    options: dict[str, bool | Line] = Field(default_factory=dict)
    """Any other sbatch options, by long name: `{exclusive: true, mail-type: FAIL}`."""
    srun_args: Words = ()
    """Further arguments for srun."""
    module_paths: Several[Line] = ()
    """Folders to `module use` before loading `modules`."""
    modules: Several[Line] = ()
    """Modules to load in the job, in order."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for the job. A value is taken literally, unless it starts like a
    path, with `~/` or `$NAME/`."""
    local_caches: Several[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]] = ()
    """Variables that name a library's cache. Those that are not set point to a folder of the job's
    own in each node's `/tmp`."""
    setup: Several[str] = ()
    """Shell lines to run at the start of the job, after the modules."""
    python: Line | None = None
    """The Python that runs the ranks. By default hpcbench's own, or `python` in a container."""
    launcher: Words = ()
    """A wrapper for each node's torchrun or command, such as `numactl --interleave=all`."""
    torchrun_args: Words = ()
    """Further arguments for torchrun, such as `--numa-binding=node`."""
    bind: Annotated[Literal["auto", "gpu", "none"], AnyCase] = "auto"
    """`auto` keeps a node's ranks to the cores asked for, which they share. `gpu` gives each rank
    its own, nearest its GPU. `none` leaves them all that SLURM allows."""
    container: Container | None = None
    """The image to run in."""
    gpus_per_node: Count = 4
    """GPUs in a node, and so the most ranks that share one."""
    cpus_per_node: Count | None = None
    """CPUs that a job can have on a node."""
    mem_per_node: Mebibytes | None = None
    """Host memory that a job can have on a node."""
    gpu_name: Line | None = None
    """The GPU's model, for checks before submitting."""
    gpu_memory: Mebibytes | None = None
    """Memory of one GPU, for checks before submitting."""
    machine: Line | None = None
    """The cluster's name, for reports: `Leonardo Booster at CINECA`."""
    interconnect: Line | None = None
    """The network between nodes, for reports: `InfiniBand HDR`."""
    interconnect_gbit_per_s: Annotated[float, Field(gt=0)] | None = None
    """Its rate in one direction, over all of a node's ports. A run that gets under a fifth of it
    is marked `slow-network`."""
    gpu_request: Annotated[Literal["gres", "gpus-per-node", "none"], AnyCase] = "gres"
    """The sbatch option that asks for GPUs."""
    request: Request | None = None
    """With `workload.sbatch`, the script's own size. Its options replace `gpu_request`."""
    gpu_type: Line | None = None
    """The type to name in that request, as in `--gres=gpu:a100:4`."""
    memory_request: Annotated[Literal["mem", "mem-per-cpu", "mem-per-gpu", "none"], AnyCase] = "mem"
    """The sbatch option that asks for memory; `none` where the site refuses them all."""
    max_time: Duration | None = None
    """The longest time limit allowed. The cluster's own limits apply too."""
    max_nodes: Count | None = None
    """The most nodes that one job may have."""
    needs_account: bool = False
    """Whether the site refuses a job that names no account."""
    hostname_suffix: Annotated[str, Field(pattern=r"^[\w.-]*$")] = ""
    """Added to a node's name to reach it over the fast network."""
    shared_paths: Several[Line] = ()
    """Folders that look node-local, such as `/tmp`, but that every node shares."""
    billing: Billing = Field(default_factory=Billing)
    """How the site charges."""

    def option(self, name: str) -> bool | str | None:
        """The value of an sbatch option in `options`, under its full name or a beginning of it."""
        return next((value for key, value in self.options.items() if name.startswith(key)), None)

    @property
    def counts_cores(self) -> bool:
        """Whether jobs ask for one CPU per physical core, by `physical_cores` or an option."""
        if (hint := self.option("hint")) or self.option("threads-per-core"):
            return hint == "nomultithread" or self.option("threads-per-core") == "1"
        return self.physical_cores

    @property
    def whole_nodes(self) -> bool:
        """Whether a job pays for every GPU of its nodes, by the site's rule or by `--exclusive`."""
        return self.billing.whole_nodes or self.option("exclusive") in (True, "topo")

    def held_gpus(self, gpus: int) -> int:
        """The GPUs that a job of `gpus` keeps from other jobs, which the budget counts."""
        node = self.billing.gpus_per_node or self.gpus_per_node
        return math.ceil(gpus / self.gpus_per_node) * node if self.whole_nodes else gpus

    def charge(self, gpus: int, cpus_per_gpu: float, hours: float) -> float:
        """What a job costs in `billing.unit`."""
        charged: float = self.held_gpus(gpus)
        if self.cpus_per_node and self.billing.charges_extra_cores:
            share = self.cpus_per_node / (self.billing.gpus_per_node or self.gpus_per_node)
            charged = max(charged, gpus * cpus_per_gpu / share)
        return charged * hours * self.billing.per_gpu_hour

    @field_validator("max_time", "max_nodes", mode="before")
    @classmethod
    def _may_be_unlimited(cls, given: Any) -> Any:
        return None if str(given).lower() in ("unlimited", "infinite") else given

    @field_validator("modules")
    @classmethod
    def _one_module_each(cls, modules: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(" ".join(modules).replace(",", " ").split())

    @field_validator("options", mode="before")
    @classmethod
    def _checked_options(cls, given: Any, info: ValidationInfo) -> Any:
        options = by_long_name(given)
        for name, value in options.items() if isinstance(options, dict) else ():
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise SettingError(
                    f"slurm.options.{name}", "use the option's long name, as in `mail-type: FAIL`"
                )
            if name in _SET_ELSEWHERE:
                raise SettingError(f"slurm.options.{name}", f"is set by {_SET_ELSEWHERE[name]}")
            # sbatch takes any beginning of a name. A stored spec, read from JSON, may hold one.
            meant = next((each for each in _SET_ELSEWHERE if each.startswith(name)), None)
            if meant and info.mode != "json":
                problem = f"sbatch reads it as --{meant}, which is set by {_SET_ELSEWHERE[meant]}"
                raise SettingError(f"slurm.options.{name}", problem)
            if name != "kill-on-invalid-dep":  # the one option that takes `yes` or `no` itself
                options[name] = BOOLEANS.get(str(value).lower(), value)
        return options

    @field_validator("torchrun_args")
    @classmethod
    def _checked_torchrun_args(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        if own := next((word for word in words if re.match(_TORCHRUN_OWN, word)), None):
            raise SettingError("slurm.torchrun_args", f"{own} is set by hpcbench")
        return words

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise SettingError(f"slurm.env.{name}", "is not a valid name for a variable")
        gres = str(self.option("gres") or "")
        if self.gpu_request != "none" and re.search(r"(^|,)(gres[/:])?gpu\b", gres):
            raise SettingError(
                "slurm.options.gres", "GPUs are set by grid.gpus; name a type in slurm.gpu_type"
            )
        # A site's file may come to refuse them after a spec was written, which `plan` warns of.
        if (
            self.site == "generic"
            and self.memory_request == "none"
            and (self.mem or self.mem_per_gpu)
        ):
            raise SettingError(
                "slurm.mem" if self.mem else "slurm.mem_per_gpu",
                "this site takes no memory request; remove it, or change slurm.memory_request",
            )
        return self
