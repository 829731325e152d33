"""A spec from its file, its site's file and `--set` flags."""

import os
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from hpcbench.errors import InputError, SettingError, suggest
from hpcbench.spec import Spec, locate
from hpcbench.spec.document import MAX_DEPTH, SpecDocument, parse_flag, read_document
from hpcbench.spec.job_script.defaults import slurm_defaults
from hpcbench.spec.job_script.script import JobScript, is_job_script
from hpcbench.spec.paths import resolve_paths
from hpcbench.spec.request import Request
from hpcbench.spec.slurm import by_long_name
from hpcbench.spec.validation import assign, validate

Overrides = Iterable[str] | Mapping[str, Any]
"""`dotted.key=value` strings, as `--set` takes them, or a mapping of dotted keys to values."""

_SIZES = {"grid.gpus", "grid.nodes"}
_FOR_LAUNCHERS = (
    *("modules", "module_paths", "setup", "env", "local_caches", "container", "launcher"),
    *("srun_args", "torchrun_args", "python", "bind", "options", "physical_cores"),
)
_SITE_NOTES = ("description", "sources")
_DOTTED_KEY = rf"[\w-]+(\.[\w-]+){{0,{MAX_DEPTH}}}"


def load_spec(path: str | os.PathLike[str], overrides: Overrides = ()) -> Spec:
    """Read and validate a spec file or a job script. Raises `InputError`, naming the line."""
    path = Path(path)
    if is_job_script(path):
        document = SpecDocument({"workload": {"sbatch": str(path.absolute())}}, {"": str(path)})
    else:
        document = read_document(path)
    return resolve(document, path, parse_overrides(overrides))


def as_spec(spec: Spec | str | os.PathLike[str]) -> Spec:
    """Lets the public functions take a spec or its path."""
    return spec if isinstance(spec, Spec) else load_spec(spec)


def resolve(document: SpecDocument, path: Path, flags: SpecDocument) -> Spec:
    """Build the spec from `document`, its site's file and `flags`. Paths are relative to `path`."""
    places = document.places | flags.places
    try:
        values = resolve_paths("", document.values, path.absolute().parent)
        if flags.values.keys() & _SIZES and isinstance(values.get("grid"), dict):
            for key in _SIZES:  # either flag replaces the file's sizes
                assign(values, key, None)
        for key, value in flags.values.items():
            assign(values, key, value)
        if values.get("name") is None:
            values["name"] = path.stem
        if isinstance(slurm := values.get("slurm") or {}, dict):
            site = read_site(str(slurm.get("site") or "generic"))
            values["slurm"] = on_site(site.values, slurm)
            if isinstance(workload := values.get("workload"), dict) and workload.get("sbatch"):
                places = _adopt_job_script(values, site.values, slurm, places) | places
            places = site.places | places
    except SettingError as error:
        raise InputError(locate(places, error)) from None
    return validate(values, places)


def _adopt_job_script(
    values: dict[str, Any], site: dict[str, Any], given: dict[str, Any], places: dict[str, str]
) -> dict[str, str]:
    """Put a job script's settings between the site's and those `given`. Returns their places."""
    workload = validate({"workload": values["workload"]}, places).workload
    path = Path(str(workload.sbatch))
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for a long name
        raise SettingError("workload.sbatch", f"there is no file {path}")
    script = JobScript.read(path, Path.cwd(), workload.args)
    own = slurm_defaults(script, Path.cwd(), values["slurm"])
    # A site's modules and image are for hpcbench's own launchers; a script brings its own.
    of_site = {key: value for key, value in site.items() if key not in _FOR_LAUNCHERS}
    if "gpus_per_node" in site:  # a whole node costs all of its GPUs, whatever the script uses
        of_site["billing"] = {"gpus_per_node": site["gpus_per_node"]} | site.get("billing", {})
    values["slurm"] = on_site(on_site(of_site, own.values), given)
    if given.get("mem_per_gpu") and not given.get("mem"):
        values["slurm"]["mem"] = None

    request = Request.model_validate(own.values["request"])
    grid = values["grid"] = values.get("grid") or {}
    if isinstance(grid, dict):
        if grid.get("gpus") is None and grid.get("nodes") is None:
            grid["nodes"] = request.nodes
            own.places["grid.nodes"] = script.name
        if grid.get("cpus_per_gpu") is None:
            grid["cpus_per_gpu"] = request.cpus_per_gpu
    return own.places | dict.fromkeys(("slurm.gpus_per_node", "grid.cpus_per_gpu"), script.name)


def parse_overrides(overrides: Overrides) -> SpecDocument:
    """Values by dotted key. Paths in them are relative to the working directory."""
    flags = SpecDocument({})
    if isinstance(overrides, Mapping):
        flags = SpecDocument(dict(overrides), dict.fromkeys(overrides, "--set"))
    else:
        for flag in [overrides] if isinstance(overrides, str) else overrides:
            key, equals, text = flag.partition("=")
            if not equals or not re.fullmatch(_DOTTED_KEY, key := key.strip()):
                raise InputError(f"--set {flag}: write dotted.key=value, such as slurm.time=30m")
            parsed = parse_flag(key, text)
            flags.values.pop(key, None)  # so that the last flag wins, also over its section's
            flags.values[key] = parsed.values
            flags.places |= parsed.places
    try:
        flags.values = {
            key: resolve_paths(key, value, Path.cwd()) for key, value in flags.values.items()
        }
    except SettingError as error:
        raise InputError(f"--set: {error}") from None
    return flags


def shipped_sites() -> dict[str, Path]:
    """The site files that come with hpcbench, by name."""
    folder = Path(str(files("hpcbench.slurm_templates")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_site(name: str) -> SpecDocument:
    """A site's defaults for the `slurm` section, from a shipped name or a file's path."""
    shipped = shipped_sites()
    path = Path(name) if "/" in name else shipped.get(re.sub(r"[ _]", "-", name.lower()))
    if path is None:
        hint = suggest(name, shipped)
        raise SettingError("slurm.site", f"no site {name}; {hint} (or give a site file's path)")
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for a long name
        raise SettingError("slurm.site", f"there is no file {path}")
    document = read_document(path, "slurm")
    values = {key: value for key, value in document.values.items() if key not in _SITE_NOTES}
    places = {key: place for key, place in document.places.items() if key != "slurm"}
    try:
        return SpecDocument(resolve_paths("slurm", values, path.absolute().parent), places)
    except SettingError as error:
        raise InputError(locate(places, error)) from None


def on_site(site: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The spec's `slurm` section over the site's. Mappings merge, and anything else replaces."""
    site, given = (
        values | {"options": by_long_name(values.get("options", {}))} for values in (site, given)
    )
    if any(given.get(key, site.get(key)) != site.get(key) for key in ("partition", "qos")):
        # The site's limits are those of its own partition and QOS.
        site |= {"max_time": None, "max_nodes": None}
    container = site.get("container")
    if "container" not in given and isinstance(container, dict) and "image" not in container:
        del site["container"]  # it only says how this site runs an image
    return site | {
        key: site[key] | value
        if isinstance(value, dict) and isinstance(site.get(key), dict)
        else value
        for key, value in given.items()
    }
