"""Writing a report: the PDF, and its figures and tables in a folder beside it."""

import gc
import json
import tempfile
from importlib.resources import files
from pathlib import Path

import matplotlib
import typst

from hpcbench import __version__
from hpcbench.analysis.comparison import Comparison
from hpcbench.analysis.reporting.blocks import ReportDocument
from hpcbench.analysis.reporting.figures.canvas import styled
from hpcbench.analysis.reporting.sections import comparison_document, scaling_document
from hpcbench.analysis.reporting.table_files import as_csv, as_latex
from hpcbench.analysis.reporting.tables import Table
from hpcbench.analysis.study import Study
from hpcbench.atomic_files import writing
from hpcbench.errors import InputError
from hpcbench.store.folder import is_campaign
from hpcbench.store.user_files import files_folder as files_folder
from hpcbench.store.user_files import write_with_folder
from hpcbench.text import one_line

_PAPERS = {"a4": "a4", "letter": "us-letter"}


def write_report(
    subject: Study | Comparison, output: Path | None, paper: str, title: str | None
) -> Path:
    name = "report.pdf" if isinstance(subject, Study) else "comparison.pdf"
    if output is None:
        paths = subject.paths if isinstance(subject, Study) else []
        output = paths[0] if len(paths) == 1 and is_campaign(paths[0]) else Path()
    pdf = destination(output, name, paper)
    with tempfile.TemporaryDirectory(prefix="hpcbench-") as scratch, styled():
        if isinstance(subject, Study):
            document = scaling_document(subject)
        else:
            document = comparison_document(subject)
        document.title = one_line(title or "", 200) or document.title
        names = write_files(document, Path(scratch))
        return publish(pdf, typeset(document, Path(scratch), paper), Path(scratch), names)


def publish(pdf: Path, compiler: typst.Compiler, scratch: Path, names: list[str]) -> Path:
    """Write the PDF, and the files that go beside it from `scratch`. Returns where it is."""
    content = compiler.compile()
    assert isinstance(content, bytes)
    return write_with_folder(pdf, content, {name: (scratch / name).read_bytes() for name in names})


def destination(output: Path, name: str, paper: str) -> Path:
    """The PDF to write: `output`, or `name` in that folder. Raises `InputError` if it cannot be."""
    if paper not in _PAPERS:
        raise InputError(f"--paper: {paper} is neither a4 nor letter")
    pdf = output / name if output.is_dir() else output
    if pdf.suffix.lower() != ".pdf":
        raise InputError(f"{pdf}: the report is a PDF; give -o a name that ends in .pdf")
    return pdf


def write_files(document: ReportDocument, folder: Path) -> list[str]:
    """Save the figures and tables in `folder`, and return the names of all that it holds."""
    for stem in list(document.figures):
        figure = document.figures.pop(stem)
        with writing(folder / stem):
            figure.savefig(folder / f"{stem}.pdf", metadata={"CreationDate": None})
            figure.set_layout_engine(None)  # The layout is settled, and slow to work out again.
            figure.savefig(folder / f"{stem}.png", dpi=300, pil_kwargs={"compress_level": 3})
        del figure
        gc.collect()  # A figure is full of cycles, and holds on to its pixels.
    for stem, table in (document.tables | document.attached_tables).items():
        write_table(table, folder / stem)
    for name, content in document.files.items():
        with writing(folder / name):
            (folder / name).write_text(content, encoding="utf-8", errors="replace")
    return sorted(path.name for path in folder.iterdir())


def write_table(table: Table, stem: Path, *, headings: bool = False) -> None:
    """As CSV and LaTeX. With `headings`, the CSV is headed as the table is printed."""
    content = as_csv(table, headings=headings)
    # Excel reads accents only after a byte order mark, which other readers are spared.
    encoding = "utf-8" if content.isascii() else "utf-8-sig"
    with writing(stem):
        stem.with_suffix(".csv").write_text(content, encoding=encoding)
        stem.with_suffix(".tex").write_text(as_latex(table), encoding="utf-8")


def typeset(document: ReportDocument, folder: Path, paper: str, zoom: float = 1) -> typst.Compiler:
    """A compiler for the document, whose figures are in `folder`. `zoom` scales its type."""
    report = {
        "title": document.title,
        "subtitle": document.subtitle,
        "footer": f"{one_line(document.title, 80)} · hpcbench {__version__}",
        "paper": _PAPERS[paper],
        "zoom": zoom,
        "blocks": document.blocks,
    }
    text = json.dumps(report, ensure_ascii=False)
    template = folder / "report.typ"
    with writing(folder):
        (folder / "report.json").write_text(text, encoding="utf-8", errors="replace")
        template.write_bytes(files(__package__).joinpath("report.typ").read_bytes())
    return typst.Compiler(
        str(template),
        font_paths=[str(Path(matplotlib.get_data_path(), "fonts", "ttf"))],
        # The machine's fonts are searched only for scripts that the shipped ones lack.
        ignore_system_fonts=max(text) < "\u2e80",
    )
