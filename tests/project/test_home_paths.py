"""`~runs/x`, a slip for `~/runs/x`, is refused in one line wherever a path is given."""

import pytest

from hpcbench import InputError, load_spec
from support.commands import hpcbench, write_spec

REFUSAL = "~runs/x: there is no user runs; did you mean ~/runs/x?"
WORKLOAD = {"command": ["true"], "device": "cpu"}


@pytest.mark.parametrize(
    "command",
    [
        "init ~runs/x",
        "plan ~runs/x",
        "check ~runs/x",
        "submit bench.yaml --local --out ~runs/x",
        "tune bench.yaml --local --out ~runs/x",
        "cancel ~runs/x",
        "analyze t.csv ~runs/x",
        "compare t.csv ~runs/x",
        "report t.csv -o ~runs/x",
        "request ~runs/x",
    ],
)
def test_in_a_command(tmp_path, command):
    write_spec(tmp_path, workload=WORKLOAD)
    (tmp_path / "t.csv").write_text("gpus,tokens/s\n1,10000\n2,19800\n")
    assert hpcbench(*command.split(), cwd=tmp_path, status=2).stderr == f"{REFUSAL}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bench.yaml", "t.csv"]


@pytest.mark.parametrize(
    "key",
    [
        "cache",
        "workload.script",
        "workload.data",
        "measure.checkpoint",
        "slurm.python",
        "slurm.site",
        "slurm.container.mounts",
    ],
)
def test_in_a_spec(tmp_path, key):
    with pytest.raises(InputError) as refusal:
        load_spec(write_spec(tmp_path), {key: "~runs/x"})
    assert str(refusal.value).endswith(f"{key}: {REFUSAL}")


def test_a_home_is_expanded_and_a_name_that_exists_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    workload = WORKLOAD | {"command": ["train", "~/data/", "~hydra/job_logging"]}
    (tmp_path / "~old").mkdir()
    spec = load_spec(write_spec(tmp_path, workload=workload, cache="~old/cache"))
    assert list(spec.workload.command) == ["train", f"{tmp_path}/data/", "~hydra/job_logging"]
    assert spec.cache_folder == tmp_path / "~old/cache"
    hpcbench("init", "~/new.yaml", cwd=tmp_path / "~old")
    assert (tmp_path / "new.yaml").exists()
