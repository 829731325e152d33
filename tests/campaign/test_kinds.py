"""A campaign's kind is on record, whatever its folder is called and whatever lies in it."""

import logging
import sys
from pathlib import Path

import pytest

import hpcbench
from hpcbench.campaign.submit import start_campaign
from hpcbench.store.folder import Campaign
from support.campaigns import Bench, closed_queue
from support.public_names import json_of

PRINTS = {
    "command": [sys.executable, "-S", "-c", "print('took 2 s')", "{micro_batch}"],
    "output": {"pattern": r"took (\d+) s", "kind": "time"},
    "device": "cpu",
}


def test_a_smoke_test_stays_one_when_it_is_moved_or_added_to():
    bench = Bench()
    folder = bench.submit(smoke=True, local=True).folder.rename("elsewhere")
    spec = Campaign.open(folder).spec
    more = spec.model_copy(update={"grid": spec.grid.model_copy(update={"repeats": 2})})
    campaign = hpcbench.submit(more, folder, local=True).campaign
    assert (campaign.kind, len(campaign.runs)) == ("smoke", 2)
    (folder / "campaign.json").unlink()
    (folder / "copies/1.json").unlink()
    assert Campaign.open(folder).kind == "smoke"


def test_neither_a_folders_name_nor_a_stray_file_changes_a_benchmark():
    bench = Bench(out="smoke/1")
    bench.folder.mkdir(parents=True)
    (bench.folder / "tuning.json").write_text("{}")
    status = bench.submit(local=True)
    assert (status.campaign.kind, status.done, len(bench.starts())) == ("benchmark", True, 1)


def test_a_folder_of_campaigns_is_analysed_by_their_kinds_and_not_their_names():
    bench = Bench(out="runs/smoke")
    bench.submit(smoke=True, local=True).folder.rename("runs/first-try")
    bench.submit(local=True)
    analysis = json_of("analyze", "runs")
    assert [len(series["points"]) for series in analysis["series"]] == [1]
    assert analysis["series"] == json_of("analyze", "runs/smoke")["series"]


def test_a_search_and_a_benchmark_do_not_share_a_folder(cluster):
    bench = Bench(workload=PRINTS)
    with closed_queue(cluster):
        bench.submit()
        with pytest.raises(hpcbench.InputError, match="holds a campaign that is not a search"):
            hpcbench.tune(bench.spec, bench.folder)
        search = hpcbench.tune(bench.spec).status.campaign
        grid = search.spec.grid.model_copy(update={"repeats": 2})
        with pytest.raises(hpcbench.InputError, match="was made by `hpcbench tune`"):
            hpcbench.submit(search.spec.model_copy(update={"grid": grid}), search.folder)
        assert len(cluster.queue()) == 2

        (search.folder / "tuning.json").unlink()
    bench.ended()
    bench.folder = search.folder
    (run,) = bench.ended()
    assert (run.state, run.cause) == ("failed", "lost") and "tuning.json" in run.detail


@pytest.mark.parametrize(("kind", "speaks"), [("benchmark", True), ("check", False)])
def test_a_check_says_nothing_of_submitting_and_retrying(cluster, caplog, kind, speaks):
    spec = hpcbench.load_spec(Bench("print broken").spec)
    with caplog.at_level(logging.INFO, "hpcbench"):
        status = start_campaign(spec, Path("out"), kind=kind, wait=True)
    assert (status.campaign.kind, status.runs[0].state) == (kind, "failed")
    assert ("Submitted 1 run" in caplog.text, "Leaving" in caplog.text) == (speaks, speaks)
