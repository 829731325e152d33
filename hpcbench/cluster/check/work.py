"""What a check's job does with its nodes."""

import os

from hpcbench.cluster.check.connections import try_connections
from hpcbench.launch.attempt import Ending, RunningAttempt
from hpcbench.launch.supervisor import run_program

FOR_BUILT_IN = "for_built_in"
"""Among the `workload.vars` of a check whose spec has a built-in workload."""


def run_check(attempt: RunningAttempt) -> Ending:
    """Try the connections between the nodes, and then run the ranks, unless they could not meet."""
    built_in = FOR_BUILT_IN in attempt.job.workload.vars
    if attempt.job.run.nodes == 1:
        return run_program(attempt, as_built_in=built_in)
    connections = try_connections(attempt.job, attempt.allocation.hosts)
    if stopped := attempt.told_to_stop():
        return Ending(1, stopped)  # agents that were stopped say nothing about the network
    connections.write(attempt.folder)
    if connections.blocking:
        return Ending(1, message="the nodes cannot reach each other, so no rank was started")
    # Under the user's own NCCL_DEBUG=WARN, NCCL would not say which network it takes. The ranks
    # inherit this process's environment, and a check's job holds no other attempt.
    for name in list(os.environ):
        if name.startswith("NCCL_DEBUG"):
            del os.environ[name]
    return run_program(attempt, as_built_in=built_in)
