"""The last section: how the figures were made, with which code, and on what."""

from collections.abc import Iterator, Sequence

from hpcbench.analysis.measurements import Repeat, distinct_values
from hpcbench.analysis.reporting import describing, wording
from hpcbench.analysis.reporting.advice import columns_read
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.series import Series
from hpcbench.analysis.study import Study
from hpcbench.text import capital, listing

_STATISTICS = (
    "Repeats are averaged as time per unit of work. Speed-up is the throughput over the "
    "baseline's, and efficiency is the speed-up over the ratio of the sizes."
)
_FROM_TIMES = (
    "From times T at sizes n, efficiency is T₀n₀/(Tn) in strong scaling and T₀/T in weak scaling."
)
_INTERVALS = (
    "Intervals are 95% Welch intervals on the logarithm of the ratio, across separate jobs, and "
    "include the baseline's uncertainty."
)
_MOST_TABLES = 4
_HARDWARE = {"cpu": "CPU", "cpu cores": "CPU cores", "gpu": "GPU", "gpu memory": "GPU memory"}


def add_provenance(document: ReportDocument, study: Study) -> None:
    every, series = study.series, study.headline
    document.section("Method and provenance")
    document.text(
        *dict.fromkeys(each.setup.method.description for each in every),
        _STATISTICS,
        _FROM_TIMES if any(each.setup.rate is None for each in every) else None,
        _INTERVALS if any(p.efficiency_ci for s in every for p in s.points[1:]) else None,
    )
    facts = [
        *_code(series),
        *_taken_as(series),
        *(("Table", text) for text in list(columns_read(study))[:_MOST_TABLES]),
        *_environment(study.inputs.measurements),
        ("Records", _records(study)),
    ]
    document.facts([(key if "/" in key else capital(key), fact) for key, fact in facts])


def _code(series: Series) -> Iterator[tuple[str, str]]:
    if series.setup.is_built_in or series.setup.is_program:
        yield "Code", describing.code_with_commit(series)
    if settings := describing.settings(series):
        yield "Workload", ", ".join(settings)


def _taken_as(series: Series) -> Iterator[tuple[str, str]]:
    """In an unchanged script: the model, step and sample, and why a figure is missing."""
    run = series.recommended.measurements[0]
    result = run.attempt and run.attempt.result()
    if result:
        # After a colon, a reason may quote an exception of the user's program.
        unknown = {
            key: wording.without_instructions(reason.partition(": ")[0])
            for key, reason in result.unknown.items()
        }
        for key, fact in result.model_copy(update={"unknown": unknown}).explanations().items():
            yield key.replace("_", " "), fact


def _environment(measurements: Sequence[Repeat]) -> Iterator[tuple[str, str]]:
    found = distinct_values(each.environment for each in measurements)
    software, hardware = [], []
    for key, values in found.items():
        kind, _, name = key.partition(".")
        name = name.replace("_", " ") if kind == "hardware" else name
        if name == "optimizations":
            yield name, listing(sorted(values), 12)
        elif kind == "software":
            software.append(f"{name} {listing(sorted(values), 4)}")
        else:
            label = _HARDWARE.get(name, name.removesuffix(" name"))
            hardware.append(f"{label}: {listing(sorted(values), 4)}")
    if hardware:
        yield "Hardware", capital("; ".join(hardware))
    if software:
        yield "Software", ", ".join(software)


def _records(study: Study) -> str:
    inputs = study.inputs
    left_out = "" if inputs.excluded else "No measurement was left out. "
    files = "every measurement and every table in full"
    if any(each.campaign for each in inputs.measurements):
        files = "every job, the benchmark's settings, and every table in full"
    return f"{left_out}The files that come with this report list {files}."
