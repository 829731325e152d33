"""Carrying on a search that is in a folder already, after an edit of the spec or a lost file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hpcbench.atomic_files import write_atomic, write_once
from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tuning.search import leads_to
from hpcbench.campaign.tuning.trial_records import TrialRecords
from hpcbench.errors import InputError
from hpcbench.nested import flatten
from hpcbench.spec.stated import is_among
from hpcbench.store.attempt_files import Started
from hpcbench.store.folder import Attempt, Campaign, is_campaign
from hpcbench.store.job import JOB, Job
from hpcbench.store.recovery import warn_missing
from hpcbench.store.tuning_files import TrialLog, TuningPlan
from hpcbench.store.user_files import PRIVATE
from hpcbench.store.verdict import LIVE


def search_in(folder: Path) -> Campaign | None:
    """The folder's search, if it has one. Raises `InputError` if none can be started there."""
    if is_campaign(folder):
        campaign = Campaign.open(folder)
        if campaign.kind != "tune":
            problem = "holds a campaign that is not a search"
            raise InputError(f"{folder}: {problem}; choose another --out")
        return campaign
    path = folder / TuningPlan.FILE
    if path.exists() and not TuningPlan.read(folder):
        raise InputError(f"{path}: exists, and is not that of a search; choose another --out")
    return None


def check_same_search(plan: TuningPlan, campaign: Campaign) -> None:
    """Refuse a plan that the campaign's trials do not answer."""
    stored = TuningPlan.read(campaign.folder)
    if stored:
        is_same = (stored.run, stored.space) == (plan.run, plan.space)
    else:
        log = _latest_log(campaign.attempts(plan.run))
        is_same = not log.complete or leads_to(plan.space, log.trials)
    if not is_same or plan.run != campaign.runs[0].id:
        problem = "holds a search of other settings"
        raise InputError(f"{campaign.folder}: {problem}; choose another with --out")


def record_plan(plan: TuningPlan, job: Job, campaign: Campaign) -> None:
    """Put the plan in the folder. A search that is there keeps its times, and takes the spec."""
    path = campaign.folder / TuningPlan.FILE
    attempts = campaign.attempts(plan.run)
    if not attempts and write_once(path, plan.model_dump_json(), mode=PRIVATE):
        return
    check_same_search(plan, campaign)
    stored = TuningPlan.read(campaign.folder)
    if stored is None:
        warn_missing(path, "it is rebuilt from the spec")
    else:
        before, now = flatten(stored.spec_values), flatten(plan.spec_values)
        edited = [key for key in before | now if before.get(key, "") != now.get(key, "")]
        overrides = last_job(attempts, job).overrides
        outdated = {key: value for key, value in overrides.items() if is_among(key, edited)}
        new = {"spec_values": plan.spec_values, "spec_text": plan.spec_text}
        plan = stored.model_copy(update=new | {"outdated": stored.outdated | outdated})
    if plan != stored:
        write_atomic(path, plan.model_dump_json(), mode=PRIVATE)


def last_job(attempts: Sequence[Attempt], planned: Job) -> Job:
    """The latest attempt's job, as far as it is on record."""
    if not attempts:
        return planned
    job = planned
    for attempt in reversed(attempts):
        try:
            job = attempt.job()
            break
        except InputError:
            warn_missing(attempt.folder / JOB, "what `--set` changed in that attempt is lost")
    return job.model_copy(update={"attempt": attempts[-1].number})


def trial_log(status: Status, plan: TuningPlan, job: Job) -> TrialLog:
    """The trials so far. If their list is lost, it is rebuilt from their own folders."""
    state, attempts = status.runs[0].state, status.campaign.attempts(plan.run)
    if not attempts or state in (*LIVE, "unknown") or TrialLog.read(attempts[-1].folder):
        return _latest_log(attempts)
    folder = attempts[-1].folder
    path = folder / TrialLog.FILE
    log = TrialRecords(status.folder, plan, job).rebuilt_log()
    if state == "done" and not log.complete:
        raise InputError(
            f"{path}: is missing or damaged, and {status.folder / 'trials'} lacks trials to "
            "rebuild it from; search again, with another --out"
        )
    if state == "done" or (log.trials and Started.read(folder)):
        warn_missing(path, "it is rebuilt from the trials' own folders")
        with suppress(OSError):  # the answer does not depend on it
            write_atomic(path, log.model_dump_json())
    return log


def _latest_log(attempts: Sequence[Attempt]) -> TrialLog:
    logs = (TrialLog.read(attempt.folder) for attempt in reversed(attempts))
    return next(filter(None, logs), TrialLog())
