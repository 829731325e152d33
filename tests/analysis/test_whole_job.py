"""The hours cover all that a job does, in what the site bills, and a request names its waste."""

import json

import pytest

from hpcbench.analysis import Budget, analyze
from hpcbench.analysis.forecasting.next_runs import next_runs
from hpcbench.analysis.request.basis import assumptions
from hpcbench.analysis.request.benchmark_facts import workload
from hpcbench.analysis.request.costing import cost_proposal
from hpcbench.analysis.request.proposal_file import read_proposal
from hpcbench.analysis.request.proposal_findings import findings_of
from hpcbench.analysis.request.request_tables import form_table, timings_table
from support.results import empty_campaign, finish, simulated_campaign

EPOCH = {"every_steps": 10, "each_s": 1.0}


def campaign_of(folder, step_s=lambda run: 0.1, fields=lambda run: {}, gpus=(1,), **sections):
    sections.setdefault("workload", {"script": "train.py"})
    campaign = empty_campaign(folder / "runs", grid={"gpus": list(gpus)}, **sections)
    for run in campaign.runs:
        step = step_s(run)
        rate = run.global_batch / step
        metrics = {"step_time_s": step, "samples_per_s": rate, "tokens_per_s": 97.3 * rate}
        finish(campaign, run, metrics, steps={"time_s": [step] * 60}, **fields(run))
    return campaign.folder


def costed(folder, experiment, **settings):
    settings = {"failures_per_1000_node_days": 0, "contingency": 0} | settings
    rows = [{"name": "a", **({} if "hours" in experiment else {"from": "runs"}), **experiment}]
    (path := folder / "p.yaml").write_text(json.dumps(settings | {"experiments": rows}))
    return cost_proposal(read_proposal(path))


def found(proposal, check):
    return [each.message for each in findings_of(proposal) if each.check == check]


def test_validation_other_pauses_and_checkpoints_count_at_the_rate_seen(tmp_path):
    pauses = {
        "validation": EPOCH,
        "other": EPOCH | {"each_s": 0.25},
        "checkpoint": {"every_steps": 20, "each_s": 0.5},
    }
    folder = campaign_of(tmp_path, fields=lambda run: {"pauses": pauses})
    proposal = costed(tmp_path, {"steps": 180_000})
    hours = proposal.to_dict()["experiments"][0]["hours"]
    expected = {"training": 5, "validation": 5, "other_pauses": 1.25, "checkpoints": 1.25}
    assert hours == pytest.approx(expected | {"startup": 0, "lost": 0})
    assert dict(assumptions(proposal))["Validation"] == "100.0% of the training time (measured)."
    assert not found(proposal, "uncounted-validation")
    batch = analyze(folder).headline.baseline.metrics.global_batch
    study = analyze(folder, budget=Budget(samples=180_000 * batch, margin=0))
    assert study.chosen_cost(study.headline).request == pytest.approx(12.5, rel=1e-3)


def test_a_result_with_only_the_sum_of_its_pauses_gives_their_mean_rate(tmp_path):
    campaign_of(tmp_path, fields=lambda run: {"left_out_s": {"validation": 3.0}})
    assert costed(tmp_path, {"steps": 36_000}).request == pytest.approx(1.5)


def test_a_size_whose_window_ended_before_validation_takes_the_nearest_rate(tmp_path):
    def fields(run):
        return {"pauses": {"validation": EPOCH}} if run.gpus == 4 else {}

    campaign_of(tmp_path, fields=fields, gpus=(1, 4))
    assert costed(tmp_path, {"steps": 36_000, "gpus": 1}).request == pytest.approx(2)


def test_validation_that_was_not_seen_is_said_to_be_missing_or_can_be_stated(tmp_path):
    campaign_of(tmp_path, fields=lambda run: {"pauses": {"validation": {"once_s": 36}}})
    proposal = costed(tmp_path, {"steps": 36_000})
    assert proposal.request == pytest.approx(1.01)
    assert "none is counted" in found(proposal, "uncounted-validation")[0]
    stated = costed(tmp_path, {"steps": 36_000}, validation="150%")
    assert stated.request == pytest.approx(2.51) and not found(stated, "uncounted-validation")


@pytest.mark.parametrize(
    ("slurm", "gpus", "node_hours"),
    [
        ({"site": "leonardo"}, 1, 250),
        ({"site": "leonardo"}, 8, 2000),
        ({"site": "leonardo", "options": {"exclusive": True}}, 1, 1000),
        ({"site": "juwels-booster"}, 1, 1000),
        ({"gpus_per_node": 8}, 3, 375),
    ],
)
def test_node_hours_are_what_the_site_bills(tmp_path, slurm, gpus, node_hours):
    experiment = {"gpus": gpus, "hours": 10, "runs": 100}
    proposal = costed(tmp_path, experiment, slurm=slurm, unit="node-hours")
    assert proposal.request == pytest.approx(node_hours)
    row = form_table(proposal, "eurohpc").groups[0].rows[0]
    assert row["runs"] * row["nodes"] * row["hours"] == pytest.approx(node_hours)


@pytest.mark.parametrize(("gpus", "basis"), [(8, "measured"), (16, "forecast")])
def test_a_wasteful_size_is_pointed_out_with_what_the_recommended_one_costs(tmp_path, gpus, basis):
    (tmp_path / "t.csv").write_text("gpus,tokens/s\n1,1000\n2,2000\n4,2400\n8,2640\n")
    work = {"from": "t.csv", "tokens": 3.6e8}
    (message,) = found(costed(tmp_path, work | {"gpus": gpus}), "low-efficiency")
    assert f"the {basis} efficiency on {gpus} GPUs is" in message
    assert "On the recommended 2 GPUs the same work would cost 100 GPU-hours" in message
    assert not found(costed(tmp_path, work), "low-efficiency")
    assert "33.0%" in found(costed(tmp_path, work | {"threshold": 0.3}), "low-efficiency")[0]


def test_a_part_of_a_node_that_is_billed_whole_is_wasteful(tmp_path):
    campaign_of(tmp_path, gpus=(1, 4), slurm={"billing": {"whole_nodes": True}})
    (message,) = found(costed(tmp_path, {"steps": 1e6, "gpus": 1}), "low-efficiency")
    assert "on 1 GPU is 25.0% against 4 GPUs" in message


@pytest.mark.parametrize("form", ["eurohpc", "nhr"])
def test_a_form_makes_up_no_step(tmp_path, form):
    (tmp_path / "t.csv").write_text("gpus,tokens/s\n4,1000\n")
    proposal = costed(tmp_path, {"from": "t.csv", "tokens": 3.6e8}, slurm={"site": "leonardo"})
    table = form_table(proposal, form)
    cells = {field.heading: field.cell(table.groups[0].rows[0]) for field in table.fields}
    assert (cells["Steps per run"], cells["Hours per run"]) == ("–", "100.00")


def test_one_size_has_no_efficiency_and_a_mean_is_no_sequence_length(tmp_path):
    campaign_of(tmp_path)
    proposal = costed(tmp_path, {"steps": 100})
    table = timings_table(proposal.benchmarks, proposal.machine, brief=False)
    assert not {"speedup", "efficiency"} & {field.key for field in table.fields}
    described = workload(proposal.timed[0].series, proposal.timed)
    assert "a mean of 97 tokens a sample" in described and "sequence length" not in described


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_ratio_from_cpus_is_not_claimed_for_gpus(tmp_path, device):
    simulated_campaign(tmp_path / "runs", workload={"device": device}, grid={"gpus": [1]})
    (message,) = found(costed(tmp_path, {"steps": 100}), "built-in-speed")
    assert ("1.4 times" in message) == (device == "cpu")


def test_what_to_measure_next_goes_by_what_is_billed(tmp_path):
    steps = {1: 0.1, 2: 0.145, 4: 0.2, 8: 0.21}  # 69% on 2 GPUs, but 95% from one node to two
    slurm = {"billing": {"whole_nodes": True}}
    folder = campaign_of(tmp_path, lambda run: steps[run.gpus], gpus=steps, slurm=slurm)
    series = analyze(folder).headline
    assert series.recommended.size == 8
    assert [run.gpus for run in next_runs(series)] == [16]


def test_a_size_in_nodes_need_not_fill_a_node_of_gpus(tmp_path):
    (table := tmp_path / "t.csv").write_text("nodes,samples/s\n3,30\n6,60\n")
    assert [run.gpus for run in next_runs(analyze(table, gpus_per_node=8).headline)] == [12]


def test_epochs_are_spelt_so(tmp_path):
    series = analyze(campaign_of(tmp_path)).headline
    assert Budget(epochs=3).describe(series).startswith("3 epochs of")
