"""The statistics of step times, and the decision to stop."""

import itertools
import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcbench.probe.step_statistics import drift, relative_error, settled_from
from hpcbench.spec.measure import Measure
from support.step_times import SHAPES, Shape, play, trials

TIMES = st.lists(st.floats(1e-4, 10), min_size=1, max_size=60)


@pytest.mark.parametrize("name", SHAPES)
def test_auto_mode_lands_within_the_target_nine_times_in_ten(name):
    errors = [abs(error) for error, _, _ in trials(Measure(), SHAPES[name], 100)]
    assert sum(error <= 0.02 for error in errors) >= 90


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_the_interval_covers_the_true_mean(correlation):
    shape = Shape(step_s=1, noise=0.05, correlation=correlation)
    series = [list(itertools.islice(shape.times(seed), 1, 101)) for seed in range(300)]
    covered = fmean(abs(fmean(times) - 1) <= relative_error(times) for times in series)
    assert 0.92 <= covered <= 0.995


def test_warm_up_covers_slow_steps_and_those_that_a_full_queue_made_fast():
    draw = random.Random(0)
    steady = [draw.gauss(1, 0.01) for _ in range(60)]
    assert settled_from([9, 3, 2, 2, 1.5, *steady], 2) == 5
    assert settled_from([9, *[0.5] * 11, *steady], 2) == 12


def test_a_lone_slow_step_is_not_warm_up():
    times = [1.0] * 60
    times[15] = 5.0
    assert settled_from(times, 2) == 2


@given(TIMES, st.integers(0, 70))
def test_warm_up_takes_at_most_half_of_what_follows_the_floor(times, floor):
    assert floor <= settled_from(times, floor) <= floor + max(0, len(times) - floor) / 2


@pytest.mark.parametrize(
    ("step_s", "settings", "least_s", "most_s"),
    [(0.02, {}, 10, 12), (0.002, {}, 10, 12), (0.02, {"max_steps": 50}, 1, 1.1)],
)
def test_a_window_on_a_gpu_lasts_ten_seconds(step_s, settings, least_s, most_s):
    decision, times = play(Measure(**settings), itertools.repeat(step_s), on_gpu=True)
    assert least_s <= round(sum(times[decision.warmup :]), 6) <= most_s


def test_drift_is_told_from_noise():
    noisy = [list(itertools.islice(Shape(noise=0.1).times(seed), 1, 61)) for seed in range(100)]
    assert sum(drift(times) is not None for times in noisy) <= 5
    assert drift([1 + step / 200 for step in range(60)]) == pytest.approx(0.19, abs=0.01)


@given(TIMES, st.integers(0, 20) | st.just("auto"), st.integers(1, 40))
@settings(max_examples=50)
def test_fixed_steps_are_exact(pattern, warmup, steps):
    order, times = play(Measure(warmup_steps=warmup, steps=steps), itertools.cycle(pattern))
    assert (order.stopped_by, len(times) - order.warmup) == ("steps", steps)
    assert order.warmup >= 2 if warmup == "auto" else order.warmup == warmup


@given(st.floats(0.001, 2), st.floats(70, 150), st.integers(0, 99))
@settings(max_examples=25)
def test_auto_mode_and_the_steps_after_it_stay_inside_the_time_limit(step_s, limit_s, seed):
    measure = Measure(target_error=1e-6, max_steps=5000, profile=True)
    source = Shape(step_s=step_s).times(seed)
    order, times = play(measure, source, limit_s=limit_s, can_watch_collectives=True, ranks=8)
    assert order.stopped_by in ("time-limit", "cap")
    assert sum(times) + (order.communication_steps + order.trace_steps) * step_s <= limit_s + step_s


def test_a_limit_too_short_for_a_window_gives_no_guess():
    order, times = play(Measure(), itertools.repeat(10.0), limit_s=15)
    assert (order.stopped_by, len(times) - order.warmup) == ("time-limit", 3)


def test_the_caps_are_named():
    order, times = play(Measure(target_error=1e-6, max_steps=50), Shape().times(0))
    assert (order.stopped_by, len(times) - order.warmup) == ("cap", 50)
    order, times = play(Measure(target_error=1e-6, max_time="20s"), Shape().times(0))
    assert order.stopped_by == "cap" and 20 <= sum(times[order.warmup :]) < 25
