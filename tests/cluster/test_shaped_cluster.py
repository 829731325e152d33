"""`check` and ordinary runs, on nodes with a slow eth0 and a fast ib0."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support.commands import write_spec
from support.fabric import LOGIN, Fabric

ON_IB0 = ["--set", "slurm.env.GLOO_SOCKET_IFNAME=ib0"]
EXCHANGES_GRADIENTS = """
import torch, hpcbench

torch.distributed.init_process_group("gloo")
with hpcbench.Recorder() as recorder:
    while not recorder.done:
        torch.distributed.all_reduce(torch.zeros(100_000))
        recorder.step(1)
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(EXCHANGES_GRADIENTS)
    return write_spec(
        tmp_path,
        workload={"script": "train.py", "device": "cpu"},
        grid={"gpus": 2, "cpus_per_gpu": 1},
        measure={"warmup_steps": 1, "steps": 10},
        slurm={"gpus_per_node": 1, "shared_paths": "/"},
    )


def check(fabric, spec, *flags, status=1):
    return json.loads(fabric.hpcbench("check", spec, "--json", *flags, status=status).stdout)


def test_a_slow_interface_and_a_slow_node_are_named_and_their_remedies_work(fabric, spec):
    with fabric.throttled("eth0", 12.5, ["n2"]):
        found = check(fabric, spec, "--nodes", 3, "--set", "slurm.options.exclude=n4")
    network, node = found["findings"]
    assert (network["check"], node["check"], node["nodes"]) == ("slow-network", "slow-node", ["n2"])
    assert "talk over eth0" in network["message"]
    assert (found["network"]["transport"], found["network"]["interface"]) == ("Socket", "eth0")
    for link in found["links"]:
        mbit = 12.5 if "n2" in link["nodes"] else 50
        assert 0 < link["bytes_per_s"] < 1.15 * mbit * 1e6 / 8
    assert {each["name"] for each in found["collectives"]} == {
        "all-reduce",
        "all-gather",
        "reduce-scatter",
    }

    # Slow enough for the link, and not this machine's load, to set the rate.
    with fabric.throttled("ib0", 100):
        shown = fabric.hpcbench(
            "check", spec, *shlex.split(f"{network['remedy']} {node['remedy']}")
        )
    assert "The network in use: Socket on ib0." in shown.stdout
    assert "Nothing is wrong." in shown.stdout
    assert shown.stdout.startswith("Checking 2 nodes.")
    assert shown.stdout.splitlines()[1] == ""  # nothing is said of a campaign and its runs
    assert " n2 " not in shown.stdout
    assert max(len(line) for line in shown.stdout.splitlines() if "python" not in line) <= 80


def test_a_node_that_the_ranks_cannot_reach(fabric, spec):
    with fabric.unplugged("n3", "ib0"):
        (found,) = check(fabric, spec, "--nodes", 4, *ON_IB0)["findings"]
    assert (found["check"], found["nodes"]) == ("unreachable", ["n3"])
    assert "n3 cannot reach n4 at 10.77.1.4 on ib0" in found["message"]
    assert found["remedy"] == "--set slurm.options.exclude=n3"


def test_a_link_that_drops_large_packets(fabric, spec):
    fabric.shell(LOGIN, "ip link set dev n2-ib0 mtu 600")
    for node in fabric.nodes:  # a bridge lets through what is still to be split into packets
        fabric.shell(node, "ip link set dev ib0 gso_max_segs 1")
    try:
        (found,) = check(fabric, spec, "--nodes", 3, *ON_IB0)["findings"]
    finally:
        fabric.shell(LOGIN, "ip link set dev n2-ib0 mtu 1500")
        for node in fabric.nodes:
            fabric.shell(node, "ip link set dev ib0 gso_max_segs 65535")
    assert (found["check"], found["nodes"]) == ("unreachable", ["n2"])
    assert "MTU" in found["message"]


def test_a_node_that_srun_cannot_reach(fabric, spec):
    fabric.shell("n2", "ip route add blackhole 10.77.0.1")
    try:
        (found,) = check(fabric, spec, "--set", "slurm.options.exclude=n3,n4")["findings"]
    finally:
        fabric.shell("n2", "ip route del blackhole 10.77.0.1")
    assert (found["check"], found["nodes"]) == ("unreachable", ["n2"])
    assert "n1 cannot reach n2 at 10.77.0.2" in found["message"]
    assert found["remedy"] == "--set slurm.options.exclude=n3,n4,n2"


def test_settings_that_no_node_can_follow(fabric, spec):
    flags = ["--set", "slurm.hostname_suffix=x", "--set", "slurm.env.GLOO_SOCKET_IFNAME=ib7"]
    (found,) = check(fabric, spec, *flags)["findings"]
    assert "for the rendezvous: the name does not resolve" in found["message"]
    assert found["remedy"].startswith("--set slurm.hostname_suffix=null --set slurm.env.GLOO")


def test_a_job_that_fails_is_a_finding(fabric, spec):
    (found,) = check(fabric, spec, "--nodes", 1, "--set", "slurm.python=/absent/python")["findings"]
    assert found["check"] == "environment"
    assert "/absent/python" in found["message"]
    assert "9 is over the 4" in fabric.hpcbench("check", spec, "--nodes", 9, status=2).stderr


def test_only_a_built_in_workload_needs_more_than_torch(fabric, spec, tmp_path):
    (lacking := tmp_path / "lacking").mkdir()
    (lacking / "transformers.py").write_text("raise ImportError('there is no transformers')")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{lacking} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    flags = ["--nodes", 1, "--set", f"slurm.python={python}"]
    assert check(fabric, spec, *flags, status=0)["findings"] == []
    (found,) = check(fabric, spec, *flags, "--set", "workload.script=null")["findings"]
    assert found["check"] == "environment"
    assert found["message"].endswith("ImportError: there is no transformers")
    assert found["remedy"].endswith("or remove slurm.python to use hpcbench's own")


def test_the_users_set_up_is_as_written_and_nccl_still_names_its_network(fabric, spec, tmp_path):
    launcher = tmp_path / "launcher"
    launcher.write_text('#!/bin/sh\nprintenv NCCL_DEBUG >> seen\nexec "$@"\n')
    launcher.chmod(0o755)
    setup = "export NCCL_DEBUG=WARN"
    flags = [*ON_IB0, "--set", f"slurm.setup={setup}", "--set", f"slurm.launcher={launcher}"]
    found = check(fabric, spec, *flags, status=None)
    assert found["links"]
    assert Path("seen").read_text().split() == ["INFO", "INFO"]
    (job,) = Path(found["folder"]).glob("runs/*/attempt-1/job.json")
    assert json.loads(job.read_text())["slurm"]["setup"] == [setup]


def test_a_smoke_test_has_a_run_on_two_nodes_which_knows_its_network(fabric, spec, tmp_path):
    shown = fabric.hpcbench("submit", spec, "--smoke", "--wait", "--set", "grid.gpus=1,2,4").stdout
    assert "over sockets on eth0" in " ".join(shown.split())
    paths = sorted(tmp_path.glob("runs/bench/smoke/1/runs/*/attempt-1/result.json"))
    alone, result = (json.loads(path.read_text()) for path in paths)
    assert (alone["observed"].get("network"), result["observed"]["nodes"]) == (None, 2)
    network = result["observed"]["network"]
    assert (network["transport"], network["interface"]) == ("Socket", "eth0")
    assert network["sent_bytes"]["eth0"] > 2 * 3 * 400_000
    (warning,) = (each["message"] for each in result["warnings"] if each["check"] == "slow-network")
    assert "--set slurm.env.GLOO_SOCKET_IFNAME=ib0" in warning


@pytest.mark.fabric
def test_hyperthreads_and_a_modules_python_are_findings(spec, tmp_path):
    (python := tmp_path / "bin" / "python").parent.mkdir()
    python.write_text(f"#!/bin/sh\necho {python}\n")  # asked where its torch is, it names another
    python.chmod(0o755)
    # Only a built-in workload ignores the set-up's Python.
    flags = ["--set", f"slurm.setup=export PATH={python.parent}:$PATH"]
    flags += ["--set", "workload.script=null"]
    with Fabric(nodes=1, cpus="4 Sockets=1 CoresPerSocket=2 ThreadsPerCore=2") as fabric:
        found = check(fabric, spec, *flags, "--set", "grid.cpus_per_gpu=2")["findings"]
    assert {each["check"]: each["remedy"] for each in found} == {
        "binding": "--set slurm.physical_cores=true",
        "environment": "--set slurm.python=python3",
    }
