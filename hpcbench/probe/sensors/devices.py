"""Which device a rank really computes on, found without importing torch or waking a GPU."""

from __future__ import annotations

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hpcbench.cluster.kit.topology import pci_folder
from hpcbench.probe.sensors.gpu_use import Amdgpu, Monitor, Nvml
from hpcbench.probe.timeline import Clock, CudaClock, MpsClock

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Device:
    """A rank's device. ROCm builds of torch call theirs cuda too."""

    kind: str
    index: int = 0

    @property
    def name(self) -> str:
        if self.kind == "cuda":
            return str(sys.modules["torch"].cuda.get_device_name(self.index))
        return "Apple GPU" if self.kind == "mps" else cpu_name()

    @property
    def uuid(self) -> str | None:
        """A CUDA device's name in NVML. Older releases of torch do not give it."""
        uuid = getattr(sys.modules["torch"].cuda.get_device_properties(self.index), "uuid", None)
        return None if uuid is None else f"GPU-{uuid}"

    @property
    def identity(self) -> str | None:
        """Equal for two ranks of one node exactly if they share a GPU."""
        if self.kind != "cuda":
            return None if self.kind == "cpu" else self.kind
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        chosen = visible[self.index] if self.index < len(visible) else ""
        if chosen.startswith("MIG-"):
            return chosen
        if self.uuid is None:
            # SLURM's cgroups can show each task another GPU as number 0, so numbers prove nothing.
            return None
        # Some AMD cards all report one UUID, so the place on the bus is added.
        properties = sys.modules["torch"].cuda.get_device_properties(self.index)
        parts = (getattr(properties, f"pci_{part}_id", 0) for part in ("domain", "bus", "device"))
        return "{}@{:04x}:{:02x}:{:02x}".format(self.uuid, *parts)

    def clock(self) -> Clock:
        """Wait for the device's work so far, and return the clock to time it with."""
        if self.kind == "cuda":
            return CudaClock(self.index)
        clock = MpsClock() if self.kind == "mps" else Clock()
        clock.now()
        return clock

    def monitor(self) -> Monitor | None:
        """Start to sample a GPU's energy and utilisation, if the GPU can be identified."""
        if self.kind != "cuda":
            return None
        if sys.modules["torch"].version.hip:
            folder = pci_folder(self.index)
            return Monitor(Amdgpu(folder)) if folder else None
        return Monitor(Nvml(self.uuid)) if self.uuid else None

    def reserved_bytes(self) -> int:
        """What torch's caching allocator holds. While that grows, steps are slower."""
        return int(self.kind == "cuda" and sys.modules["torch"].cuda.memory_reserved(self.index))


def find_device(model: torch.nn.Module | None = None) -> Device | None:
    """The device that holds the model, or else most of torch's memory. None without torch."""
    if "torch" not in sys.modules:
        return None
    import torch

    if model is not None:
        for parameter in model.parameters():
            if parameter.device.type not in ("cpu", "meta"):
                return Device(parameter.device.type, parameter.device.index or 0)
        # FSDP and DeepSpeed can park weights on the host between steps.
        if not is_sharded(model):
            return Device("cpu")
    if torch.cuda.is_initialized():
        used = [torch.cuda.max_memory_reserved(i) for i in range(torch.cuda.device_count())]
        if any(used):
            return Device("cuda", used.index(max(used)))
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return Device("mps")
    return Device("cpu")


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a rank holds only a part of the weights: FSDP 1 or 2, or DeepSpeed's ZeRO-3."""
    marks = ("placements", "_fsdp_flattened", "_is_flat_param", "ds_id")
    return any(hasattr(parameter, mark) for parameter in model.parameters() for mark in marks)


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()
