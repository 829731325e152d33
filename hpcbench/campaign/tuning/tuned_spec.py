"""`tuned.yaml`: the user's spec, with what `resubmit --set` fixed and the best settings."""

from contextlib import suppress
from copy import deepcopy
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from hpcbench.errors import InputError, SettingError
from hpcbench.files import read_text
from hpcbench.nested import flatten
from hpcbench.spec import Spec
from hpcbench.spec.document import MAX_BYTES, SpecDocument, parse_document
from hpcbench.spec.editing import KeyPath, differing_paths, with_values
from hpcbench.spec.loading import resolve
from hpcbench.spec.paths import resolve_paths
from hpcbench.spec.validation import assign
from hpcbench.store import user_files
from hpcbench.store.job import Job
from hpcbench.store.tuning_files import MICRO_BATCH, TUNED_SPEC, Settings, TuningPlan
from hpcbench.units import format_duration

_MOST_PASSES = 4
"""One key can change what the site or a preset gives another, which takes a further pass."""


def spec_source(spec: Spec, folder: Path) -> tuple[str, dict[str, Any]]:
    """The text of the spec's file, and the values with which a file in `folder` means `spec`.

    They are the file's own wherever those still hold. Relative paths, `--set` and changes made in
    Python are what differs.
    """
    place = folder.absolute() / TUNED_SPEC
    source = spec._places.get("")
    if source and Path(source).is_file():  # a pipe cannot be read again
        with suppress(InputError, SettingError):
            text = read_text(Path(source), MAX_BYTES)
            values = parse_document(text, source).values
            there = resolve_paths("", values, Path(source).absolute().parent)
            for path in differing_paths(resolve_paths("", values, place.parent), there):
                _copy_value(there, values, path)
            if _make_equal(values, spec, place):
                return text, values
    values = _stated(spec)
    with suppress(InputError):  # such as a site's file that is gone, which `submit` will name
        _make_equal(values, spec, place)
    return "", values


def _make_equal(values: dict[str, Any], spec: Spec, place: Path) -> bool:
    """Change `values` until a file that holds them at `place` is read as `spec`."""
    wanted = _stated(spec)
    values["name"] = spec.name
    for _ in range(_MOST_PASSES):
        found = _stated(resolve(SpecDocument(deepcopy(values)), place, SpecDocument({})))
        paths = list(differing_paths(found, wanted))
        if not paths:
            return True
        for path in paths:
            _copy_value(wanted, values, path)
    return False


def _stated(spec: Spec) -> dict[str, Any]:
    """The keys that are set, in a form that does not depend on how the spec was made."""
    values = spec.model_dump(mode="json", exclude_unset=True, exclude={"tune"})
    slurm = {key: value for key, value in values.pop("slurm", {}).items() if value is not None}
    mappings = {key: slurm.get(key, {}) for key in ("env", "options")}
    return values | {"name": spec.name, "slurm": slurm | mappings}


def _copy_value(source: dict[str, Any], target: dict[str, Any], path: KeyPath) -> None:
    *sections, name = path
    for section in sections:
        if not isinstance(target.get(section), dict):
            if isinstance(target.get(section), str):  # a short form, as `data: synthetic` is
                target[section] = deepcopy(source[section])
                return
            target[section] = {}
        source, target = source[section], target[section]
    if name in source:
        target[name] = deepcopy(source[name])
    elif path[0] == "slurm":
        target[name] = None  # left out, it would take the site's value
    else:
        target.pop(name, None)


def spec_changes(plan: TuningPlan, settings: Settings) -> Settings:
    """The settings, with the accumulation that keeps the global batch where it is kept."""
    if not (step := plan.space.samples_per_rank):
        return settings
    return settings | {"batch.grad_accum": step // cast(int, settings[MICRO_BATCH])}


def write_tuned_spec(folder: Path, plan: TuningPlan, job: Job, best: Settings) -> Path:
    """Write it for the search that `job` completed, and return where it is."""
    values = deepcopy(plan.spec_values)
    changes = spec_changes(plan, best)
    for key, value in (fixes(plan, job) | changes).items():
        assign(values, key, value)
    values.pop("tune", None)
    grid = values.get("grid") or {}
    axes = flatten(grid.get("vary") or {})
    if axes.keys() & changes.keys():
        grid["vary"] = {key: axis for key, axis in axes.items() if key not in changes}
    heading = f"# Written by `hpcbench tune`, from trials with grid.gpus: {job.run.gpus}.\n"
    text = heading + with_values(plan.spec_text, values)
    return user_files.write(folder / TUNED_SPEC, text.encode(), mode=user_files.PRIVATE)


def fixes(plan: TuningPlan, job: Job) -> Settings:
    """What `resubmit --set` gave the trials, but for keys that the spec has changed since."""
    fixed = dict(job.overrides)
    for key, value in plan.outdated.items():
        if key in fixed and fixed[key] == value:
            del fixed[key]
    # That was the whole search's time, of which a trial had its share.
    if fixed.pop("slurm.time", None) and plan.time_for_trial(job) > plan.trial_time_s:
        fixed["slurm.time"] = format_duration(timedelta(seconds=plan.time_for_trial(job)))
    return fixed
