"""A node's launcher on its own, in a Python that has nothing but the standard library."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import hpcbench
from hpcbench.launch import processes
from hpcbench.launch.node import EXPORTS

PACKAGES = Path(hpcbench.__file__).parents[1]
IN_AN_IMAGE = f'eval "$0"; eval "${EXPORTS}"; exec "$@"'
OWN_PATH = "import sys; print(sys.executable)"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it needs psutil")


def oldest_python():
    found = [shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python")]
    for python in filter(None, found):
        # A shim may fail, or depend on the environment.
        asked = subprocess.run([python, "-c", OWN_PATH], capture_output=True, text=True)
        if asked.returncode == 0:
            return asked.stdout.strip()
    return pytest.skip("needs Python 3.9")


def launch(command, python=sys.executable, **given):
    """The node's record, and what the command printed."""
    folder = Path.cwd()
    inputs = {
        "folder": str(folder), "workdir": str(folder), "hosts": ["n1", "n2"], "command": command,
        "mark": os.urandom(8).hex(), "env": {}, "unless_set": {}, "over_image": [], "slurm": False,
        "signal": None, "stopped_file": "stopped", "warnings_file": "warnings.jsonl", "cpus": 1,
        "granted": {}, "bind": "auto", "routes": [], "port": 0, "rendezvous": True,
        "python_path": None,
    }  # fmt: skip
    start = f"import sys; sys.path.append({str(PACKAGES)!r}); import hpcbench.launch.node as n"
    done = subprocess.run(
        [python, "-I", "-S", "-c", f"{start}; n.main()"],
        input=json.dumps(inputs | given),
        env={"PATH": os.defpath, "SLURMD_NODENAME": "n1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), Path("node-0.log").read_text()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@on_linux
@pytest.mark.parametrize("python", [lambda: sys.executable, oldest_python], ids=["own", "3.9"])
def test_it_binds_counts_traffic_and_leaves_no_orphan(python):
    end, printed = launch(["sh", "-c", "nproc; setsid sleep 60 & echo $!"], python())
    cpus, orphan = map(int, printed.split())
    assert (end["status"], end["network"]["node"], cpus) == (0, "n1", 1)
    assert not is_running(orphan)


@on_linux
@pytest.mark.parametrize("in_image", [False, True])
@pytest.mark.parametrize("before", ["", "/opt/lib"])
def test_a_folder_goes_in_front_of_the_programs_python_path(in_image, before):
    folder = "/a 'b' $c"
    command, given = ["printenv", "PYTHONPATH"], {"env": {"PYTHONPATH": before}}
    if in_image:
        command = ["sh", "-c", IN_AN_IMAGE, f"export PYTHONPATH={before}", *command]
        given = {"env": {"A": "1", "PYTHONPATH": "/of/the/host"}, "over_image": ["A"]}
    _, printed = launch(command, python_path=folder, **given)
    assert printed == (f"{folder}:{before}\n" if before else f"{folder}\n")


@pytest.mark.parametrize("platform", sorted({sys.platform, "darwin"}))
def test_descendants_and_marked_processes_are_ended_and_no_others(platform, monkeypatch):
    """With /proc and with psutil, which serves macOS."""
    mark = os.urandom(8).hex()
    stubborn = ["sh", "-c", "trap '' TERM; echo; exec sleep 60"]
    marked = subprocess.Popen(stubborn, env={processes.MARK: f"{mark}/0/"}, stdout=subprocess.PIPE)
    other = subprocess.Popen(["sleep", "60"], env={processes.MARK: f"other{mark}"})
    family = "(sleep 60 & echo $!; wait) & exec sleep 60"
    root = subprocess.Popen(["sh", "-c", family], stdout=subprocess.PIPE)
    with marked, other, root:
        try:
            marked.stdout.readline()
            grandchild = int(root.stdout.readline())
            with monkeypatch.context() as patch:
                patch.setattr(sys, "platform", platform)
                processes.end_processes(mark, root.pid, grace_s=0.1)
            assert marked.wait(10) == -9
            assert not is_running(grandchild)
            assert (root.poll(), other.poll()) == (None, None)
        finally:
            for process in (marked, other, root):
                process.kill()
