"""`tune` as a user runs it, on real Slurm and on this machine."""

import json
import sys
from pathlib import Path

import pytest

import hpcbench as api
from support.cluster import wait_for
from support.commands import hpcbench, write_spec
from support.models import tiny_gpt2

PLANTED = {
    "command": [sys.executable, "-S", str(Path(__file__).with_name("planted.py"))],
    "args": ["{micro_batch}", "{fused}", "{grad_accum}"],
    "vars": {"fused": "off"},
    "output": {"preset": "nanogpt", "skip": 1},
    "device": "cpu",
}
FOLDER = "runs/bench-tune"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec(**sections):
    defaults = {"workload": PLANTED, "grid": {"cpus_per_gpu": 1}, "slurm": {"gpus_per_node": 2}}
    return write_spec(Path(), **defaults | sections)


def starts():
    return Path("starts").read_text().splitlines() if Path("starts").exists() else []


def test_one_job_finds_the_planted_best_under_a_memory_limit(cluster):
    path = spec(tune={"workload.vars.fused": ["off", "on"]}, budget={"max_gpu_hours": 1})
    found = json.loads(hpcbench("tune", path, "--wait", "--json").stdout)
    assert found["best"] == {"batch.per_device": 16, "workload.vars.fused": "on"}
    assert found["gain"] == pytest.approx(1.5 * 2**0.5, rel=0.001)
    failed = next(trial for trial in found["trials"] if trial["state"] == "failed")
    assert (failed["settings"]["batch.per_device"], failed["cause"]) == (64, "host-oom")

    status = api.status(FOLDER)
    assert status.done and 0 < status.gpu_hours < 1
    [submission] = Path(FOLDER, "submissions").iterdir()
    assert "--time=60\n" in (submission / "batch.sh").read_text()
    tuned, written = api.load_spec(found["spec"]), api.load_spec(path)
    assert (tuned.batch.per_device, tuned.workload.vars, tuned.tune) == (16, {"fused": "on"}, {})
    assert (tuned.slurm, tuned.grid, tuned.budget) == (written.slurm, written.grid, written.budget)

    before = starts()
    shown = hpcbench("tune", path).stdout
    assert "2.12 times as fast" in " ".join(shown.split()) and "host-oom" in shown
    assert "Best on 1 CPU rank:" in shown
    assert starts() == before


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_a_stopped_search_goes_on_from_its_last_trial(cluster, how):
    Path("hold").touch()
    path = spec()
    api.tune(path)
    wait_for(lambda: "16 off" in starts(), "the second trial")
    [run] = api.status(FOLDER).runs
    assert (run.state, run.detail) == ("running", "trial 2: batch.per_device=16")
    if how == "cancel":
        api.cancel(FOLDER)
    else:
        cluster.run("scancel", "--full", "--signal=KILL", run.job_id)
    wait_for(lambda: api.status(FOLDER).runs[0].state in ("cancelled", "failed"), "its end")
    assert api.tune(path).best is None and not Path(FOLDER, "tuned.yaml").exists()
    Path("hold").unlink()
    api.resubmit(FOLDER, only=[run.run.id], force=True, wait=True)
    assert api.tune(path).best == {"batch.per_device": 16}
    assert starts()[:3] == ["8 off", "16 off", "16 off"]


@pytest.mark.slow
def test_a_built_in_workload_keeps_its_global_batch(preloaded, tmp_path):
    model = {"model": tiny_gpt2(tmp_path), "weights": "random", "seq_len": 16, "device": "cpu"}
    path = spec(
        workload=model,
        batch={"per_device": 1, "global": 4},
        measure={"warmup_steps": 1, "steps": 4},
    )
    tuning = api.tune(path, local=True)
    assert {1, 4} <= {trial.settings["batch.per_device"] for trial in tuning.trials} <= {1, 2, 4}
    assert all(trial.throughput > 0 and 0 < trial.memory_share < 1 for trial in tuning.trials)
    batch = api.load_spec(tuning.spec).batch
    assert batch.per_device * batch.grad_accum == batch.global_ == 4


@pytest.mark.slow
def test_a_broken_program_ends_the_search_with_its_own_cause():
    broken = PLANTED | {"command": [sys.executable, "-c", "import no_such_module"]}
    shown = " ".join(hpcbench("tune", spec(workload=broken), "--local", status=1).stdout.split())
    assert "failed (environment): ModuleNotFoundError" in shown
    assert len(list(Path(FOLDER, "trials").iterdir())) == 1


def test_a_command_that_shows_no_steps_ends_the_search_at_its_first_trial():
    silent = {"command": ["true", "{micro_batch}"], "device": "cpu"}
    shown = " ".join(hpcbench("tune", spec(workload=silent), "--local", status=1).stdout.split())
    assert "no throughput or step time" in shown
    assert len(list(Path(FOLDER, "trials").iterdir())) == 1


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"tune": {"workload.precison": ["bf16"]}}, "did you mean workload.precision"),
        ({"tune": {"workload.seq_len": [8]}}, "tune.workload.seq_len: cannot be tuned"),
        ({"tune": {"workload.precision": ["fp7"]}}, "'fp7' is not a choice"),
        ({"workload": PLANTED | {"args": []}}, "through {micro_batch}"),
        (
            {"workload": {"command": "train {micro_batch}", "timing": "wall"}},
            "a run time does not say",
        ),
        (
            {"workload": PLANTED | {"args": ["{micro_batch}"]}, "batch": {"global": 8}},
            "pass {grad_accum}",
        ),
    ],
)
def test_refusals_leave_nothing_behind(sections, message):
    with pytest.raises(api.InputError, match=r"^bench\.yaml") as caught:
        api.tune(spec(**sections), local=True)
    assert message in str(caught.value)
    assert not Path("runs").exists()
