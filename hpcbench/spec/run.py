"""A run: one point of the grid, and one repeat of it."""

import json
from collections.abc import Mapping
from typing import Literal

from pydantic import JsonValue

from hpcbench.files import Record


class Run(Record):
    """One grid point and repeat."""

    id: str
    gpus: int
    nodes: int
    cpus_per_gpu: int
    scaling: Literal["weak", "strong"]
    repeat: int
    micro_batch: int
    grad_accum: int
    global_batch: int
    vary: dict[str, JsonValue] = {}

    @property
    def ranks_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def replicas(self) -> int:
        """The ranks that are planned to get different data."""
        return self.global_batch // (self.micro_batch * self.grad_accum)


def vary_key(vary: Mapping[str, JsonValue]) -> str:
    """A combination of `vary` values in a form that can key a mapping."""
    return json.dumps(vary, sort_keys=True) if vary else ""
