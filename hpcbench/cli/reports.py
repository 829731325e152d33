"""Commands that turn results into tables and reports."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from hpcbench.cli.options import Json
from hpcbench.cli.output import print_json, say
from hpcbench.errors import HpcbenchError, InputError
from hpcbench.text import counted, listing

if TYPE_CHECKING:
    from hpcbench.analysis import Analysis, Comparison

app = typer.Typer()

_WORK_FLAGS = ("--tokens", "--samples", "--work", "--epochs", "--runs", "--gpus")


class _OneExperiment(TyperCommand):
    """Refuses a second amount of work, of which the parser would keep the last in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for flag, times in Counter(each.opts[0] for each in given).items():
            if times > 1 and flag in _WORK_FLAGS and not ctx.resilient_parsing:
                raise InputError(
                    f"{flag}: is given {times} times; keep one, or add several experiments up "
                    "with `hpcbench request`"
                )
        return super().parse_args(ctx, args)


def _option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **settings)


Scaling = Annotated[
    Literal["strong", "weak"] | None,
    _option(
        "strong|weak",
        "What a table holds; of a campaign, use only those runs.",
        case_sensitive=False,
    ),
]
Devices = Annotated[str | None, _option("N[,N...]", "Devices behind each PATH that does not say.")]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    _option("point|comma", "A table's decimal mark.", case_sensitive=False),
]
Column = Annotated[str | None, _option("HEADING|N", "A table's column of times or rates.")]
SizeColumn = Annotated[str | None, _option("HEADING|N", "A table's column of sizes.")]
Preset = Annotated[
    str | None, _option("NAME", "Read jobs' logs as megatron, nanogpt, torchtitan or tqdm.")
]
Pattern = Annotated[
    str | None, _option("REGEX", "Read jobs' logs by this; its group is the figure.")
]
Kind = Annotated[
    Literal["time", "throughput"] | None,
    _option(
        "time|throughput", "What --pattern finds, if the line does not say.", case_sensitive=False
    ),
]
OutputKeys = Annotated[
    list[str] | None, _option("KEY=VALUE", "For jobs' logs, a key of workload.output.", "--set")
]
Output = Annotated[Path | None, _option("FILE", "The PDF to write.", "--output", "-o")]
Paper = Annotated[
    Literal["a4", "letter"], _option("a4|letter", "The paper. Default: a4.", case_sensitive=False)
]


def _analysis(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="Campaigns, jobs' logs, tables, JSON logs or folders of them."
        ),
    ],
    scaling: Scaling = None,
    threshold: Annotated[
        str, _option("SHARE", "The least efficiency to recommend. Default: 0.7.")
    ] = "0.7",
    series: Annotated[int | None, _option("N", "Base the summary and request on series N.")] = None,
    gpus: Annotated[int | None, _option("N", "Plan for N GPUs, not the recommended size.")] = None,
    unit: Annotated[
        Literal["gpu-hours", "node-hours", "core-hours"] | None,
        _option("UNIT", "Request gpu-hours, node-hours or core-hours.", case_sensitive=False),
    ] = None,
    tokens: Annotated[str | None, _option("COUNT", "Budget: tokens per run, such as 300B.")] = None,
    samples: Annotated[str | None, _option("COUNT", "Budget: samples per run.")] = None,
    work: Annotated[str | None, _option("N", "Budget: work per run, in a table's unit.")] = None,
    epochs: Annotated[float | None, _option("N", "Budget: passes over the data.")] = None,
    runs: Annotated[int | None, _option("N", "Budget: the number of runs. Default: 1.")] = None,
    margin: Annotated[str | None, _option("SHARE", "Budget: share to add. Default: 5%.")] = None,
    forecast: Annotated[
        str | None, _option("N[,N...]", "Sizes to forecast. Default: 2 and 4 times the largest.")
    ] = None,
    devices: Devices = None,
    gpus_per_node: Annotated[int | None, _option("N", "Node size, where inputs lack it.")] = None,
    decimal: Decimal = None,
    column: Column = None,
    size_column: SizeColumn = None,
    preset: Preset = None,
    pattern: Pattern = None,
    kind: Kind = None,
    output_keys: OutputKeys = None,
) -> "Analysis":
    """The arguments that `analyze` and `report` share, and the analysis that they ask for."""
    from hpcbench.analysis import Budget, analyze

    amounts = {"tokens": tokens, "samples": samples, "work": work, "epochs": epochs, "runs": runs}
    given: dict[str, Any] = {name: value for name, value in amounts.items() if value is not None}
    if margin is not None:
        given["margin"] = _share("--margin", margin)
    return analyze(
        *paths,
        scaling=scaling,
        threshold=_share("--threshold", threshold),
        budget=Budget(**given) if given else None,
        series=series,
        gpus=gpus,
        unit=unit,
        devices=_counts("--devices", devices),
        gpus_per_node=gpus_per_node,
        decimal=decimal,
        column=column,
        size_column=size_column,
        forecast=_counts("--forecast", forecast),
        output=_output_keys(output_keys, preset=preset, pattern=pattern, kind=kind),
    )


def _output_keys(settings: list[str] | None, **flags: str | None) -> dict[str, Any]:
    """The keys of `workload.output` by which to read logs."""
    keys: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        name = key.strip().removeprefix("workload.").removeprefix("output.")
        if not equals or "." in name:
            raise InputError(f"--set {setting}: write it like workload.output.skip=10")
        keys[name] = value
    return keys


def _is_preset(output: str, is_required: bool) -> bool:
    from hpcbench.analysis.readers.text_logs import PRESETS

    if is_required and output.lower() not in PRESETS:
        raise InputError(
            f"--output: {output} is none of {listing(PRESETS)}; for another log give --pattern, "
            "and for a PDF use `hpcbench report`"
        )
    return output.lower() in PRESETS


def _analysis_command(command: Callable[..., None]) -> None:
    """Register `command`, with the arguments of `_analysis` in place of its first parameter."""
    paths, *shared = inspect.signature(_analysis).parameters.values()
    _, *own = inspect.signature(command).parameters.values()

    def run(**flags: Any) -> None:
        own_flags = {each.name: flags.pop(each.name) for each in own}
        # `--output megatron` means the same to `report` as to `analyze`, and is no PDF's name.
        if own_flags["output"] and _is_preset(
            str(own_flags["output"]), command.__name__ == "analyze"
        ):
            flags["preset"], own_flags["output"] = str(own_flags["output"]), None
        command(_analysis(**flags), **own_flags)

    vars(run)["__signature__"] = inspect.Signature([paths, *own, *shared])
    app.command(command.__name__, help=command.__doc__, cls=_OneExperiment)(run)


@_analysis_command
def analyze(
    analysis: "Analysis",
    as_json: Json = False,
    output: Annotated[str | None, _option("PRESET", "The same as --preset.")] = None,
) -> None:
    """Show speed-up, efficiency and the size to use."""
    from hpcbench.cli.analysis_output import show_advice, show_tables

    if as_json:
        print_json(analysis.to_dict())
    else:
        show_tables(analysis)
        show_advice(analysis)


@_analysis_command
def report(
    analysis: "Analysis",
    output: Output = None,
    paper: Paper = "a4",
    title: Annotated[str | None, _option("TEXT", "The report's title.")] = None,
) -> None:
    """Write the PDF for a proposal, with its figures and tables."""
    from hpcbench.cli.analysis_output import show_advice, show_columns

    written = _write(analysis, output, paper, title)
    show_columns(analysis)
    show_advice(analysis)
    if analysis.request is None:
        say("\nFor the hours to request, add --tokens, --samples, --epochs or --work.")
    print(f"\n{written}")


@app.command()
def compare(
    a: Annotated[
        Path, typer.Argument(metavar="A", help="The reference: a campaign, logs or a table.")
    ],
    b: Annotated[Path | None, typer.Argument(metavar="B", help="What to compare with it.")] = None,
    series: Annotated[
        str | None, _option("M,N", "Compare A's series M with series N of B, or of A.")
    ] = None,
    as_json: Json = False,
    output: Output = None,
    paper: Paper = "a4",
    fail_on_slowdown: Annotated[
        bool,
        typer.Option("--fail-on-slowdown", help="Exit with 1 if B is slower, or lacks a size."),
    ] = False,
    scaling: Scaling = None,
    devices: Devices = None,
    decimal: Decimal = None,
    column: Column = None,
    size_column: SizeColumn = None,
    preset: Preset = None,
    pattern: Pattern = None,
    kind: Kind = None,
    output_keys: OutputKeys = None,
) -> None:
    """Compare two campaigns, or two series of one, point by point."""
    from hpcbench import analysis
    from hpcbench.cli.analysis_output import show_comparison

    counts: Sequence[int | None] = _counts("--devices", devices) or (None,)
    if len(counts) > 2:
        raise InputError("--devices: give one number, or one for A and one for B")
    columns: dict[str, Any] = {"column": column, "size_column": size_column}
    columns["output"] = _output_keys(output_keys, preset=preset, pattern=pattern, kind=kind)
    first, *second = (
        analysis.analyze(path, scaling=scaling, devices=count, decimal=decimal, **columns)
        for path, count in ((a, counts[0]), (b, counts[-1]))
        if path
    )
    comparison = analysis.compare(first, *second, series=_counts("--series", series))
    written = _write(comparison, output, paper) if output else None
    if as_json:
        print_json(comparison.to_dict())
    else:
        show_comparison(comparison)
        print(f"\n{written}\n" if written else "", end="")
    if not fail_on_slowdown:
        return
    if comparison.slower:
        raise HpcbenchError(f"{b or 'B'} is significantly slower than {a if b else 'A'}")
    if comparison.slower is None:
        raise InputError("--fail-on-slowdown: needs a point with 2 or more repeats on both sides")
    if missing := comparison.missing:
        more = f", nor for {counted(len(missing) - 1, 'more point')}" if missing[1:] else ""
        raise HpcbenchError(f"{b or 'B'} has no result for {missing[0]}{more}")


def _share(flag: str, text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise InputError(f"{flag}: {text} is not a share; write it like 0.7 or 70%") from None


def _counts(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag}: {text} is not a count; write it like 4 or 1,2") from None


def _write(
    subject: "Analysis | Comparison", output: Path | None, paper: Paper, title: str | None = None
) -> str:
    """Write the PDF, and say where."""
    from hpcbench.analysis import report
    from hpcbench.analysis.reporting.pdf import files_folder

    pdf = report(subject, output, paper=paper, title=title)
    return f"Figures and tables: {files_folder(pdf)}\nReport: {pdf}"
