"""The machine of a request and the benchmarks behind it, as a reviewer wants them described."""

from collections.abc import Iterable, Sequence

from hpcbench.analysis.caveats import of_windows
from hpcbench.analysis.measurements import CPU_RANKS, distinct_values
from hpcbench.analysis.reporting import describing, wording
from hpcbench.analysis.request.costing import ExperimentCost, Proposal
from hpcbench.analysis.series import Series
from hpcbench.text import capital, counted, listing, one_line

_SOFTWARE = ("torch", "transformers", "cuda", "rocm", "nccl")
_ALREADY_SAID = ("model ", "precision ", "seq_len ", "batch.per_device ", "parallel ")


def machine_facts(proposal: Proposal) -> list[tuple[str, str]]:
    machine, used = proposal.machine, list(proposal.benchmarks)
    seen = distinct_values(each.environment for series in used for each in series.measurements)
    places = dict.fromkeys(series.machine.name for series in used if series.machine.name)
    software = [
        f"{name} {listing(seen[f'software.{name}'], 2)}"
        for name in _SOFTWARE
        if f"software.{name}" in seen
    ]
    devices = listing(seen.get("hardware.device name", []), 3)
    observed = listing(seen.get("hardware.network", []), 2)
    network = _joined("; ", [machine.interconnect, observed and f"the benchmark used {observed}"])
    is_synthetic = any(("data.source", "synthetic") in series.setup.traits for series in used)
    timing = [
        *dict.fromkeys(series.setup.method.summary for series in used),
        *of_windows(used),
        "The data was synthetic." if is_synthetic else None,
    ]
    facts = {
        "Machine": _joined(", with ", [machine.name, _node(proposal)]) or "Not stated",
        "Interconnect": capital(network) or "Not stated",
        "Measured on": _joined("; ", [listing(places, 2), devices, ", ".join(software)]),
        "Timing": _joined(" ", timing),
    }
    return [(key, text) for key, text in facts.items() if text]


def _node(proposal: Proposal) -> str | None:
    machine, used = proposal.machine, proposal.benchmarks
    parts = [counted(machine.cpus_per_node, "core")] if machine.cpus_per_node else []
    if machine.gpus_per_node and not (
        used and all(series.setup.unit == CPU_RANKS for series in used)
    ):
        parts.insert(0, counted(machine.gpus_per_node, _joined(" ", [machine.gpu_name, "GPU"])))
    return f"{listing(parts)} a node" if parts else None


def workload(series: Series, rows: Sequence[ExperimentCost]) -> str:
    """The code, model, precision, batch and sequence length of a benchmark."""
    scaling, has_batch = series.setup.scaling, series.baseline.metrics.global_batch
    qualifiers = [q for q in series.qualifiers if not (has_batch and q.startswith(_ALREADY_SAID))]
    facts = [
        describing.code_with_commit(series, code_of(rows[0])),
        rows[0].experiment.model or describing.model(series),
        *describing.settings(series),
        scaling and f"{scaling} scaling",
        *(wording.plain_label(series, each) for each in qualifiers),
    ]
    return one_line(_joined(", ", dict.fromkeys(facts)), 260)


def code_of(row: ExperimentCost) -> str | None:
    return row.experiment.code or (describing.code(row.series) if row.study else None)


def _joined(separator: str, parts: Iterable[object]) -> str:
    return separator.join(str(part) for part in parts if part)
