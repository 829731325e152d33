"""Reading the reports that the ranks leave in an attempt's folder."""

import json
import re
from collections import defaultdict
from pathlib import Path

from pydantic import TypeAdapter

from hpcbench.errors import HpcbenchError
from hpcbench.probe.facts import RankReport
from hpcbench.probe.settings import FACTS
from hpcbench.text import listing

_NAME = re.compile(r"rank-(\d+)-of-(\d+)(\.provisional|\.window)?\.json")


def final_reports(folder: Path, ranks: int) -> list[RankReport]:
    """The reports of a finished measurement on all `ranks`; none until the last is written."""
    group = _groups(folder, [""]).get(ranks, {})
    return _read(group) if _is_whole(group, ranks) else []


def last_reports(folder: Path, ranks: int, *, exited_with_0: bool) -> list[RankReport]:
    """The reports of a program that has ended, even if its process group has another size."""
    groups = _groups(folder, ["", ".provisional", ".window"] if exited_with_0 else ["", ".window"])
    if not groups:
        return []
    size = ranks if ranks in groups else max(groups)
    if _is_whole(groups[size], size):
        return _read(groups[size])
    if not exited_with_0:
        return []
    missing = [str(rank) for rank in range(size) if rank not in groups[size]]
    raise HpcbenchError(
        f"the program ended, but no steps were recorded on rank {listing(missing)} of {size}; "
        "every rank must train, in a Python that keeps the job's environment"
    )


def _groups(folder: Path, kinds: list[str]) -> dict[int, dict[int, Path]]:
    """By the size of a process group, each rank's file: final, or provisional, or the window's."""
    groups: dict[int, dict[int, Path]] = defaultdict(dict)
    for path in sorted((folder / FACTS).glob("rank-*.json")):
        name = _NAME.fullmatch(path.name)
        if name and (name[3] or "") in kinds:
            groups[int(name[2])].setdefault(int(name[1]), path)
    return groups


def _is_whole(group: dict[int, Path], size: int) -> bool:
    # Without hard links, `write_once` leaves the file empty for a moment.
    return all(rank in group and group[rank].stat().st_size for rank in range(size))


def _read(group: dict[int, Path]) -> list[RankReport]:
    reader, reports = TypeAdapter(RankReport), []
    for _, path in sorted(group.items()):
        try:
            reports.append(reader.validate_python(json.loads(path.read_bytes())))
        except ValueError as error:
            raise HpcbenchError(f"{path}: a rank's report is damaged: {error}") from None
    # Ranks in no process group each report as a group of one.
    return reports[: reports[0].world_size]
