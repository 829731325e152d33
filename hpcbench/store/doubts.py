"""What follows for a result's figures when they are probably wrong.

A figure is made null, or the run is kept out of the analysis, or its result is invalid. New
results are judged by these rules as they are written, and those of older releases as they are read.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpcbench.findings import Finding
from hpcbench.probe.step_statistics import drift
from hpcbench.store.attempt_files import GPU_OUT_OF_MEMORY, node_logs, read_ends
from hpcbench.text import counted

if TYPE_CHECKING:
    from hpcbench.store.result import Result

SUSPENSION = Finding(
    "suspended", "SLURM suspended the job, and its times may include the pause", severity="error"
)
SWALLOWED_OOM = Finding(
    "out-of-memory", "the program exited with 0 after it ran out of GPU memory", severity="error"
)
MOST_SKIPPED = 0.25
"""The share of timed steps that may lack their update. Such a step is faster than a real one."""

_NULL_WITH = {
    "mfu": ("mfu", "flops_per_s"),
    # Only results of earlier releases have it.
    "other-collectives": ("comm_share", "comm_share_error", "comm_s", "overlap_share"),
    "samples": ("samples_per_s", "samples", "tokens_per_s", "tokens", "flops_per_s", "mfu"),
}
"""The metrics that a warning makes null. The reason is given under the first."""
_FEWEST_STEPS = 3
_LARGEST_ERROR = 0.5
_LARGEST_DRIFT = 2
"""As a factor between the window's first and last third."""
_LAST_LINES = 5


def judged(result: "Result", folder: Path, local_cpus: int | None) -> "Result":
    """The result without what is probably wrong. `local_cpus` is None for a job on a cluster."""
    invalid = list(result.invalid)
    if _ended_out_of_memory(result, folder):
        invalid.insert(0, SWALLOWED_OOM)
    metrics, unknown, warnings = result.metrics, dict(result.unknown), []
    for warning in result.warnings:
        keys = _NULL_WITH.get(warning.check)
        if keys:
            metrics = metrics.model_copy(update=dict.fromkeys(keys))
            unknown[keys[0]] = str(warning)
        if _spoils_the_speed(warning, result):
            warning = replace(warning, severity="error")
        warnings.append(warning)
    if local_cpus:
        warnings += _shared_cores(result, local_cpus)
    changes = {"invalid": invalid, "warnings": warnings, "metrics": metrics, "unknown": unknown}
    return result.model_copy(update=changes)


def _spoils_the_speed(warning: Finding, result: "Result") -> bool:
    times = result.steps.time_s
    if warning.check in ("short", "imprecise"):
        return len(times) < _FEWEST_STEPS or (result.metrics.step_time_error or 0) > _LARGEST_ERROR
    if warning.check == "drift":
        factor = 1 + (drift(times) or 0)
        return not 1 / _LARGEST_DRIFT < factor < _LARGEST_DRIFT
    return warning.check == "mixed-devices"


def _shared_cores(result: "Result", cpus: int) -> list[Finding]:
    """Ranks that take turns on the cores show the machine's size, not how the code scales."""
    run = result.asked.run
    on_cpu = (result.observed.device or result.asked.workload.get("device")) == "cpu"
    each = run.cpus_per_gpu if on_cpu else 1
    if run.gpus == 1 or run.gpus * each <= cpus:
        return []
    message = (
        f"{run.gpus} ranks of {counted(run.cpus_per_gpu, 'core')} each shared the "
        f"{counted(cpus, 'core')} of one machine"
    )
    remedy = "lower grid.gpus or grid.cpus_per_gpu, or measure on a cluster"
    return [Finding("few-cores", message, remedy, "error")]


def _ended_out_of_memory(result: "Result", folder: Path) -> bool:
    """Whether a program that ended by itself last spoke of such an error, and did not go on."""
    cut_short = any(warning.check in ("short", "imprecise") for warning in result.warnings)
    cut_short |= any(finding.check == "warm-up" for finding in result.invalid)
    if result.timing == "recorder" and not (cut_short and result.steps.stopped_by == "end-of-data"):
        return False
    output = result.asked.workload.get("output")
    for log in node_logs(folder).values():
        lines = [line for line in read_ends(log, 2**14).splitlines() if line.strip()]
        for line in reversed(lines[-_LAST_LINES:]):
            if re.search(GPU_OUT_OF_MEMORY, line):
                return True
            if output and re.search(output["pattern"], line):
                break
    return False
