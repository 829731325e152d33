"""The `plan` command, and how a plan is shown."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from hpcbench.cli.options import Arguments, Gpus, Json, Nodes, Set, SpecFile, with_flags
from hpcbench.cli.output import print_json, print_table, say
from hpcbench.text import counted, short_number
from hpcbench.units import format_duration, format_memory

if TYPE_CHECKING:
    from hpcbench.campaign.plan import Plan
    from hpcbench.slurm.planning import Array

app = typer.Typer()

_MOST_ROWS = 40


@app.command()
def plan(
    spec: SpecFile,
    arguments: Arguments = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    as_json: Json = False,
    scripts: Annotated[bool, typer.Option("--scripts", help="Show the batch scripts.")] = False,
    overrides: Set = None,
) -> None:
    """Show a spec's runs and worst-case cost. Submits nothing."""
    import hpcbench

    planned = hpcbench.plan(hpcbench.load_spec(spec, with_flags(overrides, nodes, gpus, arguments)))
    if as_json:
        print_json(planned.to_json())
        return
    on_cpu = planned.spec.workload.device == "cpu"
    _show_points(planned, "CPU ranks" if on_cpu else "GPUs")
    _show_arrays(planned, "rank" if on_cpu else "GPU")
    if planned.changes:
        say("\nThe job script runs as it is, but for this:")
    for change in planned.changes:
        say(f"- {change}.")
    _show_cost(planned, "rank-hours" if on_cpu else "GPU-hours")
    for number, script in enumerate(planned.scripts() if scripts else (), start=1):
        print(f"\n# ---- array {number} ----\n{script}", end="")


def _show_points(planned: "Plan", size: str) -> None:
    points = [run for run in planned.runs if run.repeat == 1]
    repeats = counted(planned.spec.grid.repeats, "repeat")
    say(f"{planned.spec.name}: {counted(len(points), 'point')} × {repeats}\n")
    rows = [
        [
            run.id.removesuffix("-r1"),
            *(f"{n:,}" for n in (run.gpus, run.nodes, run.gpus * run.cpus_per_gpu)),
            f"{run.micro_batch} × {run.grad_accum}",
            f"{run.global_batch:,}",
        ]
        for run in points
    ]
    header = ["point", size, "nodes", "cores", "batch × accum", "global batch"]
    if planned.spec.workload.sbatch and not planned.jobs[0].states_batch:
        header, rows = header[:-2], [row[:-2] for row in rows]  # only its runs will show the batch
    _print_first_rows(header, rows)


def _show_arrays(planned: "Plan", device: str) -> None:
    rows = [
        [
            *map(str, (number, len(array.elements), array.resources.nodes)),
            *map(str, (array.resources.gpus_per_node, array.resources.cpus_per_node)),
            format_memory(array.resources.memory_mb) if array.resources.memory_mb else "default",
            format_duration(timedelta(seconds=array.resources.time_s)),
            short_number(array.gpu_hours),
        ]
        for number, array in enumerate(planned.arrays, start=1)
    ]
    say()
    header = ["array", "jobs", "nodes", f"{device}s/node", "CPUs/node", "memory", "time"]
    _print_first_rows([*header, f"{device}-hours"], rows)


def _show_cost(planned: "Plan", unit: str) -> None:
    budget = planned.spec.budget.max_gpu_hours
    say(f"\nIf every job runs to its time limit: {_cost(planned.arrays, unit)}.")
    if budget:
        say(f"The budget is {short_number(budget)} {unit}.")
    if len(planned.runs) > planned.spec.grid.repeats and not planned.spec.workload.sbatch:
        other = str(not planned.spec.slurm.pack).lower()
        say(f"With slurm.pack: {other} it would be {_cost(planned.with_pack_inverted(), unit)}.")


def _cost(arrays: "list[Array]", unit: str) -> str:
    gpu_hours, billed = (sum(getattr(a, key) for a in arrays) for key in ("gpu_hours", "billed"))
    jobs = counted(sum(len(array.elements) for array in arrays), "job")
    slurm, billing = arrays[0].slurm, arrays[0].slurm.billing
    text = f"{short_number(gpu_hours)} {unit} in {jobs}"
    if billing != type(billing)() or slurm.whole_nodes:
        whole = " for whole nodes" if slurm.whole_nodes else ""
        text += f", billed as {short_number(billed)} {billing.unit}{whole}"
    return text


def _print_first_rows(header: list[str], rows: list[list[str]]) -> None:
    print_table(header, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        say(f"... and {len(rows) - _MOST_ROWS:,} more; --json lists them all.")
