"""The one place that knows what older releases wrote.

Records are brought up to date as they are read. A campaign's files are never rewritten.
"""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from hpcbench.files import read_record
from hpcbench.findings import Finding
from hpcbench.spec.output import Output
from hpcbench.spec.slurm import Slurm
from hpcbench.spec.values import Section
from hpcbench.spec.workload import Workload
from hpcbench.store.attempt_files import LAUNCH_LOG, MEMORY_KILL, read_ends
from hpcbench.store.doubts import MOST_SKIPPED, judged
from hpcbench.store.pauses import Pause

if TYPE_CHECKING:
    from hpcbench.store.folder import Kind, Manifest
    from hpcbench.store.result import Result
    from hpcbench.store.submissions import Intent

UNFINISHED = "unfinished"
"""The check that fails the result of a program that was stopped."""
_STEP_KILLED = re.compile(rf"STEP \S+ ON \S+ CANCELLED AT [^*\n]*[^* \n]|{MEMORY_KILL}")
_ONLY_WARNED = ("0.1.0", "0.2.0")
"""The releases that gave a warning where a figure was probably wrong."""
_NOW_INVALID = ("suspended", "warm-up", "printed-figure", "lost-steps")


def upgrade_manifest(manifest: "Manifest", folder: Path) -> "Manifest":
    """A campaign's first manifest, with its kind and an id of its own."""
    if "kind" not in manifest.model_fields_set:
        manifest = manifest.model_copy(update={"kind": _kind_of(folder)})
    if "." not in manifest.id:
        manifest = manifest.model_copy(update={"id": _derived_id(manifest, folder)})
    return manifest


def upgrade_result(result: "Result", folder: Path) -> "Result":
    """The result that an attempt's folder holds, judged as it would be today."""
    release = result.versions.get("hpcbench")
    if result.left_out_s and not result.pauses:
        result = result.model_copy(update={"pauses": _mean_pauses(result)})
    # Findings had no severity, and would be read as warnings.
    invalid = [replace(finding, severity="error") for finding in result.invalid]
    # 0.1.0 timed any program that exited with 0, as one may do when it is told to stop.
    if result.timing != "recorder" and release == "0.1.0":
        kill = _STEP_KILLED.search(read_ends(folder / LAUNCH_LOG))
        if kill:
            message = f"SLURM stopped the program: {kill[0]}"
            invalid.append(Finding(UNFINISHED, message, severity="error"))
            return result.model_copy(update={"invalid": invalid})
    if release not in _ONLY_WARNED:
        return result.model_copy(update={"invalid": invalid}) if invalid else result

    warnings = []
    for finding in map(_upgrade_warning, result.warnings):
        if finding.check in _NOW_INVALID:
            invalid.append(replace(finding, severity="error"))
        else:
            warnings.append(finding)
    result = result.model_copy(update={"invalid": invalid, "warnings": warnings})
    return judged(result, folder, None if result.job_id else _cpus_of_machine(result))


def _mean_pauses(result: "Result") -> dict[str, Pause]:
    """Only the sum of each kind was stored, so it is spread over all the steps."""
    steps = len(result.steps.warmup_time_s) + len(result.steps.time_s)
    if not steps:
        return {}
    pauses = {}
    for kind, seconds in result.left_out_s.items():
        if kind != "checkpoint":
            pauses[kind] = Pause(every_steps=steps, each_s=seconds)
        elif result.checkpoint and (saves := result.checkpoint.count) > 1:
            pauses[kind] = Pause(every_steps=steps / saves, each_s=seconds / saves)
    return pauses


def _upgrade_warning(warning: Finding) -> Finding:
    """With today's code and severity. What decides them was stored only in the message."""
    if warning.check == "short" and "during warm-up" in warning.message:
        return replace(warning, check="warm-up")
    if warning.check == "batch" and "the throughput is too" in warning.message:
        return replace(warning, check="samples")
    skipped = re.match(r"fp16 overflow skipped (\d+) of (\d+)", warning.message)
    if skipped and int(skipped[1]) > MOST_SKIPPED * int(skipped[2]):
        return replace(warning, severity="error")
    return warning


def _cpus_of_machine(result: "Result") -> int | None:
    """Those that a local run could use, as far as its result tells."""
    used = {cpu for rank in result.observed.ranks for cpu in rank.affinity}
    stated = result.hardware.get("node_cpus")
    return len(used) or (stated if isinstance(stated, int) else None)


def upgrade_intent(intent: "Intent", slurm: Slurm) -> "Intent":
    """0.1.0 did not record the GPUs that a job held, which its hours are counted from."""
    if intent.held_gpus is None and intent.resources:
        return intent.model_copy(update={"held_gpus": slurm.held_gpus(intent.resources.gpus)})
    return intent


def presumed_stated_keys(record: BaseModel) -> list[str]:
    """For a record that does not list the keys that were set, those to keep at their default.

    Other keys could imply another value for these, as a `command` does for `timing`.
    """
    keys = []
    for name, section in record:
        if isinstance(section, Section):
            keys += [f"{name}.{key}" for key in presumed_stated_keys(section)]
    if isinstance(record, Workload) and record.command:
        keys.append("timing")
    if isinstance(record, Workload) and "model_type" in record.config:
        keys.append("model")
    if isinstance(record, Output):  # its preset
        keys += Output.model_fields
    return keys


def _kind_of(folder: Path) -> "Kind":
    """Before it was stored, the kind showed in a file, or in where the folder was put."""
    folder = folder.resolve()
    if (folder / "tuning.json").exists():
        return "tune"
    if folder.parent.name == "smoke" and folder.name.isdigit():
        return "smoke"
    if folder.parent.name == "smoke" and re.fullmatch(r"check-\d+", folder.name):
        return "check"
    return "benchmark"


def _derived_id(manifest: "Manifest", folder: Path) -> str:
    """0.1.0 stored only the name. The first submission's name is random, and stays as it is."""
    first_run = [run.id for run in manifest.runs[:1]]
    first_job = read_record(folder.joinpath("runs", *first_run, "attempt-1", "job.json")) or {}
    facts = (manifest.created, manifest.workdir, first_job.get("submission"))
    return f"{manifest.id}.{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
