"""One rank's part in measuring communication: watched steps, and collectives without steps."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from hpcbench.probe.communication.collectives import CollectiveTimer, group_of_node
from hpcbench.probe.communication.watching import Watcher
from hpcbench.probe.facts import Communication
from hpcbench.probe.progress import Progress
from hpcbench.probe.rank_sync import RankSync
from hpcbench.probe.sensors.devices import Device, is_sharded
from hpcbench.probe.sensors.environment import compile_seconds
from hpcbench.probe.sensors.model import ModelProbe
from hpcbench.probe.timeline import Timeline
from hpcbench.probe.watch_facts import Channel
from hpcbench.text import one_line


class CommunicationProbe:
    """Fills in a rank's `Communication`."""

    def __init__(self, model: ModelProbe | None, device: Device, found: Communication) -> None:
        self._model, self._device, self._found = model, device, found
        self._watcher: Watcher | None = None
        self._groups: dict[Channel, Any] = {}

    def watch_steps(
        self, steps: int, timeline: Timeline, progress: Progress
    ) -> Generator[None, None, None]:
        """Each `yield` lets the script run a step. If its loop ends, the steps so far count.

        The first follows a pause, and is left out. So is any until `torch.compile` has stopped
        compiling.
        """
        watcher = Watcher(timeline, self._ddp_group(), on_gpu=self._device.kind == "cuda")
        self._watcher = watcher
        with self._never_failing():
            watcher.start()
        if self._found.obstacle:
            watcher.stop()
        try:
            for number in range(steps):
                compiled_s = compile_seconds()
                yield
                watcher.end_step(typical=number > 0 and compile_seconds() == compiled_s)
        finally:
            self._watcher = None
            with progress.computing("measuring communication"), self._never_failing():
                watcher.stop()
                if not self._found.obstacle:
                    self._found.steps, self._groups = watcher.read(), watcher.groups
                    self._found.channels = list(watcher.groups)
                    self._found.knows_ends = watcher.knows_ends

    def saw(self, batch: Any) -> None:
        if self._watcher:
            self._watcher.saw(batch)

    def has_gradients(self) -> bool:
        """Whether the model is known, and the ranks exchange anything, by whatever means."""
        model = self._model
        return bool(model and (self._groups or model.parallel() or is_sharded(model.model)))

    def time_collectives(self, ranks: RankSync, per_node: int, tick: Callable[[], None]) -> None:
        """Every rank must call it."""
        assert self._model
        found, timer = self._found, CollectiveTimer(self._device, ranks, tick)
        if self._device.kind == "cuda":
            torch.cuda.empty_cache()  # NCCL's buffers for a new group cannot use torch's cache
        # With experts or pipeline stages, ranks hold different weights.
        size = int(ranks.agree("gradient size", str(max(self._model.gradient_bytes(), 4))))
        found.all_ranks = timer.all_reduce(size)
        if per_node == ranks.size:
            found.one_node = found.all_ranks
        elif per_node > 1 and (node := group_of_node(ranks, per_node)):
            found.one_node = timer.all_reduce(size, node)
        found.alone_s = timer.replay(found.steps, self._groups)

    def _ddp_group(self) -> Any:
        if self._model and self._model.wrappers:
            return self._model.wrappers[0].process_group
        return dist.group.WORLD if len(dist.distributed_c10d._world.pg_map) == 1 else None

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        """Watching rests on torch's internals and on CUPTI, and must not cost a run its result."""
        try:
            yield
        except Exception as error:
            reason = one_line(str(error) or type(error).__name__, 300)
            self._found.obstacle = f"the collectives could not be watched: {reason}"
