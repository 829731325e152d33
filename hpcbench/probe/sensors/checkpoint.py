"""Timing a checkpoint of the weights and the optimizer's state, without leaving a file behind."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_flatten

from hpcbench.errors import HpcbenchError
from hpcbench.probe.guard.rules import PROBES_OWN
from hpcbench.probe.records import Checkpoint
from hpcbench.probe.sensors.deadline import time_left_s

_CHUNK_BYTES = 64 * 2**20
_SYNC_BYTES = 2**30
"""One sync of a whole large checkpoint could pass for a hang, or outlast the job."""


class CheckpointProbe:
    """Finds the optimizers as they step, and later times this rank's part of a checkpoint."""

    def __init__(self, model: torch.nn.Module, *, training: bool) -> None:
        self.model, self._training = model, training
        self._optimizers: dict[int, Any] = {}
        self.close = register_optimizer_step_pre_hook(self._found).remove

    def measure(self, folder: Path, rank: int, tick: Callable[[], None]) -> Checkpoint | None:
        """None on a rank that has nothing to write. Raises `HpcbenchError` with the reason."""
        if self._training and not self._optimizers:
            raise HpcbenchError("no torch.optim.Optimizer made a step, so its state is unknown")
        # A folder that the real run has yet to make would be on its parent's file system.
        place = folder if os.path.lexists(folder) else folder.parent
        try:
            tensors = _own_part(self.model, self._optimizers.values(), rank)
            return _save_and_load(tensors, place, tick) if tensors else None
        except (OSError, RuntimeError) as error:
            # torch reports a failed write as a RuntimeError of its own.
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise HpcbenchError(f"{folder}: {getattr(cause, 'strerror', None) or cause}") from None

    def _found(self, optimizer: Any, args: object, kwargs: object) -> None:
        self._optimizers[id(optimizer)] = optimizer


def _own_part(model: torch.nn.Module, optimizers: Iterable[Any], rank: int) -> list[torch.Tensor]:
    """What this rank writes: its shards, and on rank 0 all that is replicated."""
    modules = list(model.modules())
    if any(type(module).__module__.startswith("deepspeed") for module in modules) or any(
        hasattr(parameter, "ds_id") for parameter in model.parameters()
    ):
        raise HpcbenchError("DeepSpeed keeps its state where hpcbench cannot reach it")
    # ZeroRedundancyOptimizer holds no state itself; its inner optimizer holds this rank's part.
    optimizers = list(optimizers)
    zero = any(type(one).__name__ == "ZeroRedundancyOptimizer" for one in optimizers)
    state = [list(one.state.values()) for one in optimizers]
    if flat := [module for module in modules if "sharding_strategy" in vars(module)]:
        # FSDP 1's state_dict would gather the weights. Its parameters are this rank's shards.
        first_replica = rank < flat[0].process_group.size()  # type: ignore[operator]
        writes = rank == 0 if _replicates(flat[0]) else first_replica
        return _tensors([list(model.parameters()), state]) if writes else []
    weights = list(model.state_dict(keep_vars=True).values())
    if any(hasattr(module, "peft_config") for module in modules):
        weights = [weight for weight in weights if getattr(weight, "requires_grad", False)]
    return [*_owned(weights, rank == 0), *_owned(state, rank == 0 or zero)]


def _save_and_load(
    tensors: list[torch.Tensor], folder: Path, tick: Callable[[], None]
) -> Checkpoint:
    """The file has no name, so the system removes it even if the job is killed."""

    def carry_on() -> None:
        tick()
        if time_left_s() <= 0:
            raise TimeoutError("the job's time limit came first; raise slurm.time")

    def write(data: bytes) -> int:
        carry_on()
        start, written = file.tell(), file.write(data)
        if (start + written) // _SYNC_BYTES > start // _SYNC_BYTES:
            os.fsync(file.fileno())
        return written

    _require_room(folder, tensors)
    with tempfile.TemporaryFile(prefix=PROBES_OWN, dir=folder) as file:
        start = time.perf_counter()
        torch.save(tensors, cast(Any, SimpleNamespace(write=write, flush=file.flush)))
        file.flush()
        os.fsync(file.fileno())
        save_s, size = time.perf_counter() - start, file.tell()

        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # drops the cached copy
        # In pieces, since neither the host nor the device need have room for a second copy.
        piece = bytearray(min(size, _CHUNK_BYTES))
        file.seek(0)
        start = time.perf_counter()
        while length := file.readinto(piece):
            torch.frombuffer(piece, dtype=torch.uint8, count=length).to(tensors[0].device)
            carry_on()
        load_s = time.perf_counter() - start
    return Checkpoint(bytes=size, files=1, save_s=save_s, load_s=load_s, folder=str(folder))


def _require_room(folder: Path, tensors: list[torch.Tensor]) -> None:
    needed, free = sum(tensor.nbytes for tensor in tensors), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(f"{needed / 1e9:.1f} GB do not fit in the {free / 1e9:.1f} GB that are free")


def _replicates(fsdp: Any) -> bool:
    return bool(fsdp.sharding_strategy.name == "NO_SHARD")


def _tensors(values: Any) -> list[torch.Tensor]:
    leaves, _ = tree_flatten(values)
    return [value.detach() for value in leaves if isinstance(value, torch.Tensor)]


def _owned(values: Any, replicated: bool) -> list[torch.Tensor]:
    """The shards of which this rank has the first replica, and if asked, the whole tensors."""
    owned = []
    tensor: Any
    for tensor in _tensors(values):
        if not hasattr(tensor, "placements"):
            owned += [tensor] if replicated else []
            continue
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate())
        if not any(placement.is_replicate() and index for placement, index in places):
            owned.append(tensor.to_local())
    return owned
