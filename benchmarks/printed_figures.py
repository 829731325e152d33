"""The memory and time that it takes to read figures from very large logs, against a small one."""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from hpcbench.launch.results.printed_result import Program, printed_measurement
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand

LINE = "iter 7: loss 3.1000, time 900.00ms, mfu 31.00%\n"
LOGS = {
    "1,000 matches": [LINE] * 1000,
    "2 million matches": [LINE * 1000] * 2000,
    "one line of 1 GB": ["x" * 10**6] * 1000 + [LINE],
}


def read(log: Path) -> tuple[float, float]:
    """The CPU seconds, and the process's peak memory in MB."""
    spec = Spec.model_validate({"workload": {"command": "train", "output": "nanogpt"}})
    (job,) = make_jobs(spec, expand(spec), "cpu")
    assert job.workload.output
    started = time.process_time()
    timed = printed_measurement(Program.of(job), job.workload.output, [log])
    assert timed.metrics.step_time_s == 0.9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - started, peak / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    for name, parts in LOGS.items():
        with tempfile.NamedTemporaryFile("w") as log, ProcessPoolExecutor(1) as pool:
            log.writelines(parts)
            log.flush()
            seconds, megabytes = pool.submit(read, Path(log.name)).result()
        print(f"{name:<20}{seconds:6.1f} s{megabytes:6.0f} MB")
