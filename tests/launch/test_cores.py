"""Ranks get the cores that were asked for."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.cluster.kit import topology
from hpcbench.cluster.kit.topology import machine_cores
from hpcbench.errors import HpcbenchError
from hpcbench.launch import cores
from hpcbench.launch.cores import busy_cpus, one_thread_a_core, own_cores, share_cores
from hpcbench.store.attempt_files import WARNINGS, launch_warnings
from support.campaigns import Bench
from support.cluster import Cluster

needs_two_cores = pytest.mark.skipif(len(machine_cores()) < 2, reason="needs two cores")
SHOW = "import os; print(sorted(os.sched_getaffinity(0)))"
SHOWS_CPUS = {"command": [sys.executable, "-S", "-c", SHOW], "device": "cpu"}
HYPERTHREADED = [(core, core + 4) for core in range(4)]


def cpus(bench):
    return [json.loads(log.read_text()) for log in sorted(bench.folder.rglob("node-0.log"))]


@needs_two_cores
def test_a_cpu_that_works_is_busy():
    cpu = max(os.sched_getaffinity(0))
    spin = f"import os; os.sched_setaffinity(0, [{cpu}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-S", "-c", spin], stdout=subprocess.PIPE) as worker:
        try:
            worker.stdout.readline()
            assert cpu in busy_cpus()
        finally:
            worker.kill()


@pytest.mark.parametrize(
    ("allowed", "granted", "count", "expected"),
    [
        (range(8), None, 3, [0, 1, 2]),
        (range(8), [2, 3], 2, [2, 3]),
        ([1, 2, 5, 6], [0, 1], 2, [1, 2]),
        ([1, 5], [1], 1, [1]),
        ([1, 5], [1], 2, [1, 5]),
    ],
)
def test_a_second_thread_is_the_last_resort(allowed, granted, count, expected):
    granted = granted and {"cores": granted, "of": 4, "threads_per_core": 2}
    assert one_thread_a_core(own_cores(HYPERTHREADED, allowed, granted), count) == expected


def test_ranks_get_cores_near_their_gpus_where_the_job_has_any():
    near = [{4, 5, 6, 7}, {0, 1, 2, 3}]
    assert share_cores(list(range(8)), near, 2) == [[4, 5], [0, 1]]
    assert share_cores([0, 1, 2, 3], near, 2) == [[2, 3], [0, 1]]


def test_ranks_that_are_far_from_their_gpus_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "affinity", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(cores, "cpus_near_gpu", [[4, 5, 6, 7], [0, 1, 2, 3]].__getitem__)
    monkeypatch.setattr(cores, "socket_cpus", set)
    assert cores.cores_by_rank(2, 2, "cpu") == ([[0, 1], [2, 3]], None)
    shares, warning = cores.cores_by_rank(2, 2, "cuda")
    assert shares == [[2, 3], [0, 1]]
    assert warning.message.endswith("near the GPUs of local ranks 0")
    cores.add_warning(tmp_path / WARNINGS, warning)
    assert launch_warnings(tmp_path) == [warning]


def bind_on(monkeypatch, allowed, domains, width, count, per_socket=64):
    """Bind on a node whose GPUs are beside these domains, each of `width` two-thread cores."""

    def near(rank):
        first = domains[rank] * width
        return [core + thread for core in range(first, first + width) for thread in (0, 1000)]

    def socket(cpus):
        first = min(cpus) // per_socket * per_socket
        return set(range(first, first + per_socket))

    monkeypatch.setattr(cores, "affinity", lambda: list(allowed))
    monkeypatch.setattr(cores, "cpus_near_gpu", near)
    monkeypatch.setattr(cores, "cores_of", lambda cpus: {cpu % 1000 for cpu in cpus})
    monkeypatch.setattr(cores, "socket_cpus", socket)
    return cores.cores_by_rank(len(domains), count, "cuda")


@pytest.mark.parametrize("count", [6, 8, 12])
def test_more_cores_than_a_gpus_domain_has_come_from_its_socket_unwarned(monkeypatch, count):
    domains = (3, 1, 7, 5)  # JUWELS Booster
    shares, warning = bind_on(monkeypatch, range(48), domains, 6, count, per_socket=24)
    assert warning is None
    for domain, share in zip(domains, shares, strict=True):
        assert len(share) == count
        assert sum(cpu // 6 == domain for cpu in share) == 6
        assert {cpu // 24 for cpu in share} == {domain // 4}


def test_only_a_job_on_part_of_a_node_is_told_to_take_all_of_it(monkeypatch):
    domains = (3, 3, 1, 1, 0, 0, 2, 2)  # LUMI-G
    usable = [core for core in range(64) if core % 8]
    assert bind_on(monkeypatch, usable, domains, 16, 7)[1] is None
    _, warning = bind_on(monkeypatch, usable[:32], domains, 16, 4)
    assert warning.message.endswith("local ranks 0, 1, 7")


def test_ranks_are_not_pinned_by_a_guess(monkeypatch):
    monkeypatch.setattr(cores, "affinity", lambda: list(range(8)))
    monkeypatch.setattr(cores, "cpus_near_gpu", lambda rank: [])
    shares, warning = cores.cores_by_rank(2, 2, "cuda")
    assert shares == [[0, 1, 2, 3]] * 2
    assert warning.check == "gpu-locality"


@pytest.mark.slow
@pytest.mark.parametrize("function", ["cudaDeviceGetPCIBusId", "hipDeviceGetPCIBusId", "neither"])
def test_the_runtime_gives_the_pci_address_that_torch_lacks(tmp_path, monkeypatch, function):
    import torch

    def answer(address, size, index):
        address.value = f"0000:C{index}:00.0".encode()
        return 0

    (tmp_path / "0000:c1:00.0").mkdir()
    (tmp_path / "0000:c1:00.0" / "local_cpulist").write_text("48-50\n")
    monkeypatch.setattr(topology, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: object())
    monkeypatch.setattr(topology.ctypes, "CDLL", lambda path: SimpleNamespace(**{function: answer}))
    assert topology.cpus_near_gpu(1) == ([] if function == "neither" else [48, 49, 50])


@given(
    st.sets(st.integers(0, 15), min_size=1),
    st.lists(st.sets(st.integers(0, 15)), min_size=1, max_size=4),
    st.integers(1, 4),
)
def test_no_rank_is_left_without_cores_or_shares_them_needlessly(allowed, near, count):
    shares = share_cores(sorted(allowed), near, count)
    taken = [cpu for share in shares for cpu in share]
    assert all(shares) and set(taken) <= allowed
    if len(allowed) >= count * len(near):
        assert len(set(taken)) == len(taken) == count * len(near)


@needs_two_cores
def test_without_a_task_plug_in(cluster):
    bench = Bench(workload=SHOWS_CPUS, grid={"cpus_per_gpu": [1, 2]})
    bench.submit()
    assert [run.warnings for run in bench.ended()] == [(), ()]
    assert [len(each) for each in cpus(bench)] == [1, 2]


@needs_two_cores
@pytest.mark.slurm
@pytest.mark.slow
def test_with_hyperthreads():
    one_core = "2 Sockets=1 CoresPerSocket=1 ThreadsPerCore=2"
    binding = {"TaskPlugin": "task/affinity"} if os.cpu_count() == 2 else {}
    with Cluster(nodes=1, cpus=one_core, accounting=False, settings=binding):
        bench = Bench(workload=SHOWS_CPUS, grid={"cpus_per_gpu": [1, 2]})
        bench.submit()
        one, two = bench.ended()
        physical = Bench(workload=SHOWS_CPUS, slurm={"physical_cores": True}, out="runs/physical")
        physical.submit()
        assert physical.ended()[0].warnings == ()
        assert [len(each) for each in cpus(physical)] == [1]
        with pytest.raises(HpcbenchError, match=r"(?i)cpu|core|configuration"):
            physical.submit("grid.cpus_per_gpu=2")
    assert [len(each) for each in cpus(bench)] == [1, 2]
    assert one.warnings == ()
    assert "hyperthreads of 1 physical core" in two.warnings[0]


@needs_two_cores
@pytest.mark.slow
def test_each_rank_is_bound_and_torchrun_takes_further_arguments():
    Path("train.py").write_text(
        "import os, pathlib\n"
        "facts = [os.environ['ROLE_NAME'], *os.sched_getaffinity(0)]\n"
        "pathlib.Path('rank-' + os.environ['RANK']).write_text(' '.join(map(str, facts)))\n"
    )
    workload = {"script": "train.py", "timing": "wall", "device": "cpu"}
    slurm = {"bind": "gpu", "torchrun_args": "--role=learner"}
    Bench(workload=workload, grid={"gpus": 2}, slurm=slurm).submit(local=True)
    (role, first), (_, second) = (Path(f"rank-{rank}").read_text().split() for rank in (0, 1))
    assert role == "learner"
    assert first != second
    assert {int(first), int(second)} <= os.sched_getaffinity(0)


def test_a_step_on_a_whole_node_gets_the_jobs_memory(cluster):
    bench = Bench(slurm={"options": {"exclusive": True}})
    (run,) = bench.submit().runs
    bench.ended()
    granted = cluster.run("sacct", "-nP", "-j", f"{run.job_id}.0", "-o", "AllocTRES")
    assert "mem=16000M" in granted
    (started,) = bench.folder.rglob("started.json")
    assert json.loads(started.read_text())["memory_mb"] == 16_000
