"""`check`: one short job in a spec's own environment, to see whether the cluster is set up well."""

import logging
import math
import os
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from hpcbench.campaign import plan
from hpcbench.campaign.cancel import cancel
from hpcbench.campaign.submit import start_campaign
from hpcbench.campaign.submitting.job_script import without_job_script
from hpcbench.campaign.tracking.run_status import RunStatus, Status
from hpcbench.cluster.check import findings
from hpcbench.cluster.check.records import Checkup, Connections, RankMeasurements
from hpcbench.cluster.check.work import FOR_BUILT_IN
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.findings import Finding
from hpcbench.slurm.limits import Limits
from hpcbench.spec import Spec
from hpcbench.spec.loading import as_spec
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.workload import Workload
from hpcbench.store.folder import Campaign, FolderGoneError
from hpcbench.store.job import RESULT, USER_FILES, Job
from hpcbench.store.result import read_result
from hpcbench.store.smoke_tests import next_folder
from hpcbench.text import counted

logger = logging.getLogger(__name__)

MAX_NODES = 1024
_TIME = timedelta(minutes=5)
_PROGRAM = Path(findings.__file__).with_name("rank_program.py")


class _Shape(NamedTuple):
    nodes: int
    gpus_per_node: int
    cpus_per_gpu: int


def check(spec: Spec | str | os.PathLike[str], *, nodes: int | None = None) -> Checkup:
    """Run the check on whole nodes, by default two, and wait for it.

    A fault of the cluster is one of the result's `findings`, not an exception.
    """
    spec = without_job_script(plan.with_site_variables(as_spec(spec)))
    if nodes is not None and not 1 <= nodes <= MAX_NODES:
        raise InputError(f"--nodes: {nodes} is not from 1 to {MAX_NODES:,}")
    if spec.workload.device == "mps":
        raise InputError("workload.device: check runs on a SLURM cluster, which has no mps")
    planner = plan.Planner(spec.slurm)
    limits = planner.limits(spec.slurm)
    shape = _shape(spec, limits, nodes)
    spec = _check_spec(spec, shape, _time_limit(spec.slurm, limits))
    folder = next_folder(plan.default_folder(spec), "check").absolute()
    size = counted(shape.nodes, "node")
    logger.info("Checking %s. This waits for its job; Ctrl-C cancels it.", size)
    status = _wait_for_job(spec, folder, planner)
    run = status.runs[0]
    if run.state not in ("done", "failed"):
        cancel(folder)
        raise HpcbenchError(f"the check did not run: its job is {run.state}. {run.detail}".strip())
    return _conclude(status)


def _wait_for_job(spec: Spec, folder: Path, planner: plan.Planner) -> Status:
    """Submit the job and wait. Nobody would read its outcome later, so it ends with the wait."""
    started: list[Campaign] = []
    note = started.append
    with _interrupted_by(signal.SIGHUP, signal.SIGTERM):
        try:
            return start_campaign(
                spec,
                folder,
                kind="check",
                wait=True,
                planner=planner,
                before_sending=note,
            )
        except BaseException:
            for campaign in started:
                # Where the folder is gone, the job ends by itself.
                with suppress(FolderGoneError):
                    cancel(campaign.reopen().folder)
            raise


@contextmanager
def _interrupted_by(*numbers: signal.Signals) -> Iterator[None]:
    """These signals act as Ctrl-C inside, and end the process afterwards.

    One that is ignored, as under nohup, or that the caller handles, is left as it is.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in numbers if is_main and signal.getsignal(each) == signal.SIG_DFL]
    received = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # A terminal that closes sends SIGHUP twice, which must stop neither this nor scancel.
        for each in taken:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in taken:
        signal.signal(each, interrupt)
    try:
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _shape(spec: Spec, limits: Limits, nodes: int | None) -> _Shape:
    """Whole nodes and the grid's most cores, within the limits."""
    in_all = min(limits.max_gpus or math.inf, limits.max_cpus or math.inf)
    gpus = int(min(limits.gpus_per_node or spec.slurm.gpus_per_node, in_all))
    gpus = min(gpus, limits.cpus_per_node or gpus)
    most = int(min(limits.max_nodes or MAX_NODES, in_all / gpus))
    nodes = nodes or min(2, most)
    if nodes > most:
        raise InputError(f"--nodes: {nodes} is over the {most} that a job can have here")
    cpus = min(limits.cpus_per_node or math.inf, (limits.max_cpus or math.inf) / nodes)
    return _Shape(nodes, gpus, int(min(max(spec.grid.cpus_per_gpu), cpus / gpus)))


def _time_limit(slurm: Slurm, limits: Limits) -> timedelta:
    time = _TIME
    if slurm.container:
        time = max(time, slurm.time)  # importing an image can take minutes
    if limits.max_time_s:
        time = min(time, timedelta(seconds=limits.max_time_s))
    return time


def _check_spec(spec: Spec, shape: _Shape, time: timedelta) -> Spec:
    """The spec's `slurm` section and budget, around the check's own program."""
    device = "cpu" if spec.workload.device == "cpu" else plan.ON_SLURM
    results = f"{{attempt_dir}}/{RankMeasurements.FILE}"
    own = Spec.model_validate(
        {
            "name": spec.name,
            "workload": {
                "script": str(_PROGRAM),
                "args": [device, results, *_needed_modules(spec.workload)],
                "vars": {FOR_BUILT_IN: "yes"} if spec.workload.built_in else {},
                "timing": "wall",
                "device": device,
            },
            "grid": {"gpus": shape.nodes * shape.gpus_per_node, "cpus_per_gpu": shape.cpus_per_gpu},
        }
    )
    sections = {name: getattr(own, name) for name in ("workload", "grid", "batch", "measure")}
    fitted = {"gpus_per_node": shape.gpus_per_node, "time": time, "pack": False, "max_attempts": 1}
    sections["slurm"] = spec.slurm.model_copy(update=fitted)
    return spec.model_copy(update=sections)


def _needed_modules(workload: Workload) -> list[str]:
    """What the ranks of this workload import for hpcbench's sake, beyond torch."""
    if not workload.built_in:
        return []
    modules = ["hpcbench.workloads.engines.engine", f"hpcbench.workloads.engines.{workload.engine}"]
    if workload.lora:
        modules.append("peft")
    return modules


def _conclude(status: Status) -> Checkup:
    run, folder = status.runs[0], status.folder
    attempt = status.campaign.attempt(run.run.id, run.attempt or 1).folder
    job = Job.load(attempt)
    connections = Connections.read(attempt) or Connections()
    measured = RankMeasurements.read(attempt / USER_FILES) or RankMeasurements()
    result = read_result(attempt / RESULT) if run.state == "done" else None
    network = result.observed.network if result else None
    slow_nodes = list(findings.slow_links(measured.links, job.slurm))
    found = [
        *findings.unreachable(connections, job.slurm),
        *findings.environment(job, measured.ranks),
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


def _failure(run: RunStatus, folder: Path) -> Finding:
    """For a job that left no measurements, though its nodes could reach each other."""
    advice = run.verdict.advice if run.verdict else ""
    nodes = list(run.verdict.nodes) if run.verdict else []
    remedy = advice or f"hpcbench logs {shlex.quote(str(folder))} {run.run.id}"
    if not run.cause:
        return Finding("lost", "the job's measurements are missing", remedy, "error", nodes)
    # Of the network's failures, only those that a node's launcher has probed come with advice.
    check = "unreachable" if run.cause == "network" and advice else run.cause
    return Finding(check, f"the job failed: {run.detail}", remedy, "error", nodes)
