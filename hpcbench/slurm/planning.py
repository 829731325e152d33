"""From runs to jobs, from jobs to arrays, and what they can cost."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hpcbench.errors import SettingError
from hpcbench.spec import Spec
from hpcbench.spec.grid import split_cores, variant, with_batch
from hpcbench.spec.run import Run, vary_key
from hpcbench.spec.slurm import Slurm
from hpcbench.store.job import Job, Resources
from hpcbench.text import short_number

Element = tuple[Job, ...]
"""What one SLURM job runs: a single attempt, or when packed several, one after another."""


@dataclass(frozen=True)
class Array:
    """SLURM jobs of one shape, which one call of sbatch can submit."""

    resources: Resources
    elements: tuple[Element, ...]

    @property
    def jobs(self) -> list[Job]:
        return [job for element in self.elements for job in element]

    @property
    def slurm(self) -> Slurm:
        return self.elements[0][0].slurm

    @property
    def gpu_hours(self) -> float:
        return len(self.elements) * self.resources.gpu_hours

    @property
    def billed(self) -> float:
        """The cost in the site's unit, if every job runs to its time limit."""
        shape = self.resources
        hours = len(self.elements) * shape.time_s / 3600
        return self.slurm.charge(shape.gpus, shape.cpus_per_node / shape.gpus_per_node, hours)

    @property
    def held_gpu_hours(self) -> float:
        """What the budget counts: `gpu_hours`, and the idle GPUs of whole nodes."""
        return self.gpu_hours * self.slurm.held_gpus(self.resources.gpus) / self.resources.gpus

    def part(self, start: int, stop: int | None = None) -> "Array":
        return replace(self, elements=self.elements[start:stop])


def make_jobs(spec: Spec, runs: Iterable[Run], auto_device: str) -> list[Job]:
    """The first attempt at each run, without its input files yet."""
    variants: dict[str, Spec] = {}
    jobs = []
    for run in runs:
        if (key := vary_key(run.vary)) not in variants:
            own = variant(spec, run.vary)
            variants[key] = own.model_copy(
                update={"workload": own.workload.on(auto_device), "slurm": spec.slurm}
            )
        jobs.append(_make_job(variants[key], run))
    return jobs


def changed_job(spec: Spec, run: Run, auto_device: str) -> Job:
    """The job for a run whose spec, with its `vary` values, was changed by `--set` or a trial."""
    spec = spec.model_copy(update={"workload": spec.workload.on(auto_device)})
    return _make_job(spec, with_batch(run, spec))


def _make_job(spec: Spec, run: Run) -> Job:
    """A job from a spec that has the run's `vary` values applied and no `auto` device."""
    workload, slurm = spec.workload, spec.slurm
    workers, threads = split_cores(run.cpus_per_gpu, workload.device, workload.loader_workers)
    stated_threads = slurm.env.get("OMP_NUM_THREADS", "")
    if stated_threads.isdecimal() and int(stated_threads):
        threads = int(stated_threads)
    memory_mb = slurm.mem or (slurm.mem_per_gpu and slurm.mem_per_gpu * run.ranks_per_node)
    cpus = run.ranks_per_node * run.cpus_per_gpu
    if slurm.request:
        cpus = slurm.request.cpus_for(run.ranks_per_node, run.cpus_per_gpu)
    return Job(
        campaign=spec.name,
        run=run,
        workload=workload,
        batch=spec.batch,
        measure=spec.measure,
        slurm=slurm,
        loader_workers=workers,
        threads=threads,
        resources=Resources(
            nodes=run.nodes,
            gpus_per_node=run.ranks_per_node,
            cpus_per_node=cpus,
            time_s=math.ceil(slurm.time.total_seconds() / 60) * 60,  # SLURM rounds up too
            memory_mb=None if slurm.memory_request == "none" else memory_mb,
        ),
    )


def make_arrays(
    jobs: Iterable[Job], max_time_s: int | None = None, *, pack: bool | None = None
) -> list[Array]:
    """One array per shape, smallest first. `pack` overrides the jobs' own `slurm.pack`."""
    arrays = []
    for alike in _by_settings(jobs):
        packed = alike[0].slurm.pack if pack is None else pack
        shapes: dict[Resources, list[Element]] = defaultdict(list)
        for element in _packs(alike, max_time_s) if packed else ((job,) for job in alike):
            shapes[_enclosing_shape(element)].append(element)
        arrays += [Array(shape, tuple(elements)) for shape, elements in shapes.items()]
    return sorted(arrays, key=lambda array: (array.resources.gpus, array.resources.cpus_per_node))


def check_budget(spec: Spec, gpu_hours: float, committed: float = 0) -> None:
    """Refuse `gpu_hours` if, with the `committed` hours spent or queued, they exceed the budget."""
    budget = spec.budget.max_gpu_hours
    if budget is not None and gpu_hours + committed > budget * (1 + 1e-9):
        besides = f", besides {short_number(committed)} spent or queued," if committed else ""
        idle = "; the idle GPUs of whole nodes count too" if spec.slurm.whole_nodes else ""
        raise SettingError(
            "budget.max_gpu_hours",
            f"the worst case of {short_number(gpu_hours)} hours{besides} is over the budget of "
            f"{short_number(budget)}{idle}; "
            "shorten slurm.time, shrink the grid or raise the budget",
        )


def _by_settings(jobs: Iterable[Job]) -> Iterable[list[Job]]:
    """Jobs with the same `slurm` section, which `resubmit --set` can change for some."""
    texts: dict[int, str] = {}
    groups: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        if id(job.slurm) not in texts:
            texts[id(job.slurm)] = job.slurm.model_dump_json()
        groups[texts[id(job.slurm)]].append(job)
    return groups.values()


def _packs(jobs: Sequence[Job], max_time_s: int | None) -> Iterator[Element]:
    """Each repeat's jobs together, largest first, split where they would exceed the time limit."""
    repeats: dict[int, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: -job.run.gpus):
        repeats[job.run.repeat].append(job)
    for members in repeats.values():
        pack: list[Job] = []
        total_s = 0
        for job in members:
            if pack and total_s + job.resources.time_s > (max_time_s or math.inf):
                yield tuple(pack)
                pack, total_s = [], 0
            pack.append(job)
            total_s += job.resources.time_s
        yield tuple(pack)


def _enclosing_shape(element: Element) -> Resources:
    """The smallest allocation in which each of the jobs fits, for as long as all of them take."""
    shapes = [job.resources for job in element]
    if len(shapes) == 1:
        return shapes[0]
    return Resources(
        nodes=max(shape.nodes for shape in shapes),
        gpus_per_node=max(shape.gpus_per_node for shape in shapes),
        cpus_per_node=max(shape.cpus_per_node for shape in shapes),
        time_s=sum(shape.time_s for shape in shapes),
        memory_mb=max(shape.memory_mb or 0 for shape in shapes) or None,
        exclude=tuple(sorted({node for shape in shapes for node in shape.exclude})),
    )
