"""Whether every node can reach the first one, found in seconds rather than by a timeout."""

import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TypedDict

import psutil

_TRIES = 5
_PAUSE_S = 2
_TIMEOUT_S = 4


class Route(TypedDict):
    """One way in which the ranks will contact the first node."""

    addresses: list[str]
    """One of them must answer."""
    variable: str
    """The variable that chose their interface; empty for the rendezvous itself."""
    others: dict[str, str]
    """Addresses to try in their place, by the `--set` that would choose each."""


def routes(
    address: str, plain_address: str, device: str, environment: Mapping[str, str]
) -> list[Route]:
    """The rendezvous address, and this node's addresses on the interface that the job names.

    `plain_address` is the rendezvous address without `slurm.hostname_suffix`.
    """
    variable = "GLOO_SOCKET_IFNAME" if device == "cpu" else "NCCL_SOCKET_IFNAME"
    setting = environment.get(variable, "")
    names = tuple(name for name in setting.lstrip("=").split(",") if name)
    by_prefix = device != "cpu" and not setting.startswith("=")
    own = {
        interface: each.address
        for interface, found in psutil.net_if_addrs().items()
        for each in reversed(found)
        if each.family == socket.AF_INET
    }
    chosen = [name for name in own if (name.startswith(names) if by_prefix else name in names)]
    no_suffix = {"slurm.hostname_suffix=''": plain_address} if plain_address != address else {}
    ways = [Route(addresses=[address], variable="", others=no_suffix)]
    # NCCL's `^` lists the interfaces to avoid, which leaves the choice to NCCL.
    if chosen and "^" not in setting:
        others = {
            f"slurm.env.{variable}={name}": each
            for name, each in own.items()
            if name not in chosen and not each.startswith("127.")
        }
        ways.append(
            Route(addresses=[own[name] for name in chosen], variable=variable, others=others)
        )
    return ways


@contextmanager
def answering(token: str, ways: Sequence[Route]) -> Iterator[int]:
    """A port on which this node answers with `token`, so that no other is taken for it."""
    if {address for way in ways for address in way["addresses"]} == {"127.0.0.1"}:
        server = socket.create_server(("127.0.0.1", 0))
    elif socket.has_dualstack_ipv6():
        server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        server = socket.create_server(("", 0))

    def answer() -> None:
        while server.fileno() >= 0:
            with suppress(OSError), server.accept()[0] as caller:
                caller.sendall(token.encode())

    with server:
        server.listen(socket.SOMAXCONN)
        server.settimeout(5)
        threading.Thread(target=answer, daemon=True).start()
        yield server.getsockname()[1]


class Probe(threading.Thread):
    """Tries the routes while the program starts. `problem` and `advice` describe a failure."""

    def __init__(
        self, ways: Sequence[Route], port: int, token: str, hosts: Sequence[str], node: int
    ) -> None:
        super().__init__(daemon=True)
        self.problem = self.advice = ""
        self._ways, self._port, self._token = ways, port, token.encode()
        self._first, self._own = hosts[0], hosts[node]
        # The first node waits longer, since another node's report says more than its own.
        self._tries = _TRIES if node else 2 * _TRIES

    def run(self) -> None:
        for way in self._ways:
            if reason := self._fails(way["addresses"], self._tries):
                variable = way["variable"]
                working = (
                    key for key, other in way["others"].items() if not self._fails([other], 1)
                )
                unknown = f"env.{variable}=INTERFACE" if variable else "hostname_suffix=SUFFIX"
                setting = next(working, f"slurm.{unknown}")
                self.advice = (
                    f"use a network that joins the nodes, with --set {setting}; or, if the node "
                    f"is at fault, add --set slurm.options.exclude={self._own}"
                )
                address = way["addresses"][0] + (f" ({variable})" if variable else "")
                self.problem = f"{self._own} cannot reach {self._first} at {address}: {reason}"
                return

    def _fails(self, addresses: Sequence[str], tries: int) -> str:
        reason = ""
        for attempt in range(max(tries, len(addresses))):
            time.sleep(_PAUSE_S if attempt else 0)
            target = addresses[attempt % len(addresses)], self._port
            try:
                with socket.create_connection(target, _TIMEOUT_S) as connection:
                    if connection.recv(len(self._token), socket.MSG_WAITALL) == self._token:
                        return ""
                reason = "another machine answers there"
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", None) or str(error)
        return reason
