"""Whether jobs are alive, in a few calls of SLURM's programs however many they are."""

import shutil
from contextlib import suppress
from functools import cached_property

from hpcbench.campaign.tracking.evidence import Slot
from hpcbench.campaign.tracking.state import Observation
from hpcbench.errors import InputError
from hpcbench.slurm import queue
from hpcbench.slurm.client import SlurmError
from hpcbench.slurm.preflight import waits_for_ever
from hpcbench.slurm.queue import QueueRow
from hpcbench.store.folder import Attempt
from hpcbench.store.submissions import LOCAL, UNKNOWN_JOB, Submission, current_user


class Scheduler:
    """SLURM's answers about some jobs, each asked for once, and only when needed."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = [slot for slot in slots if slot.job_id != LOCAL]
        self.owners: dict[str, bool | None] = {}
        self.queue: dict[str, QueueRow] = {}
        self.accounts: dict[str, QueueRow] = {}
        self._by_name: dict[tuple[int, str], list[QueueRow]] = {}
        self._over_a_limit: dict[tuple[str, str], bool] = {}
        self.queue_problem = self.accounts_problem = ""
        if not self.slots:
            return
        try:
            self.queue = queue.read_queue({slot.submission.intent.user for slot in self.slots})
        except SlurmError as error:
            here = shutil.which("squeue")
            self.queue_problem = _one_line(error) if here else "there is no squeue on this machine"
            return
        gone = [slot for slot in self.slots if not is_live(self._own(self.queue, slot))]
        gone = [slot for slot in gone if slot.job_id != UNKNOWN_JOB]
        try:
            if gone:
                self.accounts = queue.read_accounts({str(s.submission.job_id) for s in gone})
        except SlurmError as error:
            self.accounts_problem = _one_line(error)

    def observe(self, slot: Slot) -> Observation:
        if slot.job_id == LOCAL:
            return self._observe_local(slot.submission)
        queued, accounted = self._own(self.queue, slot), self._own(self.accounts, slot)
        unseen = not (self.queue_problem or queued or accounted)
        return Observation(
            queued=queued,
            accounted=accounted,
            queue_problem=self._blind_spot(slot.submission) if unseen else self.queue_problem,
            accounts_problem=self.accounts_problem,
            # sacct may go on listing a cancelled element in its array's pending range.
            left_its_array=queued is None
            and (
                self._lists(self.queue, slot)
                or (accounted is None and self._lists(self.accounts, slot))
            ),
        )

    def is_over_a_limit(self, slot: Slot, attempt: Attempt, reason: str) -> bool:
        """Whether a job that is pending for this reason would be so even in an empty queue."""
        key, shape = (slot.submission.name, reason), slot.submission.intent.resources
        if shape and key not in self._over_a_limit:
            with suppress(InputError):
                self._over_a_limit[key] = waits_for_ever(attempt.job().slurm, shape, reason)
        return self._over_a_limit.get(key, False)

    def _observe_local(self, submission: Submission) -> Observation:
        if submission.name not in self.owners:
            self.owners[submission.name] = submission.owner_lives()
        lives = self.owners[submission.name]
        if lives is None:
            host = submission.intent.host or "a host that is not on record"
            return Observation(queue_problem=f"it was started on {host}")
        return Observation(queued=QueueRow("RUNNING" if lives else queue.INTERRUPTED))

    def _blind_spot(self, submission: Submission) -> str:
        """Why a job that SLURM does not list may still be alive."""
        intent = submission.intent
        if intent.user != current_user():
            return f"SLURM may hide the jobs of {intent.user}, who submitted it"
        if intent.cluster is not None and self.cluster != intent.cluster:
            return f"it was submitted to {intent.cluster}, and this is {self.cluster}"
        return ""

    @cached_property
    def cluster(self) -> str:
        try:
            return queue.cluster_name()
        except SlurmError:
            return "a cluster that does not answer"

    def _lists(self, known: dict[str, QueueRow], slot: Slot) -> bool:
        """Whether any element of the slot's array is among these rows."""
        return bool(self._named(known, slot.submission.name)) and slot.job_id != UNKNOWN_JOB

    def _named(self, known: dict[str, QueueRow], name: str) -> list[QueueRow]:
        if (key := (id(known), name)) not in self._by_name:
            self._by_name[key] = [row for row in known.values() if name in row.name]
        return self._by_name[key]

    def _own(self, known: dict[str, QueueRow], slot: Slot) -> QueueRow | None:
        """The slot's row, unless its id has come round again for another job."""
        if slot.job_id == UNKNOWN_JOB:
            live = filter(is_live, self._named(known, slot.submission.name))
            return min(live, key=lambda row: row.state in queue.PENDING, default=None)
        row = known.get(slot.job_id)
        return row if row and slot.submission.name in row.name else None


def is_live(row: QueueRow | None) -> bool:
    return row is not None and row.state not in queue.ENDED


def _one_line(error: SlurmError) -> str:
    return str(error).splitlines()[-1]
