"""The ways in which a speed can have been obtained, and what follows from each."""

from dataclasses import dataclass
from typing import Literal

Timing = Literal["recorder", "wall", "output", "legacy", "trainer", "table"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Method:
    """One way to obtain a speed. Ask it what you need to know, in place of comparing names."""

    description: str
    """For a report's section on method."""
    summary: str
    """The same in brief, for a request."""
    label: str | None = None
    """What a series' label says of it."""
    caveat: str | None = None
    is_verified: bool = False
    """hpcbench watched the ranks, and checked that they did what was asked."""
    time_is_step: bool = False
    """Its time is always one step's, also where no throughput is known."""
    counts_steps: bool = False
    """A time beside a throughput is one step's, so that the two give the batch."""
    time_is_run: bool = False
    """Its time is that of the whole benchmark run."""
    includes_startup: bool = False
    is_printed: bool = False
    """The figures are read from the program's output, in the unit that the spec names."""
    is_from_trainer: bool = False
    """The figures are Hugging Face Trainer's own."""
    is_table: bool = False
    """The figures and settings are a user's own, and a row may be the mean of several runs."""

    @property
    def time_heading(self) -> str:
        return "Step (s)" if self.time_is_step else "Time (s)"


METHODS: dict[Timing, Method] = {
    "recorder": Method(
        description="A step is one optimizer step (in inference, one batch) with its wait for "
        "data, timed inside the program after a warm-up. Throughput is the work of all ranks over "
        "the slowest rank's timed window. Tokens exclude padding; in an unchanged script that "
        "passes no attention mask, they may include it.",
        summary="Steps were timed after a warm-up, with their wait for data.",
        is_verified=True,
        time_is_step=True,
        counts_steps=True,
    ),
    "wall": Method(
        description="A wall-clock time runs from the program's start to its exit.",
        summary="Wall-clock times include the program's start-up and I/O.",
        label="timed by wall clock",
        caveat="Timed by the wall clock, which includes the program's start-up. That it ran on the "
        "devices given, with the work its scaling implies, was not checked.",
        time_is_run=True,
        includes_startup=True,
    ),
    "output": Method(
        description="A program's own figure is read from what it printed.",
        summary="Printed figures are the program's own.",
        label="timed by its own output",
        caveat="The figures are those the program printed; hpcbench did not time or check it.",
        counts_steps=True,
        is_printed=True,
    ),
    "legacy": Method(
        description="Logs of the hand-written benchmark give Trainer's train_runtime and "
        "train_samples_per_second.",
        summary="Figures from other scripts' logs are unverified.",
        label="unverified logs",
        caveat="Unverified: these logs record their script's flags, not the devices that really "
        "ran, and their times include warm-up and saving.",
        time_is_run=True,
        is_from_trainer=True,
    ),
    "trainer": Method(
        description="Trainer's results give its train_runtime and train_samples_per_second.",
        summary="Figures from other scripts' logs are unverified.",
        label="unverified Trainer results",
        caveat="Unverified: the device counts were given by hand, Trainer's files do not say "
        "whether model and batch were alike, and their times include warm-up and saving.",
        time_is_run=True,
        is_from_trainer=True,
    ),
    "table": Method(
        description="A table's rows of equal size and settings count as repeats of one point.",
        summary="Figures from a table are taken as given.",
        caveat="The figures come from a table, as given; hpcbench did not measure or check them.",
        is_table=True,
    ),
}
