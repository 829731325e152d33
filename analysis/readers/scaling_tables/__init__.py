"""Measurements from a table of sizes and times or throughputs, for any code."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hpcbench.analysis.measurements import (
    GPUS,
    ColumnUse,
    Omission,
    ReadResults,
    Repeat,
    Setup,
)
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.readers.read_options import AmbiguousError, Options
from hpcbench.analysis.readers.scaling_tables import numbers
from hpcbench.analysis.readers.scaling_tables.headings import SPEEDS, Column, size_unit
from hpcbench.analysis.readers.scaling_tables.sheets import Sheet, heading_of, read_sheets
from hpcbench.analysis.readers.scaling_tables.table_scaling import Work, scaling_in
from hpcbench.analysis.readers.scaling_tables.table_settings import Settings
from hpcbench.analysis.readers.scaling_tables.table_sizes import Sizes
from hpcbench.analysis.readers.scaling_tables.table_speeds import Speeds
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.analysis.series import grouped
from hpcbench.errors import InputError
from hpcbench.text import listing, one_line, singular

_SUCCEEDED = {
    r"code|^rc$|(?:exit|return) status": r"0|0:0|0\.0",
    r"failed|oom": r"0|no|false",
    r"success|passed": r"1|yes|true|ok",
    r"": r"ok|done|completed?|succe(?:ss|eded|ssful)|pass(?:ed)?|finished|[✓✔✅]",
}
"""What a good run's cell says, by the heading of its status."""
_DEVICES = (GPUS, "devices")
_TIME_UNITS: dict[float | None, str] = {
    1e-3: ", in ms",
    60: ", in minutes",
    3600: ", in hours",
    86400: ", in days",
}
_USES = {
    "scaling": "strong or weak scaling",
    "status": "whether the run succeeded",
    "other": "not understood, and not used",
}


def read_table(path: Path, options: Options) -> ReadResults:
    inputs, sheets = ReadResults(), read_sheets(path, options)
    names = Counter(sheet.name for sheet in sheets)
    for sheet in sheets:
        where = sheet.name if names[sheet.name] == 1 else f"line {sheet.rows[0].line}"
        part = f" [{where}]" if len(sheets) > 1 else ""
        name, source = one_line(path.stem + part), one_line(path.name + part)
        try:
            inputs.extend(_Table(sheet, name, source, options).read())
        except AmbiguousError as error:
            # A document's tables are of many kinds, and one set of flags cannot suit them all.
            if not (part and sheet.delimiter):
                raise AmbiguousError(f"{path}{part}: {error}") from None
            inputs.excluded.append(Omission(source, str(error)))
    return inputs


@dataclass
class _Table:
    """Settles what holds for the whole table, and then reads it row by row."""

    sheet: Sheet
    name: str
    source: str
    options: Options

    def __post_init__(self) -> None:
        content = repr([row.cells for row in self.sheet.rows])
        self.checksum = hashlib.sha256(content.encode()).hexdigest()[:12]
        self.notes: list[str] = []
        self._check_flags()
        self.sizes = Sizes(list(self.sheet.columns), self.sheet.rows)
        self._check_shape()
        self._job_columns = [c for c in self.sheet.columns if c.words in ("jobid", "job id")]
        self._jobs = {numbers.shown(row[c]) for c in self._job_columns for row in self.sheet.rows}
        self.rows = [
            row for row in self.sheet.rows if self.sizes.of(row) and not self._failure(row)
        ]
        self.speeds = Speeds(self.sizes, self.rows, self.options.decimal, self.sheet.delimiter)
        self._find_gpus_per_node()
        self.settings = Settings(self.sizes, self.rows, self.speeds.decimal)
        self.series = grouped(self.rows, self.settings.series_key)

        headings = [column.heading for column in self.sheet.columns]
        captions = " ".join([self.sheet.title, self.sheet.name, *headings])
        stated_scaling = self.options.scaling or scaling_in(captions)
        note: str | None
        if self.value.role == "figure":
            note = self.speeds.settle_kind(self.series.values(), stated_scaling)
        else:
            note = self.speeds.settle_flops(self.series.values())
        if note:
            self.notes.append(note)
        self.work = Work(self.speeds, self.settings, stated_scaling)
        self.scalings = {key: self.work.scaling(rows) for key, rows in self.series.items()}
        self.per_node = self._node_size()

    @property
    def value(self) -> Column:
        """The column of times or throughputs that is analysed."""
        return self.speeds.column

    def read(self) -> ReadResults:
        inputs = ReadResults()
        notes = [*self.notes, *self.work.notes, *self.settings.notes, *self._notes_on_value()]
        for note in dict.fromkeys(notes):
            inputs.assumptions.append(f"In {self.source}, {note}.")
        for heading, columns in grouped(self._listed(), lambda column: column.heading).items():
            uses = dict.fromkeys(self._use(column) for column in columns)
            inputs.columns.append(ColumnUse(self.source, heading, "; ".join(uses)))
        for position, row in enumerate(self.sheet.rows):
            source = f"{self.source}:{row.line}"
            try:
                measurement = self._measurement(row, source, f"{self.checksum}:{position}")
            except AmbiguousError:
                raise
            except InputError as error:
                is_comment = re.match(r"#(?![A-Z/0]+[!?]|N/A)", row.text)  # not #DIV/0!
                if not is_comment:
                    inputs.excluded.append(Omission(source, str(error)))
                continue
            if measurement:
                inputs.measurements.append(measurement)
        return inputs

    def _check_flags(self) -> None:
        columns = sorted(self.sheet.columns, key=lambda column: column.role not in SPEEDS)
        for flag, given, roles in [
            ("--column", self.options.column, SPEEDS),
            ("--size-column", self.options.size_column, ("size",)),
        ]:
            named = sum(column.named and column.role in roles for column in columns)
            if given and named > 1:
                raise AmbiguousError(f"{flag} {given}: several columns have that heading")
            if given and not named:
                headings = listing([f"`{c.heading}`" for c in columns if c.heading], 20)
                raise AmbiguousError(f"{flag} {given}: give one of {headings}")

    def _check_shape(self) -> None:
        width = len(self.sheet.columns)
        mark = {",": "a comma", " ": "a space"}.get(self.sheet.delimiter)
        for row in self.sheet.rows:
            if not self.sizes.of(row):
                if heading_of(row, self.options):
                    raise AmbiguousError(
                        f"line {row.line} starts a second table; delete that line if its rows are "
                        "repeats, or else save each table in a file of its own"
                    )
            elif mark and len(row.cells) > width and str(row.cells[width])[:1].isdigit():
                raise AmbiguousError(
                    f"line {row.line} has more cells than the heading; if a number holds {mark}, "
                    "put it in quotes"
                )

    def _failure(self, row: SheetRow) -> str | None:
        """Why the row is no run that counts."""
        for column in self._job_columns:
            job, dot, _ = numbers.shown(row[column]).partition(".")
            if dot and job in self._jobs:
                return f"is a step of job {job}, which has a row of its own"
        for column in self.sizes.having("status"):
            good = next(
                cell for words, cell in _SUCCEEDED.items() if re.search(words, column.words)
            )
            cell = numbers.shown(row[column])
            if cell and not re.fullmatch(f"(?i)(?:{good})[.!]?", cell):
                return f"`{column.heading}` is `{cell[:40]}`"
        return None

    def _find_gpus_per_node(self) -> None:
        """Beside `Nodes`, `GPUs` may count those of each node. Then more nodes are much faster."""
        gpus, nodes = self.sizes.column, self.sizes.counting("nodes")
        if nodes is None or gpus.unit != GPUS or gpus.named or gpus.is_derived:
            return
        for size, rows in grouped(self.rows, self.sizes.of).items():
            by_nodes = {self.sizes.count(row, "nodes") or 1: self.speeds.of(row) for row in rows}
            on_fewest, on_most = by_nodes[min(by_nodes)], by_nodes[max(by_nodes)]
            speedup = 1.0
            if on_fewest and on_most:
                speedup = on_most / on_fewest
            if self.value.role == "time":
                speedup = 1 / speedup
            more_nodes_than_gpus = max(by_nodes) > (size or 0)
            if speedup > 1.5 or more_nodes_than_gpus:
                self.sizes.multiply_by_nodes(gpus, GPUS)
                self.notes.append(f"`{gpus.heading}` is read as the GPUs in each node")
                return

    def _node_size(self) -> int | None:
        if self.sizes.column.unit == "nodes":
            return 1
        shares = []
        for row in self.rows:
            size = self.sizes.of(row) or 1
            nodes = self.sizes.count(row, "nodes") or 1
            if nodes > 1:  # a run on one node may use only part of it
                shares.append(max(1, size // nodes))
        return max(shares, default=self.options.per_node)

    def _notes_on_value(self) -> Iterator[str]:
        value, name = self.value, f"`{self.value.heading}`"
        if value.role == "time" and value.unit_s is None:
            cells = [row[value] for row in self.rows]
            if any(map(numbers.is_short_clock, cells)):
                yield "times such as 12:30 are read as minutes and seconds"
            if any(numbers.parse_number(cell, self.speeds.decimal) for cell in cells):
                yield f"{name} names no unit, and is read as seconds"
        if value.rate and Setup("weak", "", "table", value.rate).work_grows:
            if "weak" in self.scalings.values():
                yield f"the work behind {name} is taken to grow in proportion to the size"
        elif value.rate and not value.unit:
            trends = self.speeds.trends(self.series.values())
            if trends and max(trends) < 0.01:
                each = f"{value.rate.label} per {singular(self.sizes.column.unit)}"
                yield (
                    f"{name} is read as the whole job's, although it does not rise with the size; "
                    f"if it is not, give --column '{value.heading}={each}'"
                )

    def _listed(self) -> list[Column]:
        """Without a column of text that others were worked out from, which have its heading."""
        columns = [column for column in self.sizes.columns if column.heading]
        derived = {column.heading for column in columns if column.is_derived}
        return [c for c in columns if c.role != "remark" or c.heading not in derived]

    def _use(self, column: Column) -> str:
        value = self.value
        if column == self.sizes.column:
            return f"the size, in {column.unit}"
        if column.index == value.index:
            return _use_of_value(value)
        if column == self._tokens_column:
            return "gives the tokens for a budget"
        use = self.settings.uses.get(column.index) or self.sizes.uses.get(column.index)
        if use:
            return use
        if column.role == "cores each":
            return column.words.replace("cpus", "cores")
        if column.role == "size" and column.unit in ("nodes", "cores"):
            return f"the {column.unit}"
        if column.role == "time" and value.rate and len(self.sizes.having("time")) == 1:
            return "a time, shown beside the throughput"
        if column.role in ("setting", "size") and column.index not in self.settings.varying:
            return "the same in every row"
        return _USES.get(column.role, "not used")

    def _devices(self, row: SheetRow, size: int) -> int:
        """How many there are of what the throughput is given for."""
        if not self.value.unit:
            return 1
        each, unit = size_unit(self.value.unit) or "", self.sizes.column.unit
        if each == unit or (each in _DEVICES and unit in _DEVICES):
            return size
        count = self.sizes.count(row, each)
        if count:
            return count
        if each in _DEVICES and unit == "nodes" and self.options.per_node:
            return size * self.options.per_node
        if each == "nodes" and self.per_node:
            return math.ceil(size / self.per_node)
        if {each, unit} <= {*_DEVICES, "ranks"}:
            return size
        node_size_would_do = "nodes" in (each, unit) and {each, unit} & set(_DEVICES)
        wanted = "--gpus-per-node" if node_size_would_do else "the whole job's throughput"
        raise AmbiguousError(
            f"`{self.value.heading}` is per {self.value.unit}, and the sizes are in {unit}; "
            f"give {wanted}"
        )

    def _measurement(self, row: SheetRow, source: str, fingerprint: str) -> Repeat | None:
        """None for a row of the scaling that was not asked for."""
        if row.is_summary:
            raise InputError("sums up other rows")
        size, value = self.sizes.of(row), self.speeds.of(row)
        if size is None or value is None:
            raise InputError(self._why_unreadable(row, has_size=bool(size)))
        failure = self._failure(row)
        if failure:
            raise InputError(failure)
        scaling = self.scalings[self.settings.series_key(row)]
        if self.options.scaling not in (None, scaling):
            return None
        rate, times = self.value.rate, self.sizes.having("time")
        if rate:
            throughput = value * self._devices(row, size)
            time_s = self.speeds.of(row, times[0]) if len(times) == 1 else None
        else:
            throughput = None
            time_s = value
        if self.work.fixed and scaling != "strong":
            rate = self.work.fixed
            throughput = rate.period_s / value

        cores_each = self.sizes.having("cores each")
        cpus = numbers.parse_size(row[cores_each[0]]) if cores_each else None
        nodes = self.sizes.count(row, "nodes")
        if not nodes and self.per_node:
            nodes = math.ceil(size / self.per_node)
        readings = self.settings.readings
        settings = [(key, read(row)) for key, read in readings.items()]
        identity = (*settings, ("table", self.checksum))
        unit = self.sizes.column.unit
        return Repeat(
            setup=Setup(scaling, unit, "table", rate, cpus, identity, named=tuple(readings)),
            name=self.name,
            source=source,
            fingerprint=fingerprint,
            size=size,
            nodes=nodes,
            cores=cpus * size if cpus else self.sizes.count(row, "cores"),
            per_node=self.per_node,
            throughput=throughput,
            time_s=time_s,
            metrics=RunMetrics(tokens_per_s=self._tokens(row, throughput)),
        )

    def _why_unreadable(self, row: SheetRow, *, has_size: bool) -> str:
        """What is wrong with a row's size or, if it has one, with its time or throughput."""
        column = self.value if has_size else self.sizes.column
        cell = numbers.shown(row[column])[:40]
        if not cell:
            return f"`{column.heading}` is empty"
        if not has_size:
            expected = "whole number"
        elif self.value.rate and numbers.split_unit(cell)[2]:  # The cell has a unit of its own.
            expected = f"number of {self.value.rate.label}"
        else:
            expected = "number"
        return f"`{column.heading}` is `{cell}`, not a positive {expected}"

    def _tokens(self, row: SheetRow, throughput: float | None) -> float | None:
        """The tokens a second, where a column gives the tokens in what the throughput counts."""
        rate, column = self.value.rate, self._tokens_column
        if not (rate and throughput and column):
            return None
        tokens = numbers.parse_size(row[column])
        if not tokens:
            return None
        return throughput * tokens / rate.period_s

    @cached_property
    def _tokens_column(self) -> Column | None:
        rate = self.value.rate
        if rate and rate.counts_steps:
            heading = (
                r"tokens per (?:step|iter\w*|batch)|(?:global )?batch (?:size )?(?:in )?tokens"
            )
        elif rate and re.fullmatch(r"samples|seq\w*", rate.work or ""):
            heading = r"(?:max )?(?:seq\w*|context)(?: len\w*)?|tokens per sample"
        else:
            return None
        return next((c for c in self.sizes.columns if re.fullmatch(heading, c.words)), None)


def _use_of_value(value: Column) -> str:
    if value.rate is None:
        return f"the time{_TIME_UNITS.get(value.unit_s, '')}"
    use = "the throughput"
    if value.rate.work:
        use += f", in {value.rate.label}"
    if value.unit:
        use += f" per {singular(size_unit(value.unit) or '')}"
    if value.multiple != 1:
        use += f" × {value.multiple:,.0f}"
    return use
