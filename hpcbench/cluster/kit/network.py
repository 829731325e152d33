"""Which of a node's networks carry traffic: the kernel's counters, and what NCCL says."""

from __future__ import annotations

import glob
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcbench.cluster.kit.interfaces import (
    byte_counters,
    link_mbit_per_s,
    ranks_address,
    usable_addresses,
)
from hpcbench.cluster.kit.topology import host_name

SYS_CLASS = Path("/sys/class")

_NCCL_LOG = "nccl-%h-%p.log"
_LOG_BYTES = 4 * 2**20
_PORT_COUNTERS = (
    ("counters/port_xmit_data", "counters/port_rcv_data", 4),  # in words of 4 bytes
    ("hw_counters/tx_bytes", "hw_counters/rx_bytes", 1),  # EFA
)


@dataclass(frozen=True)
class NcclStatement:
    """What NCCL or RCCL wrote in its log about the network that it chose."""

    transport: str
    device: str | None = None
    provider: str | None = None
    """Libfabric's, such as `cxi`, `efa` or `tcp`."""


@dataclass(frozen=True)
class NodeTraffic:
    """One node's networks, and what they carried during a run."""

    node: str = ""
    elapsed_s: float = 0
    addresses: dict[str, str] = field(default_factory=dict)
    """Of the interfaces that are up."""
    mbit_per_s: dict[str, int] = field(default_factory=dict)
    """Their link speeds; 0 where the driver gives none."""
    adapters: dict[str, str] = field(default_factory=dict)
    """The active RDMA adapters, and their kind: InfiniBand, Slingshot, EFA or Ethernet."""
    traffic: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Bytes sent and received, by interface or adapter."""
    nccl: NcclStatement | None = None
    gloo_interface: str = ""
    """The one that gloo takes, by its rules."""
    settings: dict[str, str] = field(default_factory=dict)
    """The variables that can keep NCCL from RDMA."""


class TrafficMeter:
    """Counts a node's traffic from its creation until `read`.

    `environment` is the ranks', and `output` the file that they print to.
    """

    def __init__(
        self, environment: Mapping[str, str] = os.environ, output: Path = Path("/proc/self/fd/1")
    ) -> None:
        self._environment, self._output = environment, output
        self._began, self._before = time.monotonic(), _counters()

    def read(self) -> dict[str, Any]:
        """A `NodeTraffic` as plain values, to send as JSON."""
        addresses = usable_addresses()
        traffic = {
            name: (sent - self._before[name][0], received - self._before[name][1])
            for name, (sent, received) in _counters().items()
            if name in self._before and name != "lo"
        }
        names = ("NCCL_IB_DISABLE", "NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_IB_HCA", "FI_PROVIDER")
        reading = NodeTraffic(
            node=host_name(),
            elapsed_s=round(time.monotonic() - self._began, 3),
            addresses=addresses,
            mbit_per_s={name: link_mbit_per_s(name) for name in addresses},
            adapters=rdma_adapters(),
            traffic={name: pair for name, pair in traffic.items() if min(pair) > 0},
            nccl=self._statement(),
            gloo_interface=ranks_address("cpu", addresses, self._environment)[0],
            settings={name: self._environment[name] for name in names if name in self._environment},
        )
        return asdict(reading)

    def _statement(self) -> NcclStatement | None:
        logs = [str(self._output)]
        if name := self._environment.get("NCCL_DEBUG_FILE"):
            host = socket.gethostname().partition(".")[0]
            pattern = glob.escape(name.replace("%h", host)).replace("%p", "[0-9]*")
            # The user's own name for the file may also match the files of earlier runs.
            with suppress(OSError):
                logs[:0] = sorted(glob.glob(pattern), key=os.path.getmtime, reverse=True)[:64]  # noqa: PTH207
        for path in map(Path, logs):
            with suppress(OSError):
                if path.is_file():  # not a pipe or a terminal
                    with path.open(errors="replace") as log:
                        if statement := parse_nccl_log(log.read(_LOG_BYTES)):
                            return statement
        return None


def nccl_log_environment(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that make NCCL log its start-up into `folder`; none if the user has set any."""
    if any(name.startswith("NCCL_DEBUG") for name in environment) or "%" in str(folder):
        return {}
    return {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT",
        "NCCL_DEBUG_FILE": str(folder / _NCCL_LOG),
    }


def remove_nccl_logs(folder: Path) -> None:
    """There is one for each rank, and shared file systems have quotas on files."""
    for path in folder.glob(re.sub("%.", "*", _NCCL_LOG)):
        with suppress(OSError):
            path.unlink()


def parse_nccl_log(text: str) -> NcclStatement | None:
    """None if the log does not name a network."""
    if not (transport := re.search(r"CCL INFO Using network (\w[\w .-]{0,40})", text)):
        return None
    name = transport[1].strip()
    # NCCL lists the devices of each transport that it tries, not only of the one that it takes.
    kind = "Socket" if name == "Socket" else "IB" if name.startswith("IB") else "OFI"
    device = re.search(rf"NET/{kind} ?: Using \[0\]([\w.-]+)", text)
    provider = re.search(r"NET/OFI Selected [Pp]rovider is (\w+)", text) if kind == "OFI" else None
    return NcclStatement(name, device[1] if device else None, provider[1] if provider else None)


def rdma_adapters() -> dict[str, str]:
    """The kind of each adapter that has an active port."""
    found = {path.name: "Slingshot" for path in SYS_CLASS.glob("cxi/cxi*")}
    for port in SYS_CLASS.glob("infiniband/*/ports/*"):
        adapter = port.parents[1].name
        with suppress(OSError):
            if "ACTIVE" in (port / "state").read_text():
                is_efa = adapter.startswith(("efa", "rdmap"))
                found[adapter] = "EFA" if is_efa else (port / "link_layer").read_text().strip()
    return dict(sorted(found.items()))


def _counters() -> dict[str, tuple[int, int]]:
    """The bytes that each interface and each RDMA adapter has sent and received."""
    counters = byte_counters()
    for port in SYS_CLASS.glob("infiniband/*/ports/*"):
        for *files, unit in _PORT_COUNTERS:
            with suppress(OSError, ValueError):
                sent, received = (int((port / str(file)).read_text()) * unit for file in files)
                before = counters.get(adapter := port.parents[1].name, (0, 0))
                counters[adapter] = before[0] + sent, before[1] + received
                break
    return counters
