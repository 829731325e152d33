"""Smoke tests and checks are in their campaign's budget, `status` and `cancel`."""

import json
import signal
import sys
from pathlib import Path

import pytest

import hpcbench
from support.campaigns import ONE, Bench, closed_queue, start, wrap
from support.cluster import wait_for
from support.commands import hpcbench as cli

HALF_OF_THE_BUDGET = {"slurm": {"time": "30m"}, "budget": {"max_gpu_hours": 1}}


@pytest.fixture(autouse=True)
def nothing_starts(cluster):
    with closed_queue(cluster):
        yield
        cluster.clear()


def start_check(bench, **options):
    checker = start("check", bench.spec, **options)
    wait_for(lambda: list(bench.folder.glob("smoke/check-1/submissions/*/released")), "its job")
    return checker


@pytest.mark.parametrize("smoke", [(True, True, False), (False, True, True), (True, False, True)])
def test_they_share_one_budget_in_any_order(cluster, smoke):
    bench = Bench(**HALF_OF_THE_BUDGET)
    bench.submit(smoke=smoke[0])
    bench.submit(smoke=smoke[1])
    before = set(bench.folder.rglob("campaign.json"))
    with pytest.raises(hpcbench.InputError, match="besides 1 spent or queued"):
        bench.submit(smoke=smoke[2])
    with pytest.raises(hpcbench.InputError, match="besides 1 spent or queued"):
        hpcbench.check(bench.spec)
    assert set(bench.folder.rglob("campaign.json")) == before
    assert len(cluster.queue()) == 2


def test_later_runs_and_a_smoke_tests_retry_count_the_others(cluster):
    bench = Bench(**HALF_OF_THE_BUDGET)
    first = bench.submit(smoke=True).folder
    hpcbench.cancel(first)
    bench.submit()
    bench.submit(smoke=True)
    assert [run.state for run in bench.submit("grid.repeats=2").runs] == ["pending", "unsubmitted"]
    (decision,) = hpcbench.resubmit(first, only=["*"]).decisions
    assert "could pass the budget" in decision.reason
    assert len(cluster.queue()) == 2


def test_a_smoke_test_and_a_submit_at_once_share_the_budget(cluster, monkeypatch):
    bench = Bench(slurm={"time": "1h"}, budget={"max_gpu_hours": 1})
    # Each waits, with its decision made, until the other has made its own.
    meet = "touch met-$PPID; until [ $(ls met-* | wc -l) = 2 ]; do sleep 0.01; done"
    wrap(monkeypatch, "sbatch", f'[ -e seen-$PPID ] && {{ {meet}; }}; touch seen-$PPID; $real "$@"')
    both = [start("submit", bench.spec, *flags) for flags in ([], ["--smoke"])]
    assert [each.wait(120) for each in both] == [0, 0]
    assert len(cluster.queue()) == 1


@pytest.mark.parametrize("submitted", [False, True])
def test_status_shows_them_and_cancel_ends_them(cluster, submitted):
    bench = Bench()
    bench.submit(smoke=True)
    checker = start_check(bench)
    if submitted:
        bench.submit()
        assert hpcbench.cancel(bench.folder, only=[ONE]) == [ONE]
        assert len(cluster.queue()) == 2
    rows = [line.split() for line in cli("status", bench.folder).stdout.splitlines()]
    assert ["smoke/1", "1", "pending", "0"] in rows
    assert ["smoke/check-1", "1", "pending", "0"] in rows
    shown = json.loads(cli("status", bench.folder, "--json").stdout)
    assert len(shown["runs"]) == submitted
    assert [each["kind"] for each in shown["smoke"]] == ["smoke", "check"]
    assert not hpcbench.status(bench.folder).done
    assert hpcbench.cancel(bench.folder) == [f"smoke/1/{ONE}", "smoke/check-1/weak-g4-c1-r1"]
    assert cluster.queue() == []
    assert checker.wait(120) == 1


def test_cancel_stops_a_smoke_test_that_has_no_folder_yet(cluster, monkeypatch):
    bench = Bench()
    bench.submit()
    cancel = f"{sys.executable} -m hpcbench cancel runs/bench >&2"
    wrap(monkeypatch, "sbatch", f'{cancel}; exec $real "$@"')
    assert [run.state for run in bench.submit(smoke=True).runs] == ["unsubmitted"]
    assert cluster.queue() == []


def test_a_damaged_smoke_test_is_named_and_hinders_nothing(cluster, caplog):
    bench = Bench(**HALF_OF_THE_BUDGET)
    (bench.submit(smoke=True).folder / "campaign.json").write_text("{}")
    bench.submit()
    assert hpcbench.cancel(bench.folder) == [ONE]
    assert "smoke/1/campaign.json is missing or damaged" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_check_that_is_stopped_cancels_its_job(cluster, monkeypatch, number):
    bench = Bench()
    wrap(monkeypatch, "scancel", f'kill -{int(number)} $PPID $$; exec $real "$@"')  # a second one
    # Under nohup, it would inherit that SIGHUP is ignored.
    checker = start_check(bench, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    checker.send_signal(number)
    assert checker.wait(120) == -number
    assert cluster.queue() == []
    Path("bin/scancel").unlink()
