"""Forecast the points of published scaling series from their smaller sizes.

    python benchmarks/forecast_backtest.py [SERIES.json ...]

The series in tests/support/published.py are always used; README.md gives the form of more.
Each publisher's series are forecast with constants that were fitted to the others' alone.
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from scipy.optimize import minimize_scalar

from hpcbench.analysis.forecasting import CLIFF, Forecast, from_loss, with_cliff
from hpcbench.analysis.forecasting.curve import FEWEST_SIZES, Calibration, Trend, trends
from hpcbench.analysis.measurements import SAMPLES, Repeat, Setup
from hpcbench.analysis.points import Point
from hpcbench.analysis.series import build_families

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.published import HELD_OUT, REFERENCE, Published

CANDIDATES = [Calibration(*values) for values in product((0.3, 0.5, 0.7, 1), (0, 0.01, 0.02, 0.03))]
IRREGULARITIES = (0, 0.5, 1, 1.5, 2)
CLIFFS = (0, 0.1, 0.2, 0.3, 0.4)
MISSED = 0.05
"""The share of points that the band is fitted to leave out."""


class Constants(NamedTuple):
    curve: Calibration = Calibration()
    cliff: float = CLIFF


class Trial(NamedTuple):
    """One forecast that a later point can check."""

    table: Published
    setup: Setup
    known: Sequence[Point]
    real: Point
    trend: Trend

    def forecast(self, constants: Constants) -> Forecast:
        size = self.real.size
        loss = with_cliff(self.trend.loss(constants.curve), self.setup, size, constants.cliff)
        return from_loss(self.known[-1], size, loss, None, "fit")

    @property
    def leaves(self) -> bool:
        return self.known[-1].size <= (self.table.per_node or 0) < self.real.size


def amdahl(trial: Trial) -> float:
    """The speed-up from the serial fraction that fits best by least squares."""

    def law(serial: float, n: int) -> float:
        return 1 / (serial + (1 - serial) * trial.known[0].size / n)

    def misfit(serial: float) -> float:
        return sum((law(serial, point.size) - point.speedup) ** 2 for point in trial.known)

    return law(minimize_scalar(misfit, bounds=(0, 1), options={"xatol": 1e-9}).x, trial.real.size)


def read_series(path: Path) -> Iterator[Published]:
    for each in json.loads(path.read_text()):
        heading = f"{each['size_unit']},{each['value_kind']}".lower()
        facts = each["workload"], each["scaling"], heading, each["sizes"], each["values"]
        yield Published(*facts, per_node=each["devices_per_node"], publisher=each["publisher"])


def trials(table: Published, per_node: int | None) -> Iterator[Trial]:
    setup = Setup(table.scaling, "GPUs" if "gpus" in table.heading else "nodes", "table", SAMPLES)
    repeats = []
    for size, value in zip(table.sizes, table.values, strict=True):
        work = size if table.scaling == "weak" else 1
        rate = work / value if "time" in table.heading else value
        repeats.append(
            Repeat(setup=setup, name="", source="", fingerprint="", size=size, throughput=rate)
        )
    points = build_families(repeats, 0.7)[0].members[0].points
    for count in range(FEWEST_SIZES, len(points)):
        known = points[:count]
        if later := [p for p in points if p.size / known[-1].size in (2, 4)]:
            found = trends(setup, known, per_node, [point.size for point in later])
            yield from (
                Trial(table, setup, known, *pair) for pair in zip(later, found, strict=True)
            )


def calibrate(found: Sequence[Trial]) -> Constants:
    """The constants with the least error. Neither outliers nor one publisher may dominate."""
    counts = Counter(trial.table.publisher for trial in found)

    def error(constants: Calibration) -> float:
        total = 0.0
        for trial in found:
            real = math.log(trial.known[-1].efficiency / trial.real.efficiency)
            miss = abs(trial.trend.loss(constants).expected - real)
            total += math.sqrt((miss + 0.01) / counts[trial.table.publisher])
        return total

    def interval_score(constants: Constants) -> float:
        """Gneiting and Raftery's: the band's width, and a penalty for the distance outside it."""
        total = 0.0
        for trial in found:
            ahead, real = trial.forecast(constants), trial.real.speedup
            outside = max(0, math.log(ahead.low / real), math.log(real / ahead.high))
            score = math.log(ahead.high / ahead.low) + 2 / MISSED * outside
            total += score / counts[trial.table.publisher]
        return total

    curve = min(CANDIDATES, key=error)
    bands = [
        Constants(replace(curve, irregularity=irregularity), cliff)
        for irregularity, cliff in product(IRREGULARITIES, CLIFFS)
    ]
    return min(bands, key=interval_score)


def show(label: str, found: Sequence[Trial], constants: dict[str, Constants]) -> None:
    if not found:
        return
    pairs = [(t.forecast(constants[t.table.publisher]), t.real.speedup) for t in found]
    errors = sorted(abs(ahead.speedup / real - 1) for ahead, real in pairs)
    print(
        f"{label:28}{len(found):6}{median(errors):8.1%}{errors[len(errors) * 9 // 10]:8.0%}"
        f"{median(abs(amdahl(t) / t.real.speedup - 1) for t in found):8.1%}"
        f"{sum(ahead.speedup > real for ahead, real in pairs) / len(found):7.0%}"
        f"{sum(ahead.low <= real <= ahead.high for ahead, real in pairs) / len(found):8.0%}"
        f"{median(ahead.high / ahead.low for ahead, _ in pairs):7.2f}"
    )


def main(paths: Sequence[str]) -> None:
    tables = [*REFERENCE, *HELD_OUT, *(each for path in paths for each in read_series(Path(path)))]
    found = [trial for table in tables for trial in trials(table, table.per_node)]
    publishers = sorted({trial.table.publisher for trial in found})
    constants = {p: calibrate([t for t in found if t.table.publisher != p]) for p in publishers}
    print(f"{len(tables)} series. Fitted to all: {calibrate(found)}")
    print(f"{'':28} count  median   90th  Amdahl   over in band  width")
    groups: dict[str, Callable[[Trial], bool]] = {
        "All": lambda t: True,
        "2 x the largest size": lambda t: t.trend.doublings == 1,
        "4 x the largest size": lambda t: t.trend.doublings == 2,
        "Weak scaling": lambda t: t.table.scaling == "weak",
        "Strong scaling": lambda t: t.table.scaling == "strong",
        "256 GPUs or more": lambda t: t.setup.unit == "GPUs" and t.real.size >= 256,
        "Leaving a node": lambda t: t.leaves,
    }
    for label, belongs in groups.items():
        show(label, list(filter(belongs, found)), constants)
    blind = [trial for table in tables for trial in trials(table, None) if trial.leaves]
    show("  with no node size given", blind, constants)
    for publisher in publishers:
        show(publisher, [t for t in found if t.table.publisher == publisher], constants)
    print(f"With the constants that hpcbench uses, {Constants()}:")
    for label, belongs in groups.items():
        show(label, list(filter(belongs, found)), dict.fromkeys(publishers, Constants()))


if __name__ == "__main__":
    main(sys.argv[1:])
