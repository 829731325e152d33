"""What the user says about files that do not say it themselves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpcbench.errors import InputError
from hpcbench.spec import Scaling
from hpcbench.units import Decimal


class AmbiguousError(InputError):
    """A file can be read in two ways. It stops the command, where a broken file is skipped."""


@dataclass(frozen=True)
class Options:
    """The flags that settle how one path is read."""

    scaling: Scaling | None = None
    devices: int | None = None
    decimal: Decimal | None = None
    column: str | None = None
    per_node: int | None = None
    size_column: str | None = None
    output: tuple[tuple[str, Any], ...] = ()
    """The keys of `workload.output`, for logs."""

    def nodes(self, size: int) -> int | None:
        return self.per_node and -(-size // self.per_node)


def output_keys(output: str | Mapping[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    """`Options.output`, from a preset's name or the keys."""
    keys = {"preset": output} if isinstance(output, str) else output or {}
    for key, value in keys.items():
        if not isinstance(value, str | int | float | None):
            raise InputError(f"workload.output.{key}: takes one value")
    return tuple((key, value) for key, value in keys.items() if value is not None)
