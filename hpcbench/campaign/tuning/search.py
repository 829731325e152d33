"""Which settings to try next, and which win. Pure: the caller measures."""

import math
from collections.abc import Callable, Sequence
from typing import cast

from hpcbench.store.tuning_files import MICRO_BATCH, SearchSpace, Settings, Trial

BATCH_TRIALS = 10
TRIALS_PER_OPTION = 3
MOST_MEMORY = 0.9
"""Longer samples, fragmentation and validation need the rest."""
LEAST_NOISE = 0.03
"""Runs differ from each other by more than the interval inside one run shows."""
MEMORY_CAUSES = ("gpu-oom", "host-oom", "shared-memory")

_PASSING_CAUSES = ("network", "lost")
_LASTING_CAUSES = ("node-failure", "preempted", "hardware", "disk", "protected-file")
"""Neither kind comes from the settings. These would strike again in the same job."""
_LARGEST_BATCH = 2**16
_NARROW_GAP = 1.5
_FAR_FROM_FULL = 0.15
"""Below this share of the memory, the next size tried is four times as large, not twice."""


def most_trials(space: SearchSpace) -> int:
    return BATCH_TRIALS + TRIALS_PER_OPTION * sum(map(len, space.options.values()))


def fits(trial: Trial) -> bool:
    """Whether it ran, with memory to spare."""
    return trial.throughput is not None and (trial.memory_share or 0) <= MOST_MEMORY


def needs_second_try(trial: Trial, earlier: Sequence[Trial]) -> bool:
    """Whether a failure may have been chance. Only a lack of memory is believed at once."""
    if trial.state == "done" or trial.cause in (*MEMORY_CAUSES, *_LASTING_CAUSES):
        return False
    # The first trial's failure ends the search, and so misleads nothing.
    return trial.cause in _PASSING_CAUSES or bool(earlier)


def says_nothing(trial: Trial, trials: Sequence[Trial]) -> bool:
    """Whether it failed for something else than its settings. The search must then stop."""
    if trial.cause == "environment":  # an option can need a library, but a batch size cannot
        ran = (_any_size(each.settings) for each in trials if each.state == "done")
        return _any_size(trial.settings) in ran
    return trial.cause in (*_PASSING_CAUSES, *_LASTING_CAUSES)


def best_trial(trials: Sequence[Trial], written: Settings) -> Trial | None:
    """The simplest of those within the noise of the fastest: fewest changes, smallest batch."""
    usable = list(filter(fits, trials))
    if not usable:
        return None
    fastest = max(usable, key=_speed)

    def complexity(trial: Trial) -> tuple[int, bool, int]:
        changed = [key for key, value in trial.settings.items() if value != written[key]]
        return len(set(changed) - {MICRO_BATCH}), MICRO_BATCH in changed, _size(trial.settings)

    return min((trial for trial in usable if not is_faster(fastest, trial)), key=complexity)


def is_faster(one: Trial, other: Trial) -> bool:
    """Whether `one` beats `other` by more than the noise."""
    noise = max(LEAST_NOISE, math.hypot(one.error or 0, other.error or 0))
    return _speed(one) > _speed(other) * (1 + noise)


def search(space: SearchSpace, measure: Callable[[Settings], Trial]) -> list[Trial]:
    """Try the spec as written, then other micro-batches, then each option with the best so far."""
    trials = [measure(space.written)]
    if trials[0].throughput is None and not _is_too_large(trials[0]):
        return trials
    sizes = _sizes(space)

    def alike(settings: Settings) -> list[Trial]:
        return [each for each in trials if _any_size(each.settings) == _any_size(settings)]

    def search_batch(settings: Settings, most: int) -> None:
        while len(alike(settings)) < most and (size := _next_size(alike(settings), sizes, space)):
            trials.append(measure(settings | {MICRO_BATCH: size}))

    search_batch(space.written, BATCH_TRIALS)
    options = [(key, value) for key, values in space.options.items() for value in values]
    for number, (key, value) in enumerate(options, start=1):
        best = best_trial(trials, space.written)
        base = best.settings if best else space.written | {MICRO_BATCH: sizes[0]}
        trials.append(trial := measure(base | {key: value}))
        # An option can change what fits, and so move the best batch.
        was_limited = any(map(_is_too_large, alike(base)))
        if _is_too_large(trial) or (fits(trial) and was_limited and _has_room(trial)):
            left = BATCH_TRIALS + TRIALS_PER_OPTION * number - len(trials)
            search_batch(trial.settings, TRIALS_PER_OPTION if best else 1 + left)
    return trials


def leads_to(space: SearchSpace, trials: Sequence[Trial]) -> bool:
    """Whether a search of `space` asks for just these trials, given their outcomes."""

    def measure(settings: Settings) -> Trial:
        known = (trial for trial in trials if trial.settings == settings)
        return next(known, Trial(settings=settings, state="failed"))

    return search(space, measure) == list(trials)


def _sizes(space: SearchSpace) -> list[int]:
    """The micro-batches worth trying: those that divide the step, or 2ⁿ and 3·2ⁿ."""
    if step := space.samples_per_rank:
        return [size for size in range(1, min(step, _LARGEST_BATCH) + 1) if step % size == 0]
    doublings = range(_LARGEST_BATCH.bit_length())
    round_sizes = {first << n for first in (1, 3) for n in doublings}
    return sorted({_size(space.written)} | {n for n in round_sizes if n <= _LARGEST_BATCH})


def _next_size(trials: Sequence[Trial], sizes: Sequence[int], space: SearchSpace) -> int | None:
    """The micro-batch to try after `trials`, which differ only in that. None when it is found."""
    tried = {_size(trial.settings): trial for trial in trials}
    ceiling = min((size for size, trial in tried.items() if not fits(trial)), default=math.inf)
    untried = [size for size in sizes if size < ceiling and size not in tried]

    is_first = len(trials) == 1 and trials[0].settings == space.written
    if is_first and space.estimate:
        expected = max(size for size in sizes if size <= space.estimate)
        if expected in untried:
            return expected
    working = {size: tried[size] for size in sorted(tried) if fits(tried[size])}
    if not working:
        return _nearest(untried, ceiling / 2 ** len(trials), 0, ceiling)
    fastest = max(working, key=lambda size: _speed(working[size]))
    if ceiling == math.inf:
        larger = _larger_size(trials, working, fastest, untried)
        if larger:
            return larger
    return _size_beside(fastest, sorted(tried), untried, ceiling)


def _larger_size(
    trials: Sequence[Trial], working: dict[int, Trial], fastest: int, untried: Sequence[int]
) -> int | None:
    """The next size of the climb, while every size has fitted."""
    best = best_trial(trials, _any_size(trials[0].settings))
    assert best
    # Speed can dip and rise again, so the climb ends only after two sizes that gain nothing.
    if sum(size > _size(best.settings) for size in working) >= 2:
        return None
    largest = max(working)
    share = working[largest].memory_share
    stride = 4 if share and share < _FAR_FROM_FULL and largest == fastest else 2
    return _nearest(untried, largest * stride, largest, math.inf)


def _size_beside(
    fastest: int, tried: Sequence[int], untried: Sequence[int], ceiling: float
) -> int | None:
    """Close in on the fastest size, from the side with the wider gap."""
    lower = max((size for size in tried if size < fastest), default=fastest / 4)
    upper = min((size for size in tried if size > fastest), default=fastest)
    gaps = [(lower, fastest), (fastest, upper)]
    for low, high in sorted(gaps, key=lambda gap: gap[0] / gap[1]):
        size = _nearest(untried, math.sqrt(low * high), low, high)
        if size and (high / low > _NARROW_GAP or high == ceiling):
            return size
    return None


def _nearest(sizes: Sequence[int], goal: float, above: float, below: float) -> int | None:
    """The size between two bounds that is nearest to `goal`, with powers of two preferred."""
    between = [size for size in sizes if above < size < below]
    powers = [size for size in between if size.bit_count() == 1 and 0.5 < size / goal < 2]
    return min(powers or between, key=lambda size: abs(math.log(size / goal)), default=None)


def _is_too_large(trial: Trial) -> bool:
    return trial.cause in MEMORY_CAUSES or (trial.memory_share or 0) > MOST_MEMORY


def _has_room(trial: Trial) -> bool:
    return (trial.memory_share or 0) < MOST_MEMORY / 1.5


def _any_size(settings: Settings) -> Settings:
    return settings | {MICRO_BATCH: 0}


def _size(settings: Settings) -> int:
    return cast(int, settings[MICRO_BATCH])


def _speed(trial: Trial) -> float:
    return trial.throughput or 0
