"""A job script's `sitecustomize`. It takes all that the probe needs from the file beside it.

So PYTHONPATH is the one variable that must reach a process, through mpirun, ssh or a container.
A job may start any Python, also one too old for the probe, so the syntax here suits them all.
"""

import os
import sys


def _arrive():  # type: () -> None
    if sys.version_info < (3, 9):  # noqa: UP036
        return
    here = os.path.dirname(__file__)  # noqa: PTH120
    # It stays open, by which the conductor sees from outside that the process has the probe.
    descriptor = os.open(here + "/variables", os.O_RDONLY)
    text = os.fsdecode(os.read(descriptor, os.fstat(descriptor).st_size))
    probe, always, for_training = text.split("\0\0")
    # The variable does not pass every launcher. The folder is listed, since a network file system
    # remembers that a name was missing.
    is_training = "_HPCBENCH_TRAINING" in os.environ
    is_training = is_training or "training" in os.listdir(here + "/../marks")  # noqa: PTH208
    for variables in (always, for_training) if is_training else (always,):
        for word in variables.split("\0"):
            name, _, value = word.partition("=")
            os.environ[name] = value
    sys.path[:] = [probe if entry == here else entry for entry in sys.path]
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
    if is_training:
        from hpcbench.probe.job_script import marks

        marks.follow_process()


if __name__ == "sitecustomize":
    _arrive()
