"""Logs that people already have, such as `slurm-123.out`, read as a job's own output is."""

import hashlib
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from hpcbench.analysis.measurements import GPUS, ReadResults, Repeat, Setup
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.readers.read_options import AmbiguousError, Options
from hpcbench.analysis.readers.scaling_tables import read_table
from hpcbench.analysis.readers.speed import speed_of
from hpcbench.analysis.series import grouped, scalings_seen
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.launch.results.printed_figures import FigureReader, Figures, Window, read_figures
from hpcbench.launch.results.printed_result import Program, printed_measurement
from hpcbench.spec import Scaling
from hpcbench.spec.output import Output, Preset
from hpcbench.spec.validation import validate
from hpcbench.store.attempt_files import read_ends
from hpcbench.store.identity import Traits, as_traits
from hpcbench.text import counted, listing, one_line, without_colours

PRESETS: tuple[str, ...] = get_args(Preset)
FLAGS = f"--output {'|'.join(PRESETS)} or --pattern REGEX"
_TABLE_SUFFIXES = {".csv", ".tsv", ".md", ".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".tex"}
_FEWEST_STEPS = 3
_ENDED_EARLY = re.compile(r"Traceback \(most recent|CANCELLED AT|srun: error: ")
_BAR = re.compile(r"\d%\||━|\dit \[")

_DEVICES = (
    r"(?i:world size)[:= ]+(\d+)",  # Megatron's `using world size: 8`, and many others
    r"(?<![\w-])world_size \.{3,} (\d+)",
    r"Building \d-D device mesh with \[[^\]]*\], \[([\d, ]+)\]",  # torchtitan
    r"device mesh with parallelism: (pp=\d+, dp_replicate=\d+, dp_shard=\d+, cp=\d+, tp=\d+)",
    r"All distributed processes registered\. Starting with (\d+) processes",  # Lightning
)
"""Where a program says how many ranks it has: the product of the group's numbers. Not a plain
`world_size=1`, which is often an argument's default, or the nodes."""
_MODEL = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_experts"),
    *("seq_length", "params_dtype"),
)
_LAYOUT = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    *("expert_model_parallel_size", "micro_batch_size", "recompute_granularity"),
)
"""Megatron's arguments. Another model is another series; a layout may change with the size."""
_ARGUMENT = re.compile(
    rf"(?<![\w-])({'|'.join((*_MODEL, *_LAYOUT, 'global_batch_size'))}) \.{{3,}} ([\w.]+)"
)
_OTHER_MODELS = re.compile(r"Model (\S+ \S+) size: |number of parameters: ([\d.]+M)")
"""torchtitan's and nanoGPT's."""

_RATE_WORDS = re.compile(r"/ ?s(?:ec)?(?![a-z])|per[ _]s(?:ec|\b)|throughput|\b[twsif]ps\b|\btgs\b")
_TIME_WORDS = re.compile(r"time|took|elapsed|latency|duration|\bdt\b|(?<![a-z/\\])(?:m?s|secs?)\b")


def figure_of(path: Path, options: Options) -> Output | None:
    """What to read from a file, by the flags or the one preset that fits. None for a table."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return None
    keys = dict(options.output)
    if "preset" not in keys and "pattern" not in keys:
        presets = [] if options.column or options.size_column else _presets_in(read_ends(path))
        if not presets:
            return None
        if len(presets) > 1:
            raise AmbiguousError(f"{path}: has lines of {listing(presets)}; choose with {FLAGS}")
        keys["preset"] = presets[0]
    if options.decimal:
        keys["decimal"] = options.decimal
    if "preset" not in keys:
        keys = _implied(keys, read_ends(path)) | keys
    return _validated(keys)


def _validated(keys: dict[str, Any]) -> Output:
    places = {"workload.output.pattern": "--pattern"}
    try:
        spec = validate({"workload": {"command": "log", "output": keys}}, places)
    except InputError as error:
        raise AmbiguousError(str(error)) from None
    assert spec.workload.output
    return spec.workload.output


def _figures_in(text: str, output: Output) -> Figures:
    reader = FigureReader(output)
    reader.read(io.BytesIO(text.encode()))
    return reader.figures()


def _presets_in(text: str) -> list[str]:
    presets = []
    for preset in PRESETS:
        figures = _figures_in(text, Output.model_validate({"preset": preset}))
        # A table may hold `4.0it/s` too, and a bar may be that of a download.
        is_other_bar = preset == "tqdm" and not (figures.is_training and _BAR.search(text))
        if figures.values and not is_other_bar:
            presets.append(preset)
    return presets


def _implied(keys: dict[str, Any], text: str) -> dict[str, Any]:
    """The keys that a pattern's first match shows. Each match is taken for a step's."""
    pattern = _validated({"pattern": keys["pattern"], "kind": "time"}).pattern
    lines = without_colours(text).splitlines()
    match = next(filter(None, (re.search(pattern, line[:4096]) for line in lines)), None)
    implied = {"use": "median"}
    if not match and "kind" in keys:  # the middle of a long log may yet have one
        return implied
    if not match:
        raise InputError(f"no line matches {pattern}")
    # The figure's own name and unit: the words between it and the numbers on either side.
    before = re.split(r"[\d|,;]", match.string[: match.start(1)])[-1].lower()
    unit = re.match(
        r" ?[A-Za-z]+(?:(?:/| per )[A-Za-z]+)*\b(?!\s*[:=])", match.string[match.end(1) :]
    )
    after = unit[0].lower() if unit else ""
    name = f"{before} {after}"
    kind = keys.get("kind") or _kind_of(after) or _kind_of(before)
    if not kind:
        raise AmbiguousError(
            f"--pattern: is the figure in `{one_line(match.string.strip(), 80)}` a time or a "
            "throughput? Give --kind time or --kind throughput"
        )
    implied["kind"] = kind
    if kind == "throughput" and re.search(r"tok|\b[tw]ps\b|\btgs\b", name):
        implied["unit"] = "tokens"
    elif kind == "throughput" and re.search(r"(?:\bit|iters?|steps?|batch(?:es)?)(?:/|.per)", name):
        implied["unit"] = "steps"
    return implied


def _kind_of(words: str) -> str | None:
    if _RATE_WORDS.search(words):
        return "throughput"
    return "time" if _TIME_WORDS.search(words) else None


def read_table_or_hint(path: Path, options: Options) -> ReadResults:
    """For a file in which no preset finds a figure. It may be a log all the same."""
    try:
        return read_table(path, options)
    except InputError as error:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            raise
        hint = f"if it is a job's log, give {FLAGS}, and --devices N"
        raise type(error)(f"{error}; {hint}") from None


def read_text_log(path: Path, output: Output, source: str, options: Options) -> Repeat:
    """Raises `InputError` for a log that gives no measurement. `as_series` completes the rest."""
    try:
        figures = read_figures(path, output)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    text = without_colours(read_ends(path))
    _require_enough_figures(figures, output, text)

    arguments = _arguments(text)
    size = _devices(text, options.devices)
    nodes = options.nodes(size)
    is_per_node = {name.per for name in figures.names} == {"node"}
    if is_per_node and not nodes and output.kind == "throughput":
        raise InputError("its figure is one node's; give --gpus-per-node N")
    try:
        timed = printed_measurement(Program(size, nodes or 1), output, [path], Window(figures))
    except HpcbenchError as error:
        raise InputError(str(error)) from None
    if timed.invalid:
        raise InputError(f"invalid: {'; '.join(map(str, timed.invalid))}")

    rate, throughput, time_s = speed_of(timed.metrics, output.model_dump())
    model = {key: value for key, value in arguments.items() if key in (*_MODEL, "model")}
    identity = as_traits({"output": output.preset or "pattern"})
    metrics = RunMetrics(**vars(timed.metrics), timed_steps=len(timed.steps.time_s) or None)
    return Repeat(
        setup=Setup(None, GPUS, "output", rate, identity=identity, observed=as_traits(model)),
        name="Logs",
        source=source,
        fingerprint=hashlib.sha256(f"{size} {text}".encode()).hexdigest(),
        size=size,
        nodes=nodes,
        per_node=options.per_node,
        throughput=throughput,
        time_s=time_s,
        metrics=metrics,
        warnings=tuple(timed.warnings),
        # Kept here only until `as_series` has seen which of them tell the logs apart.
        environment=tuple((key, arguments[key]) for key in _LAYOUT if key in arguments),
    )


def _require_enough_figures(figures: Figures, output: Output, text: str) -> None:
    if not figures.values:
        wanted = f"the preset {output.preset}" if output.preset else output.pattern
        encoding = "; if it is UTF-16, save it as UTF-8" if "\0" in text[:100] else ""
        raise InputError(f"no line matches {wanted}{encoding}")
    # Unlike a job's, its exit status is not known, and it may have failed as it warmed up.
    count = len(figures.values)
    prints_steps = output.preset and not output.reads_progress_bars
    if count < _FEWEST_STEPS and (prints_steps or _ENDED_EARLY.search(text)):
        raise InputError(f"ended after {counted(count, 'figure')}, which may be all warm-up")


def _arguments(text: str) -> dict[str, str]:
    found = _ARGUMENT.findall(text)
    found += [("model", "".join(groups)) for groups in _OTHER_MODELS.findall(text)]
    arguments: dict[str, str] = {}
    for key, value in found:
        if arguments.setdefault(key, value) != value:
            raise InputError(
                f"holds several runs, with {key} {arguments[key]} and {value}; save each in a "
                "file of its own"
            )
    return arguments


def _devices(text: str, given: int | None) -> int:
    stated = set()
    for pattern in _DEVICES:
        for numbers in re.findall(pattern, text):
            stated.add(math.prod(int(each[:12]) for each in re.findall(r"\d+", numbers)))
    stated.discard(0)
    sizes = listing([f"{size:,}" for size in sorted(stated)]) if stated else ""
    if len(stated) > 1:
        raise InputError(f"holds runs on {sizes} devices; save each in a file of its own")
    if given and stated and given not in stated:
        raise InputError(f"says that it ran on {sizes} devices, and --devices gives {given}")
    if not given and not stated:
        raise InputError("does not say how many devices it used; give --devices N[,N...]")
    return given or stated.pop()


def as_series(logs: Sequence[Repeat], stated: Scaling | None) -> list[Repeat]:
    """The logs, each with the set-up that only all of them together show."""
    settled = []
    for alike in grouped(logs, lambda log: log.setup).values():
        for traits, members in _variants(alike).items():
            scaling = _scaling(members, stated)
            identity = (*members[0].setup.identity, *traits)
            setup = replace(members[0].setup, scaling=scaling, identity=identity)
            settled += [replace(log, setup=setup, environment=()) for log in members]
    return settled


def _variants(logs: list[Repeat]) -> dict[Traits, list[Repeat]]:
    """Logs of one size are repeats only if their layouts and batches are the same."""

    def differs(members: list[Repeat], value: Callable[[Repeat], object]) -> bool:
        by_size = grouped(members, lambda log: log.size).values()
        return any(len(set(map(value, same))) > 1 for same in by_size)

    def layout(log: Repeat, keys: Sequence[str]) -> Traits:
        return tuple(pair for pair in log.environment if pair[0] in keys)

    def whole_batch(log: Repeat) -> Traits:
        return (("batch.global", f"{log.batch or 0:.10g}"),)

    def batch_each(log: Repeat) -> Traits:
        return (("batch per GPU", f"{(log.batch or 0) / log.size:.10g}"),)

    varied = [key for key in _LAYOUT if differs(logs, partial(layout, keys=[key]))]
    variants = {}
    for traits, members in grouped(logs, lambda log: layout(log, varied)).items():
        if not differs(members, whole_batch):
            variants[traits] = members
            continue
        by_batch = min(grouped(members, whole_batch), grouped(members, batch_each), key=len)
        for batch, same in by_batch.items():
            variants[(*traits, *batch)] = same
    return variants


def _scaling(logs: list[Repeat], stated: Scaling | None) -> Scaling | None:
    """By the batches, where the logs print them."""
    if len({log.size for log in logs}) == 1:
        return stated
    if all(log.batch for log in logs):
        seen = scalings_seen(logs)
        if stated and stated not in seen:
            shown = f"{seen[0]} scaling" if seen else "neither weak nor strong scaling"
            raise AmbiguousError(
                f"--scaling {stated}: the logs' batches show {shown}; leave it out"
            )
        return stated or next(iter(seen), None)
    rate = logs[0].setup.rate
    if not stated and (rate is None or rate.counts_steps):
        raise AmbiguousError(
            "the logs give the speed of a step, and not its batch; give --scaling strong if the "
            "work in a step stayed the same, or --scaling weak if it grew with the size"
        )
    return stated
