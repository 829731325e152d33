"""The result of a program that is timed as a whole: its wall time, or figures that it printed."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

from hpcbench import __version__
from hpcbench.files import FORMAT
from hpcbench.findings import Finding
from hpcbench.launch.results.network_use import assess_network
from hpcbench.launch.results.printed_figures import Window
from hpcbench.store.attempt_files import node_ends, node_logs
from hpcbench.store.job import Job
from hpcbench.store.result import Asked, Metrics, Observed, Result, Steps


def program_result(
    job: Job, folder: Path, hosts: Sequence[str], window: Window | None = None
) -> Result:
    """The result of a program that exited with 0, or was stopped after `window`.

    Raises if its figure cannot be read.
    """
    ends = sorted(node_ends(folder), key=lambda end: end.node)
    network, warnings = assess_network(job, [end.network for end in ends])
    invalid: list[Finding] = []
    if job.workload.output:
        # It imports numpy: a tenth of a second, which other jobs need not pay.
        from hpcbench.launch.results.printed_result import Program, printed_measurement

        logs = list(node_logs(folder).values())
        timed = printed_measurement(Program.of(job), job.workload.output, logs, window)
        metrics, steps, invalid = timed.metrics, timed.steps, timed.invalid
        warnings = [*warnings, *timed.warnings]
    else:
        metrics, steps = Metrics(program_time_s=max(end.elapsed_s for end in ends)), Steps()
    return Result(
        format=FORMAT,
        timing="output" if job.workload.output else "wall",
        asked=Asked.of(job),
        observed=Observed(nodes=len(hosts), hosts=list(hosts), network=network),
        metrics=metrics,
        steps=steps,
        invalid=invalid,
        warnings=warnings,
        versions={"hpcbench": __version__},
        hardware={"machine": platform.machine(), "node_cpus": os.cpu_count()},
    )
