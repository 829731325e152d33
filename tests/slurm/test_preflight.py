import json
import sys
import venv
from pathlib import Path

import pydantic
import pytest

from hpcbench.errors import SettingError
from hpcbench.slurm.limits import Limits
from hpcbench.slurm.preflight import check_environment, check_limits, locality
from hpcbench.spec import Spec
from hpcbench.store.job import Resources

SHAPE = Resources(nodes=2, gpus_per_node=4, cpus_per_node=32, time_s=3600, memory_mb=65536)


@pytest.fixture(autouse=True)
def no_slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


def check(device="cpu", **sections):
    findings = check_environment(Spec.model_validate(sections), Path("runs"), device=device)
    return [str(finding) for finding in findings]


def test_a_job_that_just_fits_passes():
    assert check_limits(Spec(), [SHAPE], Limits(3600, 2, 32, 4, 65536)) is None


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"max_time_s": 1800}, "slurm.time: 01:00:00 is over the limit of 00:30:00"),
        ({"max_nodes": 1}, "grid.gpus: 8 GPUs take 2 nodes.* use at most 4"),
        ({"cpus_per_node": 31}, "grid.cpus_per_gpu: .* use at most 7"),
        ({"gpus_per_node": 2}, "slurm.gpus_per_node: .* use 2"),
        ({"gpus_per_node": 0}, "slurm.partition: the default partition has no GPUs"),
        ({"mem_per_node_mb": 32768}, "slurm.mem_per_gpu: a job needs 64G .* have 32G"),
        ({"max_gpus": 4}, "grid.gpus: a job of 8 GPUs would never start: .* allows 4; use no more"),
        ({"max_cpus": 40}, "grid.cpus_per_gpu: a job of 64 CPUs .* use at most 5 with 8 GPUs"),
    ],
)
def test_each_limit(limit, message):
    with pytest.raises(SettingError, match=message):
        check_limits(Spec(), [SHAPE], Limits(**limit))


@pytest.fixture
def torch_built_for(tmp_path, monkeypatch):
    """Put a torch that cannot be imported first on the path."""

    def install(cuda, hip):
        (tmp_path / "torch").mkdir(exist_ok=True)
        (tmp_path / "torch/__init__.py").write_text("raise SystemExit")
        record = f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
        (tmp_path / "torch/version.py").write_text(record)
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_a_cpu_only_torch_is_refused_where_the_ranks_would_use_it(torch_built_for):
    torch_built_for(None, None)
    with pytest.raises(SettingError, match="built for CPUs only"):
        check("cuda")
    assert check("cpu") == check("cuda", workload={"command": "nbody"}) == []
    assert check("cuda", slurm={"python": "python3"}) == []
    assert check("cuda", slurm={"container": {"image": "docker://pytorch/pytorch"}}) == []


@pytest.mark.parametrize("build", [("12.8", None), (None, "6.4.0")])
def test_cuda_and_rocm_builds_pass(torch_built_for, build):
    torch_built_for(*build)
    assert check("cuda") == []


SCRIPT = {"script": __file__}


@pytest.fixture
def python_with(tmp_path):
    """The `slurm` keys for an environment of its own, whose packages cannot be imported."""

    def make(*packages, torch="2.6.0", cuda="12.8"):
        folder = tmp_path / "env"
        venv.create(folder, symlinks=True)
        (site,) = folder.glob("lib/*/site-packages")
        for name in packages:
            (site / name).mkdir()
            (site / name / "__init__.py").write_text("raise SystemExit")
        if "torch" in packages:
            record = f"__version__ = {torch!r}\ncuda: Optional[str] = {cuda!r}\nhip = None\n"
            (site / "torch/version.py").write_text(record)
        return {"python": str(folder / "bin/python"), "shared_paths": [str(folder)]}

    return make


@pytest.mark.parametrize("version", ["2.1.0", "2.6.0a0", "2.6.0a0+ecf3bae40a.nv25.01", "2.10.0"])
def test_a_script_needs_only_torch_whatever_hpcbenchs_own_is(python_with, torch_built_for, version):
    torch_built_for(None, None)
    assert check("cuda", workload=SCRIPT, slurm=python_with("torch", torch=version)) == []


@pytest.mark.parametrize(
    ("packages", "build", "message"),
    [
        ([], {}, "slurm.python: .*/env/bin/python has no torch"),
        (["torch"], {"torch": "2.0.1+cu118"}, "slurm.python: .* has torch 2.0; .* 2.1 or later"),
        (["torch"], {"cuda": None}, "workload.device: .*/env/bin/python is built for CPUs only"),
    ],
)
def test_a_python_that_cannot_run_the_ranks(python_with, packages, build, message):
    with pytest.raises(SettingError, match=message):
        check("cuda", workload=SCRIPT, slurm=python_with(*packages, **build))


def test_a_built_in_workload_needs_hpcbenchs_dependencies(python_with):
    slurm = python_with("torch")
    message = r"slurm\.python: a built-in .* lacks accelerate, .* and transformers; .*-m venv"
    with pytest.raises(SettingError, match=message):
        check(slurm=slurm)
    slurm["env"] = {"PYTHONPATH": str(Path(pydantic.__file__).parents[1])}
    assert check(slurm=slurm) == []


def test_a_built_in_workload_needs_them_new_enough(tmp_path):
    (tmp_path / "version.py").write_text("__version__ = '2.1.0'")
    report = [[3, 9], str(tmp_path / "__init__.py"), {"pydantic": "1.10.2", "psutil": "99.0"}]
    slurm = wrapper(tmp_path, f"echo '{json.dumps(report)}'")
    assert check(workload=SCRIPT, slurm=slurm) == []
    message = (
        r"has Python 3\.9 \(needs 3\.11\), torch 2\.1 \(needs .*\) and pydantic 1\.10 "
        r"\(needs .*\), and lacks .*; leave slurm\.python out$"
    )
    with pytest.raises(SettingError, match=message):
        check(slurm=slurm)


def test_a_module_may_bring_what_a_built_in_workload_lacks(python_with):
    (warning,) = check(slurm=python_with("torch") | {"modules": ["cuda"]})
    assert "will fail unless" in warning
    assert "lacks accelerate" in warning


def test_a_python_is_looked_up_on_the_path_unless_a_module_may_change_that(
    python_with, monkeypatch
):
    slurm = python_with("torch")
    monkeypatch.setenv("PATH", str(Path(slurm["python"]).parent))
    slurm["python"] = "python"
    with pytest.raises(SettingError, match="/env/bin/python lacks"):
        check(slurm=slurm)
    assert check(slurm=slurm | {"modules": ["pytorch"]}) == []


def test_the_working_directory_is_not_taken_for_the_pythons_own(python_with, tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingError, match="has no torch"):
        check(workload=SCRIPT, slurm=python_with())


@pytest.mark.parametrize(
    "change",
    [
        {"modules": ["pytorch"]},
        {"setup": ["source activate.sh"]},
        {"launcher": "with-torch"},
        {"container": {"image": "docker://pytorch/pytorch"}},
        {"shared_paths": []},
    ],
)
def test_a_python_that_may_differ_in_the_job_is_not_judged(python_with, change):
    assert check(workload=SCRIPT, slurm=python_with() | change) == []


def test_a_command_chooses_its_own_python(python_with):
    assert check(workload={"command": "nbody"}, slurm=python_with()) == []


def wrapper(folder, line):
    path = folder / "python"
    path.write_text(f"#!/bin/sh\necho Welcome\n{line}\n")
    path.chmod(0o755)
    return {"python": str(path), "shared_paths": [str(folder)]}


def test_a_python_that_is_too_old(tmp_path):
    with pytest.raises(SettingError, match=r"is Python 3\.8; name one from 3\.9 on"):
        check(workload=SCRIPT, slurm=wrapper(tmp_path, "echo '[[3, 8], null, {}]'"))


@pytest.mark.parametrize("line", ["exit 126", "true", "echo 7"])
def test_a_python_that_does_not_start_here_is_left_to_the_job(tmp_path, line):
    assert check(workload=SCRIPT, slurm=wrapper(tmp_path, line)) == []


def test_a_site_that_needs_an_account():
    with pytest.raises(SettingError, match=r"slurm\.account: this site needs"):
        check(slurm={"needs_account": True})
    assert check(slurm={"needs_account": True, "account": "a"}) == []


def test_a_missing_image():
    with pytest.raises(SettingError, match=r"there is no file or folder /no/a\.sif"):
        check(slurm={"container": {"image": "/no/a.sif"}})
    assert check(slurm={"container": {"image": "ubuntu:24.04", "runtime": "pyxis"}}) == []


def test_a_warning_about_the_bill():
    (share,) = check(slurm={"cpus_per_node": 32}, grid={"cpus_per_gpu": [8, 16]})
    assert "share of 8 CPUs" in share


def test_a_module_does_not_change_the_ranks_python():
    (warning,) = check(slurm={"modules": ["cuda", "PyTorch/2.5"]})
    assert "loads PyTorch/2.5" in warning
    assert check(slurm={"modules": ["pytorch"], "python": "python"}) == []


@pytest.mark.parametrize(
    ("root", "path", "expected"),
    [
        ("xfs", "/scratch/me", "shared"),
        ("xfs", "/home/me", "shared"),
        ("xfs", "/tmp/shared/me", "shared"),
        ("xfs", "/tmp/me", "local"),
        ("xfs", "/dev/shm/me", "local"),
        ("xfs", "/tmpfiles/me", "doubtful"),
        ("tmpfs", "/opt/venv", "doubtful"),
        ("tmpfs", "/var/tmp/me", "local"),
    ],
)
def test_locality(root, path, expected):
    mounts = {
        "/": root,
        "/scratch": "lustre",
        "/home": "nfs4",
        "/tmp/shared": "gpfs",
        "/dev/shm": "tmpfs",
    }
    assert locality(Path(path), {Path(key): kind for key, kind in mounts.items()}) == expected
