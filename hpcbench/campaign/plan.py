"""`plan`, and the planning that every command which sends jobs shares. Nothing is written here."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hpcbench.campaign.submitting import job_script, plan_findings
from hpcbench.errors import InputError, SettingError
from hpcbench.findings import Finding
from hpcbench.redaction import redact, redact_text
from hpcbench.slurm import batch_script
from hpcbench.slurm.limits import Limits, limits_from, with_live_billing
from hpcbench.slurm.planning import Array, check_budget, make_arrays, make_jobs
from hpcbench.slurm.preflight import check_environment, check_limits
from hpcbench.slurm.survey import Survey, take_survey
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.loading import as_spec
from hpcbench.spec.run import Run, vary_key
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.stated import stated_keys
from hpcbench.store.job import Job, Resources
from hpcbench.workloads.compatibility import check_workload

ON_SLURM = "cuda"
"""What `device: auto` means on SLURM. A job that finds no GPU fails, rather than measure a CPU."""
_SURVEY_LIFE_S = 600


@dataclass(frozen=True)
class Plan:
    """A spec's runs, and the arrays that would run them."""

    spec: Spec = field(repr=False)
    jobs: list[Job] = field(repr=False)
    arrays: list[Array] = field(repr=False)
    limits: Limits = field(repr=False)
    findings: list[Finding]
    """What is doubtful about it. Whatever cannot work is an error instead."""
    changes: list[Finding] = field(default_factory=list)
    """How the runs of a job script differ from the script."""

    @property
    def runs(self) -> list[Run]:
        return [job.run for job in self.jobs]

    @property
    def max_gpu_hours(self) -> float:
        """The cost if every job runs to its time limit."""
        return sum(array.gpu_hours for array in self.arrays)

    def scripts(self) -> list[str]:
        """Each array's batch script, with credentials masked. `submit` gives it a unique name."""
        folder = default_folder(self.spec).absolute() / "submissions" / "JOB_NAME"
        settings = self.spec.model_dump(mode="json")
        scripts = (batch_script.script(array, "JOB_NAME", folder) for array in self.arrays)
        return [redact_text(script, settings) for script in scripts]

    def with_pack_inverted(self) -> list[Array]:
        """The arrays that the opposite value of `slurm.pack` would give."""
        return make_arrays(self.jobs, self.limits.max_time_s, pack=not self.spec.slurm.pack)

    def to_json(self) -> dict[str, Any]:
        return {
            "runs": [redact(run.model_dump(mode="json")) for run in self.runs],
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
            "findings": [asdict(finding) for finding in self.findings],
            "changes": [asdict(change) for change in self.changes],
        }


class Planner:
    """Turns one command's runs into jobs and arrays. It surveys the cluster once, when needed."""

    def __init__(self, slurm: Slurm, *, local: bool = False) -> None:
        self.local = local
        self._cluster = slurm.cluster
        self._survey: Survey | None = None
        self._surveyed = 0.0
        self._limits: dict[str, Limits] = {}
        self._within_limits: set[tuple[str, Resources]] = set()
        self._first_jobs: dict[tuple[object, ...], dict[str, Job]] = {}

    @property
    def survey(self) -> Survey:
        """Empty for local runs, and where SLURM does not answer."""
        if self._survey is None:
            self._survey = Survey() if self.local else take_survey(self._cluster)
            self._surveyed = time.monotonic()
        return self._survey

    def forget_stale_survey(self) -> None:
        """For a command that waits, perhaps for days: limits change, and a silent SLURM returns."""
        is_old = time.monotonic() - self._surveyed > _SURVEY_LIFE_S
        if self._survey and (is_old or not self._survey.partitions):
            self._survey = None
            self._limits.clear()
            self._within_limits.clear()

    def limits(self, slurm: Slurm) -> Limits:
        key = slurm.model_dump_json()
        if key not in self._limits:
            self._limits[key] = Limits() if self.local else limits_from(slurm, self.survey)
        return self._limits[key]

    def plan(self, spec: Spec, runs: Sequence[Run], auto_device: str) -> Plan:
        """The plan for a spec's runs. Raises `SettingError` for one that cannot work.

        Its spec has what the cluster shows of its billing, and is the one to record.
        """
        spec = spec.model_copy(update={"slurm": with_live_billing(spec.slurm, self.survey)})
        jobs = self.first_jobs(spec, runs, auto_device)
        for job in one_per_variant(sorted(jobs, key=lambda job: job.run.nodes)):
            self.check_workload(job)
        findings = list(plan_findings.of_spec(spec, jobs))
        if self.local:
            if spec.slurm.container and spec.slurm.container.runtime == "pyxis":
                problem = "Pyxis needs SLURM; it cannot run --local"
                raise SettingError("slurm.container.runtime", problem)
            findings += plan_findings.of_this_machine(spec)
            return Plan(spec, jobs, [], Limits(), findings)
        if self._cluster and not self.survey.config and take_survey().config:
            raise SettingError(
                "slurm.cluster",
                f"{self._cluster} does not answer; `sacctmgr show cluster` lists the clusters",
            )
        findings += plan_findings.of_cluster(spec.slurm, self.survey)
        changes = list(job_script.changes_to(jobs[0])) if spec.workload.sbatch else []
        return Plan(spec, jobs, self.arrays(spec, jobs), self.limits(spec.slurm), findings, changes)

    def first_jobs(self, spec: Spec, runs: Sequence[Run], auto_device: str) -> list[Job]:
        """The first attempt at each run. It is made once, unless the campaign's spec changes."""
        key = (spec.model_dump_json(), frozenset(stated_keys(spec)), auto_device)
        made = self._first_jobs.setdefault(key, {})
        for job in make_jobs(spec, [run for run in runs if run.id not in made], auto_device):
            made[job.run.id] = job
        return [made[run.id] for run in runs]

    def check_workload(self, job: Job) -> None:
        check_workload(job.workload, None if self.local else job.slurm)
        if self.local and job.workload.launch == "srun":
            raise SettingError("workload.launch", "srun needs SLURM; with --local use torchrun")
        if job.workload.sbatch:
            job_script.check_job_script(job, local=self.local)

    def arrays(self, spec: Spec, jobs: Sequence[Job], committed: float = 0) -> list[Array]:
        """The jobs as arrays. Raises `SettingError` if they pass a limit or the spec's budget.

        `committed` is the GPU-hours that are spent or queued already.
        """
        arrays = make_arrays(jobs, self.limits(jobs[0].slurm).max_time_s)
        for array in arrays:
            self._check_limits(spec, array)
        check_budget(spec, sum(array.held_gpu_hours for array in arrays), committed)
        return arrays

    def _check_limits(self, spec: Spec, array: Array) -> None:
        """A shape that passed when it was planned is not checked again when it is sent."""
        key = (array.slurm.model_dump_json(), array.resources)
        if key in self._within_limits:
            return
        # `resubmit --set` may have moved some jobs to another partition.
        own_spec = spec.model_copy(update={"slurm": array.slurm})
        check_limits(own_spec, [array.resources], self.limits(array.slurm))
        self._within_limits.add(key)


def plan(spec: Spec | str | os.PathLike[str]) -> Plan:
    """Expand and check a spec for SLURM. Raises `InputError` for one that cannot work."""
    spec = with_site_variables(as_spec(spec))
    planner = Planner(spec.slurm)
    with spec.locating():
        planned = planner.plan(spec, expand(spec), ON_SLURM)
        try:
            findings = check_surroundings(planned, default_folder(spec))
        except SettingError as error:
            # Where no cluster answers, the jobs will not run in this environment.
            if planner.survey.partitions:
                raise
            findings = [Finding("environment", f"Before submitting from here: {error}")]
        findings += plan_findings.of_gpu_memory(planned.spec, planned.runs)
    planned = replace(planned, findings=planned.findings + findings)
    plan_findings.log_findings(planned.findings)
    return planned


def check_surroundings(planned: Plan, folder: Path) -> list[Finding]:
    """Refuse storage that nodes cannot see, or a torch that cannot use their GPUs."""
    devices = {job.workload.device for job in one_per_variant(planned.jobs)}
    device = "cuda" if "cuda" in devices else devices.pop()
    return check_environment(planned.spec, folder.absolute(), device=device)


def one_per_variant(jobs: list[Job]) -> list[Job]:
    return list({vary_key(job.run.vary): job for job in jobs}.values())


def default_folder(spec: Spec) -> Path:
    return Path("runs", spec.name)


def with_site_variables(spec: Spec) -> Spec:
    """Adopt the SBATCH_ACCOUNT and the like that sites tell users to set, where the spec is silent.

    Left in the environment, they would override the script. A job script is also fitted to the
    cluster's nodes.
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
    spec = spec.model_copy(update={"slurm": spec.slurm.model_copy(update=adopted)})
    return job_script.fitted_to_nodes(spec)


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
