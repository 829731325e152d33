"""Reading whatever a user points at: campaigns, folders of JSON logs, jobs' logs, and tables."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hpcbench.analysis.measurements import Omission, ReadResults, Repeat
from hpcbench.analysis.readers.campaign_folders import read_campaign
from hpcbench.analysis.readers.json_logs import NotALogError, read_log
from hpcbench.analysis.readers.json_runs import RunFile, read_runs
from hpcbench.analysis.readers.read_options import AmbiguousError, Options
from hpcbench.analysis.readers.text_logs import (
    as_series,
    figure_of,
    read_table_or_hint,
    read_text_log,
)
from hpcbench.errors import InputError
from hpcbench.store.folder import MANIFEST, Campaign, is_campaign
from hpcbench.text import counted, one_line

MAX_ENTRIES = 500_000
"""The most files and folders that are searched for logs."""
_TRAINERS = "train_results.json"
_LOG_NAMES = ("training_log", "train_results", "result")


def read_all(paths: Sequence[tuple[Path, Options]]) -> ReadResults:
    """Read every path, each measurement once. Raises `InputError` if nothing is usable."""
    inputs, seen = ReadResults(), set()
    named: dict[Options, list[RunFile]] = {}
    logs: list[Repeat] = []
    for path, options in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if (key := (path.resolve(), options)) not in seen:
            seen.add(key)
            found, others = _read_path(path, options, logs)
            if not path.is_dir():  # Files that are named one by one make one table.
                named.setdefault(options, []).extend(others)
            elif not found.measurements:  # Beside results or logs, other JSON files are no runs.
                _add_runs(found, others, one_line(path.resolve().name), options)
            inputs.extend(found)
    for options, files in named.items():
        _add_runs(inputs, files, "Runs", options)
    if logs:
        inputs.measurements += as_series(logs, paths[0][1].scaling)
    if not inputs.measurements:
        raise InputError(_nothing_usable([path for path, _ in paths], inputs))
    return _without_copies(inputs)


def _add_runs(inputs: ReadResults, files: list[RunFile], name: str, options: Options) -> None:
    """What their table says of the files replaces the word that they are no logs."""
    try:
        runs = read_runs(files, name, options)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
    settled = {each.source for each in (files if runs.columns else runs.excluded)}
    inputs.excluded = [each for each in inputs.excluded if each.source not in settled]
    inputs.extend(runs)


def _read_path(
    path: Path, options: Options, logs: list[Repeat]
) -> tuple[ReadResults, list[RunFile]]:
    """What the path holds, and the JSON files in it that are of no known kind.

    A job's log goes to `logs`, since its series depends on the others.
    """
    if path.name == MANIFEST:
        path = path.parent
    inputs, others = ReadResults(), []
    home = path.resolve()
    for found in _search(path) if path.is_dir() else [path]:
        inside = found.relative_to(path).parts
        source = one_line("/".join(inside if inside else _own_name(home)))
        try:
            if found.is_dir():
                _add_campaign(inputs, found, options, is_given=not inside)
            elif not found.is_file():
                raise InputError("not an ordinary file")
            elif found.suffix.lower() == ".json":
                name = one_line(home.name) if inside and options.devices is None else "Training"
                log = read_log(found, name, source, options)
                if options.scaling in (None, log.setup.scaling):
                    inputs.measurements.append(log)
            elif output := figure_of(found, options):
                logs.append(read_text_log(found, output, source, options))
            else:
                inputs.extend(read_table_or_hint(found, options))
        except AmbiguousError:
            raise
        except InputError as error:
            # Trainer's evaluation has a speed too, which is not that of a run.
            if isinstance(error, NotALogError) and not found.with_name(_TRAINERS).exists():
                others.append(RunFile(source, error.values))
            beside_logs = inside and not found.name.startswith(_LOG_NAMES)
            if not (isinstance(error, NotALogError) and beside_logs):
                inputs.excluded.append(Omission(source, _reason(error, found)))
    return inputs, others


def _add_campaign(inputs: ReadResults, folder: Path, options: Options, *, is_given: bool) -> None:
    """A smoke test or a check is read only where its own folder is given."""
    campaign = Campaign.open(folder)
    if is_given or campaign.kind not in ("smoke", "check"):
        inputs.extend(read_campaign(campaign, options))


def _reason(error: InputError, path: Path) -> str:
    """The error's message, without the path that it begins with."""
    reason = str(error).removeprefix(f"{path}: ").removeprefix(f"{path}{os.sep}")
    return one_line(reason)


def _own_name(path: Path) -> tuple[str, ...]:
    """A log is named with its folder, since logs often share a file name."""
    return path.parts[-2:] if path.suffix in (".json", ".log") else (path.name,)


def _search(folder: Path) -> Iterator[Path]:
    """The campaigns and JSON files under `folder`. Campaign folders are not searched further."""
    entries = 0
    for parent, folders, files in os.walk(folder):
        entries += len(folders) + len(files)
        if entries > MAX_ENTRIES:
            raise InputError(
                f"{folder}: holds over {MAX_ENTRIES:,} files; give one of its sub-folders"
            )
        if MANIFEST in files or ({"runs", "copies"} & set(folders) and is_campaign(Path(parent))):
            folders.clear()
            yield Path(parent)
            continue
        folders[:] = sorted(name for name in folders if name[0] != ".")
        for name in sorted(files):
            if name.lower().endswith(".json") and not name.startswith("."):
                yield Path(parent, name)


def _without_copies(inputs: ReadResults) -> ReadResults:
    """A copied file or folder is not a repeat."""
    kept = {}
    copies: Counter[str] = Counter()
    # Results read through their campaign know more than the same ones read loose, so come first.
    for each in sorted(inputs.measurements, key=lambda each: each.campaign is None):
        if each.fingerprint in kept:
            copies[each.name] += 1
        else:
            kept[each.fingerprint] = each
    excluded = list(dict.fromkeys(inputs.excluded))
    excluded += [
        Omission(name, f"{counted(amount, 'measurements')} found twice, and counted once")
        for name, amount in copies.items()
    ]
    return replace(
        inputs,
        measurements=list(kept.values()),
        excluded=excluded,
        superseded=list(dict.fromkeys(inputs.superseded)),
        assumptions=list(dict.fromkeys(inputs.assumptions)),
        columns=list(dict.fromkeys(inputs.columns)),
    )


def _nothing_usable(paths: Sequence[Path], inputs: ReadResults) -> str:
    where = ", ".join(map(str, paths))
    if not inputs.excluded:
        wanted = "a campaign folder, JSON logs or a table, or name each job's log"
        return f"{where}: no results found; give {wanted}"
    if len(paths) == len(inputs.excluded) == 1 and inputs.excluded[0].source.endswith(
        paths[0].name
    ):
        return f"{where}: {inputs.excluded[0].reason}"
    lines = [f"{where}: no usable result"]
    lines += [f"  {each.source}: {each.reason}" for each in inputs.excluded[:5]]
    if len(inputs.excluded) > 5:
        lines.append(f"  and {len(inputs.excluded) - 5:,} more")
    if is_campaign(paths[0]):
        lines.append(f"See: hpcbench status {paths[0]}")
    return "\n".join(lines)
