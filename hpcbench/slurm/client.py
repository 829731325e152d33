"""Running SLURM's programs, without the environment variables that would override options."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from hpcbench.errors import HpcbenchError

_JOB_VARIABLES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "TORCHELASTIC_")
_OPTION_VARIABLES = ("SBATCH_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_TAKE_A_CLUSTER = ("sacct", "scancel", "scontrol", "sinfo", "squeue")
"""A batch script names its own, and sacctmgr answers for all."""

_cluster: ContextVar[str | None] = ContextVar("cluster", default=None)


class SlurmError(HpcbenchError):
    """One of SLURM's programs failed or did not answer."""


def scrubbed(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` without an enclosing job's variables, or those that override options."""
    kept = {
        name: value
        for name, value in environment.items()
        if name in _KEPT or not name.startswith(_JOB_VARIABLES + _OPTION_VARIABLES + _GPU_VARIABLES)
    }
    # Without this, SLURM cuts long lists of array indices short.
    return kept | {"SLURM_BITSTR_LEN": "0"}


@contextmanager
def scrubbed_environment() -> Iterator[None]:
    """Scrub `os.environ` inside the block, since submitit passes it on to sbatch."""
    saved = dict(os.environ)
    os.environ.clear()
    os.environ.update(scrubbed(saved))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


@contextmanager
def exporting_all() -> Iterator[None]:
    """Have submitit call `sbatch --export=ALL` inside the block.

    Some sites wrap sbatch to add `--export=NONE`, and only a later option on the command line beats
    that. A subclass would not do: submitit makes an executor of its own for each array.
    """
    from submitit import SlurmExecutor

    name = "_make_submission_command"
    original = getattr(SlurmExecutor, name)
    setattr(SlurmExecutor, name, lambda _, script: ["sbatch", "--export=ALL", str(script)])
    try:
        yield
    finally:
        setattr(SlurmExecutor, name, original)


@contextmanager
def on_cluster(name: str | None) -> Iterator[None]:
    """Send this thread's queries inside the block to a `slurm.cluster`; None is the local one."""
    token = _cluster.set(name)
    try:
        yield
    finally:
        _cluster.reset(token)


def query(*argv: str, timeout_s: float = 60, stdin: str = "") -> str:
    """A SLURM program's standard output. Any failure raises `SlurmError`, with its message."""
    cluster = _cluster.get()
    if cluster and argv[0] in _TAKE_A_CLUSTER:
        argv = (argv[0], f"--clusters={cluster}", *argv[1:])
    try:
        done = subprocess.run(
            argv,
            input=stdin,
            env=scrubbed(os.environ),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except OSError as error:
        raise SlurmError(f"{argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]}: no answer within {timeout_s:g} s") from None
    if done.returncode:
        message = done.stderr.strip() or done.stdout.strip()
        raise SlurmError(message or f"{argv[0]}: exit status {done.returncode}")
    return done.stdout


def try_query(*argv: str) -> str:
    """A SLURM program's output; empty if it is absent, fails or takes over 6 s."""
    try:
        return query(*argv, timeout_s=6)
    except SlurmError:
        return ""


def job_nodes() -> list[str]:
    """Inside a job: the names of its nodes, this one first."""
    own = os.environ["SLURMD_NODENAME"]
    if os.environ["SLURM_JOB_NUM_NODES"] == "1":
        return [own]
    names = query("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"])
    return [own, *(name for name in names.split() if name != own)]


def node_address(node: str, suffix: str = "") -> str:
    """How other nodes reach one. Its name in SLURM need not resolve; its NodeAddr does."""
    if suffix:
        return node + suffix
    found = re.search(r"NodeAddr=(\S+)", try_query("scontrol", "show", "node", node))
    return found[1] if found else node
