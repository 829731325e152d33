"""Whether the work behind a table's figures grows with the size: strong or weak scaling."""

import re
from collections.abc import Sequence

from hpcbench.analysis.readers.read_options import AmbiguousError
from hpcbench.analysis.readers.scaling_tables.headings import WORK_DONE, Column, words_of
from hpcbench.analysis.readers.scaling_tables.table_settings import Settings
from hpcbench.analysis.readers.scaling_tables.table_speeds import Speeds
from hpcbench.analysis.readers.scaling_tables.table_text import SheetRow
from hpcbench.spec import Scaling

_GLOBAL = "global|total|effective|gbs"
_PER_DEVICE = r"per (?:gpu|device|rank|card)|\b(?:micro|local|device|mbs)"


def scaling_in(text: str) -> Scaling | None:
    """The one kind of scaling that `text` speaks of."""
    words = words_of(text).split()
    if "scaling" not in words or ("weak" in words) == ("strong" in words):
        return None
    return "weak" if "weak" in words else "strong"


def scaling_of(
    rows: Sequence[SheetRow], speeds: Speeds, settings: Settings, stated: Scaling | None
) -> Scaling | None:
    """That of one series, given what a flag or a title `stated`. Raises where it must be known."""
    sheet, value = settings.sheet, speeds.column
    for column in sheet.having("scaling"):
        stated = scaling_in(f"{rows[0][column]} scaling") or stated
    if value.is_epoch_time or (value.rate and not value.rate.counts_steps):
        return stated  # these compare alike under either scaling
    per_step = value.rate or re.search(r"step|\bit(er|\b)|batch", value.words)
    shown = _shown_by(r"batch|\b[gm]bs\b" if per_step else WORK_DONE, rows, settings)
    if shown:
        scaling, column = shown
        if stated not in (None, scaling):
            raise AmbiguousError(
                f"`{column.heading}` shows {scaling} scaling, not {stated}; give --scaling "
                f"{scaling}, or delete that column if it is wrong"
            )
        if stated is None:
            sheet.notes.append(f"`{column.heading}` shows that this is {scaling} scaling")
        return scaling
    # Steps that get faster with the size cannot be growing with it.
    growth = speeds.growth(rows)
    if stated is None and (value.rate is None or (growth is not None and growth < 0.1)):
        raise AmbiguousError(
            f"{value.rate.label if value.rate else 'times'} alone do not say whether the problem "
            "grew with the size; give --scaling strong if it stayed the same, or --scaling weak "
            "if it grew in proportion"
        )
    return stated


def _shown_by(
    heading: str, rows: Sequence[SheetRow], settings: Settings
) -> tuple[Scaling, Column] | None:
    """The scaling that a column of batch sizes, or of work done, shows in one series."""
    if len(set(map(settings.sizes.of, rows))) < 2:
        return None

    def follows(column: Column, power: int) -> bool:
        return len(set(map(settings.scaled(column, -power), rows))) == 1

    counts = list(filter(settings.is_numeric, settings.sheet.having("setting")))
    accumulation = [column for column in counts if re.search(r"accum|\bgas\b", column.words)]
    accumulation_varies = not all(follows(column, 0) for column in accumulation)
    amounts = [column for column in counts if re.search(heading, column.words)]
    # A global batch says more than a device's, so it comes first.
    for column in sorted(amounts, key=lambda c: bool(re.search(_PER_DEVICE, c.words))):
        per_device = re.search(_PER_DEVICE, column.words)
        if follows(column, 1):
            return "weak", column
        if per_device and accumulation_varies:
            continue
        if per_device and follows(column, 0):
            return "weak", column
        if follows(column, -1) or (follows(column, 0) and re.search(_GLOBAL, column.words)):
            return "strong", column
    return None
