"""Why an attempt failed: a pure function of what SLURM said, the logs and the ranks' records."""

import re
from collections.abc import Iterator

from hpcbench.campaign.tracking import log_lines
from hpcbench.campaign.tracking.clues import Clue, Evidence, by_exceptions, by_program, search
from hpcbench.campaign.tracking.log_patterns import FROM_PROGRAM, FROM_SLURM, SECONDARY, showing
from hpcbench.launch.node import DISK_FULL_STATUS
from hpcbench.store.verdict import Cause, Verdict

DISK_FULL_CODE = f"{DISK_FULL_STATUS}:0"
NO_LOG_CODE = "0:53"
"""Exit codes that explain a job without a log."""

_BY_STATE: dict[str, Cause] = {
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
    "LAUNCH_FAILED": "node-failure",
    "PREEMPTED": "preempted",
    "TIMEOUT": "time-limit",
    "DEADLINE": "time-limit",
    "OUT_OF_MEMORY": "host-oom",
}
_BY_STOP: dict[str, Cause] = {"edit": "invalid", "lost": "lost"}
_FAILED_NODE = re.compile(r"[Nn]ode failure on (\S+)")
_CANCELLED = re.compile(r"\*\*\* JOB .*CANCELLED AT(?!.*DUE (?i:TO (?!SIGNAL)))")


def diagnose(evidence: Evidence) -> Verdict:
    """The first cause that the evidence shows, with the line that decides it."""
    by_user = evidence.cancelled or bool(evidence.ended and evidence.ended.stopped == "cancel")
    clue = None if by_user and not evidence.invalid else next(_clues(evidence), None)
    if clue is None:
        by = "hpcbench cancel or Ctrl-C" if by_user else "scancel"
        return Verdict(state="cancelled", detail=f"by {by}")
    logs = [log for log in evidence.logs if log.text.strip()]
    log = clue.log or next((log for log in logs if log.node), logs[-1] if logs else None)
    return Verdict(
        state="failed",
        cause=clue.cause,
        detail=log_lines.clean(clue.line),
        advice=clue.advice,
        log=log.path if log else None,
        nodes=clue.nodes or _blamed(clue, evidence),
    )


def _clues(evidence: Evidence) -> Iterator[Clue]:
    """Explanations, best first. None at all means that the attempt was cancelled."""
    ended = evidence.ended
    stopped = ended and ended.stopped
    if evidence.invalid:
        yield Clue("invalid", evidence.invalid)
    if ends := [end for end in evidence.node_ends if end.cause == "network"]:
        log = next(iter(evidence.launch_logs), None)
        yield Clue("network", ends[0].message, log, ends[0].advice, tuple(map(evidence.host, ends)))
    # A rank that hit one of these may well have kept the others waiting until the time limit.
    yield from search([*evidence.errors, *evidence.logs], showing("hardware"))
    for clue in by_exceptions(evidence) if evidence.errors else ():
        if clue.cause in ("hardware", "gpu-oom") or (clue.log and clue.log.cause):
            yield clue
    said = list(search([log for log in evidence.logs if not log.node], FROM_SLURM))
    for state in (evidence.state, *evidence.step_states):
        if cause := _BY_STATE.get(state):
            yield from (clue for clue in said if clue.cause == cause)
            yield Clue(cause, f"SLURM's state is {state}")
    yield from said
    if evidence.state == "CANCELLED":
        return
    yield from (Clue(end.cause, end.message) for end in evidence.node_ends if end.cause)
    if stopped == "time-limit":
        yield Clue("time-limit", "stopped at slurm.time")
    if evidence.exit_code == DISK_FULL_CODE or (ended and ended.status == DISK_FULL_STATUS):
        yield Clue("disk", "the campaign's disk was full, or its quota used up")
    if evidence.damaged:
        yield Clue("lost", evidence.damaged)
    if ended and ended.message and stopped != "hang":
        yield Clue(_BY_STOP.get(stopped or "", "error"), ended.message)
    if not ended or stopped == "signal":
        yield from _cut_short(evidence)
        if not evidence.state and any(_CANCELLED.search(log.text) for log in evidence.logs):
            return
        yield Clue("lost", "the job ended without a record of why")
    else:
        yield from by_program(evidence, ended)


def _cut_short(evidence: Evidence) -> Iterator[Clue]:
    """For a job whose conductor never started, or was not the one to see the program end."""
    if evidence.exit_code == NO_LOG_CODE:
        yield Clue("disk", "SLURM could not create the job's log in the campaign folder (0:53)")
    if evidence.hosts or evidence.state not in ("FAILED", ""):
        return
    yield from search(evidence.logs, (*FROM_PROGRAM, *SECONDARY))
    for log in evidence.logs:
        if (lines := log.text.strip().splitlines()) and "CANCELLED AT" not in log.text:
            yield Clue("environment", f"the job's set-up failed: {lines[-1]}", log)
    if evidence.state == "FAILED":
        yield Clue("environment", "the job's set-up failed, and printed nothing")


def _blamed(clue: Clue, evidence: Evidence) -> tuple[str, ...]:
    """The node at fault, where the evidence points to one."""
    if clue.cause not in ("hardware", "node-failure"):
        return ()
    named = {node for log in evidence.logs for node in _FAILED_NODE.findall(log.text)}
    if clue.cause == "hardware" and clue.log and clue.log.node:
        return (clue.log.node,)
    return tuple(sorted(named) or (evidence.hosts if len(evidence.hosts) == 1 else ()))
