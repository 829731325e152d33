"""The evidence about a failed attempt, and what it shows of the program's own failure."""

import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from hpcbench.campaign.tracking import log_lines
from hpcbench.campaign.tracking.log_lines import CONSEQUENCE, is_warning, line_at
from hpcbench.campaign.tracking.log_patterns import (
    COLLECTIVE_TIMEOUT,
    EXPLAINED_IN_LOG,
    FROM_PROGRAM,
    FROM_SRUN,
    NCCL_WARNING,
    NETWORK_CARD,
    SECONDARY,
    Symptom,
    showing,
)
from hpcbench.store.attempt_files import LAUNCH_LOG, Ended, NodeEnd
from hpcbench.store.verdict import Cause

_KILLED = re.compile(r"failed \(exitcode: -(?!15\)|12\)|2\))(\d+)\) local_rank: (\d+)")
_SRUN_ERROR = re.compile(r"(?m)^(?!.*(?:Exited with exit code|CANCELLED AT|Terminat)).*error: .*")
_CRASHES = {"SIGILL", "SIGABRT", "SIGBUS", "SIGFPE", "SIGKILL", "SIGSEGV"}


@dataclass(frozen=True)
class Log:
    """A log's text, or the exception that ended a rank."""

    path: str
    text: str
    node: str | None = None
    """The node whose program wrote it; None for what SLURM and the launchers wrote."""
    cause: Cause | None = None
    """The cause, where the exception itself stated it."""
    earlier: Sequence[str] = ()
    """The exceptions that led to this one."""


@dataclass(frozen=True)
class Evidence:
    """All that is known of an attempt that has ended without a valid result."""

    state: str = ""
    """SLURM's, if it still knows the job."""
    step_states: Sequence[str] = ()
    exit_code: str = ""
    cancelled: bool = False
    """By `hpcbench cancel`."""
    hosts: Sequence[str] = ()
    """Empty if the attempt never started."""
    ended: Ended | None = None
    logs: Sequence[Log] = ()
    errors: Sequence[Log] = ()
    """The ranks' exceptions, earliest first."""
    nccl_logs: Sequence[Log] = ()
    """Where NCCL wrote its warnings, if not to the nodes' logs."""
    node_ends: Sequence[NodeEnd] = ()
    """Earliest first."""
    invalid: str = ""
    """What its result's self-checks found."""
    damaged: str = ""
    """Why its result cannot be read."""

    @property
    def launch_logs(self) -> list[Log]:
        return [log for log in self.logs if log.path.endswith(LAUNCH_LOG)]

    def host(self, end: NodeEnd) -> str:
        return self.hosts[end.node] if 0 <= end.node < len(self.hosts) else "?"


@dataclass(frozen=True)
class Clue:
    """One possible explanation."""

    cause: Cause
    line: str
    log: Log | None = None
    advice: str = ""
    nodes: tuple[str, ...] = ()


def search(
    logs: Sequence[Log], symptoms: Sequence[Symptom], *, warnings: bool = False
) -> Iterator[Clue]:
    """The first line of each log that shows each symptom."""
    for symptom in symptoms:
        for log in logs:
            for found in symptom.pattern.finditer(log.text):
                line = line_at(log.text, found.start())
                if warnings or not is_warning(line):
                    if symptom.meaning:
                        line = f"{log_lines.clean(line, 390)} ({symptom.meaning})"
                    yield Clue(symptom.cause, line, log, symptom.advice)
                    break


def by_exceptions(evidence: Evidence) -> Iterator[Clue]:
    """The best explanation of each exception, unless another rank's death would cause it too."""
    for error in _exceptions(evidence):
        yield from islice(_explanations(error, evidence), 1)


def _explanations(error: Log, evidence: Evidence) -> Iterator[Clue]:
    if error.cause:
        yield Clue(error.cause, error.text, error)
    logs = [log for log in evidence.logs if log.path == error.path]
    for exception, symptoms in EXPLAINED_IN_LOG.items():
        if re.search(exception, error.text):
            yield from search(logs, symptoms)
    if re.search("(?i)NCCL error", error.text) and not re.search(r"Last error:\s*\S", error.text):
        logs += [log for log in evidence.nccl_logs if log.node in (error.node, None)]
        warned = [
            replace(log, text="\n".join(re.findall("(?m)^.*NCCL WARN.*", log.text))) for log in logs
        ]
        yield from search(warned, FROM_PROGRAM)
        if not _is_secondary(error):
            yield from search(warned, [NCCL_WARNING])
    for clue in search([error], FROM_PROGRAM, warnings=True):
        if clue.cause == "environment":  # torch only warns of a GPU that fails to start
            yield from search(evidence.logs, showing("hardware"), warnings=True)
        yield clue
    # Code that catches a failed import usually goes on without it.
    earlier = search([replace(error, text=text) for text in error.earlier], FROM_PROGRAM)
    yield from (clue for clue in earlier if clue.cause != "environment")
    if not _is_secondary(error) and not _exit_status(error):
        yield Clue("error", log_lines.headline(error.text), error)


def by_program(evidence: Evidence, ended: Ended) -> Iterator[Clue]:
    """Explanations, best first, for an attempt that nothing outside it stopped."""
    yield from _killed_for_memory(evidence)
    yield from by_exceptions(evidence)
    failed = [end for end in evidence.node_ends if end.status and not end.signal]
    if not failed:
        yield from search(evidence.launch_logs, FROM_SRUN)
    logs = [_first_hand(log) for log in evidence.logs if log.node]
    logs.sort(key=lambda log: not failed or log.node != evidence.host(failed[0]))
    # What one rank raised on losing its peer is not the last words of that peer.
    raised = {line for error in evidence.errors for line in error.text.splitlines()}
    endings = {log.path: replace(log, text=log_lines.ending(log.text, raised)) for log in logs}
    yield from search(list(endings.values()), FROM_PROGRAM)
    if ended.stopped == "hang":
        yield from search(logs, FROM_PROGRAM)
        yield from search(evidence.nccl_logs, [NETWORK_CARD])
        yield Clue("network", f"a rank hung: {ended.message}")
    for error in evidence.errors:
        ending = endings.get(error.path, replace(error, text=""))
        if (status := _exit_status(error)) and not _is_secondary(ending):
            yield Clue("error", _after(f"a rank exited with status {status}", ending), error)
    for log in logs:
        yield from _crashes(log, endings[log.path], evidence, ended)
    yield from search(logs, FROM_PROGRAM)
    yield from search([*logs, *evidence.nccl_logs], [NETWORK_CARD])
    yield from search([*_exceptions(evidence), *logs], SECONDARY)
    for end in evidence.node_ends[:1]:
        if end.signal:
            yield Clue("error", f"stopped by {_signal_name(end.signal)} before it had finished")
    for log in logs:
        if log.text.strip():
            ending = endings[log.path] if endings[log.path].text else log
            yield Clue("error", _after(f"exit status {ended.status}", ending), log)
    for log in evidence.launch_logs:
        if found := _SRUN_ERROR.search(log.text):
            yield Clue("error", found[0], log)
    yield Clue("error", f"exit status {ended.status}, and no output")


def _exceptions(evidence: Evidence) -> list[Log]:
    """The ranks' records or, where they keep none, the last exception in each node's log."""
    errors = [error for error in evidence.errors if not _is_consequence(error, evidence)]
    for log in () if evidence.errors else map(_first_hand, evidence.logs):
        if log.node and "Traceback (most recent call last)" in log.text:
            found = [replace(log, text=text) for text in log_lines.exceptions(log.text)]
            errors += ([each for each in found if not _is_secondary(each)] or found)[-1:]
    return errors


def _first_hand(log: Log) -> Log:
    """A log without the errors that only follow from the first."""
    return replace(log, text=log_lines.without_ignored(_until_timeout(log).text))


def _until_timeout(log: Log) -> Log:
    """After a collective has timed out, ranks go on with garbage, and may fail in any way."""
    found = re.search(f"{COLLECTIVE_TIMEOUT}.*", log.text)
    return replace(log, text=log.text[: found.end()]) if found else log


def _is_consequence(error: Log, evidence: Evidence) -> bool:
    words = error.text.strip().partition("\n")[0].partition(": ")[2]
    for log in evidence.logs:
        if log.path == error.path and words in log.text and words not in _until_timeout(log).text:
            return True
    return bool(CONSEQUENCE.search(error.text))


def _is_secondary(log: Log) -> bool:
    return any(search([log], SECONDARY, warnings=True))


def _exit_status(error: Log) -> str:
    found = re.fullmatch(r"SystemExit: (-?\d+)", error.text)
    return found[1] if found else ""


def _killed_for_memory(evidence: Evidence) -> Iterator[Clue]:
    """The kernel's count may be of a neighbour's process, unless one of the job's own is gone."""
    for end in evidence.node_ends:
        if end.oom_kills > 0:
            node = evidence.host(end)
            log = next((log for log in evidence.logs if log.node == node), None)
            killed = log and re.search(r"failed \(exitcode: -9\)|\bKilled\b", log.text)
            if killed or end.status == 128 + signal.SIGKILL:
                line = f"the kernel of {node} ran out of memory and killed a process"
                yield Clue("host-oom", line, log)


def _crashes(log: Log, ending: Log, evidence: Evidence, ended: Ended) -> Iterator[Clue]:
    """A node's processes that crashed or were killed, with what they printed before."""
    deaths = [
        (f"local rank {rank} on {log.node}", _signal_name(int(number)))
        for number, rank in _KILLED.findall(log.text)
    ]
    statuses = [end.status for end in evidence.node_ends if evidence.host(end) == log.node]
    for status in statuses if evidence.node_ends else [ended.status]:
        if (name := _signal_name(status - 128)) in _CRASHES:
            deaths.append(("the program", name))
    for who, name in deaths:
        how = f"{who} was killed by {name}"
        if name == "SIGABRT" and _is_secondary(ending):
            continue  # a library aborts a rank that has lost its network
        if name == "SIGABRT" or (name != "SIGKILL" and log_lines.complaint(ending.text)):
            how = _after(how, ending)
        yield Clue("shared-memory" if name == "SIGBUS" else "error", how, log)


def _after(how: str, ending: Log) -> str:
    words = log_lines.complaint(ending.text) or ending.text.strip().rpartition("\n")[2]
    return f"{how}, after: {log_lines.clean(words)}" if words else how


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
