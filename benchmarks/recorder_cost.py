"""What the Recorder adds to a step inside a job: a loop with and without it, alternating."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

STEPS = 20_000


def measure(device: str, out: str) -> None:
    """In the job: 20,000 steps that do next to nothing, with every part of the Recorder in use."""
    import torch

    from hpcbench import Recorder

    loss = torch.ones((), device=device)
    began = time.perf_counter()
    for _ in range(STEPS):
        loss.neg_()
    plain_s = time.perf_counter() - began
    with Recorder() as recorder:
        began = time.perf_counter()
        steps = 0
        for _ in recorder.timed(range(2 * STEPS)):
            steps += 1
            loss.neg_()
            for phase in ("forward", "backward", "optimizer"):
                recorder.mark(phase)
            recorder.step(samples=16, tokens=2048, loss=loss)
        recorded_s = time.perf_counter() - began
    with Path(out).open("a") as stream:
        print(recorded_s / steps - plain_s / STEPS, file=stream)


if sys.argv[1:2] == ["rank"]:
    measure(*sys.argv[2:])
else:
    from local_runs import parser, run_spec

    given = parser(__doc__).parse_args()
    with tempfile.NamedTemporaryFile("r") as costs:
        script = {"script": str(Path(__file__).resolve()), "args": ["rank", "{device}", costs.name]}
        run_spec(
            workload=script | {"device": given.device, "writes": costs.name},
            grid={"cpus_per_gpu": 1, "repeats": given.repeats},
            # A target that is never met keeps the stopping rule at work until the last step.
            measure={"target_error": 1e-9, "max_steps": STEPS},
        )
        print(f"the Recorder costs {median(map(float, costs)) * 1e6:.1f} µs a step")
