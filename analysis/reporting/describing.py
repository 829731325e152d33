"""What a series measured, in words: the code, the machine and its speed."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from hpcbench.analysis.forecasting.speed import Speed
from hpcbench.analysis.formatting import about
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import Series
from hpcbench.analysis.statistics import Interval
from hpcbench.store.program import combined_digest
from hpcbench.text import listing, one_line, short_number, whole

OUR_CODE = "our code"
"""Stands for a campaign's or a file's name, which is often just a few letters."""


def code(series: Series) -> str:
    """The program that was timed."""
    traits = dict(series.setup.traits)
    if series.setup.is_built_in:
        return "hpcbench, Trainer" if traits.get("engine") == "trainer" else "hpcbench's own loop"
    if "script" in traits:
        return one_line(PurePosixPath(traits["script"]).name, 60)
    # A job script, or the script that a command runs.
    words = [traits.get("sbatch", ""), *traits.get("command", "").split()]
    named = [word for word in words if word.endswith(".py")] or words[:1]
    return one_line(traits.get("module") or PurePosixPath(named[0]).name or series.name, 60)


def code_with_commit(series: Series, name: str | None = None) -> str:
    """`train.py at git commit 0123456789ab`, where the commit of what ran is known."""
    name = name or code(series)
    checksum = dict(series.setup.identity).get("script checksum")
    campaigns = {
        each.campaign.folder: each.campaign for each in series.measurements if each.campaign
    }
    states: dict[str, None] = {}
    for campaign in campaigns.values():
        for inputs in campaign.manifest.inputs:
            digest, revision = combined_digest(inputs.program_files), inputs.revision
            if revision and checksum and digest and digest.startswith(checksum):
                changes = " with uncommitted changes" if revision.dirty else ""
                states[f"{one_line(revision.commit[:12])}{changes}"] = None
    return f"{name} at git commit {listing(states, 3)}" if states else name


def settings(series: Series) -> list[str]:
    """The size of the model, its precision, parallelism, batch and sequence length."""
    traits, point = dict(series.setup.traits), series.baseline
    parameters, samples = point.metrics.parameters, point.metrics.global_batch
    parallel = series.points[-1].measurements[0].parallel
    facts = [
        f"{about(parameters)} parameters" if parameters else None,
        _precision(series) or traits.get("precision"),
        parallel and parallel.upper(),
    ]
    if samples and series.setup.scaling == "weak":
        facts.append(f"batch {short_number(round(samples / point.size, 1))} per {series.rank}")
    elif samples:
        facts.append(f"global batch {whole(samples)}")
    if series.setup.is_built_in and "seq_len" in traits:
        facts.append(f"sequence length {traits['seq_len']}")
    elif samples and point.time_s and point.metrics.tokens_per_s:
        mean = point.metrics.tokens_per_s * point.time_s / samples
        facts.append(f"a mean of {whole(mean)} tokens a sample")
    return list(filter(None, facts))


def model(series: Series) -> str | None:
    traits = dict(series.setup.traits)
    if not series.setup.is_built_in:
        return traits.get("model") if series.setup.method.is_table else None
    name = one_line(PurePosixPath(traits.get("model", series.name)).name, 60)
    return f"a variant of {name}" if any(key.startswith("config.") for key in traits) else name


def _precision(series: Series) -> str | None:
    precision = dict(series.setup.traits).get("observed precision")
    return None if precision == "auto" else precision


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
        _precision(series),
        traits["parallel"].upper() if traits.get("parallel") in ("fsdp", "hsdp") else None,
        series.setup.method.label,
    ]
    known = ", ".join(filter(None, facts))
    what = code_with_commit(series, activity(series))
    return f"{what} ({known})" if known else what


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


def bars(members: Sequence[Series]) -> str:
    """The end of the caption of a figure of their scaling."""
    points = [point for series in members for point in series.points[1:] if point.efficiency_ci]
    text = ""
    if not all(point.is_too_noisy for point in points):
        text += " Bars are 95% intervals across repeats."
    if any(point.is_too_noisy for point in points):
        text += " A hollow point is too noisy to rely on, and has no bar."
    return text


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
