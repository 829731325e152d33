"""Groups measurements into series by set-up, and series that differ in cores into families."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from hpcbench.analysis.forecasting import Forecast, forecast
from hpcbench.analysis.machine import Machine
from hpcbench.analysis.measurements import CPU_RANKS, MAX_SIZE, Repeat, Setup, distinct_values
from hpcbench.analysis.points import Point, next_point
from hpcbench.analysis.recommendation import (
    IMPLAUSIBLE,
    NEAR_BEST,
    SizeChoice,
    cheapest,
    choose_size,
    curve,
)
from hpcbench.errors import InputError
from hpcbench.spec import Scaling
from hpcbench.store.folder import SMOKE
from hpcbench.text import counted, listing, one_line, singular

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

_BATCH_TOLERANCE = 0.25
"""Steps vary in size with the length of their texts, and at the end of an epoch."""
_DIGESTS = ("file ", "script checksum", "prepared.")
"""Traits that tell a reader least, and so are the last to be put in a label."""


@dataclass(frozen=True, eq=False)
class Series:
    """The points of one set-up, from the baseline up."""

    number: int
    setup: Setup
    name: str
    qualifiers: tuple[str, ...]
    """What sets it apart from other series of the same name and scaling, cores aside."""
    points: Sequence[Point]
    machine: Machine
    """Where its baseline was measured."""
    threshold: float
    forecast_sizes: tuple[int, ...] = ()
    """By default, 2 and 4 times the largest measured size."""
    shared: frozenset[str] = frozenset()
    """The parts of its label that every series of the analysis has."""

    @property
    def baseline(self) -> Point:
        return self.points[0]

    @property
    def measurements(self) -> list[Repeat]:
        return [each for point in self.points for each in point.measurements]

    @property
    def counts_tokens(self) -> bool:
        return all(point.metrics.tokens_per_s for point in self.points)

    @property
    def is_overstated(self) -> bool:
        """Whether Trainer's own figures show the sign of a run that was resumed or cut short."""
        is_implausible = any(point.efficiency > IMPLAUSIBLE for point in self.points)
        return self.setup.method.is_from_trainer and is_implausible

    @property
    def why_no_hours(self) -> str | None:
        """Why its speed is probably not that of a production run."""
        # A program that is timed as a whole runs in full in a smoke test too.
        if SMOKE in dict(self.setup.identity) and self.setup.method.is_verified:
            return "a smoke test runs too few steps to give hours; submit the campaign itself"
        if self.is_overstated:
            return (
                f"an efficiency over {IMPLAUSIBLE:.0%} in Trainer's own figures points to a run "
                "that was resumed or stopped early; leave it out, or time whole runs"
            )
        return None

    @cached_property
    def choice(self) -> SizeChoice:
        return choose_size(self.points, self.threshold, self.machine)

    @property
    def recommended(self) -> Point:
        """The size to run on, or the baseline where the measurements support no choice."""
        return self.choice.chosen.point if self.choice.chosen else self.baseline

    @property
    def per_node(self) -> int | None:
        """The size that fills a node, where known."""
        return self.points[-1].measurements[0].per_node

    @cached_property
    def forecast(self) -> list[Forecast]:
        last = self.points[-1].size
        return self.forecast_at(self.forecast_sizes or (2 * last, 4 * last))

    def forecast_at(self, sizes: Sequence[int]) -> list[Forecast]:
        """The forecasts at those of `sizes` that can be forecast, from the smallest up."""
        return forecast(self.setup, self.points, self.per_node, sizes)

    @property
    def rank(self) -> str:
        """What cores are counted per."""
        return "rank" if self.setup.unit == CPU_RANKS else singular(self.setup.unit)

    @property
    def cores(self) -> str | None:
        cpus = self.setup.cpus_per_gpu
        return None if cpus is None else f"{counted(cpus, 'cores')} per {self.rank}"

    @property
    def label_parts(self) -> list[str]:
        scaling = self.setup.scaling and f"{self.setup.scaling} scaling"
        return list(filter(None, [self.name, scaling, *self.qualifiers, self.cores]))

    @property
    def label(self) -> str:
        return ", ".join(self.label_parts)

    @property
    def family_label(self) -> str:
        return ", ".join(part for part in self.label_parts if part != self.cores)

    @property
    def short_label(self) -> str:
        """What sets it apart from the other series; empty if there are none."""
        return ", ".join(part for part in self.label_parts if part not in self.shared)

    @property
    def short_family_label(self) -> str:
        return ", ".join(p for p in self.label_parts if p not in self.shared and p != self.cores)

    def sized(self, size: int) -> str:
        return counted(size, self.setup.unit)


@dataclass(frozen=True, eq=False)
class Family:
    """Series that differ only in cores per GPU, from the fewest up."""

    members: Sequence[Series]

    @cached_property
    def best(self) -> dict[int, float]:
        """The lowest cost at each size."""
        points = grouped((p for each in self.members for p in each.points), lambda p: p.size)
        return {size: min(p.cost.value for p in points[size]) for size in sorted(points)}

    @cached_property
    def lead(self) -> Series:
        """The series with the fewest cores that cost about as little as any."""
        curves = [curve(series.points, series.machine) for series in self.members]
        return self.members[cheapest(curves, NEAR_BEST)]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def build_families(
    measurements: Iterable[Repeat], threshold: float, forecast_sizes: Sequence[int] = ()
) -> list[Family]:
    """Sort measurements into series, numbered by their scaling and label."""
    if not all(1 <= size <= MAX_SIZE for size in forecast_sizes):
        raise InputError(f"--forecast: give sizes from 1 to {MAX_SIZE:,}, such as 64,256")
    by_setup = _split_layouts(_by_scaling_seen(_by_setup(measurements)))
    by_family = grouped(by_setup, lambda setup: replace(setup, cpus_per_gpu=None))
    names = {
        shared: listing(sorted({each.name for setup in setups for each in by_setup[setup]}), 3)
        for shared, setups in by_family.items()
    }
    qualifiers: dict[Setup, tuple[str, ...]] = {}
    for same_name in grouped(by_family, lambda shared: (names[shared], shared.scaling)).values():
        qualifiers |= _qualifiers(same_name)
    order = sorted(by_family, key=lambda s: (s.scaling or "~", names[s], _natural(qualifiers[s])))
    families, number = [], 0
    for shared in order:
        members = []
        for setup in sorted(by_family[shared], key=lambda setup: setup.cpus_per_gpu or 0):
            number += 1
            points = _points(by_setup[setup])
            series = Series(
                number=number,
                setup=setup,
                name=names[shared],
                qualifiers=qualifiers[shared],
                points=points,
                machine=min(by_setup[setup], key=lambda each: each.size).machine,
                threshold=threshold,
                forecast_sizes=tuple(forecast_sizes),
            )
            members.append(series)
        families.append(members)
    common = _shared_parts([series for members in families for series in members])
    return [Family([replace(series, shared=common) for series in each]) for each in families]


def _points(repeats: Sequence[Repeat]) -> list[Point]:
    by_size = grouped(repeats, lambda each: each.size)
    points: list[Point] = []
    for size in sorted(by_size):
        points.append(next_point(points, by_size[size]))
    return points


def _shared_parts(every: Sequence[Series]) -> frozenset[str]:
    """The name is kept in short labels if one of several series would otherwise have none."""
    parts = [frozenset(series.label_parts) for series in every]
    common = frozenset.intersection(*parts) if parts else frozenset()
    return common - {every[0].name} if len(parts) > 1 and common in parts else common


def _by_setup(measurements: Iterable[Repeat]) -> dict[Setup, list[Repeat]]:
    """Group by set-up. What one run failed to record is taken from the rest, if they agree."""
    as_read = grouped(measurements, lambda each: each.setup)
    settled: dict[Setup, list[Repeat]] = {}
    for asked, setups in grouped(as_read, lambda setup: replace(setup, observed=())).items():
        seen = distinct_values(setup.observed for setup in setups)
        agreed = {key: values[0] for key, values in seen.items() if len(values) == 1}
        for setup in setups:
            identity = (*asked.identity, *sorted((agreed | dict(setup.observed)).items()))
            settled.setdefault(replace(asked, identity=identity), []).extend(as_read[setup])
    return settled


def _by_scaling_seen(by_setup: dict[Setup, list[Repeat]]) -> dict[Setup, list[Repeat]]:
    """A user's program may ignore the batch it is given: its steps show its true scaling."""
    seen: dict[Setup, list[Repeat]] = {}
    for setup, members in by_setup.items():
        scalings = scalings_seen(members) if setup.is_program else []
        if setup.is_program and setup.scaling not in scalings:
            scaling = scalings[0] if scalings else None
            setup = replace(setup, scaling=scaling, asked_scaling=setup.scaling)
        seen.setdefault(setup, []).extend(members)
    return seen


def scalings_seen(measurements: Sequence[Repeat]) -> list[Scaling]:
    """The scalings that fit the samples or tokens in the steps; both, where those are not known."""
    batches = [(each.size, batch) for each in measurements if (batch := each.batch)]

    def is_constant(values: list[float]) -> bool:
        return not values or max(values) <= (1 + _BATCH_TOLERANCE) * min(values)

    fits: dict[Scaling, bool] = {
        "weak": is_constant([batch / size for size, batch in batches]),
        "strong": is_constant([batch for _, batch in batches]),
    }
    return [scaling for scaling, holds in fits.items() if holds]


def _split_layouts(by_setup: dict[Setup, list[Repeat]]) -> dict[Setup, list[Repeat]]:
    """One size spread over different numbers of nodes is not a repeat."""
    split = {}
    for setup, members in by_setup.items():
        sizes = {each.size for each in members}
        layouts = {(each.size, each.nodes) for each in members}
        if len(layouts) == len(sizes):
            split[setup] = members
            continue
        for share, group in grouped(members, lambda each: each.size / (each.nodes or 1)).items():
            identity = (*setup.identity, (f"{setup.unit} per node", f"{share:g}"))
            split[replace(setup, identity=identity)] = group
    return split


def _qualifiers(setups: Sequence[Setup]) -> dict[Setup, tuple[str, ...]]:
    """For each set-up: what its user varied, and then just enough to tell it from the others."""
    units = {s: {"size in": s.unit, "in": s.rate.label if s.rate else "s"} for s in setups}
    traits = {setup: dict(setup.identity) | units[setup] for setup in setups}
    chosen = list(dict.fromkeys(key for setup in setups for key in setup.named))

    def distinct(keys: list[str]) -> int:
        return len({(setup.timing, *map(traits[setup].get, keys)) for setup in setups})

    keys = dict.fromkeys(key for each in traits.values() for key in each)
    for key in sorted(keys, key=lambda key: key.startswith(_DIGESTS)):
        if (so_far := distinct(chosen)) == len(setups):
            break
        if distinct([*chosen, key]) > so_far:
            chosen.append(key)
    labels = {}
    for setup in setups:
        shown = dict(setup.traits) | units[setup]
        timing = [setup.method.label] if setup.method.label else []
        labels[setup] = (*(one_line(f"{k} {shown[k]}", 90) for k in chosen if k in shown), *timing)
    # Set-ups may differ only in text that was redacted or cut short.
    for alike in grouped(setups, labels.__getitem__).values():
        for position, setup in enumerate(alike if len(alike) > 1 else [], 1):
            labels[setup] += (f"variant {position}",)
    return labels


def _natural(words: Iterable[str]) -> list[str]:
    """A sort key that puts 8 before 16."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), word) for word in words]
