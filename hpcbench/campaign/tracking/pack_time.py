"""The time of a packed job that is no attempt's own, such as a set-up that hangs."""

from contextlib import suppress
from dataclasses import replace

from hpcbench.campaign.tracking.evidence import Slot
from hpcbench.campaign.tracking.observer import Scheduler, is_live
from hpcbench.campaign.tracking.run_status import RunStatus
from hpcbench.slurm import queue
from hpcbench.store.attempt_files import Ended
from hpcbench.store.submissions import LOCAL, UNKNOWN_JOB, AttemptId, JobTime


class Pack:
    """A SLURM job with several attempts.

    An attempt's time counts from the end of the one before, or from the job's start. So where all
    have recorded their end, they cover the job. Otherwise the rest goes to the first that has not.
    """

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        folders = {member: slot.campaign.attempt(*member).folder for member in slot.members}
        unended = (key for key, folder in folders.items() if not (folder / Ended.FILE).exists())
        self._charged = next(unended, None)
        self._recorded = slot.submission.job_time(slot.job_id) if self._charged else None

    @property
    def needs_scheduler(self) -> bool:
        return self._charged is not None and self._recorded is None

    def charge(self, statuses: dict[AttemptId, RunStatus], scheduler: Scheduler) -> None:
        """Add to the members' statuses what the job has spent beyond them, and may yet spend."""
        slot, charged = self.slot, self._charged
        shape = slot.submission.intent.resources
        if charged is None or shape is None or not all(key in statuses for key in slot.members):
            return
        elapsed_s, is_setting_up = self._job_time(scheduler)
        counted_s = sum(statuses[key].gpu_hours for key in slot.members) * 3600 / (shape.gpus or 1)
        hours = max(0, elapsed_s - counted_s) / 3600
        held = slot.submission.held_gpus()
        status = statuses[charged]
        statuses[charged] = replace(
            status,
            gpu_hours=status.gpu_hours + shape.gpus * hours,
            idle_gpu_hours=status.idle_gpu_hours + max(0, held - shape.gpus) * hours,
        )
        if is_setting_up:  # only SLURM limits that, whichever of its attempts are cancelled
            left = held * max(0, shape.time_s - elapsed_s) / 3600
            for key in slot.members:
                statuses[key] = replace(statuses[key], gpu_hours_left=left if key == charged else 0)

    def _job_time(self, scheduler: Scheduler) -> tuple[float, bool]:
        """The job's time as far as no running attempt counts it, and whether it is setting up."""
        if self._recorded:
            return self._recorded.elapsed_s, False
        seen = scheduler.observe(self.slot)
        if seen.queued and is_live(seen.queued):
            if seen.queued.state in queue.PENDING or self.slot.any_started:
                return 0, False
            return seen.queued.elapsed_s, seen.queued.state != "COMPLETING"
        row = None if seen.forgotten else seen.final_row
        if not row and (seen.queue_problem or seen.accounts_problem):
            return 0, False
        # Kept, since SLURM forgets; and where it has, so that it is not asked again.
        logged_s = self.slot.submission.logged_time_s(self.slot.job_id)
        job_time = JobTime(elapsed_s=row.elapsed_s if row else logged_s)
        with suppress(OSError):
            self.slot.submission.record_job_time(self.slot.job_id, job_time)
        return job_time.elapsed_s, False


def find_packs(slots: dict[AttemptId, Slot]) -> list[Pack]:
    by_job = {(slot.submission.name, slot.job_id): slot for slot in slots.values() if slot.shared}
    return [Pack(slot) for slot in by_job.values() if slot.job_id not in (LOCAL, UNKNOWN_JOB)]
