"""What an attempt exposes as it starts, and starts that cannot succeed or are only slow."""

import os
import re
import socket
import sys
from pathlib import Path

import psutil
import pytest

from hpcbench.cluster.kit import reachability
from hpcbench.cluster.kit.reachability import Probe, Route, answering, routes
from support.campaigns import AS_COMMAND, AS_SCRIPT, FAULTY, Bench, closed_queue, wrap
from support.cluster import wait_for

RUNS_THE_COMMAND = 'until [[ $1 = *.sif ]]; do shift; done; shift; exec "$@"'
LOOPBACK = [Route(addresses=["127.0.0.1"], variable="", others={})]


def executable(path, body):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/bash\n{body}\n")
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


@pytest.mark.slow
def test_no_secret_on_a_command_line_and_the_store_on_loopback_only():
    secret = f"hf_{os.urandom(8).hex()}"
    Path("train.py").write_text(f"{FAULTY.read_text()}\nprint(sys.argv[1:])")
    workload = AS_SCRIPT | {"script": "train.py", "args": ["--hf-token", secret, "{node_rank}"]}
    bench = Bench("wait", workload=workload, slurm={"env": {"HF_TOKEN": secret}})
    runner = psutil.Popen([sys.executable, "-m", "hpcbench", "submit", bench.spec, "--local"])
    try:
        bench.up()
        family = runner.children(recursive=True)
        lines = [" ".join(process.cmdline()) for process in family]
        listening = {
            (each.laddr.ip, each.laddr.port)
            for process in family
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN
        }
        assert {process.environ()["HF_TOKEN"] for process in bench.processes()} == {secret}
    finally:
        bench.fault(None)
    assert runner.wait() == 0
    assert len(lines) >= 3 and secret not in " ".join(lines)
    assert str(["--hf-token", secret, "0"]) in next(bench.folder.rglob("node-0.log")).read_text()
    assert listening == {("127.0.0.1", int(bench.starts()[0][2]))}


def test_a_damaged_copy_of_the_script_is_not_timed(cluster):
    bench = Bench(workload=AS_SCRIPT)
    with closed_queue(cluster):
        bench.submit()
        next(bench.folder.glob("scripts/*/*.py")).write_text("")
    assert bench.ended()[0].cause == "lost"
    bench.recovers()


@pytest.mark.slow
def test_the_jobs_variables_win_over_an_images(monkeypatch):
    image = "export A=image OMP_NUM_THREADS=64 LD_LIBRARY_PATH=/image"
    wrap(monkeypatch, "apptainer", f"{image}; {RUNS_THE_COMMAND}")
    Path("a.sif").touch()
    slurm = {"container": {"image": "a.sif"}, "env": {"A": "'a' `b`", "LD_LIBRARY_PATH": "/opt"}}
    workload = {"command": "printenv A OMP_NUM_THREADS LD_LIBRARY_PATH", "device": "cpu"}
    bench = Bench(workload=workload, slurm=slurm)
    bench.submit(local=True)
    assert next(bench.folder.rglob("node-0.log")).read_text() == "'a' `b`\n1\n/image\n"


@pytest.mark.slow
def test_slingshot_is_told_of_forks_unless_the_job_says_otherwise(monkeypatch):
    monkeypatch.setenv("CXI_FORK_SAFE_HP", "0")
    bench = Bench(workload={"command": "printenv CXI_FORK_SAFE CXI_FORK_SAFE_HP", "device": "cpu"})
    bench.submit(local=True)
    assert next(bench.folder.rglob("node-0.log")).read_text() == "1\n0\n"


@pytest.mark.parametrize(
    ("device", "environment", "checked"),
    [
        ("cpu", {"GLOO_SOCKET_IFNAME": "lo"}, True),
        ("cpu", {"NCCL_SOCKET_IFNAME": "lo"}, False),
        ("cuda", {"NCCL_SOCKET_IFNAME": "nothing,l"}, True),
        ("cuda", {"NCCL_SOCKET_IFNAME": "=l"}, False),
        ("cuda", {"NCCL_SOCKET_IFNAME": "^docker,lo"}, False),
    ],
)
def test_the_named_interface_is_checked_too(device, environment, checked):
    found = [way["addresses"] for way in routes("n1", "n1", device, environment)]
    assert found == [["n1"], *([["127.0.0.1"]] if checked else [])]


def test_only_the_jobs_own_first_node_passes(monkeypatch):
    monkeypatch.setattr(reachability, "_PAUSE_S", 0)

    def problem(port, token):
        probe = Probe(LOOPBACK, port, token, ["n1", "n2"], 1)
        probe.run()
        return probe.problem

    with answering("ours", LOOPBACK) as port, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert problem(port, "ours") == ""
        assert (
            problem(port, "else")
            == "n2 cannot reach n1 at 127.0.0.1: another machine answers there"
        )
        assert problem(closed.getsockname()[1], "ours").endswith(": Connection refused")


def test_a_rendezvous_that_cannot_succeed(cluster):
    workload = AS_COMMAND | {"args": ["{master_addr}"]}
    # A name with an empty label fails in the resolver's own checks, so no question leaves the node.
    bench = Bench("wait", workload=workload, grid={"gpus": 4}, slurm={"hostname_suffix": "..fast"})
    bench.submit()
    (run,) = bench.ended()
    assert run.cause == "network"
    assert run.detail.startswith("n2 cannot reach n1 at n1..fast: ")
    (decision,) = bench.resubmit()
    assert not decision.retried
    assert "--set slurm.hostname_suffix=''" in decision.reason
    bench.recovers("slurm.hostname_suffix=''")


@pytest.mark.slow
def test_a_slow_image_import_is_no_hang_and_silence_after_it_is(monkeypatch):
    wrap(monkeypatch, "apptainer", f"sleep 3; {RUNS_THE_COMMAND}")
    Path("a.sif").touch()
    slurm = {"container": {"image": "a.sif"}}
    bench = Bench("wait", slurm=slurm, measure={"hang_timeout": "2s"})
    (run,) = bench.submit(local=True).runs
    assert bench.up()
    assert run.detail.startswith("a rank hung")


def test_pyxis_runs_the_hosts_launcher_and_is_told_whose_variables_win(cluster, monkeypatch):
    """A stand-in for Pyxis, with an image whose own hpcbench would fail."""
    wrap(
        monkeypatch,
        "srun",
        'echo "$@" > arguments; for a; do [[ $a = --container* ]] || kept+=("$a"); done\n'
        'exec $real "${kept[@]}"',
    )
    executable("image/hpcbench/__init__.py", "raise SystemExit('the wrong release')")
    python = executable(
        "image/python", f'PYTHONPATH={Path("image").absolute()} exec {sys.executable} "$@"'
    )
    container = {"image": "registry#pytorch", "runtime": "pyxis"}
    bench = Bench(
        slurm={"container": container, "python": python, "env": {"A": "hidden", "B": "2"}}
    )
    bench.submit()
    bench.has_one_result_per_run()
    arguments = Path("arguments").read_text()
    assert "--container-env=A,B" in arguments.split()
    assert "hidden" not in arguments


def test_a_python_that_the_set_up_provides_and_a_built_in_workload_ignores(cluster):
    executable("module/torch.py", "")
    folder = Path("module").absolute()
    executable("module/python", f'PYTHONPATH={folder} exec {sys.executable} "$@"')
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 16}
    bench = Bench(
        workload={"config": config, "seq_len": 8, "device": "cpu"},
        measure={"warmup_steps": 1, "steps": 3},
        slurm={"setup": f"export PATH={folder}:$PATH"},
    )
    bench.submit()
    wait_for(lambda: bench.states() == ["done"], "the run")
    assert any("set slurm.python to python" in each for each in bench.runs()[0].warnings)


def test_a_script_runs_in_the_python_that_the_set_up_provides(cluster):
    folder = Path("module").absolute()
    executable("module/python", f'echo "$1" >> {folder}/ran; exec {sys.executable} "$@"')
    bench = Bench(workload=AS_SCRIPT, slurm={"setup": f"export PATH={folder}:$PATH"})
    bench.submit()
    wait_for(lambda: bench.states() == ["done"], "the run")
    assert "torchrun.py" in (folder / "ran").read_text()


def test_a_node_that_is_cut_off_from_the_named_interface(fabric, tmp_path):
    workload = AS_COMMAND | {"args": ["{master_addr}"]}
    slurm = {
        "gpus_per_node": 1,
        "shared_paths": ["/"],
        "env": {"GLOO_SOCKET_IFNAME": "ib0"},
        "options": {"nodelist": "n1,n2"},
    }
    bench = Bench("wait", workload=workload, grid={"gpus": 2}, slurm=slurm)
    with fabric.unplugged("n2", "ib0"):
        output = fabric.hpcbench("submit", bench.spec, "--wait", cwd=tmp_path, status=1).stdout
    words = " ".join(output.split())
    assert re.search(r"n2 cannot reach n1 at [\d.]+ \(GLOO_SOCKET_IFNAME\)", words)
    assert "--set slurm.env.GLOO_SOCKET_IFNAME=eth0;" in words
    assert "--set slurm.options.exclude=n2" in words
    assert len(bench.starts()) == 1
