"""The few lines in which a measurement says how fast it ran."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from hpcbench.probe.facts import RankReport, RankWindow, total, usable_warmup
from hpcbench.probe.step_statistics import relative_error
from hpcbench.text import counted

NO_STEP = "no step was timed; with the Recorder, call step() after each optimizer step"


def own_summary(report: RankReport) -> list[str]:
    """Outside a job, where no result is made: the figures of this rank alone."""
    warmup, _ = usable_warmup([report], "auto")
    window = RankWindow(report, slice(warmup, report.end))
    window_s = sum(window.time_s)
    if not window_s:
        return [NO_STEP]
    samples, tokens, waits = total(window.samples), total(window.tokens), window.laps("wait")
    return speed_lines(
        window.time_s,
        warmup,
        samples_per_s=None if samples is None else samples / window_s,
        tokens_per_s=None if tokens is None else tokens / window_s,
        data_wait_share=None if waits is None else sum(waits) / window_s,
        whose="" if report.world_size == 1 else f" on this rank, one of {report.world_size}",
    )


def speed_lines(
    times: Sequence[float],
    warmup: int,
    *,
    samples_per_s: float | None,
    tokens_per_s: float | None,
    data_wait_share: float | None,
    whose: str = "",
) -> list[str]:
    steps = f"{counted(len(times), 'step')} of {fmean(times) * 1000:,.2f} ms"
    lines = [f"{steps}{margin(relative_error(times))}, after {warmup:,} of warm-up"]
    rates = []
    if samples_per_s is not None:
        rates.append(f"{samples_per_s:,.1f} samples/s")
    if tokens_per_s is not None:
        rates.append(f"{tokens_per_s:,.0f} tokens/s")
    if rates:
        lines.append(", ".join(rates) + whose)
    if data_wait_share is not None:
        lines.append(f"waiting for data: {data_wait_share:.1%} of a step")
    return lines


def margin(error: float | None) -> str:
    return "" if error is None else f" +/- {error:.1%}"
