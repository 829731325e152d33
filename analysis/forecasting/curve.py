"""A forecast from the shape of the measured curve, for any code.

The model is of what a unit of work costs in device time, which is the inverse of the efficiency:

    cost(n) = parallel work + serial part * n + communication(n) + network(nodes)

A handful of sizes cannot tell which losses are at work, so every plausible combination is fitted
and averaged. That average is then blended with the trend of the last two sizes, as published
series say it should be. All growths here are logarithms of a ratio of costs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from hpcbench.analysis.forecasting.loss import Loss
from hpcbench.analysis.measurements import GPUS, Setup
from hpcbench.analysis.points import Point

Vector = NDArray[np.float64]

FEWEST_SIZES = 3
_MISFIT = 0.02
"""How far even the right form lies from real measurements, as a share."""
_TERM_ODDS = 0.3
"""The prior odds of each further term."""
_USUAL_NODES = {4: 1 / 3, 8: 2 / 3}
"""GPUs per node, and their odds, for a table that does not say."""
_NODE_LOSS, _NODE_LOSS_MOST = math.log(1.07), math.log(1.4)
"""The usual further loss on first leaving a node, and the most that the band allows for."""
_SATURATED = 0.4
"""A loss per doubling at which more devices hardly add anything."""
_STEEP = 0.03
"""A loss per doubling that is too large to be noise."""
_DRIFT = 0.005
"""The loss a doubling that no measured size shows yet."""
_SMALL_GPUS, _LARGE_GPUS = 16, 128


@dataclass(frozen=True)
class Calibration:
    """The constants that `benchmarks/forecast_backtest.py` fits to published series."""

    weak_share: float = 0.5
    """In weak scaling losses level off: this share of the trend goes on."""
    least_loss: float = 0.02
    """The least that a large job is expected to lose in a doubling."""
    irregularity: float = 1.5
    """The band's low end allows a doubling to lose this many times the series' irregularity."""


@dataclass(frozen=True, slots=True)
class Trend:
    """What the measured sizes say of the cost's growth up to a larger one."""

    doublings: float
    largeness: float
    fitted: float
    disagreement: float
    """The standard deviation among the fits."""
    irregularity: float
    """How much the loss a doubling has changed from one measured size to the next."""
    last_slope: float
    """If each doubling goes on losing what the last one did."""
    last_serial: float
    """If the last loss came from a serial part."""
    levels_off: float
    """1 for weak scaling, 0 for strong scaling or losses that keep steepening; or in between."""
    leaves: float
    """The chance that the size is the first to span nodes."""

    def loss(self, constants: Calibration = Calibration()) -> Loss:
        level = constants.weak_share * min(self.fitted, self.last_slope)
        steep = max(self.fitted, (self.fitted + self.last_serial) / 2)
        growth = self.levels_off * level + (1 - self.levels_off) * steep
        erratic = constants.irregularity * self.irregularity * math.sqrt(self.doublings)
        worse = math.hypot(0.06 * self.doublings + 0.9 * growth, self.disagreement, erratic)
        worse = max(worse, max(self.fitted, self.last_slope) - growth + 0.02 * self.doublings)
        better = math.hypot(0.035 * self.doublings + 0.8 * growth, self.disagreement, erratic / 5)
        growth += _DRIFT * self.doublings
        growth = max(growth, constants.least_loss * self.largeness * self.doublings)
        node = _NODE_LOSS * self.leaves
        return Loss(
            growth + node, growth - better, growth + worse + (_NODE_LOSS_MOST if self.leaves else 0)
        )


def largeness(setup: Setup, size: int) -> float:
    """From 0 for a job on a few nodes to 1 for one that meets many switches and slow nodes."""
    gpus = size * min(_USUAL_NODES) if setup.unit == "nodes" else size
    return min(1, max(0, math.log(gpus / _SMALL_GPUS) / math.log(_LARGE_GPUS / _SMALL_GPUS)))


def chance_of_leaving(setup: Setup, per_node: int | None, last: int, size: int) -> float:
    """The chance that `size` spans nodes although `last` does not."""
    return sum(odds for full, odds in _node_sizes(setup, per_node).items() if last <= full < size)


def trends(
    setup: Setup, points: Sequence[Point], per_node: int | None, sizes: Sequence[int]
) -> list[Trend]:
    """The trend to each of `sizes`, from at least `FEWEST_SIZES` points."""
    every = np.array([*(point.size for point in points), *sizes], float)
    cost = np.array([1 / point.efficiency for point in points])
    noise = np.sqrt([_MISFIT**2 + point.cost.log_variance for point in points])
    fits = [
        (evidence + math.log(odds), growth)
        for odds, terms in _forms(setup, every, points[-1].size, per_node)
        for evidence, growth in _fit(terms, cost, noise)
    ]
    evidences, growths = (np.array(column) for column in zip(*fits, strict=True))
    weights = np.exp(evidences - evidences.max())
    fitted = np.average(growths, axis=0, weights=weights)
    variances = np.average((growths - fitted) ** 2, axis=0, weights=weights)
    last = points[-1]
    # Between close sizes, a slope would be mostly noise.
    before = next((p for p in reversed(points) if p.size * 1.4 <= last.size), points[0])
    serial = max(0, 1 - last.efficiency / before.efficiency) / (last.size - before.size)
    found = []
    for size, growth, variance in zip(sizes, fitted, variances, strict=True):
        doublings = math.log2(size / last.size)
        leaves = chance_of_leaving(setup, per_node, last.size, size)
        weak = {"weak": 1.0, "strong": 0.0, None: 0.5}[setup.scaling]
        found.append(
            Trend(
                doublings=doublings,
                largeness=largeness(setup, size),
                fitted=float(growth),
                disagreement=math.sqrt(variance),
                irregularity=_irregularity(points),
                last_slope=max(0, _slope(before, last)) * doublings,
                last_serial=math.log1p(serial * (size - last.size)),
                levels_off=0 if not leaves and _steepens(setup, points, per_node) else weak,
                leaves=leaves,
            )
        )
    return found


def _slope(smaller: Point, larger: Point) -> float:
    return math.log(smaller.efficiency / larger.efficiency) / math.log2(larger.size / smaller.size)


def _irregularity(points: Sequence[Point]) -> float:
    """The root mean square of the changes in slope, over the last four sizes."""
    slopes = []
    for smaller, larger in pairwise(points[-4:]):
        # Less than a doubling counts as one, or the noise between close sizes would be magnified.
        doublings = max(1, math.log2(larger.size / smaller.size))
        slopes.append(math.log(smaller.efficiency / larger.efficiency) / doublings)
    return math.sqrt(np.mean(np.diff(slopes) ** 2))


def _steepens(setup: Setup, points: Sequence[Point], per_node: int | None) -> bool:
    """Whether the last two losses were growing, or huge, with no node boundary to explain it."""
    earlier, later = (_slope(*pair) for pair in pairwise(points[-3:]))
    crossed = chance_of_leaving(setup, per_node, points[-2].size, points[-1].size)
    return not crossed and (later > earlier > _STEEP or min(earlier, later) > _SATURATED)


def _node_sizes(setup: Setup, per_node: int | None) -> dict[int, float]:
    if per_node is not None:
        return {per_node: 1.0}
    return _USUAL_NODES if setup.unit in (GPUS, "devices") else {}


def _forms(
    setup: Setup, n: Vector, last: int, per_node: int | None
) -> Iterator[tuple[float, list[Vector]]]:
    """Each form of the model, as its prior odds and its terms at the sizes `n`."""
    serial = [n]
    yield _TERM_ODDS, serial  # Nothing is gained at all.
    boundaries = dict.fromkeys(_node_sizes(setup, per_node), 1 / _TERM_ODDS if per_node else 0.5)
    for scaling in [setup.scaling] if setup.scaling else ["weak", "strong"]:
        # An exchange is paid once a step, and in strong scaling a device's steps shrink as 1/n.
        steps = n if scaling == "strong" else np.ones_like(n)
        ring, tree, halo = 1 - 1 / n, np.log2(n), np.sqrt(n)
        exchanges = [steps * tree, halo] if scaling == "strong" else [ring, tree]
        networks: list[tuple[float, list[Vector]]] = [(1.0, [])]
        for size, odds in boundaries.items():
            if n[0] <= size < last:
                nodes = np.ceil(n / size)
                networks += [
                    (odds / 2, [steps * (nodes > 1)]),
                    (odds / 2, [steps * (1 - 1 / nodes)]),
                ]
        for amdahl, exchange, (odds, network) in product(
            ([], serial), ([], *([term] for term in exchanges)), networks
        ):
            terms = [*amdahl, *exchange, *network]
            yield odds * _TERM_ODDS ** len(terms), [np.ones_like(n), *terms]


def _fit(terms: list[Vector], cost: Vector, noise: Vector) -> Iterator[tuple[float, Vector]]:
    """The form's log likelihood, and the log growth of the cost from the largest measured size.

    Nothing, if the form needs a negative loss or more terms than there are sizes.
    """
    measured = len(cost)
    design = np.column_stack([term / term[:measured].max() for term in terms])
    weighted = design[:measured] / (cost * noise)[:, None]
    coefficients, _, rank, _ = np.linalg.lstsq(weighted, 1 / noise, rcond=None)
    if rank == len(terms) and (coefficients > 0).all():
        misfit = float(((weighted @ coefficients - 1 / noise) ** 2).sum())
        # Student's likelihood with 4 degrees of freedom: erratic data leaves every form in play.
        evidence = -(measured + 4) / 2 * math.log1p(misfit / 4)
        model = design @ coefficients
        yield evidence, np.log(model[measured:] / model[measured - 1])
