"""A run's speed from the figures that its program printed, in a job or in a log from before."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcbench.errors import HpcbenchError
from hpcbench.findings import Finding
from hpcbench.launch.results.printed_figures import Window, read_figures
from hpcbench.launch.results.printed_series import Numbers, PrintedSeries, printed_series
from hpcbench.probe.step_statistics import drift, relative_error
from hpcbench.spec.output import Output
from hpcbench.store.attempt_files import read_ends
from hpcbench.store.job import Job
from hpcbench.store.result import Metrics, Steps
from hpcbench.text import counted, short_number

_MOST_STEPS_KEPT = 10_000
_FAR = 1.25
"""Figures that differ by more than this factor disagree."""
_FEWEST_AGREEING = 4
_LEAST_DRIFT = 0.05
_LARGEST_DRIFT = 2
"""As a factor between the window's first and last third."""

_PRINTED_SIZES = {
    ("nanogpt", "tokens"): r"tokens per iteration will be: ([\d,]+)",
    ("megatron", "seq_len"): r"(?<![\w-])seq_length \.+ (\d+)",
    ("megatron", "full_batch"): r"(?<![\w-])global_batch_size \.+ (\d+)",
}
"""Where the presets' programs state the work in a step, before they train."""


class Program(NamedTuple):
    """What is known of a run apart from its log."""

    devices: int
    nodes: int = 1
    on_gpu: bool = True
    grad_accum: int = 1
    samples: int | None = None
    """In a step."""
    seq_len: int | None = None
    target_error: float = 1.0

    @classmethod
    def of(cls, job: Job) -> "Program":
        """A default that the program is not given says nothing about the program."""
        states_length = job.states("workload.seq_len") or "{seq_len}" in job.workload.command_line
        return cls(
            devices=job.run.gpus,
            nodes=job.run.nodes,
            on_gpu=job.workload.device != "cpu",
            grad_accum=job.run.grad_accum,
            samples=job.run.global_batch if job.states_batch else None,
            seq_len=job.workload.seq_len if states_length else None,
            target_error=job.measure.target_error,
        )


class Timed(NamedTuple):
    """The parts of a result that depend on how the program was timed."""

    metrics: Metrics
    steps: Steps
    warnings: list[Finding]
    invalid: list[Finding]


def printed_measurement(
    program: Program, output: Output, logs: Sequence[Path], window: Window | None = None
) -> Timed:
    """From the window of a program that was stopped, or the first log that holds the figure."""
    window = window or _whole_log(logs, output)
    series = printed_series(window.figures, output)
    skipped = _left_out(series, output, window)
    kept = series.costs[skipped:]
    if np.isnan(kept).any():
        raise HpcbenchError(f"workload.output.pattern: {window.figures.refusal}")
    cost = float(np.mean(kept) if output.use == "mean" else np.median(kept))

    sizes = _stated_sizes(output, logs)
    doubts = [*series.doubts, *_not_whole_steps(program, output, series, logs)]
    doubts += _unfinished_ramp(series, sizes.get("full_batch"))
    findings = [Finding("printed-figure", f"workload.output: {note}") for note in series.notes]
    if output.use == "last" and not window.stopped_by:
        cost, warnings, doubt = _check_last(series.costs, output)
        findings += warnings
        doubts.append(doubt)
    elif not series.doubts:
        findings += _unsteady(kept, program, output, window)
    shares, findings_of_name = _shares(program, output, series)
    findings += findings_of_name
    findings += [Finding("printed-figure", text, severity="error") for text in doubts if text]

    steps = Steps(stopped_by=window.stopped_by)
    if _is_step_figure(output) and output.use != "last":
        warm_up = np.nan_to_num(series.costs[:skipped][:_MOST_STEPS_KEPT])
        times = {"time_s": kept[-_MOST_STEPS_KEPT:].tolist(), "warmup_time_s": warm_up.tolist()}
        steps = steps.model_copy(update=times)
    metrics = _metrics(output, cost, shares, _step_size(program, series, sizes))
    warnings = [finding for finding in findings if finding.severity != "error"]
    invalid = [finding for finding in findings if finding.severity == "error"]
    return Timed(metrics, steps, warnings, invalid)


def _whole_log(logs: Sequence[Path], output: Output) -> Window:
    for log in logs:
        figures = read_figures(log, output)
        if figures.values:
            return Window(figures)
    raise HpcbenchError(f"workload.output.pattern: no line of output matches {output.pattern}")


def _left_out(series: PrintedSeries, output: Output, window: Window) -> int:
    """How many of the first figures do not count."""
    if output.use == "last" and not window.stopped_by:
        return len(series.costs) - 1
    skipped = max(series.warm_up(output), window.warm_up)
    if skipped >= len(series.costs):
        raise HpcbenchError(
            f"workload.output.skip: leaves out {output.skip:,}, and the program printed only "
            f"{counted(int(series.places[-1]) + 1, 'figure')}; lower it, or run more steps"
        )
    return skipped


def _is_step_figure(output: Output) -> bool:
    """Whether each match is the time of a step, or steps a second."""
    return output.work == "steps" or (output.kind == "time" and output.use != "last")


def _shares(program: Program, output: Output, series: PrintedSeries) -> tuple[int, list[Finding]]:
    """How many times the printed rate the whole job's is. Unless `per` says, its name does."""
    stated = program.devices if output.per == "device" else 1
    name = series.name
    if output.kind == "time" or output.work == "steps" or not name or not name.per:
        return stated, []
    named = program.devices if name.per == "device" else program.nodes
    if "per" not in output.model_fields_set:
        return named, []
    if named == stated:
        return stated, []
    message = f"workload.output: the figure is named as one {name.per}'s, and `per` is {output.per}"
    remedy = "leave out workload.output.per; if the name is wrong, correct it in the program"
    return stated, [Finding("printed-figure", message, remedy, "error")]


def _metrics(output: Output, cost: float, shares: int, in_a_step: dict[str, int | None]) -> Metrics:
    """`cost` is the seconds for a step, or for a unit of the printed work."""
    rate = float(f"{shares / cost:.12g}")  # as printed, without the noise of two divisions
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


def _unsteady(kept: Numbers, program: Program, output: Output, window: Window) -> Iterator[Finding]:
    """Figures that are not one steady number."""
    costs = kept[:: 1 + len(kept) // _MOST_STEPS_KEPT].tolist()
    third = len(costs) // 3
    factor = 1.0
    if not output.reads_progress_bars and drift(costs):
        # By medians, since a step that saves a checkpoint near the end is no drift.
        factor = float(np.median(costs[-third:]) / np.median(costs[:third]))
    if abs(factor - 1) > _LEAST_DRIFT:
        direction = "slower" if factor > 1 else "faster"
        if 1 / _LARGEST_DRIFT < factor < _LARGEST_DRIFT:
            message = f"steps were {abs(factor - 1):.0%} {direction} at the end than at the start"
            yield Finding("drift", message)
        else:
            message = (
                f"workload.output: the last figures are {max(factor, 1 / factor):.1f} times "
                f"{direction} than the first, as with a running total or a batch that ramps up"
            )
            remedy = "give a pattern for each step's own figure, or set workload.output.skip"
            yield Finding("printed-figure", message, remedy, "error")
    error = relative_error(costs)
    is_precise = error is not None and error <= program.target_error
    if window.stopped_by in ("cap", "time-limit") and not is_precise:
        known = "unknown" if error is None else f"{error:.1%}"
        message = (
            f"the program was stopped after {counted(len(kept), 'figure')}; their mean's error is "
            f"{known}, and the target {program.target_error:.1%}"
        )
        yield Finding("imprecise", message)


def _check_last(costs: Numbers, output: Output) -> tuple[float, list[Finding], str]:
    """The cost to count where the last match is asked for, any warning, and any reason to refuse.

    A last figure far from the others is a step that saved or evaluated, or else it is a total.
    """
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


def _not_whole_steps(
    program: Program, output: Output, series: PrintedSeries, logs: Sequence[Path]
) -> Iterator[str]:
    """Figures that a program prints for a step, and that hold more or less than one."""
    if program.grad_accum > 1 and series.figures.title.startswith("Epoch"):
        yield (
            "workload.output: an epoch's progress bar may count micro-batches, not steps; leave "
            "out workload.output to have the steps timed, or give a pattern and its unit"
        )
    # nanoGPT waits for the GPU only in a step that it logs, which so takes on others' work.
    if output.preset == "nanogpt" and program.on_gpu:
        logged = re.findall(r"iter (\d+): ", read_ends(logs[0]))
        if len(logged) > 1 and (interval := int(logged[-1]) - int(logged[-2])) > 1:
            yield (
                f"workload.output: nanoGPT logged one step in {interval}, whose time includes GPU "
                "work left over from the others; add --log_interval=1 to workload.args"
            )


def _unfinished_ramp(series: PrintedSeries, full_batch: int | None) -> Iterator[str]:
    if series.global_batch and full_batch and series.global_batch < full_batch:
        yield (
            f"workload.output: the global batch had ramped up only to {series.global_batch:,} of "
            f"{full_batch:,}; leave out --rampup-batch-size"
        )


def _stated_sizes(output: Output, logs: Sequence[Path]) -> dict[str, int]:
    sizes = {}
    for (preset, name), pattern in _PRINTED_SIZES.items():
        for log in logs if preset == output.preset else ():
            printed = re.findall(pattern, read_ends(log))
            if printed:
                sizes[name] = int(printed[-1].replace(",", ""))
    return sizes


def _step_size(
    program: Program, series: PrintedSeries, sizes: dict[str, int]
) -> dict[str, int | None]:
    """The samples and tokens in a step, as the program printed them or the spec states them."""
    samples = series.global_batch or program.samples
    seq_len = sizes.get("seq_len") or program.seq_len
    tokens = sizes.get("tokens")
    if tokens:
        return {"samples": tokens // seq_len if seq_len else None, "tokens": tokens}
    return {"samples": samples, "tokens": samples * seq_len if samples and seq_len else None}
