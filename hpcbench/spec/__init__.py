"""The spec: one frozen, validated description of a campaign."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr, field_validator, model_validator

from hpcbench.errors import InputError, SettingError
from hpcbench.files import user_path
from hpcbench.spec.measure import Measure
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.values import AnyCase, Axis, Count, Line, Section, Several, Sizes
from hpcbench.spec.workload import Workload

Scaling = Literal["weak", "strong"]


class BatchSpec(Section):
    """How many samples make a step."""

    per_device: Count = 8
    """Samples per rank in one forward pass. In strong scaling, the upper limit of that."""
    grad_accum: Count = 1
    """Forward and backward passes per optimizer step, in weak scaling."""
    global_: Count | None = Field(default=None, alias="global")
    """Samples per step in strong scaling. By default, the weak batch at the largest size."""


class Grid(Section):
    """The points to measure."""

    gpus: Sizes = (1,)
    """Numbers of ranks."""
    nodes: Sizes | None = None
    """Numbers of whole nodes, each with `slurm.gpus_per_node` ranks. They join `gpus`."""
    cpus_per_gpu: Sizes = (4,)
    """Cores allocated to each rank."""
    scaling: Axis[Annotated[Scaling, AnyCase]] = ("weak",)
    """`weak` keeps the batch per rank; `strong` keeps the global batch."""
    repeats: Count = 1
    """Separate jobs per point. Intervals need at least 2."""
    vary: dict[str, Several[JsonValue]] = Field(default_factory=dict)
    """Further axes: any `workload`, `batch` or `measure` key, with its values."""


class BudgetSpec(Section):
    """Limits on what the campaign may cost."""

    max_gpu_hours: Annotated[float, Field(gt=0)] | None = None
    """Nothing is submitted that could take the campaign past this many GPU-hours. Where jobs
    hold whole nodes, their idle GPUs count too."""


class Spec(Section):
    """A benchmark campaign."""

    name: Line = "bench"
    """The campaign's name, and its folder's under `runs/`. In a file, the default is the file's
    name."""
    workload: Workload = Field(default_factory=Workload)
    batch: BatchSpec = Field(default_factory=BatchSpec)
    grid: Grid = Field(default_factory=Grid)
    measure: Measure = Field(default_factory=Measure)
    slurm: Slurm = Field(default_factory=Slurm)
    budget: BudgetSpec = Field(default_factory=BudgetSpec)
    tune: dict[str, Several[JsonValue]] = Field(default_factory=dict)
    """For `hpcbench tune`: the `workload` keys to try besides the micro-batch, with values."""
    cache: Line | None = None
    """Where prepared models and data go; compute nodes must see it. By default
    `$HPCBENCH_CACHE`, or else `~/.cache/hpcbench`."""

    _places: Mapping[str, str] = PrivateAttr(default_factory=dict)
    """Where each dotted key was written; the empty key names the file."""

    @field_validator("name")
    @classmethod
    def _fits_a_folder(cls, name: str) -> str:
        if "/" in name or name in (".", "..") or len(name.encode()) > 200:
            raise ValueError("must work as a folder's name: no slash, at most 200 bytes")
        return name

    @model_validator(mode="after")
    def _count_nodes_as_gpus(self) -> Self:
        grid = self.grid
        if grid.nodes:
            sizes = {count * self.slurm.gpus_per_node for count in grid.nodes}
            sizes.update(grid.gpus if "gpus" in grid.model_fields_set else ())
            others = grid.model_dump(exclude_unset=True, exclude={"nodes"})
            vars(self)["grid"] = Grid.model_validate(others | {"gpus": sorted(sizes)})
        return self

    @property
    def cache_folder(self) -> Path:
        """The absolute path of the cache, with its default filled in."""
        chosen = self.cache or os.environ.get("HPCBENCH_CACHE") or "~/.cache/hpcbench"
        return user_path(chosen).absolute()

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give a `SettingError` raised inside the file and line of its key."""
        try:
            yield
        except SettingError as error:
            raise InputError(locate(self._places, error)) from None


def locate(places: Mapping[str, str], error: SettingError) -> str:
    """The error's message, after the file and line of its key or of the section around it."""
    key = error.key
    while key and key not in places:
        key = key.rpartition(".")[0]
    return f"{places[key]}: {error}" if key in places else str(error)
