"""No credential of a spec reaches anything that analyze, report, compare or request writes."""

import pytest
from pypdf import PdfReader
from typer.testing import CliRunner

from hpcbench.analysis import analyze
from hpcbench.cli import app
from support.results import empty_campaign, fail, finish, simulated

SECRET = "Zq7xK2mVb9TtR4wYc8NfLp3s"
ENV = {
    "PADDING_DIR": "/scratch/" + "long/" * 17,  # Makes the spec's YAML wrap before the token.
    "HF_TOKEN": f"hf_{SECRET}",
    "WANDB_KEY": f"{SECRET}a",
    "GITHUB_PAT": f"{SECRET}b",
    "LAB": f"{SECRET}c",
    "https_proxy": f"http://me:{SECRET}d@localhost:3128",
    "NCCL_DEBUG": "INFO",
}
SETUP = [f"export PGPASSWORD='two {SECRET}e'", f'curl -H "Authorization: Bearer {SECRET}f" x']


def campaign_with_secrets(folder, salt):
    (script := folder.with_name("train.py")).write_text("from hpcbench import Recorder\n")
    campaign = empty_campaign(
        folder,
        workload={"script": str(script), "args": ["--password", f"one {SECRET}{salt}"]},
        grid={
            "gpus": [1, 2, 4],
            "vary": {"workload.vars.api_key": [f"{SECRET}g", f"{SECRET}h"]},
        },
        slurm={"env": ENV | {"LAB": f"{SECRET}{salt}"}, "setup": SETUP},
    )
    message = f"login as one {SECRET}{salt} with hf_{SECRET} failed"
    fail(campaign, campaign.runs[0], "error", message)
    for run in campaign.runs:
        told = {
            "warnings": [{"check": "drift", "message": message}],
            "unknown": {"mfu": f"it failed: {message}"},
        }
        finish(campaign, run, **simulated(run), **told)


@pytest.mark.slow
def test_no_output_holds_a_credential(tmp_path, monkeypatch):
    campaign_with_secrets(tmp_path / "a", "x")
    campaign_with_secrets(tmp_path / "b", "y")
    (tmp_path / "p.yaml").write_text("experiments: [{name: e, from: a, tokens: 1B}]")
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    texts = {"frames": analyze("a").points.to_csv() + analyze("a").runs.to_csv()}
    for line in (
        "analyze a b",
        "analyze a b --json",
        "report a b --tokens 1B -o out/report.pdf",
        "compare a b",
        "compare a b --json -o out/comparison.pdf",
        "request p.yaml --json --form nhr -o out/request.pdf",
    ):
        texts[line] = CliRunner().invoke(app, line.split(), catch_exceptions=False).output
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        if path.read_bytes().startswith(b"%PDF"):
            texts[str(path.relative_to(out))] = "".join(
                page.extract_text() for page in PdfReader(path).pages
            )
        elif path.suffix != ".png":
            texts[str(path)] = path.read_text()
    assert [name for name, text in texts.items() if SECRET[:8] in "".join(text.split())] == []
    notes = texts[str(out / "report-files" / "notes.txt")]
    assert "NCCL_DEBUG = INFO" in notes and "HF_TOKEN = REDACTED" in notes
