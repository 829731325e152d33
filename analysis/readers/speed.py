"""Which of a run's figures is its speed."""

from collections.abc import Mapping
from typing import Any

from hpcbench.analysis.measurements import SAMPLES, TOKENS, Rate, usable
from hpcbench.store.result import Metrics
from hpcbench.text import one_line


def speed_of(
    metrics: Metrics, output: Mapping[str, Any]
) -> tuple[Rate | None, float | None, float | None]:
    """The unit of throughput, the throughput and the time. `output` is empty if none was read."""
    printed = None
    if output.get("kind") == "throughput":
        work = one_line(str(output.get("unit", "samples")), 30)
        printed = Rate(f"{work}/s", work)
    step_s = usable(metrics.step_time_s)
    if printed is None or printed.counts_steps:
        for rate, value in ((SAMPLES, metrics.samples_per_s), (TOKENS, metrics.tokens_per_s)):
            if usable(value):
                return rate, value, step_s
    if printed:
        return printed, usable(metrics.program_rate), step_s
    return None, None, step_s or usable(metrics.program_time_s)
