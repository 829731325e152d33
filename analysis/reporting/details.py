"""The section on where time, memory and energy go."""

from collections.abc import Sequence
from dataclasses import asdict

from hpcbench.analysis.loss.document import add_loss
from hpcbench.analysis.reporting import describing, tables
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.figures import charts
from hpcbench.analysis.reporting.tables import LOSSES, Field, Group, Table, TableRow, scaled, text
from hpcbench.analysis.series import Series
from hpcbench.analysis.study import Study
from hpcbench.text import capital, one_line, percent, whole

MOST_SERIES = 6
_STAGES = {"init": "Set-up", "train": "Steps", "eval": "Evaluation"}


def _gibibytes(value: float) -> str:
    return f"{round(value / 2**30, 2) + 0:,.2f}"


_PASSES = ("forward", "backward", "optimizer")
_STEP = [
    scaled("data_wait_s", "Wait (ms)", 1e-3),
    *(scaled(f"{name}_s", f"{capital(name)} (ms)", 1e-3) for name in _PASSES),
    *(field for field in LOSSES if field.key != "mfu"),
]
_HARDWARE = [
    scaled("flops_per_s", "Model TFLOP/s", 1e12),
    Field("mfu", "MFU", percent),
    Field("gpu_utilization", "GPU utilisation", percent),
    scaled("power_w", "GPU power (W)"),
    scaled("allreduce_bytes_per_s", "All-reduce (GB/s)", 1e9),
]
_START = [
    scaled("startup_s", "Job start-up (s)"),
    scaled("warmup_overhead_s", "Warm-up overhead (s)"),
    scaled("compile_s", "Compile (s)"),
    scaled("loader_startup_s", "Loader start-up (s)"),
    scaled("loader_batch_s", "Loader, a batch (ms)", 1e-3),
    scaled("left_out_validation_s", "Validation (s)"),
    scaled("left_out_checkpoint_s", "Checkpoints (s)"),
    scaled("left_out_other_s", "Other pauses (s)"),
    Field("time_to_solution_s", "Time to solution (s)"),
    Field("trainer_train_runtime", "Trainer's runtime (s)"),
    Field("trainer_train_samples_per_second", "Trainer's samples/s"),
]
_CHECKPOINT = [
    scaled("checkpoint_bytes", "Size (GiB)", 2**30),
    Field("checkpoint_files", "Files", whole),
    scaled("checkpoint_save_s", "Save (s)"),
    scaled("checkpoint_load_s", "Load (s)"),
]
_MEMORY = [
    Field(f"{stage}_{place}_peak_bytes", f"{capital(place)}: {label.lower()}", _gibibytes)
    for place in ("device", "host")
    for stage, label in _STAGES.items()
]
_LATENCY = [scaled(f"latency_{name}_s", f"{name} (ms)", 1e-3) for name in ("p50", "p90", "p99")]
_OVERVIEW = [
    *LOSSES[:-1],
    Field("gpu_utilization", "GPU utilisation", percent),
    scaled("power_w", "GPU power (W)"),
    Field("train_device_peak_bytes", "GPU memory (GiB)", _gibibytes),
    Field("train_host_peak_bytes", "Host memory (GiB)", _gibibytes),
    LOSSES[-1],
]


def add_details(document: ReportDocument, study: Study) -> None:
    """The headline's main figures at each size. The files have every figure of every set-up."""
    leads, headline = study.leads, study.headline
    whose = describing.of_series(headline.short_label)
    document.section("Where time and memory go")
    add_loss(document, headline)
    if charts.points_with_phases(headline):
        caption = f"The phases of a step{whose}."
        if any(point.metrics.comm_share is not None for point in headline.points[1:]):
            caption += " Communication is part of the backward pass, and is shown beside it."
        document.figure("breakdown", charts.breakdown(headline), caption)
    overview = tables.detail_table([headline], _OVERVIEW)
    document.table("overview", overview, _overview_caption(overview))
    apart = {
        "latency": ("Latency of a batch", _LATENCY),
        "evaluation": ("Evaluation", _evaluation_fields(leads)),
        "checkpoint": ("A checkpoint", _CHECKPOINT),
        "start-up": ("Outside the steps", _START),
    }
    row, facts = headline.recommended.to_dict(), []
    for name, (label, fields) in apart.items():
        document.attach(name, tables.detail_table(leads, fields))
        if cells := [_phrase(field, row) for field in fields if row.get(field.key) is not None]:
            facts.append(
                (label, f"On {headline.sized(headline.recommended.size)}: {'; '.join(cells)}.")
            )
    document.facts(facts)
    for name, fields in (("step", _STEP), ("hardware", _HARDWARE), ("memory", _MEMORY)):
        document.attach(name, tables.detail_table(leads, fields))
    caption = "The operators with the most time of their own, traced after the timed steps."
    document.table("operators", _operators(leads[:MOST_SERIES]), caption, wrap=True)


def _overview_caption(table: Table) -> str:
    explanations = {
        "data_wait_share": "Waits are shares of a step.",
        "mfu": "MFU is the model's FLOP/s over the device's dense peak.",
        "power_w": "Power is that of all GPUs.",
        "train_host_peak_bytes": "Memory is the peak of the worst rank during the steps.",
        "bottleneck": "The bottleneck is the largest cause of the efficiency that is lost.",
    }
    given = [explanations[field.key] for field in table.fields if field.key in explanations]
    return " ".join(["Use of the hardware.", *given])


def _phrase(field: Field, row: TableRow) -> str:
    """`job start-up 11.0 s`, from the column `Job start-up (s)`."""
    name, _, unit = field.heading.removesuffix(")").partition(" (")
    if name[1:2].islower() and not name.startswith("Trainer"):
        name = name.lower()
    return " ".join(filter(None, [name, field.cell(row), unit]))


def _evaluation_fields(members: Sequence[Series]) -> list[Field]:
    """Whatever scores the task reports, and then the pass's size and speed."""
    names = [name for s in members for point in s.points for name in point.metrics.evaluation]
    scores = [
        Field(f"eval_{name}", capital(one_line(name.replace("_", " "), 30)))
        for name in dict.fromkeys(names)
        if name.rpartition("_")[2] not in ("bytes", "s", "samples")
    ]
    size, speed = Field("eval_samples", "Samples", whole), Field("eval_samples_per_s", "samples/s")
    return [*scores, size, speed]


def _operators(members: Sequence[Series]) -> Table:
    """From one run of each series: at the recommended size, if that was traced."""
    groups = []
    for series in members:
        runs = [*series.recommended.measurements, *reversed(series.measurements)]
        if traced := next((each for each in runs if each.operators), None):
            rows = [asdict(row) | {"name": one_line(row.name, 120)} for row in traced.operators]
            whose = describing.of_series(series.short_label)
            groups.append(Group(f"On {series.sized(traced.size)}{whose}", rows))
    fields = [
        text("name", "Operator"),
        Field("calls", "Calls", whole),
        scaled("self_time_s", "Own time (ms)", 1e-3),
        Field("share", "Share", percent),
    ]
    return Table.of(fields, groups)
