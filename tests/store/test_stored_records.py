"""What tells campaigns apart, and records that other releases wrote."""

import json
import shutil
from pathlib import Path

import pytest

from hpcbench import InputError, __version__
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.folder import Campaign, Manifest
from hpcbench.store.job import Job

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1"
FIRST_JOB = "runs/weak-g1-c1-r1/attempt-1/job.json"


def manifest_of(earlier=(), **grid):
    spec = Spec(grid=grid)
    known = {run.id for run in earlier}
    runs = [run for run in expand(spec, earlier=earlier) if run.id not in known]
    return Manifest(local=False, auto_device="cuda", workdir="/", spec=spec, runs=runs)


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "old")


def test_added_keys_are_ignored(old):
    before = Campaign.open(old)
    for name in ("campaign.json", "additions/2.json"):
        edit(old / name, lambda values: values["spec"]["workload"]["data"].update(later=1))
    edit(old / FIRST_JOB, lambda values: values["slurm"].update(later=1))
    after = Campaign.open(old)
    assert (after.id, after.spec, after.runs) == (before.id, before.spec, before.runs)
    assert Job.load((old / FIRST_JOB).parent) == Job.load((RELEASED / FIRST_JOB).parent)


def test_a_job_that_only_a_later_release_can_run_names_it(old):
    edit(old / FIRST_JOB, lambda values: values.update(version="9.1", later=1))
    assert Job.load((old / FIRST_JOB).parent).attempt == 1
    edit(old / FIRST_JOB, lambda values: values["workload"].update(later=1))
    assert Campaign.open(old).attempt("weak-g1-c1-r1", 1).job().attempt == 1
    with pytest.raises(
        InputError, match=f"workload.later needs hpcbench 9.1, and this is {__version__}"
    ):
        Job.load((old / FIRST_JOB).parent)


def test_campaigns_of_one_name_have_distinct_ids_that_outlast_a_move(tmp_path, old):
    manifest = manifest_of()
    first, second = (Campaign.create(tmp_path / name, manifest) for name in "ab")
    assert first.id != second.id
    assert Campaign.open(first.folder.rename(tmp_path / "c")).id == first.id

    assert Campaign.open(old).id == Campaign.open(RELEASED).id
    edit(old / FIRST_JOB, lambda values: values.update(submission="tiny-0123456789"))
    assert Campaign.open(old).id != Campaign.open(RELEASED).id


def test_the_whole_spec_of_a_grown_campaign_gives_its_runs_again(tmp_path):
    first = Campaign.create(tmp_path, manifest_of(gpus=[1, 2], scaling="strong", repeats=2))
    assert first.add(manifest_of(first.runs, gpus=[4], scaling="strong", repeats=2))
    grown = Campaign.open(tmp_path)
    assert grown.id == first.id
    assert {run.id: run for run in expand(grown.whole_spec)} == {run.id: run for run in grown.runs}


def test_what_made_an_old_result_invalid_is_an_error(old):
    attempt = Campaign.open(old).attempt("weak-g1-c1-r1", 2)
    found = {"check": "world-size", "message": "1 rank ran, not 2"}
    edit(attempt.folder / "result.json", lambda values: values.update(invalid=[found]))
    assert [finding.severity for finding in attempt.result().invalid] == ["error"]
