"""`submit`: start a campaign, continue it, or add to it. Nothing in it is ever overwritten."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from hpcbench.campaign import plan
from hpcbench.campaign.plan import Plan, Planner
from hpcbench.campaign.submitting.decisions import Request, measured_settings
from hpcbench.campaign.submitting.job_inputs import check_enough_data, content_of, current_inputs
from hpcbench.campaign.submitting.plan_findings import log_findings
from hpcbench.campaign.submitting.sending import send_runs
from hpcbench.campaign.submitting.waiting import keep_trying
from hpcbench.campaign.tracking.run_status import Status
from hpcbench.campaign.tracking.tracker import read_home_status, read_status
from hpcbench.errors import InputError, SettingError
from hpcbench.files import user_path
from hpcbench.redaction import redact
from hpcbench.slurm.client import on_cluster
from hpcbench.slurm.planning import check_budget
from hpcbench.slurm.submitter import require_sbatch, vet
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.spec.loading import Overrides, as_spec, parse_overrides
from hpcbench.spec.run import Run, vary_key
from hpcbench.spec.stated import stated_keys
from hpcbench.spec.validation import changed
from hpcbench.store.cancellations import CancelWatch
from hpcbench.store.folder import (
    Campaign,
    JobInputs,
    Kind,
    Manifest,
    is_campaign,
    require_utf8,
)
from hpcbench.store.smoke_tests import home_of, next_folder
from hpcbench.text import counted

logger = logging.getLogger(__name__)

_SMOKE_STEPS = {"warmup_steps": 1, "steps": 3, "epochs": None}
_SMOKE_TIME = timedelta(minutes=10)
_ANOTHER = "use --out or another name to start a new campaign"


def submit(
    spec: Spec | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    local: bool = False,
    wait: bool = False,
    smoke: bool = False,
) -> Status:
    """Prepare, check and submit a spec's runs, into `out` or else `runs/<name>`.

    With `local` they run on this machine, and the call returns when they have. With `wait` it
    retries transient failures until every run has ended.
    """
    spec = plan.with_site_variables(as_spec(spec))
    folder = user_path(out) if out is not None else plan.default_folder(spec)
    if not smoke:
        return start_campaign(spec, folder, kind="benchmark", local=local, wait=wait)
    require_folder(folder)
    with spec.locating():
        spec = _smoke_spec(spec, local=local)
    if is_campaign(folder):  # one made from another smoke test goes beside it
        folder = home_of(folder, Campaign.open(folder).kind) or folder
    return start_campaign(spec, next_folder(folder, "smoke"), kind="smoke", local=local, wait=wait)


def start_campaign(
    spec: Spec,
    folder: Path,
    *,
    kind: Kind,
    local: bool = False,
    wait: bool = False,
    planner: Planner | None = None,
    before_sending: Callable[[Campaign], None] | None = None,
) -> Status:
    """Put the spec's runs on record in `folder`, and send those that have never been sent.

    A campaign that is there already keeps its own kind. A caller that has fitted the spec to the
    cluster passes its `planner`, which saves a second survey. `before_sending` is called once
    every check has passed and the runs are on record.
    """
    planner = planner or Planner(spec.slurm, local=local)
    require_folder(folder)
    with spec.locating():
        cancels = CancelWatch(folder, home_of(folder, kind))
        campaign, runs = _open_or_start(spec, folder, kind, planner)
        if before_sending:
            before_sending(campaign)
        request = Request(only=frozenset(run.id for run in runs), retry=False)
        decisions = send_runs(campaign, request, cancels, planner)
        if kind == "benchmark" and not (decisions or cancels.among(run.id for run in runs)):
            logger.info("%s has all of these runs already.", folder)
        return keep_trying(campaign, request, cancels, planner) if wait else read_status(campaign)


def require_folder(folder: Path) -> None:
    """Refuse a place where no campaign can be kept."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, not a folder; choose another with --out")
    for path in (Path.cwd(), folder):
        require_utf8(path)


def stored_spec(campaign: Campaign, overrides: Overrides) -> Spec:
    """The campaign's latest spec with `--set` applied, to add runs to it without its spec file."""
    flags = parse_overrides(overrides)
    return changed(campaign.spec, flags.values, flags.places)


def _open_or_start(
    spec: Spec, folder: Path, kind: Kind, planner: Planner
) -> tuple[Campaign, list[Run]]:
    """The campaign with this spec's runs on record, after every check that can refuse them."""
    local = planner.local
    existing = Campaign.open(folder, to_run=True) if is_campaign(folder) else None
    runs = expand(spec, local=local, earlier=existing.runs if existing else ())
    if existing:
        _check_same_measurement(existing, spec, runs, local=local)
        device, workdir = existing.manifest.auto_device, existing.manifest.workdir
    else:
        device, workdir = _local_device(spec) if local else plan.ON_SLURM, str(Path.cwd())
    planned = planner.plan(spec, runs, device)
    log_findings(planned.findings)
    for change in planned.changes:
        logger.info("%s.", change)
    if not local:
        _check_from_here(planned, folder)
    if not (local or existing):
        _check_shared_budget(planned, home_of(folder, kind) or folder)
    inputs = {
        vary_key(job.run.vary): current_inputs(job, spec.cache_folder, Path(workdir))
        for job in plan.one_per_variant(planned.jobs)
    }
    for job in planned.jobs:
        check_enough_data(job, inputs[vary_key(job.run.vary)])
    manifest = Manifest(
        kind=kind,
        local=local,
        auto_device=device,
        workdir=workdir,
        spec=planned.spec,
        runs=runs,
        inputs=list(inputs.values()),
    )
    campaign = existing or Campaign.create(folder, manifest)
    # Checked again, since another command may have started or extended it meanwhile.
    while True:
        _check_same_measurement(campaign, spec, runs, local=local)
        _check_same_inputs(campaign, inputs)
        if not (addition := _addition(campaign, manifest)):
            return campaign, runs
        if campaign.add(addition) and addition.runs:
            logger.info("Added %s to %s.", counted(len(addition.runs), "run"), folder)
        campaign = Campaign.open(folder)


def _check_from_here(planned: Plan, folder: Path) -> None:
    """Refuse jobs that could not be sent from this node, or that sbatch would not take."""
    require_sbatch()
    log_findings(plan.check_surroundings(planned, folder))
    with on_cluster(planned.spec.slurm.cluster):
        vet(planned.arrays)


def _check_shared_budget(planned: Plan, home: Path) -> None:
    """Refuse a new campaign, smoke test or check for which the others leave too little."""
    if planned.spec.budget.max_gpu_hours is None:
        return
    others = read_home_status(home)
    if others:
        gpu_hours = sum(array.held_gpu_hours for array in planned.arrays)
        check_budget(planned.spec, gpu_hours, others.committed_gpu_hours)


def _addition(campaign: Campaign, manifest: Manifest) -> Manifest | None:
    """What `manifest` has that the campaign lacks."""
    known = {run.id for run in campaign.runs}
    runs = [run for run in manifest.runs if run.id not in known]
    same_values = manifest.spec.model_dump() == campaign.spec.model_dump()
    if not runs and same_values and stated_keys(manifest.spec) == stated_keys(campaign.spec):
        return None
    prepared = {vary_key(each.vary) for each in campaign.manifest.inputs}
    inputs = [each for each in manifest.inputs if vary_key(each.vary) not in prepared]
    return manifest.model_copy(update={"runs": runs, "inputs": inputs})


def _check_same_measurement(
    campaign: Campaign, spec: Spec, runs: list[Run], *, local: bool
) -> None:
    folder = campaign.folder
    if campaign.manifest.local != local:
        how = "with" if campaign.manifest.local else "without"
        raise InputError(f"{folder}: was submitted {how} --local; do the same, or {_ANOTHER}")
    before, now = (
        measured_settings(each)
        | {"grid.vary": sorted(each.grid.vary), "slurm.cluster": each.slurm.cluster}
        for each in (campaign.spec, spec)
    )
    for key in sorted(before | now):
        if before.get(key) != now.get(key):
            is_now, was = redact(now.get(key), key), redact(before.get(key), key)
            raise SettingError(key, f"is {is_now}, but {folder} was run with {was}; {_ANOTHER}")
    known = {run.id: run for run in campaign.runs}
    if campaign.kind in ("tune", "check") and any(run.id not in known for run in runs):
        problem = f"was made by `hpcbench {campaign.kind}`, and takes no other runs"
        raise InputError(f"{folder}: {problem}; {_ANOTHER}")
    if moved := [run for run in runs if known.get(run.id, run) != run]:
        raise SettingError(
            "slurm.gpus_per_node", f"changes the nodes of {moved[0].id} in {folder}; {_ANOTHER}"
        )


def _check_same_inputs(campaign: Campaign, inputs: dict[str, JobInputs]) -> None:
    for before in campaign.manifest.inputs:
        now = inputs.get(vary_key(before.vary), before)
        if content_of(now) != content_of(before):
            what = "program" if before.program_files else "model or data"
            raise SettingError(
                "workload",
                f"the files of the {what} have changed since {campaign.folder} was submitted; "
                f"{_ANOTHER}",
            )


def _smoke_spec(spec: Spec, *, local: bool) -> Spec:
    """The grid's smallest point and its smallest on several nodes, for a few steps."""
    runs = expand(spec, local=local)
    run = min(runs, key=lambda run: (run.gpus, run.cpus_per_gpu, run.global_batch))
    across_nodes = min((each.gpus for each in runs if each.nodes > 1), default=run.gpus)
    grid = {
        "gpus": tuple(sorted({run.gpus, across_nodes})),
        "cpus_per_gpu": (run.cpus_per_gpu,),
        "scaling": (run.scaling,),
        "repeats": 1,
        "vary": {
            key: (value,) for key, value in run.vary.items() if not key.startswith("measure.")
        },
    }
    sections = {
        "grid": grid,
        "batch": {"global_": run.global_batch} if run.scaling == "strong" else {},
        "measure": _SMOKE_STEPS,
        # A program whose steps may not be seen cannot be cut short, so it keeps its time.
        "slurm": {"time": min(spec.slurm.time, _SMOKE_TIME)}
        if spec.workload.requires_steps
        else {},
    }
    return spec.model_copy(
        update={name: getattr(spec, name).model_copy(update=new) for name, new in sections.items()}
    )


def _local_device(spec: Spec) -> str:
    """What `device: auto` means on this machine. A GPU that is asked for must be here."""
    workload = spec.workload
    if workload.device == "cpu" or spec.slurm.container or spec.slurm.python:
        return "cpu" if workload.device == "cpu" else plan.ON_SLURM
    import torch

    found = torch.cuda.device_count()
    device = "cuda" if found else "mps" if torch.backends.mps.is_available() else "cpu"
    if workload.device not in ("auto", device):
        raise SettingError("workload.device", f"this machine has no {workload.device}; use auto")
    if device != "cpu" and max(spec.grid.gpus) > (most := max(found, 1)):
        advice = "list no more, or set workload.device to cpu"
        raise SettingError("grid.gpus", f"this machine has {counted(most, 'GPU')}; {advice}")
    return device
