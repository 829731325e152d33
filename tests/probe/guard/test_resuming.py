"""Real training code resumes from a folder of real checkpoints, and leaves it as it was."""

import subprocess
import sys
from pathlib import Path

import pytest

import hpcbench
from support import resuming_scripts
from support.cluster import wait_for
from support.commands import hpcbench as cli
from support.commands import write_spec
from support.guarded import snapshot

pytestmark = pytest.mark.slow

SCRIPT = resuming_scripts.__file__
REAL_STEPS = 8


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec_of(workload, gpus=1, **sections):
    return write_spec(
        Path.cwd(),
        workload={"device": "cpu"} | workload,
        grid={"gpus": gpus, "cpus_per_gpu": 1},
        batch={"per_device": 4},
        measure={"warmup_steps": 3, "steps": 12},
        **sections,
    )


def train_for_real(name):
    subprocess.run([sys.executable, SCRIPT, name, str(REAL_STEPS)], check=True, capture_output=True)
    return snapshot("out")


def only_attempt():
    status = hpcbench.status("runs/bench")
    (run,) = status.runs
    attempt = status.campaign.attempts(run.run.id)[-1]
    assert run.state == "done", (run.detail, (attempt.folder / "node-0.log").read_text())
    wait_for((attempt.folder / "ended.json").exists, "the job's end")
    return attempt


def assert_resumed_and_saved(attempt):
    assert f"resumed at {REAL_STEPS}" in (attempt.folder / "node-0.log").read_text()
    checkpoint = attempt.valid_result().checkpoint
    assert checkpoint.count > 1 and checkpoint.bytes > 1000 and checkpoint.save_s > 0
    assert not [path for path in attempt.folder.rglob("*") if path.suffix in (".pt", ".ckpt")]


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_a_library_that_rotates_its_checkpoints(name):
    before = train_for_real(name)
    cli("submit", spec_of({"script": SCRIPT, "args": [name, 10_000]}), "--local")
    assert_resumed_and_saved(only_attempt())
    assert snapshot("out") == before


def test_a_node_reads_what_another_has_saved(cluster):
    before = train_for_real("loop")
    workload = {"script": SCRIPT, "args": ["loop", 10_000]}
    cli("submit", spec_of(workload, gpus=2, slurm={"gpus_per_node": 1}), "--wait")
    attempt = only_attempt()
    assert attempt.valid_result().asked.run.nodes == 2
    assert_resumed_and_saved(attempt)
    assert snapshot("out") == before


def test_a_command_that_starts_python_and_is_timed_by_the_wall_clock():
    before = train_for_real("loop")
    command = ["sh", "-c", f'"{sys.executable}" "{SCRIPT}" loop 20']
    cli("submit", spec_of({"command": command, "timing": "wall"}), "--local")
    assert only_attempt().valid_result().timing == "wall"
    assert snapshot("out") == before


def test_a_refusal_names_the_file_and_a_way_out_that_works():
    Path("table").write_text("real")
    Path("change.py").write_text("import io; io.FileIO('table', 'w').write(b'new')")
    command = ["sh", "-c", f'"{sys.executable}" change.py; true']
    shown = cli("submit", spec_of({"command": command}), "--local", status=1).stdout
    assert "protected-file" in shown and f"{Path.cwd()}/table" in "".join(shown.split())
    assert Path("table").read_text() == "real"
    assert "workload.writes" in cli("resubmit", "runs/bench", status=None).stdout
    cli("resubmit", "runs/bench", "--set", "workload.writes=[table]")
    assert only_attempt().number == 2
    assert Path("table").read_text() == "new"


def test_the_threads_that_the_spec_sets_are_kept():
    command = ["sh", "-c", "echo threads $OMP_NUM_THREADS $MKL_NUM_THREADS $HPCBENCH_THREADS"]
    spec = spec_of({"command": command}, slurm={"env": {"OMP_NUM_THREADS": 3}})
    cli("submit", spec, "--local")
    assert "threads 3 3 3" in (only_attempt().folder / "node-0.log").read_text()
