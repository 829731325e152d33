"""`result.json`: what one attempt measured. What was not measured is None."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, ValidationError

from hpcbench.atomic_files import write_once
from hpcbench.errors import InputError
from hpcbench.files import FORMAT, Record, check_format
from hpcbench.findings import Finding
from hpcbench.probe.records import Checkpoint, Exchange, Operator, StageMemory
from hpcbench.spec.run import Run
from hpcbench.store.job import RESULT, Job
from hpcbench.store.network import Network
from hpcbench.store.pauses import Pause
from hpcbench.store.privacy import access_mode

MAX_BYTES = 256 * 2**20
_FIGURE_NAMES = {
    "samples_per_s": "samples/s",
    "tokens_per_s": "tokens/s",
    "data_wait_share": "wait for data",
    "comm_share": "communication",
    "overlap_share": "overlap with compute",
    "allreduce_bytes_per_s": "all-reduce bandwidth",
    "exchange_alone_s": "gradient exchange",
    "flops_per_sample": "FLOPs",
    "mfu": "MFU",
    "energy_j": "energy",
}
"""How the terminal and the report name the keys of `Result.unknown`."""


class Asked(Record):
    """What the attempt was told to do. Sections are plain values, which any release can read."""

    campaign: str
    run: Run
    attempt: int
    workload: dict[str, Any]
    batch: dict[str, Any]
    measure: dict[str, Any]
    loader_workers: int
    threads: int
    changes: dict[str, JsonValue] = {}
    script_sha256: str | None = None
    inputs: dict[str, str] = {}
    """The content keys of the prepared model and data."""

    @classmethod
    def of(cls, job: Job) -> Self:
        prepared = job.prepared.model_dump(exclude_none=True)
        inputs = {kind: Path(folder).name for kind, folder in prepared.items()}
        return cls.model_validate(job.model_dump(mode="json") | {"inputs": inputs})


class Rank(Record):
    """One rank's own observations. Times are means per timed step."""

    rank: int
    host: str
    """The node's name in SLURM, or else its host name."""
    device_id: str | None = None
    affinity: list[int] = []
    """The CPUs, or hardware threads, that it may run on."""
    cores: int | None = None
    """The physical cores that those belong to."""
    threads: int | None = None
    loader_workers: int | None = None
    step_time_s: float | None = None
    data_wait_s: float | None = None
    compute_s: float | None = None
    """Its own work: the step, less the wait for data and the next two."""
    comm_s: float | None = None
    """The transfer time of its collectives that compute does not hide."""
    comm_wait_s: float | None = None
    """Its wait in collectives for ranks that came later."""
    input_elements: float | None = None
    """The size of its batches, which tells uneven batches from a slow device."""
    weights_checksum: str | None = None
    data_checksum: str | None = None


class Observed(Record):
    """What really ran. For a program whose steps were not timed, only the hosts are known."""

    world_size: int | None = None
    nodes: int | None = None
    device: str | None = None
    """cuda, cpu or mps."""
    dtype: str | None = None
    """fp32, tf32, fp16 or bf16: the precision of the matrix products."""
    device_name: str | None = None
    hosts: list[str] = []
    ranks: list[Rank] = []
    network: Network | None = None
    """On several nodes: what carried the ranks' traffic."""
    parallel: str | None = None
    """ddp, fsdp or hsdp, by the model's wrapper."""
    layout: dict[str, int | None] | None = None
    """The degrees dp_replicate, dp_shard, tp, pp and cp; None for one that cannot be told apart."""
    replicas: int | None = None
    """The number of ranks that get different data."""
    global_batch: float | None = None
    """The samples in a timed step, over all ranks."""
    cores_per_gpu: float | None = None
    """Physical cores for each rank, on the node that had fewest."""
    threads_per_core: float | None = None
    """Hardware threads that the ranks could use on each of those cores."""
    graph_breaks: int | None = None
    """Under `torch.compile`, on the rank that had most."""
    other_collectives: float | None = None
    """Those of rank 0 in a step that are not DDP's or FSDP's."""
    passes: int | None = None
    """The complete passes over the data before the window ended."""
    taken_as: dict[str, str] = {}
    """In an unchanged script: what was taken as the `model`, a `step` and a `sample`."""
    argument_files: dict[str, str] = {}
    """A short digest of each small file that the program's arguments name, by that name."""


class Steps(Record):
    """The timed window, step by step. A step's parts are from the rank that waited longest."""

    time_s: list[float] = []
    data_wait_s: list[float] = []
    forward_s: list[float] | None = None
    backward_s: list[float] | None = None
    optimizer_s: list[float] | None = None
    loss: list[float | None] | None = None
    warmup_time_s: list[float] = []
    stopped_by: str | None = None
    """target-error, cap, time-limit, steps, epochs, end-of-data or invalid."""


class Metrics(Record):
    """The attempt's figures. Rates cover all ranks; shares and MFU are fractions."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    data_wait_share: float | None = None
    comm_share: float | None = None
    comm_share_error: float | None = None
    """The half-width of its 95% interval, as a share of a step too."""
    mfu: float | None = None
    step_time_s: float | None = None
    step_time_error: float | None = None
    """The relative half-width of the mean step time's 95% interval, within this job."""
    window_s: float | None = None
    samples: int | None = None
    tokens: int | None = None
    loader_startup_s: float | None = None
    loader_batch_s: float | None = None
    data_wait_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    comm_s: float | None = None
    """The transfer time that compute does not hide, without waits for later ranks."""
    allreduce_bytes_per_s: float | None = None
    """Bus bandwidth at the size of the model's gradients."""
    allreduce_latency_s: float | None = None
    """An all-reduce of one element over all ranks."""
    node_allreduce_bytes_per_s: float | None = None
    node_allreduce_latency_s: float | None = None
    """The same two among the ranks of one node, where a node has several."""
    gradient_bytes: int | None = None
    """The whole model's gradients, unsharded, in the type of their weights."""
    exchange_alone_s: float | None = None
    """The sum of the `exchanges`' times with no training beside them."""
    overlap_share: float | None = None
    """The part of the transfer time that compute hides."""
    flops_per_sample: float | None = None
    flops_per_s: float | None = None
    peak_flops_per_s: float | None = None
    """One device's dense peak."""
    gpu_utilization: float | None = None
    energy_j: float | None = None
    """All GPUs, over the window."""
    queued_s: float | None = None
    """On a GPU: the work still queued when the host has launched a forward pass."""
    gc_s: float | None = None
    """Python's garbage collection in a step, on the worst rank."""
    startup_s: float | None = None
    warmup_overhead_s: float | None = None
    """The warm-up steps, less as many timed steps. With `startup_s`, what each job spends once."""
    compile_s: float | None = None
    """Like `loader_startup_s`, it is part of those two."""
    time_to_solution_s: float | None = None
    """With `measure.epochs`: all steps, warm-up included."""
    latency_s: dict[str, float] | None = None
    """In inference: p50, p90 and p99 of a batch."""
    program_time_s: float | None = None
    """With wall or output timing: the program's run time, or the time that it printed."""
    program_rate: float | None = None
    """With output timing: the throughput that it printed, in `workload.output.unit` a second.

    Output timing also fills the step times and rates, where the printed figures give them.
    """


class Straggler(Record):
    """A rank that keeps the others waiting."""

    rank: int
    host: str
    delay_s: float
    """Per step, beyond the other ranks' median."""


class Result(Record):
    """One attempt's measurement."""

    format: int
    timing: Literal["recorder", "wall", "output"] = "recorder"
    asked: Asked
    observed: Observed
    steps: Steps = Field(default_factory=Steps)
    metrics: Metrics
    invalid: list[Finding] = []
    """If any, the attempt ran, but not as asked, and its figures must not be used."""
    warnings: list[Finding] = []
    """With the severity `error`, the run is done, but its speed enters no analysis."""
    unknown: dict[str, str] = {}
    """For a key that is null: the reason, and what would let it be measured."""
    straggler: Straggler | None = None
    exchanges: list[Exchange] = []
    checkpoint: Checkpoint | None = None
    left_out_s: dict[str, float] = {}
    """Time in no step, up to the window's end: validation, checkpoint and other."""
    pauses: dict[str, Pause] = {}
    """The same kinds, each with how often it came and how long it took."""
    memory: dict[str, StageMemory] = {}
    """By stage: init, train and eval."""
    parameters: int | None = None
    trainable_parameters: int | None = None
    samples_per_epoch: int | None = None
    optimizations: list[str] = []
    trainer: dict[str, float] | None = None
    """Trainer's own `train_runtime` and `train_samples_per_second`."""
    evaluation: dict[str, float] | None = None
    operators: list[Operator] = []
    traces: list[str] = []
    """The profiler's files, relative to the attempt's folder."""
    versions: dict[str, str] = {}
    hardware: dict[str, JsonValue] = {}
    job_id: str | None = None
    finished: str | None = None
    """UTC, in ISO 8601."""

    @property
    def kept_out(self) -> list[Finding]:
        """Why the speed of a valid result must enter no efficiency and no hours."""
        return [finding for finding in self.warnings if finding.severity == "error"]

    def explanations(self) -> dict[str, str]:
        """What was taken as the model, a step and a sample, and why any figure is missing."""
        return self.observed.taken_as | {
            _FIGURE_NAMES.get(key, key): f"not known: {reason}"
            for key, reason in self.unknown.items()
        }

    def write(self, folder: Path) -> bool:
        """Write it into an attempt's folder, unless that has a result."""
        mode = access_mode(self.asked) & 0o666
        return write_once(folder / RESULT, self.model_dump_json(), mode=mode)


def read_result(path: Path) -> Result:
    """Read a result. Raises `InputError` if it is damaged, or from a later release."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    try:
        result = Result.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            raise InputError(f"{path}: damaged: not complete JSON") from None
        values = json.loads(data)
        check_format(path, values.get("format") if isinstance(values, dict) else FORMAT)
        key = ".".join(map(str, first["loc"])) or "top level"
        raise InputError(f"{path}: not a result: {key}: {first['msg'].lower()}") from None
    check_format(path, result.format)
    return result
