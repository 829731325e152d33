"""What `status` returns."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcbench.campaign.tracking.evidence import Slot
from hpcbench.spec.run import Run
from hpcbench.store.folder import Campaign
from hpcbench.store.submissions import Submission
from hpcbench.store.verdict import Cause, State, Verdict


@dataclass(frozen=True, slots=True)
class RunStatus:
    """A run, in the state of the attempt that counts, or else of the latest."""

    run: Run
    state: State = "unsubmitted"
    cause: Cause | None = None
    attempt: int | None = None
    job_id: str | None = None
    detail: str = ""
    """SLURM's reason, the progress, or the log line that shows the cause."""
    log: Path | None = None
    stuck: bool = False
    """Pending or unknown for a reason that waiting will not clear."""
    left_held: bool = False
    """Still held, because its submit was interrupted. `resubmit` releases it."""
    moved_from: Path | None = None
    """Where its queued job looks for the campaign, if that is not this folder."""
    warnings: tuple[str, ...] = ()
    gpu_hours: float = 0
    """Spent so far, by all of its attempts."""
    idle_gpu_hours: float = 0
    """Besides, on the unused GPUs of whole nodes, which the budget counts too."""
    gpu_hours_left: float = 0
    """What a live attempt can still spend."""
    tries: int = 0
    """Attempts that reached the scheduler."""
    verdict: Verdict | None = field(default=None, repr=False)
    slot: Slot | None = field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        own = ("state", "cause", "attempt", "job_id", "stuck")
        return {
            **self.run.model_dump(include={"id", "gpus", "cpus_per_gpu", "scaling", "repeat"}),
            **{key: getattr(self, key) for key in own},
            "detail": self.detail or None,
            "log": str(self.log) if self.log else None,
            "warnings": list(self.warnings),
            "gpu_hours": self.gpu_hours,
        }


@dataclass(frozen=True)
class Status:
    """A campaign at one moment."""

    campaign: Campaign = field(repr=False)
    runs: list[RunStatus]
    submissions: dict[str, Submission] = field(default_factory=dict, repr=False)
    reserved_gpu_hours: float = 0
    """The worst case of what other commands are submitting, or have just added."""
    smoke: list["Status"] = field(default_factory=list)
    """Its smoke tests and checks, oldest first."""

    @property
    def folder(self) -> Path:
        return self.campaign.folder

    @cached_property
    def counts(self) -> Counter[State]:
        return Counter(run.state for run in self.runs)

    @property
    def done(self) -> bool:
        return bool(self.runs) and self.counts["done"] == len(self.runs)

    @property
    def gpu_hours(self) -> float:
        """Spent by its own runs."""
        return sum(run.gpu_hours for run in self.runs)

    @property
    def committed_gpu_hours(self) -> float:
        """What the budget counts: those spent, and the most that live attempts can add."""
        tests = sum(each.committed_gpu_hours for each in self.smoke)
        if self.campaign.manifest.local:
            return tests
        own = sum(run.gpu_hours + run.idle_gpu_hours + run.gpu_hours_left for run in self.runs)
        return own + self.reserved_gpu_hours + tests

    @property
    def submission_names(self) -> set[str]:
        """Of the submissions that `committed_gpu_hours` allows for."""
        return set(self.submissions).union(*(each.submissions for each in self.smoke))

    def to_json(self) -> dict[str, Any]:
        smoke = [
            {"folder": str(each.folder), "kind": each.campaign.kind, **each._runs_and_hours()}
            for each in self.smoke
        ]
        return {**self._runs_and_hours(), "smoke": smoke}

    def _runs_and_hours(self) -> dict[str, Any]:
        return {"runs": [run.to_json() for run in self.runs], "gpu_hours": self.gpu_hours}
