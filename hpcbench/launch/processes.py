"""Finding and ending an attempt's processes, which torchrun scatters over separate sessions.

The node's launcher uses this, so on Linux it needs only the standard library, from Python 3.9.
"""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARK = "HPCBENCH_PROCESS_MARK"
"""Inherited by everything that a node's launcher starts, so that even orphans can be found."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_KILL_S = 0.2
_POLL_S = 0.02


class Process(NamedTuple):
    """One that is running, and so not a zombie."""

    pid: int
    parent: int
    mark: str
    """Empty if it has none, or is another user's."""


def catch_stop_signals(
    further: int | None = None, then: Callable[[], None] = lambda: None
) -> list[int]:
    """From now on, signals that ask this process to stop are added to the returned list."""
    signals: list[int] = []

    def catch(number: int, _: object) -> None:
        signals.append(number)
        then()

    for number in (*_STOP_SIGNALS, further or signal.SIGTERM):
        with suppress(OSError, ValueError):  # SIGKILL cannot be caught
            signal.signal(number, catch)
    return signals


def exit_status(returncode: int) -> int:
    """As a shell reports it: 128 plus the signal, for a process that was killed."""
    return returncode if returncode >= 0 else 128 - returncode


def end_processes(mark: str, root: int | None = None, grace_s: float = 0) -> None:
    """End the descendants of `root`, and every process whose mark starts with `mark`."""
    for _ in range(5):  # a process can fork while it is being ended
        pids = _find(mark, root)
        if not pids:
            return
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM if grace_s else signal.SIGKILL)
        deadline = time.monotonic() + (grace_s or _KILL_S)
        while any(map(_exists, pids)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        grace_s = 0


def pause_processes(mark: str, root: int) -> None:
    """Stop what `end_processes` would end, so that none of it sees another's end."""
    paused: set[int] = set()
    for _ in range(5):  # a process can fork while the others are being stopped
        pids = _find(mark, root) - paused
        if not pids:
            return
        # Parents first, as far as ids tell: a shell with job control goes on if its child stops.
        for pid in sorted(pids):
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
        paused |= pids


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes of this one's control group the kernel has killed for memory."""
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
        for line, place in (
            (r"\bmemory\b[^:]*:(.*)", "memory{}/memory.oom_control"),
            (r"(?m)^0::(.*)", ".{}/memory.events"),
        ):
            if group := re.search(line, groups):
                events = (root / "sys/fs/cgroup" / place.format(group[1])).read_text()
                return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", events)))
    return 0


def _find(mark: str, root: int | None) -> set[int]:
    running = list(_from_proc() if sys.platform == "linux" else _from_psutil())
    found = {process.pid for process in running if process.mark.startswith(mark)}
    children = defaultdict(list)
    for process in running:
        children[process.parent].append(process.pid)
    parents = [] if root is None else [root]
    while parents:
        generation = children.pop(parents.pop(), [])
        found.update(generation)
        parents += generation
    return found


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _from_proc() -> Iterator[Process]:
    prefix = f"{MARK}=".encode()
    for folder in Path("/proc").iterdir():
        if not folder.name.isdigit():
            continue
        try:
            # The program's name comes before these, in brackets, and may hold any character.
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
        except (OSError, ValueError):  # it has ended meanwhile
            continue
        if state == b"Z":
            continue
        variables = []
        with suppress(OSError):
            variables = (folder / "environ").read_bytes().split(b"\0")
        mark = next((each[len(prefix) :] for each in variables if each.startswith(prefix)), b"")
        yield Process(int(folder.name), int(parent), os.fsdecode(mark))


def _from_psutil() -> Iterator[Process]:
    """macOS has no /proc. Only `--local` runs there, in hpcbench's own Python."""
    import psutil

    for process in psutil.process_iter(["ppid", "status", "environ"]):
        facts = process.info
        if facts["status"] != psutil.STATUS_ZOMBIE:
            yield Process(process.pid, facts["ppid"], (facts["environ"] or {}).get(MARK, ""))
