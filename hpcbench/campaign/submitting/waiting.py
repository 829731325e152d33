"""`--wait`: staying with a campaign until its runs have ended."""

import logging
import random
import time

from hpcbench.campaign.submitting.decisions import Decider, Request
from hpcbench.campaign.submitting.sending import carry_out, explain
from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tracking.tracker import pauses, read_status
from hpcbench.errors import InputError
from hpcbench.slurm.client import SlurmError
from hpcbench.slurm.submitter import recover
from hpcbench.store.cancellations import CancelWatch
from hpcbench.store.folder import Campaign
from hpcbench.store.verdict import LIVE

logger = logging.getLogger(__name__)

_LASTING = ("budget.max_gpu_hours", "slurm.max_attempts")
_PATIENCE_S = 1800
"""How long `--wait` goes on while nothing of the campaign is known to be queued or running."""


def keep_trying(campaign: Campaign, request: Request, cancels: CancelWatch) -> Status:
    """Wait for the runs to end, and any that are added meanwhile, retrying transient failures."""
    # Any other `--set` has reached the runs that it was meant for, and stays with them.
    lasting = {key: value for key, value in request.overrides.items() if key in _LASTING}
    not_asked = {run.id for run in campaign.runs} - request.only if request.only else set()
    explained: set[tuple[str, int | None]] = set()
    left: set[str] = set()
    was_live: set[str] = set()
    last_alive = time.monotonic()
    for pause_s in pauses():
        campaign = Campaign.open(campaign.folder, to_run=True)
        status = read_status(campaign)
        ours = frozenset(run.id for run in campaign.runs) - not_asked
        ours = request.only if request.named and request.only else ours
        runs = {each.run.id: each for each in status.runs if each.run.id in ours}
        live = {run_id for run_id, each in runs.items() if each.state in LIVE and not each.stuck}
        left_held = any(each.left_held for each in runs.values())  # by another command
        unknown = {run_id for run_id, each in runs.items() if each.state == "unknown"}
        cancelled = cancels.among(ours)
        by_scancel = {
            run_id for run_id in was_live - cancelled if runs[run_id].state == "cancelled"
        }
        if by_scancel and not live:
            break  # whoever cancelled the last of its jobs would not want the rest sent
        # Runs that were left get one more look at the end, when the budget's use is known.
        considered = ours - unknown - cancelled - (left if live else set())
        decider = Decider(status, Request(considered, overrides=lasting, counts_attempts=True))
        decisions = decider.decisions()
        explain(
            campaign,
            [each for each in decisions if (each.run, runs[each.run].attempt) not in explained],
        )
        explained |= {(each.run, runs[each.run].attempt) for each in decisions}
        left |= {each.run for each in decisions if not each.retried}
        retried = any(each.retried for each in decisions)
        sent: set[str] = set()
        try:
            if (retried or left_held) and not campaign.manifest.local:
                recover(campaign)
            sent, _ = carry_out(decider, decisions, cancels, quiet=True)
        except SlurmError as error:
            logger.warning("%s", error)
        except InputError as error:  # such as a pack that only fits once the others have ended
            if not live:
                raise
            logger.warning("%s", error)
            left |= considered & {each.run for each in decisions}
        last_alive, was_live = time.monotonic() if live else last_alive, live | sent
        if retried and campaign.manifest.local:
            continue
        may_clear = left_held or any(not runs[run_id].stuck for run_id in unknown)
        if not live and (not (retried or may_clear) or time.monotonic() - last_alive > _PATIENCE_S):
            break
        logger.debug("Waiting: %s", ", ".join(f"{n} {state}" for state, n in status.counts.items()))
        time.sleep(pause_s + random.random() / 2)
    return read_status(campaign)
