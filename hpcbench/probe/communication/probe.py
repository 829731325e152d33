"""One rank's part in measuring communication: steps without it, and collectives without steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator
from statistics import fmean, median

import torch
import torch.distributed as dist

from hpcbench.probe.communication.collectives import CollectiveTimer
from hpcbench.probe.communication.skipping import (
    SkippedExchange,
    Traffic,
    why_ddp_must_exchange,
)
from hpcbench.probe.facts import Communication
from hpcbench.probe.rank_sync import RankSync
from hpcbench.probe.sensors.devices import Device, is_sharded
from hpcbench.probe.sensors.environment import compile_seconds
from hpcbench.probe.sensors.model import ModelProbe
from hpcbench.probe.timeline import Timeline


class CommunicationProbe:
    """Fills in a rank's `Communication`."""

    def __init__(self, model: ModelProbe, found: Communication) -> None:
        self._model, self._found = model, found
        self._traffic: Traffic = defaultdict(list)
        self._steps = 1

    def why_unavailable(self) -> str | None:
        """Why steps cannot be run without their exchange, if they cannot."""
        if self._model.may_be_split and self._model.parallel():
            return (
                "the model's wrapper spans only some of the ranks, and others' traffic is not seen"
            )
        if not self._model.parallel():
            return "the model is in no DDP or FSDP wrapper; give the Recorder the wrapped model"
        return next(filter(None, map(why_ddp_must_exchange, self._model.wrappers)), None)

    def steps_without_exchange(self, steps: int, timeline: Timeline) -> Generator[None, None, None]:
        """Each `yield` lets the script run a step.

        The first follows a pause, and is not timed. Nor is any until `torch.compile`, which may
        notice the change, has stopped compiling.
        """
        found, first, counts = self._found, timeline.steps + 1, []
        with SkippedExchange() as skipped:
            skipped.cut_off(self._model.model, self._model.wrappers)
            for _ in range(steps):
                compiled_s = compile_seconds()
                yield
                counts.append(skipped.collectives_run())
                if compile_seconds() != compiled_s:
                    first = timeline.steps
        found.collectives_run = median(after - before for before, after in zip(counts, counts[1:]))
        found.weights_checksum = self._model.weights()[0]
        if not skipped.skipped_any:
            found.obstacle = "the model's wrapper made no exchange that could be left out"
            return
        self._traffic, self._steps = skipped.traffic, steps
        series = timeline.read()
        if first >= timeline.steps:
            found.obstacle = "the steps without exchange kept compiling"
        laps = {name: column[first:] for name, column in series.laps.items()}
        waits = [laps[name] for name in ("wait", "collective") if name in laps]
        found.first_step = first
        found.compute_s = [
            step_s - sum(waits_s) for step_s, *waits_s in zip(series.time_s[first:], *waits)
        ]
        if laps.get("forward") and laps.get("backward"):
            found.passes_s = fmean(laps["forward"]) + fmean(laps["backward"])

    def has_gradients(self) -> bool:
        """Whether the ranks exchange anything, by whatever means."""
        return bool(self._model.parallel()) or is_sharded(self._model.model)

    def time_collectives(
        self, device: Device, ranks: RankSync, per_node: int, tick: Callable[[], None]
    ) -> None:
        """Every rank must call it."""
        found, timer = self._found, CollectiveTimer(device, ranks, tick)
        if device.kind == "cuda":
            torch.cuda.empty_cache()  # NCCL's buffers for a new group cannot use torch's cache
        # With experts or pipeline stages, ranks hold different weights.
        size = int(ranks.agree("gradient size", str(max(self._model.gradient_bytes(), 4))))
        found.all_ranks = timer.all_reduce(size)
        if per_node == ranks.size:
            found.one_node = found.all_ranks
        elif per_node > 1:
            node, _ = dist.new_subgroups(per_node)
            found.one_node = timer.all_reduce(size, node)
        if ranks.all("replay", bool(self._traffic)):
            found.exchanges = timer.replay(self._traffic, self._steps, per_node)
