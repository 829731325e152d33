"""Every run's state, from its files, one call of squeue and at most one of sacct."""

from bisect import insort
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from hpcbench.campaign.tracking.attempt_reader import AttemptReader
from hpcbench.campaign.tracking.evidence import find_slots
from hpcbench.campaign.tracking.observer import Scheduler, is_live
from hpcbench.campaign.tracking.pack_time import Pack, find_packs
from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.errors import InputError
from hpcbench.slurm.client import on_cluster
from hpcbench.spec.run import Run
from hpcbench.store.folder import Attempt, Campaign, counted_attempt, is_campaign
from hpcbench.store.smoke_tests import open_home, smoke_tests_in
from hpcbench.store.submissions import (
    AttemptId,
    Submission,
    read_submissions,
    recovered_submissions,
)


def read_status(campaign: Campaign) -> Status:
    """The state of every run. Verdicts are kept in the folder, where it can be written."""
    # The order matters. A job on record before squeue is asked is in its answer unless it has
    # ended, and a result that is still missing after that answer was not written in between.
    attempts = {run.id: campaign.attempts(run.id) for run in campaign.runs}
    submissions = read_submissions(campaign)
    slots = find_slots(campaign, submissions)
    without_records = _named_submissions(attempts, slots.keys()) - submissions.keys()
    if without_records:
        submissions |= recovered_submissions(campaign, without_records)
        slots = find_slots(campaign, submissions)
    _add_unlisted_attempts(campaign, attempts, slots.keys())

    readers = {}
    for run in campaign.runs:
        for attempt in attempts[run.id]:
            key = (run.id, attempt.number)
            readers[key] = AttemptReader(campaign, run, attempt, slots.get(key))
    with on_cluster(campaign.spec.slurm.cluster):
        statuses = _read_attempts(readers, submissions, find_packs(slots))

    runs = [_run_status(run, attempts[run.id], statuses) for run in campaign.runs]
    reserved = _reserved_gpu_hours(campaign, submissions, statuses.keys())
    smoke = [read_status(each) for each in smoke_tests_in(campaign.folder)]
    return Status(campaign, runs, submissions, reserved, smoke)


def read_home_status(folder: Path) -> Status | None:
    """Of all that shares the budget of this folder. None if nothing has been submitted there."""
    if is_campaign(folder) or smoke_tests_in(folder):
        return read_status(open_home(folder))
    return None


def pauses() -> Iterator[float]:
    """Seconds between questions to SLURM: a tenth of the time waited so far, from 2 to 60."""
    waited = 0.0
    while True:
        pause = min(max(waited / 10, 2), 60)
        waited += pause
        yield pause


def _named_submissions(
    attempts: dict[str, list[Attempt]], placed: Collection[AttemptId]
) -> set[str]:
    """The submissions named by those open attempts that no outcome lists."""
    names = set()
    for run_id, made in attempts.items():
        for attempt in made:
            if (run_id, attempt.number) in placed or attempt.verdict():
                continue
            with suppress(InputError):
                if not attempt.valid_result():
                    names.add(attempt.job().submission)
    return names - {""}


def _add_unlisted_attempts(
    campaign: Campaign, attempts: dict[str, list[Attempt]], placed: Collection[AttemptId]
) -> None:
    """Add those that have a job, and whose folder is gone or was made after the listing."""
    for run_id, number in placed:
        made = attempts.get(run_id)
        if made is not None and all(attempt.number != number for attempt in made):
            insort(made, campaign.attempt(run_id, number), key=lambda attempt: attempt.number)


def _read_attempts(
    readers: dict[AttemptId, AttemptReader], submissions: dict[str, Submission], packs: list[Pack]
) -> dict[AttemptId, RunStatus]:
    """Each attempt's status. SLURM is asked only about those that their files leave open."""
    statuses = {}
    undecided = {}
    # A program may go on after its result is written, and spend until its time limit.
    maybe_going_on = {}
    for key, reader in readers.items():
        status = reader.final_status()
        if status is None:
            undecided[key] = reader
            continue
        statuses[key] = status
        if reader.may_go_on:
            maybe_going_on[key] = reader

    to_ask_about = undecided | maybe_going_on
    slots = [reader.slot for reader in to_ask_about.values() if reader.slot]
    scheduler = Scheduler(slots + [pack.slot for pack in packs if pack.needs_scheduler])
    for key, reader in maybe_going_on.items():
        if reader.slot and is_live(scheduler.observe(reader.slot).queued):
            statuses[key] = reader.with_hours_left(statuses[key])
    for key, reader in undecided.items():
        if reader.slot:
            statuses[key] = reader.status_in_job(reader.slot, scheduler)
        else:
            statuses[key] = reader.status_without_job(submissions)
    for pack in packs:
        pack.charge(statuses, scheduler)
    return statuses


def _reserved_gpu_hours(
    campaign: Campaign, submissions: dict[str, Submission], counted: Collection[AttemptId]
) -> float:
    """The worst case of the submissions that are under way, or hold attempts not yet counted."""
    gpu_hours = 0.0
    for submission in submissions.values():
        if submission.outcome:
            members = chain.from_iterable(submission.outcome.elements)
            if all(member in counted for member in members):
                continue
        gpu_hours += submission.max_gpu_hours(campaign.spec.slurm)
    return gpu_hours


def _run_status(run: Run, made: list[Attempt], statuses: dict[AttemptId, RunStatus]) -> RunStatus:
    """The status of the attempt that counts, or else of the latest, with the costs of them all."""
    attempts = [statuses[run.id, attempt.number] for attempt in made]
    if not attempts:
        return RunStatus(run)
    if len(attempts) == 1:
        return attempts[0]
    shown = attempts[-1]
    counted = counted_attempt(made)
    if counted:
        shown = statuses[run.id, counted[0].number]
    return replace(
        shown,
        gpu_hours=sum(each.gpu_hours for each in attempts),
        idle_gpu_hours=sum(each.idle_gpu_hours for each in attempts),
        gpu_hours_left=sum(each.gpu_hours_left for each in attempts),
        tries=sum(each.tries for each in attempts),
    )
