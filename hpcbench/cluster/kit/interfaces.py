"""A node's network interfaces, and the one that gloo or NCCL would take.

The facts come from /proc/net and ioctls, which describe this process's network namespace, as /sys
need not. They matter only between the nodes of a cluster, so on systems other than Linux there are
none.
"""

from __future__ import annotations

import array
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_SIOCGIFCONF, _SIOCGIFFLAGS, _SIOCETHTOOL = 0x8912, 0x8913, 0x8946
_IFF_RUNNING = 0x40
_ETHTOOL_GSET = 1
_ETHTOOL_CMD = struct.Struct("I8xH14xH14x")
"""Of `struct ethtool_cmd`: the command, and the low and high halves of the speed."""
_IFREQ_BYTES = struct.calcsize("16sLLHBBB0L")
"""`struct ifreq`: a name, and a union whose largest member is `struct ifmap`."""
_MOST_ADDRESSES = 4096


def usable_addresses() -> dict[str, str]:
    """An address, IPv4 if possible, of each interface that is up and can reach other nodes."""
    found: dict[str, str] = {}
    for name, address in [*ipv4_addresses(), *_ipv6_addresses()]:
        parsed = ipaddress.ip_address(address)
        is_alias = ":" in name  # such as eth0:1, which has no counters of its own
        if not (parsed.is_loopback or parsed.is_link_local or is_alias) and _is_up(name):
            found.setdefault(name, address)
    return found


def ipv4_addresses() -> list[tuple[str, str]]:
    """Every one, with its interface's name. An interface's primary address comes first."""
    table = array.array("B", bytes(_MOST_ADDRESSES * _IFREQ_BYTES))
    try:
        answer = _ioctl(_SIOCGIFCONF, struct.pack("iP", len(table), table.buffer_info()[0]))
    except OSError:
        return []
    (filled_bytes,) = struct.unpack_from("i", answer)
    found = []
    for offset in range(0, filled_bytes, _IFREQ_BYTES):
        name, address = struct.unpack_from("16s4x4s", table, offset)
        found.append((os.fsdecode(name.partition(b"\0")[0]), socket.inet_ntoa(address)))
    return found


def link_mbit_per_s(name: str) -> int:
    """An interface's link speed; 0 where its driver gives none."""
    command = array.array("B", _ETHTOOL_CMD.pack(_ETHTOOL_GSET, 0, 0))
    try:
        _ioctl(_SIOCETHTOOL, struct.pack("16sP", os.fsencode(name), command.buffer_info()[0]))
    except OSError:
        return 0
    _, low, high = _ETHTOOL_CMD.unpack(command)
    speed: int = high << 16 | low
    return speed if speed < 2**31 else 0  # -1 stands for unknown


def byte_counters() -> dict[str, tuple[int, int]]:
    """The bytes that each interface has sent and received."""
    counters = {}
    for line in _proc_net("dev")[2:]:
        name, _, numbers = line.rpartition(":")
        columns = numbers.split()
        counters[name.strip()] = int(columns[8]), int(columns[0])
    return counters


def interface_variable(device: str) -> str:
    """The variable that chooses an interface for the ranks on this kind of device."""
    return "NCCL_SOCKET_IFNAME" if device == "cuda" else "GLOO_SOCKET_IFNAME"


def is_chosen(name: str, device: str, value: str) -> bool:
    """Whether this value of `interface_variable` allows an interface.

    gloo takes whole names. NCCL takes beginnings of names; whole ones after `=`; and those to avoid
    after `^`.
    """
    if device != "cuda":
        return name in value.split(",")
    listed = value.removeprefix("^")
    parts = tuple(part for part in listed.removeprefix("=").split(",") if part)
    matches = name in parts if listed.startswith("=") else name.startswith(parts)
    return matches != value.startswith("^")


def ranks_address(
    device: str, addresses: Mapping[str, str], environment: Mapping[str, str]
) -> tuple[str, str, str]:
    """The interface and address at which this node's ranks listen, and the setting that chose it.

    Both are empty if the setting matches no interface.
    """
    variable = interface_variable(device)
    value = environment.get(variable, "")
    if device != "cuda" and not value:
        return (*_host_address(addresses), "")
    if device != "cuda":
        preferences = [value.partition(",")[0]]
    elif value:
        preferences = [value]
    else:
        preferences = ["ib", "^docker,lo,virbr", "docker", "lo"]  # NCCL's own order
    setting = f"{variable}={value}" if value else ""
    for preference in preferences:
        for name, address in {**addresses, "lo": "127.0.0.1"}.items():
            if is_chosen(name, device, preference):
                return name, address, setting
    return "", "", setting


def _host_address(addresses: Mapping[str, str]) -> tuple[str, str]:
    """Left to itself, gloo takes the host name's address, and falls back on loopback."""
    address = "127.0.0.1"
    with suppress(OSError):
        address = str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    interface = next((name for name in addresses if addresses[name] == address), "lo")
    return interface, address


def _ipv6_addresses() -> list[tuple[str, str]]:
    found = []
    for line in _proc_net("if_inet6"):
        digits, *_, name = line.split()
        found.append((name, str(ipaddress.IPv6Address(int(digits, 16)))))
    return found


def _is_up(name: str) -> bool:
    try:
        answer = _ioctl(_SIOCGIFFLAGS, os.fsencode(name))
    except OSError:
        return False
    (flags,) = struct.unpack_from("16xH", answer)
    return bool(flags & _IFF_RUNNING)


def _ioctl(request: int, argument: bytes) -> bytes:
    if sys.platform != "linux":
        raise OSError("these requests have other numbers on other systems")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        return fcntl.ioctl(handle, request, argument.ljust(_IFREQ_BYTES, b"\0"))


def _proc_net(table: str) -> list[str]:
    try:
        return os.fsdecode(Path("/proc/net", table).read_bytes()).splitlines()
    except OSError:
        return []
