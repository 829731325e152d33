"""`tuned.yaml` after edits, fixes, lost files and trials that failed by chance."""

import json
import shutil
from pathlib import Path

import pytest

import hpcbench as api
from hpcbench.campaign import submit
from hpcbench.campaign.tuning.trial_records import TrialRecords
from hpcbench.campaign.tuning.tuned_spec import write_tuned_spec
from hpcbench.store.folder import Campaign
from hpcbench.store.recovery import warn_missing
from hpcbench.store.tuning_files import TrialLog, TuningPlan
from support.cluster import wait_for
from support.commands import hpcbench

FOLDER = Path("runs/bench-tune")
TUNED = FOLDER / "tuned.yaml"
SPEC = r"""# My own notes.
workload:
  command: [sh, program.sh, {micro_batch}, {grad_accum}]
  output: {pattern: 'rate: (\d+)', kind: throughput}
  device: cpu
batch:
  per_device: 1  # a guess
  global: 2
grid: {gpus: [1], cpus_per_gpu: [1], repeats: 50}
budget: {max_gpu_hours: 500}
slurm:
  time: 1m
"""
NETWORK = "echo 'torch.distributed.DistNetworkError: Connection reset by peer'; exit 1"
BEST = {"batch.per_device": 2, "batch.grad_accum": 1}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warn_missing.cache_clear()
    Path("bench.yaml").write_text(SPEC)
    program("")


def program(first):
    Path("program.sh").write_text(f"echo $1 >> starts\n{first}\necho rate: $(($1 * 100))\n")


def starts():
    return Path("starts").read_text().split()


def edit(old, new):
    text = Path("bench.yaml").read_text()
    assert old in text
    Path("bench.yaml").write_text(text.replace(old, new))


def tune(**options):
    return api.tune("bench.yaml", local=True, **options)


def test_it_is_the_spec_as_written_with_the_tuned_keys():
    edit("  time: 1m", "  site: perlmutter\n  account: x\n  constraint: null  # any node")
    tune()
    expected = Path("bench.yaml").read_text().replace("per_device: 1", "per_device: 2")
    expected = expected.replace("global: 2\n", "global: 2\n  grad_accum: 1\n") + "name: bench\n"
    assert TUNED.read_text().partition("\n")[2] == expected
    assert api.load_spec(TUNED).slurm.constraint is None


def test_paths_flags_and_changes_made_in_python_are_in_it():
    Path("site.yaml").write_text("constraint: big\nenv: {A: a, B: b}\n")
    edit("  time: 1m", "  site: site.yaml\ncache: here\ntune: {workload.vars.a: [x]}")
    edit("  device: cpu", "  device: cpu\n  vars: {a: x}")
    edit("repeats: 50", "vary: {batch: {per_device: [1, 2]}, workload.vars.a: [x, y]}")
    spec = api.load_spec("bench.yaml", ["slurm.constraint=null", "slurm.env.A=null"])
    spec = spec.model_copy(update={"budget": spec.budget.model_copy(update={"max_gpu_hours": 7})})
    tuned = api.load_spec(api.tune(spec, local=True).spec)
    assert (tuned.slurm, tuned.budget, tuned.cache) == (spec.slurm, spec.budget, spec.cache)
    assert (tuned.slurm.env, tuned.grid.vary, tuned.tune) == ({"B": "b"}, {}, {})
    assert "# a guess" in TUNED.read_text()


def test_a_spec_whose_file_is_gone_still_keeps_its_null():
    spec = api.load_spec("bench.yaml", {"slurm.site": "perlmutter", "slurm.constraint": None})
    Path("bench.yaml").unlink()
    assert api.load_spec(api.tune(spec, local=True).spec).slurm == spec.slurm


def test_it_follows_an_edited_spec_without_new_trials(caplog):
    tune()
    edit("gpus: [1], cpus_per_gpu: [1], repeats: 50", "gpus: [1, 2], cpus_per_gpu: [1, 2]")
    edit("500}\nslurm:", "5}\nslurm:\n  account: right\n  partition: other")
    tuned, mine = api.load_spec(tune().spec), api.load_spec("bench.yaml")
    assert (tuned.slurm, tuned.grid, tuned.budget) == (mine.slurm, mine.grid, mine.budget)
    assert starts() == ["1", "2"] and "another slurm.partition" in caplog.text


def test_a_running_job_writes_the_spec_that_tune_saw_last(cluster):
    program("while [ -e hold ]; do sleep 0.1; done")
    Path("hold").touch()
    api.tune("bench.yaml")
    wait_for(Path("starts").exists, "the first trial")
    edit("repeats: 50", "repeats: 3")
    assert api.tune("bench.yaml").spec is None
    Path("hold").unlink()
    wait_for(lambda: api.status(FOLDER).done, "the search")
    assert api.load_spec(TUNED).grid.repeats == 3


def test_it_keeps_what_resubmit_fixed_until_the_spec_says_otherwise():
    program('test -n "$FIX" || exit 1')
    assert tune().best is None
    api.resubmit(FOLDER, overrides=["slurm.env.FIX=1", "slurm.account=b", "slurm.time=30m"])
    slurm = api.load_spec(TUNED).slurm
    assert (slurm.env, slurm.account) == ({"FIX": "1"}, "b")
    assert slurm.time.total_seconds() == 180  # a tenth of the search's
    edit("  time: 1m", "  time: 1m\n  account: c")
    for _ in range(2):
        slurm = api.load_spec(tune().spec).slurm
        assert (slurm.env, slurm.account) == ({"FIX": "1"}, "c")


def test_only_its_owner_can_read_what_holds_the_specs_text():
    edit("My own notes", "the password is hunter2")
    tune()
    files = [path for path in FOLDER.rglob("*") if path.is_file()]
    holders = {path.name: path for path in files if b"hunter2" in path.read_bytes()}
    assert holders.keys() == {"tuned.yaml", "tuning.json"}
    assert all(path.stat().st_mode & 0o077 == 0 for path in holders.values())


def test_a_tuned_spec_of_the_users_own_is_kept():
    FOLDER.mkdir(parents=True)
    TUNED.write_text("# by hand\n")
    shown = hpcbench("tune", "bench.yaml", "--local").stdout
    assert TUNED.read_text() == "# by hand\n"
    assert shown.endswith(f"Next: hpcbench submit {FOLDER}/tuned.new.yaml\n")
    assert api.load_spec(FOLDER / "tuned.new.yaml").batch.per_device == 2


def test_a_tuning_json_of_the_users_own_is_kept():
    Path("tuning.json").write_text("{}")
    with pytest.raises(api.InputError, match=r"tuning\.json: exists"):
        tune(out=".")
    assert Path("tuning.json").read_text() == "{}"


@pytest.mark.parametrize("failure", [NETWORK, "echo 'HTTP Error 503'; exit 1"])
def test_a_trial_that_fails_by_chance_is_tried_again(failure):
    program(f"if [ $1 = 2 ] && [ ! -e once ]; then touch once; {failure}; fi")
    assert tune().best == BEST and starts() == ["1", "2", "2"]


def test_a_size_that_fails_twice_is_ruled_out():
    program("if [ $1 = 2 ]; then echo 'AssertionError: batch'; exit 1; fi")
    assert tune().best["batch.per_device"] == 1 and starts() == ["1", "2", "2"]


REFUSED = json.dumps({"cause": "protected-file", "message": "last.pt", "node": 0, "time": 1})


@pytest.mark.parametrize(
    ("cause", "failure"),
    [
        ("network", NETWORK),
        ("environment", "echo 'ModuleNotFoundError: No module named x'; exit 1"),
        ("protected-file", f"echo '{REFUSED}' > $HPCBENCH_ATTEMPT/error-0.json; exit 1"),
    ],
)
def test_a_failure_that_is_not_the_settings_ends_the_search_for_now(cause, failure):
    Path("broken").touch()
    program(f"if [ $1 = 2 ] && [ -e broken ]; then {failure}; fi")
    tuning = tune()
    assert (tuning.best, tuning.status.runs[0].cause, TUNED.exists()) == (None, cause, False)
    Path("broken").unlink()
    api.resubmit(FOLDER, force=True)
    assert tune().best == BEST and starts().count("1") == 1


def test_ctrl_c_on_one_command_leaves_the_other_whole(monkeypatch):
    """The second passes its checks while the first is in them, and then the first is stopped."""
    checks = submit.current_inputs

    def first(*_):
        raise KeyboardInterrupt

    def second(*arguments):
        monkeypatch.setattr(submit, "current_inputs", first)
        with pytest.raises(KeyboardInterrupt):
            tune()
        return checks(*arguments)

    monkeypatch.setattr(submit, "current_inputs", second)
    assert tune().best == BEST


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
def test_lost_files_are_named_and_made_again(caplog, damage):
    trials = tune().trials
    paths = [FOLDER / "tuning.json", *FOLDER.rglob("trials.json"), TUNED]
    before = [path.read_text() for path in paths]
    for path in paths[:2]:
        damage(path)
    TUNED.unlink()
    assert tune().trials == trials and starts() == ["1", "2"]
    assert [path.read_text() for path in paths] == before
    assert all(f"{path} is missing" in caplog.text for path in paths)


def test_what_cannot_be_made_again_is_refused():
    edit("  device: cpu", "  device: cpu\n  vars: {a: x}")
    tune()
    (FOLDER / "tuning.json").unlink()
    edit("budget:", "tune: {workload.vars.a: [y]}\nbudget:")
    with pytest.raises(api.InputError, match="a search of other settings"):
        tune()
    edit("tune: {workload.vars.a: [y]}\n", "")
    next(FOLDER.rglob("trials.json")).unlink()
    shutil.rmtree(next(FOLDER.glob("trials/batch-2-*")))
    with pytest.raises(api.InputError, match=r"trials\.json: is missing"):
        tune()


def test_a_search_of_release_0_2_can_be_rebuilt_and_keeps_its_tuned_spec():
    fixture = Path(__file__).parents[2] / "fixtures/release-0.2.0/search"
    folder = shutil.copytree(fixture, Path("search"))
    plan = TuningPlan.read(folder)
    [attempt] = Campaign.open(folder).attempts(plan.run)
    assert TrialRecords(folder, plan, attempt.job()).rebuilt_log() == TrialLog.read(attempt.folder)
    new = write_tuned_spec(folder, plan, attempt.job(), {"batch.per_device": 16})
    old = folder / "tuned.yaml"
    assert new.name == "tuned.new.yaml" and old.read_text() == (fixture / old.name).read_text()
    assert api.load_spec(new).model_dump() == api.load_spec(old).model_dump()
