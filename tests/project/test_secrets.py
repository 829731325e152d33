"""No credential reaches a document, the terminal, or a file that others can read."""

import json
import logging
import os
import stat
import subprocess
import sys

import pytest
from pypdf import PdfReader

import hpcbench as api
from hpcbench.findings import Finding
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from support.commands import hpcbench, write_spec
from support.results import empty_campaign, fail, finish, simulated, simulated_campaign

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
            *("--account", f"{MARK}seven", "--with", "{other}"),
        ],
        "vars": {"api_key": f"{MARK}first", "other": f"{MARK}eight"},
    },
    "grid": {
        "gpus": [1, 2, 4],
        "vary": {"workload.vars.api_key": [f"{MARK}first", f"{MARK.lower()}second"]},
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
        "setup": [f"export S3_SECRET='{MARK}five {MARK}six'", f"unlock {MARK}nine"],
    },
}


@pytest.mark.slow
def test_reports_hold_none(tmp_path):
    campaign = empty_campaign(tmp_path / "campaign", **SECTIONS)
    *finished, failed = campaign.runs
    for run in finished:
        warnings = [
            Finding("drift", f"after hf_{LONG}"),
            Finding("late-error", f"rank 0 failed after the timed window, with {MARK}ten"),
        ]
        unknown = {"flops_per_sample": f"a copy of the model does not run: {MARK}eleven"}
        finish(campaign, run, **simulated(run), warnings=warnings, unknown=unknown)
    fail(campaign, failed, "error", f"RuntimeError: {MARK}twelve was refused")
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
        if path.read_bytes().startswith(b"%PDF"):
            texts[str(path.relative_to(out))] = "".join(
                page.extract_text() for page in PdfReader(path).pages
            )
        elif path.suffix != ".png":
            texts[str(path.relative_to(out))] = path.read_text()
    texts["frame"] = api.analysis.analyze(campaign.folder).points.to_csv()
    leaks = {name for name, text in texts.items() if MARK.lower() in "".join(text.lower().split())}
    assert leaks == set()
    beside = texts["report-files/notes.txt"] + texts["report-files/jobs.csv"]
    for harmless in ("NCCL_DEBUG = WARN", "0.25", "HF_TOKEN = REDACTED", "failed (error)"):
        assert harmless in beside


def test_plan_says_to_export_it(tmp_path, caplog):
    path = write_spec(tmp_path, workload={"command": "true"}, slurm=SECTIONS["slurm"])
    with caplog.at_level(logging.WARNING, "hpcbench"):
        api.plan(path)
    assert "slurm.env.HF_TOKEN" in caplog.text and "export it" in caplog.text
    assert MARK not in caplog.text


def test_plan_prints_no_credential_in_a_script(tmp_path):
    setup = [f"docker login -u me -p {LONG} localhost", "source ~/venv/bin/activate"]
    slurm = {"env": {"HF_TOKEN": f"it's {LONG}", "OUR_LAB": "physics"}, "setup": setup}
    path = write_spec(tmp_path, workload={"command": "true"}, slurm=slurm)
    for flag in ("--scripts", "--json"):
        printed = hpcbench("plan", path, flag).stdout
        assert MARK not in printed
        assert "OUR_LAB=physics" in printed and setup[1] in printed


@pytest.mark.slow
def test_a_failure_shows_its_line_in_the_terminal_alone_and_never_its_token(tmp_path):
    program = (
        "import os; e = os.environ\n"
        "if e['HPCBENCH_REPEAT'] == '2':\n"
        "    raise RuntimeError('refused ' + e.get('LATE_TOKEN', e['MY_TOKEN']))"
    )
    (tmp_path / "p.py").write_text(program)
    workload = {"command": [sys.executable, "p.py"], "device": "cpu"}
    grid = {"gpus": 1, "cpus_per_gpu": 1, "repeats": 2}
    path = write_spec(tmp_path, workload=workload, grid=grid)
    where = {"cwd": tmp_path, "env": {"MY_TOKEN": f"{MARK}shell"}, "status": None}
    for command in (
        ["submit", path, "--local"],
        ["resubmit", "runs/bench", "--set", f"slurm.env.LATE_TOKEN={MARK}late"],
    ):
        assert MARK not in hpcbench(*command, **where).stdout
        for looking in (["status", "runs/bench"], ["logs", "runs/bench", "*r2"]):
            printed = hpcbench(*looking, **where).stdout
            assert "RuntimeError: refused REDACTED" in printed and MARK not in printed
    analysis = hpcbench("analyze", tmp_path / "runs/bench", "--json").stdout
    assert "failed (error)" in analysis and "refused" not in analysis


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "readers"),
    [(f"hf_{LONG}", 0o400), (f"{MARK}unknown", 0o440), ("0.123456", 0o444)],
)
def test_who_can_read_the_files_that_hold_an_argument(cluster, tmp_path, argument, readers):
    (tmp_path / "say.sh").write_text("echo $1")
    workload = {"command": ["sh", "say.sh", argument], "device": "cpu"}
    grid = {"gpus": 1, "cpus_per_gpu": 1}
    path = write_spec(tmp_path, workload=workload, grid=grid, slurm={"env": {"LAB": argument}})
    usual = os.umask(0o022)
    try:
        hpcbench("submit", path, "--wait", cwd=tmp_path)
    finally:
        os.umask(usual)
    found = {}
    for file in (tmp_path / "runs").rglob("*"):
        if file.is_file() and argument.encode() in file.read_bytes():
            # A log is as private as its attempt's folder.
            guard = file.parent if file.suffix == ".log" else file
            found[file.name] = stat.S_IMODE(guard.stat().st_mode) & 0o444
    assert {"campaign.json", "job.json", "result.json", "batch.sh", "node-0.log"} < found.keys()
    assert found == dict.fromkeys(found, readers)


def test_a_colleague_reports_on_the_runs_that_they_can_read(tmp_path):
    campaign = simulated_campaign(tmp_path / "a", grid={"gpus": [1, 2, 4]})
    campaign.attempt(campaign.runs[-1].id, 1).folder.chmod(0)
    # Root reads anything, unless it gives up its capabilities.
    as_user = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    command = [*as_user, sys.executable, "-m", "hpcbench", "analyze", campaign.folder, "--json"]
    analysis = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [point["size"] for point in analysis["series"][0]["points"]] == [1, 2]
    assert "no permission" in str(analysis["excluded"])


def test_a_tables_labels_are_shown_as_written(tmp_path):
    labels = ("TP=2", "TP=4 key=value")
    rows = [f"{gpus},{label},{900 * gpus}" for label in labels for gpus in (4, 8)]
    (tmp_path / "t.csv").write_text("\n".join(["GPUs,Parallelism,tokens/s", *rows]))
    shown = json.dumps(api.analysis.analyze(tmp_path / "t.csv").to_dict())
    assert all(label in shown for label in labels) and "REDACTED" not in shown


def test_what_differs_only_in_a_hidden_value_is_told_apart(tmp_path):
    for name in ("a", "b"):
        workload = {"script": "/a.py", "args": ["--with", f"{MARK}{name * 3}"]}
        simulated_campaign(tmp_path / name, workload=workload, grid={"gpus": [1, 2]})
    assert len(set(api.analysis.analyze(tmp_path).points.label)) == 2
    differences = api.analysis.compare(tmp_path / "a", tmp_path / "b").changes
    assert [row["key"] for row in differences] == ["args"] and MARK not in str(differences)


def test_a_run_keeps_the_id_that_it_has_on_record():
    vary = {"workload.vars.api_key": ["first"]}
    spec = Spec(workload={"script": "/a.py"}, grid={"gpus": [1, 2], "vary": vary})
    new = expand(spec)[0]
    assert "first" not in new.id
    earlier = new.model_copy(update={"id": "weak-g1-c4-first-r1"})
    ids = [run.id for run in expand(spec, earlier=[earlier])]
    assert ids == ["weak-g1-c4-first-r1", "weak-g2-c4-first-r1"]
