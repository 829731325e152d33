"""`plan`: expand and check a spec, and say what it can cost. Nothing is written or queued."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcbench.errors import InputError, SettingError
from hpcbench.redaction import credentials
from hpcbench.slurm import batch_script
from hpcbench.slurm.limits import Limits, limits_from, partitions_for, with_live_billing
from hpcbench.slurm.planning import Array, check_budget, make_arrays, make_jobs
from hpcbench.slurm.preflight import check_environment, check_limits
from hpcbench.slurm.survey import Survey, take_survey
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.loading import as_spec
from hpcbench.spec.run import Run, vary_key
from hpcbench.store.job import Job
from hpcbench.store.program import program_warnings
from hpcbench.text import counted
from hpcbench.workloads.compatibility import check_workload

logger = logging.getLogger(__name__)

ON_SLURM = "cuda"
"""What `device: auto` means on SLURM. A job that finds no GPU fails, rather than measure a CPU."""


@dataclass(frozen=True)
class Plan:
    """A spec's runs, and the arrays that would run them."""

    spec: Spec = field(repr=False)
    jobs: list[Job] = field(repr=False)
    arrays: list[Array] = field(repr=False)
    limits: Limits = field(repr=False)

    @property
    def runs(self) -> list[Run]:
        return [job.run for job in self.jobs]

    @property
    def max_gpu_hours(self) -> float:
        """The cost if every job runs to its time limit."""
        return sum(array.gpu_hours for array in self.arrays)

    def scripts(self) -> list[str]:
        """Each array's batch script. `submit` gives the jobs and their folders unique names."""
        folder = default_folder(self.spec).absolute() / "submissions" / "JOB_NAME"
        return [batch_script.script(array, "JOB_NAME", folder) for array in self.arrays]

    def with_pack_inverted(self) -> list[Array]:
        """The arrays that the opposite value of `slurm.pack` would give."""
        return make_arrays(self.jobs, self.limits.max_time_s, pack=not self.spec.slurm.pack)

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [run.model_dump(mode="json") for run in self.runs],
            "arrays": [
                {
                    **array.resources.model_dump(mode="json"),
                    "elements": len(array.elements),
                    "runs": [job.run.id for job in array.jobs],
                    "max_gpu_hours": array.gpu_hours,
                    "script": script,
                }
                for array, script in zip(self.arrays, self.scripts(), strict=True)
            ],
            "max_gpu_hours": self.max_gpu_hours,
            "billing": {
                "unit": self.spec.slurm.billing.unit,
                "max": sum(array.billed for array in self.arrays),
            },
        }


def plan(spec: Spec | str | os.PathLike[str]) -> Plan:
    """Expand and check a spec for SLURM. Raises `InputError` for one that cannot work."""
    spec = with_site_variables(as_spec(spec))
    with spec.locating():
        planned = make_plan(spec, expand(spec), ON_SLURM, local=False)
        try:
            check_surroundings(planned, default_folder(spec))
        except SettingError as error:
            # Where no cluster answers, the jobs will not run in this environment.
            if take_survey(spec.slurm.cluster).partitions:
                raise
            logger.warning("Before submitting from here: %s", error)
        _warn_of_gpu_memory(planned)
    return planned


def make_plan(spec: Spec, runs: list[Run], auto_device: str, *, local: bool) -> Plan:
    """The plan for these runs, within the budget and the cluster's limits.

    Its spec has what the cluster shows of its billing, and is the one to record.
    """
    survey = Survey() if local else take_survey(spec.slurm.cluster)
    spec = spec.model_copy(update={"slurm": with_live_billing(spec.slurm, survey)})
    jobs = make_jobs(spec, runs, auto_device)
    for job in one_per_variant(jobs):
        check_workload(job.workload, None if local else spec.slurm)
    for warning in program_warnings(jobs):
        logger.warning("%s", warning)
    if (output := spec.workload.output) and output.unit_warning:
        logger.warning("%s", output.unit_warning)
    if keys := dict(credentials(spec.model_dump(mode="json"))):
        logger.warning(
            "%s: this looks like a credential, and would be stored in the campaign's folder. "
            "Export it in your shell instead; jobs inherit it.",
            ", ".join(keys),
        )
    if crowded := next((job for job in jobs if job.loader_workers >= job.run.cpus_per_gpu), None):
        shared = f"will share {counted(crowded.run.cpus_per_gpu, 'core')}"
        workers = crowded.loader_workers
        logger.warning(
            "workload.loader_workers: %d workers and the rank itself %s.", workers, shared
        )
    if local:
        return Plan(spec, jobs, [], Limits())
    _check_cluster(spec, survey)
    limits = limits_from(spec.slurm, survey)
    planned = Plan(spec, jobs, make_arrays(jobs, limits.max_time_s), limits)
    check_limits(spec, [array.resources for array in planned.arrays], limits)
    check_budget(spec, sum(array.held_gpu_hours for array in planned.arrays))
    return planned


def check_surroundings(planned: Plan, folder: Path) -> None:
    """Refuse storage that nodes cannot see, or a torch that cannot use their GPUs."""
    devices = {job.workload.device for job in one_per_variant(planned.jobs)}
    device = "cuda" if "cuda" in devices else devices.pop()
    for warning in check_environment(planned.spec, folder.absolute(), device=device):
        logger.warning("%s", warning)


def one_per_variant(jobs: list[Job]) -> list[Job]:
    return list({vary_key(job.run.vary): job for job in jobs}.values())


def default_folder(spec: Spec) -> Path:
    return Path("runs", spec.name)


def with_site_variables(spec: Spec) -> Spec:
    """Adopt the SBATCH_ACCOUNT and the like that sites tell users to set, where the spec is silent.

    Left in the environment, they would override the script.
    """
    adopted: dict[str, Any] = {
        key: value
        for key in ("account", "partition", "qos", "constraint")
        if not getattr(spec.slurm, key) and (value := os.environ.get(f"SBATCH_{key.upper()}"))
    }
    if not spec.slurm.cluster and (cluster := exported_cluster()):
        adopted["cluster"] = cluster
    if reservation := os.environ.get("SBATCH_RESERVATION"):
        adopted["options"] = {"reservation": reservation} | spec.slurm.options
    return spec.model_copy(update={"slurm": spec.slurm.model_copy(update=adopted)})


def exported_cluster() -> str | None:
    """The cluster that sbatch would take from the environment."""
    for variable in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        if name := os.environ.get(variable):
            if name == "all" or not re.fullmatch(r"[\w.-]+", name):
                raise InputError(
                    f"{variable}={name}: a campaign runs on one cluster; name it in slurm.cluster"
                )
            return name
    return None


def _check_cluster(spec: Spec, survey: Survey) -> None:
    slurm = spec.slurm
    if slurm.cluster and not survey.config and take_survey().config:
        raise SettingError(
            "slurm.cluster",
            f"{slurm.cluster} does not answer; `sacctmgr show cluster` lists the clusters",
        )
    groups = [group for each in partitions_for(slurm, survey) for group in each.groups]
    chosen = (
        slurm.counts_cores or "physical_cores" in slurm.model_fields_set or slurm.option("hint")
    )
    if groups and (threads := min(group.threads for group in groups)) > 1 and not chosen:
        logger.warning(
            "These nodes have %d hyperthreads a core, and grid.cpus_per_gpu counts those: %d of "
            "them may be one core. To count cores, add --set slurm.physical_cores=true",
            threads,
            threads,
        )


def _warn_of_gpu_memory(planned: Plan) -> None:
    spec = planned.spec
    on_gpu = spec.workload.device in ("auto", "cuda")
    if spec.slurm.gpu_memory and spec.workload.built_in and on_gpu:
        from hpcbench.workloads.profiling.estimate import memory_warnings

        for warning in memory_warnings(spec, planned.runs):
            logger.warning("%s", warning)
