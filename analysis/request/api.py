"""`request`: a whole proposal's hours, and its two pages."""

import os
from pathlib import Path
from typing import Literal

from hpcbench.analysis.request.costing import Proposal, cost_proposal
from hpcbench.analysis.request.proposal_file import STARTER, read_proposal
from hpcbench.analysis.request.request_tables import FORMS, Form
from hpcbench.atomic_files import write_once
from hpcbench.errors import InputError
from hpcbench.files import user_path

__all__ = ["STARTER", "cost", "request", "write_pages", "write_starter"]

PathLike = str | os.PathLike[str]


def request(
    file: PathLike,
    output: PathLike | None = None,
    *,
    form: Form | None = None,
    paper: Literal["a4", "letter"] = "a4",
) -> Proposal:
    """Cost the proposal in `file`, and write its PDF: by default beside it, under the same name.

    The text and tables go in a folder beside the PDF, with `form` also in that call's columns.
    """
    if form not in (None, *FORMS):
        raise InputError(f"--form: {form} is neither eurohpc nor nhr")
    proposal = cost(file)
    write_pages(proposal, file, output, form, paper)
    return proposal


def cost(file: PathLike) -> Proposal:
    """The hours of the proposal in `file`. Nothing is written."""
    return cost_proposal(read_proposal(user_path(file)))


def write_pages(
    proposal: Proposal, file: PathLike, output: PathLike | None, form: Form | None, paper: str
) -> Path:
    """Write the PDF and its folder for the proposal in `file`, and return where the PDF is."""
    from hpcbench.analysis.reporting.pdf import destination  # Loads matplotlib and Typst.
    from hpcbench.analysis.request.pages import write_request

    path = user_path(file)
    place = path.parent if output is None else user_path(output)
    return write_request(proposal, destination(place, f"{path.stem}.pdf", paper), form, paper)


def write_starter(file: Path) -> None:
    """Write a commented proposal to start from, unless the file exists."""
    if not write_once(file, STARTER):
        raise InputError(f"{file}: exists; give another name, or leave out --starter")
