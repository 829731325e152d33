"""The machine that a proposal asks for, and the size that an experiment asks for on it."""

from collections.abc import Sequence

from hpcbench.analysis.machine import CPU_RANKS, GPU_UNITS, NEEDS_NODE_SIZE, Machine
from hpcbench.analysis.request.proposal_file import Experiment, ProposalFile
from hpcbench.analysis.series import Series
from hpcbench.errors import SettingError
from hpcbench.nested import flatten
from hpcbench.spec import Spec
from hpcbench.spec.document import SpecDocument
from hpcbench.spec.loading import resolve
from hpcbench.spec.validation import changed
from hpcbench.text import counted


def target_machine(file: ProposalFile, benchmarks: Sequence[Series]) -> Machine:
    """The file's site, or else the campaigns' own cluster under the keys that the file sets."""
    given = file.settings.slurm
    clusters = [series.machine for series in benchmarks if series.machine.is_cluster]
    if "site" in given or not clusters:
        return _from_file(file, clusters)
    overrides = flatten(given, "slurm.")
    first, *others = (
        changed(Spec(slurm=cluster.slurm), overrides, file.places).slurm for cluster in clusters
    )
    for key in ("gpus_per_node", "max_time", "billing"):
        if any(getattr(other, key) != getattr(first, key) for other in others):
            problem = f"the campaigns differ in slurm.{key}; set it, or slurm.site, here"
            raise SettingError("slurm", problem)
    return Machine.cluster(first)


def _from_file(file: ProposalFile, clusters: Sequence[Machine]) -> Machine:
    document = SpecDocument({"name": "proposal", "slurm": file.settings.slurm}, dict(file.places))
    slurm = resolve(document, file.path, SpecDocument({})).slurm
    if "gpus_per_node" in slurm.model_fields_set:
        return Machine.cluster(slurm)
    if clusters and slurm.site == "generic":
        return Machine.cluster(
            slurm.model_copy(update={"gpus_per_node": clusters[0].gpus_per_node})
        )
    return Machine(slurm)


def size_asked(experiment: Experiment, series: Series, machine: Machine) -> int | None:
    """The experiment's `gpus`, `nodes` or `size`, in the series' own unit."""
    unit, per_node = series.setup.unit, machine.gpus_per_node
    count = experiment.gpus or experiment.nodes
    if count is None:
        return experiment.size
    key = "gpus" if experiment.gpus else "nodes"
    if unit not in (*GPU_UNITS, CPU_RANKS, "nodes"):
        raise SettingError(key, f"{series.name} counts {unit}; give their number as `size`")
    if (unit == "nodes") == (key == "nodes"):
        return count
    if per_node is None:
        raise SettingError(key, f"{series.name} counts {unit}, so this {NEEDS_NODE_SIZE}")
    if key == "nodes":
        return count * per_node
    if count % per_node:
        full = f"nodes of {counted(per_node, 'GPU')}"
        raise SettingError(key, f"{series.name} counts whole {full}, which {count} do not fill")
    return count // per_node
