"""What a series measured, in words: the code, the machine and its speed."""

from pathlib import PurePosixPath

from hpcbench.analysis.budget import SizeEstimate
from hpcbench.analysis.caveats import TESTED_REACH
from hpcbench.analysis.formatting import about
from hpcbench.analysis.points import Point
from hpcbench.analysis.recommendation import cluster_of
from hpcbench.analysis.series import TIMINGS, Series
from hpcbench.analysis.statistics import Interval
from hpcbench.store.identity import PROGRAM_KEYS
from hpcbench.text import one_line, whole

OUR_CODE = "our code"
"""Stands for a campaign's or a file's name, which is often just a few letters."""


def is_built_in(series: Series) -> bool:
    """Whether hpcbench's own training code was timed, and not the user's."""
    traits = dict(series.setup.traits)
    return series.setup.timing == "recorder" and not any(key in traits for key in PROGRAM_KEYS)


def whose_speed(series: Series) -> str | None:
    """The warning that hours from a built-in workload need."""
    if not is_built_in(series):
        return None
    loop = "It can be 1.4 times as fast as Hugging Face Trainer, so the hours may be too few."
    if dict(series.setup.traits).get("engine") == "trainer":
        loop = "It ran under Hugging Face Trainer; other code may be slower or faster."
    return (
        f"The speed is that of hpcbench's built-in training code. {loop} To measure your own "
        "code, set `workload.script: train.py` in the spec."
    )


def far_forecast(series: Series, estimate: SizeEstimate) -> str | None:
    """The warning that a size needs which is too far beyond the measured ones."""
    largest = series.points[-1].size
    if estimate.size <= TESTED_REACH * largest:
        return None
    return (
        f"The speed on {series.sized(estimate.size)} is forecast from at most {whole(largest)}, "
        f"and forecasts have been tested only up to {TESTED_REACH} times the largest measured size."
    )


def code(series: Series) -> str:
    """The program that was timed."""
    traits = dict(series.setup.traits)
    if is_built_in(series):
        return "hpcbench, Trainer" if traits.get("engine") == "trainer" else "hpcbench's own loop"
    if "script" in traits:
        return one_line(PurePosixPath(traits["script"]).name, 60)
    return one_line(traits.get("module", series.name), 60)


def model(series: Series) -> str | None:
    traits = dict(series.setup.traits)
    if not is_built_in(series):
        return traits.get("model") if series.setup.timing == "table" else None
    name = one_line(PurePosixPath(traits.get("model", series.name)).name, 60)
    return f"a variant of {name}" if any(key.startswith("config.") for key in traits) else name


def activity(series: Series) -> str:
    """`training gpt2`, or the user's program."""
    if not is_built_in(series):
        return OUR_CODE if code(series) == series.name else code(series)
    is_inference = dict(series.setup.traits).get("mode") == "inference"
    return f"{'inference with' if is_inference else 'training'} {model(series)}"


def subject(series: Series) -> str:
    """The activity, with the facts that a reviewer would ask for."""
    traits, parameters = dict(series.setup.traits), series.baseline.details.get("parameters")
    facts = [
        f"{about(parameters)} parameters" if parameters else None,
        "LoRA" if "lora.r" in traits else None,
        traits.get("observed precision"),
        traits["parallel"].upper() if traits.get("parallel") in ("fsdp", "hsdp") else None,
        TIMINGS.get(series.setup.timing),
    ]
    known = ", ".join(filter(None, facts))
    return f"{activity(series)} ({known})" if known else activity(series)


def size_range(series: Series) -> str:
    """`1 to 16 GPUs`."""
    first, last = series.baseline.size, series.points[-1].size
    return series.sized(last) if first == last else f"{whole(first)} to {series.sized(last)}"


def sizes(series: Series) -> str:
    """`1 to 16 GPUs (NVIDIA A100) of Leonardo`."""
    device, cluster = dict(series.setup.traits).get("device name"), cluster_of(series.points)
    machine = f" of {cluster.machine}" if cluster and cluster.machine else ""
    return size_range(series) + (f" ({device})" if device else "") + machine


def efficiency(series: Series, estimate: SizeEstimate) -> tuple[Point, float, Interval | None]:
    """What a size is judged against, as the site bills it, and its efficiency with its range."""
    choice, bounds = series.choice, estimate.efficiency_range
    if not choice.by_nodes or estimate.size <= choice.reference.size:
        return series.baseline, estimate.efficiency, bounds
    if judged := choice.at(estimate.size):
        return choice.reference, judged.efficiency, judged.efficiency_ci
    base = choice.reference.efficiency
    return (
        choice.reference,
        estimate.efficiency / base,
        bounds and (bounds[0] / base, bounds[1] / base),
    )


def of_series(label: str) -> str:
    """The end of a caption, which is empty where there is only one series to speak of."""
    return f" for {label}" if label else ""


def rate_key(*members: Series) -> tuple[str, str]:
    """The metric to lead with, and its unit: tokens for a language model, or else the input's."""
    setup = members[0].setup
    if all(point.details.get("tokens_per_s") for series in members for point in series.points):
        return "tokens_per_s", "tokens/s"
    if setup.rate:
        return "throughput", setup.rate.label
    return "time_s", "s a step" if setup.timing == "recorder" else "s"


def speed(series: Series, estimate: SizeEstimate) -> tuple[float, str]:
    """The leading metric at a size, and its unit."""
    key, unit = rate_key(series)
    if key == "time_s":
        return estimate.step_time_s or 0.0, unit
    grows = key == "throughput" and series.setup.work_grows
    work = estimate.size / estimate.point.size if grows else 1
    return estimate.point.to_dict()[key] / estimate.slowdown / work, unit
