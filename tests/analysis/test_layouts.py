"""Which layout the analysis names as the fastest at each size."""

from hpcbench.analysis import analyze
from hpcbench.analysis.layouts import layout_name
from hpcbench.analysis.reporting.advice import recommendations
from support.results import empty_campaign, finish

SPEEDS = {(2, 1): 200, (2, 2): 150, (4, 1): 300, (4, 2): 301, (8, 1): 400, (8, 2): 600}


def analysed(folder, parameters=lambda tp: 1000):
    workload = {"script": "train.py", "vars": {"tp": 1}, "ranks_per_replica": "{tp}"}
    grid = {"gpus": [1, 2, 4, 8], "repeats": 1, "vary": {"workload.vars.tp": [1, 2]}}
    campaign = empty_campaign(folder, workload=workload, grid=grid)
    for run in campaign.runs:
        tp = run.gpus // run.replicas
        speed = SPEEDS.get((run.gpus, tp), 100)
        layout = {"dp_replicate": 1, "dp_shard": run.replicas, "tp": tp, "pp": 1, "cp": 1}
        metrics = {"samples_per_s": speed, "step_time_s": run.global_batch / speed}
        finish(campaign, run, metrics, observed={"layout": layout}, parameters=parameters(tp))
    return analyze(folder)


def test_each_size_has_its_own_fastest_layout(tmp_path):
    analysis = analysed(tmp_path)
    found = analysis.to_dict()["fastest_layouts"]
    assert [(each["size"], each["layout"]["tp"], each["is_clear"]) for each in found] == [
        (1, 1, True),
        (2, 1, True),
        (4, 2, False),
        (8, 2, True),
    ]
    advice = " ".join(recommendations(analysis, analysis.headline))
    assert "On 2 GPUs the fastest layout is FSDP 2, 33% faster than TP 2." in advice
    assert "TP 2 × FSDP 2 and FSDP 4 are fastest, and too close to rank" in advice
    assert "On 8 GPUs the fastest layout is TP 2 × FSDP 4, 50% faster than FSDP 8." in advice


def test_different_models_are_not_ranked(tmp_path):
    assert analysed(tmp_path, parameters=lambda tp: 1000 * tp).to_dict()["fastest_layouts"] == []


def test_a_layout_that_was_only_stated_is_named_by_its_size():
    degrees = {"dp_replicate": 2, "dp_shard": 1, "tp": None, "pp": None, "cp": None}
    assert layout_name(degrees, 8) == "4 ranks a replica × DP 2"
