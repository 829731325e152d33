"""The result of a program that is timed as a whole: its wall time, or figures that it printed."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpcbench import __version__
from hpcbench.errors import HpcbenchError
from hpcbench.files import FORMAT
from hpcbench.findings import Finding
from hpcbench.launch.results.network_use import assess_network
from hpcbench.launch.results.printed_figures import read_figures
from hpcbench.spec.output import Output
from hpcbench.store.attempt_files import node_ends, node_logs, read_ends
from hpcbench.store.job import Job
from hpcbench.store.result import Asked, Metrics, Observed, Result, Steps
from hpcbench.text import counted, short_number

_MOST_STEPS_KEPT = 10_000
_WARM_UP = 1.1
"""Leading steps that take this many times the usual are warm-up."""
_FAR = 1.25
"""Figures that differ by more than this factor disagree."""
_FEWEST_AGREEING = 4

_PRINTED_SIZES = {
    ("nanogpt", "tokens"): r"tokens per iteration will be: ([\d,]+)",
    ("megatron", "samples"): r"global batch size: +(\d+)",
    ("megatron", "seq_len"): r"\bseq_length \.+ (\d+)",
}
"""Where the presets' programs state the work in a step."""


class Timed(NamedTuple):
    """The parts of a result that depend on how the program was timed."""

    metrics: Metrics
    steps: Steps
    warnings: list[Finding]
    invalid: list[Finding]


def program_result(job: Job, folder: Path, hosts: Sequence[str]) -> Result:
    """The result of a program that exited with 0. Raises if its figure cannot be read."""
    ends = sorted(node_ends(folder), key=lambda end: end.node)
    network, warnings = assess_network(job, [end.network for end in ends])
    if job.workload.output:
        timed = printed_measurement(job, job.workload.output, list(node_logs(folder).values()))
    else:
        timed = Timed(Metrics(program_time_s=max(end.elapsed_s for end in ends)), Steps(), [], [])
    return Result(
        format=FORMAT,
        timing="output" if job.workload.output else "wall",
        asked=Asked.of(job),
        observed=Observed(nodes=len(hosts), hosts=list(hosts), network=network),
        metrics=timed.metrics,
        steps=timed.steps,
        invalid=timed.invalid,
        warnings=[*warnings, *timed.warnings],
        versions={"hpcbench": __version__},
        hardware={"machine": platform.machine(), "node_cpus": os.cpu_count()},
    )


def printed_measurement(job: Job, output: Output, logs: Sequence[Path]) -> Timed:
    """From the first log that holds the figure."""
    import numpy as np  # a tenth of a second, which other jobs need not pay

    figures = next((found for log in logs if (found := read_figures(log, output)).values), None)
    if figures is None:
        raise HpcbenchError(f"workload.output.pattern: no line of output matches {output.pattern}")
    # Seconds for each step, or for each unit of work. A mean of rates would overstate the speed.
    costs = np.frombuffer(figures.values)
    if output.kind == "throughput":
        costs = 1 / costs
    skipped = len(costs) - 1 if output.use == "last" else _skipped(costs, output)
    kept = costs[skipped:]
    if np.isnan(kept).any():
        raise HpcbenchError(f"workload.output.pattern: {figures.refusal}")
    cost = float(np.median(kept) if output.use == "median" else np.mean(kept))

    doubts = [figures.doubt, *_unsynchronised(job, output, logs)]
    if job.run.grad_accum > 1 and figures.title.startswith("Epoch"):
        doubts.append(
            "workload.output: an epoch's progress bar may count micro-batches, not steps; leave "
            "out workload.output to have the steps timed, or give a pattern and its unit"
        )
    warnings: list[Finding] = []
    if output.use == "last":
        cost, warnings, doubt = _check_last(costs, output)
        doubts.append(doubt)
    steps = Steps()
    if _is_step_figure(output) and output.use != "last":
        warm_up = np.nan_to_num(costs[:skipped][:_MOST_STEPS_KEPT])
        steps = Steps(time_s=kept[-_MOST_STEPS_KEPT:].tolist(), warmup_time_s=warm_up.tolist())
    samples, tokens = _step_size(job, output, logs)
    metrics = _printed_metrics(job, output, cost, {"samples": samples, "tokens": tokens})
    invalid = [Finding("printed-figure", text, severity="error") for text in doubts if text]
    return Timed(metrics, steps, warnings, invalid)


def _is_step_figure(output: Output) -> bool:
    """Whether each match is the time of a step, or steps a second."""
    return output.work == "steps" or (output.kind == "time" and output.use != "last")


def _printed_metrics(
    job: Job, output: Output, cost: float, in_a_step: dict[str, int | None]
) -> Metrics:
    """`cost` is the seconds for a step, or for a unit of the printed work."""
    rate = (job.run.gpus if output.per == "device" else 1) / cost
    rate = float(f"{rate:.12g}")  # as printed, without the noise of two divisions
    printed_in_a_step = 1 if _is_step_figure(output) else in_a_step.get(output.work or "")
    rates = {}
    for unit, count in in_a_step.items():
        if unit == output.work:
            rates[unit] = rate
        elif count and printed_in_a_step:
            rates[unit] = rate * count / printed_in_a_step
    return Metrics(
        program_time_s=cost if output.kind == "time" else None,
        program_rate=None if output.kind == "time" else rate,
        step_time_s=cost if _is_step_figure(output) else None,
        samples_per_s=rates.get("samples"),
        tokens_per_s=rates.get("tokens"),
    )


def _skipped(costs: Any, output: Output) -> int:
    """`skip`, or else the first match and the slow ones after it, but never over half of all."""
    import numpy as np

    if output.skip is not None:
        if output.skip >= len(costs):
            raise HpcbenchError(
                f"workload.output.skip: leaves out {output.skip:,}, and the program printed only "
                f"{counted(len(costs), 'figure')}; lower it, or run more steps"
            )
        return output.skip
    half = len(costs) // 2
    usual = np.median(costs[half:])
    return next((n for n in range(1, half) if costs[n] <= usual * _WARM_UP), half)


def _check_last(costs: Any, output: Output) -> tuple[float, list[Finding], str]:
    """The cost to count where the last match is asked for, any warning, and any reason to refuse.

    A last figure far from the others is a step that saved or evaluated, or else it is a total.
    """
    import numpy as np

    last, others = float(costs[-1]), costs[:-1][~np.isnan(costs[:-1])]
    if len(others) < 2:
        return last, [], ""
    later = others[len(others) // 2 :]  # past the warm-up
    usual = float(np.median(later))
    if 1 / _FAR <= last / usual <= _FAR:
        return last, [], ""

    is_time = output.kind == "time"
    agreeing = np.mean(np.abs(np.log(later / usual)) <= np.log(_FAR))
    may_be_total = is_time and (last * _FAR >= others.sum() or (np.diff(others) > 0).all())
    is_outlier = len(others) >= _FEWEST_AGREEING and agreeing >= 0.75 and not may_be_total
    shown = [f"{short_number(c)} s" if is_time else short_number(1 / c) for c in (last, usual)]
    found = f"workload.output: the last match is {shown[0]}, and those before it {shown[1]}"
    is_stated = "use" in output.model_fields_set
    if is_outlier and not is_stated:
        return usual, [Finding("last-figure", f"{found}, which counts in its place")], ""
    if is_stated and not is_outlier:
        return last, [Finding("last-figure", f"{found}; the last counts, as `use` says")], ""
    way_out = "give a pattern for it alone" if is_stated else "set it to last"
    remedy = f"if each is a step's, set workload.output.use to median; if it is a total, {way_out}"
    return last, [], f"{found}; {remedy}"


def _unsynchronised(job: Job, output: Output, logs: Sequence[Path]) -> Iterator[str]:
    """nanoGPT waits for the GPU only in a step that it logs, which so takes on others' work."""
    if output.preset == "nanogpt" and job.workload.device != "cpu":
        logged = re.findall(r"iter (\d+): ", read_ends(logs[0]))
        if len(logged) > 1 and (interval := int(logged[-1]) - int(logged[-2])) > 1:
            yield (
                f"workload.output: nanoGPT logged one step in {interval}, whose time includes GPU "
                "work left over from the others; add --log_interval=1 to workload.args"
            )


def _step_size(job: Job, output: Output, logs: Sequence[Path]) -> tuple[int | None, int | None]:
    """The samples and tokens in a step, as the program printed them or the spec states them.

    A default that the program is not given says nothing about the program.
    """
    sizes: dict[str, int] = {}
    if job.states_batch:
        sizes["samples"] = job.run.global_batch
    if job.states("workload.seq_len") or "{seq_len}" in job.workload.command_line:
        sizes["seq_len"] = job.workload.seq_len
    for (preset, name), pattern in _PRINTED_SIZES.items():
        for log in logs if preset == output.preset else ():
            if printed := re.findall(pattern, read_ends(log)):
                sizes[name] = int(printed[-1].replace(",", ""))
    samples, seq_len = sizes.get("samples"), sizes.get("seq_len")
    if tokens := sizes.get("tokens"):
        return tokens // seq_len if seq_len else None, tokens
    return samples, samples * seq_len if samples and seq_len else None
