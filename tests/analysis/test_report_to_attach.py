"""A report as an allocation reviewer reads it."""

import json
import random
import re

import pytest
from pypdf import PdfReader

from hpcbench.analysis import Budget, analyze, report
from hpcbench.analysis.reporting.describing import code_with_commit
from hpcbench.analysis.reporting.sections import scaling_document
from hpcbench.analysis.reporting.why import why_no_better
from hpcbench.spec.disclosure import shown_batch_script
from hpcbench.store.folder import JobInputs
from hpcbench.store.program import combined_digest
from hpcbench.store.revision import Revision
from support.results import empty_campaign, fail, finish, simulated

GRID = {"gpus": [1, 2, 4, 8, 16], "repeats": 3}
OF_THE_LAB = r"Recorder|submitit|weak-g\d|\b(workload|batch|measure|slurm|grid)\.[a-z]|#SBATCH"


def campaign_of(folder, noise=0.01, grid=GRID, **fields):
    campaign = empty_campaign(
        folder, workload={"script": "train.py"}, batch={"per_device": 64}, grid=grid
    )
    chance = random.Random(1)
    fail(campaign, campaign.runs[0], "preempted")
    for run in campaign.runs:
        finish(campaign, run, **simulated(run, chance.lognormvariate(0, noise)), **fields)
    return folder


@pytest.mark.slow
def test_a_usual_report_has_three_pages_and_nothing_of_the_lab(tmp_path):
    message = "a step had 4 samples; set measure.steps, or use the Recorder"
    folder = campaign_of(
        tmp_path,
        grid=GRID | {"vary": {"batch.per_device": [16, 64]}},
        warnings=[{"check": "batch", "message": message}],
        unknown={"energy_j": "no reading; set measure.peak_tflops or use the Recorder"},
    )
    pdf = report(analyze(folder, budget=Budget(tokens="300B")))
    pages = [" ".join(page.extract_text().split()) for page in PdfReader(pdf).pages]
    assert len(pages) == 3
    for question in ("What was measured", "How it scales", "scales no better", "What to run on"):
        assert question in pages[0]
    assert re.search(r"ideal throughput is lost: \d+% to communication", pages[0])
    assert "batch per device 64" in pages[0]
    words = " ".join(pages)
    assert not re.search(OF_THE_LAB, words)
    assert words.count("a step had 4 samples") == 1 and "In 30 runs" in words


def test_noisy_points_are_said_to_be_so_and_no_bar_leaves_the_frame(tmp_path):
    document = scaling_document(analyze(campaign_of(tmp_path, noise=0.3)))
    answers = next(dict(block["rows"]) for block in document.blocks if block["kind"] == "answers")
    assert "too noisy" in answers["How it scales"]
    hollow = 0
    for axes in next(iter(document.figures.values())).axes:
        low, high = axes.get_ylim()
        for bars in axes.collections:
            assert all(low <= y <= high for bar in bars.get_segments() for _, y in bar)
        hollow += sum(line.get_markerfacecolor() == "white" for line in axes.lines)
    assert hollow


def test_a_single_column_of_figures_becomes_a_sentence(tmp_path):
    campaign = empty_campaign(tmp_path, grid={"gpus": [1, 2]})
    for run in campaign.runs:
        metrics = {"samples_per_s": 8 * run.gpus, "step_time_s": 1, "gpu_utilization": 0.5}
        finish(campaign, run, metrics)
    blocks = scaling_document(analyze(tmp_path)).blocks
    assert all(len(block["headings"]) > 2 for block in blocks if block["kind"] == "table")
    assert "GPU utilisation, by GPUs: 50.0% (1) and 50.0% (2)." in [b.get("text") for b in blocks]


@pytest.mark.parametrize("is_what_ran", [True, False])
def test_the_commit_is_named_only_for_the_code_that_ran(tmp_path, is_what_ran):
    files = {"/home/user/train.py": "ab" * 32}
    campaign = empty_campaign(tmp_path, workload={"script": "train.py"}, grid={"gpus": [1]})
    inputs = JobInputs(program_files=files, revision=Revision(commit="c0ffee" * 6, dirty=True))
    assert campaign.add(campaign.manifest.model_copy(update={"runs": [], "inputs": [inputs]}))
    path = finish(campaign, campaign.runs[0], **simulated(campaign.runs[0])) / "result.json"
    result = json.loads(path.read_text())
    result["asked"]["script_sha256"] = combined_digest(files if is_what_ran else {"x": "edited"})
    path.write_text(json.dumps(result))
    commit = " at git commit c0ffeec0ffee with uncommitted changes" if is_what_ran else ""
    assert code_with_commit(analyze(tmp_path).headline) == f"train.py{commit}"


def test_no_cause_is_made_up_for_a_table(tmp_path):
    (table := tmp_path / "t.csv").write_text("gpus,samples/s\n1,10\n2,12\n")
    assert why_no_better(analyze(table).headline) == (
        "On 2 GPUs, 40% of the ideal throughput is lost; the cause was not measured."
    )


def test_of_a_batch_script_only_the_resources_are_shown():
    script = (
        "#!/bin/bash\n#SBATCH --gres=gpu:a100:4\n#SBATCH --comment=hush\n#SBATCH --export=A=hush\n"
        "#SBATCH --qos=Zq7xK2mVb9TtR4wYc8\nlogin hush <<END\n#SBATCH --partition=hush\nEND\n"
    )
    assert re.findall("#SBATCH.*|hush", shown_batch_script(script)) == ["#SBATCH --gres=gpu:a100:4"]
