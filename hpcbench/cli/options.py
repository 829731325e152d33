"""Arguments and flags that several commands take."""

import json
from pathlib import Path
from typing import Annotated

import typer

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A spec file, or a job script.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A campaign folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a spec key. Repeatable."),
]
Nodes = Annotated[
    str | None, typer.Option("--nodes", metavar="N,N", help="Sizes in whole nodes: 1,2,4,8.")
]
Gpus = Annotated[
    str | None,
    typer.Option("--gpus", metavar="N,N", help="Sizes in GPUs, as inside a node: 1,2,4."),
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- ARG ...]", help="Arguments for your job script or program."),
]


def with_flags(
    overrides: list[str] | None, nodes: str | None, gpus: str | None, arguments: list[str] | None
) -> list[str]:
    """`--set`'s values, and those that the other flags stand for."""
    flags = {"grid.nodes": nodes, "grid.gpus": gpus}
    if arguments:
        flags["workload.args"] = json.dumps(arguments)
    given = [f"{key}={value}" for key, value in flags.items() if value is not None]
    return [*(overrides or ()), *given]
