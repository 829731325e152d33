"""Which of a node's networks carry traffic: the kernel's counters, and what NCCL says.

The node's launcher uses this too, perhaps in an image's Python, so it needs only psutil.
"""

import glob
import ipaddress
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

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
        addresses, speeds = interfaces()
        traffic = {
            name: (sent - self._before[name][0], received - self._before[name][1])
            for name, (sent, received) in _counters().items()
            if name in self._before and name != "lo"
        }
        adapters = rdma_adapters()
        names = ("NCCL_IB_DISABLE", "NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_IB_HCA", "FI_PROVIDER")
        reading = NodeTraffic(
            node=self._environment.get("SLURMD_NODENAME") or socket.gethostname(),
            elapsed_s=round(time.monotonic() - self._began, 3),
            addresses=addresses,
            mbit_per_s=speeds,
            adapters=adapters,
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


def interfaces() -> tuple[dict[str, str], dict[str, int]]:
    """The address and the link speed of each interface that is up and can reach other nodes."""
    addresses: dict[str, str] = {}
    states = {}
    with suppress(OSError):
        states = psutil.net_if_stats()
        for name, entries in psutil.net_if_addrs().items():
            found = [
                ipaddress.ip_address(entry.address)
                for entry in entries
                if entry.family in (socket.AF_INET, socket.AF_INET6)
            ]
            usable = [each for each in found if not (each.is_loopback or each.is_link_local)]
            if usable and name in states and states[name].isup:
                addresses[name] = str(min(usable, key=lambda each: each.version))
    return addresses, {name: states[name].speed for name in addresses}


def ranks_address(
    device: str, addresses: Mapping[str, str], environment: Mapping[str, str]
) -> tuple[str, str, str]:
    """The interface and address at which this node's ranks listen, and the setting that chose it.

    Both are empty if the setting matches no interface.
    """
    variable = "NCCL_SOCKET_IFNAME" if device == "cuda" else "GLOO_SOCKET_IFNAME"
    value = environment.get(variable, "")
    setting = f"{variable}={value}" if value else ""
    if device == "cuda":
        patterns = [value] if value else ["ib", "^docker,lo,virbr", "docker", "lo"]
        known = {**addresses, "lo": "127.0.0.1"}
        found = [name for pattern in patterns for name in known if _nccl_matches(name, pattern)]
        return (found[0], known[found[0]], setting) if found else ("", "", setting)
    if value:
        name = value.partition(",")[0]
        address = "127.0.0.1" if name == "lo" else addresses.get(name, "")
        return name if address else "", address, setting
    address = "127.0.0.1"  # gloo takes the host name's address, and falls back on this
    with suppress(OSError):
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    return next((name for name in addresses if addresses[name] == address), "lo"), address, ""


def _nccl_matches(name: str, pattern: str) -> bool:
    """A list of beginnings of names; of whole names after `=`; of those to avoid after `^`."""
    listed = pattern.removeprefix("^")
    parts = tuple(listed.removeprefix("=").split(","))
    matches = name in parts if listed.startswith("=") else name.startswith(parts)
    return matches != pattern.startswith("^")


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
    counters = {}
    with suppress(OSError):
        for name, each in psutil.net_io_counters(pernic=True).items():
            counters[name] = each.bytes_sent, each.bytes_recv
    for port in SYS_CLASS.glob("infiniband/*/ports/*"):
        for *files, unit in _PORT_COUNTERS:
            with suppress(OSError, ValueError):
                sent, received = (int((port / str(file)).read_text()) * unit for file in files)
                before = counters.get(adapter := port.parents[1].name, (0, 0))
                counters[adapter] = before[0] + sent, before[1] + received
                break
    return counters
