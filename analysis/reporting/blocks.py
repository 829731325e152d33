"""A document as plain blocks. Typst gets them as JSON, so no text is ever read as markup."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from hpcbench.analysis.reporting.tables import Group, Table, TableRow, text
from hpcbench.text import listing, one_line

MOST_ROWS = 120
"""Of a table of figures in the PDF. Its CSV file has them all."""
_MOST_ENTRIES = 1000
"""The same for a table of text, such as the excluded runs."""
_MOST_SENTENCES = 8


@dataclass
class ReportDocument:
    """Collects blocks in order, and numbers the figures and tables."""

    title: str
    subtitle: str
    blocks: list[dict[str, Any]] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    attached_tables: dict[str, Table] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """These two are written beside the document, and are not in it."""
    most_rows: int = MOST_ROWS
    _pending: list[dict[str, Any]] = field(default_factory=list)

    def section(self, text: str, level: int = 1) -> None:
        """Start a section, which appears only if something follows in it."""
        self._pending = [block for block in self._pending if block["level"] < level]
        self._pending.append({"kind": "heading", "text": text, "level": level})

    def add(self, kind: str, **content: object) -> None:
        self.blocks += [*self._pending, {"kind": kind, **content}]
        self._pending = []

    def text(self, *sentences: str | None) -> None:
        if any(sentences):
            self.add("text", text=" ".join(filter(None, sentences)))

    def alert(self, text: str) -> None:
        self.add("alert", text=text)

    def bullets(self, items: Sequence[str | None], *, small: bool = False) -> None:
        if any(items):
            self.add("bullets", items=list(filter(None, items)), small=small)

    def text_table(self, name: str, caption: str, rows: Sequence[TableRow], **heads: str) -> None:
        """A table of text, with a column for each key of `heads`."""
        fields = [text(key, heading) for key, heading in heads.items()]
        self.table(name, Table.of(fields, [Group("", rows)]), caption, wrap=True)

    def facts(self, rows: Sequence[tuple[str, str]]) -> None:
        if rows:
            self.add("facts", rows=[[one_line(key, 60), one_line(fact, 600)] for key, fact in rows])

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        stem = f"figure-{len(self.figures) + 1}-{name}"
        self.figures[stem] = figure
        self.add("figure", file=f"{stem}.pdf", caption=caption)

    def attach(self, name: str, table: Table) -> None:
        if table.groups:
            self.attached_tables[f"table-{name}"] = table

    def table(
        self,
        name: str,
        table: Table,
        caption: str,
        *,
        wrap: bool = False,
        excerpt: Table | None = None,
    ) -> None:
        """Nothing for an empty table. With `wrap`, it is one of text, which fills the page.

        With an `excerpt`, that is printed, and the whole table is only in the files.
        """
        if not table.groups:
            return
        printed = excerpt or table
        if not wrap and len(printed.fields) <= 2:
            self.attach(name, table)
            self.text(*_as_sentences(printed))
            return
        stem = f"table-{len(self.tables) + 1}-{name}"
        self.tables[stem], table = table, printed
        groups, room = [], _MOST_ENTRIES if wrap else self.most_rows
        for group in table.groups:
            if room > 0:
                groups.append(Group(group.title, group.rows[:room]))
            room -= len(group.rows)
        if room < 0:
            caption += f" The last {-room:,} rows are only in {stem}.csv."
        shown = [
            {
                "title": group.title,
                "rows": [[column.cell(row) for column in table.fields] for row in group.rows],
                "strong": [bool(row.get("recommended")) for row in group.rows],
            }
            for group in groups
        ]
        headings, left = [f.heading for f in table.fields], [f.left for f in table.fields]
        self.add("table", caption=caption, wrap=wrap, headings=headings, left=left, groups=shown)


def _as_sentences(table: Table) -> list[str]:
    """A single column of figures reads better as text: `MFU, by GPUs: 41% (1) and 39% (2).`"""
    label, column = table.fields[0], table.fields[-1]
    sentences = []
    for group in table.groups[:_MOST_SENTENCES]:
        cells = listing((f"{column.cell(row)} ({label.cell(row)})" for row in group.rows), 12)
        whose = f" for {group.title}" if group.title else ""
        heading = label.heading if label.heading[1:2].isupper() else label.heading.lower()
        sentences.append(f"{column.heading}{whose}, by {heading}: {cells}.")
    return sentences
