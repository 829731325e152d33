"""What is worth saying about a plan that can go ahead."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence

from hpcbench.cluster.kit.topology import affinity
from hpcbench.findings import Finding
from hpcbench.redaction import credentials
from hpcbench.slurm.limits import partitions_for
from hpcbench.slurm.survey import Survey
from hpcbench.spec import Spec
from hpcbench.spec.run import Run
from hpcbench.spec.slurm import Slurm
from hpcbench.store.job import Job
from hpcbench.store.program import program_findings
from hpcbench.text import counted

logger = logging.getLogger(__name__)


def log_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        logger.warning("%s", finding)


def of_spec(spec: Spec, jobs: Sequence[Job]) -> Iterator[Finding]:
    """Raises `SettingError` for a mistake in the user's program that is certain."""
    yield from program_findings(jobs)

    secret_keys = dict(credentials(spec.model_dump(mode="json")))
    if secret_keys:
        yield Finding(
            "credential",
            f"{', '.join(secret_keys)}: this looks like a credential, so only you can read the "
            "campaign's files",
            "to let colleagues read them, export it in your shell instead; jobs inherit it",
            severity="note",
        )

    for job in jobs:
        if job.loader_workers >= job.run.cpus_per_gpu:
            yield Finding(
                "shared-cores",
                f"workload.loader_workers: {job.loader_workers} workers and the rank itself will "
                f"share {counted(job.run.cpus_per_gpu, 'core')}",
                "use fewer, or raise grid.cpus_per_gpu",
            )
            break


def of_cluster(slurm: Slurm, survey: Survey) -> Iterator[Finding]:
    if slurm.counts_cores or "physical_cores" in slurm.model_fields_set or slurm.option("hint"):
        return
    groups = [group for each in partitions_for(slurm, survey) for group in each.groups]
    threads = min((group.threads for group in groups), default=1)
    if threads > 1:
        yield Finding(
            "hyperthreads",
            f"These nodes have {threads} hyperthreads a core, and grid.cpus_per_gpu counts those: "
            f"{threads} of them may be one core",
            "to count cores, add --set slurm.physical_cores=true",
        )


def of_this_machine(spec: Spec) -> Iterator[Finding]:
    cores = len(affinity()) or os.cpu_count()
    needed = max(spec.grid.gpus) * max(spec.grid.cpus_per_gpu)
    if cores and needed > cores:
        yield Finding(
            "few-cores",
            f"The largest point asks for {needed} cores, and this machine has {cores}, which its "
            "ranks will share",
            "lower grid.gpus or grid.cpus_per_gpu: ranks that share cores run, but are kept out "
            "of efficiencies and hours",
        )


def of_gpu_memory(spec: Spec, runs: Sequence[Run]) -> list[Finding]:
    """This imports torch, and takes seconds."""
    on_gpu = spec.workload.device in ("auto", "cuda")
    if not (spec.slurm.gpu_memory and spec.workload.built_in and on_gpu):
        return []
    from hpcbench.workloads.profiling.estimate import memory_warnings

    return memory_warnings(spec, runs)
