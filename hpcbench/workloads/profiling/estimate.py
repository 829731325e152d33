"""Which micro-batches fit a GPU. Estimates are cached, so that asking again needs no torch."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpcbench.atomic_files import write_atomic
from hpcbench.files import read_record
from hpcbench.findings import Finding
from hpcbench.spec import Spec
from hpcbench.spec.grid import variant
from hpcbench.spec.layout import Layout
from hpcbench.spec.run import Run, vary_key
from hpcbench.spec.workload import Workload
from hpcbench.workloads.data.cache import content_key
from hpcbench.workloads.preparation import config_key
from hpcbench.workloads.profiling.footprint import Footprint

MOST_VARIANTS = 8
"""Of a grid with more `vary` combinations than this, only the first are checked."""
RESERVED_BYTES = 2**30
"""An allowance for what the CUDA context, its libraries and NCCL take before any tensor."""
MOST_SUGGESTED_TOKENS = 2**15
"""A larger micro-batch is not suggested: it lengthens every step, and the GPU is full by then."""
SUGGESTED_SHARE = 0.75
"""How much of the memory a suggestion may fill. The rest is for fragmentation and for error."""

_METHOD = 3
"""Part of the cache key: raise it when a change to the engines changes their memory."""
_AFFECTS_MEMORY = {
    "task", "seq_len", "target_len", "precision", "mode", "lora", "optimizer", "engine", "device",
    "activation_checkpointing", "parallel",
}  # fmt: skip


def suggested_micro_batch(
    workload: Workload, cache: Path, memory_bytes: int, *, shards: int = 1
) -> int | None:
    """The largest power of two that leaves memory to spare on a device, by the estimate.

    None if there is no estimate, or if not even one sample fits. `device: auto` means CUDA, and a
    compiled workload is estimated without `compile`. The first call takes some 10 s.
    """
    workload = workload.on("cuda").model_copy(update={"compile": False})
    largest = 1 << max(0, (MOST_SUGGESTED_TOKENS // workload.seq_len).bit_length() - 1)
    need = _MemoryNeed(workload, cache, largest, accumulating=True)
    with suppress(Exception):  # as in `memory_warnings`
        if workload.built_in:
            return need.largest_within(memory_bytes * SUGGESTED_SHARE, shards)
    return None


def starter_micro_batch(spec: Spec) -> int | None:
    """A micro-batch for `init` to write: one that keeps the site's GPU busy. None if unknown."""
    workload, memory_mb = spec.workload.on("cuda"), spec.slurm.gpu_memory
    if workload.model == Workload().model:
        # transformers' defaults for this architecture are that model, so nothing is downloaded.
        config = {"model_type": "gpt2"} | workload.config
        workload = workload.model_copy(update={"model": "gpt2", "config": config})
    if not memory_mb or workload.device != "cuda":
        return None
    return suggested_micro_batch(workload, spec.cache_folder, memory_mb << 20)


def memory_warnings(spec: Spec, runs: Iterable[Run]) -> list[Finding]:
    """A warning for each variant with runs that are not expected to fit `slurm.gpu_memory`."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(vary_key(run.vary), []).append(run)
    warnings = []
    # A failed estimate must not stop a plan. `prepare` reports what is really wrong.
    with suppress(Exception):
        for group in list(groups.values())[:MOST_VARIANTS]:
            workload = variant(spec, group[0].vary).workload.on("cuda")
            # What torch.compile fuses away cannot be foreseen.
            knowable = workload.built_in and not workload.compile
            if knowable and workload.device == "cuda" and spec.slurm.gpu_memory:
                warnings += _check(workload, group, spec.cache_folder, spec.slurm.gpu_memory << 20)
    return warnings


class _MemoryNeed:
    """A rank's peak by micro-batch. It grows in a nearly straight line, so two estimates do."""

    def __init__(
        self, workload: Workload, cache: Path, largest: int, *, accumulating: bool
    ) -> None:
        self._largest = largest
        self._footprint = functools.cache(
            lambda size: _cached(workload, size, cache, accumulating=accumulating)
        )

    def bytes_at(self, micro_batch: int, shards: int) -> float:
        if micro_batch not in (1, self._largest):
            least, most = self.bytes_at(1, shards), self.bytes_at(self._largest, shards)
            return least + (most - least) * (micro_batch - 1) / (self._largest - 1)
        found = self._footprint(micro_batch)
        state = found.weights_bytes + found.gradients_bytes + found.optimizer_bytes
        return (found.peak_bytes or 0) - state + state / shards + RESERVED_BYTES

    def fits(self, micro_batch: int, shards: int, capacity: float) -> bool:
        """The largest is tried first, since it usually fits, and spares the second estimate."""
        return any(self.bytes_at(size, shards) <= capacity for size in (self._largest, micro_batch))

    def largest_within(self, capacity: float, shards: int) -> int | None:
        """The largest micro-batch, halved until it fits."""
        sizes = (self._largest >> halvings for halvings in range(self._largest.bit_length()))
        return next((size for size in sizes if self.fits(size, shards, capacity)), None)


def _check(workload: Workload, runs: list[Run], cache: Path, capacity: int) -> list[Finding]:
    accumulating = any(run.grad_accum > 1 or run.gpus > 1 for run in runs)
    largest = max(run.micro_batch for run in runs)
    need = _MemoryNeed(workload, cache, largest, accumulating=accumulating)
    shards = {run.id: Layout.of(workload.parallel, run).dp_shard for run in runs}
    over = [run for run in runs if not need.fits(run.micro_batch, shards[run.id], capacity)]
    if not over:
        return []
    worst = max(over, key=lambda run: need.bytes_at(run.micro_batch, shards[run.id]))
    if fits := need.largest_within(capacity, shards[worst.id]):
        remedy = f"set batch.per_device to {fits}, and raise batch.grad_accum to match"
    elif workload.parallel == "fsdp":
        remedy = "even one sample is too much, so start grid.gpus higher or shorten seq_len"
    else:
        remedy = "even one sample is too much, so try workload.parallel: fsdp or workload.lora"
    gib = need.bytes_at(worst.micro_batch, shards[worst.id]) / 2**30
    message = (
        f"{len(over)} of the runs may run out of GPU memory: {worst.id} needs about "
        f"{gib:,.1f} GiB for a micro-batch of {worst.micro_batch}, and the site's GPU has "
        f"{capacity / 2**30:,.0f} GiB"
    )
    return [Finding("gpu-memory", message, remedy)]


def _cached(workload: Workload, micro_batch: int, cache: Path, *, accumulating: bool) -> Footprint:
    settings = workload.model_dump(mode="json", include=_AFFECTS_MEMORY)
    layout = workload.data.layout, workload.data.tokenize
    key = content_key(_METHOD, config_key(workload), settings, layout, micro_batch, accumulating)
    path = cache / "estimates" / f"{key}.json"
    if stored := read_record(path):
        return Footprint.model_validate(stored)
    from hpcbench.workloads.profiling.step_inputs import step_inputs
    from hpcbench.workloads.profiling.step_memory import estimate_memory

    footprint = estimate_memory(
        *step_inputs(workload, cache, micro_batch),
        accumulating=accumulating,
        sharded=workload.parallel != "ddp",
    )
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, footprint.model_dump_json(), sync=False)
    return footprint
