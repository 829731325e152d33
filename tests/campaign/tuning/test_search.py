"""The search, on made-up curves of speed and memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.campaign.tuning.search import best_trial, most_trials, search
from hpcbench.store.tuning_files import MICRO_BATCH, SearchSpace, Trial

COMPILE, CHECKPOINTING = "workload.compile", "workload.activation_checkpointing"


def found(speed, memory, written=8, options=None, shows_memory=True, error=0.01, **rest):
    """The winner's settings, and the trials. `memory` is a share of the capacity."""

    def measure(settings):
        size = settings[MICRO_BATCH]
        if (share := memory(size, settings)) > 1:
            return Trial(settings=settings, state="failed", cause="gpu-oom")
        figures = {"error": error, "memory_share": share if shows_memory else None}
        return Trial(settings=settings, state="done", throughput=speed(size, settings), **figures)

    options = options or {}
    own = {MICRO_BATCH: written} | dict.fromkeys(options, False)
    space = SearchSpace(written=own, options=options, **rest)
    trials = search(space, measure)
    assert len(trials) <= most_trials(space)
    assert len({str(trial.settings) for trial in trials}) == len(trials)
    best = best_trial(trials, own)
    return best and best.settings, trials


def rising(size, _):
    return size / (size + 32)


POWERS = st.integers(0, 8).map(lambda n: 2**n)


@given(POWERS, POWERS, st.integers(1, 3), st.booleans(), st.booleans())
def test_a_planted_best_batch_is_found(written, peak, room, shows_memory, estimated):
    capacity = peak * 2**room
    if max(written / peak, peak / written) > 32:
        written = peak
    best, trials = found(
        lambda size, _: min(size / peak, peak / size) ** 0.3,
        lambda size, _: 0.8 * size / capacity,
        written,
        shows_memory=shows_memory,
        estimate=capacity if estimated else None,
    )
    assert best == {MICRO_BATCH: peak}
    assert len(trials) <= 10


@given(st.sampled_from([3, 6, 12, 24, 48]), st.sampled_from([None, 96]), st.floats(1, 4))
def test_a_best_batch_between_powers_of_two_is_found(peak, step, room):
    best, _ = found(
        lambda size, _: min(size / peak, peak / size) ** 0.3,
        lambda size, _: 0.85 * size / (peak * room),
        samples_per_rank=step,
    )
    assert best == {MICRO_BATCH: peak}


@given(st.integers(1, 600), st.integers(1, 300), st.randoms(use_true_random=False))
def test_the_global_batch_is_kept_and_memory_is_left(step, capacity, random):
    written = random.choice([size for size in range(1, step + 1) if step % size == 0])
    best, trials = found(
        lambda size, _: rising(size, _) * random.uniform(0.7, 1),
        lambda size, _: 0.85 * size / capacity,
        written,
        {COMPILE: [True], CHECKPOINTING: [True]},
        samples_per_rank=step,
    )
    assert all(step % trial.settings[MICRO_BATCH] == 0 for trial in trials)
    assert 0.85 * best[MICRO_BATCH] / capacity <= 0.9


def test_the_largest_that_runs_loses_if_it_leaves_no_memory():
    best, trials = found(rising, lambda size, _: size / 66, estimate=64)
    assert [trial.settings[MICRO_BATCH] for trial in trials[:2]] == [8, 64]
    assert best == {MICRO_BATCH: 48}


def test_a_dip_does_not_end_the_climb():
    speeds = {8: 10, 16: 9, 32: 14}
    best, _ = found(lambda size, _: speeds.get(size, 8), lambda size, _: size / 40)
    assert best == {MICRO_BATCH: 32}


@pytest.mark.parametrize(
    ("gain", "error", "wins"), [(1.02, 0.001, False), (1.1, 0.01, True), (1.1, 0.1, False)]
)
def test_a_winner_within_the_noise_loses_to_the_simpler_setting(gain, error, wins):
    best, _ = found(
        lambda size, settings: (1 + size / 10_000) * (gain if settings[COMPILE] else 1),
        lambda size, _: size / 100,
        options={COMPILE: [True]},
        error=error,
    )
    assert best == {MICRO_BATCH: 8, COMPILE: wins}


@pytest.mark.parametrize("weights", [0.2, 1.5])
def test_an_option_that_frees_memory_gets_a_larger_batch(weights):
    best, _ = found(
        lambda size, settings: rising(size, settings) * (0.8 if settings[CHECKPOINTING] else 1),
        lambda size, settings: 0.2 + size / 80 if settings[CHECKPOINTING] else weights + size / 15,
        options={CHECKPOINTING: [True]},
    )
    assert best[CHECKPOINTING] and best[MICRO_BATCH] >= 32


def test_a_broken_program_costs_one_trial():
    space = SearchSpace(written={MICRO_BATCH: 8, COMPILE: False}, options={COMPILE: [True]})
    trials = search(space, lambda settings: Trial(settings=settings, state="failed", cause="error"))
    assert len(trials) == 1
