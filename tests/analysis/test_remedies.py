"""What each fix is worth, and the command that tries it."""

import json
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.analysis import analyze
from hpcbench.analysis.loss.remedies import remedies
from hpcbench.analysis.reporting.sections import scaling_document
from hpcbench.campaign.submit import stored_spec
from hpcbench.store.program import fingerprint
from support.commands import hpcbench
from support.planted import (
    SAMPLE_S,
    Faults,
    any_faults,
    planted_campaign,
    planted_series,
    played,
    scalings,
)
from support.results import GIB, empty_campaign, finish

STRONG = {"grid": {"gpus": [1, 4], "scaling": "strong"}}
SMALL_BATCH = {**STRONG, "batch": {"per_device": 64, "global": 16}}


def remedies_of(folder):
    return remedies(analyze(folder).headline)


def spec_of(campaign, command):
    """The spec that a command submits."""
    words = shlex.split(command)
    assert words[:4] == ["hpcbench", "submit", str(campaign.folder), "--out"]
    assert set(words[5::2]) == {"--set"}
    return stored_spec(campaign, words[6::2])


@pytest.mark.parametrize(
    ("faults", "sections", "cause", "words"),
    [
        (Faults(comm=0.1), {}, "communication", "Accumulate 8"),
        (Faults(comm=0.01), {"batch": {"grad_accum": 2}}, "communication", "Accumulate 4"),
        (Faults(comm=0.2, slow_ranks={1: 1.2}), {}, "communication", "Accumulate"),
        (Faults(loader={2: 0.03}), {}, "data", "4 loader workers"),
        (Faults(loader={2: 0.05}), {"workload": {"loader_workers": 2}}, "data", "7 loader workers"),
        (Faults(loader={2: 0.5}), {}, "data", "15 loader workers, on 16 cores"),
        (Faults(loader={2: 0.02}, slow_ranks={1: 1.5}), {}, "data", "loader workers"),
        (Faults(slow_hosts={"n2": 1.5}), {}, "imbalance", "Leave out n2, which takes 50% longer"),
        (Faults(slow_hosts={"n2": 2}, loader={0: 0.005}), {}, "imbalance", "Leave out n2"),
        (Faults(slow_hosts={"n2": 2}, comm=0.02), STRONG, "imbalance", "Leave out n2"),
        (Faults(per_pass=0.1), SMALL_BATCH, "compute", "global batch 8-fold, to 128"),
        (Faults(comm=0.1), STRONG, "communication", "global batch"),
    ],
)
def test_following_the_first_remedy_brings_what_it_predicts(
    tmp_path, faults, sections, cause, words
):
    campaign = planted_campaign(tmp_path / "a", faults, **sections)
    before = analyze(campaign.folder).headline
    first = remedies(before)[0]
    assert (first.cause, first.size, first.is_upper_bound) == (cause, 4, False)
    assert words in first.message
    spec = spec_of(campaign, first.command).model_dump(mode="json", exclude_unset=True)
    after = analyze(planted_campaign(tmp_path / "b", faults, **spec).folder).headline.points[-1]
    assert first.efficiency_after == pytest.approx(after.efficiency, abs=0.005)
    assert first.speedup == pytest.approx(after.throughput / before.points[-1].throughput, 0.01)


@given(any_faults, scalings, st.integers(0, 2))
def test_any_remedies_gain_speed_and_come_in_order(faults, scaling, workers):
    found = remedies(planted_series(faults, scaling=scaling, workers=workers, noise=0.02))
    after = [each.efficiency_after for each in found]
    assert after == sorted(after, reverse=True)
    for each in found:
        assert each.efficiency_after > 0
        assert 1 < each.speedup < 100
        assert each.command is None  # There is no campaign to submit.


def test_a_healthy_job_needs_none():
    series = planted_series(Faults(comm=0.001), noise=0.005, repeats=3)
    assert remedies(series) == []


def test_uneven_batches_are_not_blamed_on_a_node():
    (uneven,) = remedies(planted_series(Faults(lengths={0: 0.5, 1: 0.5, 2: 1.5, 3: 1.5})))
    assert uneven.message.startswith("Give every rank inputs of the same size")
    assert uneven.efficiency_after == pytest.approx(1)


def test_leaving_out_a_node_also_ends_its_wait_for_data():
    faults = Faults(slow_hosts={"n2": 1.8}, loader={2: 0.003, 3: 0.003})
    first = remedies(planted_series(faults))[0]
    assert first.message.startswith("Leave out n2")
    assert first.efficiency_after == pytest.approx(1)


def test_the_work_of_rank_0_is_not_blamed_on_its_node():
    (own,) = remedies(planted_series(Faults(slow_ranks={0: 1.5})))
    assert own.message.startswith("Find why rank 0 takes 50% longer")


def test_a_slow_node_under_the_baseline_is_left_out_too():
    (slow,) = remedies(planted_series(Faults(slow_hosts={"n1": 1.5})))
    assert slow.message.startswith("Leave out n1")
    assert (slow.efficiency_after, slow.speedup) == pytest.approx((1, 1.5))


def test_a_loader_that_is_slow_at_every_size_gains_speed_but_no_efficiency():
    series = planted_series(Faults(every_loader=2 * SAMPLE_S, comm=0.04))
    (loader,) = (each for each in remedies(series) if each.cause == "data")
    assert (loader.speedup, loader.efficiency_after) == pytest.approx((0.28 / 0.12, 0.08 / 0.12))


def test_the_terminal_and_the_report_give_the_causes_and_the_fixes(tmp_path):
    planted_campaign(tmp_path / "a", Faults(comm=0.04, slow_hosts={"n2": 2}))
    printed = " ".join(hpcbench("analyze", "a", cwd=tmp_path).stdout.split())
    assert "Leave out n2" in printed and "slurm.options.exclude=n2" in printed
    document = scaling_document(analyze(tmp_path / "a"))
    (answers,) = (block["rows"] for block in document.blocks if block["kind"] == "answers")
    assert dict(answers)["Why it scales no better"] == (
        "On 4 GPUs, 60% of the ideal throughput is lost: 40% to imbalance between ranks and 20% to "
        "communication. With no slow node, the efficiency is predicted to be about 67%."
    )
    (figure,) = (each for name, each in document.figures.items() if name.endswith("loss"))
    heights = {bars.get_label(): bars[-1].get_height() for bars in figure.axes[0].containers}
    assert heights == pytest.approx({"Measured": 0.4, "Communication": 0.2, "Imbalance": 0.4})


@pytest.mark.parametrize(
    ("args", "is_command"),
    [
        ([], False),
        (["--batch", "{micro_batch}"], False),
        (["{grad_accum}", "{loader_workers}"], True),
        (["$HPCBENCH_GLOBAL_GRAD_ACCUM", "$HPCBENCH_LOADER_WORKERS"], True),
    ],
)
def test_a_program_gets_a_command_only_for_what_it_takes(tmp_path, args, is_command):
    workload = {"script": "train.py", "args": args}
    planted_campaign(tmp_path, Faults(comm=0.1, loader={1: 0.01}), workload=workload)
    found = remedies_of(tmp_path)
    assert {each.cause for each in found} == {"communication", "data"}
    for each in found:
        assert (each.command is not None) == is_command
        assert ("in the program" in each.message) != is_command


def test_a_job_script_gets_a_command_for_a_variable_that_it_reads(tmp_path, monkeypatch):
    script = tmp_path / "job.sbatch"
    script.write_text("#!/bin/bash\nsrun python train.py --accumulate $HPCBENCH_GRAD_ACCUM\n")
    faults = Faults(comm=0.1, loader={1: 0.01})
    campaign = planted_campaign(tmp_path / "a", faults, workload={"sbatch": str(script)})
    for path in campaign.folder.glob("runs/*/attempt-1/job.json"):
        job = json.loads(path.read_text())
        files = fingerprint(campaign.spec.workload, tmp_path)
        path.write_text(json.dumps(job | {"workdir": str(tmp_path), "program_files": files}))
    elsewhere = {each.cause: each.command for each in remedies_of(campaign.folder)}
    monkeypatch.chdir(tmp_path)
    commands = {each.cause: each.command for each in remedies_of(campaign.folder)}
    assert commands["data"] is None
    assert spec_of(campaign, commands["communication"]).batch.grad_accum > 1
    assert elsewhere["communication"] == f"env -C {tmp_path} {commands['communication']}"


def test_a_program_that_divides_its_batch_in_a_weak_grid_gets_the_key_that_sets_it(tmp_path):
    workload = {"script": "train.py", "args": ["--total", "{micro_batch}"]}
    campaign = empty_campaign(tmp_path, workload=workload, grid={"gpus": [1, 4]})
    for run in campaign.runs:
        divided = run.model_copy(update={"micro_batch": 8 // run.gpus, "global_batch": 8})
        made = played(divided, Faults(per_pass=0.05))
        finish(campaign, run, made["metrics"], observed=made["observed"] | {"replicas": run.gpus})
    series = analyze(tmp_path).headline
    assert series.setup.scaling == "strong"
    assert spec_of(campaign, remedies(series)[0].command).batch.per_device > 8


def test_a_command_runs_only_the_series_own_settings(tmp_path):
    vary = {"batch.grad_accum": [1, 2], "workload.precision": ["fp16", "bf16"]}
    grid = {"gpus": [1, 2, 4], "cpus_per_gpu": [2, 4], "vary": vary}
    campaign = planted_campaign(tmp_path / "it's here", Faults(comm=0.3), grid=grid)
    for series in analyze(campaign.folder).series:
        first, traits = remedies(series)[0], dict(series.setup.traits)
        tried = spec_of(campaign, first.command).grid
        assert tried.gpus == (1, first.size)
        assert tried.cpus_per_gpu == (series.setup.cpus_per_gpu,)
        assert tried.vary == {
            "batch.grad_accum": (8 * int(traits["batch.grad_accum"]),),
            "workload.precision": (traits["precision"],),
        }


def test_sharded_weights_get_hsdp_and_a_micro_batch_that_fits(tmp_path):
    fields = {
        "memory": {"init": {"device_peak": 10 * GIB}, "train": {"device_peak": 30 * GIB}},
        "hardware": {"gpu_memory_bytes": 80 * GIB},
    }
    workload = {"parallel": "fsdp"}
    campaign = planted_campaign(tmp_path, Faults(comm=0.24), workload=workload, fields=fields)
    hsdp, batch = remedies_of(tmp_path)
    assert spec_of(campaign, hsdp.command).workload.parallel == "hsdp"
    # A node sends the gradients once, where it sent 3/4 of three times as much.
    assert hsdp.efficiency_after == pytest.approx(0.08 / (0.08 + 0.24 / 2.25))
    assert spec_of(campaign, batch.command).batch.per_device == 16
    assert batch.efficiency_after == pytest.approx(0.4)


def test_tensor_parallelism_is_not_told_to_accumulate():
    series = planted_series(Faults(comm=0.1))
    point = series.points[-1]
    split = [replace(each, step=replace(each.step, replicas=1)) for each in point.measurements]
    series = replace(series, points=[series.baseline, replace(point, measurements=split)])
    (only,) = remedies(series)
    assert only.message.startswith("Keep tensor parallelism within a node")
    assert only.is_upper_bound


def test_the_wrong_interface_gets_its_flags(tmp_path):
    network = {"problem": "sockets on eth0", "remedy": "--set slurm.env.GLOO_SOCKET_IFNAME=ib0"}
    campaign = planted_campaign(tmp_path, Faults(comm=0.3), observed={"network": network})
    first = remedies_of(tmp_path)[0]
    assert spec_of(campaign, first.command).slurm.env == {"GLOO_SOCKET_IFNAME": "ib0"}
    assert first.is_upper_bound  # Nothing says how fast ib0 is.
