"""The report that each rank sends to rank 0 when the measurement is over."""

from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from hpcbench.findings import Finding
from hpcbench.probe.sensors.nvml import NvmlReading
from hpcbench.probe.stopping import MIN_WARMUP
from hpcbench.probe.timeline import PAUSES, StepSeries
from hpcbench.store.result import Checkpoint, Exchange, Operator, StageMemory


class AllReduce(NamedTuple):
    """An all-reduce with no training beside it."""

    bytes: int = 0
    bytes_per_s: float | None = None
    """Bus bandwidth, as nccl-tests defines it."""
    latency_s: float | None = None


@dataclass
class Communication:
    """What a rank found in its steps without exchange, and in collectives on their own."""

    obstacle: str | None = None
    """Why there were no such steps."""
    first_step: int = 0
    compute_s: list[float] = field(default_factory=list)
    """Each of those steps, less its waits for data and for other ranks."""
    passes_s: float | None = None
    """Their mean forward and backward time, if both were marked."""
    collectives_run: float | None = None
    """In the median one of those steps, by the script or a library."""
    weights_checksum: str | None = None
    """After them."""
    alone_error: str | None = None
    """What ended the timing of collectives on their own."""
    all_ranks: AllReduce = field(default_factory=AllReduce)
    one_node: AllReduce = field(default_factory=AllReduce)
    exchanges: list[Exchange] = field(default_factory=list)


class RankReport(BaseModel):
    """One rank's observations, filled in as the measurement goes."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    rank: int = 0
    host: str = ""
    node_rank: str | None = None
    device: str | None = None
    device_name: str | None = None
    device_id: str | None = None
    driver: str | None = None
    dtype: str | None = None
    affinity: list[int] = []
    physical_cores: list[str] = []
    threads: int | None = None
    loader_workers: int | None = None

    series: StepSeries = StepSeries()
    end: int = 0
    """The number of steps at which the window closed."""
    warmup: int | None = None
    """The warm-up steps that the ranks agreed on; None if this rank's loop ended first."""
    floor: int = MIN_WARMUP
    stopped_by: str = "end-of-data"
    late_error: str | None = None
    """The exception that the script raised in a step after the window."""
    communication: Communication = Field(default_factory=Communication)
    network: dict[str, Any] | None = None
    """The traffic of this rank's node, if it is the first rank there."""
    batches: int = 0
    """Those that were seen up to the window's end."""
    rows: list[int] = []
    """The first dimension of the first few."""
    loader_batch_size: int | None = None
    passes: int = 0
    gc_s: dict[int, float] = {}

    weights_checksum: str | None = None
    weights_finite: bool = True
    position: tuple[int, int] | None = None
    """The pass and the batch at which the checksum was taken; None after the last."""
    data_checksum: str | None = None

    startup_s: float | None = None
    compile_s: float | None = None
    loader_batch_s: float | None = None
    graph_breaks: int | None = None
    checkpoint: Checkpoint | None = None
    """This rank's part of the one for `measure.checkpoint`."""
    checkpoint_error: str | None = None
    saves: dict[int, tuple[float, dict[str, int]]] = {}
    """The script's own checkpoints, by step: the time, and each file's size."""
    gpu_samples: list[NvmlReading] = []
    memory: dict[str, StageMemory] = {}
    operators: list[Operator] = []
    traces: list[str] = []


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


@dataclass
class EngineNotes:
    """Facts that the engine adds to a result: FLOPs, epoch size, evaluation scores."""

    flops_per_sample: float | None = None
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
