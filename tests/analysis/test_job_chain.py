"""A run's jobs and hours, against a simulation of the jobs themselves."""

import math
import random

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hpcbench.analysis.job_chain import Overheads, advised_interval, plan_chain
from hpcbench.errors import SettingError

OVERHEADS = st.builds(
    Overheads,
    startup=st.floats(0, 0.5),
    load=st.floats(0, 0.2),
    save=st.floats(0, 0.3),
    every=st.floats(0.1, 30),
    saves_before_limit=st.booleans(),
    failure_rate=st.sampled_from([0, 1e-4, 0.02]),
    limit=st.sampled_from([2, 24, math.inf]),
)


def simulate(training, costs, chance):
    """The jobs and hours until `training` is saved, with failures at random times."""
    saved, jobs, spent = 0, 0, 0
    while saved < training - 1e-9:
        failure = chance.expovariate(costs.failure_rate) if costs.failure_rate else math.inf
        end, clock = min(costs.limit, failure), costs.startup + (costs.load if jobs else 0)
        jobs += 1
        while saved < training - 1e-9:
            stretch = min(costs.every, training - saved)
            save = costs.save if stretch == costs.every else 0
            if costs.saves_before_limit and clock + stretch + save > costs.limit:
                stretch, save = costs.limit - clock - costs.save, costs.save
                if stretch <= 1e-9:
                    break
            if clock + stretch + save > end + 1e-9:
                clock = end
                break
            clock, saved = clock + stretch + save, saved + stretch
        spent += min(clock, end)
    return jobs, spent


def test_a_worked_example():
    costs = Overheads(startup=1 / 6, save=0.05, every=2, limit=24)
    jobs, hours = plan_chain(100, costs)
    # A full job saves 11 times, trains for 1.23 hours more, and saves again.
    assert jobs == 5 and hours.lost == 0
    assert (hours.startup, hours.checkpoints) == pytest.approx((5 / 6, (4 * 12 + 3) * 0.05))


@pytest.mark.parametrize("saves_before_limit", [True, False])
@pytest.mark.parametrize("failure_rate", [0, 0.005, 0.05])
def test_the_hours_match_simulated_jobs(saves_before_limit, failure_rate):
    costs = Overheads(
        startup=0.25,
        load=0.05,
        save=0.1,
        every=3,
        limit=24,
        saves_before_limit=saves_before_limit,
        failure_rate=failure_rate,
    )
    chance = random.Random(0)
    runs = [simulate(500, costs, chance) for _ in range(100 if failure_rate else 1)]
    jobs, hours = plan_chain(500, costs)
    mean = sum(spent for _, spent in runs) / len(runs)
    if failure_rate:  # A failure also renews the wall limit, which the plan does not count on.
        assert 0.995 * mean <= hours.total <= (1.02 if saves_before_limit else 1.06) * mean
    else:
        assert (jobs, hours.total) == (runs[0][0], pytest.approx(mean))


@given(OVERHEADS, st.floats(1e-3, 1e4), st.floats(1, 1.2))
def test_more_work_never_costs_less_and_fits_its_jobs(costs, training, more):
    try:
        (jobs, hours), (more_jobs, more_hours) = (
            plan_chain(training * n, costs) for n in (1, more)
        )
    except SettingError:
        assume(False)
    assert more_jobs >= jobs and more_hours.total >= hours.total * (1 - 1e-9)
    assert hours.training == training <= hours.total <= jobs * costs.limit * (1 + 1e-6)
    assert min(hours.startup, hours.checkpoints, hours.lost) >= 0


@pytest.mark.parametrize("nodes", [4, 64, 1024])
def test_the_advised_interval_costs_least(nodes):
    def hours(every):
        return plan_chain(5000, Overheads(every=every, **costs))[1].total

    costs = {"save": 0.05, "startup": 0.1, "failure_rate": nodes * 5 / 24_000}
    best = min(hours(minutes / 60) for minutes in range(10, 800, 5))
    assert hours(advised_interval(Overheads(**costs))) <= 1.003 * best


@pytest.mark.parametrize(
    ("costs", "key"),
    [
        ({"startup": 1}, "startup"),
        ({"save": 1.5, "every": 0.1}, "checkpoint"),
        ({"every": 2, "saves_before_limit": False}, "checkpoint"),
        ({"failure_rate": 10}, "failures_per_1000_node_days"),
    ],
)
def test_a_run_that_would_never_end_is_refused(costs, key):
    with pytest.raises(SettingError) as raised:
        plan_chain(10, Overheads(limit=1, **costs))
    assert raised.value.key == key
