"""The tables of a request, and the same figures in the columns of a call's form."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from hpcbench.analysis.estimate import Item, Measure
from hpcbench.analysis.forecasting.speed import Speed, speed_at
from hpcbench.analysis.formatting import about, duration, factor, rounded, rounded_up
from hpcbench.analysis.machine import Machine
from hpcbench.analysis.reporting import describing
from hpcbench.analysis.reporting.tables import Field, Group, Table, scaled, size_field, text
from hpcbench.analysis.request import basis
from hpcbench.analysis.request.benchmark_facts import code_of, workload
from hpcbench.analysis.request.costing import ExperimentCost, Proposal
from hpcbench.analysis.series import Series
from hpcbench.errors import InputError
from hpcbench.text import capital, percent, short_number, whole

Form = Literal["eurohpc", "nhr"]
FORMS = {"eurohpc": "EuroHPC", "nhr": "NHR"}
GIB = 2**30
MEMORY_COLUMNS = {
    "device_per_node_bytes": "GPU, per node",
    "host_per_node_bytes": "Host, per node",
    "device_per_job_bytes": "GPU, per job",
    "host_per_job_bytes": "Host, per job",
}
_OWN_COLUMNS = ("nodes", "cores")


def request_table(proposal: Proposal) -> Table:
    rows = [_row(row, proposal.measure) for row in proposal.experiments]
    heading = "Nodes billed" if proposal.measure == "node_hours" else "Charge per hour"
    charge = Field("rate", heading, lambda rate: short_number(rate, 5))
    fields = [
        text("name", "Experiment"),
        Field("runs", "Runs", whole),
        Field("nodes", "Nodes", whole),
        Field("gpus", "GPUs", whole),
        *([] if charged_by(proposal) else [charge]),
        Field("steps_per_run", "Steps per run", whole),
        Field("step_time_s", "Step (s)"),
        Field("hours", "Hours per run", _hours_format(proposal)),
    ]
    return _with_total(proposal, fields, rows, capital(proposal.unit))


def charged_by(proposal: Proposal) -> str | None:
    """`GPUs` or `nodes`, if their number is what an hour of every job costs."""
    rows, measure = proposal.experiments, proposal.measure
    counts = {"nodes": [row.shape.nodes for row in rows], "GPUs": [row.shape.gpus for row in rows]}
    rates = [row.hourly(measure) for row in rows]
    fitting = [name for name, count in counts.items() if count == rates]
    return next(iter(fitting if measure == "node_hours" else fitting[::-1]), None)


def _hours_format(proposal: Proposal) -> Callable[[float], str]:
    """One number of decimals for all hours, which gives the shortest run three digits."""
    shortest = min(row.hours.total for row in proposal.experiments)
    decimals = min(max(2, 2 - math.floor(math.log10(shortest))), 8)
    least = 10.0**-decimals
    return lambda hours: (
        f"<{least:.{decimals}f}" if 0 < hours < least / 2 else f"{hours:,.{decimals}f}"
    )


def _has_steps(row: ExperimentCost) -> bool:
    """A time that is taken once is a whole run's."""
    return (row.steps_per_run or 0) > 1


def _row(row: ExperimentCost, measure: Measure) -> dict[str, Any]:
    return {
        "name": row.name,
        "code": code_of(row),
        "runs": row.runs,
        "nodes": row.shape.nodes,
        "gpus": row.shape.gpus,
        "rate": row.hourly(measure),
        "steps_per_run": row.steps_per_run if _has_steps(row) else None,
        "step_time_s": row.step_time_s if _has_steps(row) else None,
        "hours": row.hours.total,
        "request": row.amount(measure),
    }


def _with_total(
    proposal: Proposal,
    fields: Sequence[Field],
    rows: Sequence[dict[str, Any]],
    heading: str,
    decimals: int = 0,
) -> Table:
    """Add the contingency and the total, and round the amounts so that they still add up."""
    share, exact = proposal.contingency, math.fsum(row["request"] for row in rows)
    if share:
        rows = [
            *rows,
            {"name": f"Contingency, {100 * share:g}%", "request": exact * share, "is_sum": True},
        ]
    total = exact * (1 + share)
    digits = max(decimals, 2 - math.floor(math.log10(total)))
    scaled_up = [row["request"] * 10**digits for row in rows]
    shown = [math.floor(round(value, 6)) for value in scaled_up]
    short = math.ceil(round(total * 10**digits, 6)) - sum(shown)
    # A row that would show as nothing is rounded up first, then those that lost most.
    order = sorted(range(len(rows)), key=lambda n: (shown[n] > 0, shown[n] - scaled_up[n]))
    for index in order[:short]:
        shown[index] += 1
    cells = [f"{units / 10**digits:,.{digits}f}" for units in (*shown, sum(shown))]
    rows = [*rows, {"name": "Total", "request": total, "is_sum": True, "recommended": True}]
    rows = [row | {"shown": {"request": cell}} for row, cell in zip(rows, cells, strict=True)]
    return Table.of([*fields, Field("request", heading, rounded_up)], [Group("", rows)])


def hours_table(proposal: Proposal) -> Table:
    rows = [
        {
            "name": row.name,
            "jobs_per_run": row.jobs_per_run,
            **{f"{key}_hours": getattr(row.hours, key) for key in _ITEMS},
            **{column: None for key, column in _COUNTED.items() if not _is_counted(row, key)},
            "interval_hours": row.inputs["every"].value,
        }
        for row in proposal.timed
    ]
    fields = [
        text("name", "Experiment"),
        *(
            Field(f"{key}_hours", heading, _hours_format(proposal))
            for key, heading in _ITEMS.items()
        ),
        Field("jobs_per_run", "Jobs", whole),
        Field("interval_hours", "Checkpoint every", duration),
    ]
    return Table.of(fields, [Group("", rows)])


_ITEMS = {
    "training": "Training",
    "validation": "Validation",
    "other_pauses": "Pauses",
    "startup": "Start-up",
    "checkpoints": "Checkpoints",
    "lost": "Lost work",
    "total": "Total",
}
_COUNTED: dict[Item, str] = {
    "validation": "validation_hours",
    "other_pauses": "other_pauses_hours",
    "startup": "startup_hours",
    "save": "checkpoints_hours",
}


def _is_counted(row: ExperimentCost, key: Item) -> bool:
    return row.inputs[key].basis not in ("unknown", "included")


def timings_table(
    used: Mapping[Series, Sequence[ExperimentCost]], machine: Machine, *, brief: bool
) -> Table:
    """Each benchmark by nodes. With `brief`, all but the first show only the sizes that matter."""
    groups: list[Group] = []
    for series, users in used.items():
        points = series.points[:1] if brief and groups else series.points
        planned = {row.speed.size for row in users if row.speed}
        sizes = sorted({point.size for point in points} | planned)
        rows = [_timing(speed_at(series, size), users, machine) for size in sizes]
        groups.append(Group(workload(series, users), rows))
    if not groups:
        return Table([], [])
    units = {row["unit"] for group in groups for row in group.rows} - {None}
    if len(units) > 1:
        throughput = [Field("throughput", "Throughput"), text("unit", "Unit")]
    else:
        throughput = [Field("throughput", unit) for unit in units]
    is_step = all(series.setup.method.time_is_step for series in used)
    with_size_column = [series for series in used if series.setup.unit not in _OWN_COLUMNS]
    fields = [
        Field("nodes", "Nodes", whole),
        size_field(*(with_size_column or used)),
        Field("cores", "Cores", whole),
        Field("time_s", "Step (s)" if is_step else "Time (s)"),
        *throughput,
        Field("speedup", "Speed-up", factor),
        Field("efficiency", "Efficiency", percent),
        text("production", "Production size of"),
    ]
    return Table.of(fields, groups)


def _timing(speed: Speed, users: Sequence[ExperimentCost], machine: Machine) -> dict[str, Any]:
    setup, size = speed.series.setup, speed.size
    value, unit = describing.speed(speed) if setup.rate else (None, None)
    production = basis.names((row for row in users if row.speed and row.speed.size == size), 3)
    is_noisy = speed.basis == "measured" and speed.point.is_too_noisy
    is_alone = len(speed.series.points) == 1 and speed.basis == "measured"
    if speed.basis != "measured":
        production += f" ({speed.basis})"
    return {
        "nodes": speed.nodes or machine.job_of_size(setup.unit, size, None, None).nodes,
        "size": None if setup.unit in _OWN_COLUMNS else size,
        "cores": size if setup.unit == "cores" else speed.cores,
        "time_s": speed.step_time_s,
        "throughput": value,
        "unit": unit,
        "speedup": None if is_alone else speed.speedup,
        "efficiency": None if is_alone else speed.efficiency,
        "shown": {"efficiency": "too noisy"} if is_noisy else {},
        "production": production or None,
        "recommended": bool(production),
    }


def memory_table(proposal: Proposal) -> Table:
    rows = []
    for row in proposal.timed:
        assert row.speed
        metrics, ranks, nodes = row.speed.point.metrics, row.speed.size, row.shape.nodes
        device, host = metrics.device_peak_bytes, metrics.host_peak_bytes
        per_node = ranks / nodes if nodes else None
        cells = {
            "device_per_node_bytes": device and per_node and device * per_node,
            "host_per_node_bytes": host and per_node and host * per_node,
            "device_per_job_bytes": device and device * ranks,
            "host_per_job_bytes": host and host * ranks,
            "checkpoint_bytes": row.inputs["checkpoint_bytes"].value or None,
            "checkpoint_files": row.inputs["checkpoint_files"].value or None,
            "storage_bytes": row.storage_bytes,
        }
        if any(cells.values()):
            rows.append({"name": row.name, **cells})
    fields = [
        text("name", "Experiment"),
        *(scaled(key, heading, GIB) for key, heading in MEMORY_COLUMNS.items()),
        scaled("checkpoint_bytes", "Checkpoint", GIB),
        Field("checkpoint_files", "Files", whole),
        scaled("storage_bytes", "Storage", GIB),
    ]
    return Table.of(fields, [Group("", rows)])


def form_table(proposal: Proposal, form: Form) -> Table:
    """Rows of steps times their time, and then one for all the overheads.

    Where no steps were timed, a further column gives the hours of a run.
    """
    measure: Measure = "node_hours" if form == "eurohpc" else "gpu_hours"
    if lacking := [row.name for row in proposal.experiments if not row.hourly(measure)]:
        what = measure.replace("_hours", "s").replace("gpu", "GPU")
        raise InputError(
            f"--form: {FORMS[form]}'s columns need the {what} of {lacking[0]}, which has none "
            "that are known; set slurm.site or the node's shape, or leave out --form"
        )
    scale, rows, overhead = 1 if form == "eurohpc" else 1000, [], 0.0
    for row in proposal.experiments:
        cells = _row(row, measure)
        step_s = cells["step_time_s"]
        parameters = row.series.baseline.metrics.parameters if row.speed else None
        training = row.amount(measure, row.hours.training) or 0
        overhead += (row.amount(measure) or 0) - training
        rows.append(
            cells
            | {
                "subproject": proposal.title,
                "problem_size": row.experiment.model
                or (f"{about(parameters)} parameters" if parameters else None),
                "nodes": row.shape.billed_nodes,
                "step_hours": step_s and step_s / 3600,
                "hours": row.hours.training,
                "request": training / scale,
            }
        )
    if overhead > 0:
        pauses = any(row.hours.validation for row in proposal.experiments)
        items = f"{'Validation, start-up' if pauses else 'Start-up'}, checkpoints, lost work"
        rows.append({"name": items, "request": overhead / scale, "is_sum": True})
    name, runs = text("name", "Run type"), Field("runs", "Runs", whole)
    steps_field = Field("steps_per_run", "Steps per run", whole)
    if form == "eurohpc":
        time = Field("step_time_s", "Time per step (s)", lambda value: rounded(value, 5))
        fields = [
            name,
            text("code", "Code"),
            runs,
            Field("nodes", "Nodes", short_number),
            steps_field,
            time,
        ]
    else:
        fields = [
            *(text("subproject", "Subproject"), name, text("code", "Programs")),
            *(text("problem_size", "Problem size"), runs, steps_field),
            Field("step_hours", "Hours per step", lambda value: rounded(value, 5)),
            Field("gpus", "GPUs per run", whole),
        ]
    if not all(map(_has_steps, proposal.experiments)):
        fields.append(Field("hours", "Hours per run", lambda value: rounded(value, 5)))
    heading = "Total node-hours" if form == "eurohpc" else "Total (1,000 GPU-hours)"
    table = _with_total(proposal, fields, rows, heading, round(math.log10(scale)))
    # A form keeps every column, even an empty one.
    return Table([*fields, table.fields[-1]], table.groups)
