"""A table's sizes: from a column of numbers, from words, or from nodes times GPUs per node."""

import re
from collections.abc import Sequence
from itertools import pairwise

from hpcbench.analysis.measurements import GPUS, MAX_SIZE
from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.readers.scaling_tables.headings import DEVICE_NAME, SIZES, Column, size_unit
from hpcbench.analysis.readers.scaling_tables.numbers import Cell, parse_size
from hpcbench.analysis.readers.scaling_tables.table_text import Sheet, SheetRow

_UNIT = "|".join(SIZES.values())
_COUNTED = re.compile(
    r"(?<![^\W_])(?<![.,])(?:(\d{1,4}) ?[x×*] ?(?=\d{1,2}(?!\d)))?"
    r"(\d[\d,]{0,9}|single|one)[ _-]?[x×*]? ?"
    rf"(?:((?:nvidia |amd )?{DEVICE_NAME})\b(?: ({_UNIT})\b)?|({_UNIT})(?![^\W_]))",
    re.IGNORECASE,
)
_COUNT_LAST = re.compile(rf"(?i)\b((?:{DEVICE_NAME}|gpus?)(?:[ -]\w+)*?) ?[x×*] ?(\d{{1,5}})\b")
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
    if not _COUNTED.search(cell):
        cell = _COUNT_LAST.sub(r"\2x \1", cell)  # `T4 x2` is `2x T4`.
        cell = re.sub(r"(.*)\b[x×](\d+)$", r"\2x \1", cell)
    counts = _counts_with_units(cell, device_unit=unit if unit in SIZES else GPUS)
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


def _counts_with_units(text: str, device_unit: str) -> dict[str, int]:
    """The totals of the numbers before a unit, or before a device's name as in `8x H100`."""
    counts: dict[str, int] = {}
    for factor, number, _, unit_after_name, unit_alone in _COUNTED.findall(text):
        counted = size_unit((unit_after_name or unit_alone).lower()) or device_unit
        count = 1 if number.isalpha() else parse_size(number) or 0  # `single`, `one`
        counts.setdefault(counted, count * int(factor or 1))
    if {"nodes", GPUS} <= counts.keys() and re.search(_PER_NODE, text, re.IGNORECASE):
        counts[GPUS] *= counts["nodes"]
    return counts


class Sizes:
    """Settles which column is the size. It adds the columns that it works out to the sheet."""

    def __init__(self, sheet: Sheet, gpus_per_node: int | None) -> None:
        self.sheet = sheet
        # Without a heading that names a size, any text may hold one.
        for column in sheet.having("size") or sheet.having("setting", "other", "remark"):
            self._read_words(column)
        self._mark_gpus_per_node(gpus_per_node)
        threads = sheet.headed("(?:cpus?|cores?) per task")
        if threads and not (self.counting(GPUS) or any(map(self._varies, sheet.having("size")))):
            threads.role, threads.unit = "size", "cores"
        for column in sheet.having("per node"):
            self._multiply_by_nodes(column)
        self.column = self._choose()

    def of(self, row: SheetRow) -> int | None:
        size = parse_size(row[self.column])
        return size if size and size <= MAX_SIZE and not row.is_summary else None

    def counting(self, unit: str) -> Column | None:
        """The column of totals in this unit."""
        return next((c for c in self.sheet.having("size") if c.unit == unit), None)

    def count(self, row: SheetRow, unit: str) -> int | None:
        column = self.counting(unit)
        return parse_size(row[column]) if column else None

    def _read_words(self, column: Column) -> None:
        """Turn cells such as `4 GPUs on 1 node` into a column for each unit, and one of labels."""
        rows, own_unit = self.sheet.rows, column.unit
        found = [counts_in(row[column], own_unit) for row in rows]
        units = dict.fromkeys(unit for counts, _ in found for unit in counts)
        # A column `GPU` or `rank` may name them, or number them from 0, and not count them.
        is_index = not column.words.endswith("s") and any(row[column] in ("0", 0) for row in rows)
        if not column.named and (is_index or not units):
            if own_unit:
                column.role, column.unit = "other" if is_index else "setting", ""
            return
        for unit in units:
            if unit == own_unit or not self.counting(unit):
                named = column.named and (unit == own_unit or own_unit not in units)
                cells = self._cells_counting(unit, column, found)
                self.sheet.add(Column(0, column.heading, "size", unit, named=named), cells)
        labels = [label if counts else "" for counts, label in found]
        if len(set(labels)) > 1:
            self.sheet.add(Column(0, f"{column.heading} text", "setting"), labels)
        self.sheet.columns.remove(column)

    def _cells_counting(
        self, unit: str, column: Column, found: list[tuple[dict[str, int], str]]
    ) -> list[Cell]:
        """Each row's count of `unit`, given what `counts_in` found in its cell of `column`."""
        cells: list[Cell] = []
        for row, (counts, _) in zip(self.sheet.rows, found, strict=True):
            if unit in counts:
                cells.append(float(counts[unit]))
            elif counts:
                cells.append("")
            else:
                # The text stays where it counts nothing, so that a message can quote it.
                cells.append(row[column])
        return cells

    def _mark_gpus_per_node(self, gpus_per_node: int | None) -> None:
        """Beside `Nodes`, `GPUs` may be each node's, if its most comes with several node counts."""
        gpus = self.counting(GPUS)
        layouts = self._layouts(gpus) if gpus else []
        if not gpus or not layouts or any(column.named for column in self.sheet.having("size")):
            return
        most = max(count for _, count in layouts)
        recurs = sum(count == most for _, count in layouts) > 1
        too_few = any(count < nodes for nodes, count in layouts)
        if too_few or (most == gpus_per_node and (recurs or not self._varies(gpus))):
            gpus.role = "per node"
        elif recurs and self._varies(gpus) and most <= (gpus_per_node or most):
            raise AmbiguousError(
                f"`{gpus.heading}` may count all of a job's GPUs, or those in each node; give "
                f"--size-column '{gpus.heading}' or --size-column '{gpus.heading}=GPUs per node'"
            )

    def _multiply_by_nodes(self, column: Column) -> None:
        """Add the totals of a count per node, unless the table has them or they are no size."""
        nodes, sizes = self.counting("nodes"), self.sheet.having("size")
        is_wanted = column.unit == GPUS or self._varies(column)
        can_multiply = nodes or not any(map(self._varies, sizes))
        if not column.named and (self.counting(column.unit) or not (is_wanted and can_multiply)):
            column.role, column.unit = "setting", ""
            return
        totals: list[Cell] = []
        for row in self.sheet.rows:
            total = parse_size(row[column]) or 0
            if nodes:
                total *= parse_size(row[nodes]) or 0
            totals.append(float(total) or "")
        heading = f"{nodes.heading} × {column.heading}" if nodes else column.heading
        self.sheet.add(Column(0, heading, "size", column.unit, named=column.named), totals)
        column.use = f"{column.unit} per node"

    def _varies(self, column: Column) -> bool:
        return len({parse_size(row[column]) for row in self.sheet.rows} - {None}) > 1

    def _layouts(self, column: Column) -> Sequence[tuple[int, int]]:
        """The different pairs of a count of nodes and the column's count, in order."""
        pairs = {(self.count(row, "nodes"), parse_size(row[column])) for row in self.sheet.rows}
        return sorted((nodes, count) for nodes, count in pairs if nodes and count)

    def _choose(self) -> Column:
        """The named one, or else one that varies; among equals the order of `SIZES` decides."""
        sizes = self.sheet.having("size")
        if not sizes:
            raise AmbiguousError("no column holds a size; name one with --size-column")
        first, *others = sorted(
            sizes, key=lambda c: (not c.named, not self._varies(c), [*SIZES, c.unit].index(c.unit))
        )
        if first.unit == "nodes" and not first.named:
            return next(filter(self._fills_one_node_first, others), first)
        return first

    def _fills_one_node_first(self, column: Column) -> bool:
        """Whether the column counts up through part of a node, and only then adds nodes."""
        layouts = self._layouts(column)
        nodes = [nodes for nodes, _ in layouts]
        rises = all(a[1] < b[1] for a, b in pairwise(layouts))
        several_nodes = [count for count in nodes if count > 1]
        one_layout_each = len(set(several_nodes)) == len(several_nodes)
        return rises and nodes.count(1) > 1 and one_layout_each
