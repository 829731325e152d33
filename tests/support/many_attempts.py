"""A program for torchrun that runs the built-in engine on several attempts' folders in turn.

Starting a rank takes longer than a tiny job does, so tests share the start. Beside each result,
each rank leaves `error-RANK.txt` if the attempt raised.
"""

import os
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

from accelerate.state import AcceleratorState, GradientState

from hpcbench import Recorder
from hpcbench.workloads.engines import engine


def run_each(folders, around=nullcontext):
    """`around(folder)` is a context manager for one attempt."""
    for folder in map(Path, folders):
        environment = dict(os.environ)
        os.environ["HPCBENCH_ATTEMPT"] = str(folder)
        try:
            with around(folder), Recorder() as recorder:
                engine.run(recorder.measurement.job, recorder)
        except Exception:
            (folder / f"error-{os.environ['RANK']}.txt").write_text(traceback.format_exc())
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(environment)
    engine.leave_group()


if __name__ == "__main__":
    run_each(sys.argv[1:])
