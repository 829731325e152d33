"""What a check's job writes, and what `check` returns."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcbench.files import Record
from hpcbench.findings import Finding
from hpcbench.store.attempt_files import Note
from hpcbench.store.network import Network

RENDEZVOUS = "the rendezvous"
RANKS = "the ranks' address"
LAUNCH = "srun"
"""With the interfaces' names, the routes by which one node tries to reach another."""
NEEDED = (LAUNCH, RENDEZVOUS, RANKS)
"""The routes that a job cannot start without, in the order in which it uses them."""
FASTER_INTERFACE = 1.8
"""An interface is worth changing to if it is this many times as fast."""


class NodeAddresses(Record):
    """How one node can be reached."""

    interfaces: dict[str, str] = {}
    ranks_interface: str = ""
    ranks_address: str = ""
    """Where its ranks listen; empty if `setting` matches no interface."""
    setting: str = ""
    """Such as `GLOO_SOCKET_IFNAME=ib0`."""


class Connection(Record):
    """One node's attempt to reach another."""

    node: str
    peer: str
    route: str
    address: str
    error: str = ""


class Connections(Note):
    """The findings of the job's first step, over plain TCP."""

    FILE = "connections.json"

    nodes: dict[str, NodeAddresses] = {}
    """In the job's order."""
    tried: list[Connection] = []
    bytes_per_s: dict[str, float] = {}
    """One TCP stream's rate on each interface, where the nodes have several."""
    suffixes: dict[str, str] = {}
    """By interface: what to add to the first node's name for its address there."""

    @property
    def blocking(self) -> list[Connection]:
        """The failures that would keep the ranks from starting."""
        return [each for route in NEEDED for each in self.failed(route)]

    def failed(self, route: str) -> list[Connection]:
        return [each for each in self.tried if each.error and each.route == route]

    def works(self, interface: str) -> bool:
        errors = [each.error for each in self.tried if each.route == interface]
        return bool(errors) and not any(errors)


class RankFacts(Record):
    """What one rank found about itself."""

    rank: int
    node: str
    python: str
    python_version: str
    torch: str
    import_error: str = ""
    """Why its Python cannot import the built-in workload, if the spec has one."""
    device: str
    cpus: list[int]
    cores: list[int]
    """The physical cores of those CPUs, each by its first CPU."""
    node_cores: int
    """The physical cores that the whole node has."""
    cpus_near_gpu: list[int] | None
    flops_per_s: float
    """Of a matrix product: in fp16 on a GPU, and in fp32 on one CPU core."""


class Link(Record):
    """Two nodes' bandwidth through the ranks' own backend, with all their ranks sending."""

    nodes: tuple[str, str]
    bytes_per_s: float
    """In the slower direction, which is from the first node to the second."""
    reverse_bytes_per_s: float
    crosses_switches: bool | None = None
    """By SLURM's topology plug-in; None without one."""


class Collective(Record):
    """One collective at one size. Size and bus bandwidth are as nccl-tests defines them."""

    name: str
    ranks: int
    bytes: int
    time_s: float
    bus_bytes_per_s: float
    node_bus_bytes_per_s: float | None = None
    """Among the first node's ranks alone, for the largest all-reduce over several nodes."""


class RankMeasurements(Note):
    """What `rank_program.py` writes."""

    FILE = "ranks.json"

    ranks: list[RankFacts] = []
    links: list[Link] = []
    collectives: list[Collective] = []


@dataclass(frozen=True)
class Checkup:
    """The outcome of `check`. What a failed job did not get to is empty."""

    folder: Path
    findings: list[Finding]
    ranks: list[RankFacts] = field(repr=False)
    links: list[Link] = field(repr=False)
    collectives: list[Collective] = field(repr=False)
    interfaces: dict[str, float] = field(repr=False)
    network: Network | None = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        lists = ("links", "collectives", "ranks")
        return {
            "findings": [asdict(each) for each in self.findings],
            **{key: [each.model_dump(mode="json") for each in getattr(self, key)] for key in lists},
            "interfaces": [{"name": k, "bytes_per_s": v} for k, v in self.interfaces.items()],
            "network": self.network.model_dump(mode="json") if self.network else None,
            "folder": str(self.folder),
        }
