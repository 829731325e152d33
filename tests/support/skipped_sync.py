"""Training steps in which DDP or FSDP does all its work, except sending anything.

What a step gains by that is an independent check of the communication that the probe finds.
The exchange is cut off below the wrapper, where a script's own `no_sync` or
`require_backward_grad_sync` cannot switch it on again. Copies into and out of buckets still happen.
"""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from traceback import walk_stack
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

Traffic = defaultdict[tuple[str, Any], list[int]]
"""By collective and process group: each call's size in bytes, as nccl-tests counts it."""

_FSDP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_collectives",
    "torch.distributed.fsdp._flat_param",
    "torch.distributed.fsdp._runtime_utils",
)


class SkippedExchange(ExitStack):
    """Until it is closed, the collectives of DDP and FSDP are counted, and not run."""

    def __init__(self) -> None:
        super().__init__()
        self.traffic: Traffic = defaultdict(list)
        """Empty under a DDP communication hook, whose messages cannot be seen."""
        self._groups: set[Any] = {dist.group.WORLD}
        self._reducers: list[_IdleReducer] = []

    def cut_off(self, model: torch.nn.Module, wrappers: Sequence[DistributedDataParallel]) -> None:
        """Start with this model, and with any other that trains beside it, as in a GAN."""
        for wrapper in dict.fromkeys([*wrappers, *_all_wrappers()]):
            if not why_ddp_must_exchange(wrapper):
                self._groups.add(wrapper.process_group)
                self._cut_off_ddp(wrapper)
        for name in _FSDP_MODULES:
            self._replace(sys.modules.get(name), "dist", _LocalDist(model, self.traffic))

    @property
    def skipped_any(self) -> bool:
        return bool(self.traffic) or any(reducer.skipped for reducer in self._reducers)

    def collectives_run(self) -> int:
        """All that have really run so far, on the default process group and the wrappers'."""
        total = 0
        for group in self._groups | {group for _, group in self.traffic}:
            with suppress(RuntimeError, AttributeError):  # only gloo, NCCL and UCC count them
                total += group._get_sequence_number_for_group()
        return total

    def _cut_off_ddp(self, wrapper: DistributedDataParallel) -> None:
        self._replace(wrapper, "will_sync_module_buffers", lambda: False)
        if not _can_change_group(wrapper):
            self._reducers.append(_IdleReducer(wrapper.reducer))
            self._replace(wrapper, "reducer", self._reducers[-1])
            return
        local = _LocalGroup(self.traffic, wrapper.process_group)
        wrapper.reducer._update_process_group(local)
        # The reducer does not keep the Python half of `local` alive, so this callback does.
        self.callback(lambda: wrapper.reducer._update_process_group(local.real))

    def _replace(self, owner: object, name: str, value: object) -> None:
        if hasattr(owner, name):
            own = vars(owner)
            if name in own:
                self.callback(own.update, {name: own[name]})
            else:
                self.callback(own.pop, name)
            own[name] = value


def why_ddp_must_exchange(wrapper: DistributedDataParallel) -> str | None:
    if wrapper._join_config.enable:
        return "under DDP's join, ranks would stop exchanging at different times, and hang"
    if wrapper.static_graph and not _can_change_group(wrapper):
        return "DDP cannot leave out a communication hook under static_graph"
    return None


def _all_wrappers() -> Iterator[DistributedDataParallel]:
    # `type`, because `isinstance` would wake every proxy and lazy object in the process.
    found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return (wrapper for wrapper in found if "reducer" in vars(wrapper))


def _can_change_group(wrapper: DistributedDataParallel) -> bool:
    """Not in torch 2.1. And a hook chooses its own group; its compression is communication too."""
    has_hook = wrapper._get_ddp_logging_data().get("comm_hook")
    return hasattr(wrapper.reducer, "_update_process_group") and not has_hook


class _LocalGroup(dist.ProcessGroup):
    """A group of this rank alone, for DDP's reducer."""

    def __init__(self, traffic: Traffic, real: dist.ProcessGroup) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._traffic, self.real = traffic, real

    def allreduce(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        # The others are sparse gradients, and DDP's map of the parameters that were used.
        dense = (t for t in tensors if t.is_floating_point() and not t.is_sparse)
        for tensor in dense:
            self._traffic["all-reduce", self.real].append(tensor.nbytes)
        return self.broadcast(tensors)

    def broadcast(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        done: Any = torch.futures.Future()
        done.set_result(tensors)
        return cast(Any, torch._C._distributed_c10d)._create_work_from_future(done)


class _IdleReducer:
    """DDP's reducer, never told that a backward pass is coming, as under `no_sync`."""

    def __init__(self, real: Any) -> None:
        self._real, self.skipped = real, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def prepare_for_backward(self, outputs: object) -> None:
        self.skipped = True


class _LocalDist:
    """`torch.distributed` as FSDP's modules see it. A script's own collectives still run.

    A rank's own shard stands in for the others', which keeps activations in their usual range.
    The gradients of such weights mean nothing, so the optimizer gets zeros.
    """

    def __init__(self, model: torch.nn.Module, traffic: Traffic) -> None:
        self._model, self._traffic, self._mode = model, traffic, model.training

    def __getattr__(self, name: str) -> Any:
        # Validation and checkpoints between the steps need the real weights.
        if name not in _STAND_INS or self._model.training != self._mode or _gathering_weights():
            return getattr(dist, name)

        def skip(*args: Any, **options: Any) -> None:
            given = [*args, *options.values()]
            groups = (value for value in given if isinstance(value, dist.ProcessGroup))
            group: Any = next(groups, dist.group.WORLD)
            collective, stand_in = _STAND_INS[name]
            size = stand_in(*(value for value in given if isinstance(value, (torch.Tensor, list))))
            if group.size() > 1:
                self._traffic[collective, group].append(size)

        return skip


def _gathering_weights() -> bool:
    """Whether FSDP 1 is collecting the real weights, for a checkpoint or `summon_full_params`."""
    frames = walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.endswith("_unshard_param_utils.py") for frame, _ in frames)


def _all_gather(output: torch.Tensor | list[torch.Tensor], shard: torch.Tensor) -> int:
    shard = shard.flatten().clone()  # it may be a view of the output
    parts = output if isinstance(output, list) else [output]
    for part in parts:
        part.view(-1, len(shard)).copy_(shard)
    return sum(part.nbytes for part in parts)


def _reduce_scatter(output: torch.Tensor, whole: torch.Tensor) -> int:
    output.zero_()
    return whole.nbytes


def _all_reduce(tensor: torch.Tensor) -> int:
    return tensor.nbytes


_STAND_INS: dict[str, tuple[str, Any]] = {
    "all_gather": ("all-gather", _all_gather),
    "all_gather_into_tensor": ("all-gather", _all_gather),
    "all_gather_single": ("all-gather", _all_gather),
    "reduce_scatter_tensor": ("reduce-scatter", _reduce_scatter),
    "reduce_scatter_single": ("reduce-scatter", _reduce_scatter),
    "all_reduce": ("all-reduce", _all_reduce),
}
