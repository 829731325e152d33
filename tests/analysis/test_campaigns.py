"""Which results of a campaign count, and which share a series."""

import json
import shutil

import pytest

from hpcbench import InputError
from hpcbench.analysis import Budget, analyze
from support.results import (
    empty_campaign,
    fail,
    finish,
    simulated,
    simulated_campaign,
    start_attempt,
    with_failures,
)


def rate(value):
    return {"samples_per_s": value, "step_time_s": 0.5}


def sizes_of(analysis):
    return [[point.size for point in series.points] for series in analysis.series]


def test_each_run_counts_once_or_is_listed_with_its_reason(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": 1, "repeats": 8})
    retried, forced, failed, invalid, damaged, waiting, _, lying = campaign.runs
    fail(campaign, retried, "preempted")
    finish(campaign, retried, rate(10))
    finish(campaign, forced, rate(99))
    finish(campaign, forced, rate(10))
    fail(campaign, forced, "lost")
    fail(campaign, failed, "gpu-oom", "\x1b[31mCUDA out of memory\n")
    finish(campaign, invalid, rate(99), invalid=[{"check": "dtype", "message": "ran in fp32"}])
    (finish(campaign, damaged, rate(99)) / "result.json").write_text('{"format": 1, "as')
    start_attempt(campaign, waiting)
    finish(campaign, lying, rate(99), observed={"world_size": 2})

    analysis = analyze(tmp_path)
    assert list(analysis.runs.throughput) == [10, 10]
    assert dict(analysis.excluded.to_numpy()) == {
        "gpt2/weak-g1-c4-r3": "failed (gpu-oom)",
        "gpt2/weak-g1-c4-r4": "invalid: ran in fp32",
        "gpt2/weak-g1-c4-r5": "result.json: damaged: not complete JSON",
        "gpt2/weak-g1-c4-r6": "no result yet",
        "gpt2/weak-g1-c4-r7": "never submitted",
        "gpt2/weak-g1-c4-r8": "invalid: ran on 2 ranks, not 1",
    }
    assert [(each.source[-12:], each.reason) for each in analysis.inputs.superseded] == [
        ("r1/attempt-1", "failed (preempted)"),
        ("r2/attempt-1", "replaced by a later attempt"),
        ("r2/attempt-3", "failed (lost)"),
    ]


def test_a_campaign_without_results_points_to_status(tmp_path):
    empty_campaign(tmp_path)
    with pytest.raises(InputError, match=r"never submitted\nSee: hpcbench status"):
        analyze(tmp_path)


def test_a_grid_becomes_a_series_for_each_scaling_variant_and_core_count(tmp_path):
    grid = {"gpus": [1, 2, 8], "cpus_per_gpu": [2, 4], "scaling": ["weak", "strong"]}
    grid["vary"] = {"workload.precision": ["fp16", "bf16"]}
    simulated_campaign(tmp_path, grid=grid)
    analysis = analyze(tmp_path)
    assert sizes_of(analysis) == [[1, 2, 8]] * 8
    assert analysis.series[0].label == "gpt2, strong scaling, precision bf16, 2 cores per GPU"
    assert {s["recommended_cpus_per_gpu"] for s in analysis.to_dict()["series"]} == {4}
    assert set(analyze(tmp_path, scaling="weak").points.scaling) == {"weak"}


@pytest.mark.parametrize(
    ("difference", "label"),
    [
        ({"changes": {"workload.precision": "bf16"}}, "resubmitted with workload.precision=bf16"),
        ({"changes": {"batch.per_device": 4}}, "resubmitted with batch.per_device=4"),
        ({"observed": {"device_name": "H100"}}, "device name H100"),
        ({"observed": {"dtype": "fp32"}}, "observed precision fp32"),
        ({"versions": {"torch": "2.14.0"}}, "torch 2.14.0"),
    ],
)
def test_unlike_runs_form_their_own_labelled_series(tmp_path, difference, label):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    finish(campaign, campaign.runs[0], rate(10))
    finish(campaign, campaign.runs[1], rate(20), **difference)
    by_size = {series.baseline.size: series for series in analyze(tmp_path).series}
    assert label in by_size[2].label
    assert label not in by_size[1].label


@pytest.mark.parametrize(
    "difference",
    [{"changes": {"measure.steps": 5}}, {"versions": {}, "observed": {"device_name": None}}],
    ids=["how long it measured", "what it failed to record"],
)
def test_what_cannot_change_the_speed_does_not_split_a_series(tmp_path, difference):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    finish(campaign, campaign.runs[0], rate(10), **difference)
    finish(campaign, campaign.runs[1], rate(20))
    assert sizes_of(analyze(tmp_path)) == [[1, 2]]


def test_campaigns_join_only_if_their_surroundings_are_alike(tmp_path):
    simulated_campaign(tmp_path / "small", grid={"gpus": [1, 2]})
    simulated_campaign(tmp_path / "large", grid={"gpus": [8]})
    simulated_campaign(
        tmp_path / "tuned", grid={"gpus": [16]}, slurm={"env": {"NCCL_ALGO": "Ring"}}
    )
    assert sizes_of(analyze(tmp_path)) == [[1, 2, 8], [16]]


@pytest.mark.parametrize("workload", [{"lora": {"r": 4}}, {"script": "/a.py"}])
def test_keys_added_to_the_spec_do_not_split_old_results_from_new(tmp_path, workload):
    campaign = empty_campaign(tmp_path, workload=workload, grid={"gpus": [1, 2]})
    path = finish(campaign, campaign.runs[0], rate(10)) / "result.json"
    finish(campaign, campaign.runs[1], rate(20))
    old = json.loads(path.read_text())
    stored = old["asked"]["workload"]
    del stored["optimizer"], stored["data"]["split"]
    (stored["lora"] or {}).pop("alpha", None)
    path.write_text(json.dumps(old, sort_keys=True))
    assert sizes_of(analyze(tmp_path)) == [[1, 2]]


@pytest.mark.parametrize("flag", ["--experts-per-token", "--password"])
def test_settings_named_like_credentials_still_tell_series_apart(tmp_path, flag):
    for value in ("0.1", "0.8"):
        workload = {"script": "/a.py", "args": [flag, value]}
        simulated_campaign(tmp_path / value, workload=workload, grid={"gpus": [1, 2]})
    analysis = analyze(tmp_path)
    assert list(analysis.points.repeats) == [1] * 4
    assert len(set(analysis.points.label)) == 2
    assert "--password 0." not in json.dumps(analysis.to_dict())


def test_copies_and_smoke_tests_are_not_repeats(tmp_path):
    real = simulated_campaign(tmp_path / "a", grid={"gpus": [1, 2]}).folder
    smoke = simulated_campaign(real / "smoke" / "1", seed=1, kind="smoke").folder
    copy = shutil.copytree(real, tmp_path / "b")
    for paths in ([real], [real, real], [real, copy], [copy / "runs", real], [tmp_path]):
        assert list(analyze(*paths).points.repeats) == [1, 1], paths
    assert "found twice" in analyze(real, copy).excluded.reason[0]
    assert sorted(sizes_of(analyze(real, smoke))) == [[1], [1, 2]]


def test_warnings_and_stragglers_are_passed_on(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    finish(campaign, campaign.runs[0], rate(10), warnings=[{"check": "drift", "message": "drifts"}])
    finish(
        campaign, campaign.runs[1], rate(15), straggler={"rank": 1, "host": "n7", "delay_s": 0.2}
    )
    analysis = analyze(tmp_path)
    assert list(analysis.warnings.check) == ["drift", "straggler"]
    assert "rank 1 on n7" in analysis.caveats[-1]
    assert analysis.headline.points[1].metrics.straggler_share > 0


def test_a_stored_finding_keeps_its_remedy_and_severity(tmp_path):
    campaign = empty_campaign(tmp_path, slurm={"env": {"HF_TOKEN": "hf_hush_hush"}})
    stored = {"check": "drift", "message": "drifts", "remedy": "drop hf_hush_hush"}
    finish(campaign, campaign.runs[0], rate(10), warnings=[stored | {"severity": "note"}])
    analysis = analyze(tmp_path)
    assert list(analysis.warnings.message) == ["drifts; drop REDACTED"]
    (finding,) = analysis.findings_of("drift")
    assert finding.remedy == "drop REDACTED; see gpt2/weak-g1-c4-r1 (drift)."
    assert finding.severity == "note"
    assert str(finding) in analysis.caveats


def test_a_script_that_ignores_the_scaling_is_pointed_out(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2], "scaling": "strong"})
    for run in campaign.runs:
        finish(campaign, run, rate(16 * run.gpus))
    assert any("8 samples on 1 GPU and 16 on 2" in text for text in analyze(tmp_path).caveats)


@pytest.mark.parametrize(("samples", "scaling"), [(8, "strong"), (12, None), (16, "weak")])
def test_a_programs_scaling_is_what_its_steps_held(tmp_path, samples, scaling):
    campaign = empty_campaign(tmp_path, workload={"script": "/a.py"}, grid={"gpus": [1, 2]})
    finish(campaign, campaign.runs[0], rate(16))
    finish(campaign, campaign.runs[1], {"samples_per_s": 30, "step_time_s": samples / 30})
    analysis = analyze(tmp_path)
    assert analysis.headline.setup.scaling == scaling
    assert any("not weak scaling" in text for text in analysis.caveats) == (scaling != "weak")


def test_an_edited_argument_file_starts_another_series(tmp_path):
    campaign = empty_campaign(tmp_path, workload={"script": "/a.py"}, grid={"gpus": [1, 2, 4]})
    for run, digest in zip(campaign.runs, "aab", strict=True):
        seen = {"argument_files": {"gpt.yaml": digest}}
        finish(campaign, run, rate(10 * run.gpus), observed=seen)
    assert sizes_of(analyze(tmp_path)) == [[1, 2], [4]]


def test_models_of_different_sizes_never_share_a_series(tmp_path):
    campaign = empty_campaign(tmp_path, workload={"script": "/a.py"}, grid={"gpus": [1, 2]})
    finish(campaign, campaign.runs[0], rate(10), parameters=208_000)
    finish(campaign, campaign.runs[1], rate(24), parameters=60_160)
    labels = [series.label for series in analyze(tmp_path).series]
    assert ["parameters 60160" in labels[0], "parameters 208000" in labels[1]] == [True, True]


@pytest.mark.parametrize(
    ("output", "metrics"),
    [
        ({"kind": "throughput", "unit": "it"}, lambda rate: {"program_rate": rate}),
        ({"kind": "time"}, lambda rate: {"program_time_s": 1 / rate, "step_time_s": 1 / rate}),
    ],
)
def test_printed_steps_hold_more_work_at_each_size_in_weak_scaling(tmp_path, output, metrics):
    workload = {"command": "train", "output": {"pattern": "(.+)", **output}}
    for name, tokens in (("plain", None), ("counted", 1000)):
        campaign = empty_campaign(tmp_path / name, workload=workload, grid={"gpus": [1, 2]})
        for run, steps in zip(campaign.runs, (4.0, 3.8), strict=True):
            known = {"tokens_per_s": steps * tokens * run.gpus} if tokens else {}
            finish(campaign, run, metrics(steps) | known)
        assert analyze(campaign.folder).points.efficiency[1] == pytest.approx(0.95)
    hours = analyze(campaign.folder, budget=Budget(tokens=3600 * 4000)).budget.wall_hours
    assert hours[0] == pytest.approx(1)


def test_programs_are_labelled_by_their_timing_and_kept_apart(tmp_path):
    output = {"pattern": r"(\d+)", "kind": "throughput", "unit": "cells"}
    for name, workload, metrics in [
        ("wall", {"timing": "wall"}, lambda n: {"program_time_s": 10 + n}),
        ("output", {"output": output}, lambda n: {"program_rate": 10 + n}),
        ("recorder", {}, lambda n: rate(10 * n)),
    ]:
        sections = {"workload": {"script": "/a.py", **workload}, "grid": {"gpus": [1, 2]}}
        campaign = empty_campaign(tmp_path / name, "own", **sections)
        for run in campaign.runs:
            finish(campaign, run, metrics(run.gpus))
    found = {series["timing"]: series for series in analyze(tmp_path).to_dict()["series"]}
    assert "timed by wall clock" in found["wall"]["label"]
    assert found["wall"]["points"][1]["efficiency"] == pytest.approx(11 / 12)
    assert "timed by its own output" in found["output"]["label"]
    assert found["output"]["throughput_unit"] == "cells/s"
    assert found["output"]["points"][1]["speedup"] == pytest.approx(12 / 11)
    assert "model" not in found["recorder"]["settings"]


def test_further_figures_are_combined_by_their_kind(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"repeats": 2})
    for run, value in zip(campaign.runs, (100, 300), strict=True):
        metrics = rate(value) | {"tokens_per_s": 2 * value, "compile_s": value}
        finish(campaign, run, metrics, memory={"train": {"device_peak": value}})
    point = analyze(tmp_path).points.iloc[0]
    assert (point.throughput, point.tokens_per_s) == pytest.approx((150, 300))
    assert (point.compile_s, point.train_device_peak_bytes) == (200, 300)


class TestBudget:
    @pytest.fixture
    def folder(self, tmp_path):
        billing = {"unit": "core-h", "per_gpu_hour": 8, "whole_nodes": True}
        campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2, 8]}, slurm={"billing": billing})
        for run in campaign.runs:
            speed = {1: 10, 2: 20, 8: 50}[run.gpus]
            metrics = rate(speed) | {"tokens_per_s": 100 * speed}
            metrics |= {"energy_j": 2500 * run.gpus, "window_s": 10}
            finish(campaign, run, metrics, samples_per_epoch=36_000)
        return tmp_path

    def test_hours_energy_and_billing(self, folder):
        rows = analyze(folder, budget=Budget(tokens="3.6B", runs=2, margin=0.25)).budget
        assert list(rows["size"]) == [1, 2, 8, 16, 32]
        assert list(rows.forecast) == [False, False, False, True, True]
        assert list(rows.wall_hours[1:3]) == pytest.approx([500, 200])
        amounts = rows[["gpu_hours", "node_hours", "core_hours", "energy_kwh", "billed"]]
        on_2, on_8 = amounts.loc[1] / with_failures(), amounts.loc[2] / with_failures(nodes=2)
        assert list(on_2) == pytest.approx([2500, 1250, 10_000, 625, 40_000])
        assert list(on_8) == pytest.approx([4000, 1000, 16_000, 1000, 32_000])
        assert rows.request_low[3] < rows.gpu_hours[3] < rows.request_high[3]
        assert rows.energy_kwh[3:].isna().all()

    @pytest.mark.parametrize(
        ("budget", "hours"),
        [({"samples": "72k"}, 2), ({"epochs": 3}, 3), ({"epochs": 2, "samples": 18_000}, 1)],
    )
    def test_samples_and_epochs(self, folder, budget, hours):
        assert analyze(folder, budget=Budget(**budget)).budget.wall_hours[0] == pytest.approx(hours)

    def test_cpu_ranks_never_cost_gpu_hours(self, tmp_path):
        campaign = empty_campaign(tmp_path, workload={"device": "cpu"})
        finish(campaign, campaign.runs[0], **simulated(campaign.runs[0]))
        row = analyze(tmp_path, budget=Budget(tokens="1B")).budget.iloc[0]
        assert (row.unit, row.gpu_hours, row.request_unit) == ("CPU ranks", None, "core-hours")
        assert row.request == row.core_hours

    @pytest.mark.parametrize(
        ("heading", "scaling", "budget", "hours"),
        [
            ("ns/day", None, {"work": 100}, 48),
            ("images/s", None, {"samples": 180_000}, 1),
            ("time (h)", "strong", {"runs": 2}, 50),
            ("time (h)", "weak", {"work": 3}, 150),
        ],
    )
    def test_tables(self, tmp_path, heading, scaling, budget, hours):
        (path := tmp_path / "t.csv").write_text(f"nodes,{heading}\n2,50\n4,50\n8,50\n")
        rows = analyze(path, scaling=scaling, budget=Budget(**budget)).budget
        assert rows.wall_hours[0] == pytest.approx(hours)
        assert rows.wall_hours[3] == pytest.approx(hours, rel=0.1)
        assert rows.gpu_hours.isna().all()
        with pytest.raises(InputError, match="--tokens: t "):
            analyze(path, scaling=scaling, budget=Budget(tokens=1))

    @pytest.mark.parametrize(
        "given",
        [
            {"tokens": "lots"},
            {"tokens": "nan"},
            {"runs": 0},
            {"margin": 20},
            {"work": 1, "tokens": 1},
        ],
    )
    def test_nonsense_is_refused(self, given):
        with pytest.raises(InputError, match=f"--{next(iter(given))}"):
            Budget(**given)
