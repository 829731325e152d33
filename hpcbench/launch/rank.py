"""Runs one rank's program as Python would, and records the exception that ends it.

It runs in the user's Python, so it needs only the standard library. Its arguments are:

    --module MODULE [ARG ...]   as `python -m`
    COPY ORIGINAL [ARG ...]     the script's copy runs, as if it were the original
    --own MODULE                one of hpcbench's own modules
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import linecache
import os
import runpy
import sys
import types
from pathlib import Path

from hpcbench.launch import rank_guards
from hpcbench.probe import failures
from hpcbench.probe.attach import session

ARGUMENTS_VARIABLE = "HPCBENCH_ARGUMENTS"
"""Arguments with a credential come this way, since any user of a node can read a command line."""


def main() -> None:
    own_pid = os.getpid()
    try:
        _run_rank(sys.argv[1], sys.argv[2:])
    except BaseException as error:
        if not failures.is_success(error) and os.getpid() == own_pid and _is_a_rank():
            failures.record(error)
        raise


def _is_a_rank() -> bool:
    """If not, it is the one process of its node, and starts the ranks itself."""
    return "GROUP_RANK" in os.environ


def _run_rank(kind: str, arguments: list[str]) -> None:
    cores = os.environ.get("HPCBENCH_RANK_CORES")
    if cores:
        os.sched_setaffinity(0, json.loads(cores)[int(os.environ["LOCAL_RANK"])])
    sys.argv = [*arguments, *json.loads(os.environ.pop(ARGUMENTS_VARIABLE, "[]"))]
    if kind == "--own":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    is_a_rank = _is_a_rank()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        rank_guards.name_ranks_as_srun_would()
        rank_guards.redirect_rendezvous()
    if is_a_rank:
        rank_guards.watch_for_own_ranks()
    with rank_guards.requiring_steps(session.start() if is_a_rank else None):
        if kind == "--module":
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            _run_script(Path(kind), sys.argv[0])


def _run_script(copy: Path, original: str) -> None:
    """The code bears the original's name, by which Hydra and others find the files around it."""
    sys.path.insert(0, str(Path(original).resolve().parent))
    source = copy.read_bytes()
    code = compile(source, original, "exec", dont_inherit=True)
    # `inspect`, and so TorchScript and Triton, must read the code that runs, not a later edit.
    lines = importlib.util.decode_source(source).split("\n")
    linecache.cache[original] = len(source), None, [f"{line}\n" for line in lines], original
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = original
    script.__loader__ = importlib.machinery.SourceFileLoader("__main__", original)
    exec(code, script.__dict__)
