"""Training that a script captures as a CUDA graph, and then replays.

Nothing may be timed inside a capture, since its events never happen. A replay makes no call that
the hooks could see, so it stands for the backward passes and the update that were captured.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

if TYPE_CHECKING:
    from hpcbench.probe.attach.hooks import TorchHooks


class Captured(NamedTuple):
    backward_passes: int
    has_update: bool


def hook_graphs(hooks: TorchHooks) -> None:
    captured: WeakKeyDictionary[Any, Captured] = WeakKeyDictionary()

    def wrap_begin(begin: Any) -> Any:
        def watched_begin(*args: Any, **kwargs: Any) -> None:
            hooks.begin_capture()
            begin(*args, **kwargs)

        return watched_begin

    def wrap_end(end: Any) -> Any:
        def watched_end(graph: Any, *args: Any, **kwargs: Any) -> None:
            try:
                end(graph, *args, **kwargs)
            finally:
                captured[graph] = Captured(*hooks.end_capture())

        return watched_end

    def wrap_replay(replay: Any) -> Any:
        def watched_replay(graph: Any) -> None:
            work = captured.get(graph)
            loop = hooks.listener() if work and any(work) else None
            if loop:
                loop.before_replay()
            replay(graph)
            if loop and work:
                loop.after_replay(*work)

        return watched_replay

    hooks.patch(torch.cuda.CUDAGraph, "capture_begin", wrap_begin)
    hooks.patch(torch.cuda.CUDAGraph, "capture_end", wrap_end)
    hooks.patch(torch.cuda.CUDAGraph, "replay", wrap_replay)
