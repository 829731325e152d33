"""What must not become hours, and what a request must say of those that it gives."""

import json
from pathlib import Path

import pytest
from pypdf import PdfReader

import hpcbench
from hpcbench.analysis import Budget, analyze
from hpcbench.analysis.request import pages
from hpcbench.analysis.request.api import request
from hpcbench.analysis.request.costing import cost_proposal
from hpcbench.analysis.request.proposal_file import read_proposal
from hpcbench.store.folder import Campaign
from support.results import empty_campaign, finish, simulated, simulated_campaign


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def proposal(source="runs", top=""):
    text = f"{top}\nexperiments:\n  - {{name: a, from: {source}, samples: 1B, gpus: 1}}\n"
    Path("p.yaml").write_text(text)
    return Path("p.yaml")


@pytest.mark.parametrize(
    ("top", "problem"),
    [
        ("slurm: {max_time: 24}", "24 has no unit; write 24m or 24h"),
        ("slurm: {site: leonardo, max_time: 24:00}", "24:00 is ambiguous"),
        ("slurm:\n  max_time: '48'", "48 has no unit"),
    ],
)
def test_a_wall_limit_needs_a_unit(top, problem):
    with pytest.raises(hpcbench.InputError, match=rf"p.yaml:\d: slurm.max_time: {problem}"):
        read_proposal(proposal(top=top))


@pytest.mark.parametrize("limit", ["24h", "24:00:00", "1-00"])
def test_a_wall_limit_that_is_plain(limit):
    simulated_campaign(Path("runs"), grid={"gpus": 1})
    costed = cost_proposal(read_proposal(proposal(top=f"slurm: {{max_time: {limit}}}")))
    assert costed.machine.limit_hours == 24


def test_a_smoke_test_gives_no_hours():
    simulated_campaign(Path("runs"), kind="smoke", grid={"gpus": 1})
    assert len(analyze("runs").points) == 1
    with pytest.raises(hpcbench.InputError, match="from: a smoke test runs too few steps"):
        request(proposal())
    with pytest.raises(hpcbench.InputError, match="a smoke test runs too few steps"):
        analyze("runs", budget=Budget(samples=1e9))


@pytest.mark.parametrize(
    "other",
    [
        {"partition": "a100"},
        {"container": {"image": "new.sif"}},
        {"python": "python3"},
        {"modules": "cuda"},
    ],
)
def test_runs_in_other_surroundings_never_share_an_efficiency(other):
    campaign = empty_campaign(Path("runs"), grid={"gpus": [1, 2]})
    first, second = campaign.runs
    finish(campaign, first, **simulated(first))
    later = empty_campaign(Path("later"), grid={"gpus": [1, 2]}, slurm=other)
    assert campaign.add(later.manifest)
    finish(Campaign.open("runs"), second, **simulated(second))
    series = analyze("runs").series
    assert [len(each.points) for each in series] == [1, 1]
    assert any(f"slurm.{next(iter(other))}" in each.label for each in series)


def test_trainers_overstated_speed_gives_no_hours():
    for gpus, rate in ((1, 100), (2, 900)):
        log = {"num_gpus": gpus, "num_cpus": 4, "batch_size_per_device": 8, "train_runtime": 60}
        log |= {"gradient_accumulation_steps": 1, "train_samples_per_second": rate}
        Path("logs").mkdir(exist_ok=True)
        Path(f"logs/{gpus}.json").write_text(json.dumps(log))
    with pytest.raises(hpcbench.InputError, match="resumed or stopped early"):
        request(proposal("logs"))


@pytest.mark.slow
@pytest.mark.parametrize("tightest", [False, True])
def test_a_request_prints_what_bears_on_its_hours(monkeypatch, tightest):
    campaign = empty_campaign(Path("runs"), grid={"gpus": 1}, workload={"data": "synthetic"})
    (run,) = campaign.runs
    finish(campaign, run, **simulated(run), warnings=[{"check": "gc", "message": "much garbage"}])
    if tightest:
        monkeypatch.setattr(pages, "_ONE_PAGE", pages._LAYOUTS[-1])
    request(proposal())
    text = " ".join(" ".join(page.extract_text() for page in PdfReader("p.pdf").pages).split())
    assert "much garbage" in text
    assert tightest or "The data is synthetic" in text
    assert text.count("The timed window was") == 1


def test_what_a_run_may_write_does_not_set_it_apart():
    campaign = empty_campaign(Path("runs"), grid={"gpus": [1, 2]}, workload={"script": "t.py"})
    first, second = campaign.runs
    finish(campaign, first, **simulated(first))
    finish(campaign, second, **simulated(second), changes={"workload.writes": ["out"]})
    assert len(analyze("runs").series) == 1
