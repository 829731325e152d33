"""Forecasts from a curve's shape and from measured bandwidth, and what to measure next."""

import json
import math
import shlex
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench import InputError
from hpcbench.analysis import analyze
from hpcbench.analysis.forecasting.next_runs import next_runs
from hpcbench.analysis.forecasting.speed import speed_at
from hpcbench.analysis.measurements import GPUS, SAMPLES, Repeat, Setup
from hpcbench.analysis.series import build_families
from hpcbench.store.attempt_files import Ended
from support.commands import hpcbench, write_spec
from support.published import HELD_OUT, REFERENCE
from support.results import empty_campaign, finish

GRADIENT_BYTES = 2**29


def series_of(throughputs, scaling="weak", per_node=None):
    """From a throughput, or a list of repeats, by size."""
    setup = Setup(scaling, GPUS, "table", SAMPLES)
    facts = {"setup": setup, "name": "code", "source": "", "fingerprint": "", "per_node": per_node}
    repeats = [
        Repeat(size=size, throughput=value, **facts)
        for size, each in throughputs.items()
        for value in (each if isinstance(each, list) else [each])
    ]
    return build_families(repeats, 0.7)[0].lead


def test_no_forecast_from_two_sizes():
    assert series_of({1: 10, 2: 19}).forecast == []


@pytest.mark.parametrize("rows", ["1,100 2,390 4,1500", "8,100 16,300 32,400"])
def test_an_efficiency_far_over_100_supports_no_forecast(tmp_path, rows):
    table = tmp_path / "odd.csv"
    table.write_text("\n".join(["gpus,samples/s", *rows.split()]))
    analysis = analyze(table)
    assert analysis.forecast.empty
    assert any("no forecast" in text and "over 120%" in text for text in analysis.caveats)
    with pytest.raises(InputError, match=r"64 cannot be forecast .* over 120%"):
        speed_at(analysis.headline, 64)


@pytest.mark.parametrize("serial", [0, 0.01, 0.1])
def test_the_forecast_continues_amdahls_law(serial):
    def law(n):
        return 1 / (serial + (1 - serial) / n)

    forecast = series_of({n: law(n) for n in (1, 2, 4, 8, 16)}, scaling="strong").forecast
    assert [(ahead.size, ahead.basis) for ahead in forecast] == [(32, "fit"), (64, "fit")]
    for ahead in forecast:
        assert ahead.speedup == pytest.approx(law(ahead.size), rel=0.1)
        assert ahead.low < law(ahead.size) < ahead.high


def test_a_code_that_has_stopped_scaling_is_not_forecast_to_recover():
    assert series_of({16: 50, 32: 50, 64: 50}).forecast[1].speedup == pytest.approx(1, rel=0.1)


def test_the_step_at_the_node_boundary_is_not_extrapolated():
    throughputs = {1: 10, 2: 20, 4: 40, 8: 56, 16: 112}
    assert series_of(throughputs, per_node=4).forecast[1].speedup == pytest.approx(44.8, rel=0.05)


def test_leaving_a_node_unmeasured_lowers_and_widens_the_forecast():
    inside, leaving = series_of({1: 10, 2: 20, 4: 40}, per_node=8).forecast
    assert (inside.leaves_node, leaving.leaves_node) == (False, True)
    assert inside.speedup == pytest.approx(8, rel=0.01)
    assert leaving.speedup == pytest.approx(16 / 1.07, rel=0.015)
    assert leaving.low < 16 / 1.5 < 16 < leaving.high


def test_without_a_node_size_the_band_allows_for_leaving_a_node(tmp_path):
    (path := tmp_path / "t.csv").write_text("gpus,samples/s\n2,20\n4,40\n8,80\n")
    analysis = analyze(path, scaling="weak")
    assert analysis.headline.forecast[0].low < 8 / 1.4
    assert any("give --gpus-per-node" in text for text in analysis.caveats)


@pytest.mark.parametrize(("tables", "most"), [(REFERENCE, 0.05), (HELD_OUT, 0.06)])
def test_the_last_published_point_is_forecast_from_the_rest(tables, most, tmp_path):
    errors = []
    for table in tables:
        flags = {"scaling": table.scaling, "gpus_per_node": table.per_node}
        truth = analyze(table.write(tmp_path), **flags).headline.points[-1].speedup
        ahead = analyze(table.write(tmp_path, -1), **flags).headline.forecast[0]
        assert ahead.low <= truth <= ahead.high
        errors.append(abs(ahead.speedup / truth - 1))
    assert median(errors) <= most
    assert max(errors) < 0.26


def test_the_low_end_falls_with_the_size_even_for_a_smooth_series():
    lows = []
    for first in (1, 4, 16):
        efficiencies = {first: 1, 2 * first: 0.99, 4 * first: 0.98}
        series = series_of({n: n * each for n, each in efficiencies.items()}, per_node=1)
        lows.append(speed_at(series, 8 * first).efficiency_range[0])
        assert speed_at(series, 8 * first).efficiency > 0.95
    assert lows[0] > lows[1] > lows[2] == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("efficiencies", [(1, 0.4, 0.43), (1, 0.6, 0.95, 0.6)])
def test_an_erratic_series_has_a_far_wider_band(efficiencies):
    throughputs = {8 * 2**n: 2**n * each for n, each in enumerate(efficiencies)}
    ahead = series_of(throughputs, per_node=8).forecast[0]
    assert ahead.speedup / ahead.low > 2.5


@pytest.mark.parametrize("noisy", [1, 4])
def test_the_band_is_no_narrower_than_the_measurement_that_it_starts_from(noisy):
    throughputs = {n: [9.9 * n, 10.1 * n] for n in (1, 2, 4)} | {noisy: [9 * noisy, 11 * noisy]}
    series = series_of(throughputs, per_node=8)
    last, ahead = series.points[-1], series.forecast[0]
    assert ahead.low / ahead.speedup <= last.speedup_ci[0] / last.speedup
    assert ahead.high / ahead.speedup >= last.speedup_ci[1] / last.speedup


def test_sizes_can_be_named(tmp_path):
    path = REFERENCE[-1].write(tmp_path)
    analysis = analyze(path, scaling="weak", forecast=[256, 16, 48])
    assert [each["size"] for each in analysis.to_dict()["series"][0]["forecast"]] == [48, 256]
    assert any("no forecast for 16 GPUs" in text for text in analysis.caveats)
    with pytest.raises(InputError, match="--forecast"):
        analyze(path, forecast=[0])


def ddp_step(compute_s, exchange_s, buckets=20):
    """Play one step through: a bucket is sent once its gradients exist and the link is free."""
    link_free = 0
    for bucket in range(1, buckets + 1):
        ready = compute_s * (1 + 2 * bucket / buckets) / 3
        link_free = max(link_free, ready) + exchange_s / buckets
    return link_free


def networked(folder, sizes, link, *, scaling="weak", slowdown=lambda nodes: 1, **fields):
    """A campaign on nodes of 4 GPUs, whose exchange between nodes is a ring at `link` bytes/s."""
    batch = {"per_device": 8, "grad_accum": 1} | ({"global": 192} if scaling == "strong" else {})
    grid = {"gpus": sizes, "scaling": scaling, "repeats": 1}
    campaign = empty_campaign(folder, grid=grid, batch=batch, slurm={"gpus_per_node": 4})
    for run in campaign.runs:
        micro_s = 0.05 * run.micro_batch
        exchange_s = GRADIENT_BYTES * 2 * (1 - 1 / run.nodes) / link * slowdown(run.nodes) + 1e-4
        step_s = 0.01 + micro_s * (run.grad_accum - 1) + ddp_step(micro_s, exchange_s)
        metrics = {"samples_per_s": run.global_batch / step_s, "step_time_s": step_s}
        if run.gpus > 1:
            metrics |= {
                "comm_s": step_s - 0.01 - micro_s * run.grad_accum,
                "gradient_bytes": GRADIENT_BYTES,
                "allreduce_bytes_per_s": GRADIENT_BYTES * 2 * (1 - 1 / run.gpus) / exchange_s,
            }
        attempt = finish(campaign, run, metrics, **fields)
        Ended(time=0, elapsed_s=180, status=0).write(attempt)
    return analyze(folder)


@pytest.mark.parametrize("scaling", ["weak", "strong"])
@pytest.mark.parametrize("link", [2e8, 1e9, 2.5e9, 2e10], ids=["bare", "part", "just", "hidden"])
def test_one_node_and_two_suffice(tmp_path, link, scaling):
    forecast = networked(tmp_path / "small", [4, 8], link, scaling=scaling).headline.forecast
    truth = networked(tmp_path / "all", [4, 16, 32], link, scaling=scaling).headline.points[1:]
    for ahead, real in zip(forecast, truth, strict=True):
        assert (ahead.size, ahead.basis) == (real.size, "network")
        assert ahead.speedup == pytest.approx(real.speedup, rel=0.04)
        assert ahead.low < real.speedup < ahead.high


def test_larger_measured_sizes_correct_the_model(tmp_path):
    def congested(name, sizes):
        return networked(tmp_path / name, sizes, 1e9, slowdown=lambda nodes: nodes**0.3).headline

    truth = congested("all", [4, 32]).points[1].speedup
    early, late = congested("2", [4, 8]).forecast[1], congested("4", [4, 8, 16]).forecast[0]
    assert abs(late.speedup / truth - 1) < 0.12 < 0.25 < abs(early.speedup / truth - 1)
    assert late.low < truth < late.high


def test_no_forecast_where_the_batch_cannot_fill_the_gpus(tmp_path):
    networked(tmp_path, [4, 8], 1e9, scaling="strong")
    analysis = analyze(tmp_path, forecast=[64, 128, 256])
    assert [ahead.size for ahead in analysis.headline.forecast] == [64]
    assert any("128 and 256 GPUs: the global batch of 192" in text for text in analysis.caveats)


def test_a_slow_network_supports_no_forecast_and_no_further_runs(tmp_path):
    warning = {"check": "slow-network", "message": "over eth0"}
    analysis = networked(tmp_path, [4, 8, 16], 1e8, warnings=[warning])
    assert (analysis.headline.forecast, analysis.to_dict()["next"]) == ([], [])


def test_the_first_run_on_two_nodes_comes_next_with_its_cost_and_command(tmp_path):
    (suggestion,) = networked(tmp_path, [1, 2, 4], 1e9).to_dict()["next"]
    assert (suggestion["gpus"], suggestion["repeats"]) == (8, 1)
    assert "two nodes" in suggestion["reason"]
    assert suggestion["gpu_hours"] == pytest.approx(8 * 180 / 3600)
    words = ["hpcbench", "submit", str(tmp_path), "--set", "grid.gpus=8", "--set", "grid.repeats=1"]
    assert shlex.split(suggestion["command"]) == words


def test_a_size_that_is_already_in_the_campaign_is_not_added_again(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    finish(campaign, campaign.runs[0], {"samples_per_s": 10, "step_time_s": 1})
    commands = {each.gpus: each.command for each in next_runs(analyze(tmp_path).headline)}
    assert commands[2] == shlex.join(["hpcbench", "status", str(tmp_path)])


def test_the_printed_command_adds_just_the_suggested_runs(cluster, tmp_path):
    workload = {
        "command": ["echo", "{gpus}00 {name}"],
        "vars": {"name": "a"},
        "output": {"pattern": r"^(\d+) \w", "kind": "throughput"},
    }
    grid = {"gpus": [1, 2], "cpus_per_gpu": 1, "vary": {"workload.vars.name": ["a", "b"]}}
    slurm = {"gpus_per_node": 2, "pack": True}
    spec = write_spec(tmp_path, workload=workload, grid=grid, slurm=slurm)
    hpcbench("submit", spec, "--out", "my runs", "--wait", cwd=tmp_path)
    (suggestion,) = json.loads(hpcbench("analyze", "my runs", "--json", cwd=tmp_path).stdout)[
        "next"
    ]
    printed = hpcbench("analyze", "my runs", cwd=tmp_path).stdout.replace("\\\n", "")
    assert suggestion["command"] in " ".join(printed.split())
    hpcbench(*shlex.split(suggestion["command"])[1:], "--wait", cwd=tmp_path)
    sizes = [[point.size for point in each.points] for each in analyze(tmp_path / "my runs").series]
    assert sizes == [[1, 2, 4], [1, 2]]


@pytest.mark.parametrize(
    ("throughputs", "expected"),
    [
        ({1: [10, 10.1, 9.9], 2: [19] * 3, 4: [26, 28, 31]}, [(4, 3)]),
        ({1: 10, 2: 19, 4: 29, 8: 30}, [(4, 2), (1, 2)]),
        ({1: 10, 2: 19, 16: 60}, [(4, 1)]),
        ({1: 10, 2: 19, 4: 38}, [(8, 1)]),
        ({1: 10}, [(2, 1)]),
        ({1: 10, 2: 19, 4: 20}, []),
    ],
    ids=["noisy", "near the threshold", "a gap", "still scaling", "one size", "clear"],
)
def test_what_to_measure_next(throughputs, expected):
    found = next_runs(series_of(throughputs))
    assert [(each.gpus, each.repeats) for each in found][: len(expected) or None] == expected
    assert all(each.command is each.gpu_hours is None for each in found)


@given(
    st.dictionaries(st.integers(1, 10**4), st.floats(1e-6, 1e9), min_size=1, max_size=6),
    st.sampled_from(["weak", "strong", None]),
    st.sampled_from([None, 1, 4]),
)
def test_any_curve_gives_an_ordered_band_and_at_most_two_suggestions(values, scaling, per_node):
    series = series_of(values, scaling, per_node)
    for ahead in series.forecast_at([10**4 + 1, 10**9]):
        assert 0 < ahead.low <= ahead.speedup <= ahead.high < math.inf
    assert len(next_runs(series)) <= 2
