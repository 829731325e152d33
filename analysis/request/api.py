"""`request`: a whole proposal's hours, and its two pages."""

import os
from pathlib import Path
from typing import Literal

from hpcbench.analysis.request.costing import Proposal, cost_proposal
from hpcbench.analysis.request.proposal_file import STARTER, read_proposal
from hpcbench.analysis.request.request_tables import FORMS, Form
from hpcbench.atomic_files import write_once
from hpcbench.errors import InputError

__all__ = ["STARTER", "pdf_of", "request", "write_starter"]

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
    from hpcbench.analysis.request.pages import write_request  # Loads matplotlib and Typst.

    if form not in (None, *FORMS):
        raise InputError(f"--form: {form} is neither eurohpc nor nhr")
    path = Path(file).expanduser()
    proposal = cost_proposal(read_proposal(path))
    write_request(proposal, pdf_of(path, output, paper), form, paper)
    return proposal


def pdf_of(file: Path, output: PathLike | None, paper: str) -> Path:
    from hpcbench.analysis.reporting.pdf import destination

    place = file.parent if output is None else Path(output).expanduser()
    return destination(place, f"{file.stem}.pdf", paper)


def write_starter(file: Path) -> None:
    """Write a commented proposal to start from, unless the file exists."""
    if not write_once(file, STARTER):
        raise InputError(f"{file}: exists; give another name, or leave out --starter")
