"""What hpcbench has to say about a spec, a run, a cluster or an analysis.

The probe makes findings too, so this module needs only the standard library, from Python 3.9.
"""

from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["error", "warning", "note"]
"""With an `error`, figures must not be used. A `warning` may affect them. A `note` qualifies."""


@dataclass(frozen=True)
class Finding:
    """One thing to tell the user. The terminal, JSON and the PDFs all show these."""

    check: str
    """Its code, such as `slow-network`. Programs go by this, never by the message."""
    message: str
    remedy: str = ""
    severity: Severity = "warning"
    nodes: list[str] = field(default_factory=list, hash=False)
    """Those that it concerns, if it is about some nodes only."""

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}" if self.remedy else self.message
