"""The kit's readers against psutil, its TCP probe on loopback, and its collectives on two ranks."""

import ipaddress
import json
import os
import socket
import sys

import psutil
import pytest

from hpcbench.cluster.kit import interfaces, topology
from hpcbench.cluster.kit.reachability import Outcome, Route, answering, try_connection
from support.ranks import torchrun

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own tables")
LOOPBACK = [Route(addresses=["127.0.0.1"], variable="", others={})]

TIMES_COLLECTIVES = """
import json, torch, torch.distributed as dist
from hpcbench.cluster.kit.collectives import PASSES, allocate

dist.init_process_group("gloo")
alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
ticks, seconds = [], []
for name in PASSES:
    for size, group in ((1, None), (2**16, None), (2**16, alone)):
        seconds.append(allocate(name, size, "cpu", group).time(2, 3, lambda: ticks.append(name)))
too_large = allocate("all-reduce", 2**60, "cpu")
if dist.get_rank() == 0:
    print(json.dumps([seconds, len(ticks), too_large]))
dist.destroy_process_group()
"""


@on_linux
def test_interfaces_are_read_as_psutil_reads_them():
    entries = [(name, each) for name, found in psutil.net_if_addrs().items() for each in found]
    ipv4 = [(name, each.address) for name, each in entries if each.family == socket.AF_INET]
    assert sorted(interfaces.ipv4_addresses()) == sorted(ipv4)

    states = psutil.net_if_stats()
    usable = set()
    for name, each in entries:
        if each.family in (socket.AF_INET, socket.AF_INET6) and name in states:
            address = ipaddress.ip_address(each.address)
            if states[name].isup and not (address.is_loopback or address.is_link_local):
                usable.add(name)
    assert set(interfaces.usable_addresses()) == usable
    for name, state in states.items():
        assert interfaces.link_mbit_per_s(name) == state.speed

    before = psutil.net_io_counters(pernic=True)
    counters = interfaces.byte_counters()
    after = psutil.net_io_counters(pernic=True)
    assert counters.keys() == before.keys()
    for name, (sent, received) in counters.items():
        assert before[name].bytes_sent <= sent <= after[name].bytes_sent
        assert before[name].bytes_recv <= received <= after[name].bytes_recv


def test_each_node_has_its_own_interfaces_though_all_see_one_sys(fabric):
    code = (
        f"from {interfaces.__name__} import *; import json; "
        "print(json.dumps([usable_addresses(), link_mbit_per_s('ib0'), sorted(byte_counters())]))"
    )
    addresses, speed, counted = json.loads(fabric.shell("n2", f'{sys.executable} -c "{code}"'))
    assert addresses == {"eth0": "10.77.0.2", "ib0": "10.77.1.2"}
    assert speed == 10_000  # what a veth says of itself
    assert {"eth0", "ib0"} <= set(counted)


def test_another_system_has_no_addresses(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert (interfaces.usable_addresses(), interfaces.link_mbit_per_s("en0")) == ({}, 0)


def test_a_connection_is_greeted_tried_with_large_packets_or_timed():
    with answering("ours", LOOPBACK) as port:
        assert try_connection("127.0.0.1", port, "ours") == Outcome()
        for seconds in (0, 0.01):
            outcome = try_connection("127.0.0.1", port, "ours", seconds)
            assert (outcome.error, outcome.bytes_per_s > 0) == ("", True)
        stranger = try_connection("127.0.0.1", port, "ours/n2", 0.01)
        assert stranger == Outcome("another machine answers there")


def test_cores_are_read_socket_by_socket_and_named_by_their_threads(tmp_path):
    for cpu in range(8):
        folder = tmp_path / f"cpu{cpu}" / "topology"
        folder.mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    cores = topology.machine_cores(tmp_path)
    assert cores == [(0, 4), (2, 6), (1, 5), (3, 7)]
    named = topology.cores_of(range(8), tmp_path)
    assert [tuple(topology.cpu_list(name)) for name in named] == sorted(cores)
    assert topology.cores_of([0, 4, 5], tmp_path) == ["0,4", "1,5"]
    assert topology.cores_of([0, 8], tmp_path) == []
    assert topology.cpu_list("0-2,8,10-11\n") == [0, 1, 2, 8, 10, 11]


@on_linux
def test_this_machines_cores():
    assert topology.affinity() == sorted(os.sched_getaffinity(0))
    assert len(topology.machine_cores()) in (0, psutil.cpu_count(logical=False))


@pytest.mark.slow
def test_collectives_are_timed_after_a_warm_up_and_one_without_room_is_none(tmp_path):
    (tmp_path / "program.py").write_text(TIMES_COLLECTIVES)
    printed = torchrun(2, tmp_path / "program.py", fresh=True).stdout
    seconds, ticks, too_large = json.loads(printed.splitlines()[-1])
    assert len(seconds) == 9 and min(seconds) > 0
    assert (ticks, too_large) == (9 * (1 + 3), None)


@pytest.mark.slow
def test_bus_bandwidth_is_that_of_nccl_tests():
    from hpcbench.cluster.kit.collectives import bus_bandwidth

    assert bus_bandwidth("all-reduce", 1000, 4, 0.5) == 3000
    assert bus_bandwidth("all-gather", 1000, 4, 0.5) == 1500
    assert bus_bandwidth("reduce-scatter", 1000, 4, 0.5) == 1500
