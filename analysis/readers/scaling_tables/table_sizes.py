"""A table's sizes: from a column of numbers, from words, or from nodes times GPUs per node."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from hpcbench.analysis.measurements import GPUS, MAX_SIZE
from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.readers.scaling_tables.headings import DEVICE_NAME, SIZES, Column, size_unit
from hpcbench.analysis.readers.scaling_tables.numbers import Cell, parse_size
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow

_UNIT = "|".join(SIZES.values())
_COUNTED = re.compile(
    r"(?<![\w.,])(?:(\d{1,4}) ?[x×*] ?(?=\d{1,2}(?!\d)))?"
    r"(\d[\d,]{0,9}|single|one)[ -]?[x×*]? ?"
    rf"(?:((?:nvidia |amd )?{DEVICE_NAME})\b(?: ({_UNIT})\b)?|({_UNIT})\b)",
    re.IGNORECASE,
)
_PER_NODE = r"\beach\b|(?:per |/ ?)node|nodes? ?[x×*] ?\d|[x×*] ?\d+ ?nodes?"
_FILLERS = r"(?i)\b(?:on|in|of|with|each|total|baseline|x)\b|(?:per |/ ?)node|[(),×*+]"


def counts_in(cell: Cell, unit: str = "") -> tuple[dict[str, int], str]:
    """The counts in a cell such as `8x H100 on 2 nodes`, by unit, and its other words.

    `unit` is the heading's, which a bare number counts.
    """
    size = parse_size(cell)
    if size:
        return ({unit: size} if unit else {}), ""
    if not isinstance(cell, str) or len(cell) > 100:
        return {}, ""
    counts = _counts_with_units(cell, unit or GPUS)
    # A device's name stays, since it may tell one series from another.
    rest = _COUNTED.sub(lambda match: f" {match[3] or ''} ", cell)
    leading = re.match(r"(\d{1,9})(?: ?[x×*] ?(\d{1,2})\b)?(?:$| ?[x×(]| (?=[^\W\d]))", rest)
    if leading and unit and unit not in counts:
        number, factor = leading.groups()
        if not (factor and unit == "nodes"):  # `2x4` is not 8 nodes
            counts[unit] = int(number) * int(factor or 1)
            rest = rest[leading.end() :]
    label = " ".join(re.sub(_FILLERS, " ", rest).split())
    if re.fullmatch(r"[\dx ]*", label):
        label = ""
    return counts, label


def _counts_with_units(cell: str, default_unit: str) -> dict[str, int]:
    """The first count of each unit that a cell names. A bare device name counts the default."""
    counts: dict[str, int] = {}
    for match in _COUNTED.finditer(cell):
        factor, number, _, unit_after_name, unit_alone = match.groups()
        unit = size_unit((unit_after_name or unit_alone or "").lower()) or default_unit
        count = 1 if number.isalpha() else parse_size(number) or 0  # `single`, `one`
        counts.setdefault(unit, count * int(factor or 1))
    if {"nodes", GPUS} <= counts.keys() and re.search(_PER_NODE, cell, re.IGNORECASE):
        counts[GPUS] *= counts["nodes"]
    return counts


@dataclass
class Sizes:
    """Settles which column is the size. It adds the columns that it works out to `columns`."""

    columns: list[Column]
    rows: Sequence[SheetRow]
    uses: dict[int, str] = field(default_factory=dict)
    """What the columns that went into a count were taken for, by index."""

    def __post_init__(self) -> None:
        for column in self.having("size"):
            if self._is_an_index(column):
                self.columns[self.columns.index(column)] = replace(column, role="other", unit="")
        # Without a heading that names a size, any text may hold one.
        for column in self.having("size") or self.having("setting", "other", "remark"):
            self._read_words(column)
        if not any(column.named for column in self.having("size")):
            self._multiply_counts_per_node()
        self.column = self._choose()
        for column in self.having("cores each"):
            self._multiply_by_tasks(column)

    def having(self, *roles: str) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    def of(self, row: SheetRow) -> int | None:
        size = parse_size(row[self.column])
        return size if size and size <= MAX_SIZE and not row.is_summary else None

    def counting(self, unit: str) -> Column | None:
        """The column of totals in this unit."""
        return next((c for c in self.columns if c.role == "size" and c.unit == unit), None)

    def count(self, row: SheetRow, unit: str) -> int | None:
        column = self.counting(unit)
        return parse_size(row[column]) if column else None

    def multiply_by_nodes(self, column: Column, unit: str) -> None:
        """Take `column` as a count per node, and add the totals unless the table has them."""
        nodes = self.counting("nodes")
        if self.counting(unit) not in (None, column) or unit == "nodes":
            return
        if nodes is None and any(c.role == "size" and self._varies(c) for c in self.columns):
            return
        totals = []
        for row in self.rows:
            total = parse_size(row[column]) or 0
            if nodes:
                total *= parse_size(row[nodes]) or 0
            totals.append(total)
        heading = f"{nodes.heading} × {column.heading}" if nodes else column.heading
        self._replace_by_totals(column, Column(0, heading, "size", unit), totals)
        self.uses[column.index] = f"{unit} per node"
        self.column = self._choose()

    def _is_an_index(self, column: Column) -> bool:
        """A column `rank` or `gpu` that holds a 0 numbers them, and does not count them."""
        if column.named or column.words not in ("rank", "gpu", "node", "device", "worker"):
            return False
        return any(row[column] in ("0", 0) for row in self.rows)

    def _multiply_counts_per_node(self) -> None:
        for column in self.having("setting"):
            if not column.words.endswith("per node"):
                continue
            unit = size_unit(column.words.removesuffix(" per node"))
            if unit and (unit == GPUS or self._varies(column)):
                self.multiply_by_nodes(column, unit)

    def _multiply_by_tasks(self, column: Column) -> None:
        """Cores per task are cores per GPU only where each GPU has a task."""
        tasks = [self.count(row, "ranks") for row in self.rows]
        sizes = [self.of(row) for row in self.rows]
        if not re.search("task|rank", column.words) or not any(tasks) or tasks == sizes:
            return
        totals = []
        for row, task_count in zip(self.rows, tasks, strict=True):
            cores_each = parse_size(row[column]) or 0
            totals.append(cores_each * (task_count or 0))
        self._replace_by_totals(column, Column(0, "all tasks' cores", "size", "cores"), totals)
        self.uses[column.index] = "cores per task"

    def _replace_by_totals(self, column: Column, new: Column, totals: Sequence[int]) -> None:
        self.columns[self.columns.index(column)] = replace(column, role="remark")
        self._add(new, [float(total) if total else "" for total in totals])

    def _read_words(self, column: Column) -> None:
        """Turn cells such as `4 GPUs on 1 node` into a column for each unit, and one of labels."""
        own_unit = column.unit if column.role == "size" else ""
        found = [counts_in(row[column], own_unit) for row in self.rows]
        counts_by_row = [counts for counts, _ in found]
        units = list(dict.fromkeys(unit for counts in counts_by_row for unit in counts))
        if own_unit and not units and not column.named:
            # As a column `GPU` of names is.
            self.columns[self.columns.index(column)] = replace(column, role="setting", unit="")
            return
        for unit in units:
            self._take_counts(column, own_unit, unit, counts_by_row)
        if units and not own_unit:
            self.columns[self.columns.index(column)] = replace(column, role="remark")
        labels: list[Cell] = [label if counts else "" for counts, label in found]
        if len(set(labels)) > 1:
            several = len(set(labels) - {""}) > 1
            self._add(
                Column(0, f"{column.heading} text", "setting" if several else "other"), labels
            )

    def _take_counts(
        self, column: Column, own_unit: str, unit: str, counts_by_row: list[dict[str, int]]
    ) -> None:
        """Put a column's counts of one unit in place of its text, or in a new column."""
        if unit == own_unit:
            for row, counts in zip(self.rows, counts_by_row, strict=True):
                row.derived[column.index] = float(counts.get(unit, 0)) or row[column]
            return
        if self.counting(unit):
            return
        cells: list[Cell] = []
        for row, counts in zip(self.rows, counts_by_row, strict=True):
            if unit in counts:
                cells.append(float(counts[unit]))
            elif counts or own_unit:
                cells.append("")
            else:  # The text stays where it counts nothing, so that a message can quote it.
                cells.append(row[column])
        self._add(Column(0, column.heading, "size", unit), cells)

    def _add(self, column: Column, cells: Sequence[Cell]) -> None:
        column = replace(column, index=-len(self.columns))
        self.columns.append(column)
        for row, cell in zip(self.rows, cells, strict=True):
            row.derived[column.index] = cell

    def _varies(self, column: Column) -> bool:
        return len({parse_size(row[column]) for row in self.rows} - {None}) > 1

    def _choose(self) -> Column:
        sizes = self.having("size")
        for column in sizes:
            if column.named:
                return column
        if not any(map(self._varies, sizes)) and not self.counting(GPUS):
            for column in filter(self._varies, self.having("cores each")):
                if "task" in column.words:  # A threaded code on one task.
                    cores = replace(column, role="size", unit="cores")
                    self.columns[self.columns.index(column)] = cores
                    return cores
        if not sizes:
            raise AmbiguousError("no column holds a size; name one with --size-column")
        # One that varies comes first, and then the order of `SIZES` decides.
        first, *others = sorted(
            sizes, key=lambda c: (not self._varies(c), [*SIZES, c.unit].index(c.unit))
        )
        if first.unit == "nodes":
            for column in others:
                if self._fills_one_node_first(column):
                    return column
        return first

    def _fills_one_node_first(self, column: Column) -> bool:
        """Whether the column counts up through part of a node, and only then adds nodes."""
        pairs = {(self.count(row, "nodes"), parse_size(row[column])) for row in self.rows}
        layouts = sorted((nodes, count) for nodes, count in pairs if nodes and count)
        nodes = [nodes for nodes, _ in layouts]
        rises = all(a[1] < b[1] for a, b in pairwise(layouts))
        several_nodes = [count for count in nodes if count > 1]
        one_layout_each = len(set(several_nodes)) == len(several_nodes)
        return rises and nodes.count(1) > 1 and one_layout_each
