"""The main job: GPT-2 under torchrun on real Slurm, from submit to the PDF."""

import json
import subprocess
import sys

import pytest
from pypdf import PdfReader

from support.commands import hpcbench, write_spec
from support.models import text_file, tiny_gpt2

# A job that looked for the hub would find nothing at this address.
NO_HUB = {"HF_ENDPOINT": "http://127.0.0.1:9"}


@pytest.fixture(scope="module")
def campaign(cluster, preloaded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    spec = write_spec(
        folder,
        workload={
            "model": tiny_gpt2(folder),
            "weights": "random",
            "data": text_file(folder),
            "seq_len": 16,
            "device": "cpu",
        },
        batch={"per_device": 2, "grad_accum": 2},
        grid={"gpus": [1, 2, 4], "cpus_per_gpu": [1, 2], "repeats": 2},
        measure={"warmup_steps": 2, "steps": 6},
        slurm={"gpus_per_node": 2, "env": NO_HUB},
    )
    assert "Submitted 12 runs." in hpcbench("submit", spec, cwd=folder).stdout
    hpcbench("status", "runs/bench", "--watch", cwd=folder, timeout=1200)
    return folder / "runs" / "bench"


def test_every_run_is_an_array_element_that_asked_for_its_gpus(campaign, cluster):
    runs = json.loads(hpcbench("status", campaign, "--json").stdout)["runs"]
    assert [(run["state"], run["detail"]) for run in runs] == [("done", None)] * 12
    assert len({run["job_id"].split("_")[0] for run in runs}) == 6
    for run in runs:
        assert run["job_id"].endswith(f"_{run['repeat'] - 1}")
        granted = cluster.run("sacct", "-nXP", "-j", run["job_id"], "-o", "AllocTRES").split(",")
        assert f"gres/gpu={run['gpus']}" in granted
        assert f"cpu={run['gpus'] * run['cpus_per_gpu']}" in granted


def test_ranks_end_with_equal_weights_from_different_data(campaign):
    results = [json.loads(path.read_text()) for path in campaign.glob("runs/*/*/result.json")]
    assert len(results) == 12
    for result in results:
        run, observed = result["asked"]["run"], result["observed"]
        assert (observed["world_size"], observed["nodes"]) == (run["gpus"], 1 + (run["gpus"] == 4))
        assert len({rank["weights_checksum"] for rank in observed["ranks"]} - {None}) == 1
        assert len({rank["data_checksum"] for rank in observed["ranks"]}) == run["gpus"]
        assert {rank["threads"] for rank in observed["ranks"]} == {run["cpus_per_gpu"]}
        window_s = sum(result["steps"]["time_s"])
        assert result["metrics"]["tokens_per_s"] == pytest.approx(
            6 * 4 * 16 * run["gpus"] / window_s
        )


def test_the_report(campaign):
    series = json.loads(hpcbench("analyze", campaign, "--json").stdout)["series"]
    sizes = [[(point["size"], point["repeats"]) for point in each["points"]] for each in series]
    assert sizes == [[(1, 2), (2, 2), (4, 2)]] * 2
    hpcbench("report", campaign)
    text = " ".join(page.extract_text() for page in PdfReader(campaign / "report.pdf").pages)
    assert "CPU ranks" in text
    assert "--gres=gpu:" in (campaign / "report-files" / "batch-scripts.txt").read_text()


@pytest.mark.parametrize("command", ["--help", "status", "analyze", "report"])
def test_reading_a_campaign_imports_no_training_library(campaign, command):
    argv = [sys.executable, "-X", "importtime", "-m", "hpcbench", command, campaign]
    timings = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}
