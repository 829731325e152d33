"""The lost efficiency, by cause."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.analysis import analyze
from hpcbench.analysis.loss.step import CAUSES
from hpcbench.analysis.loss.wording import why_lost
from support.planted import (
    SAMPLE_S,
    Faults,
    any_faults,
    planted_campaign,
    planted_series,
    played,
    ranks,
    scalings,
    seconds,
)
from support.results import empty_campaign, finish

FIXTURES = Path(__file__).parents[1] / "fixtures"


def shares(series):
    return series.points[-1].loss.shares


def only(**causes):
    return pytest.approx(dict.fromkeys(CAUSES, 0) | causes, abs=1e-9)


@given(any_faults, scalings, st.integers(1, 3), st.sampled_from([(1, 2, 4), (2, 8)]))
def test_the_named_causes_add_up_to_the_loss(faults, scaling, repeats, gpus):
    series = planted_series(faults, scaling=scaling, repeats=repeats, gpus=gpus, noise=0.03)
    assert series.baseline.loss.shares == only()
    for point in series.points:
        assert sum(point.loss.shares.values()) == pytest.approx(1 - point.efficiency, abs=1e-9)
        assert point.loss.shares["other"] == pytest.approx(0, abs=1e-9)


@given(st.floats(0.1, 0.9), ranks, scalings, st.integers(0, 8))
def test_a_planted_cause_is_charged_in_full_and_to_itself(size, rank, scaling, which):
    cause, faults = [
        ("data", Faults(loader={rank: size * SAMPLE_S})),
        ("data", Faults(stall=size)),
        ("communication", Faults(comm=size)),
        ("imbalance", Faults(slow_ranks={rank: 1 + size})),
        ("imbalance", Faults(slow_ranks={each: 1 + size for each in range(4) if each != rank})),
        ("imbalance", Faults(slow_hosts={"n2": 1 + size})),
        ("imbalance", Faults(lengths={rank: 1 + size, (rank + 1) % 4: 1 - size})),
        ("imbalance", Faults(long_batch=size)),
        ("compute", Faults(contention=1 + size)),
    ][which]
    series = planted_series(faults, scaling=scaling)
    point = series.points[-1]
    assert shares(series) == only(**{cause: 1 - point.efficiency})
    assert point.bottleneck == cause


@given(st.floats(0, 0.02), seconds, st.floats(1, 2), st.floats(1, 2), ranks)
def test_causes_that_add_up_each_get_their_own(load, comm, slow, contention, rank):
    faults = Faults(loader={rank: load}, comm=comm, slow_ranks={rank: slow}, contention=contention)
    compute = 8 * SAMPLE_S
    step = 8 * load + comm + compute * slow * contention
    assert shares(planted_series(faults)) == only(
        data=8 * load / step,
        communication=comm / step,
        imbalance=compute * contention * (slow - 1) / step,
        compute=compute * (contention - 1) / step,
    )


def test_a_delay_that_hides_behind_a_longer_one_costs_nothing():
    series = planted_series(Faults(loader={0: SAMPLE_S / 2}, slow_ranks={3: 2}))
    assert shares(series) == only(imbalance=0.5)


def test_a_smaller_micro_batch_is_compute(tmp_path):
    grid, batch = {"gpus": [1, 4], "scaling": "strong"}, {"per_device": 32, "global": 32}
    planted_campaign(tmp_path, Faults(per_pass=0.08), grid=grid, batch=batch)
    assert shares(analyze(tmp_path).headline) == only(compute=1 - 0.4 / 4 / 0.16)


def test_a_wait_that_the_baseline_has_too_is_no_loss_of_scaling():
    series = planted_series(Faults(every_loader=SAMPLE_S, comm=0.04))
    assert shares(series) == only(communication=0.2)


def test_intervals_hold_the_truth_in_about_95_of_100():
    faults = Faults(comm=0.04, contention=1.25)
    truth = shares(planted_series(faults, gpus=(1, 2)))["communication"]
    held = 0
    for seed in range(100):
        series = planted_series(faults, gpus=(1, 2), repeats=3, noise=0.01, seed=seed)
        low, high = series.points[-1].loss.intervals["communication"]
        held += low < truth < high
        assert high - low < 0.06
    assert held >= 88


def test_a_loss_within_the_noise_has_no_bottleneck(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    for run in campaign.runs:
        made = played(run, Faults(contention=1.05))
        finish(campaign, run, made["metrics"] | {"step_time_error": 0.1}, observed=made["observed"])
    series = analyze(tmp_path).headline
    assert [point.bottleneck for point in series.points] == [None, None]
    assert "no cause stands out" in why_lost(series, series.points[1])


def test_what_was_not_measured_is_null_and_is_never_blamed_on_the_data(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    for run, step_s, wait_s in zip(campaign.runs, (0.015, 0.1), (0, 0.015), strict=True):
        rate = run.global_batch / step_s
        finish(campaign, run, {"samples_per_s": rate, "step_time_s": step_s, "data_wait_s": wait_s})
    point = analyze(tmp_path).to_dict()["series"][0]["points"][1]
    assert point["loss"] == pytest.approx(dict.fromkeys(CAUSES) | {"data": 0.15, "other": 0.7})
    assert point["loss_unknown"] == "communication was not measured"
    assert point["bottleneck"] is None


def test_a_table_has_null_parts_and_the_reason(tmp_path):
    (tmp_path / "t.csv").write_text("gpus,samples_per_s\n1,100\n4,200\n")
    analysis = analyze(tmp_path / "t.csv", scaling="weak")
    point = analysis.to_dict()["series"][0]["points"][1]
    assert point["loss"] == dict.fromkeys(CAUSES)
    assert "only the speed is known" in point["loss_unknown"]
    assert why_lost(analysis.headline, analysis.headline.points[1]) is None


@pytest.mark.parametrize("release", ["format-1", "release-0.2.0"])
def test_released_results_add_up_or_say_why_not(release):
    points = [point for series in analyze(FIXTURES / release).series for point in series.points]
    assert points
    for point in points:
        assert (None in point.loss.shares.values()) == bool(point.loss.why_incomplete)
        if point.loss.known:
            assert sum(point.loss.known.values()) == pytest.approx(1 - point.efficiency)


def test_the_json_and_the_data_frame_have_each_part(tmp_path):
    planted_campaign(tmp_path, Faults(comm=0.08), noise=0.01, grid={"gpus": [1, 4], "repeats": 3})
    analysis = analyze(tmp_path)
    point = json.loads(json.dumps(analysis.to_dict()))["series"][0]["points"][1]
    assert tuple(point["loss"]) == tuple(point["loss_ci"]) == CAUSES
    row = analysis.points.iloc[1]
    assert row.loss_communication_low < row.loss_communication < row.loss_communication_high
    assert row.loss_communication == pytest.approx(0.5, abs=0.02)


def test_the_sentence_names_the_causes_from_the_largest_down():
    series = planted_series(Faults(comm=0.08, loader={1: SAMPLE_S / 2}), gpus=(1, 2, 4))
    assert why_lost(series, series.points[1]) == (
        "On 2 GPUs, 60% of the ideal throughput is lost: 40% to communication and 20% to waiting "
        "for data."
    )
    assert why_lost(series, series.baseline) is None
