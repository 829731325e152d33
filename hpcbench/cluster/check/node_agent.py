"""The task on each node that tries TCP connections to the others, before torch is involved.

srun carries its messages, one JSON object a line, so they need neither the network under test nor
a shared file system. Its lines stay short, since srun interleaves long ones.
"""

import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from hpcbench.cluster.kit.network import interfaces, ranks_address

_ANSWER_S = 5
_BLOCK_BYTES = 2**20
_LEAST_BYTES = 2**16
"""Fills a packet at any MTU, so that a link which drops large ones does not pass."""


def main(device: str, token: str) -> None:
    name = os.environ["SLURMD_NODENAME"]
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    server = socket.create_server(("", 0), family=family, dualstack_ipv6=family != socket.AF_INET)
    threading.Thread(target=_serve, args=(server, name, token), daemon=True).start()

    def say(**message: Any) -> None:
        print(json.dumps({"node": name, **message}), flush=True)

    addresses = interfaces()[0]
    for interface, address in addresses.items():
        say(interface=interface, address=address)
    interface, address, setting = ranks_address(device, addresses, os.environ)
    port = server.getsockname()[1]
    say(done=True, port=port, ranks_interface=interface, ranks_address=address, setting=setting)
    with ThreadPoolExecutor(64) as pool:
        for line in sys.stdin:
            tries = json.loads(line).get(name, [])
            outcomes = pool.map(lambda each: _try(token, **each), tries)
            for index, outcome in enumerate(outcomes):
                say(index=index, **outcome)
            say(done=True)


def _serve(server: socket.socket, name: str, token: str) -> None:
    def answer(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(_ANSWER_S)
            request = connection.recv(len(token) + 1, socket.MSG_WAITALL)
            if request[:-1] == token.encode():
                connection.sendall(f"{name}\n".encode())
                connection.recv(1)  # so that the name travels alone
                connection.sendall(bytes(_LEAST_BYTES))
                block = bytes(_BLOCK_BYTES)
                while request.endswith(b"+"):  # until the other end closes
                    connection.sendall(block)

    while True:
        threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()


def _try(token: str, peer: str, address: str, port: int, seconds: float) -> dict[str, Any]:
    """Connect to a peer, and receive from it for `seconds`. Returns the rate or the error."""
    silence = f"no answer in {_ANSWER_S} s"
    try:
        with socket.create_connection((address, port), _ANSWER_S) as connection:
            connection.sendall(token.encode() + (b"+" if seconds else b"."))
            greeting = f"{peer}\n".encode()
            if connection.recv(len(greeting)) != greeting:
                return {"error": "another machine answered"}
            silence = "small packets arrive and large ones do not, as when MTUs differ"
            received, buffer, began = 0, bytearray(_BLOCK_BYTES), time.perf_counter()
            connection.sendall(b".")
            while received < _LEAST_BYTES or time.perf_counter() - began < seconds:
                if not (count := connection.recv_into(buffer)):
                    return {"error": "the connection was closed"}
                received += count
            return {"bytes_per_s": received / (time.perf_counter() - began)}
    except socket.gaierror:
        return {"error": "the name does not resolve"}
    except OSError as error:
        return {"error": error.strerror.lower() if error.strerror else silence}


if __name__ == "__main__":
    main(*sys.argv[1:])
