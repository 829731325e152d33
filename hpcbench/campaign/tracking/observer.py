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
        if self.slots:
            self._ask_squeue()
        if not self.queue_problem:
            self._ask_sacct()

    def _ask_squeue(self) -> None:
        try:
            self.queue = queue.read_queue({slot.submission.intent.user for slot in self.slots})
        except SlurmError as error:
            if shutil.which("squeue"):
                self.queue_problem = _one_line(error)
            else:
                self.queue_problem = "there is no squeue on this machine"

    def _ask_sacct(self) -> None:
        """About the jobs that have left the queue, if there are any."""
        job_ids = set()
        for slot in self.slots:
            if slot.job_id != UNKNOWN_JOB and not is_live(self._row_of(self.queue, slot)):
                job_ids.add(str(slot.submission.job_id))
        if not job_ids:
            return
        try:
            self.accounts = queue.read_accounts(job_ids)
        except SlurmError as error:
            self.accounts_problem = _one_line(error)

    def observe(self, slot: Slot) -> Observation:
        if slot.job_id == LOCAL:
            return self._observe_local(slot.submission)
        queued = self._row_of(self.queue, slot)
        accounted = self._row_of(self.accounts, slot)
        queue_problem = self.queue_problem
        if not (queue_problem or queued or accounted):
            queue_problem = self._why_it_may_be_hidden(slot.submission)
        left_its_array = False
        if queued is None:
            # sacct may go on listing a cancelled element in its array's pending range.
            left_the_queue = self._lists_its_array(self.queue, slot)
            left_the_accounts = accounted is None and self._lists_its_array(self.accounts, slot)
            left_its_array = left_the_queue or left_the_accounts
        return Observation(
            queued=queued,
            accounted=accounted,
            queue_problem=queue_problem,
            accounts_problem=self.accounts_problem,
            left_its_array=left_its_array,
        )

    def is_over_a_limit(self, slot: Slot, attempt: Attempt, reason: str) -> bool:
        """Whether a job that is pending for this reason would be so even in an empty queue."""
        key = (slot.submission.name, reason)
        shape = slot.submission.intent.resources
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

    def _why_it_may_be_hidden(self, submission: Submission) -> str:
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

    def _lists_its_array(self, known: dict[str, QueueRow], slot: Slot) -> bool:
        """Whether any element of the slot's array is among these rows."""
        return bool(self._rows_named(known, slot.submission.name)) and slot.job_id != UNKNOWN_JOB

    def _rows_named(self, known: dict[str, QueueRow], name: str) -> list[QueueRow]:
        # Remembered, since each of an array's thousands of elements asks for the same rows.
        key = (id(known), name)
        if key not in self._by_name:
            self._by_name[key] = [row for row in known.values() if name in row.name]
        return self._by_name[key]

    def _row_of(self, known: dict[str, QueueRow], slot: Slot) -> QueueRow | None:
        """The slot's row, unless its id has come round again for another job."""
        if slot.job_id == UNKNOWN_JOB:
            # Any element may be the one that holds it, so a running one counts first.
            live = filter(is_live, self._rows_named(known, slot.submission.name))
            return min(live, key=lambda row: row.state in queue.PENDING, default=None)
        row = known.get(slot.job_id)
        return row if row and slot.submission.name in row.name else None


def is_live(row: QueueRow | None) -> bool:
    return row is not None and row.state not in queue.ENDED


def _one_line(error: SlurmError) -> str:
    return str(error).splitlines()[-1]
