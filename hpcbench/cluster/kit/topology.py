"""Where a process runs: its job and node, the node's cores, and which of them are near a GPU."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

Core = tuple[int, ...]
"""A physical core, as the numbers of its hardware threads."""

_CPUS = Path("/sys/devices/system/cpu")
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def host_name() -> str:
    """This node's name in SLURM, or else the machine's own."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def slurm_job_id() -> str | None:
    """As squeue shows it: `12_3` for an element of an array."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    if array:
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def leaf_switch() -> str | None:
    """The switch above this node, where SLURM knows the network's tree."""
    kinds = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")
    names = os.environ.get("SLURM_TOPOLOGY_ADDR", "").split(".")
    return ".".join(names[: kinds.count("switch")]) or None


def affinity() -> list[int]:
    """The CPUs that this process may use; none where the system does not say."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def cpu_list(text: str) -> list[int]:
    """The numbers in a list such as `0-3,8`."""
    cpus: list[int] = []
    for span in text.strip().split(","):
        first, _, last = span.partition("-")
        cpus += range(int(first), int(last or first) + 1)
    return cpus


def cores_of(cpus: Iterable[int], root: Path = _CPUS) -> list[str]:
    """A name for each core that these CPUs are hardware threads of; none if the system hides it.

    The name is the kernel's list of the core's threads, which `cpu_list` reads.
    """
    try:
        return sorted({_core_name(cpu, root) for cpu in cpus})
    except OSError:
        return []


def machine_cores(root: Path = _CPUS) -> list[Core]:
    """All cores, in SLURM's order: socket by socket. None if the system hides them."""
    threads: dict[tuple[int, str], list[int]] = {}
    for folder in root.glob("cpu[0-9]*/topology"):
        with suppress(OSError, ValueError):  # a CPU that is offline has no topology
            cpu = int(folder.parent.name.removeprefix("cpu"))
            package = int((folder / "physical_package_id").read_text())
            threads.setdefault((package, _core_name(cpu, root)), []).append(cpu)
    cores = sorted((package, tuple(sorted(cpus))) for (package, _), cpus in threads.items())
    return [core for _, core in cores]


def socket_cpus(cpus: Iterable[int], root: Path = _CPUS) -> set[int]:
    """All CPUs of the sockets that these are in; none if the system hides them."""
    found: set[int] = set()
    with suppress(OSError, ValueError):
        for cpu in cpus:
            if cpu not in found:
                found.update(cpu_list((root / f"cpu{cpu}/topology/core_siblings_list").read_text()))
    return found


def cpus_near_gpu(index: int) -> list[int]:
    """The CPUs on this GPU's side of the machine; none if that is not known."""
    import torch

    if index >= torch.cuda.device_count():
        return []
    with suppress(OSError, ValueError):
        folder = pci_folder(index)
        if folder:
            return cpu_list((folder / "local_cpulist").read_text())
    return []


def pci_folder(index: int) -> Path | None:
    """Where the kernel shows one of torch's GPUs."""
    with suppress(OSError, RuntimeError):
        address = _pci_address(index)
        return _PCI_DEVICES / address if address else None
    return None


def _pci_address(index: int) -> str | None:
    """A GPU's name under /sys/bus/pci/devices."""
    import torch

    gpu: Any = torch.cuda.get_device_properties(index)
    if hasattr(gpu, "pci_bus_id"):
        return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    # Older releases of torch do not give it, but the CUDA or HIP runtime that they link to does.
    libraries = ctypes.CDLL(torch._C.__file__)
    address = ctypes.create_string_buffer(32)
    for name in ("cudaDeviceGetPCIBusId", "hipDeviceGetPCIBusId"):
        ask = getattr(libraries, name, None)
        if ask and ask(address, len(address), index) == 0:
            return address.value.decode().lower()
    return None


def _core_name(cpu: int, root: Path) -> str:
    return (root / f"cpu{cpu}/topology/thread_siblings_list").read_text().strip()
