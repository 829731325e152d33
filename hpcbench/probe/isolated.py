"""Timing the loader, the network and a checkpoint, each with no training beside it.

Each may fail, or find no time. That must never cost a run the figures that it already has.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcbench.errors import HpcbenchError
from hpcbench.probe.facts import RankReport
from hpcbench.probe.progress import Progress
from hpcbench.probe.rank_sync import RankSync, has_group
from hpcbench.probe.sensors import loaders
from hpcbench.probe.sensors.deadline import time_left_s
from hpcbench.probe.settings import Settings
from hpcbench.text import one_line

if TYPE_CHECKING:
    from hpcbench.probe.communication.probe import CommunicationProbe
    from hpcbench.probe.sensors.checkpoint import CheckpointProbe


@dataclass(frozen=True)
class IsolatedBenchmarks:
    """Adds to a rank's report. Every rank must make the same calls."""

    settings: Settings
    report: RankReport
    ranks: RankSync
    progress: Progress

    @property
    def _worthwhile(self) -> bool:
        failed = self.report.stopped_by == "invalid" or self.report.late_error
        return not failed and self.ranks.size == self.settings.ranks

    def loader(self, loader: Iterable[Any] | None) -> None:
        startup_s = self.report.series.first_wait_s or 0
        if loader is not None and self._worthwhile and time_left_s() > startup_s:
            self.progress.enter("timing the loader")
            with suppress(Exception):  # not every loader can be iterated again
                self.report.loader_batch_s = loaders.time_alone(loader, self.progress.tick)

    def collectives(self, probe: CommunicationProbe | None) -> None:
        if self.ranks.size == 1:
            return
        self.progress.enter("timing collectives")
        able = self._worthwhile and has_group() and probe and probe.has_gradients()
        if self.ranks.all("collectives", bool(able)):
            assert probe
            per_node = self.settings.ranks_per_node
            try:
                probe.time_collectives(self.ranks, per_node, self.progress.tick)
            except RuntimeError as error:
                self.report.communication.alone_error = one_line(str(error), 300)

    def checkpoint(self, probe: CheckpointProbe | None) -> None:
        folder, report = self.settings.checkpoint_folder, self.report
        if not (folder and self.ranks.all("checkpoint", self._worthwhile)):
            return
        self.progress.enter("timing a checkpoint")
        try:
            if not probe:
                raise HpcbenchError("the model is unknown; write Recorder(model)")
            report.checkpoint = probe.measure(Path(folder), report.rank, self.progress.tick)
        except HpcbenchError as error:
            report.checkpoint_error = str(error)
