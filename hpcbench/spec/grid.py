"""From a spec's grid to its runs."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from pydantic import JsonValue

from hpcbench.errors import SettingError
from hpcbench.redaction import REDACTED
from hpcbench.spec import BatchSpec, Scaling, Spec
from hpcbench.spec.disclosure import shown
from hpcbench.spec.layout import Layout, replicas_by_size
from hpcbench.spec.run import Run, vary_key
from hpcbench.spec.validation import changed

MAX_RUNS = 100_000
MAX_VARIANTS = 1_000
MAX_GPUS = 2**20
MAX_PER_DEVICE = 2**24
_VARIABLE = ("workload.", "batch.", "measure.")
_AROUND_LABEL = re.compile(r"^[a-z]+-g\d+-c\d+|-r\d+$")


def expand(spec: Spec, *, local: bool = False, earlier: Sequence[Run] = ()) -> list[Run]:
    """Every run of the grid, all first repeats first. Local runs all have one node.

    A grid that grows keeps the ids and the strong-scaling batch of its `earlier` runs.
    """
    grid = spec.grid
    kept = {vary_key(run.vary): run.global_batch for run in earlier if run.scaling == "strong"}
    labels = {vary_key(run.vary): _AROUND_LABEL.sub("", run.id) for run in earlier}
    _check_size(spec)
    nodes = {gpus: 1 if local else nodes_for(gpus, spec.slurm.gpus_per_node) for gpus in grid.gpus}
    points: list[tuple[str, dict[str, Any]]] = []
    for new_label, vary in _labelled_variants(spec).items():
        label = labels.get(vary_key(vary), new_label)
        own = variant(spec, vary)
        batch = _keeping(own.batch, kept.get(vary_key(vary)))
        replicas = replicas_by_size(own.workload.ranks_per_replica, own.workload.vars, grid.gpus)
        for scaling, gpus in product(grid.scaling, sorted(replicas)):
            layout = Layout.of_size(own.workload.parallel, gpus, nodes[gpus], replicas[gpus])
            fields = {"gpus": gpus, "nodes": nodes[gpus], "scaling": scaling, "vary": vary}
            fields |= _batch_fields(batch, scaling, layout, tuple(replicas.values()))
            points += [
                (f"{scaling}-g{gpus}-c{cpus}{label}", fields | {"cpus_per_gpu": cpus})
                for cpus in sorted(grid.cpus_per_gpu)
            ]
    return [
        Run(id=f"{point}-r{repeat}", repeat=repeat, **fields)
        for repeat in range(1, grid.repeats + 1)
        for point, fields in points
    ]


def with_batch(run: Run, spec: Spec) -> Run:
    """The run with a changed spec's batch. Strong scaling keeps its own, unless that is set."""
    workload = spec.workload
    replicas = replicas_by_size(workload.ranks_per_replica, workload.vars, [run.gpus])[run.gpus]
    layout = Layout.of_size(workload.parallel, run.gpus, run.nodes, replicas)
    batch = _keeping(spec.batch, run.global_batch)
    return run.model_copy(update=_batch_fields(batch, run.scaling, layout, (replicas,)))


def variant(spec: Spec, vary: Mapping[str, JsonValue]) -> Spec:
    """The spec with these `vary` values applied."""
    if not vary:
        return spec
    places = {key: spec._places.get(f"grid.vary.{key}", "grid.vary") for key in vary}
    return changed(spec, vary, places)


def nodes_for(gpus: int, gpus_per_node: int) -> int:
    """The nodes that `gpus` ranks take: part of one, or several whole ones."""
    nodes, left_over = divmod(gpus, gpus_per_node)
    if nodes and left_over:
        raise SettingError(
            "grid.gpus",
            f"{gpus} GPUs do not fill nodes of {gpus_per_node} evenly; "
            f"use {nodes * gpus_per_node} or {(nodes + 1) * gpus_per_node}",
        )
    return nodes or 1


def strong_batch(batch: BatchSpec, sizes: tuple[int, ...]) -> int:
    """The global batch that strong scaling keeps."""
    largest = Layout(dp_replicate=max(sizes))
    return batch.global_ or largest.global_batch(batch.per_device, batch.grad_accum)


def split_batch(
    batch: BatchSpec, scaling: Scaling, replicas: int, sizes: tuple[int, ...]
) -> tuple[int, int]:
    """The micro-batch and the number of them per step, for `Layout.replicas`."""
    if scaling == "weak":
        return batch.per_device, batch.grad_accum
    total = strong_batch(batch, sizes)
    share, left_over = divmod(total, replicas)
    if left_over:
        step = math.lcm(*sizes)
        below = total // step * step
        raise SettingError(
            "batch.global",
            f"a global batch of {total} does not divide among {replicas} GPUs; "
            f"use {f'{below} or ' if below else ''}{below + step}",
        )
    if share > MAX_PER_DEVICE:
        raise SettingError("batch.global", f"is over the limit of {MAX_PER_DEVICE:,} per GPU")
    small = [n for n in range(1, math.isqrt(share) + 1) if share % n == 0]
    micro_batch = max(n for n in (*small, *(share // n for n in small)) if n <= batch.per_device)
    return micro_batch, share // micro_batch


def split_cores(cpus: int, device: str, loader_workers: int | None) -> tuple[int, int]:
    """A rank's loader workers and compute threads.

    A GPU rank needs one core to launch kernels and gives the rest to the loader. A CPU rank
    computes on its cores, and spares one in four.
    """
    if loader_workers is None:
        loader_workers = cpus // 4 if device == "cpu" else cpus - 1
    return loader_workers, max(1, cpus - loader_workers)


def _keeping(batch: BatchSpec, global_batch: int | None) -> BatchSpec:
    return batch.model_copy(update={"global_": batch.global_ or global_batch})


def _batch_fields(
    batch: BatchSpec, scaling: Scaling, layout: Layout, sizes: tuple[int, ...]
) -> dict[str, int]:
    """A run's batch, as the fields of `Run`."""
    micro_batch, grad_accum = split_batch(batch, scaling, layout.replicas, sizes)
    return {
        "micro_batch": micro_batch,
        "grad_accum": grad_accum,
        "global_batch": layout.global_batch(micro_batch, grad_accum),
    }


def _check_size(spec: Spec) -> None:
    grid = spec.grid
    variants = math.prod(len(values) for values in grid.vary.values())
    runs = variants * len(grid.gpus) * len(grid.cpus_per_gpu) * len(grid.scaling) * grid.repeats
    if runs > MAX_RUNS:
        raise SettingError("grid", f"{runs:,} runs are over the limit of {MAX_RUNS:,}; split it up")
    if variants > MAX_VARIANTS:
        raise SettingError(
            "grid.vary", f"{variants:,} combinations are over the limit of {MAX_VARIANTS:,}"
        )
    if max(grid.gpus) > MAX_GPUS:
        raise SettingError("grid.gpus", f"is over the limit of {MAX_GPUS:,}")


def _labelled_variants(spec: Spec) -> dict[str, dict[str, JsonValue]]:
    """Each combination of `vary` values, in their one spelling, by its part of the run id."""
    axes = dict(sorted(spec.grid.vary.items()))
    for key, values in axes.items():
        if not key.startswith(_VARIABLE):
            raise SettingError(f"grid.vary.{key}", "only workload, batch and measure keys can vary")
        if not values:
            raise SettingError(f"grid.vary.{key}", "is empty; give at least one value")
    variants: dict[str, dict[str, JsonValue]] = {}
    for values in product(*axes.values()):
        settled = variant(spec, dict(zip(axes, values, strict=True))).model_dump(mode="json")
        vary = {key: _value_at(settled, key) for key in axes}
        label = "".join(f"-{_label(key, value)}" for key, value in vary.items())
        if label in variants:
            raise SettingError(
                "grid.vary", "lists a value twice; to run a point again, raise grid.repeats"
            )
        variants[label] = vary
    return variants


def _value_at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = (values or {}).get(name)
    return values


def _label(key: str, value: JsonValue) -> str:
    """A part of a run id. It depends on this value alone, so ids stay when a grid grows."""
    name = re.sub(r"\W", "_", key.rpartition(".")[2], flags=re.ASCII)
    visible = shown(value, key, as_label=True)  # Ids are in every document.
    is_variable = key.startswith("workload.vars.")
    if is_variable and re.fullmatch(r"[0-9][0-9.e-]{0,11}|true|false", str(visible)):
        return f"{name}_{visible}"
    if isinstance(visible, str) and re.fullmatch(r"[a-z][a-z0-9_.]{0,23}", visible):
        return visible
    text = json.dumps(value, sort_keys=True)
    if isinstance(visible, int | float | None):
        return f"{name}_{text}".replace("+", "")
    harmless = json.dumps(visible, sort_keys=True).replace(REDACTED, "")
    words = re.findall(r"[a-z0-9]+", harmless.rpartition("/")[2].lower())
    return f"{'_'.join(words)[:20] or name}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
