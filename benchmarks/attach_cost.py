"""What measuring a script from outside adds to a step: a tiny loop with and without, in turns."""

import json
import sys
import time
from pathlib import Path
from statistics import median

from attach_accuracy import WARMUP, make_loop, run_script


def measure(device: str, out: str) -> None:
    """In the job, whose own probe is detached, so that one can come and go."""
    from hpcbench.probe.attach import session

    own = session.start()
    own.detach()

    def step_s() -> float:
        loop, times = make_loop(device, width=2, layers=1), []
        for _ in range(1000):
            began = time.perf_counter()
            next(loop)
            times.append(time.perf_counter() - began)
        return median(times[WARMUP:])

    pairs = []
    for _ in range(7):
        plain_s = step_s()
        attached = session.Session(own.settings)
        pairs.append((step_s() - plain_s, plain_s))
        attached.program_ended(None)
    Path(out).write_text(json.dumps(sorted(pairs)[3]))


if sys.argv[1:2] == ["rank"]:
    measure(*sys.argv[2:])
else:
    from local_runs import parser

    _, (cost_s, plain_s) = run_script(__file__, parser(__doc__).parse_args().device, steps=10**6)
    print(f"attaching costs {cost_s * 1e6:.0f} µs a step, in a loop of {plain_s * 1e6:.0f} µs")
