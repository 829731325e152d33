"""From a text file or a workbook to rows of cells."""

import csv
import datetime as dt
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcbench.analysis.readers.scaling_tables.headings import Column, Role
from hpcbench.analysis.readers.scaling_tables.numbers import Cell, shown, without_asides
from hpcbench.errors import InputError
from hpcbench.text import one_line
from hpcbench.units import Decimal

MAX_UNPACKED_BYTES = 64 * 2**20
MAX_COLUMNS = 200
DELIMITERS = ("\t", ";", ",", "|", "&", "  ", " ")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average", "avg", "median")
_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<sup>[^<]*</sup>|\[\^\w+\]|\\\\.*|\\(?:hline|\w+rule)", ""),
        (r"</?[a-zA-Z][^<>]*>|&nbsp;", " "),
        (r"\[([^\[\]]*)\]\([^()]*\)", r"\1"),
        (r"\\(?:text\w+|emph)\{([^{}]*)\}", r"\1"),
        (r"\*\*|`|\\(?=[#%_*])", ""),
        (r"^\s*([*_$]+)(.+?)\1\s*$", r"\2"),
    ]
]
"""Markdown, HTML and LaTeX around a cell's text."""


@dataclass(frozen=True, slots=True)
class SheetRow:
    """A line that is not empty."""

    line: int
    cells: list[Cell]
    derived: dict[int, Cell] = field(default_factory=dict)
    """Cells that were worked out or cleaned up, by their column's index."""
    file: str = ""
    """Its name, where each row is a file."""

    def __getitem__(self, column: Column) -> Cell:
        if column.index in self.derived:
            return self.derived[column.index]
        return self.cells[column.index] if 0 <= column.index < len(self.cells) else ""

    @property
    def is_summary(self) -> bool:
        first = next(str(cell) for cell in self.cells if cell != "")
        return first.lower().rstrip(":") in _SUMMARIES

    @property
    def figures(self) -> int:
        """How many of its cells start with a number."""
        return sum(shown(without_asides(cell))[:1].isdigit() for cell in self.cells)

    @property
    def text(self) -> str:
        return " ".join(str(cell) for cell in self.cells if cell != "")


@dataclass
class Sheet:
    """One table."""

    name: str
    """The worksheet's or the section's name, if any."""
    title: str
    columns: list[Column]
    rows: list[SheetRow]
    delimiter: str = ""
    decimal: Decimal | None = None
    """The mark that its document's figures show."""
    notes: list[str] = field(default_factory=list)
    """What the user must be told of how it was read."""

    def having(self, *roles: Role) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    def headed(self, words: str) -> Column | None:
        return next((c for c in self.columns if re.fullmatch(words, c.words)), None)

    def add(self, column: Column, cells: Sequence[Cell]) -> None:
        """Add a column that was worked out from others."""
        column.index = min(0, *(each.index for each in self.columns)) - 1
        self.columns.append(column)
        for row, cell in zip(self.rows, cells, strict=True):
            row.derived[column.index] = cell


def row_of(line: int, cells: list[Cell]) -> SheetRow | None:
    """None for an empty line or a rule."""
    while cells and cells[-1] == "":
        cells.pop()
    is_rule = all(re.fullmatch(r"[-=:+` \u2500-\u257f]*", str(cell)) for cell in cells)
    return None if is_rule else SheetRow(line, cells)


def split(text: str, delimiter: str, first_line: int = 1) -> Iterator[SheetRow]:
    if delimiter == "|":
        text = re.sub("[│┃║]", "|", text)
    elif delimiter.startswith(" "):  # Aligned columns: a unit in brackets stays with its heading.
        text = re.sub(r"(?m)^ *(?:# ?(?=[A-Za-z]))?", "", text.replace("\t", "  "))
        text = re.sub(r"(?<! ) +(?=[(\[])", "\xa0", text)
        text, delimiter = re.sub(f"{delimiter}+", "\t", text), "\t"
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            plain: list[Cell] = [_text(cell) for cell in cells[: MAX_COLUMNS + 1]]
            row = row_of(reader.line_num + first_line - 1, plain)
            if row:
                yield row
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: not a table: {error}") from None


def markdown_tables(text: str) -> Iterator[tuple[str, str, Iterator[SheetRow]]]:
    """Each table in a document: its section's name, the text just above it, and its rows."""
    lines = text.split("\n")
    rules = {n for n, line in enumerate(lines) if {"|", "-"} <= set(line) <= set("|-:+ \t")}
    section = ""
    above = [""]
    start = None  # the heading of the table that is being read
    for n, line in enumerate([*lines, "."]):  # The added line ends a table at the end of the text.
        opens = _heads_a_table(lines, rules, n, in_table=start is not None)
        is_prose = line.strip() and "|" not in line
        if start is not None and (opens or is_prose):
            rows = "\n".join(each.strip().removeprefix("|") for each in lines[start:n])
            yield section, " ".join([section, *above[-3:]]), split(rows, "|", start + 1)
            above, start = [], None
        if opens:
            start = n
        elif start is None and line.startswith("#"):
            section, above = _text(line.strip("# ")), []
        elif start is None and line.strip():
            above.append(line)


def _heads_a_table(lines: list[str], rules: set[int], n: int, *, in_table: bool) -> bool:
    """Whether line `n` is a heading. `rules` holds the numbers of lines such as `|---|---|`."""
    is_row_above_rule = n + 1 in rules and n not in rules and "|" in lines[n]
    if not is_row_above_rule:
        return False
    if n - 1 in rules:  # Some tables have a rule above the heading, and others between all rows.
        return not in_table
    follows_a_row = n > 0 and "|" in lines[n - 1]
    return not follows_a_row


def worksheets(path: Path) -> list[tuple[str, Iterator[SheetRow]]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(f"unpacks to over the limit of {MAX_UNPACKED_BYTES // 2**20} MiB")
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            sheets = []
            for sheet in load_workbook(stream, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state != "visible":
                    continue
                sheet.reset_dimensions()  # Some programs record a wrong extent.
                lines = enumerate(sheet.iter_rows(values_only=True), 1)
                rows = (
                    row_of(n, [cell_of(v) for v in values[:MAX_COLUMNS]]) for n, values in lines
                )
                sheets.append((sheet.title, iter(list(filter(None, rows)))))
            return sheets
    except InputError:
        raise
    except Exception:  # openpyxl lets through whatever zip and XML parsers raise.
        raise InputError("not a workbook that can be read; save it again as xlsx or CSV") from None


def cell_of(value: object) -> Cell:
    if isinstance(value, dt.time):
        return value.isoformat()
    if isinstance(value, dt.datetime) and value.year == 1900:  # Over 24 h, formatted as a time.
        value -= dt.datetime(1899, 12, 31)
    if isinstance(value, dt.timedelta):
        return str(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    return "" if value is None else _text(str(value))


def _text(cell: str) -> str:
    """In one spelling: accents composed, full-width letters and digits made plain, no markup."""
    if len(cell) < 2000 and re.search(r"[<\[\\*`_$&]", cell):
        for pattern, replacement in _MARKUP:
            cell = pattern.sub(replacement, cell)
    return one_line(unicodedata.normalize("NFKC", cell))
