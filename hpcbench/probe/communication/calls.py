"""Logging every collective of a process, and each wait for one, without changing any.

Whoever calls a process group, from Python, from C++ as DDP does, or from a compiled graph, comes
through an operator of `torch.ops.c10d`. For as long as the log is open, each has a kernel of ours
just above the backend's, which notes the call and passes it on.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo as never_compiled

from hpcbench.probe.kernel_trace import MARK
from hpcbench.probe.spans import Interval
from hpcbench.probe.watch_facts import MESSAGES, Channel

_OPERATORS = {
    "all-reduce": ("allreduce_", "allreduce_coalesced_"),
    "all-gather": (
        "allgather_",
        "_allgather_base_",
        "allgather_coalesced_",
        "allgather_into_tensor_coalesced_",
    ),
    "reduce-scatter": (
        "reduce_scatter_",
        "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_",
    ),
    "all-to-all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "barrier": ("barrier",),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
}
_PASSING_ON = (__name__, "torch._", "torch.distributed.c10d_logger", dist.all_reduce.__module__)
_WRAPPERS = (
    "torch.autograd",  # DDP's reducer has no frame of its own
    "torch.nn.parallel",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.fsdp",
    "torch.distributed._composable",
)
_c10d: Any = torch._C._distributed_c10d
_Key: Any = torch._C.DispatchKey
_BACKENDS = (_Key.CUDA, _Key.CPU, _Key.SparseCUDA, _Key.SparseCPU, _Key.Meta)


@dataclass
class Call:
    """One collective. Times are on the host's clock."""

    channel: Channel
    group: Any
    bytes: int
    place: tuple[int, int]
    """The step, and the lap within it."""
    on_gpu: bool
    """Whether NCCL runs it, so that only its kernel tells when."""
    by_wrapper: bool
    """Whether DDP or FSDP made it."""
    start: float = 0.0
    returned: float = 0.0
    end: float | None = None
    awaited: float | None = None
    """If its end is only that of a wait for it: when the wait began."""

    def end_now(self, _: object = None) -> None:
        if self.end is None:
            self.end = time.perf_counter()


class CallLog(ExitStack):
    """Logs from `open` until it is closed. With `marked`, a profiler's trace shows each call."""

    def __init__(self, place: Callable[[], tuple[int, int]], *, marked: bool) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.blocked: list[Interval] = []
        """When the training thread was in a call, or waited for one."""
        self.error: Exception | None = None
        """Our own, which must not reach the script."""
        self._place, self._marked = place, marked
        self._thread = threading.get_ident()
        self._channels: dict[tuple[str, Any, int | None], Channel] = {}
        self._unfinished: dict[int, tuple[Call, Any, set[int]]] = {}
        """Calls that have no future, by their work's id: the work, and their buffers' addresses."""
        self._running: list[tuple[Call, Any]] = []
        """Calls that have a future, with it."""
        self._backward_pass = -1

    def open(self) -> None:
        # Dropping a library removes its kernels.
        libraries = [torch.library.Library("c10d", "IMPL")]
        self.callback(libraries.clear)
        for name, operators in _OPERATORS.items():
            for operator in operators:
                if hasattr(torch.ops.c10d, operator):
                    kernel = partial(self._run, name, getattr(torch.ops.c10d, operator).default)
                    _register(libraries[0], operator, kernel)
        if hasattr(torch.ops._c10d_functional, "wait_tensor"):
            libraries.append(torch.library.Library("_c10d_functional", "IMPL"))
            _register(libraries[1], "wait_tensor", self._wait_for_tensor)
        for owner in (_c10d.Work, torch._C.Future):
            self._wrap(owner, "wait", self._wait_for_work)

    def _wrap(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called in a method's place, with the method as its first argument."""
        real = vars(owner)[name]
        self.callback(setattr, owner, name, real)
        setattr(owner, name, _untraced(partial(wrapper, getattr(owner, name))))

    def _group_of(self, boxed: Any) -> Any:
        return dist.ProcessGroup.unbox(boxed)

    def _follow_result(self, call: Call, boxed: Any, tensors: list[torch.Tensor]) -> None:
        self._follow(call, _c10d.Work.unbox(boxed), tensors)

    def _run(self, name: str, operator: Any, *args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            tensors, call = _tensors_in(args), None
            try:
                call = self._describe(name, operator, args, tensors[0])
            except Exception as error:
                self.error = error
            pass_on = partial(operator._op_dk, _backend_key(tensors[0]), *args)
            if not call:
                return pass_on()
            self.calls.append(call)
            mark = f"{MARK}{len(self.calls) - 1}"
            with torch.profiler.record_function(mark) if self._marked else nullcontext():
                call.start = time.perf_counter()
                result = pass_on()
                call.returned = self._unblock(call.start)
            if not call.on_gpu:
                try:
                    work = result[-1] if isinstance(result, tuple) else result
                    self._follow_result(call, work, tensors)
                    self._watch_end_of_backward()
                except Exception as error:
                    self.error = error
            return result

    def _describe(self, name: str, operator: Any, args: Any, first: torch.Tensor) -> Call | None:
        given = dict(zip((each.name for each in operator._schema.arguments), args))
        group = self._group_of(given["process_group"])
        if first.is_meta or group.size() == 1:
            return None
        key = name, group, given.get("dst", given.get("src"))
        if key not in self._channels:
            self._channels[key] = _channel(*key)
        # The larger of input and output is the whole message, as nccl-tests counts it.
        size = 0 if name == "barrier" else max(sum(map(_bytes_of, _tensors_in(x))) for x in args)
        on_gpu = first.is_cuda and dist.get_backend(group) not in ("gloo", "mpi")
        return Call(self._channels[key], group, size, self._place(), on_gpu, _called_by_wrapper())

    def _follow(self, call: Call, work: Any, tensors: list[torch.Tensor]) -> None:
        """Arrange to learn when the call ends."""
        if work is None:
            call.end_now()
            return
        if call.channel.name not in MESSAGES:
            with suppress(RuntimeError):  # gloo's reduce-scatter has no future either
                future = work.get_future()
                future.add_done_callback(call.end_now)
                self._running.append((call, future))
                return
        self._unfinished[id(work)] = call, work, set(map(_address_of, tensors))

    def _wait_for_work(self, wait: Any, work: Any, *args: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = wait(work, *args, **options)
        self._waited(began, [id(work)])
        return result

    def _wait_for_tensor(self, tensor: torch.Tensor) -> Any:
        began, operator = time.perf_counter(), torch.ops._c10d_functional.wait_tensor.default
        with torch._C.DisableTorchFunction():
            key = _backend_key(tensor)
            if not operator.has_kernel_for_dispatch_key(key):
                key = _Key.CompositeExplicitAutograd
            result = operator._op_dk(key, tensor)
            address = _address_of(tensor)
        unfinished = list(self._unfinished.items())
        self._waited(began, [work for work, (_, _, buffers) in unfinished if address in buffers])
        return result

    def _waited(self, began: float, works: list[int]) -> None:
        ended = self._unblock(began)
        for work in works:
            if work in self._unfinished:
                call = self._unfinished.pop(work)[0]
                call.awaited, call.end = began, ended

    def _unblock(self, began: float) -> float:
        now = time.perf_counter()
        if threading.get_ident() == self._thread:
            self.blocked.append((began, now))
            # A future's callback runs in another thread, which may not get the GIL in this step.
            for call, future in self._running:
                if future.done():
                    call.end_now()
            self._running = [each for each in self._running if each[0].end is None]
        return now

    def _watch_end_of_backward(self) -> None:
        """DDP waits in C++, in a callback that it queues after its last all-reduce has begun.

        So one that is queued during an all-reduce runs before that wait, and one that it queues in
        turn runs after it.
        """
        current = torch._C._current_graph_task_id()
        if current not in (-1, self._backward_pass):
            self._backward_pass = current
            queue: Any = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(partial(self._backward_ended, time.perf_counter())))

    def _backward_ended(self, began: float) -> None:
        self._unblock(began)


class OlderCallLog(CallLog):
    """For releases of torch in which a kernel cannot look into its process group or its work.

    The group's Python methods show both. A call that comes by none of them is DDP's, on
    `ddp_group`, and is known to have ended only when the backward pass has.
    """

    def __init__(self, place: Callable[[], tuple[int, int]], ddp_group: Any, *, marked: bool):
        super().__init__(place, marked=marked)
        self._ddp_group = ddp_group
        self._caller = threading.local()
        self._from_cpp: list[Call] = []

    def open(self) -> None:
        super().open()
        kinds = ("all", "reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv")
        for name in list(vars(dist.ProcessGroup)):
            if name.lstrip("_").startswith(kinds):
                self._wrap(dist.ProcessGroup, name, self._call_method)

    def _call_method(self, method: Any, group: Any, *args: Any, **options: Any) -> Any:
        caller = vars(self._caller)
        caller["group"] = group
        try:
            work = method(group, *args, **options)
        finally:
            del caller["group"]
        if "call" in caller:
            self._follow(caller.pop("call"), work, [])
        return work

    def _group_of(self, boxed: Any) -> Any:
        group = vars(self._caller).get("group", self._ddp_group)
        if group is None:
            raise RuntimeError("this release of torch does not tell a C++ caller's process group")
        return group

    def _follow_result(self, call: Call, boxed: Any, tensors: list[torch.Tensor]) -> None:
        if "group" in vars(self._caller):
            self._caller.call = call
        elif torch._C._current_graph_task_id() != -1:
            self._from_cpp.append(call)

    def _backward_ended(self, began: float) -> None:
        ended = self._unblock(began)
        for call in self._from_cpp:
            call.awaited, call.end = began, ended
        self._from_cpp.clear()


def is_older_torch() -> bool:
    return not (hasattr(dist.ProcessGroup, "unbox") and hasattr(_c10d.Work, "unbox"))


def _register(library: Any, operator: str, kernel: Callable[..., Any]) -> None:
    # Every call has this key, even under `inference_mode`, and only the backend's is below it.
    library.impl(operator, _untraced(kernel), "BackendSelect")


def _untraced(function: Callable[..., Any]) -> Any:
    """A plain function, which binds as a method, and which `torch.compile` leaves alone."""
    return never_compiled(lambda *args, **options: function(*args, **options))


def _backend_key(tensor: torch.Tensor) -> Any:
    keys = torch._C._dispatch_keys(tensor)
    return next(key for key in _BACKENDS if keys.has(key))


def _channel(name: str, group: Any, peer: int | None) -> Channel:
    ranks, own = dist.get_process_group_ranks(group), dist.get_rank()
    if name not in MESSAGES:
        return Channel(name, tuple(ranks))
    other = own if peer is None else ranks[peer]  # from any source: it will match no send
    return Channel(name, (own, other) if name == "send" else (other, own))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _bytes_of(tensor: torch.Tensor) -> int:
    parts = [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]
    return sum(part.numel() * part.element_size() for part in parts)


def _address_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _called_by_wrapper() -> bool:
    for frame, _ in walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_PASSING_ON):
            return module.startswith(_WRAPPERS)
    return True  # autograd's own thread, with no Python above the call
