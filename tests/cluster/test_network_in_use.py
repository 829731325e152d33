"""The network probe's reasoning. NCCL's lines and InfiniBand's files are text here: no GPU ran."""

import os
import socket
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

from hpcbench.cluster.kit import network
from hpcbench.cluster.kit.network import (
    NcclStatement,
    NodeTraffic,
    TrafficMeter,
    nccl_log_environment,
    parse_nccl_log,
    remove_nccl_logs,
)
from hpcbench.launch.results.network_use import assess_network
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand

GB = 10**9
USE_IB0 = "--set slurm.env.GLOO_SOCKET_IFNAME=ib0 --set slurm.env.NCCL_SOCKET_IFNAME=ib0"
MLX = {"mlx5_0": "InfiniBand"}
SOCKETS = NcclStatement("Socket", "eth0")


def nccl_log(*lines):
    return "".join(f"gpu07:4101:4111 [1] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [
                "NET/IB : No device found.",
                "NET/Socket : Using [0]eth0:10.0.0.7<0> [1]ib0:10.1.0.7<0>",
                "Using network Socket",
            ],
            SOCKETS,
        ),
        (
            ["NET/IB : Using [0]mlx5_2:1/IB [RO]; OOB ib0:10.1.0.7<0>", "Using network IB"],
            NcclStatement("IB", "mlx5_2"),
        ),
        (
            ["NET/IB : Using [0]mlx5_6:1/RoCE", "Using network IBext_v8"],
            NcclStatement("IBext_v8", "mlx5_6"),
        ),
        (
            ["NET/OFI Selected Provider is cxi (found 4 nics)", "Using network AWS Libfabric"],
            NcclStatement("AWS Libfabric", None, "cxi"),
        ),
        (
            ["NET/OFI Selected provider is tcp;ofi_rxm", "Using network Libfabric"],
            NcclStatement("Libfabric", None, "tcp"),
        ),
        (["Bootstrap : Using eth0:10.0.0.7<0>"], None),
    ],
)
def test_nccl_lines_from_text(lines, expected):
    assert parse_nccl_log(nccl_log(*lines)) == expected


@pytest.mark.parametrize("name", ["NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS"])
def test_the_users_own_nccl_logging_is_left_alone(tmp_path, name):
    assert nccl_log_environment(tmp_path, {name: "WARN"}) == {}


def test_the_meter_finds_nccls_text_in_its_file_or_in_the_output(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    environment = nccl_log_environment(folder, {"NCCL_SOCKET_IFNAME": "eth0"})
    host = socket.gethostname().partition(".")[0]
    (folder / f"nccl-{host}-{os.getpid()}.log").write_text(nccl_log("Using network IB"))
    (folder / "nccl-another-node-1.log").write_text(nccl_log("Using network Socket"))
    assert TrafficMeter(environment).read()["nccl"]["transport"] == "IB"
    remove_nccl_logs(folder)
    assert not list(folder.iterdir())

    (output := folder / "node-0.log").write_bytes(
        b"\xff" + nccl_log("Using network Socket").encode()
    )
    assert TrafficMeter({"NCCL_DEBUG": "INFO"}, output).read()["nccl"]["transport"] == "Socket"


def test_a_rank_finds_nccls_text_in_its_own_output(tmp_path):
    code = f"from {network.__name__} import *; print(TrafficMeter().read()['nccl']['transport'])"
    (output := tmp_path / "node-0.log").write_text(nccl_log("Using network IB"))
    with output.open("a") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert output.read_text().endswith("\nIB\n")


def test_adapters_and_their_counters_from_files_laid_out_like_sysfs(tmp_path, monkeypatch):
    def write(adapter, state, layer, words):
        port = tmp_path / "infiniband" / adapter / "ports" / "1"
        (port / "counters").mkdir(parents=True, exist_ok=True)
        texts = {"state": state, "link_layer": layer}
        texts |= {f"counters/port_{way}_data": words for way in ("xmit", "rcv")}
        for name, text in texts.items():
            (port / name).write_text(f"{text}\n")

    monkeypatch.setattr(network, "SYS_CLASS", tmp_path)
    (tmp_path / "cxi" / "cxi0").mkdir(parents=True)
    write("mlx5_0", "4: ACTIVE", "InfiniBand", 10)
    write("mlx5_1", "1: DOWN", "InfiniBand", "N/A (no PMA)")
    meter = TrafficMeter({})
    write("mlx5_0", "4: ACTIVE", "InfiniBand", 35)
    reading = meter.read()
    assert reading["adapters"] == {"cxi0": "Slingshot", "mlx5_0": "InfiniBand"}
    assert reading["traffic"]["mlx5_0"] == (100, 100)


def assess(
    device="cpu",
    interfaces=("eth0", "ib0"),
    allreduce=None,
    slurm=None,
    n2=(),
    inside=None,
    **reading,
):
    """Two nodes with the same reading, but for what is special about `n2`."""
    spec = Spec.model_validate({"grid": {"gpus": 8}, "slurm": slurm or {}})
    (job,) = make_jobs(spec, expand(spec), device)
    readings = [
        NodeTraffic(
            node=f"n{node}",
            elapsed_s=60,
            addresses={name: f"10.{n}.0.{node}" for n, name in enumerate(interfaces)}
            | {"docker0": "172.17.0.1"},
            **reading,
        )
        for node in (1, 2)
    ]
    readings[1] = replace(readings[1], **dict(n2))
    found, warnings = assess_network(job, [None, *map(asdict, readings)], allreduce, inside)
    assert [each.check for each in warnings] == ["slow-network"] * bool(found.problem)
    return found, "".join(each.message for each in warnings)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"traffic": {"eth0": (GB, GB)}}, USE_IB0),
        ({"traffic": {"eth0": (GB, GB)}, "interfaces": ["eth0", "hsn0"]}, "IFNAME=hsn0"),
        (
            {
                "traffic": {"eno1": (GB, GB)},
                "interfaces": ["eno1", "ens5"],
                "mbit_per_s": {"eno1": 1000, "ens5": 25000},
            },
            "IFNAME=ens5",
        ),
        ({"nccl": SOCKETS, "adapters": MLX}, "libibverbs"),
        (
            {"traffic": {"ib0": (GB, GB), "mlx5_0": (GB, GB)}, "adapters": MLX, "device": "cuda"},
            "libibverbs",
        ),
        (
            {"nccl": SOCKETS, "adapters": MLX, "settings": {"NCCL_IB_DISABLE": "1"}},
            "NCCL_IB_DISABLE=0",
        ),
        ({"nccl": NcclStatement("Socket", "hsn0"), "interfaces": ["hsn0"]}, "aws-ofi-nccl"),
        (
            {
                "nccl": NcclStatement("Libfabric", None, "tcp"),
                "adapters": {"cxi0": "Slingshot"},
                "settings": {"FI_PROVIDER": "tcp"},
            },
            "unset FI_PROVIDER",
        ),
        (
            {
                "nccl": SOCKETS,
                "adapters": MLX,
                "settings": {"NCCL_NET": "Socket"},
                "slurm": {"env": {"NCCL_NET": "Socket"}},
            },
            "--set slurm.env.NCCL_NET=null",
        ),
        (
            {
                "nccl": NcclStatement("IB", "mlx5_0"),
                "adapters": MLX,
                "interfaces": ["eth0"],
                "n2": {"nccl": SOCKETS, "adapters": {}},
            },
            "--set slurm.options.exclude=n2",
        ),
        (
            {"traffic": {"eth0": (GB, GB)}, "n2": {"addresses": {"eth0": "10.0.0.2"}}},
            f"--set slurm.options.exclude=n2 {USE_IB0}",
        ),
        ({"nccl": SOCKETS, "adapters": MLX, "n2": {"adapters": {"mlx5_2": "InfiniBand"}}}, "verbs"),
        ({"gloo_interface": "eth0", "allreduce": (1e6, 100)}, USE_IB0),
    ],
)
def test_sockets_beside_a_faster_network(given, remedy):
    found, warning = assess(**given)
    assert found.transport == "Socket"
    assert remedy in found.remedy
    assert warning.startswith(found.problem) and warning.endswith(found.remedy)


@pytest.mark.parametrize(
    ("given", "transport", "interface"),
    [
        ({"traffic": {"ib0": (GB, GB), "mlx5_0": (GB, GB)}, "adapters": MLX}, "Socket", "ib0"),
        ({"traffic": {"eth0": (GB, GB)}, "interfaces": ["eth0"]}, "Socket", "eth0"),
        (
            {"nccl": SOCKETS, "interfaces": ["eth0"], "adapters": {"irdma0": "Ethernet"}},
            "Socket",
            "eth0",
        ),
        (
            {"traffic": {"eth0": (GB, GB)}, "mbit_per_s": {"eth0": 100_000, "ib0": 40_000}},
            "Socket",
            "eth0",
        ),
        # Another job's traffic, or the file system's, does not count against NCCL's own word.
        ({"nccl": NcclStatement("IB", "mlx5_0"), "traffic": {"eth0": (GB, GB)}}, "IB", "mlx5_0"),
        (
            {
                "traffic": {"eth0": (GB, GB), "mlx5_0": (9 * GB, 9 * GB)},
                "adapters": MLX,
                "device": "cuda",
            },
            "RDMA",
            "mlx5_0",
        ),
        # Slingshot's RDMA has no counters. Data is read, or a monitor chats, over Ethernet.
        ({"traffic": {"eth0": (GB // 50, GB)}, "device": "cuda"}, None, None),
        ({"traffic": {"eth0": (500_000, 500_000)}, "device": "cuda"}, None, None),
        # Less than one exchange of the gradients is not the ranks' traffic.
        (
            {"traffic": {"eth0": (GB // 4,) * 2}, "device": "cuda", "allreduce": (GB, GB)},
            None,
            None,
        ),
        # A neighbour keeps Ethernet busier than the ranks keep their interface.
        (
            {"traffic": {"eth0": (9 * GB, 9 * GB), "ib0": (GB, GB)}, "gloo_interface": "ib0"},
            "Socket",
            "ib0",
        ),
        ({"gloo_interface": "eth0"}, "Socket", "eth0"),  # they exchange next to nothing
        ({"gloo_interface": "docker0", "allreduce": (1e6, 100)}, "Socket", "lo"),
    ],
)
def test_no_warning_where_nothing_faster_was_left_unused(given, transport, interface):
    found, warning = assess(**given)
    assert (found.transport, found.interface, warning) == (transport, interface, "")
    assert bool(found.reason) == (transport is None)


@pytest.mark.parametrize(
    ("device", "bytes_per_s", "message_bytes", "slow"),
    [
        ("cuda", 5 * GB, GB / 2, True),
        ("cuda", 70 * GB, 50 * GB, False),
        ("cuda", 5 * GB, GB / 1000, False),  # a small message shows latency
        ("cpu", GB, GB, False),
        ("cpu", GB / 10, GB, True),
    ],
)
def test_bandwidth_far_below_the_sites(device, bytes_per_s, message_bytes, slow):
    site = {"interconnect_gbit_per_s": 800}
    _, warning = assess(device, slurm=site, allreduce=(bytes_per_s, message_bytes))
    assert ("the site's network has 100 GB/s a node" in warning) == slow


@pytest.mark.parametrize(
    ("across", "inside", "slow"),
    [(15, 15, False), (15, None, False), (4, 5, False), (15, 230, True), (2, 15, True)],
)
def test_a_node_without_nvlink_is_no_slow_network(across, inside, slow):
    site = {"interconnect_gbit_per_s": 800}
    found, _ = assess(
        "cuda", slurm=site, allreduce=(across * GB, GB), inside=inside and inside * GB
    )
    assert bool(found.problem) == slow


@pytest.mark.parametrize(
    ("choice", "is_blamed"),
    [
        *((right, False) for right in ("mlx5", "=mlx5_0:1,mlx5_1:1", "^mlx5_1", "^=mlx5")),
        *((wrong, True) for wrong in ("mlx4", "=mlx5", "^mlx5", "mlx5_2:1,")),
    ],
)
def test_nccl_ib_hca_is_blamed_only_if_it_leaves_no_adapter(choice, is_blamed):
    found, _ = assess(nccl=SOCKETS, adapters=MLX, settings={"NCCL_IB_HCA": choice})
    assert ("NCCL_IB_HCA" in found.problem) == is_blamed
    assert ("libibverbs" in found.remedy) != is_blamed


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"nccl": SOCKETS}, "libibverbs"),
        ({"nccl": SOCKETS, "settings": {"NCCL_IB_DISABLE": "1"}}, "NCCL_IB_DISABLE=0"),
        ({"nccl": NcclStatement("IB", "mlx5_0")}, None),
        ({"nccl": SOCKETS, "mbit_per_s": {"eth0": 25_000}}, None),
        ({"traffic": {"eth0": (GB, GB)}}, None),  # gloo has only sockets
    ],
)
def test_sockets_on_a_roce_cluster(given, remedy):
    roce = {"adapters": {"mlx5_0": "Ethernet"}, "mbit_per_s": {"eth0": 400_000}}
    found, warning = assess(interfaces=["eth0"], **roce | given)
    assert ("RoCE (mlx5_0)" in warning and remedy in found.remedy) if remedy else not warning
