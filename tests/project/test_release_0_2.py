"""Real campaigns that 0.2.0 wrote on two Slurm nodes, and the JSON that it gave for them.

`script` is an unchanged script whose set-up failed, and which was resubmitted; it was also checked.
`pack` is a packed command timed by its output, with a smoke test, and `search` tunes that command.
Only submitit's pickles and the copy of the check's program are left out. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest
from pypdf import PdfReader

import hpcbench
from hpcbench.store.folder import Campaign
from support.public_names import json_of
from support.released import differences, take_out_failures

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.2.0"
FOLDERS = {
    "script": "script",
    "pack": "pack",
    "smoke": "pack/smoke/1",
    "search": "search",
    "check": "script/smoke/check-1",
}


@pytest.fixture(autouse=True)
def moved_away_from_slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "moved"))
    monkeypatch.setenv("PATH", "/nowhere")


def released(name, command):
    return json.loads((FIXTURES / "expected" / f"{name}-{command}.json").read_text())


@pytest.mark.parametrize("name", FOLDERS)
def test_the_states_and_hours_are_the_same(name):
    then, now = released(name, "status"), json_of("status", FOLDERS[name])
    assert differences(then, now) == {}
    assert len(now["runs"]) == len(then["runs"])


@pytest.mark.parametrize("name", ["script", "pack", "smoke", "search"])
def test_the_analysis_is_the_same(name):
    """But for the budget, whose margin was 10% by default, and which counted no failures."""
    then = released(name, "analyze")
    now = json_of("analyze", FOLDERS[name], "--samples", "10M", "--margin", "10%")
    for series in now["series"]:
        for row in series["budget"]:
            take_out_failures(row)
    for path, (end_then, end_now) in differences(then, now).items():
        # A slower run loses more, so the ends of a range cannot be scaled back exactly.
        assert "/request_range/" in path and end_then < end_now < 1.001 * end_then, path
    assert (len(now["series"]), now["excluded"]) == (len(then["series"]), then["excluded"])


def test_each_has_its_kind():
    kinds = [Campaign.open(folder).kind for folder in FOLDERS.values()]
    assert kinds == ["benchmark", "benchmark", "smoke", "tune", "check"]


def test_the_failure_is_in_the_logs_and_the_report():
    first = "".join(text for _, text in hpcbench.logs("script", "weak-g1-c1-r1", attempt=1))
    assert "settings.sh: No such file" in first
    hpcbench.analysis.report("script")
    text = " ".join(page.extract_text() for page in PdfReader("script/report.pdf").pages)
    assert "Method and provenance" in text
    assert "failed (environment)" in Path("script/report-files/jobs.csv").read_text()


def test_a_key_counts_as_set_if_it_is_not_at_its_default():
    script = Campaign.open("script").attempt("weak-g1-c1-r1", 2).job()
    pack = Campaign.open("pack").attempt("weak-g1-c1-r1", 1).job()
    assert script.states("batch.per_device") and not script.states("batch.grad_accum")
    assert not pack.states("batch") and not pack.states("workload.seq_len")


def test_a_lost_run_is_tried_again_as_it_was():
    attempt = Campaign.open("pack").attempt("weak-g2-c1-r1", 1)
    (attempt.folder / "result.json").unlink()
    (attempt.folder / "verdict.json").write_text(json.dumps({"state": "failed", "cause": "lost"}))
    asked = {"overrides": ["slurm.time=30m"], "force": True, "dry_run": True}
    (decision,) = hpcbench.resubmit("pack", **asked).decisions
    job = decision.job
    assert (job.attempt, job.resources.time_s, job.changes) == (2, 1800, {})
    assert job.workload == attempt.job().workload
