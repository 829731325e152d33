"""Campaign folders with made-up results, written through the real classes."""

import math
import random

from hpcbench.files import FORMAT
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand, split_cores, variant
from hpcbench.spec.validation import changed
from hpcbench.store.folder import VERDICT, Campaign, Manifest
from hpcbench.store.job import Job, Resources
from hpcbench.store.result import Asked, Result
from hpcbench.store.verdict import Verdict

GIB = 2**30


def with_failures(nodes=1, interval_h=1.0, restart_h=0.0):
    """The time that an hour of training takes, at the 5 failures in 1,000 node-days assumed."""
    rate = 5 / 1000 / 24 * nodes
    return math.exp(rate * restart_h) * math.expm1(rate * interval_h) / (rate * interval_h)


def empty_campaign(folder, name="gpt2", kind="benchmark", *, local=False, **sections):
    spec = Spec.model_validate({"name": name, **sections})
    manifest = Manifest(
        created="2026-03-02T09:00:00Z",
        version="0.1.0",
        kind=kind,
        local=local,
        auto_device="cuda",
        workdir="/home/user",
        spec=spec,
        runs=expand(spec, local=local),
    )
    return Campaign.create(folder, manifest)


def start_attempt(campaign, run, changes=None):
    """Claim the run's next attempt, and return its job."""
    spec = variant(campaign.spec, run.vary)
    spec = changed(spec, changes, dict.fromkeys(changes, "--set")) if changes else spec
    workload = spec.workload.on("cuda")
    workers, threads = split_cores(run.cpus_per_gpu, workload.device, None)
    job = Job(
        campaign=spec.name,
        run=run,
        attempt=len(campaign.attempts(run.id)) + 1,
        workload=workload,
        batch=spec.batch,
        measure=spec.measure,
        slurm=spec.slurm,
        loader_workers=workers,
        threads=threads,
        resources=Resources(
            nodes=run.nodes, gpus_per_node=run.ranks_per_node, cpus_per_node=4, time_s=1200
        ),
        changes=changes or {},
        submission=f"g{run.gpus}-c{run.cpus_per_gpu}",
    )
    assert campaign.claim(job)
    return job


def fail(campaign, run, cause, detail=""):
    job = start_attempt(campaign, run)
    verdict = Verdict(state="failed", cause=cause, detail=detail)
    (campaign.attempt(run.id, job.attempt).folder / VERDICT).write_text(verdict.model_dump_json())


def finish(campaign, run, metrics, *, changes=None, observed=None, **fields):
    """Add an attempt with a result, and return the attempt's folder."""
    job = start_attempt(campaign, run, changes)
    workload = job.workload
    seen = {"world_size": run.gpus, "nodes": run.nodes, "device": workload.device}
    seen |= {"dtype": workload.precision, "device_name": f"Simulated {workload.device} device"}
    defaults = {
        "format": FORMAT,
        "timing": workload.timing,
        "asked": Asked.of(job),
        "observed": (seen if workload.timing == "recorder" else {}) | (observed or {}),
        "metrics": metrics,
        "versions": {"python": "3.11.7", "torch": "2.13.0", "transformers": "5.27.0"},
        "job_id": f"{7000 + run.gpus * 20 + run.cpus_per_gpu + 1000 * job.attempt}_{run.repeat}",
        "finished": "2026-03-02T10:00:00Z",
    }
    folder = campaign.attempt(run.id, job.attempt).folder
    result = Result.model_validate(defaults | fields)
    (folder / "result.json").write_text(result.model_dump_json())
    return folder


def simulated(run, noise=1.0, steps=40):
    """The fields of a plausible result: a loader short of cores, and a network between nodes."""
    compute = 0.002 * run.micro_batch * run.grad_accum * noise
    wait = compute * max(0.004, 0.6 / run.cpus_per_gpu - 0.15)
    exchange = 0.02 * (1 - 1 / run.gpus) + 0.07 * (1 - 1 / run.nodes)
    step = compute + wait + exchange
    rate = run.global_batch / step
    metrics = {
        "samples_per_s": rate,
        "tokens_per_s": 128 * rate,
        "step_time_s": step,
        "window_s": steps * step,
        "data_wait_s": wait,
        "data_wait_share": wait / step,
        "forward_s": 0.31 * compute,
        "backward_s": 0.62 * compute + exchange,
        "optimizer_s": 0.07 * compute,
        "comm_s": exchange if run.gpus > 1 else None,
        "comm_share": exchange / step if run.gpus > 1 else None,
        "flops_per_s": 9.7e10 * rate,
        "mfu": 9.7e10 * rate / run.gpus / 312e12,
        "energy_j": 300 * run.gpus * steps * step,
        "gpu_utilization": compute / step,
        "loader_startup_s": 0.4,
        "loader_batch_s": 0.05 / run.cpus_per_gpu,
        "startup_s": 11.0,
    }
    memory = {
        "init": {"device_peak": GIB // 2, "host_peak": 2 * GIB},
        "train": {"device_peak": 21 * GIB, "host_peak": 3 * GIB},
    }
    return {
        "metrics": metrics,
        "steps": {"time_s": [step] * steps, "data_wait_s": [wait] * steps},
        "memory": memory,
        "parameters": 124_439_808,
        "samples_per_epoch": 80_000,
    }


def simulated_campaign(folder, name="gpt2", *, seed=0, slowdown=1.0, steps=40, **sections):
    """A campaign in which every run is done, with 1% of noise."""
    sections.setdefault("batch", {"per_device": 64})
    campaign = empty_campaign(folder, name, **sections)
    chance = random.Random(seed)
    for run in campaign.runs:
        finish(campaign, run, **simulated(run, slowdown * chance.gauss(1, 0.01), steps))
    return campaign
