"""The built-in engine, for `driver.py`."""

from accelerate.state import AcceleratorState, GradientState

from hpcbench import Recorder
from hpcbench.store.job import Job
from hpcbench.workloads.engines import engine


def attempt(folder):
    try:
        with Recorder() as recorder:
            engine.run(Job.load(folder), recorder)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
