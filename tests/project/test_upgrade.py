"""Upgrading in place from the released package, once its jobs have left the queue."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import hpcbench
from support.commands import write_spec
from support.models import tiny_gpt2
from support.released import differences, leaves, take_out_failures

pytestmark = pytest.mark.slow

RELEASE = "9096921"
ROOT = Path(__file__).parents[2]
FOLDERS = ("hpcbench", "analysis", "slurm_templates")
CAMPAIGNS = ("runs/model", "runs/format-1")

WITH_THE_RELEASE = f"""
import json
import hpcbench
from support.public_names import json_of, public_names

assert hpcbench.submit("model.yaml", wait=True).done
hpcbench.init("starter.yaml", site="generic")
before = {{
    "package": hpcbench.__file__,
    "names": sorted(public_names("model.yaml", {CAMPAIGNS})),
    "analyses": [json_of("analyze", each, "--samples=1M", "--margin=10%") for each in {CAMPAIGNS}],
}}
print(json.dumps(before))
"""


def run(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, packages):
    """Replace the installed package, as pip does."""
    shutil.rmtree(packages / "hpcbench", ignore_errors=True)
    for name in FOLDERS:
        shutil.copytree(source / name, packages / "hpcbench" / name.removeprefix("hpcbench"))


def released_source(folder):
    archive = ["git", "-C", ROOT, "archive", "--output", folder / "release.tar", RELEASE, *FOLDERS]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip(f"needs the git history, to take the released package from {RELEASE}")
    run("tar", "-xf", "release.tar", cwd=folder)
    return folder


def new_environment(folder):
    """Its Python and its site-packages. It borrows the dependencies, but not the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "dependencies.pth").write_text("\n".join([*borrowed, str(ROOT / "tests")]))
    return folder / "bin/python", packages


@pytest.fixture(scope="module")
def upgrade(cluster, tmp_path_factory):
    """The release runs a model's first repeat, and the upgrade adds two more."""
    from support.public_names import json_of, public_names

    release = released_source(tmp_path_factory.mktemp("release"))
    python, packages = new_environment(tmp_path_factory.mktemp("environment"))
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(ROOT / "tests/fixtures/format-1", home / "runs/format-1")
    write_spec(
        home,
        "model",
        workload={"model": tiny_gpt2(home), "weights": "random", "seq_len": 16, "device": "cpu"},
        grid={"gpus": 1, "cpus_per_gpu": 1},
        measure={"warmup_steps": 1, "steps": 3},
        slurm={"gpus_per_node": 2},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.delenv("PYTHONPATH", raising=False)
        try:
            install(release, packages)
            before = json.loads(run(python, "-c", WITH_THE_RELEASE).splitlines()[-1])
            assert before["package"].startswith(str(packages))

            install(ROOT, packages)
            analyses = [
                json_of("analyze", folder, "--samples=1M", "--margin=10%") for folder in CAMPAIGNS
            ]
            names = public_names("model.yaml", CAMPAIGNS)
            run(python, "-m", "hpcbench", "submit", "runs/model", "--wait", "--set=grid.repeats=3")
        finally:
            cluster.clear()
    return SimpleNamespace(home=home, before=before, analyses=analyses, names=names)


def test_the_figures_are_unchanged(upgrade):
    assert len(leaves(upgrade.before["analyses"])) > 100
    for before, after in zip(upgrade.before["analyses"], upgrade.analyses, strict=True):
        for series in after["series"]:
            for row in series["budget"]:
                take_out_failures(row)
        assert differences(before, after) == {}


def test_more_repeats_join_the_same_series(upgrade):
    points = hpcbench.analysis.analyze(upgrade.home / "runs/model").points
    assert list(points["repeats"]) == [3]


def test_every_flag_key_and_documented_name_remains(upgrade):
    before = set(upgrade.before["names"])
    assert {"hpcbench submit --local", "spec.workload.timing: wall", "submit(out)"} <= before
    assert sorted(before - upgrade.names) == []


def test_a_new_result_has_every_key_of_a_released_one(upgrade):
    from support.public_names import json_keys

    first, *later = [
        set(json_keys(json.loads(path.read_text()), "result"))
        for path in sorted(upgrade.home.glob("runs/model/runs/*/attempt-1/result.json"))
    ]
    # Warnings come and go with the timings.
    first = {key for key in first if not key.startswith("result.warnings[]")}
    assert [sorted(first - keys) for keys in later] == [[], []]


def test_a_written_spec_still_loads_and_finds_its_schema(upgrade):
    spec = upgrade.home / "starter.yaml"
    assert hpcbench.load_spec(spec).name == "starter"
    assert Path(spec.read_text().splitlines()[0].partition("$schema=")[2]).is_file()
