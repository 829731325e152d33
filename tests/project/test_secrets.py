"""No credential in a spec reaches the terminal's tables, the PDF or the files beside it."""

import logging

import pytest
from pypdf import PdfReader

import hpcbench as api
from hpcbench.findings import Finding
from hpcbench.slurm import batch_script
from hpcbench.slurm.planning import make_arrays, make_jobs
from hpcbench.store.folder import BATCH_SCRIPT
from support.commands import hpcbench, write_spec
from support.results import empty_campaign, fail, finish, simulated

MARK = "Qz9x"
"""In every part of every secret, so that any piece of one is noticed."""
LONG = f"{MARK}a" * 30
SECTIONS = {
    "workload": {
        "script": "/home/user/train.py",
        "args": [
            *("--password", f"{MARK}one {MARK}two", "--header", f"Authorization: Bearer {LONG}"),
            *(f"https://{MARK}user:{MARK}pass@localhost/data", f"hf_{LONG}"),
            *("--experts-per-token", "0.25", "--api-key", "{api_key}"),
        ],
        "vars": {"api_key": f"{MARK}first"},
    },
    "grid": {
        "gpus": [1, 2, 4],
        "vary": {"workload.vars.api_key": [f"{MARK}first", f"{MARK}second"]},
    },
    "slurm": {
        "env": {
            "NCCL_DEBUG": "WARN",
            "HF_TOKEN": f"{LONG} {LONG}",
            "WANDB_KEY": LONG,
            "GITHUB_PAT": LONG,
            "OUR_LAB": f"{MARK}unknown",
            "DB_PASSWORD": f"{MARK}three {MARK}four",
        },
        "setup": [f"export S3_SECRET='{MARK}five {MARK}six'"],
    },
}


@pytest.mark.slow
def test_reports_hold_none(tmp_path):
    campaign = empty_campaign(tmp_path / "campaign", **SECTIONS)
    *finished, failed = campaign.runs
    for run in finished:
        warning = Finding(check="drift", message=f"after hf_{LONG}")
        finish(campaign, run, **simulated(run) | {"warnings": [warning]})
        folder = campaign.submission_folder(f"g{run.gpus}-c{run.cpus_per_gpu}")
        folder.mkdir(parents=True, exist_ok=True)
        [array] = make_arrays(make_jobs(campaign.spec, [run], "cuda"))
        (folder / BATCH_SCRIPT).write_text(batch_script.script(array, "job", folder))
    fail(campaign, failed, "error", f"{'x' * 370} cannot log in with {MARK}three {MARK}four")
    out = tmp_path / "out"
    out.mkdir()
    (out / "proposal.yaml").write_text(
        "title: A model\nexperiments: [{name: final, from: ../campaign, samples: 1M}]"
    )
    shown = [
        hpcbench("report", campaign.folder, "-o", out / "report.pdf"),
        hpcbench("analyze", campaign.folder, "--json"),
        hpcbench("request", out / "proposal.yaml", "-o", out / "request.pdf"),
    ]
    texts = {str(done.args): done.stdout + done.stderr for done in shown}
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        if path.suffix == ".pdf":
            texts[path.name] = "".join(page.extract_text() for page in PdfReader(path).pages)
        elif path.suffix != ".png":
            texts[path.name] = path.read_text()
    texts["frame"] = api.analysis.analyze(campaign.folder).points.to_csv()
    leaks = {name for name, text in texts.items() if MARK.lower() in "".join(text.lower().split())}
    assert leaks == set()
    for harmless in ("NCCL_DEBUG=WARN", "0.25", "HF_TOKEN=REDACTED"):
        assert harmless in texts["report.pdf"]


def test_plan_says_to_export_it(tmp_path, caplog):
    path = write_spec(tmp_path, workload={"command": "true"}, slurm=SECTIONS["slurm"])
    with caplog.at_level(logging.WARNING, "hpcbench"):
        api.plan(path)
    assert "slurm.env.HF_TOKEN" in caplog.text and "Export it" in caplog.text
    assert MARK not in caplog.text
