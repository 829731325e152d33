"""A report's budget is a request with one experiment, and every output has the same findings."""

import json

import pytest
from pypdf import PdfReader
from typer.testing import CliRunner

from hpcbench import InputError
from hpcbench.analysis import Budget, analyze
from hpcbench.analysis.request.costing import cost_proposal
from hpcbench.analysis.request.proposal_file import read_proposal
from hpcbench.cli import app
from hpcbench.findings import Finding
from support.results import empty_campaign, finish, simulated

CHECKPOINT = {"bytes": 2**30, "files": 4, "save_s": 180, "load_s": 90}
TABLES = {
    "tokens.csv": "gpus,tokens/s\n1,100000\n2,190000\n2,192000\n4,360000\n8,400000\n",
    "times.csv": "Strong scaling\nnodes,time (h)\n1,10\n2,6\n4,4\n",
    "steps.csv": "Weak scaling\ngpus,it/s\n1,10\n2,9.5\n4,9\n",
    "cores.csv": "cores,ns/day\n32,10\n64,19\n128,33\n",
}


def campaign_of(folder, fields=lambda run: {}, **sections):
    grid = {"gpus": [1, 4, 16], "repeats": 2}
    campaign = empty_campaign(folder, grid=grid, batch={"per_device": 64}, **sections)
    for run in campaign.runs:
        finish(campaign, run, **simulated(run, 1 + run.repeat / 100), **fields(run))
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("costing")
    for name, content in TABLES.items():
        (home / name).write_text(content)
    limited = {"max_time": "12h"}
    billing = {"unit": "core-hours", "per_gpu_hour": 8, "whole_nodes": True}
    campaign_of(home / "plain", slurm=limited)
    campaign_of(home / "saving", lambda run: {"checkpoint": CHECKPOINT}, slurm=limited)
    campaign_of(home / "billed", slurm=limited | {"billing": billing, "cpus_per_node": 32})
    campaign_of(home / "cpu", workload={"device": "cpu"})
    return home


def proposal_of(home, experiment, **settings):
    path = home / "p.yaml"
    path.write_text(json.dumps(settings | {"experiments": [{"name": "a", **experiment}]}))
    return path


@pytest.mark.parametrize("margin", [None, 0.2])
@pytest.mark.parametrize(
    ("source", "work", "size", "unit"),
    [
        ("tokens.csv", {"tokens": "300B"}, None, None),
        ("tokens.csv", {"tokens": "300B"}, 3, None),
        ("times.csv", {"work": 2.5}, None, None),
        ("steps.csv", {"work": 1e6}, 16, None),
        ("cores.csv", {"work": 1000}, None, None),
        ("plain", {"epochs": 300}, None, "node-hours"),
        ("saving", {"tokens": "300B"}, None, None),
        ("saving", {"tokens": "300B"}, 12, None),
        ("saving", {"samples": "1B"}, 64, "core-hours"),
        ("billed", {"tokens": "300B"}, None, None),
        ("billed", {"tokens": "300B"}, 1, "gpu-hours"),
        ("cpu", {"tokens": "1B"}, None, None),
    ],
)
def test_report_and_request_give_the_same_hours(home, source, work, size, unit, margin):
    budget = Budget(**work, runs=3, **({"margin": margin} if margin else {}))
    analysis = analyze(home / source, budget=budget, gpus=size, unit=unit)
    cost = analysis.chosen_cost(analysis.headline)
    experiment = {"from": source, "runs": 3, "size": size, **work}
    path = proposal_of(home, experiment, unit=unit, contingency=margin)
    proposal = cost_proposal(read_proposal(path))
    (row,) = proposal.experiments
    assert (cost.request, cost.request_unit) == (proposal.request, proposal.unit)
    assert cost.request_range == proposal.request_range
    assert (cost.size, cost.jobs_per_run) == (row.speed.size, row.jobs_per_run)
    assert cost.run_hours == pytest.approx(row.hours.total)
    for measure in ("gpu_hours", "node_hours", "core_hours"):
        assert getattr(cost, measure) == proposal.total(measure)


def test_a_report_counts_a_measured_checkpoint(home):
    plain, saving = (
        analyze(home / name, budget=Budget(tokens="300B"), gpus=16) for name in ("plain", "saving")
    )
    without, cost = plain.chosen_cost(plain.headline), saving.chosen_cost(saving.headline)
    assert without.checkpoint_hours == 0 and cost.request > without.request
    assert cost.checkpoint_hours >= (cost.jobs_per_run - 1) * 180 / 3600 > 0
    loads = (cost.jobs_per_run - 1) * 90
    assert cost.startup_hours * 3600 == pytest.approx(cost.jobs_per_run * 11.4 + loads)
    assert "must cover checkpoints and validation" in plain.caveats[-1]
    assert "must cover validation" in saving.caveats[-1]


def test_a_run_that_would_never_end_has_no_budget(home, tmp_path):
    far = analyze(home / "times.csv", budget=Budget(), forecast=[8, 100_000])
    assert list(far.budget["size"]) == [1, 2, 4, 8]
    assert "no budget for 100,000 nodes" in far.findings_of("no-budget")[0].message
    campaign_of(tmp_path, slurm={"max_time": "10s", "time": "10s"})
    with pytest.raises(InputError, match=r"no budget for gpt2 on 4 GPUs: .* leave no time"):
        analyze(tmp_path, budget=Budget(tokens="1B"))


def invoke(*args):
    done = CliRunner().invoke(app, map(str, args), env={"COLUMNS": "80"}, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def letters(text):
    """What is left of a text whatever its line breaks, hyphenation and type."""
    return "".join(filter(str.isalnum, text))


def letters_of_pdf(path):
    return letters("".join(page.extract_text() for page in PdfReader(path).pages))


@pytest.mark.slow
def test_the_terminal_the_json_and_both_pdfs_have_the_same_findings(tmp_path):
    slow = {"check": "slow-network", "message": "used eth0", "remedy": "set NCCL_SOCKET_IFNAME"}
    drift = {"check": "drift", "message": "step times drift", "remedy": "warm up for longer"}
    folder = campaign_of(
        tmp_path / "runs", lambda run: {"warnings": [slow, drift] * (run.gpus > 4)}
    )
    flags = (folder, "--tokens", "1B", "--gpus", 4)
    reported = [Finding(**f) for f in json.loads(invoke("analyze", *flags, "--json"))["findings"]]
    outputs = [letters(invoke(command, *flags)) for command in ("analyze", "report")]
    outputs.append(letters((folder / "report-files" / "notes.txt").read_text()))
    printed = letters_of_pdf(folder / "report.pdf")
    for finding in reported:
        assert all(letters(str(finding)) in output for output in outputs), finding
        assert letters(finding.message) in printed, finding

    path = proposal_of(tmp_path, {"from": "runs", "tokens": "1B", "gpus": 4})
    found = json.loads(invoke("request", path, "--json"))
    requested = [Finding(**each) for each in found["findings"]]
    assert found["caveats"] == [str(finding) for finding in requested]
    terminal, pages = letters(invoke("request", path)), letters_of_pdf(tmp_path / "p.pdf")
    for finding in requested:
        assert letters(str(finding)) in terminal and letters(finding.message) in pages, finding
    warnings = [finding for finding in reported if finding.severity == "warning"]
    assert {finding.check for finding in warnings} == {"slow-network", "built-in-speed", "drift"}
    assert set(warnings) <= set(requested)
