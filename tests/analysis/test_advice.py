"""Advice on data with failures, noise, variants and a site's billing."""

import random

import pytest

from hpcbench import InputError
from hpcbench.analysis import Budget, analyze
from hpcbench.analysis.measurements import GPUS, SAMPLES, Repeat, Setup
from hpcbench.analysis.reporting import advice
from hpcbench.analysis.series import build_families
from support.results import empty_campaign, fail, finish, with_failures

HOUR_OF_1_GPU = Budget(samples=360_000, margin=0)


def campaign_of(folder, speed, grid, metrics=(), warnings=lambda run: [], **sections):
    """`speed` gives a run's samples a second, or None if it fails."""
    campaign = empty_campaign(folder, grid=grid, **sections)
    for run in campaign.runs:
        if (rate := speed(run)) is None:
            fail(campaign, run, "node-failure")
            continue
        step = run.global_batch / rate
        measured = {"samples_per_s": rate, "step_time_s": step, "window_s": 40 * step}
        finish(campaign, run, measured | dict(metrics), warnings=warnings(run))
    return folder


def table_of(folder, rows, **keywords):
    (path := folder / "t.csv").write_text("\n".join(["gpus,samples/s", *rows.split()]))
    return analyze(path, **keywords)


def families_of(rows):
    """From rows of size, cores and throughput."""
    blank = {"name": "code", "source": "", "fingerprint": ""}
    setup = lambda cores: Setup("weak", GPUS, "table", SAMPLES, cores)  # noqa: E731
    repeats = [Repeat(setup=setup(c), size=n, throughput=rate, **blank) for n, c, rate in rows]
    return build_families(repeats, 0.7)


@pytest.mark.parametrize("failed", [1, 2, 8])
def test_a_failed_job_does_not_hide_the_faster_core_count(tmp_path, failed):
    def speed(run):
        rate = run.gpus * (100 if run.cpus_per_gpu == 8 else 50)
        return None if (run.cpus_per_gpu, run.gpus) == (8, failed) else rate

    folder = campaign_of(tmp_path, speed, {"gpus": [1, 2, 4, 8], "cpus_per_gpu": [2, 8]})
    study = analyze(folder, budget=HOUR_OF_1_GPU)
    assert "Use 8 cores per GPU. With 2, the code is 50% slower." in advice.recommendations(
        study, study.headline
    )
    cost = study.chosen_cost(study.headline)
    assert cost.gpu_hours == pytest.approx(with_failures(cost.nodes, interval_h=1 / cost.size))


def test_noise_rarely_asks_for_more_cores():
    chance, wrong = random.Random(1), 0
    for _ in range(200):
        sizes, cores = (1, 2, 4, 8, 16), (2, 4, 8)
        rows = [(n, c, 100 * n * chance.gauss(1, 0.02)) for n in sizes for c in cores]
        wrong += families_of(rows)[0].lead.setup.cpus_per_gpu != 2
    assert wrong <= 10


def test_whole_nodes_are_judged_from_one_node_up(tmp_path):
    speeds = {1: 100, 2: 180, 4: 300, 8: 520, 16: 800, 32: 1000}
    slurm = {"gpus_per_node": 8, "billing": {"whole_nodes": True}}
    folder = campaign_of(tmp_path, lambda run: speeds[run.gpus], {"gpus": [*speeds]}, slurm=slurm)
    study = analyze(folder, budget=HOUR_OF_1_GPU)
    assert study.to_dict()["series"][0]["recommended"] == 16
    assert "efficiency per node falls to 48.1%" in advice.size_advice(study.headline)
    assert analyze(folder, threshold=0.8).headline.recommended.size == 8
    half = analyze(folder, budget=HOUR_OF_1_GPU, gpus=4)
    assert advice.request_advice(half)[1].startswith("Request 2.67 GPU-hours")


def test_a_whole_node_is_not_left_half_empty(tmp_path):
    speeds = {1: 100, 2: 180, 4: 300, 8: 520}
    slurm = {"gpus_per_node": 8, "options": {"exclusive": True}}
    folder = campaign_of(tmp_path, lambda run: speeds[run.gpus], {"gpus": [*speeds]}, slurm=slurm)
    study = analyze(folder, budget=Budget(samples=5e8, margin=0.1))
    assert list(study.budget.billed[2:4]) == pytest.approx([4074.5, 2350.7], abs=0.1)
    assert advice.request_advice(study)[1].startswith("Request 2,351 GPU-hours")


@pytest.mark.parametrize(("gain", "cores", "billed"), [(1.2, 8, 8), (2.5, 16, 6.4)])
def test_extra_cores_are_billed_and_chosen_only_if_they_pay(tmp_path, gain, cores, billed):
    slurm = {"cpus_per_node": 32, "billing": {"unit": "core-hours", "per_gpu_hour": 8}}
    grid = {"gpus": [1, 2], "cpus_per_gpu": [8, 16]}
    speed = lambda run: 100 * run.gpus * (gain if run.cpus_per_gpu == 16 else 1)  # noqa: E731
    study = analyze(campaign_of(tmp_path, speed, grid, slurm=slurm), budget=HOUR_OF_1_GPU)
    assert study.headline.setup.cpus_per_gpu == cores
    assert study.chosen_cost(study.headline).billed == pytest.approx(
        billed * with_failures(interval_h=0.5 / (gain if cores == 16 else 1))
    )


@pytest.mark.parametrize(
    "metrics",
    [
        {"startup_s": 120, "compile_s": 180},
        {"startup_s": 120, "compile_s": 180, "warmup_overhead_s": 0},
        {"startup_s": 120, "compile_s": 170, "warmup_overhead_s": 180},
    ],
)
def test_start_up_and_compilation_are_paid_in_every_job(tmp_path, metrics):
    campaign_of(tmp_path, lambda run: 100, {"gpus": [4]}, metrics, slurm={"max_time": "1h"})
    short = analyze(tmp_path, budget=Budget(samples=60_000, runs=500, margin=0.1)).budget.iloc[0]
    hours = 5 / 60 + 10 / 60 * with_failures(interval_h=10 / 60, restart_h=5 / 60)
    assert (short.gpu_hours, short.jobs_per_run) == (pytest.approx(4 * 550 * hours), 1)
    long = analyze(tmp_path, budget=Budget(samples=100 * 3600 * 10, margin=0))
    hours = 10 * with_failures(interval_h=55 / 60, restart_h=5 / 60)
    assert long.budget.gpu_hours[0] == pytest.approx(4 * (hours + 11 * 5 / 60))
    assert "as 11 jobs of up to 1 hour" in advice.request_advice(long)[0]


def test_the_fastest_variant_leads_and_has_a_column(tmp_path):
    def speed(run):
        rate = run.gpus * {8: 40, 32: 80, 128: 100}[run.micro_batch]
        return None if (run.micro_batch, run.gpus) == (128, 2) else rate

    vary = {"batch.per_device": [8, 32, 128], "workload.precision": ["bf16"]}
    study = analyze(campaign_of(tmp_path, speed, {"gpus": [1, 2, 4], "vary": vary}))
    assert "batch.per_device 128" in study.headline.label
    assert "the fastest of 3 variants" in advice.recommendations(study, study.headline)[-1]
    points = study.points.query("size == 1")
    assert dict(zip(points["batch.per_device"], points.throughput, strict=True)) == pytest.approx(
        {8: 40, 32: 80, 128: 100}
    )
    assert set(study.runs["workload.precision"]) == {"bf16"}


def test_a_tables_rows_are_not_said_to_be_single_timings(tmp_path):
    assert "once" not in advice.paragraph(table_of(tmp_path, "1,100 2,190"))


def test_a_size_with_a_wide_interval_is_not_recommended(tmp_path):
    study = table_of(tmp_path, "1,100 1,101 1,99 2,196 2,198 2,197 4,250 4,290 4,325")
    assert study.points.efficiency[2] > 0.7 and study.headline.recommended.size == 2
    assert "too uncertain" in advice.size_advice(study.headline)


def test_tied_repeats_give_no_interval_of_no_width(tmp_path):
    study = table_of(tmp_path, "1,100 1,100 2,190 2,190 4,360 4,364")
    baseline, tied, noisy = study.headline.points
    assert baseline.throughput_ci is tied.efficiency_ci is tied.throughput_ci is None
    assert noisy.efficiency_ci[0] < noisy.efficiency < noisy.efficiency_ci[1]
    assert any("identical at size 1 and 2" in caveat for caveat in study.caveats)


def test_noise_in_single_repeats_is_not_called_superlinear():
    chance, flagged = random.Random(2), 0
    for _ in range(200):
        rows = [(n, 4, n * (1 if n == 1 else 0.99) * chance.gauss(1, 0.02)) for n in (1, 2, 4, 8)]
        flagged += any("superlinear" in point.flags for point in families_of(rows)[0].lead.points)
    assert flagged <= 2


def test_an_efficiency_far_over_100_supports_no_recommendation(tmp_path):
    study = table_of(tmp_path, "1,100 2,350 4,690", budget=HOUR_OF_1_GPU)
    assert study.to_dict()["series"][0]["recommended"] is None
    assert advice.size_advice(study.headline).startswith("No size is recommended")
    assert advice.request_advice(study) == [] and "plan to run" not in advice.paragraph(study)


@pytest.mark.parametrize(("per_node", "recommended"), [(1, None), (2, 2)])
def test_nothing_is_recommended_from_a_slow_network(tmp_path, per_node, recommended):
    slow = {"check": "slow-network", "message": "used eth0; set NCCL_SOCKET_IFNAME=ib0"}
    campaign_of(
        tmp_path,
        lambda run: run.gpus * (100 if run.nodes == 1 else 75 if run.gpus < 8 else 40),
        {"gpus": [1, 2, 4, 8]},
        warnings=lambda run: [slow] if run.nodes > 1 else [],
        slurm={"gpus_per_node": per_node},
    )
    study = analyze(tmp_path)
    assert study.to_dict()["series"][0]["recommended"] == recommended
    assert "NCCL_SOCKET_IFNAME=ib0" in str(study.findings_of("slow-network")[0])
    assert "falls" not in advice.size_advice(study.headline) + advice.paragraph(study)


def test_once_the_network_is_fixed_the_summary_rests_on_the_new_timings(tmp_path):
    slow, grid = {"check": "slow-network", "message": "used eth0"}, {"gpus": [1, 2, 4, 8]}
    before = campaign_of(
        tmp_path / "before",
        lambda run: run.gpus * (101 if run.nodes == 1 else 40),
        grid,
        warnings=lambda run: [slow] if run.nodes > 1 else [],
    )
    slurm = {"env": {"NCCL_SOCKET_IFNAME": "ib0"}}
    study = analyze(
        before, campaign_of(tmp_path / "after", lambda r: 100 * r.gpus, grid, slurm=slurm)
    )
    assert "ib0" in study.headline.label and study.headline.recommended.size == 8
    (alert,) = map(str, study.findings_of("slow-network"))
    assert alert.startswith("For gpt2: Slow network on 8 GPUs")
    assert list(study.points.query("size == 8")["flags"].str.contains("slow-network")) == [1, 0]


def test_the_caveats_say_what_the_window_could_not_see(tmp_path):
    caveats = analyze(campaign_of(tmp_path, lambda run: 100, {"gpus": [1]})).caveats
    assert any("window was 40 steps" in caveat and "stall" in caveat for caveat in caveats)


def test_a_batch_that_did_not_grow_is_not_called_weak_scaling(tmp_path):
    (script := tmp_path / "train.py").write_text("from hpcbench import Recorder\n")
    workload = {"script": str(script), "timing": "recorder"}
    campaign = empty_campaign(tmp_path / "runs", workload=workload, grid={"gpus": [1, 2]})
    for run in campaign.runs:
        finish(campaign, run, {"samples_per_s": 95 * run.gpus, "step_time_s": 8 / 95 / run.gpus})
    assert "the strong scaling of train.py" in advice.paragraph(analyze(campaign.folder))


class TestChosenSize:
    ROWS = "2,200 4,380 16,1200"

    @pytest.mark.parametrize(
        ("gpus", "basis"), [(4, "measured"), (8, "interpolated"), (48, "forecast")]
    )
    def test_it_says_what_the_size_rests_on(self, tmp_path, gpus, basis):
        study = table_of(tmp_path, self.ROWS, budget=HOUR_OF_1_GPU, gpus=gpus)
        assert study.planned(study.headline).basis == basis
        assert ("did not measure" in advice.paragraph(study)) == (basis != "measured")
        assert gpus in set(study.budget["size"]) and study.budget.gpu_hours.is_monotonic_increasing

    def test_the_unit_is_the_users(self, tmp_path):
        keywords = {"budget": HOUR_OF_1_GPU, "gpus": 2, "unit": "node-hours"}
        study = table_of(tmp_path, self.ROWS, gpus_per_node=4, **keywords)
        assert advice.request_advice(study)[1].startswith("Request 0.501 node-hours")
        with pytest.raises(InputError, match="--unit"):
            table_of(tmp_path, self.ROWS, **keywords)

    @pytest.mark.parametrize(("rows", "gpus"), [(ROWS, 1), ("1,5 2,9", 64), (ROWS, 0)])
    def test_a_size_that_cannot_be_known_is_refused(self, tmp_path, rows, gpus):
        with pytest.raises(InputError, match="--gpus"):
            table_of(tmp_path, rows, gpus=gpus)
