"""One run as a chain of checkpointing jobs under a wall limit. Pure; all times are in hours."""

import math
from dataclasses import astuple, dataclass

from hpcbench.analysis.formatting import duration
from hpcbench.errors import SettingError

_ROUND_MINUTES = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 360, 480, 720, 1440)
_MOST_FAILURES_PER_INTERVAL = 3
_SLACK = 1e-9
"""Keeps a quotient that is whole on paper from being rounded the wrong way."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Overheads:
    """What a run spends besides training."""

    validation: float = 0
    other_pauses: float = 0
    """The two are hours for each hour of training steps."""
    startup: float = 0
    load: float = 0
    """Reading the checkpoint, in every job but the first."""
    save: float = 0
    every: float = math.inf
    """The training between two checkpoints, with its pauses."""
    saves_before_limit: bool = True
    """If not, a job is killed at the limit and loses what it trained since its last checkpoint."""
    failure_rate: float = 0
    """Failures of the whole job in an hour."""
    limit: float = math.inf


@dataclass(frozen=True, slots=True)
class RunHours:
    """One run's wall hours, by what they are spent on."""

    training: float
    validation: float = 0
    other_pauses: float = 0
    startup: float = 0
    checkpoints: float = 0
    lost: float = 0

    @property
    def total(self) -> float:
        return math.fsum(astuple(self))


def plan_chain(training: float, costs: Overheads) -> tuple[int, RunHours]:
    """The jobs that `training` takes, and their hours. Raises `SettingError` if it never ends."""
    restart = costs.startup + costs.load
    room = costs.limit - restart
    if room <= 0:
        problem = f"{duration(restart)} leave no time in a job of {duration(costs.limit)}"
        raise SettingError("startup", f"{problem}; raise slurm.max_time")
    running = training * (1 + costs.validation + costs.other_pauses)
    lost = running * _lost_share(min(running, costs.every, room), costs)
    # Lost work is done again, and takes its place in the jobs like any other.
    work, full_jobs, saves, cut_off = running + lost, 0, 0, 0.0
    if work + _saves_in(work, costs) * costs.save > room + _SLACK:
        trained, saves, cut_off = _full_job(room, costs)
        full_jobs = math.ceil(work / trained - _SLACK) - 1
        work -= full_jobs * trained
    if full_jobs and not costs.saves_before_limit:
        lost += full_jobs * cut_off + costs.load  # The first job, with nothing to load, runs on.
    return full_jobs + 1, RunHours(
        training=training,
        validation=training * costs.validation,
        other_pauses=training * costs.other_pauses,
        startup=costs.startup + full_jobs * restart,
        checkpoints=(full_jobs * saves + _saves_in(work, costs)) * costs.save,
        lost=lost,
    )


def _saves_in(training: float, costs: Overheads) -> int:
    return math.floor(training / costs.every + _SLACK)


def _full_job(room: float, costs: Overheads) -> tuple[float, int, float]:
    """A job that runs to the limit: the training that it keeps, its saves, and the hours lost."""
    saves = math.floor(room / (costs.every + costs.save) + _SLACK)
    trained = saves * costs.every if saves else 0
    rest = max(0, room - trained - saves * costs.save)
    if costs.saves_before_limit:
        if rest > costs.save + _SLACK:
            trained, saves = trained + rest - costs.save, saves + 1
        rest = 0
    if not trained:
        raise SettingError(
            "checkpoint",
            f"a job of {duration(costs.limit)} ends before it has saved one; shorten "
            "checkpoint.every or checkpoint.takes, or raise slurm.max_time",
        )
    return trained, saves, rest


def _lost_share(interval: float, costs: Overheads) -> float:
    """The time lost to failures, per hour of training, with a checkpoint after each `interval`.

    Failures come at random. To first order, each costs half an interval and a restart.
    """
    exposed = costs.failure_rate * (interval + costs.save)
    restarting = costs.failure_rate * (costs.startup + costs.load)
    if exposed + restarting > _MOST_FAILURES_PER_INTERVAL:
        raise SettingError(
            "failures_per_1000_node_days",
            f"a failure every {duration(1 / costs.failure_rate)} would hardly let a job reach its "
            "next checkpoint; check the rate, or shorten checkpoint.every",
        )
    if not exposed:
        return 0
    stretch = math.expm1(exposed) / exposed * math.exp(restarting)
    return (stretch - 1) * (1 + costs.save / costs.every)


def advised_interval(costs: Overheads) -> float | None:
    """The round interval nearest Young's, which costs least; None if nothing favours any."""
    if not (costs.save and costs.failure_rate):
        return None
    best = math.sqrt(2 * costs.save / costs.failure_rate)
    room = costs.limit - costs.startup - costs.load - costs.save
    fitting = [minutes / 60 for minutes in _ROUND_MINUTES if minutes / 60 <= room]
    return min(fitting, key=lambda hours: abs(math.log(hours / best)), default=None)
