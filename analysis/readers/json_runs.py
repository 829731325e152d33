"""JSON files of one run each, from any code, read as the rows of a table."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpcbench.analysis.measurements import Omission, ReadResults
from hpcbench.analysis.readers.read_options import Options
from hpcbench.analysis.readers.scaling_tables import Table
from hpcbench.analysis.readers.scaling_tables.numbers import Cell
from hpcbench.analysis.readers.scaling_tables.sheets import columns_of, lacking
from hpcbench.analysis.readers.scaling_tables.table_text import (
    MAX_COLUMNS,
    Sheet,
    SheetRow,
    cell_of,
)
from hpcbench.errors import InputError
from hpcbench.text import listing, one_line

_DEEPEST = 4
_REPEAT = re.compile(r"(?i)[\W_]*(?<![a-z])(?:run|trial|rep|repeat|seed)[ _=-]?\d+")


class RunFile(NamedTuple):
    source: str
    """Its path from the folder that was searched."""
    values: dict[str, Any]


def read_runs(files: Sequence[RunFile], name: str, options: Options) -> ReadResults:
    """Each file with a size and a speed is a row. One with only either of them is listed."""
    inputs = ReadResults()
    records: dict[str, dict[str, Cell]] = {}
    first_with: dict[str, str] = {}
    for source, values in files:
        record = _flattened(values)
        original = first_with.setdefault(repr(sorted(record.items())), source)
        keys = listing([f"`{key[:40]}`" for key in record], 20)
        # The path may be all that tells two series apart, as `ddp/4.json` and `fsdp/4.json` do.
        record = {"file": _REPEAT.sub("", Path(source).with_suffix("").as_posix()), **record}
        row = SheetRow(0, list(record.values()))
        missing = lacking(columns_of(SheetRow(0, list(record)), options, [row]), [row])
        if len(missing) == 1:
            inputs.excluded.append(Omission(source, f"has {keys or 'no keys'}: name {missing[0]}"))
        elif not missing and original != source:
            inputs.excluded.append(Omission(source, f"is a copy of {original}"))
        elif not missing:
            records[source] = record
    if records:
        inputs.extend(Table(_sheet_of(records, options), name, name, options).read())
    return inputs


def _sheet_of(records: dict[str, dict[str, Cell]], options: Options) -> Sheet:
    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(headings) > MAX_COLUMNS:
        raise InputError(f"the JSON files have over {MAX_COLUMNS} keys, which is the limit")
    rows = []
    for source, record in records.items():
        rows.append(SheetRow(0, [record.get(key, "") for key in headings], file=source))
    return Sheet("", "", columns_of(SheetRow(0, list(headings)), options, rows), rows)


def _flattened(values: dict[str, Any], parents: tuple[str, ...] = ()) -> dict[str, Cell]:
    """Nested keys become `memory.peak_gb`. Lists, such as the loss at each step, are left out."""
    record: dict[str, Cell] = {}
    for key, value in values.items():
        path = (*parents, one_line(key, 80))
        if isinstance(value, dict):
            if len(path) < _DEEPEST:
                record |= _flattened(value, path)
        elif isinstance(value, int):  # It may be a boolean, or too large for a float.
            record[".".join(path)] = json.dumps(value)
        elif not isinstance(value, list):
            record[".".join(path)] = cell_of(value)
    return record
