"""The rate of a pause does not depend on where the window ended."""

import random

import pytest

from hpcbench.launch.results.pauses import pause_in


def test_a_regular_pause_has_its_true_rate_in_any_window():
    chance = random.Random(0)
    for _ in range(300):
        period, offset = chance.randint(3, 40), chance.choice([0, 1])
        steps = chance.randint(period + 2, 200)
        seconds = [3.0 * (step > 0 and step % period == offset) for step in range(steps)]
        assert pause_in(seconds).per_step_s == pytest.approx(3 / period)


@pytest.mark.parametrize("step", [0, 1])
def test_a_pause_at_the_start_gives_no_rate(step):
    pause = pause_in([9.0 * (each == step) for each in range(50)])
    assert (pause.every_steps, pause.per_step_s, pause.once_s) == (None, 0, 9)


def test_a_slow_first_pause_and_checks_of_whether_one_is_due_set_no_rate():
    seconds = [1e-5] * 35
    seconds[10], seconds[20], seconds[30] = 8, 2, 2
    pause = pause_in(seconds)
    assert (pause.every_steps, pause.each_s) == (10, 2)


def test_irregular_pauses_have_their_mean_rate():
    assert pause_in([4.0 * (step in (10, 20)) for step in range(80)]).per_step_s == 0.1
