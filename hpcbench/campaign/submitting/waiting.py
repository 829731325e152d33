"""`--wait`: staying with a campaign until its runs have ended."""

import logging
import random
import time
from dataclasses import dataclass, field, replace

from hpcbench.campaign.plan import Planner
from hpcbench.campaign.submitting.decisions import Decider, Decision, Request
from hpcbench.campaign.submitting.sending import carry_out, explain
from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.campaign.tracking.tracker import pauses, read_status
from hpcbench.errors import InputError
from hpcbench.slurm.client import SlurmError
from hpcbench.slurm.submitter import recover
from hpcbench.store.cancellations import CancelWatch
from hpcbench.store.folder import Campaign
from hpcbench.store.verdict import LIVE, State

logger = logging.getLogger(__name__)

_LASTING = ("budget.max_gpu_hours", "slurm.max_attempts")
_PATIENCE_S = 1800
"""How long `--wait` goes on while nothing of the campaign is known to be queued or running."""


def keep_trying(
    campaign: Campaign, request: Request, cancels: CancelWatch, planner: Planner
) -> Status:
    """Wait for the runs to end, and any that are added meanwhile, retrying transient failures."""
    # Any other `--set` has reached the runs that it was meant for, and stays with them.
    lasting = {key: value for key, value in request.overrides.items() if key in _LASTING}
    retrier = _Retrier(Request(overrides=lasting, counts_attempts=True), cancels, planner)
    at_start = {run.id for run in campaign.runs}
    was_live: set[str] = set()
    last_alive = time.monotonic()
    for pause_s in pauses():
        campaign = campaign.reopen(to_run=True)
        status = read_status(campaign)
        awaited = _Awaited.among(status, request, at_start)
        cancelled = cancels.among(awaited.runs)
        by_scancel = awaited.in_state("cancelled") & (was_live - cancelled)
        if by_scancel and not awaited.live:
            break  # whoever cancelled the last of its jobs would not want the rest sent

        retried, sent = retrier.retry(status, awaited, cancelled)
        was_live = awaited.live | sent
        if awaited.live:
            last_alive = time.monotonic()
        if retried and campaign.manifest.local:
            continue  # they have run already
        out_of_patience = time.monotonic() - last_alive > _PATIENCE_S
        if not awaited.live and (out_of_patience or not (retried or awaited.may_clear)):
            break
        logger.debug("Waiting: %s", ", ".join(f"{n} {state}" for state, n in status.counts.items()))
        time.sleep(pause_s + random.random() / 2)
    return read_status(campaign.reopen())


@dataclass(frozen=True)
class _Awaited:
    """The runs that are waited for, at one moment."""

    runs: dict[str, RunStatus]
    live: set[str]
    """Those that are queued or running, and not stuck."""

    @classmethod
    def among(cls, status: Status, request: Request, at_start: set[str]) -> "_Awaited":
        """Those that were asked for and, unless the user named them, any that were added since."""
        runs = {}
        for each in status.runs:
            is_asked = not request.only or each.run.id in request.only
            if is_asked or not (request.named or each.run.id in at_start):
                runs[each.run.id] = each
        live = {run_id for run_id, each in runs.items() if each.state in LIVE and not each.stuck}
        return cls(runs, live)

    def in_state(self, state: State) -> set[str]:
        return {run_id for run_id, each in self.runs.items() if each.state == state}

    @property
    def left_held(self) -> bool:
        """Whether another command was interrupted before it released their job."""
        return any(each.left_held for each in self.runs.values())

    @property
    def may_clear(self) -> bool:
        """Whether any that is not live now may turn out to be."""
        unknown = self.in_state("unknown")
        return self.left_held or any(not self.runs[run_id].stuck for run_id in unknown)


@dataclass
class _Retrier:
    """Retries failures at each look, and speaks of each attempt only once."""

    request: Request
    cancels: CancelWatch
    planner: Planner
    explained: set[tuple[str, int | None]] = field(default_factory=set)
    left: set[str] = field(default_factory=set)
    """The runs that were refused another attempt."""

    def retry(
        self, status: Status, awaited: _Awaited, cancelled: set[str]
    ) -> tuple[bool, set[str]]:
        """Whether any run is to get another attempt, and those that were sent."""
        campaign = status.campaign
        considered = awaited.runs.keys() - awaited.in_state("unknown") - cancelled
        # Runs that were left get one more look at the end, when the budget's use is known.
        if awaited.live:
            considered -= self.left
        self.planner.forget_stale_survey()
        decider = Decider(status, replace(self.request, only=frozenset(considered)), self.planner)
        decisions = decider.decisions()
        self._explain_new(campaign, decisions, awaited)
        self.left |= {each.run for each in decisions if not each.retried}
        retried = any(each.retried for each in decisions)
        sent: set[str] = set()
        try:
            if (retried or awaited.left_held) and not campaign.manifest.local:
                recover(campaign)
            sent, _ = carry_out(decider, decisions, self.cancels, quiet=True)
        except SlurmError as error:
            logger.warning("%s", error)
        except InputError as error:  # such as a pack that only fits once the others have ended
            if not awaited.live:
                raise
            logger.warning("%s", error)
            self.left |= {each.run for each in decisions}
        return retried, sent

    def _explain_new(
        self, campaign: Campaign, decisions: list[Decision], awaited: _Awaited
    ) -> None:
        by_attempt = {(each.run, awaited.runs[each.run].attempt): each for each in decisions}
        explain(campaign, [each for key, each in by_attempt.items() if key not in self.explained])
        self.explained.update(by_attempt)
