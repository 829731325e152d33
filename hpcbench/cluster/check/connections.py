"""The first step of a check's job: can the nodes reach each other, and over which interfaces?

It runs on the first node, in the conductor, and directs a `node_agent` on every node.
"""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from hpcbench.cluster.check.records import (
    FASTER_INTERFACE,
    LAUNCH,
    RANKS,
    RENDEZVOUS,
    Connection,
    Connections,
    NodeAddresses,
)
from hpcbench.cluster.kit.reachability import Outcome
from hpcbench.launch.allocation import step_environment
from hpcbench.launch.results.network_use import shared_interfaces
from hpcbench.slurm.batch_script import srun_command
from hpcbench.slurm.client import node_address
from hpcbench.store.job import Job

_SILENCE_S = 90
"""How long srun may say nothing. A prolog, or Python on a cold file system, can take a minute."""
_PEERS = 7
_INTERFACES_TIMED = 4
_WINDOWS, _WINDOW_S = 3, 0.3


class Agents:
    """The agents of one srun step."""

    def __init__(self, srun: Sequence[str], device: str, nodes: Sequence[str]) -> None:
        self.nodes = nodes
        self.ports: dict[str, int] = {}
        self.silent: dict[str, str] = {}
        """The nodes that gave no answer, and srun's reason if it gave one."""
        agent = ["-P", "-m", "hpcbench.cluster.check.node_agent", device, os.urandom(8).hex()]
        self._step = subprocess.Popen(
            [*srun, sys.executable, *agent],
            env=step_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def addresses(self) -> dict[str, NodeAddresses]:
        found: dict[str, dict[str, Any]] = {node: {"interfaces": {}} for node in self.nodes}
        for message in self._answers():
            if "interface" in message:
                found[message["node"]]["interfaces"][message["interface"]] = message["address"]
            else:
                found[message["node"]] |= message
                self.ports[message["node"]] = message["port"]
        return {node: NodeAddresses.model_validate(facts) for node, facts in found.items()}

    def attempt(self, tries: Sequence[Connection], seconds: float = 0) -> list[Outcome]:
        """Make these connections, all at once, and receive through each for `seconds`."""
        by_node: dict[str, list[Connection]] = {node: [] for node in self.nodes}
        orders: dict[str, list[dict[str, Any]]] = {node: [] for node in self.nodes}
        for each in tries:
            by_node[each.node].append(each)
            order = {"peer": each.peer, "address": each.address, "port": self.ports[each.peer]}
            orders[each.node].append(order | {"seconds": seconds})
        with suppress(BrokenPipeError):
            print(json.dumps(orders), file=self._step.stdin, flush=True)
        outcomes = {}
        for message in self._answers():
            if "index" in message:
                tried = by_node[message["node"]][message["index"]]
                outcomes[tried] = Outcome(message["error"], message["bytes_per_s"])
        # An agent that fell silent is reported once, through `silent`.
        return [outcomes.get(each, Outcome()) for each in tries]

    def close(self) -> None:
        with suppress(BrokenPipeError):
            assert self._step.stdin
            self._step.stdin.close()
        try:
            self._step.wait(0 if self.silent else 20)
        except subprocess.TimeoutExpired:
            self._step.terminate()

    def _read(self) -> None:
        for line in self._step.stdout or ():
            self._lines.put(line)
        self._lines.put(None)

    def _answers(self) -> Iterator[dict[str, Any]]:
        """Messages, until every node is done. Other output goes on to the job's log."""
        waiting = set(self.nodes)
        while waiting and not self.silent:
            try:
                line = self._lines.get(timeout=_SILENCE_S)
            except Empty:
                self.silent = dict.fromkeys(sorted(waiting), f"no answer in {_SILENCE_S} s")
                line = None
            if line is None:
                self._lines.put(None)
                return
            if found := re.search(r'\{"node".*\}', line):
                message = json.loads(found[0])
                yield message
                if "done" in message:
                    waiting.discard(message["node"])
                continue
            print(line, end="", file=sys.stderr)
            if failed := re.search(r"failed on node (\S+): (.+)", line):
                self.silent[failed[1]] = failed[2].strip().lower()


def plan_connections(nodes: dict[str, NodeAddresses], rendezvous: str) -> list[Connection]:
    """Each node tries the rendezvous, and its next few neighbours by every route."""
    names = list(nodes)
    shared = shared_interfaces([each.interfaces for each in nodes.values()])
    tries = [
        Connection(node=node, peer=names[0], route=RENDEZVOUS, address=rendezvous) for node in names
    ]
    for index, node in enumerate(names):
        for peer in [*names[index + 1 :], *names[:index]][:_PEERS]:
            routes = {name: nodes[peer].interfaces[name] for name in shared}
            tries += [
                Connection(node=node, peer=peer, route=route, address=address)
                for route, address in (routes | {RANKS: nodes[peer].ranks_address}).items()
                if address
            ]
    return tries


def try_connections(job: Job, hosts: Sequence[str]) -> Connections:
    """Start an agent on each of the job's nodes, and have them try each other."""
    srun = srun_command(job.slurm, job.resources, shared=False)
    with closing(Agents(srun, job.workload.device, hosts)) as agents:
        return _survey(agents, job.slurm.hostname_suffix)


def _survey(agents: Agents, suffix: str) -> Connections:
    first = agents.nodes[0]
    nodes = agents.addresses()
    tried = []
    if len(agents.ports) == len(nodes):
        tries = plan_connections(nodes, node_address(first, suffix))
        for each, outcome in zip(tries, agents.attempt(tries), strict=True):
            tried.append(each.model_copy(update={"error": outcome.error}))
        tried += [
            Connection(node=node, peer=node, route=RANKS, address="", error="no such interface")
            for node, facts in nodes.items()
            if not facts.ranks_address
        ]
    tried += [
        Connection(node=first, peer=node, route=LAUNCH, address=node_address(node), error=reason)
        for node, reason in agents.silent.items()
    ]
    found = Connections(nodes=nodes, tried=tried)
    usable = [name for name in nodes[first].interfaces if found.works(name)]
    if found.blocking:
        suffixes = {name: _suffix(first, nodes[first].interfaces[name]) for name in usable}
        return found.model_copy(update={"suffixes": {k: v for k, v in suffixes.items() if v}})
    usable.sort(key=lambda name: (name != nodes[first].ranks_interface, name))
    rates = _rates(agents, nodes, usable[:_INTERFACES_TIMED]) if len(usable) > 1 else {}
    return found.model_copy(update={"bytes_per_s": rates})


def _rates(agents: Agents, nodes: dict[str, NodeAddresses], names: list[str]) -> dict[str, float]:
    """Each interface's best rate between any of a few pairs, so that a slow node has no say."""
    pairs = list(zip(agents.nodes[0:4:2], agents.nodes[1:4:2], strict=False))
    best = dict.fromkeys(names, 0.0)
    for window in range(2 * _WINDOWS):
        # The first is the ranks' own. If it looks slow, it may only have been disturbed.
        if window >= _WINDOWS and FASTER_INTERFACE * best[names[0]] >= max(best.values()):
            break
        for name in names:
            tries = [
                Connection(node=node, peer=peer, route=name, address=nodes[peer].interfaces[name])
                for node, peer in (pair[::-1] if window % 2 else pair for pair in pairs)
            ]
            rates = [each.bytes_per_s or 0 for each in agents.attempt(tries, _WINDOW_S)]
            best[name] = max(best[name], *rates)
    return {name: rate for name, rate in best.items() if rate}


def _suffix(node: str, address: str) -> str:
    with suppress(OSError):
        name, aliases, _ = socket.gethostbyaddr(address)
        return next((each[len(node) :] for each in (name, *aliases) if each.startswith(node)), "")
    return ""
