"""One rank of a built-in workload: `torchrun ... -m hpcbench.workloads`."""

import os
import sys

from hpcbench.errors import HpcbenchError
from hpcbench.recorder import Recorder
from hpcbench.store.job import Job


def main() -> None:
    with Recorder() as recorder:
        measurement = recorder.measurement
        if measurement.settings is None:
            raise HpcbenchError("this runs inside a job; start one with `hpcbench submit`")
        job = Job.load(measurement.settings.folder)
        # From a cold shared file system, these imports can take minutes.
        with measurement.computing("loading libraries"):
            from hpcbench.workloads.engines import engine
        engine.run(job, recorder)
    engine.leave_group()
    # Skip the clean-up: destroying the DDP wrapper can deadlock with gloo's threads on the GIL.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
