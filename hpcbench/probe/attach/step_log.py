"""The order of a step's events, to tell validation that leaves gradients on from training.

Force fields and physics-informed networks differentiate by their inputs when they validate, so
such a call looks like training until no weight's gradient has come through it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hpcbench.probe.counter import Call
from hpcbench.probe.sensors.batches import LoaderPass


class Fetch(NamedTuple):
    """A batch that is not yet known to be training data."""

    loader_pass: LoaderPass
    samples: int | None
    batch: Any


class StepLog:
    """Each event is a place among the step's laps, with the fetch or call that began there."""

    def __init__(self) -> None:
        self.events: list[tuple[int, LoaderPass | Call | None]] = []

    def unused_passes(self, untrained: Collection[Call]) -> dict[LoaderPass, list[Call]]:
        """Those of which at least half of the batches led only to calls that did not train."""
        batches: list[tuple[LoaderPass, list[Call]]] = []
        for _, event in self.events:
            if isinstance(event, LoaderPass):
                batches.append((event, []))
            elif event and batches:
                batches[-1][1].append(event)
        unused: dict[LoaderPass, list[Call]] = {}
        votes: Counter[LoaderPass] = Counter()
        for loader_pass, calls in batches:
            idle = [call for call in calls if call in untrained]
            if idle:
                unused.setdefault(loader_pass, []).extend(idle)
            if calls and not loader_pass.trains:
                votes[loader_pass] += 1 if len(idle) == len(calls) else -1
        return {each: unused[each] for each, vote in votes.items() if vote >= 0}

    def spans(self, of: Collection[object]) -> Iterator[tuple[int, int | None]]:
        """The laps from each of these events to the next of any kind."""
        ends: list[int | None] = [place for place, _ in self.events[1:]]
        for (start, event), end in zip(self.events, [*ends, None]):
            if event in of:
                yield start, end
