"""What a campaign lets a command change, and the command that tries a change."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import JsonValue

from hpcbench.analysis.measurements import Repeat
from hpcbench.analysis.submit_flags import narrowed, set_flags
from hpcbench.errors import InputError
from hpcbench.spec.disclosure import shown
from hpcbench.store.folder import Campaign
from hpcbench.store.job import Job


@dataclass(frozen=True)
class Trial:
    """A new campaign that repeats some sizes of a series, with a change."""

    campaign: Campaign
    job: Job
    """One that ran at the largest of the sizes."""
    hardware: Mapping[str, JsonValue]
    sizes: Sequence[int]

    @classmethod
    def of(cls, repeat: Repeat, sizes: Sequence[int]) -> Self | None:
        """None for a result that is in no campaign, or in one that cannot be submitted."""
        campaign, attempt = repeat.campaign, repeat.attempt
        if campaign and attempt and campaign.kind == "benchmark":
            with suppress(InputError):
                result = attempt.result()
                return cls(campaign, attempt.job(), result.hardware if result else {}, sizes)
        return None

    def takes(self, *placeholders: str) -> bool:
        """Whether the workload follows any of these, as an argument or from the environment."""
        workload = self.job.workload
        return workload.built_in or any(
            f"{{{name}}}" in workload.command_line
            or f"HPCBENCH_{name.upper()}".encode() in self._source
            for name in placeholders
        )

    @property
    def is_weak(self) -> bool:
        """What the spec asked for, which decides the keys that set the batch."""
        return self.job.run.scaling == "weak"

    @cached_property
    def _source(self) -> bytes:
        """The program's command line and files."""
        source = self.job.workload.command_line.encode()
        for name in self.job.program_files:
            with suppress(OSError):
                source += Path(self.job.workdir, name).read_bytes()
        return source

    @property
    def most_cores(self) -> int:
        """The most that each rank can be given. Without a known node, those that it has."""
        run, slurm = self.job.run, self.campaign.spec.slurm
        cpus = slurm.cpus_per_node
        if cpus is None and isinstance(threads := self.hardware.get("cpu_cores"), int):
            # These may be hardware threads, of which a job is often given only one a core.
            cpus = threads if self.campaign.manifest.local else threads // 2
        return max(run.cpus_per_gpu, (cpus or 0) // run.ranks_per_node)

    @property
    def gpu_memory_bytes(self) -> int | None:
        size = self.hardware.get("gpu_memory_bytes")
        return size if isinstance(size, int) else None

    def command(
        self, name: str, changes: Mapping[str, JsonValue], flags: Sequence[str] = ()
    ) -> str | None:
        """Submits to a folder beside the campaign's. None if it would have to show a secret."""
        campaign, run = self.campaign, self.job.run
        settings: dict[str, JsonValue] = {"grid.gpus": ",".join(map(str, self.sizes))}
        settings |= narrowed(campaign, run)
        if run.scaling == "strong":  # By default it would follow the largest size.
            changes = {"batch.global": run.global_batch, **changes}
        for key, value in {**self.job.changes, **changes}.items():
            if key not in changes and shown(value, key, as_label=True) != value:
                return None
            if key in run.vary:
                key, value = f"grid.vary.{key}", [value]
            settings[key] = value

        folder, words = campaign.folder, []
        if self._needs_its_workdir:
            folder, words = folder.absolute(), ["env", "-C", self.job.workdir]
        beside = folder.resolve() if folder.name in ("", "..") else folder
        words += ["hpcbench", "submit", str(folder), "--out", f"{beside}-{name}"]
        return shlex.join([*words, *set_flags(settings), *flags])

    @property
    def _needs_its_workdir(self) -> bool:
        """A new campaign's jobs start where it is submitted, and a program may read files there."""
        workdir = self.job.workdir
        if self.job.workload.built_in or not os.path.isdir(workdir):  # noqa: PTH112 - never raises
            return False
        return not Path.cwd().samefile(workdir)
