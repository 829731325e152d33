"""Figures and self-checks from made-up rank reports, including what needs a GPU to happen."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.cluster.kit.topology import cores_of
from hpcbench.launch.results import checks
from hpcbench.launch.results.metrics import Figures
from hpcbench.launch.results.peaks import peak_flops_per_s
from hpcbench.probe.facts import Communication, Notes, RankReport
from hpcbench.probe.sensors.gpu_use import GpuReading
from hpcbench.probe.timeline import StepSeries
from hpcbench.spec.measure import Measure
from hpcbench.store import result
from hpcbench.store.attempt_files import Started
from hpcbench.store.job import Job
from support.ranks import write_job

RECORDED_BY_RANKS = (result.Checkpoint, result.Exchange, result.Operator, result.StageMemory)
STEPS = 30
MIG = "A100-SXM4-40GB MIG 1g.5gb"


def report(rank, step_s=1.0, samples=8, series=None, **changes):
    columns = {"time_s": step_s, "samples": samples, "tokens": None, "loss": 1.0, "skipped": False}
    fields = {"host": "n1", "device": "cuda", "device_name": "NVIDIA A100-SXM4-40GB"}
    fields |= {"dtype": "fp16", "device_id": f"GPU-{rank}", "affinity": [rank]}
    fields |= {"end": STEPS, "warmup": 0, "stopped_by": "steps"}
    columns = {name: [value] * STEPS for name, value in columns.items()} | (series or {})
    return RankReport(rank=rank, series=StepSeries(**columns), **fields | changes)


def waiting(rank, waits, laps=None, **found):
    series = {"laps": {"wait": waits} | (laps or {})}
    return report(rank, series=series, communication=Communication(**found))


def metrics(*reports, **notes):
    return Figures(reports, Measure(), Notes(**notes)).metrics


def test_the_mfu_that_nanogpt_publishes():
    # karpathy/nanoGPT, transformer_sizing.ipynb: 100 sequences in 0.755 s on an A100.
    found = metrics(report(0, 0.755, 100), flops_per_sample=874_944_921_600)
    assert found.mfu == pytest.approx(0.3714, abs=0.00005)


def test_the_mfu_that_llm_foundry_publishes():
    # mosaicml/llm-foundry, benchmarking README: 1,142,641 tokens/s on 8 A100.
    per_sample = (6 * 125_311_488 + 12 * 12 * 768 * 2048) * 2048
    reports = [report(rank, 8 * 2048 / 1_142_641, 1) for rank in range(8)]
    assert metrics(*reports, flops_per_sample=per_sample).mfu == pytest.approx(0.4479, abs=0.00005)


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("Tesla V100-SXM2-32GB", "fp16", 125),
        ("Tesla V100-PCIE-16GB", "fp32", 14),
        ("NVIDIA A100 80GB PCIe", "tf32", 156),
        ("NVIDIA H100 80GB HBM3", "bf16", 989.5),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA GH200 120GB", "fp16", 989.5),
        ("AMD Instinct MI250X", "bf16", 191.5),
    ],
)
def test_known_peaks(name, precision, tflops):
    assert peak_flops_per_s(name, precision) == tflops * 1e12


@pytest.mark.parametrize(
    "name",
    ["A10", "RTX A4000", "L20", "L40", "H20", "H20-3e", "A100-SXM-64GB", "V100-SXM2-16GB", MIG],
)
def test_a_peak_is_never_guessed(name):
    found = metrics(report(0, device_name=f"NVIDIA {name}", dtype="bf16"), flops_per_sample=1e9)
    assert (found.mfu, found.flops_per_s) == (None, 8e9)


def test_throughput_is_all_work_over_the_slowest_window():
    found = metrics(report(0, 1.0, 8), report(1, 2.0, 4))
    assert (found.samples_per_s, found.step_time_s, found.tokens_per_s) == (6, 2, None)


def test_an_impossible_mfu_gets_a_warning(tmp_path):
    job = Job.load(write_job(tmp_path, workload={"device": "cuda"}))
    figures = Figures([report(0)], job.measure, Notes(flops_per_sample=1e14))
    assert [finding.check for finding in checks.warnings(job, figures)] == ["mfu"]


@given(st.lists(st.floats(1e-4, 10), min_size=1, max_size=STEPS))
def test_latency_percentiles_agree_with_numpy(times):
    found = metrics(report(0, series={"time_s": times, "batch_s": times}, end=len(times)))
    expected = np.quantile(times, [0.5, 0.9, 0.99])
    assert list(found.latency_s.values()) == pytest.approx(expected)


def test_energy_and_utilisation_cover_the_window_and_all_gpus():
    idle = [GpuReading(40, 0, 0, 1), GpuReading(35, 250, 0, 1)]
    busy = [GpuReading(age, 9000 - 300 * age, 0.9, 1) for age in (28, 20, 10, 1)]
    found = metrics(report(0, gpu_samples=idle + busy), report(1, gpu_samples=busy))
    assert (found.energy_j, found.gpu_utilization) == pytest.approx((2 * 300 * 30, 0.9))
    assert metrics(report(0, gpu_samples=busy), report(1)).energy_j is None


def test_a_trace_that_was_asked_for_and_not_written(tmp_path):
    job = Job.load(
        write_job(tmp_path, ranks=2, workload={"device": "cuda"}, measure={"profile": True})
    )
    figures = Figures([report(0), report(1)], job.measure, Notes())
    assert "no-trace" in [finding.check for finding in checks.warnings(job, figures)]


@pytest.mark.parametrize(
    ("changes", "invalid", "warnings"),
    [
        ({}, [], []),
        ({"device_id": "GPU-0"}, ["shared-gpu"], []),
        ({"host": "n2", "device_id": "GPU-0"}, ["nodes"], []),
        ({"node_rank": "1"}, ["nodes"], []),
        ({"weights_finite": False}, ["loss"], []),
        ({"affinity": [0]}, [], ["cores"]),
        ({"affinity": [1, 2, 3]}, [], ["cores"]),
        ({"gc_s": {3: 2.0, 40: 99.0}}, [], ["gc"]),
        ({"gc_s": {0: 9.0}, "series": {"laps": {"checkpoint": [9.0] + [0.0] * 29}}}, [], []),
        ({"gc_s": {3: 1.0, 40: 99.0}}, [], []),
        ({"device_name": "NVIDIA A40"}, [], ["mixed-devices"]),
        ({"device": None}, [], ["device"]),
        ({"end": 20}, [], ["uneven"]),
        ({"gpu_samples": [GpuReading(1, None, None, 2)]}, [], ["other-processes"]),
        ({"series": {"skipped": [True] + [False] * 29}}, [], ["skipped-steps"]),
        ({"series": {"time_s": [1 + step / 100 for step in range(30)]}}, [], ["drift"]),
    ],
)
def test_each_check_fires_on_its_own_cause(tmp_path, changes, invalid, warnings):
    job = Job.load(write_job(tmp_path, ranks=2, workload={"device": "cuda"}))
    figures = Figures([report(0), report(1, **changes)], job.measure, Notes())
    assert [finding.check for finding in checks.invalid(job, figures)] == invalid
    assert [finding.check for finding in checks.warnings(job, figures)] == warnings


def test_hyperthreads_are_not_counted_as_cores(tmp_path):
    for cpu in range(4):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 2},{cpu % 2 + 2}\n")
    job = Job.load(write_job(tmp_path, ranks=2, workload={"device": "cuda"}))

    def found(cpus):
        seen = {"affinity": cpus, "physical_cores": cores_of(cpus, tmp_path)}
        figures = Figures([report(0, **seen), report(1, **seen)], job.measure, Notes())
        observed = figures.observed()
        warnings = [finding.message for finding in checks.warnings(job, figures)]
        return observed.cores_per_gpu, observed.threads_per_core, warnings

    assert found([0, 1]) == (1, 1, [])
    assert found([0, 1, 2, 3]) == (1, 2, [])
    assert found([0, 2]) == (0.5, 2, ["the ranks on n1 had 1 core with 2 hardware threads, not 2"])
    assert found([7, 8]) == (None, None, [])


def test_tf32_in_an_fp32_run_is_valid_and_has_its_own_peak(tmp_path):
    job = Job.load(write_job(tmp_path, workload={"device": "cuda", "precision": "fp32"}))
    figures = Figures([report(0, dtype="tf32")], job.measure, Notes())
    assert checks.invalid(job, figures) == []
    assert [finding.check for finding in checks.warnings(job, figures)] == ["tf32"]
    assert figures.metrics.peak_flops_per_s == 156e12


def test_the_parts_of_a_step_add_up_when_one_rank_waits_for_data():
    parts = [{"backward": [1.0] * STEPS}, {"backward": [0.6] * STEPS}]
    found = metrics(waiting(0, [0.0] * STEPS, parts[0]), waiting(1, [0.4] * STEPS, parts[1]))
    assert (found.data_wait_share, found.backward_s) == pytest.approx((0.4, 0.6))


def test_what_warm_up_costs_beyond_its_steps():
    times = {"time_s": [61.0, 3.0] + [1.0] * (STEPS - 2)}
    assert metrics(report(0, series=times, warmup=2)).warmup_overhead_s == 62


def test_a_checkpoint_is_a_switch_or_a_folder():
    given = ["Yes", "off", 1, "0", Path("/scratch")]
    found = [Measure(checkpoint=value).checkpoint for value in given]
    assert found == [True, False, True, False, "/scratch"]
    with pytest.raises(ValueError, match="true, false or a folder"):
        Measure(checkpoint=["a"])


def test_the_manual_names_every_key_of_a_result():
    page = (Path(__file__).parents[3] / "docs/api.md").read_text()
    records = [kind for kind in vars(result).values() if hasattr(kind, "model_fields")]
    names = {name for kind in records if kind not in (Job, Started) for name in kind.model_fields}
    names |= {field.name for kind in RECORDED_BY_RANKS for field in fields(kind)}
    assert {name for name in names if f"`{name}`" not in page} == set()
