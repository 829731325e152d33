"""`init`: a first spec, fitted to a site or to the cluster at hand."""

import logging
import math
import os
from collections.abc import Iterator
from datetime import timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any

from hpcbench.atomic_files import write_once
from hpcbench.campaign.plan import exported_cluster
from hpcbench.campaign.submitting.job_script import read_script
from hpcbench.errors import InputError
from hpcbench.slurm.discovery import accounts_of, discover
from hpcbench.slurm.gpu_memory import gpu_memory_of
from hpcbench.slurm.limits import Limits, limits_from
from hpcbench.slurm.survey import Survey, take_survey
from hpcbench.spec import Spec
from hpcbench.spec.document import SpecDocument, parse_document
from hpcbench.spec.editing import as_yaml
from hpcbench.spec.grid import expand
from hpcbench.spec.loading import Overrides, parse_overrides, resolve
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.validation import assign
from hpcbench.units import format_duration

logger = logging.getLogger(__name__)

_TIME = timedelta(minutes=10)
_COMMENT_COLUMN = 32
_NOTES = {
    "workload.model": "a hub id or a local folder",
    "workload.device": "auto is a GPU; cpu runs CPU ranks",
    "workload.precision": "auto is fp16 on a GPU; or bf16, tf32, fp32",
    "batch.per_device": "what you train with; hpcbench tune finds one",
    "grid.scaling": "weak, strong or both",
    "grid.repeats": "separate jobs, for error bars",
    "measure.max_time": "the longest that a run is measured",
    "slurm.time": "of each run; a run ends once it is measured",
    "slurm.mem_per_gpu": "host memory",
    "slurm.physical_cores": "count cores, not their hyperthreads",
    "slurm.max_time": "this partition's limits",
}
_EXAMPLES = {
    "workload.data": "{source: Skylion007/openwebtext, documents: 10000}  # or this",
    "workload.config": "{n_layer: 2, n_embd: 64, n_head: 2}  # resize the model",
    "workload.script": "train.py  # your own program, instead of a model",
    "batch": "{per_device: 8, grad_accum: 1}  # what your program trains with",
    "slurm.account": "my_account",
    "slurm.partition": "gpu",
    "budget": "{max_gpu_hours: 100}  # refuse a plan that could cost more",
}
"""Lines that are written commented out."""


def init(
    path: str | os.PathLike[str] = "bench.yaml",
    *,
    site: str | None = None,
    job_script: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
) -> Path:
    """Write a commented starter spec, and return its path. It never overwrites a file.

    `site` is a shipped site's name or a site file. Without one, the live cluster is asked. With a
    `job_script`, the spec runs that, and takes its `slurm` section from it.
    """
    path = Path(path)
    exists = InputError(f"{path}: already exists; edit it, or give init another file name")
    if os.path.lexists(path):
        raise exists
    flags = parse_overrides(overrides)
    if site:
        chosen = parse_overrides({"slurm.site": site}).values
        flags = SpecDocument(chosen | flags.values, {"slurm.site": "--site"} | flags.places)
    if job_script:
        flags.values |= parse_overrides({"workload.sbatch": str(job_script)}).values
        flags.places["workload.sbatch"] = "--from"
    given = resolve(SpecDocument({}), path, flags)
    text = (_for_job_script if given.workload.sbatch else _for_cluster)(given, path, flags)

    # An override can conflict with the rest. Check before writing, to leave no unusable file.
    spec = resolve(
        SpecDocument(parse_document(text, str(path)).values, flags.places), path, SpecDocument({})
    )
    with spec.locating():
        expand(spec)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not write_once(path, text):
        raise exists
    return path


def _for_job_script(given: Spec, path: Path, flags: SpecDocument) -> str:
    """Sizes that double up to the script's own, or to two nodes."""
    request, script = given.slurm.request, Path(str(given.workload.sbatch))
    assert request
    key, most = "nodes", max(2, request.nodes)
    if not read_script(given.workload).training.reaches_other_nodes:
        key, most = "gpus", request.gpus
    sizes = {key: sorted({2**power for power in range(most.bit_length())} | {most})}
    if flags.values.keys() & {"grid.gpus", "grid.nodes"}:
        sizes = {}
    values: dict[str, Any] = {"name": script.stem, "workload": {}, "grid": sizes | {"repeats": 3}}
    values["slurm"] = {"time": format_duration(given.slurm.time)}
    for key, value in flags.values.items():
        assign(values, key, value)
    values["workload"]["sbatch"] = os.path.relpath(script, path.absolute().parent)
    notes = _NOTES | {"workload.sbatch": "its #SBATCH lines are the defaults of slurm"}
    examples = {"budget": _EXAMPLES["budget"]}
    return "\n".join([_schema_line(), *_lines(values, "", notes, examples)]) + "\n"


def _for_cluster(given: Spec, path: Path, flags: SpecDocument) -> str:
    cluster = given.slurm.cluster or exported_cluster()
    survey = take_survey(cluster)
    slurm = _slurm_section(given.slurm.model_copy(update={"cluster": cluster}), survey)
    notes = dict(_NOTES)
    memory = gpu_memory_of(given.slurm.gpu_name or slurm.get("gpu_name", ""))
    if memory and not given.slurm.gpu_memory and given.workload.device != "cpu":
        slurm["gpu_memory"], notes["slurm.gpu_memory"] = memory, "of one GPU, going by its name"
    fitted = resolve(SpecDocument({"slurm": slurm}), path, flags)
    values = _starter(fitted, slurm, limits_from(fitted.slurm, survey))
    if not {"batch", "batch.per_device"} & flags.values.keys() and (batch := _micro_batch(fitted)):
        values["batch"]["per_device"] = batch
        notes["batch.per_device"] = "fits the GPU, by estimate; or set your own"
    if "grid.nodes" in flags.values:
        del values["grid"]["gpus"]
    for key, value in flags.values.items():
        assign(values, key, value)
    return _render(values, fitted, accounts_of(survey), notes)


def starter_grid(gpus_per_node: int, limits: Limits) -> dict[str, Any]:
    """GPU counts that double up to a node and beyond, each with few and with many CPUs."""
    within = [2**power for power in range(4) if 2**power < gpus_per_node]
    nodes = [count for count in (1, 2, 4) if count <= (limits.max_nodes or 2)]
    across = [count * gpus_per_node for count in nodes if count < 4 or count * gpus_per_node <= 16]
    many = min(8, max(1, limits.cpus_per_node // gpus_per_node)) if limits.cpus_per_node else 4
    sizes = within + across
    most = min(limits.max_gpus or math.inf, (limits.max_cpus or math.inf) / min(2, many))
    sizes = [size for size in sizes if size <= most] or [1]
    many = min(many, (limits.max_cpus or many * sizes[-1]) // sizes[-1])
    return {"gpus": sizes, "cpus_per_gpu": sorted({min(2, many), many})}


def _slurm_section(given: Slurm, survey: Survey) -> dict[str, Any]:
    account = given.account or os.environ.get("SBATCH_ACCOUNT")
    if given.site == "generic":
        found = discover(given.model_copy(update={"account": account}), survey)
        section = {"account": account, "gpus_per_node": given.gpus_per_node} | found
    else:
        # Large sites have an account for each part of the machine, so the default says little.
        accounts = accounts_of(survey)
        section = {"account": account or (accounts[0] if len(accounts) == 1 else None)}
    section = {"site": given.site, "cluster": given.cluster} | section
    return {key: value for key, value in section.items() if value}


def _micro_batch(spec: Spec) -> int | None:
    if not (spec.slurm.gpu_memory and spec.workload.built_in and spec.workload.device != "cpu"):
        return None
    logger.info("Estimating a batch for the site's GPU.")
    from hpcbench.workloads.profiling.estimate import starter_micro_batch

    return starter_micro_batch(spec)


def _starter(spec: Spec, slurm: dict[str, Any], limits: Limits) -> dict[str, Any]:
    workload: dict[str, Any] = {"device": "auto"}
    if spec.workload.built_in:
        model = {"model": spec.workload.model, "seq_len": spec.workload.seq_len}
        workload = model | workload | {"precision": "auto", "data": "synthetic"}
    time = min(_TIME, timedelta(seconds=limits.max_time_s)) if limits.max_time_s else _TIME
    slurm = slurm | {"time": format_duration(time)}
    grid = starter_grid(spec.slurm.gpus_per_node, limits)
    values = {
        "name": spec.name,
        "workload": workload,
        "batch": {"per_device": 8, "grad_accum": 1},
        "grid": grid | {"scaling": ["weak"], "repeats": 3},
        **({"measure": {"max_time": "1m"}} if spec.workload.times_steps else {}),
        "slurm": {key: slurm[key] for key in Slurm.model_fields if key in slurm},
    }
    if not (spec.workload.built_in or "_batch}" in spec.workload.command_line):
        del values["batch"]  # it would be taken for the program's own, and its rates made from it
    return values


def _render(values: dict[str, Any], spec: Spec, accounts: list[str], notes: dict[str, str]) -> str:
    examples = dict(_EXAMPLES)
    if len(accounts) > 1:
        notes["slurm.account"] = f"yours: {', '.join(accounts[:8])}"
    if spec.slurm.needs_account or "slurm.account" in notes:
        examples["slurm.account"] += f"  # {notes.get('slurm.account', 'this site needs one')}"
    if spec.slurm.site != "generic":
        del examples["slurm.partition"]
    if not spec.workload.built_in:
        examples = {key: line for key, line in examples.items() if not key.startswith("workload.")}
    return "\n".join([_schema_line(), *_lines(values, "", notes, examples)]) + "\n"


def _schema_line() -> str:
    return f"# yaml-language-server: $schema={files('hpcbench.spec') / 'schema.json'}"


def _lines(
    values: dict[str, Any], parent: str, notes: dict[str, str], examples: dict[str, str]
) -> Iterator[str]:
    """A section's keys, a line each, and then its commented-out examples."""
    indent = "  " if parent else ""
    for name, value in values.items():
        if isinstance(value, dict) and value and not parent:
            yield from ("", f"{name}:", *_lines(value, name, notes, examples))
            continue
        line = f"{indent}{name}: {as_yaml(value, f'{parent}.{name}')}"
        note = notes.get(f"{parent}.{name}")
        yield f"{line:{_COMMENT_COLUMN - 2}}  # {note}" if note else line
    for key, line in examples.items():
        section, _, name = key.rpartition(".")
        # The example of real text is shown even though `data: synthetic` is set.
        if section == parent and values.get(name, "synthetic") == "synthetic":
            yield f"  # {name}: {line}" if parent else f"\n# {name}: {line}"
