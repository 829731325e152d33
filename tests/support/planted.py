"""Made-up results of jobs with planted faults, played step by step and rank by rank."""

import random
from dataclasses import dataclass, field
from statistics import fmean

from hypothesis import strategies as st

from hpcbench.analysis.readers.results import measurement_of
from hpcbench.analysis.series import build_families
from hpcbench.files import FORMAT
from hpcbench.spec import Spec
from hpcbench.spec.grid import expand
from hpcbench.store.result import Result
from support.results import empty_campaign, finish

SAMPLE_S = 0.01
STEPS = 40


@dataclass(frozen=True)
class Faults:
    """Seconds that they add to a step on several ranks, unless a field says otherwise."""

    loader: dict[int, float] = field(default_factory=dict)
    """By rank, for each sample."""
    every_loader: float = 0.0
    """For each sample, on the baseline too."""
    stall: float = 0.0
    """In the loader of a different rank in each step."""
    comm: float = 0.0
    slow_hosts: dict[str, float] = field(default_factory=dict)
    slow_ranks: dict[int, float] = field(default_factory=dict)
    """These two, and the next two, are factors of the compute."""
    lengths: dict[int, float] = field(default_factory=dict)
    contention: float = 1.0
    long_batch: float = 0.0
    """The share of the others' work that goes to a different rank in each step."""
    per_pass: float = 0.0
    """On the baseline too."""


scalings = st.sampled_from(["weak", "strong"])
seconds = st.floats(0, 0.3)
ranks = st.integers(0, 3)
any_faults = st.builds(
    Faults,
    loader=st.dictionaries(ranks, st.floats(0, 0.02)),
    every_loader=st.floats(0, 0.02),
    stall=seconds,
    comm=seconds,
    slow_hosts=st.dictionaries(st.sampled_from(["n1", "n2"]), st.floats(1, 3)),
    lengths=st.dictionaries(ranks, st.floats(0.3, 3)),
    contention=st.floats(0.7, 2),
    long_batch=st.floats(0, 0.9),
    per_pass=seconds,
)


def played(run, faults, *, workers=0, noise=0.0, seed=0, without=()):
    """The fields of a result. The job runs on the first nodes that it is not `without`."""
    chance = random.Random(f"{seed} {run.id}")
    if run.gpus == 1:
        kept = ("every_loader", "per_pass", "slow_hosts")
        faults = Faults(**{name: getattr(faults, name) for name in kept})
    nodes = [name for n in range(1, 99) if (name := f"n{n}") not in without]
    ranks = range(run.gpus)
    hosts = [nodes[rank // run.ranks_per_node] for rank in ranks]
    samples = run.micro_batch * run.grad_accum
    computes, loads = [], []
    for rank in ranks:
        work = SAMPLE_S * samples * faults.lengths.get(rank, 1) + faults.per_pass * run.grad_accum
        speed = faults.slow_hosts.get(hosts[rank], 1) * faults.slow_ranks.get(rank, 1)
        computes.append(work * speed * faults.contention * chance.gauss(1, noise))
        loads.append(samples * (faults.loader.get(rank, 0) + faults.every_loader))
    comm = faults.comm * chance.gauss(1, noise)
    if workers:  # They load beside the step, which waits only for what they have not finished.
        pairs = zip(loads, computes, strict=True)
        loads = [max(load / workers - compute - comm, 0) for load, compute in pairs]
    data, compute, waits = [], [], []
    for step in range(STEPS):
        data.append([loads[r] + faults.stall * (r == step % run.gpus) for r in ranks])
        moved = [faults.long_batch * (run.gpus * (r == step % run.gpus) - 1) for r in ranks]
        compute.append([computes[r] * (1 + moved[r]) for r in ranks])
        arrivals = [data[-1][r] + compute[-1][r] for r in ranks]
        waits.append([max(arrivals) - arrival for arrival in arrivals])
    step_s = fmean(data[n][0] + compute[n][0] + waits[n][0] for n in range(STEPS)) + comm
    seen = [
        {
            "rank": rank,
            "host": hosts[rank],
            "loader_workers": workers,
            "step_time_s": step_s,
            "data_wait_s": fmean(each[rank] for each in data),
            "compute_s": fmean(each[rank] for each in compute),
            "comm_wait_s": fmean(each[rank] for each in waits),
            "comm_s": comm,
            "input_elements": 1000 * samples * faults.lengths.get(rank, 1),
        }
        for rank in ranks
    ]
    metrics = {
        "samples_per_s": run.global_batch / step_s,
        "step_time_s": step_s,
        "data_wait_s": fmean(map(max, data)),
        "comm_s": comm if run.gpus > 1 else None,
    }
    return {"metrics": metrics, "observed": {"ranks": seen, "hosts": list(dict.fromkeys(hosts))}}


def planted_series(faults, *, gpus=(1, 4), scaling="weak", repeats=1, **how):
    """A series that is in no campaign. It needs no files, so property tests can make many."""
    grid = {"gpus": gpus, "scaling": scaling, "repeats": repeats}
    spec = Spec.model_validate({"grid": grid, "slurm": {"gpus_per_node": 2}})
    measurements = []
    for run in expand(spec):
        asked = {"campaign": "c", "run": run, "attempt": 1, "loader_workers": 0, "threads": 1}
        asked |= {"workload": {}, "batch": {"per_device": 8}, "measure": {}}
        fields = {"format": FORMAT, "asked": asked, **played(run, faults, **how)}
        measurements.append(measurement_of(Result.model_validate(fields), run.id))
    (family,) = build_families(measurements, 0.7)
    return family.lead


def planted_campaign(folder, faults, *, noise=0.0, observed=None, fields=None, **sections):
    """A campaign whose runs follow its spec's batch, loader workers and excluded nodes."""
    sections.setdefault("grid", {"gpus": [1, 4]})
    sections["slurm"] = {"gpus_per_node": 2, "cpus_per_node": 32} | sections.get("slurm", {})
    campaign = empty_campaign(folder, **sections)
    spec = campaign.spec
    without = (spec.slurm.option("exclude") or "").split(",")
    for run in campaign.runs:
        workers = spec.workload.loader_workers or 0
        made = played(run, faults, workers=workers, noise=noise, without=without)
        if run.gpus > 1:
            made["observed"] |= observed or {}
        finish(campaign, run, **made, **(fields or {}))
    return campaign
