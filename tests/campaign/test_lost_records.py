"""Campaign folders that are purged, moved or copied while their jobs are queued."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import ONE, Bench, closed_queue
from support.commands import hpcbench as cli

LOSSES = {
    "the outcome": ["submissions/*/outcome.json"],
    "the intent": ["submissions/*/intent.json"],
    "all of a submission": ["submissions/*/*"],
    "the submissions' folder": ["submissions"],
    "the manifest": ["campaign.json"],
    "an addition": ["additions/2.json"],
    "an addition and its copy": ["additions/2.json", "copies"],
    "the manifest and its copy": ["campaign.json", "copies"],
    "the runs' folder": ["runs"],
}


def remove(folder, patterns):
    for pattern in patterns:
        paths = list(folder.glob(pattern))
        assert paths, pattern
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def queued(cluster):
    """An array of two, and a single job that was added later, all pending."""
    bench = Bench(grid={"repeats": 2})
    with closed_queue(cluster):
        bench.submit()
        bench.submit("grid.repeats=3")
        yield bench
        cluster.clear()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_record_is_named_and_no_job_is_doubled_or_out_of_reach(
    cluster, queued, caplog, loss
):
    before, committed = cluster.queue(), hpcbench.status(queued.folder).committed_gpu_hours
    remove(queued.folder, LOSSES[loss])
    assert queued.states() == ["pending"] * 3
    name = "job.json" if loss == "the runs' folder" else Path(LOSSES[loss][0]).name.strip("*")
    assert name in caplog.text + queued.runs()[0].detail
    assert hpcbench.status(queued.folder).committed_gpu_hours == pytest.approx(committed)
    assert not any(each.retried for each in queued.resubmit(only=["*"]))
    with pytest.raises(hpcbench.InputError, match=r"workload\.args"):
        queued.submit("workload.args=[other]")
    assert cluster.queue() == before
    assert len(hpcbench.cancel(queued.folder)) == 3
    assert cluster.queue() == []
    assert queued.states() == ["cancelled"] * 3
    queued.resubmit(only=["*"])
    assert [(run.state, run.attempt) for run in queued.runs()] == [("pending", 2)] * 3
    assert len(cluster.queue()) == 3


@pytest.mark.parametrize("name", ["campaign.json", "additions/2.json"])
def test_a_manifest_that_was_cut_short_is_read_from_its_copy_but_an_edit_is_not(queued, name):
    path = queued.folder / name
    whole = path.read_bytes()
    for part in (b"", whole[:999], whole[:999].ljust(len(whole), b"\0")):
        path.write_bytes(part)
        assert queued.states() == ["pending"] * 3
    path.write_bytes(whole.replace(b'"local":false', b'"local":"no?"'))
    with pytest.raises(hpcbench.InputError, match=f"{name}: damaged: local"):
        queued.states()


@pytest.mark.parametrize("loss", ["the outcome", "the intent", "the submissions' folder"])
def test_recovery_reads_each_job_a_few_times_however_many_submissions(cluster, monkeypatch, loss):
    bench = Bench(grid={"cpus_per_gpu": list(range(1, 9))})
    with closed_queue(cluster):
        assert len(bench.submit().submissions) == 8
        remove(bench.folder, LOSSES[loss])
        reads, read_bytes = Counter(), Path.read_bytes
        monkeypatch.setattr(Path, "read_bytes", lambda at: reads.update([at]) or read_bytes(at))
        assert bench.states() == ["pending"] * 8
        assert max(count for path, count in reads.items() if path.name == "job.json") <= 3
        cluster.clear()


def test_a_lost_addition_is_named_even_if_none_of_its_runs_was_submitted(queued, caplog):
    queued.submit("grid.repeats=3", "slurm.max_attempts=2")
    queued.submit("grid.repeats=3", "slurm.max_attempts=4")
    remove(queued.folder, ["additions/3.json", "copies"])
    assert queued.states() == ["pending"] * 3
    assert "additions/3.json is missing" in caplog.text


def test_a_job_whose_files_were_purged_says_so_and_is_retried(cluster):
    bench = Bench(grid={"repeats": 2})
    with closed_queue(cluster):
        bench.submit()
        remove(bench.folder, [f"runs/{ONE}/*/job.json"])
        # submitit waits a minute for a pickle that is absent, and not for an empty one.
        next(bench.folder.glob("submissions/*/*_1_submitted.pkl")).write_bytes(b"")
        first, second = (run.detail for run in bench.runs())
        assert "job.json is missing" in first and "pickle" in second
    assert [run.cause for run in bench.ended()] == ["lost", "lost"]
    bench.recovers()


def test_without_any_manifest_jobs_can_be_seen_and_cancelled_but_none_added(cluster, queued):
    remove(queued.folder, ["campaign.json", "additions", "copies"])
    assert "campaign.json is missing" in " ".join(cli("status", queued.folder).stderr.split())
    for act in (queued.submit, queued.resubmit):
        with pytest.raises(hpcbench.InputError, match=r"campaign\.json: is missing"):
            act()
    assert len(hpcbench.cancel(queued.folder)) == 3
    assert cluster.queue() == []


@pytest.mark.parametrize("lost", [[], LOSSES["the intent"]])
def test_a_copy_says_so_and_spares_the_original(cluster, queued, lost):
    remove(queued.folder, lost)
    before, copy = cluster.queue(), shutil.copytree(queued.folder, "copy")
    assert {(run.state, run.detail) for run in hpcbench.status(copy).runs} == {
        ("unknown", f"this folder is a copy; the job belongs to {queued.folder}")
    }
    assert not any(
        each.retried for each in hpcbench.resubmit(copy, only=["*"], wait=True).decisions
    )
    assert f"Next: hpcbench status {queued.folder}" in cli("status", copy, "--watch").stdout
    for only in ([], [ONE]):
        with pytest.raises(hpcbench.HpcbenchError, match="this folder is a copy"):
            hpcbench.cancel(copy, only=only)
    assert cluster.queue() == before
    assert queued.states() == ["pending"] * 3


def test_a_moved_folder_says_so_and_its_runs_are_not_lost_for_good(cluster):
    bench = Bench(grid={"repeats": 2})
    with closed_queue(cluster):
        bench.submit()
        home, bench.folder = bench.folder, bench.folder.rename(Path("moved").absolute())
        output = "".join(cli("status", bench.folder).stdout.split())
        assert f"thefolderwasmovedfrom{home};moveitback" in output
        assert "move the folder back" in cli("resubmit", bench.folder).stdout
        shutil.copytree(bench.folder, "backup")  # no link in it points to where it was
        assert hpcbench.cancel(bench.folder, only=[ONE]) == [ONE]
    _, second = bench.ended()
    assert (second.cause, str(home) in second.detail) == ("lost", True)
    bench.recovers(only=["*"])


@pytest.mark.slow
def test_no_one_file_of_a_finished_campaign_changes_what_is_run_again():
    bench = Bench()
    bench.submit(local=True)
    bench.fault("print ncclSystemError")
    bench.submit("grid.repeats=2", local=True)
    for path in [path for path in bench.folder.rglob("*") if path.is_file()]:
        if path.name != "result.json":
            copy = Path(shutil.copytree(bench.folder, "copy"))
            (copy / path.relative_to(bench.folder)).unlink()
            done = hpcbench.resubmit(copy, dry_run=True)
            assert [run.state for run in done.status.runs] == ["done", "failed"], path
            assert [(each.job.run.repeat, each.job.attempt) for each in done.decisions] == [(2, 2)]
            shutil.rmtree(copy)
