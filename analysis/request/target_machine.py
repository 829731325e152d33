"""The machine that a proposal asks for, and what a job holds and is charged there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpcbench.analysis.measurements import CPU_RANKS, GPUS
from hpcbench.analysis.request.proposal_file import Experiment, ProposalFile
from hpcbench.analysis.series import Series
from hpcbench.errors import SettingError
from hpcbench.nested import flatten
from hpcbench.spec import Spec
from hpcbench.spec.document import SpecDocument
from hpcbench.spec.loading import resolve
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.validation import changed
from hpcbench.text import counted

_GPU_UNITS = (GPUS, "devices")
_NO_NODE_SIZE = "needs the size of a node; set slurm.gpus_per_node or slurm.site"


@dataclass(frozen=True, slots=True)
class JobShape:
    """What one job holds. What cannot be known is None."""

    gpus: int | None
    nodes: int | None
    cores: float | None
    charge: float | None
    """An hour's, in the site's unit."""


@dataclass(frozen=True)
class TargetMachine:
    """The `slurm` section that the request is for."""

    slurm: Slurm
    per_node: int | None
    """GPUs in a node, unless nothing says."""

    @property
    def limit_hours(self) -> float:
        return self.slurm.max_time.total_seconds() / 3600 if self.slurm.max_time else math.inf

    @property
    def billing_cluster(self) -> Slurm | None:
        return self.slurm if self.per_node else None

    def of_gpus(self, gpus: int, cores: float | None = None) -> JobShape:
        """Without `cores`, a job is taken to have its GPUs' share of a node."""
        slurm, per_node = self.slurm, self.per_node
        if per_node is None and slurm.whole_nodes:
            raise SettingError("slurm.billing", f"billing by whole nodes {_NO_NODE_SIZE}")
        if cores is None and per_node and slurm.cpus_per_node:
            cores = gpus * slurm.cpus_per_node / per_node
        nodes = math.ceil(gpus / per_node) if per_node else None
        return JobShape(gpus, nodes, cores, slurm.charge(gpus, (cores or 0) / gpus, 1))

    def of_nodes(self, nodes: int, cores: float | None = None) -> JobShape:
        if self.per_node:
            return self.of_gpus(nodes * self.per_node, cores)
        per_node = self.slurm.cpus_per_node
        return JobShape(None, nodes, cores or (per_node and nodes * per_node), None)

    def of_size(self, unit: str, size: int, nodes: int | None, cores: int | None) -> JobShape:
        """A job of `size`, counted in a series' `unit`, which had these `nodes` and `cores`."""
        if unit in _GPU_UNITS:
            shape = self.of_gpus(size, cores)
            return JobShape(size, shape.nodes or nodes, shape.cores, shape.charge)
        if unit == "nodes":
            return self.of_nodes(size, cores)
        cores = cores or size
        if unit == CPU_RANKS and self.per_node:
            nodes = math.ceil(size / self.per_node)
        elif self.slurm.cpus_per_node:
            nodes = math.ceil(cores / self.slurm.cpus_per_node)
        return JobShape(None, nodes, cores, None)

    def size_asked(self, experiment: Experiment, series: Series) -> int | None:
        """The experiment's `gpus`, `nodes` or `size`, in the series' own unit."""
        unit, gpus, nodes = series.setup.unit, experiment.gpus, experiment.nodes
        if gpus is None and nodes is None:
            return experiment.size
        key = "gpus" if gpus else "nodes"
        if unit not in (*_GPU_UNITS, CPU_RANKS, "nodes"):
            raise SettingError(key, f"{series.name} counts {unit}; give their number as `size`")
        if (unit == "nodes") == (key == "nodes"):
            return gpus or nodes
        if self.per_node is None:
            raise SettingError(key, f"{series.name} counts {unit}, so this {_NO_NODE_SIZE}")
        if gpus and gpus % self.per_node:
            full = f"nodes of {counted(self.per_node, 'GPU')}"
            raise SettingError(key, f"{series.name} counts whole {full}, which {gpus} do not fill")
        return gpus // self.per_node if gpus else (nodes or 0) * self.per_node


def target_machine(file: ProposalFile, benchmarks: Sequence[Series]) -> TargetMachine:
    """The file's site, or else the campaigns' own cluster under the keys that the file sets."""
    given = file.settings.slurm
    campaigns = (series.baseline.measurements[0].campaign for series in benchmarks)
    specs = [each.spec for each in campaigns if each and not each.manifest.local]
    if "site" in given or not specs:
        document = SpecDocument({"name": "proposal", "slurm": given}, dict(file.places))
        slurm = resolve(document, file.path, SpecDocument({})).slurm
        if "gpus_per_node" in slurm.model_fields_set or (specs and slurm.site == "generic"):
            per_node = slurm.gpus_per_node if "gpus_per_node" in slurm.model_fields_set else None
            per_node = per_node or specs[0].slurm.gpus_per_node
            return TargetMachine(slurm.model_copy(update={"gpus_per_node": per_node}), per_node)
        return TargetMachine(slurm, None)
    first, *others = (
        changed(Spec(slurm=spec.slurm), flatten(given, "slurm."), file.places).slurm
        for spec in specs
    )
    for key in ("gpus_per_node", "max_time", "billing"):
        if any(getattr(other, key) != getattr(first, key) for other in others):
            problem = f"the campaigns differ in slurm.{key}; set it, or slurm.site, here"
            raise SettingError("slurm", problem)
    return TargetMachine(first, first.gpus_per_node)
