"""`check`: one short job in a spec's own environment, to see whether the cluster is set up well."""

import logging
import math
import os
import shlex
import sys
from datetime import timedelta
from itertools import count
from pathlib import Path

from hpcbench.campaign import plan, resubmit
from hpcbench.campaign.cancel import cancel
from hpcbench.campaign.submit import submit
from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.cluster.check import findings
from hpcbench.cluster.check.records import CheckFinding, Checkup, Connections, RankMeasurements
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.slurm.batch_script import srun_command
from hpcbench.slurm.limits import Limits, find_limits
from hpcbench.slurm.planning import make_jobs
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.loading import as_spec
from hpcbench.store.folder import MANIFEST, SMOKE
from hpcbench.store.job import RESULT, Job
from hpcbench.store.result import read_result
from hpcbench.text import counted

logger = logging.getLogger(__name__)

MAX_NODES = 1024
_TIME = timedelta(minutes=5)
_PROGRAM = Path(findings.__file__).with_name("rank_program.py")


def check(spec: Spec | str | os.PathLike[str], *, nodes: int | None = None) -> Checkup:
    """Run the check on whole nodes, by default two, and wait for it.

    A fault of the cluster is one of the result's `findings`, not an exception.
    """
    spec = plan.with_site_variables(as_spec(spec))
    if nodes is not None and not 1 <= nodes <= MAX_NODES:
        raise InputError(f"--nodes: {nodes} is not from 1 to {MAX_NODES:,}")
    if spec.workload.device == "mps":
        raise InputError("workload.device: check runs on a SLURM cluster, which has no mps")
    limits = find_limits(spec.slurm)
    nodes, gpus_per_node, cpus_per_gpu = _shape(spec, limits, nodes)
    # Importing an image can take minutes.
    time = max(spec.slurm.time, _TIME) if spec.slurm.container else _TIME
    time = min(time, timedelta(seconds=limits.max_time_s)) if limits.max_time_s else time
    fitted = {"gpus_per_node": gpus_per_node, "time": time, "pack": False, "max_attempts": 1}
    spec = spec.model_copy(update={"slurm": spec.slurm.model_copy(update=fitted)})
    folders = (plan.default_folder(spec) / SMOKE / f"check-{number}" for number in count(1))
    folder = next(each for each in folders if not each.exists()).absolute()
    logger.info("Checking %s. This waits for its job; Ctrl-C cancels it.", counted(nodes, "node"))
    # What a campaign says of submitting and retrying its runs would only confuse here.
    resubmit.logger.addFilter(_is_not_info)
    try:
        status = submit(_check_spec(spec, nodes, cpus_per_gpu, folder), folder, wait=True)
    except KeyboardInterrupt:
        if (folder / MANIFEST).exists():
            cancel(folder)
        raise
    finally:
        resubmit.logger.removeFilter(_is_not_info)
    if status.runs[0].state not in ("done", "failed"):
        run = status.runs[0]
        cancel(folder)
        raise HpcbenchError(f"the check did not run: its job is {run.state}. {run.detail}".strip())
    built_in_or_recorder = spec.workload.built_in or spec.workload.timing == "recorder"
    return _conclude(status, needs_hpcbench=built_in_or_recorder)


def _is_not_info(record: logging.LogRecord) -> bool:
    return record.levelno != logging.INFO


def _shape(spec: Spec, limits: Limits, nodes: int | None) -> tuple[int, int, int]:
    """Nodes, GPUs a node and cores a GPU: whole nodes and the grid's most cores, within limits."""
    in_all = min(limits.max_gpus or math.inf, limits.max_cpus or math.inf)
    gpus = int(min(limits.gpus_per_node or spec.slurm.gpus_per_node, in_all))
    gpus = min(gpus, limits.cpus_per_node or gpus)
    most = int(min(limits.max_nodes or MAX_NODES, in_all / gpus))
    nodes = nodes or min(2, most)
    if nodes > most:
        raise InputError(f"--nodes: {nodes} is over the {most} that a job can have here")
    cpus = min(limits.cpus_per_node or math.inf, (limits.max_cpus or math.inf) / nodes)
    return nodes, gpus, int(min(max(spec.grid.cpus_per_gpu), cpus / gpus))


def _check_spec(spec: Spec, nodes: int, cpus_per_gpu: int, folder: Path) -> Spec:
    """The spec's `slurm` section and budget, around the check's own program."""
    device = "cpu" if spec.workload.device == "cpu" else plan.ON_SLURM
    results = str(folder / RankMeasurements.FILE)
    own = Spec.model_validate(
        {
            "name": spec.name,
            "workload": {
                "script": str(_PROGRAM),
                "args": [device, results],
                "timing": "wall",
                "device": device,
            },
            "grid": {"gpus": nodes * spec.slurm.gpus_per_node, "cpus_per_gpu": cpus_per_gpu},
        }
    )
    sections = {name: getattr(own, name) for name in ("workload", "grid", "batch", "measure")}
    spec, slurm = spec.model_copy(update=sections), spec.slurm
    if nodes == 1:
        return spec
    (job,) = make_jobs(spec, expand(spec), device)
    step = [sys.executable, "-P", "-m", "hpcbench.cluster.check.connections", str(folder), device]
    step += [slurm.hostname_suffix, *srun_command(slurm, job.resources, shared=False)]
    # Under the user's own NCCL_DEBUG=WARN, NCCL would not say which network it takes.
    setup = (*slurm.setup, "unset ${!NCCL_DEBUG*}", shlex.join(step))
    slurm = slurm.model_copy(update={"setup": setup})
    return spec.model_copy(update={"slurm": slurm})


def _conclude(status: Status, *, needs_hpcbench: bool) -> Checkup:
    run, folder = status.runs[0], status.folder
    attempt = status.campaign.attempt(run.run.id, run.attempt or 1).folder
    job = Job.load(attempt)
    connections = Connections.read(folder) or Connections()
    measured = RankMeasurements.read(folder) or RankMeasurements()
    result = read_result(attempt / RESULT) if run.state == "done" else None
    network = result.observed.network if result else None
    slow_nodes = list(findings.slow_links(measured.links, job.slurm))
    found = [
        *findings.unreachable(connections, job.slurm),
        *findings.environment(job, measured.ranks, needs_hpcbench=needs_hpcbench),
        # A slow node explains a slow all-reduce.
        *findings.slow_network(
            job, connections, network, [] if slow_nodes else measured.collectives
        ),
        *slow_nodes,
        *findings.slow_devices(job, measured.ranks),
        *findings.binding(job, measured.ranks),
        *findings.from_launch(result.warnings if result else (), measured.ranks),
    ]
    if not (result and measured.ranks) and not connections.blocking:
        found.append(_failure(run, folder))
    return Checkup(
        folder,
        findings.combined(found, job.slurm),
        measured.ranks,
        measured.links,
        measured.collectives,
        connections.bytes_per_s,
        network,
    )


def _failure(run: RunStatus, folder: Path) -> CheckFinding:
    cannot_meet = run.cause == "network" and run.verdict and run.verdict.advice
    return CheckFinding(
        check="unreachable" if cannot_meet else run.cause or "lost",
        nodes=list(run.verdict.nodes) if run.verdict else [],
        message=f"the job failed: {run.detail}"
        if run.cause
        else "the job's measurements are missing",
        remedy=(run.verdict and run.verdict.advice)
        or f"hpcbench logs {shlex.quote(str(folder))} {run.run.id}",
    )
