"""Reading which ranks a rank shares its model with, from what torch and other libraries hold.

Nothing here runs a collective, or imports a library that the script has not.
"""

from __future__ import annotations

import gc
import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hpcbench.probe.rank_sync import has_group
from hpcbench.probe.work_facts import Axis, Placement

_Group = tuple[Axis, list[int]]

_AXIS_NAMES: dict[Axis, str] = {
    "tp": r"tp|mp|(tensor|model)(_?model)?(_?parallel)?",
    "pp": r"pp|pipe(line)?(_?model)?(_?parallel)?",
    "cp": r"cp|context(_?parallel)?|sp|sequence_parallel|ulysses|ring",
}
_DATA_NAME = re.compile(r"dp|data|ep|expert|replica|shard")
_GROUP_GETTERS: dict[Axis, tuple[str, ...]] = {
    # Where there is no better name for it, the "model parallel" group is the tensor-parallel one.
    "tp": (
        "get_tensor_model_parallel_group",
        "get_slice_parallel_group",
        "get_model_parallel_group",
    ),
    "pp": (
        "get_pipeline_model_parallel_group",
        "get_pipe_parallel_group",
        "get_pipeline_parallel_group",
    ),
    "cp": ("get_context_parallel_group", "get_sequence_parallel_group"),
}
"""Megatron's interface, which DeepSpeed asks of an `mpu`, and fairscale copies."""
_MEGATRON_MODULES = (
    "megatron.core.parallel_state",
    "megatron.mpu",
    "apex.transformer.parallel_state",
    "fairscale.nn.model_parallel.initialize",
)
_SAMPLED_VALUES = 32


def find_groups(model: torch.nn.Module | None, placement: Placement) -> None:
    """Fill in the groups that meshes, pipeline stages, DeepSpeed and Megatron declare."""
    if not has_group() or dist.get_world_size() == 1:
        return
    meshes, stages, engines = _instances_of("DeviceMesh", "_PipelineStageBase", "DeepSpeedEngine")
    modules = list(model.modules()) if model is not None else []
    wrapped = _data_parallel_groups([*modules, *engines])
    if wrapped:
        _set_data_parallel(wrapped, placement)
    found: list[_Group] = []
    for stage in stages:
        found.append(("pp", _ranks_of(getattr(stage, "group", None) or dist.group.WORLD)))
    holders = [sys.modules.get(name) for name in _MEGATRON_MODULES]
    for holder in holders + [getattr(engine, "mpu", None) for engine in engines]:
        found += _from_getters(holder)
    weight_meshes = _meshes_of_weights(model)
    for mesh in weight_meshes:
        over_tp = list(_tensor_parallel_axes(mesh, [ranks for ranks, _ in wrapped]))
        placement.sharded_over_tp |= bool(over_tp)
        found += over_tp
    roots = [getattr(mesh, "_root_mesh", None) for mesh in weight_meshes]
    for mesh in [*meshes, *filter(_is_set, roots)]:
        found += [(axis, ranks) for name, ranks in _mesh_axes(mesh) if (axis := _axis_named(name))]
    for axis, ranks in found:
        if len(ranks) > 1 and dist.get_rank() in ranks:
            placement.groups.setdefault(axis, ranks)


def _set_data_parallel(wrapped: list[tuple[list[int], bool]], placement: Placement) -> None:
    """`wrapped` has the ranks of each data-parallel group, and whether it shards the weights."""
    size = 1
    for ranks, is_sharded in wrapped:
        size *= len(ranks)
        if is_sharded:
            placement.shards *= len(ranks)
    first_rank = min(wrapped[0][0])
    placement.data_parallel = first_rank, size


def may_be_split(model: torch.nn.Module) -> bool:
    """Whether there are ranks that the model's wrapper does not average gradients with."""
    size = 1
    for ranks, _ in _data_parallel_groups(list(model.modules())):
        size *= len(ranks)
    return has_group() and size < dist.get_world_size()


def messages_so_far() -> int:
    """The collectives, sends and receives that this rank has begun, on all its process groups."""
    total = 0
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map) if has_group() else []
    for group in groups:
        with suppress(RuntimeError, AttributeError):  # only gloo, NCCL and UCC count them
            total += group._get_sequence_number_for_group()
    return total


def watch_first_layer(model: torch.nn.Module, own: torch.Size, placement: Placement) -> None:
    """Under sequence parallelism, each rank has a part of the input, and the layer joins them."""

    def compare(module: Any, inputs: Any) -> None:
        handle.remove()
        if inputs and hasattr(inputs[0], "placements"):
            joined = enumerate(zip(inputs[0].shape[:2], own[:-1] if own[2:] else own))
            ranks = inputs[0].device_mesh.size()
            grown = (axis for axis, (whole, part) in joined if whole == ranks * part > part)
            placement.gathered_dimension = next(grown, None)

    first = next((each for each in model.modules() if any(map(_is_set, _weights_of(each)))), None)
    if first is not None and any(hasattr(weight, "placements") for weight in _weights_of(first)):
        handle = first.register_forward_pre_hook(compare)


def sampled_values(tensor: torch.Tensor) -> torch.Tensor:
    """A few of its values, on its device. The rest is not copied, and the host does not wait."""
    sample = tensor.detach()
    each = max(2, round(_SAMPLED_VALUES ** (1 / max(1, sample.ndim))))
    return sample[tuple(slice(None, None, max(1, size // each)) for size in sample.shape)].clone()


def fingerprint(*parts: Any) -> str:
    """A short digest of texts, numbers and small tensors."""
    values = [part.tolist() if isinstance(part, torch.Tensor) else part for part in parts]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def _is_set(value: object) -> bool:
    return value is not None


def _weights_of(module: torch.nn.Module) -> Any:
    return module._parameters.values()


def _instances_of(*names: str) -> list[list[Any]]:
    """For each name, the objects of a class or base class that has it."""
    # `type`, because `isinstance` would wake every proxy and lazy object in the process.
    objects = gc.get_objects()
    found: dict[str, list[Any]] = {name: [] for name in names}
    wanted = {}
    for kind in {id(kind): kind for kind in map(type, objects)}.values():
        for base in kind.__mro__:
            if base.__name__ in found:
                wanted[id(kind)] = found[base.__name__]
    for each in objects if wanted else ():
        if id(type(each)) in wanted:
            wanted[id(type(each))].append(each)
    return list(found.values())


def _ranks_of(group: Any) -> list[int]:
    with suppress(KeyError, ValueError, RuntimeError, TypeError, AttributeError):
        return list(dist.get_process_group_ranks(group))
    return []


def _data_parallel_groups(modules: list[Any]) -> list[tuple[list[int], bool]]:
    """The first wrapper's groups, each with whether it splits the weights. HSDP has two."""
    for module in modules:
        own = vars(module)
        groups: list[tuple[Any, bool]] = []
        if isinstance(module, DistributedDataParallel):
            groups = [(own.get("process_group"), False)]
        elif "sharding_strategy" in own:
            is_sharded = "NO_" not in getattr(own["sharding_strategy"], "name", "NO_")
            groups = [(own.get("process_group"), is_sharded), (own.get("_inter_node_pg"), False)]
        elif hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            held = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            mesh = getattr(held[0], "mesh_info", None)
            groups = [
                (getattr(mesh, "shard_process_group", None), True),
                (getattr(mesh, "replicate_process_group", None), False),
            ]
        elif hasattr(type(module), "zero_optimization_stage"):
            group = own.get("seq_data_parallel_group") or own.get("data_parallel_group")
            groups = [(group, bool(group) and module.zero_optimization_stage() == 3)]
        found = [(_ranks_of(group), is_sharded) for group, is_sharded in groups if group]
        if found and all(ranks for ranks, _ in found):
            return found
    return []


def _from_getters(holder: Any) -> Iterator[_Group]:
    for axis, names in _GROUP_GETTERS.items():
        getter = next(filter(None, (getattr(holder, name, None) for name in names)), None)
        # A getter raises whatever it likes where its group was never made.
        with suppress(Exception):
            if getter and (group := getter()):
                yield axis, _ranks_of(group)


def _meshes_of_weights(model: torch.nn.Module | None) -> list[Any]:
    weights = model.parameters() if model is not None else ()
    meshes = [getattr(weight, "device_mesh", None) for weight in weights]
    return list({id(mesh): mesh for mesh in meshes if mesh is not None}.values())


def _mesh_axes(mesh: Any) -> Iterator[tuple[str, list[int]]]:
    """Each dimension's name, and the ranks along it through this one."""
    # A mesh that is half built, or that leaves this rank out, has no ranks to give.
    with suppress(AttributeError, RuntimeError, TypeError):
        place, ranks = list(mesh.get_coordinate()), mesh.mesh
        for number, name in enumerate(mesh.mesh_dim_names or [""] * len(place)):
            along = (*place[:number], slice(None), *place[number + 1 :])
            yield str(name).lower(), ranks[along].tolist()


def _axis_named(name: str) -> Axis | None:
    return next((axis for axis, names in _AXIS_NAMES.items() if re.fullmatch(names, name)), None)


def _tensor_parallel_axes(mesh: Any, data_parallel: list[list[int]]) -> Iterator[_Group]:
    """A weight's mesh splits tensors along each dimension that is not there for something else."""
    for name, ranks in _mesh_axes(mesh):
        is_for_data = ranks in data_parallel or _DATA_NAME.search(name)
        if len(ranks) > 1 and not is_for_data and _axis_named(name) in (None, "tp"):
            yield "tp", ranks
