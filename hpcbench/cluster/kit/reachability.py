"""Whether one node can reach another, found in seconds over plain TCP rather than by a timeout.

One node is `answering`, and others `try_connection`. The caller sends a token, so that no other
machine is taken for the node, and no stranger can make it send. Every run on several nodes probes
its first node in this way; `check` also tries the other nodes, large packets and the rate.
"""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypedDict

from hpcbench.cluster.kit.interfaces import interface_variable, ipv4_addresses, is_chosen

_TIMEOUT_S = 5
_TRIES = 5
_PAUSE_S = 2

_GREETING = b"hpcbench\n"
_ONE_BLOCK, _STREAM = b".", b"+"
_LEAST_BYTES = 2**16
"""Fills a packet at any MTU, so that a link which drops large ones does not pass."""
_BLOCK_BYTES = 2**20


class Route(TypedDict):
    """One way in which the ranks will contact the first node."""

    addresses: list[str]
    """One of them must answer."""
    variable: str
    """The variable that chose their interface; empty for the rendezvous itself."""
    others: dict[str, str]
    """Addresses to try in their place, by the `--set` that would choose each."""


class Outcome(NamedTuple):
    """Of one connection."""

    error: str = ""
    bytes_per_s: float | None = None


@contextmanager
def answering(token: str, ways: Sequence[Route] = ()) -> Iterator[int]:
    """A port on which this node answers those who know `token`; on loopback, if all `ways` are."""
    if {address for way in ways for address in way["addresses"]} == {"127.0.0.1"}:
        server = socket.create_server(("127.0.0.1", 0))
    elif socket.has_dualstack_ipv6():
        server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        server = socket.create_server(("", 0))

    def serve() -> None:
        while server.fileno() >= 0:
            with suppress(OSError):
                caller, _ = server.accept()
                threading.Thread(target=_answer, args=(caller, token), daemon=True).start()

    with server:
        server.listen(socket.SOMAXCONN)
        server.settimeout(_TIMEOUT_S)  # closing a socket does not wake a thread in `accept`
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]


def _answer(caller: socket.socket, token: str) -> None:
    with caller, suppress(OSError):
        caller.settimeout(_TIMEOUT_S)
        if caller.recv(1024) != token.encode():
            return
        caller.sendall(_GREETING)
        request = caller.recv(1)  # only now, so that the greeting travels in a small packet
        if request == _ONE_BLOCK:
            caller.sendall(bytes(_LEAST_BYTES))
        elif request == _STREAM:
            block = bytes(_BLOCK_BYTES)
            while True:  # until the caller closes
                caller.sendall(block)


def try_connection(address: str, port: int, token: str, receive_s: float | None = None) -> Outcome:
    """Greet the node that is `answering` there.

    With `receive_s`, also receive from it for that long, and at least one large packet.
    """
    silence = f"no answer in {_TIMEOUT_S} s"
    try:
        with socket.create_connection((address, port), _TIMEOUT_S) as connection:
            connection.sendall(token.encode())
            if connection.recv(len(_GREETING)) != _GREETING:
                return Outcome("another machine answers there")
            if receive_s is None:
                return Outcome()
            silence = "small packets arrive and large ones do not, as when MTUs differ"
            return _receive(connection, receive_s)
    except (socket.gaierror, UnicodeError):  # the latter for a name that is malformed
        return Outcome("the name does not resolve")
    except OSError as error:
        return Outcome(error.strerror or silence)


def _receive(connection: socket.socket, seconds: float) -> Outcome:
    buffer = bytearray(_BLOCK_BYTES)
    received = 0
    began = time.perf_counter()
    connection.sendall(_STREAM if seconds else _ONE_BLOCK)
    while received < _LEAST_BYTES or time.perf_counter() - began < seconds:
        count = connection.recv_into(buffer)
        if not count:
            return Outcome("the connection was closed")
        received += count
    return Outcome(bytes_per_s=received / (time.perf_counter() - began))


def routes(
    address: str, plain_address: str, device: str, environment: Mapping[str, str]
) -> list[Route]:
    """The rendezvous address, and this node's addresses on the interface that the job names.

    `plain_address` is the rendezvous address without `slurm.hostname_suffix`.
    """
    rendezvous = Route(addresses=[address], variable="", others={})
    if plain_address != address:
        rendezvous["others"]["slurm.hostname_suffix=''"] = plain_address

    variable = interface_variable(device)
    value = environment.get(variable, "")
    primary: dict[str, str] = {}
    for name, own_address in ipv4_addresses():
        primary.setdefault(name, own_address)
    named = Route(addresses=[], variable=variable, others={})
    for name, own_address in primary.items():
        if is_chosen(name, device, value):
            named["addresses"].append(own_address)
        elif not own_address.startswith("127."):
            named["others"][f"slurm.env.{variable}={name}"] = own_address
    # NCCL's `^` lists the interfaces to avoid, which leaves the choice to NCCL.
    if not named["addresses"] or "^" in value:
        return [rendezvous]
    return [rendezvous, named]


class Probe(threading.Thread):
    """Tries the routes while the program starts. `problem` and `advice` describe a failure."""

    def __init__(
        self, ways: Sequence[Route], port: int, token: str, hosts: Sequence[str], node: int
    ) -> None:
        super().__init__(daemon=True)
        self.problem = self.advice = ""
        self._ways, self._port, self._token = ways, port, token
        self._first, self._own = hosts[0], hosts[node]
        # The first node waits longer, since another node's report says more than its own.
        self._tries = _TRIES if node else 2 * _TRIES

    def run(self) -> None:
        for way in self._ways:
            error = self._error(way["addresses"], self._tries)
            if not error:
                continue
            self.advice = (
                f"use a network that joins the nodes, with --set {self._other_setting(way)}; or, "
                f"if the node is at fault, add --set slurm.options.exclude={self._own}"
            )
            address = way["addresses"][0]
            if way["variable"]:
                address += f" ({way['variable']})"
            # Set last, since the launcher stops the program as soon as it sees this.
            self.problem = f"{self._own} cannot reach {self._first} at {address}: {error}"
            return

    def _other_setting(self, way: Route) -> str:
        """One that works in place of a route that fails, or else the form of one."""
        for setting, address in way["others"].items():
            if not self._error([address], tries=1):
                return setting
        if way["variable"]:
            return f"slurm.env.{way['variable']}=INTERFACE"
        return "slurm.hostname_suffix=SUFFIX"

    def _error(self, addresses: Sequence[str], tries: int) -> str:
        """Empty as soon as one of the addresses answers."""
        error = ""
        for turn in range(max(tries, len(addresses))):
            if turn:
                time.sleep(_PAUSE_S)
            error = try_connection(addresses[turn % len(addresses)], self._port, self._token).error
            if not error:
                break
        return error
