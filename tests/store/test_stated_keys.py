"""A key that was set is told from one that was not, also at its default, and through storage."""

import json
import sys
from pathlib import Path

import pytest

import hpcbench
from hpcbench.campaign.submit import stored_spec
from hpcbench.store.folder import Campaign
from hpcbench.store.job import Job
from support.commands import write_spec
from support.specs import load

FAILS = {"command": [sys.executable, "-S", "-c", "raise SystemExit(1)"], "device": "cpu"}
KEYS = ("batch", "batch.per_device", "batch.grad_accum", "workload.seq_len", "measure.max_steps")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def submit(grid=None, **sections):
    grid = {"cpus_per_gpu": 1} | (grid or {})
    spec = write_spec(Path(), **{"workload": FAILS, "grid": grid} | sections)
    return hpcbench.submit(spec, local=True).campaign


def stated(job):
    return [key for key in KEYS if job.states(key)]


def first_job(campaign):
    return Job.load(campaign.attempt(campaign.runs[0].id, 1).folder)


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, []),
        ({"batch": {}}, []),
        ({"batch": {"per_device": None}}, []),
        ({"batch": {"per_device": 8}}, ["batch", "batch.per_device"]),
        ({"batch": {"per_device": 9}}, ["batch", "batch.per_device"]),
        ({"workload": FAILS | {"seq_len": 128}}, ["workload.seq_len"]),
        ({"grid": {"vary": {"measure.max_steps": [1000]}}}, ["measure.max_steps"]),
        ({"grid": {"vary": {"workload.seed": [1]}}, "batch": {"grad_accum": 1}}, list(KEYS[:3:2])),
    ],
)
def test_a_job_knows_what_its_spec_set(sections, expected):
    assert stated(first_job(submit(**sections))) == expected


def test_resubmit_keeps_sets_and_unsets_keys():
    campaign = submit(batch={"grad_accum": 1})

    def next_job(*overrides):
        hpcbench.resubmit(campaign.folder, overrides=overrides, force=True)
        return Job.load(campaign.attempts(campaign.runs[0].id)[-1].folder)

    assert stated(next_job("workload.seq_len=128")) == [*KEYS[:3:2], "workload.seq_len"]
    assert stated(next_job("batch.grad_accum=null")) == ["workload.seq_len"]


def test_the_latest_spec_decides_for_the_runs_that_are_sent_from_then_on():
    submit(batch={"per_device": 8})
    campaign = submit()
    (decision,) = hpcbench.resubmit(campaign.folder, force=True, dry_run=True).decisions
    assert stated(decision.job) == []
    assert submit().revision == campaign.revision == 2


def test_a_stored_spec_keeps_a_default_that_overrides_what_is_implied():
    output = {"preset": "nanogpt", "use": "last"}
    campaign = submit(workload=FAILS | {"output": output})
    assert stored_spec(campaign, ["grid.repeats=2"]).workload.output.use == "last"

    # A release that did not list the keys that were set.
    path = campaign.folder / "campaign.json"
    values = json.loads(path.read_text())
    del values["stated"]
    path.write_text(json.dumps(values))
    old = Campaign.open(campaign.folder)
    assert stored_spec(old, ["grid.repeats=2"]).workload.output.use == "last"


def test_a_starter_spec_states_no_batch_for_a_program(tmp_path):
    path = hpcbench.init("bench.yaml", site="generic", overrides=["workload.command=train"])
    assert "# batch: {per_device:" in path.read_text()
    (job, *_) = hpcbench.plan(load(tmp_path, path.read_text())).jobs
    assert stated(job) == []
