"""Speed-up, efficiency, intervals and advice, against published tables and simulation."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hpcbench.analysis import analyze
from hpcbench.analysis.measurements import GPUS, SAMPLES, Repeat, Setup
from hpcbench.analysis.points import next_point
from hpcbench.analysis.series import build_families
from hpcbench.analysis.statistics import Mean, interval
from support.published import REFERENCE


def measured(size, throughput, cpus=None, scaling="weak", per_node=None):
    return Repeat(
        setup=Setup(scaling, GPUS, "table", SAMPLES, cpus),
        name="code",
        source="",
        fingerprint="",
        size=size,
        per_node=per_node,
        throughput=throughput,
    )


def series_of(throughputs, threshold=0.7, **keywords):
    """From a throughput, or a list of repeats, by size."""
    rows = [(size, value) for size, each in throughputs.items() for value in np.atleast_1d(each)]
    measurements = [measured(size, float(value), **keywords) for size, value in rows]
    return build_families(measurements, threshold)[0].lead


@pytest.mark.parametrize("table", REFERENCE, ids=lambda table: table.name)
def test_published_tables_are_reproduced(table, tmp_path):
    points = analyze(table.write(tmp_path), scaling=table.scaling).points
    assert tuple(points["size"]) == table.sizes
    assert list(points.speedup) == pytest.approx(table.speedups, abs=0.015)
    if table.efficiencies:
        assert list(points.efficiency) == pytest.approx(table.efficiencies, abs=0.015)


def test_times_mean_different_things_in_weak_and_strong_scaling(tmp_path):
    (path := tmp_path / "t.csv").write_text("nodes,time (s)\n2,100\n8,125\n")
    weak, strong = (analyze(path, scaling=s).headline.points[1] for s in ("weak", "strong"))
    assert (weak.speedup, weak.efficiency) == pytest.approx((3.2, 0.8))
    assert (strong.speedup, strong.efficiency) == pytest.approx((0.8, 0.2))


def test_repeats_are_averaged_as_times():
    assert series_of({1: [100, 300]}).baseline.throughput == pytest.approx(150)


def test_the_gain_per_doubling_allows_for_gaps():
    points = series_of({1: 10, 2: 19, 8: 19 * 1.5**2}).points
    assert [point.doubling_speedup for point in points] == pytest.approx([None, 1.9, 1.5])


@pytest.mark.parametrize("repeats", [3, 5])
@pytest.mark.parametrize(
    ("baseline_noise", "noise"), [(0.02, 0.02), (0.01, 0.05), (0.05, 0.01), (0.15, 0.15)]
)
def test_intervals_cover_the_truth(repeats, baseline_noise, noise):
    chance, trials, hits = random.Random(repeats), 2000, np.zeros(3)

    def runs(size, throughput, spread):
        times = (chance.lognormvariate(-(spread**2) / 2, spread) for _ in range(repeats))
        return [measured(size, throughput / time) for time in times]

    for _ in range(trials):
        baseline = next_point([], runs(2, 100, baseline_noise))
        point = next_point([baseline], runs(8, 320, noise))
        truths = {
            0.8: point.efficiency_ci,
            320: point.throughput_ci,
            math.sqrt(3.2): point.doubling_speedup_ci,
        }
        hits += [low <= truth <= high for truth, (low, high) in truths.items()]
    assert all(0.92 <= share <= 0.98 for share in hits / trials), hits / trials


def test_the_interval_is_welchs():
    a, b = [1.000, 1.002, 0.999], [0.800, 0.8005, 0.803, 0.798]
    expected = stats.ttest_ind(np.log(a), np.log(b), equal_var=False).confidence_interval()
    first, second = Mean.of(a), Mean.of(b)
    found = interval(first.value / second.value, first, second)
    assert found == pytest.approx(np.exp(expected), rel=1e-5)


def test_one_repeat_on_either_side_gives_no_interval():
    assert series_of({1: [10, 11], 2: 19}).points[1].efficiency_ci is None
    assert series_of({1: 10, 2: [19, 20]}).points[1].efficiency_ci is None


def test_odd_points_are_flagged():
    points = series_of({1: 10, 2: 23, 4: 22, 8: [50, 60], 16: [100, 101]}).points
    assert [p.flags for p in points] == [(), ("superlinear",), ("non-monotonic",), ("noisy",), ()]


@pytest.mark.parametrize(("threshold", "size"), [(0.7, 2), (0.6, 8), (0.9, 2), (0.95, 1)])
def test_the_recommendation_stops_at_the_first_fall(threshold, size):
    series = series_of({1: 10, 2: 18, 4: 26, 8: 60, 16: 70}, threshold)
    assert series.recommended.size == size


@pytest.mark.parametrize(
    ("by_cores", "expected"),
    [
        ({2: (80, 160), 4: (98, 195), 8: (100, 200)}, 4),
        ({2: (100, 180), 4: (97, 190), 8: (100, 200)}, 8),
        ({2: (100,), 4: (100, 200), 8: (100, 200)}, 4),
        ({2: (100, 180), 4: (98, 200)}, 4),
        ({2: (50, 100, 150), 8: (100, 200)}, 8),
        ({8: (100, 200, 300, 400), 32: (110,)}, 8),
    ],
    ids=["near the best", "on average", "measured throughout", "best", "a job failed", "one size"],
)
def test_the_fewest_cores_near_the_best(by_cores, expected):
    measurements = [
        measured(size, value, cpus)
        for cpus, values in by_cores.items()
        for size, value in enumerate(values, 1)
    ]
    (family,) = build_families(measurements, 0.7)
    assert family.lead.setup.cpus_per_gpu == expected


@given(
    st.dictionaries(
        st.integers(1, 10**6),
        st.lists(st.floats(1e-6, 1e9), min_size=1, max_size=3),
        min_size=1,
        max_size=7,
    ),
    st.sampled_from(["weak", "strong", None]),
    st.sampled_from([None, 1, 4]),
)
def test_any_measurements_give_finite_ordered_figures(throughputs, scaling, per_node):
    series = series_of(throughputs, scaling=scaling, per_node=per_node)
    assert (series.baseline.speedup, series.baseline.efficiency) == (1, 1)
    for point in series.points:
        low, high = point.efficiency_ci or (point.efficiency,) * 2
        assert 0 < low <= point.efficiency <= high < math.inf
    for ahead in series.forecast:
        assert 0 < ahead.low <= ahead.speedup <= ahead.high < math.inf
