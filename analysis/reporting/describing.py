"""What a series measured, in words: the code, the machine and its speed."""

from pathlib import PurePosixPath

from hpcbench.analysis.forecasting.speed import Speed
from hpcbench.analysis.formatting import about
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series
from hpcbench.analysis.statistics import Interval
from hpcbench.text import one_line, whole

OUR_CODE = "our code"
"""Stands for a campaign's or a file's name, which is often just a few letters."""


def code(series: Series) -> str:
    """The program that was timed."""
    traits = dict(series.setup.traits)
    if series.setup.is_built_in:
        return "hpcbench, Trainer" if traits.get("engine") == "trainer" else "hpcbench's own loop"
    if "script" in traits:
        return one_line(PurePosixPath(traits["script"]).name, 60)
    return one_line(traits.get("module", series.name), 60)


def model(series: Series) -> str | None:
    traits = dict(series.setup.traits)
    if not series.setup.is_built_in:
        return traits.get("model") if series.setup.method.is_table else None
    name = one_line(PurePosixPath(traits.get("model", series.name)).name, 60)
    return f"a variant of {name}" if any(key.startswith("config.") for key in traits) else name


def activity(series: Series) -> str:
    """`training gpt2`, or the user's program."""
    if not series.setup.is_built_in:
        return OUR_CODE if code(series) == series.name else code(series)
    is_inference = dict(series.setup.traits).get("mode") == "inference"
    return f"{'inference with' if is_inference else 'training'} {model(series)}"


def subject(series: Series) -> str:
    """The activity, with the facts that a reviewer would ask for."""
    traits, parameters = dict(series.setup.traits), series.baseline.metrics.parameters
    facts = [
        f"{about(parameters)} parameters" if parameters else None,
        "LoRA" if "lora.r" in traits else None,
        traits.get("observed precision"),
        traits["parallel"].upper() if traits.get("parallel") in ("fsdp", "hsdp") else None,
        series.setup.method.label,
    ]
    known = ", ".join(filter(None, facts))
    return f"{activity(series)} ({known})" if known else activity(series)


def size_range(series: Series) -> str:
    """`1 to 16 GPUs`."""
    first, last = series.baseline.size, series.points[-1].size
    return series.sized(last) if first == last else f"{whole(first)} to {series.sized(last)}"


def sizes(series: Series) -> str:
    """`1 to 16 GPUs (NVIDIA A100) of Leonardo`."""
    device = dict(series.setup.traits).get("device name")
    machine = f" of {series.machine.name}" if series.machine.name else ""
    return size_range(series) + (f" ({device})" if device else "") + machine


def efficiency(plan: Speed) -> tuple[Point, float, Interval | None]:
    """What a size is judged against, as the site bills it, and its efficiency with its range."""
    choice, bounds = plan.series.choice, plan.efficiency_range
    if not choice.by_nodes or plan.size <= choice.reference.size:
        return plan.series.baseline, plan.efficiency, bounds
    if judged := choice.at(plan.size):
        return choice.reference, judged.efficiency, judged.efficiency_ci
    base = choice.reference.efficiency
    if bounds:
        bounds = bounds[0] / base, bounds[1] / base
    return choice.reference, plan.efficiency / base, bounds


def of_series(label: str) -> str:
    """The end of a caption, which is empty where there is only one series to speak of."""
    return f" for {label}" if label else ""


def rate_key(*members: Series) -> tuple[str, str]:
    """The metric to lead with, and its unit: tokens for a language model, or else the input's."""
    setup = members[0].setup
    if all(series.counts_tokens for series in members):
        return "tokens_per_s", "tokens/s"
    if setup.rate:
        return "throughput", setup.rate.label
    return "time_s", "s a step" if setup.method.time_is_step else "s"


def speed(at: Speed, *others: Series) -> tuple[float, str]:
    """The leading metric at a size, and its unit: one that the `others` have too."""
    key, unit = rate_key(at.series, *others)
    values = {
        "tokens_per_s": at.tokens_per_s,
        "throughput": at.throughput,
        "time_s": at.step_time_s,
    }
    return values[key] or 0.0, unit
