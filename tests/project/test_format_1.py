"""A real campaign in format 1, which every release must open whole.

It ran on two Slurm nodes: its set-up failed, it was resubmitted, it grew by a repeat, and one run
was cancelled. Only submitit's pickles are left out. Never regenerate it.
"""

import json
import shutil
from pathlib import Path

import pytest
from pypdf import PdfReader

from hpcbench import resubmit
from support.commands import hpcbench

NO_SLURM = {"PATH": "/nowhere"}


@pytest.fixture
def campaign(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "moved")


def test_its_states_need_no_slurm(campaign):
    runs = json.loads(hpcbench("status", campaign, "--json", env=NO_SLURM).stdout)["runs"]
    assert [(run["id"], run["state"], run["attempt"]) for run in runs] == [
        ("weak-g1-c1-r1", "done", 2),
        ("weak-g2-c1-r1", "done", 2),
        ("weak-g1-c1-r2", "done", 1),
        ("weak-g2-c1-r2", "cancelled", 1),
    ]
    first = hpcbench("logs", campaign, "weak-g1-c1-r1", "--attempt", "1", env=NO_SLURM)
    assert "settings.sh: No such file" in first.stdout


def test_its_figures_and_its_history_reach_the_report(campaign):
    analysis = json.loads(hpcbench("analyze", campaign, "--json", env=NO_SLURM).stdout)
    one, two = analysis["series"][0]["points"]
    assert (one["throughput"], two["throughput"]) == pytest.approx((1005.2, 628.4), abs=0.1)
    assert len(analysis["excluded"]) == 1
    hpcbench("report", campaign, env=NO_SLURM)
    text = " ".join(page.extract_text() for page in PdfReader(campaign / "report.pdf").pages)
    assert "1 measurement is missing or excluded" in text
    assert "failed (environment)" in (campaign / "report-files" / "jobs.csv").read_text()


def test_its_jobs_can_be_tried_again(campaign, monkeypatch):
    monkeypatch.setenv("PATH", NO_SLURM["PATH"])
    (decision,) = resubmit(campaign, only=["weak-g2-c1-r2"], dry_run=True).decisions
    assert (decision.job.attempt, decision.job.resources.nodes) == (2, 2)
