"""Measurements from a table of sizes and times or throughputs, for any code."""

import hashlib
import math
import re
from collections import Counter
from pathlib import Path

from hpcbench.analysis.machine import GPU_UNITS, UNKNOWN, Machine
from hpcbench.analysis.measurements import ColumnUse, Omission, Rate, ReadResults, Repeat, Setup
from hpcbench.analysis.metrics import RunMetrics
from hpcbench.analysis.readers.read_options import AmbiguousError, Options
from hpcbench.analysis.readers.scaling_tables import numbers
from hpcbench.analysis.readers.scaling_tables.headings import PROBLEM, SPEEDS, Column, size_unit
from hpcbench.analysis.readers.scaling_tables.sheets import columns_of, lacking, read_sheets
from hpcbench.analysis.readers.scaling_tables.table_scaling import scaling_in, scaling_of
from hpcbench.analysis.readers.scaling_tables.table_settings import Settings
from hpcbench.analysis.readers.scaling_tables.table_sizes import Sizes
from hpcbench.analysis.readers.scaling_tables.table_speeds import Speeds
from hpcbench.analysis.readers.scaling_tables.table_text import Sheet, SheetRow
from hpcbench.analysis.series import grouped
from hpcbench.spec import Scaling
from hpcbench.text import listing, one_line, singular

_SUCCEEDED = {
    r"code|^rc$|(?:exit|return) status": r"0|0:0|0\.0",
    r"failed|oom": r"0|no|false",
    r"success|passed": r"1|yes|true|ok",
    r"": r"ok|done|completed?|succe(?:ss|eded|ssful)|pass(?:ed)?|finished|[✓✔✅]",
}
"""What a good run's cell says, by the heading of its status."""
_EPOCHS = Rate("epochs/h", "epochs", 3600)
_TOKENS_PER_STEP = r"tokens per (?:step|iter\w*|batch)|(?:global )?batch (?:size )?(?:in )?tokens"
_TOKENS_PER_SAMPLE = r"(?:max )?(?:seq\w*|context)(?: len\w*)?|tokens per sample"

_USES = {
    "nodes": "the nodes",
    "cores": "the cores",
    "scaling": "strong or weak scaling",
    "status": "whether the run succeeded",
    "other": "not understood, and not used",
}
"""By a column's unit or role."""


def read_table(path: Path, options: Options) -> ReadResults:
    inputs, sheets = ReadResults(), read_sheets(path, options)
    names = Counter(sheet.name for sheet in sheets)
    for sheet in sheets:
        where = sheet.name if names[sheet.name] == 1 else f"line {sheet.rows[0].line}"
        part = f" [{where}]" if len(sheets) > 1 else ""
        name, source = one_line(path.stem + part), one_line(path.name + part)
        try:
            inputs.extend(Table(sheet, name, source, options).read())
        except AmbiguousError as error:
            # A document's tables are of many kinds, and one set of flags cannot suit them all.
            if not (part and sheet.delimiter):
                raise AmbiguousError(f"{path}{part}: {error}") from None
            inputs.excluded.append(Omission(source, str(error)))
    return inputs


class Table:
    """Settles what holds for the whole table, and then reads it row by row."""

    def __init__(self, sheet: Sheet, name: str, source: str, options: Options) -> None:
        self.sheet, self.name, self.source, self.options = sheet, name, source, options
        content = repr([row.cells for row in sheet.rows])
        self.checksum = hashlib.sha256(content.encode()).hexdigest()[:12]
        headings = [column.heading for column in sheet.columns]
        stated = options.scaling or scaling_in(" ".join([sheet.title, sheet.name, *headings]))

        self._check_flags()
        width = len(sheet.columns)
        self.sizes = Sizes(sheet, options.per_node)
        self._check_shape(width)
        self._job_column = sheet.headed("job ?id")
        self._jobs = {row[self._job_column] for row in sheet.rows if self._job_column}
        self.rows = [row for row in sheet.rows if self.sizes.of(row) and not self._failure(row)]
        self.speeds = Speeds(self.sizes, self.rows, options.decimal)
        self.value = self.speeds.column
        self.per_node = self._node_size()
        self._cores_column = self._find_cores_each()
        self._tokens_column = self._find_tokens()
        self.settings = Settings(self.sizes, self.rows, self.speeds.decimal)
        self.scalings = {}
        for key, rows in grouped(self.rows, self.settings.series_key).items():
            self.scalings[key] = scaling_of(rows, self.speeds, self.settings, stated)
            self._check_series(rows, self.scalings[key])
        self._note_units()

    def read(self) -> ReadResults:
        inputs = ReadResults()
        for note in dict.fromkeys(self.sheet.notes):
            inputs.assumptions.append(f"In {self.source}, {note}.")
        listed = [column for column in self.sheet.columns if column.heading]
        for heading, columns in grouped(listed, lambda column: column.heading).items():
            uses = dict.fromkeys(self._use(column) for column in columns)
            inputs.columns.append(ColumnUse(self.source, heading, "; ".join(uses)))
        for position, row in enumerate(self.sheet.rows):
            source = row.file or f"{self.source}:{row.line}"
            problem = self._problem(row)
            if not problem:
                repeat = self._measurement(row, source, f"{self.checksum}:{position}")
                if self.options.scaling in (None, repeat.setup.scaling):
                    inputs.measurements.append(repeat)
            elif not re.match(r"#(?![A-Z/0]+[!?]|N/A)", row.text):  # a comment, unlike #DIV/0!
                inputs.excluded.append(Omission(source, problem))
        return inputs

    def _check_flags(self) -> None:
        columns = sorted(self.sheet.columns, key=lambda column: column.role not in SPEEDS)
        for flag, given, roles in [
            ("--column", self.options.column, SPEEDS),
            ("--size-column", self.options.size_column, ("size", "per node")),
        ]:
            if given and not any(column.named and column.role in roles for column in columns):
                headings = listing([f"`{c.heading}`" for c in columns if c.heading], 20)
                raise AmbiguousError(f"{flag} {given}: give one of {headings}, or its position")

    def _check_shape(self, width: int) -> None:
        mark = {",": "a comma", " ": "a space"}.get(self.sheet.delimiter)
        for row in self.sheet.rows:
            if not self.sizes.of(row):
                if not row.figures and not lacking(columns_of(row, self.options)):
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
        if self._job_column:
            job, dot, _ = numbers.shown(row[self._job_column]).partition(".")
            if dot and job in self._jobs:
                return f"is a step of job {job}, which has a row of its own"
        for column in self.sheet.having("status"):
            good = next(
                cell for words, cell in _SUCCEEDED.items() if re.search(words, column.words)
            )
            cell = numbers.shown(row[column])
            if cell and not re.fullmatch(f"(?i)(?:{good})[.!]?", cell):
                return f"`{column.heading}` is `{cell[:40]}`"
        return None

    def _problem(self, row: SheetRow) -> str | None:
        """Why the row gives no measurement."""
        if row.is_summary:
            return "sums up other rows"
        if not self.sizes.of(row):
            column, expected = self.sizes.column, "whole number"
        elif not self.speeds.of(row):
            column, expected = self.value, "number"
            if column.rate and numbers.split_unit(row[column])[2]:  # The cell has its own unit.
                expected = f"number of {column.rate.label}"
        else:
            return self._failure(row)
        cell = numbers.shown(row[column])[:40]
        if not cell:
            return f"`{column.heading}` is empty"
        return f"`{column.heading}` is `{cell}`, not a positive {expected}"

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

    def _find_cores_each(self) -> Column | None:
        """Cores per task are cores per GPU only where each GPU has a task; else a setting."""
        for column in self.sheet.having("cores each"):
            column.use = column.words.replace("cpus", "cores")
            tasks = self.sizes.counting("ranks")
            is_per_task = re.search("task|rank", column.words)
            if tasks and is_per_task and any(r[tasks] != r[self.sizes.column] for r in self.rows):
                column.role = "setting"
            return column
        return None

    def _find_tokens(self) -> Column | None:
        """The column that gives the tokens in what the throughput counts."""
        rate = self.value.rate
        if rate and rate.counts_steps:
            return self.sheet.headed(_TOKENS_PER_STEP)
        if rate and re.fullmatch(r"samples|seq\w*", rate.work or ""):
            return self.sheet.headed(_TOKENS_PER_SAMPLE)
        return None

    def _check_series(self, rows: list[SheetRow], scaling: Scaling | None) -> None:
        """Point out figures that do not fit the way in which they are read."""
        value, name, notes = self.value, f"`{self.value.heading}`", self.sheet.notes
        for column in self.sheet.having("setting") if scaling == "strong" else []:
            is_whole_problem = re.search(PROBLEM, column.words) and " per " not in column.words
            if is_whole_problem and len({row[column] for row in rows}) > 1:
                notes.append(
                    f"`{column.heading}` changes with the size, which is not strong scaling"
                )
        growth = self.speeds.growth(rows)
        if Setup(scaling, "", "table", value.rate).work_grows and not value.is_epoch_time:
            if value.rate:
                notes.append(f"the work behind {name} is taken to grow in proportion to the size")
            elif (growth or 0) < -0.3:
                notes.append(
                    f"{name} falls with the size, which it does not in weak scaling; if every size "
                    "did the same work in all, as in training to the end, give --scaling strong"
                )
        elif value.rate and not value.unit and growth is not None:
            each = f"{value.rate.label} per {singular(self.sizes.column.unit)}"
            doubt = (
                f"{name} does not rise with the size; if it is not the whole job's, give --column "
                f"'{value.heading}={each}'"
            )
            # FLOP/s are as often one device's as the job's.
            if growth < 0.1 and "flop" in value.words and not value.named:
                raise AmbiguousError(f"{doubt}, and if it is, --column '{value.heading}'")
            if growth < 0.01:
                notes.append(doubt)

    def _note_units(self) -> None:
        if self.value.role != "time" or self.value.unit_s:
            return
        cells = [numbers.without_asides(row[self.value]) for row in self.rows]
        if any(re.fullmatch(r"\d+:\d\d", str(cell)) for cell in cells):
            self.sheet.notes.append("times such as 12:30 are read as minutes and seconds")
        if any(numbers.parse_number(cell, self.speeds.decimal) for cell in cells):
            self.sheet.notes.append(f"`{self.value.heading}` names no unit, and is read as seconds")

    def _use(self, column: Column) -> str:
        if column is self.sizes.column:
            return f"the size, in {column.unit}"
        if column is self.value:
            return column.described
        if column is self._tokens_column:
            return "gives the tokens for a budget"
        if self.value.rate and [column] == self.sheet.having("time"):
            return "a time, shown beside the throughput"
        return column.use or _USES.get(column.unit or column.role, "not used")

    def _devices(self, row: SheetRow, size: int) -> int:
        """How many there are of what the throughput is given for."""
        if not self.value.unit:
            return 1
        each, unit = size_unit(self.value.unit) or "", self.sizes.column.unit
        count = self.sizes.count(row, each)
        if count:
            return count
        if {each, unit} <= {*GPU_UNITS, "ranks"}:
            return size
        if each in GPU_UNITS and unit == "nodes" and self.options.per_node:
            return size * self.options.per_node
        if each == "nodes" and self.per_node:
            return math.ceil(size / self.per_node)
        node_size_would_do = "nodes" in (each, unit) and {each, unit} & set(GPU_UNITS)
        wanted = "--gpus-per-node" if node_size_would_do else "the whole job's throughput"
        raise AmbiguousError(
            f"`{self.value.heading}` is per {self.value.unit}, and the sizes are in {unit}; "
            f"give {wanted}"
        )

    def _cores(self, row: SheetRow, size: int) -> tuple[int | None, int | None]:
        """Those for each GPU, and those of the whole job."""
        column = self._cores_column
        each = numbers.parse_size(row[column]) if column else None
        if not (column and each):
            return None, self.sizes.count(row, "cores")
        if column.role == "cores each":
            return each, each * size
        return None, each * (self.sizes.count(row, "ranks") or 0) or None

    def _measurement(self, row: SheetRow, source: str, fingerprint: str) -> Repeat:
        size, value = self.sizes.of(row), self.speeds.of(row)
        assert size and value
        scaling = self.scalings[self.settings.series_key(row)]
        rate, times = self.value.rate, self.sheet.having("time")
        time_s: float | None = value
        throughput = tokens_per_s = None
        if rate:
            throughput = value * self._devices(row, size)
            time_s = self.speeds.of(row, times[0]) if len(times) == 1 else None
            tokens = self._tokens_column and numbers.parse_size(row[self._tokens_column])
            tokens_per_s = throughput * tokens / rate.period_s if tokens else None
        elif self.value.is_epoch_time and scaling != "strong":
            rate, throughput = _EPOCHS, _EPOCHS.period_s / value

        cpus, cores = self._cores(row, size)
        unit, nodes = self.sizes.column.unit, self.sizes.count(row, "nodes")
        if not nodes and self.per_node:
            nodes = math.ceil(size / self.per_node)
        readings = self.settings.readings
        identity = (*((key, read(row)) for key, read in readings.items()), ("table", self.checksum))
        return Repeat(
            setup=Setup(scaling, unit, "table", rate, cpus, identity, named=tuple(readings)),
            name=self.name,
            source=source,
            fingerprint=fingerprint,
            size=size,
            nodes=nodes,
            cores=cores,
            per_node=self.per_node,
            throughput=throughput,
            time_s=time_s,
            metrics=RunMetrics(tokens_per_s=tokens_per_s),
            machine=Machine(gpus_per_node=self.options.per_node) if unit == "nodes" else UNKNOWN,
        )
