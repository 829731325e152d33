"""The files that make a campaign a search for the fastest settings.

tuning.json                     what to search, and the latest spec; for its owner only
trials/<name>/attempt-1/        one trial, with the files of any attempt
runs/<run>/attempt-1/trials.json   the trials so far, rewritten after each
tuned.yaml                      the spec with the best settings
"""

from typing import Any, Literal

from pydantic import JsonValue

from hpcbench.files import Record
from hpcbench.store.attempt_files import Note
from hpcbench.store.job import Job
from hpcbench.store.verdict import Cause

TUNED_SPEC = "tuned.yaml"
MICRO_BATCH = "batch.per_device"

Settings = dict[str, JsonValue]
"""Values by dotted key: the micro-batch, and each key under `tune`."""


class SearchSpace(Record):
    """The settings to choose among."""

    written: Settings
    """The spec's own."""
    options: dict[str, list[JsonValue]] = {}
    """Each key's other values."""
    samples_per_rank: int | None = None
    """In a step, if the global batch is kept. The micro-batch must then divide it."""
    estimate: int | None = None
    """The largest micro-batch that is expected to fit."""


class TuningPlan(Note):
    FILE = "tuning.json"

    run: str
    """The campaign's one run, whose job holds the trials."""
    spec_values: dict[str, Any]
    """What the user's spec sets, from which `tuned.yaml` is made."""
    spec_text: str = ""
    """The spec's file, for its comments and layout."""
    outdated: Settings = {}
    """What `resubmit --set` gave to keys that the user has since changed in the spec."""
    space: SearchSpace
    trial_time_s: int
    job_time_s: int
    """The first attempt's time limit."""

    def time_for_trial(self, job: Job) -> int:
        """In seconds. A retry with more time gives each trial more, too."""
        growth = max(1, job.resources.time_s / self.job_time_s)
        return min(round(self.trial_time_s * growth), job.resources.time_s)


class Trial(Record):
    """One measurement of one combination of settings."""

    settings: Settings
    state: Literal["done", "failed"]
    cause: Cause | None = None
    detail: str = ""
    throughput: float | None = None
    unit: str = "samples"
    """What `throughput` counts in a second, over all ranks."""
    error: float | None = None
    """The relative half-width of its 95% interval."""
    memory_share: float | None = None
    """The peak over the capacity, of the GPU or of the job's host memory, whichever is higher."""
    folder: str = ""
    """Relative to the campaign's."""


class TrialLog(Note):
    FILE = "trials.json"

    trials: list[Trial] = []
    complete: bool = False
