"""What a result records of the network between its nodes."""

from hpcbench.files import Record

SOCKETS = "Socket"
"""The transport that is TCP through the kernel, by NCCL's name for it."""
RDMA = "RDMA"
"""The transport when InfiniBand's counters moved, and NCCL named none."""


class Network(Record):
    """The network that carried a run's traffic."""

    transport: str | None = None
    """As NCCL or RCCL names it, such as `Socket`, `IB` or `AWS Libfabric`. From counters, `Socket`
    or `RDMA`."""
    interface: str | None = None
    """The interface or adapter that carried the most, such as `ib0` or `mlx5_0`."""
    source: str | None = None
    """`nccl`, `counters`, or `gloo` for the interface that its rules choose."""
    reason: str | None = None
    """Why the transport is not known, if it is not."""
    sent_bytes: dict[str, int] = {}
    """By interface, over all nodes. The counters include the traffic of other jobs on the nodes."""
    fast_devices: list[str] = []
    """The InfiniBand, Slingshot and EFA devices that every node has."""
    problem: str | None = None
    remedy: str | None = None
    """The two parts of the warning `slow-network`, if the run has it."""
