"""The `request` command."""

import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from hpcbench.cli.options import Json
from hpcbench.cli.output import print_json, say
from hpcbench.cli.reports import Output, Paper
from hpcbench.errors import InputError

if TYPE_CHECKING:
    from hpcbench.analysis.request.costing import Proposal

app = typer.Typer()


@app.command()
def request(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The proposal, in YAML.")],
    output: Output = None,
    as_json: Json = False,
    form: Annotated[
        Literal["eurohpc", "nhr"] | None,
        typer.Option(
            metavar="eurohpc|nhr", help="Also write that form's columns.", case_sensitive=False
        ),
    ] = None,
    paper: Paper = "a4",
    starter: Annotated[
        bool, typer.Option("--starter", help="Write a commented FILE to start from.")
    ] = False,
) -> None:
    """Add up a proposal's experiments, and write its two pages."""
    from hpcbench.analysis.request import api as command
    from hpcbench.analysis.request.proposal_findings import findings_of
    from hpcbench.store.user_files import files_folder

    again = f"hpcbench request {shlex.quote(str(file))}"
    if not starter and not file.exists():
        can_ask = sys.stdin.isatty() and sys.stdout.isatty() and not as_json
        starter = can_ask and typer.confirm(f"{file}: no such file. Write one to start from?")
        if not starter:
            offer = f"`{again} --starter` writes this one to start from:\n\n{command.STARTER}"
            raise InputError(f"{file}: no such file. {offer}")
    if starter:
        command.write_starter(file)
        say(f"Wrote {file}. Edit it, and then run: {again}")
        return
    proposal = command.cost(file)
    findings = findings_of(proposal)
    caveats = [str(finding) for finding in findings]
    if as_json:
        if output or form:  # each of these asks for a file by name
            command.write_pages(proposal, file, output, form, paper)
        said = {"caveats": caveats, "findings": [asdict(finding) for finding in findings]}
        print_json(proposal.to_dict() | said)
        return
    pdf = command.write_pages(proposal, file, output, form, paper)
    _show(proposal, caveats)
    print(f"\nText and tables: {files_folder(pdf)}\nRequest: {pdf}")


def _show(proposal: "Proposal", caveats: list[str]) -> None:
    from hpcbench.analysis.request import basis, request_tables
    from hpcbench.cli.analysis_output import show, show_list

    keys = ("name", "runs", "nodes", "gpus", "hours", "request")
    show(request_tables.request_table(proposal).only(keys))
    hours = request_tables.hours_table(proposal)
    if hours.groups:
        say("The hours of one run:")
    show(hours.only([field.key for field in hours.fields[:-1] if field.key != "total_hours"]))
    say(basis.statement(proposal))
    show_list("Basis", [f"{item}: {text}" for item, text in basis.assumptions(proposal)])
    show_list("Before you submit", caveats)
