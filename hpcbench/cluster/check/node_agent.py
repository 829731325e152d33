"""The task on each node that tries TCP connections to the others, before torch is involved.

srun carries its messages, one JSON object a line, so they need neither the network under test nor
a shared file system. Its lines stay short, since srun interleaves long ones.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hpcbench.cluster.kit.interfaces import ranks_address, usable_addresses
from hpcbench.cluster.kit.reachability import Outcome, answering, try_connection
from hpcbench.cluster.kit.topology import host_name


def main(device: str, token: str) -> None:
    name = host_name()

    def say(**message: Any) -> None:
        print(json.dumps({"node": name, **message}), flush=True)

    def obey(order: dict[str, Any]) -> Outcome:
        peers_token = f"{token}/{order['peer']}"
        return try_connection(order["address"], order["port"], peers_token, order["seconds"])

    # Each node has a token of its own, so that two with one address do not pass for each other.
    with answering(f"{token}/{name}") as port, ThreadPoolExecutor(64) as pool:
        addresses = usable_addresses()
        for interface, address in addresses.items():
            say(interface=interface, address=address)
        interface, address, setting = ranks_address(device, addresses, os.environ)
        say(done=True, port=port, ranks_interface=interface, ranks_address=address, setting=setting)
        for line in sys.stdin:
            orders = json.loads(line).get(name, [])
            for index, outcome in enumerate(pool.map(obey, orders)):
                say(index=index, **outcome._asdict())
            say(done=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
