"""Lets a script written for srun, or for a port of its own, find its ranks under torchrun."""

import os
from typing import Any

_AS_SRUN_NAMES_THEM = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
}


def name_ranks_as_srun_would() -> None:
    """srun started one task a node, so all of a node's ranks would take themselves for one."""
    if "SLURM_PROCID" in os.environ:
        for name, source in _AS_SRUN_NAMES_THEM.items():
            os.environ[name] = os.environ.get(source, "1")


class Rendezvous:
    """The address of torchrun's store. Made before the script can change the variables."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)

    def redirect(self, create_store: Any) -> Any:
        """Under torchrun no rank starts a store, so they would wait for ever at any other port."""
        if self._environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return create_store
        host, port = self._environment["MASTER_ADDR"], int(self._environment["MASTER_PORT"])
        return lambda _host, _port, *args, **kwargs: create_store(host, port, *args, **kwargs)
