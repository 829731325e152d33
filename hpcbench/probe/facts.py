"""The facts that a rank writes down when its measurement is over."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

from hpcbench.atomic_files import write_atomic, write_once
from hpcbench.findings import Finding
from hpcbench.probe.records import Checkpoint, Operator, StageMemory
from hpcbench.probe.sensors.gpu_use import GpuReading
from hpcbench.probe.settings import FACTS
from hpcbench.probe.stopping import MIN_WARMUP, warmup_of
from hpcbench.probe.timeline import PAUSES, StepSeries
from hpcbench.probe.watch_facts import Channel, WatchedStep
from hpcbench.probe.work_facts import Counts, Placement


class AllReduce(NamedTuple):
    """An all-reduce with no training beside it."""

    bytes: int = 0
    bytes_per_s: float | None = None
    """Bus bandwidth, as nccl-tests defines it."""
    latency_s: float | None = None


@dataclass
class Communication:
    """What a rank found in its watched steps, and in collectives on their own."""

    obstacle: str | None = None
    """Why there were no such steps."""
    channels: list[Channel] = field(default_factory=list)
    steps: list[WatchedStep] = field(default_factory=list)
    knows_ends: bool = True
    """False if a collective's end was seen only when the rank waited for it."""
    alone_error: str | None = None
    """What ended the timing of collectives on their own."""
    all_ranks: AllReduce = field(default_factory=AllReduce)
    one_node: AllReduce = field(default_factory=AllReduce)
    alone_s: dict[int, float] = field(default_factory=dict)
    """By channel, the time of a step's calls with no training beside them."""


@dataclass
class Notes:
    """Facts about the whole run, such as the model's. Those of a first stage go into the result."""

    flops_per_sample: float | None = None
    flops_are_given: bool = False
    """Whether the script gave those, for the whole model."""
    parameters: int | None = None
    trainable_parameters: int | None = None
    samples_per_epoch: int | None = None
    optimizations: list[str] = field(default_factory=list)
    trainer: dict[str, float] | None = None
    evaluation: dict[str, float] | None = None
    unknown: dict[str, str] = field(default_factory=dict)
    """For a key of the result that will be null: the reason, and the remedy."""
    taken_as: dict[str, str] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    parallel: str | None = None
    gradient_bytes: int | None = None
    script_counts: bool = False
    """Whether the samples are those that were passed to `Recorder.step`."""
    independent_ranks: bool = False
    """Whether no rank ever waits for another, as in inference on replicas."""
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)


@dataclass
class RankReport:
    """One rank's observations, filled in as the measurement goes."""

    rank: int = 0
    world_size: int = 1
    """Of its process group."""
    host: str = ""
    node_rank: str | None = None
    device: str | None = None
    device_name: str | None = None
    device_id: str | None = None
    driver: str | None = None
    dtype: str | None = None
    affinity: list[int] = field(default_factory=list)
    physical_cores: list[str] = field(default_factory=list)
    threads: int | None = None
    loader_workers: int | None = None

    series: StepSeries = field(default_factory=StepSeries)
    end: int = 0
    """The number of steps at which the window closed."""
    warmup: int | None = None
    """The warm-up steps that the ranks agreed on; None if this rank's loop ended first."""
    floor: int = MIN_WARMUP
    stopped_by: str = "end-of-data"
    late_error: str | None = None
    """Which rank first raised an exception in a step after the window, and what it was."""
    is_interim: bool = False
    """Whether it was stored while the rank still had something to do after the window."""
    communication: Communication = field(default_factory=Communication)
    network: dict[str, Any] | None = None
    """The traffic of this rank's node, if it is the first rank there."""
    batches: int = 0
    """Those that were seen up to the window's end."""
    rows: list[int] = field(default_factory=list)
    """The first dimension of the first few."""
    loader_batch_size: int | None = None
    passes: int = 0
    gc_s: dict[int, float] = field(default_factory=dict)

    weights_checksum: str | None = None
    weights_finite: bool = True
    position: tuple[int, int] | None = None
    """The pass and the batch at which the checksum was taken; None after the last."""
    data_checksum: str | None = None
    placement: Placement = field(default_factory=Placement)
    counts: Counts = field(default_factory=Counts)

    startup_s: float | None = None
    compile_s: float | None = None
    loader_batch_s: float | None = None
    graph_breaks: int | None = None
    checkpoint: Checkpoint | None = None
    """This rank's part of the one for `measure.checkpoint`."""
    checkpoint_error: str | None = None
    saves: dict[int, tuple[float, dict[str, int]]] = field(default_factory=dict)
    """The script's own checkpoints, by step: the time, and each file's size."""
    gpu_samples: list[GpuReading] = field(default_factory=list)
    memory: dict[str, StageMemory] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)
    traces: list[str] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)

    def write(self, attempt: Path, *, provisional: bool) -> None:
        """A `provisional` report counts only if the program exits with 0, and makes no other."""
        folder = attempt / FACTS
        folder.mkdir(exist_ok=True)
        path = folder / report_name(self.rank, self.world_size, provisional=provisional)
        write = write_atomic if provisional else write_once
        write(path, json.dumps(self, default=vars), sync=False)

    def write_interim(self, attempt: Path) -> None:
        """It counts if the rank makes no other, however the program ends."""
        path = attempt / FACTS / f"rank-{self.rank}-of-{self.world_size}.window.json"
        path.parent.mkdir(exist_ok=True)
        write_atomic(path, json.dumps(replace(self, is_interim=True), default=vars), sync=False)


def report_name(rank: int, world_size: int, *, provisional: bool) -> str:
    return f"rank-{rank}-of-{world_size}{'.provisional' if provisional else ''}.json"


@dataclass(frozen=True)
class RankWindow:
    """One rank's timed steps."""

    report: RankReport
    span: slice

    @property
    def time_s(self) -> list[float]:
        return self.report.series.time_s[self.span]

    def laps(self, name: str) -> list[float] | None:
        column = self.report.series.laps.get(name)
        return None if column is None else column[self.span]

    @property
    def samples(self) -> list[float | None]:
        return self.report.series.samples[self.span]

    @property
    def tokens(self) -> list[float | None]:
        return self.report.series.tokens[self.span]

    def queued_s(self) -> float | None:
        by_step = self.report.series.queued_s
        queued = [
            by_step[step] for step in range(self.span.start, self.span.stop) if step in by_step
        ]
        return median(queued) if queued else None

    def gc_s(self) -> float:
        """A step's garbage collection. In a step with a pause, it may have run during the pause."""
        laps = self.report.series.laps
        pauses = [laps[name] for name in PAUSES if name in laps]
        steps = range(self.span.start, self.span.stop)
        plain = [step for step in steps if not any(column[step] for column in pauses)]
        return sum(self.report.gc_s.get(step, 0.0) for step in plain) / max(1, len(plain))

    def mean(self, name: str) -> float | None:
        laps = self.laps(name)
        return fmean(laps) if laps else None


def usable_warmup(reports: Sequence[RankReport], asked: int | Literal["auto"]) -> tuple[int, bool]:
    """The steps to leave out, and whether every rank got past its warm-up. If not, half of them."""
    longest = max(reports, key=lambda report: report.end)
    wanted = longest.warmup
    if wanted is None:
        wanted = warmup_of(asked, longest.series.time_s[: longest.end], longest.floor)
    shortest = min(report.end for report in reports)
    return (wanted, True) if wanted < shortest else (shortest // 2, False)


def total(values: Iterable[float | None]) -> float | None:
    """The sum, if every part is known."""
    parts = list(values)
    return None if None in parts else sum(filter(None, parts))
