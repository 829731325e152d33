"""Records that hold parts of a spec, written and read so that releases can share a folder.

A user's spec refuses an unknown key. A stored one may come from a later release, which may also
have an older one inside its container.
"""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hpcbench import __version__
from hpcbench.errors import InputError
from hpcbench.files import Record, check_format, read_record
from hpcbench.spec.values import Section

R = TypeVar("R", bound=Record)

_FIRST_RELEASE = {
    "spec": "name workload batch grid measure slurm budget cache",
    "workload": "task model tokenizer config weights seed seq_len target_len data engine device "
    "precision compile mode parallel activation_checkpointing lora optimizer learning_rate "
    "evaluate loader_workers script command args timing output",
    "data": "source subset split documents sample layout tokenize text_column pair_column "
    "label_column target_column labels eval_split eval_documents",
    "lora": "r alpha target_modules",
    "output": "pattern kind unit",
    "batch": "per_device grad_accum global_",
    "grid": "gpus cpus_per_gpu scaling repeats vary",
    "measure": "warmup_steps steps target_error max_steps max_time epochs communication_steps "
    "peak_tflops profile hang_timeout",
    "profile": "skip_first wait warmup active repeat memory shapes stacks ranks",
    "slurm": "site account partition qos constraint time mem mem_per_gpu pack max_parallel "
    "max_attempts options srun_args modules env setup python launcher container gpus_per_node "
    "cpus_per_node mem_per_node gpu_name gpu_memory gpu_request gpu_type memory_request max_time "
    "max_nodes needs_account hostname_suffix shared_paths billing",
    "container": "image runtime mounts args gpu_libraries",
    "billing": "unit per_gpu_hour whole_nodes",
    "budget": "max_gpu_hours",
}
"""The keys of 0.1.0, which refuses any other. Never add to them."""
_FIRST_KEYS = {section: frozenset(keys.split()) for section, keys in _FIRST_RELEASE.items()}


def stored_json(record: Record) -> str:
    """The record as JSON, leaving out the spec keys newer than 0.1.0 that are at their default."""
    return record.model_dump_json(exclude=_new_defaults(record, ""))


def _new_defaults(model: BaseModel, section: str) -> dict[str, Any]:
    excluded: dict[str, Any] = {}
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        is_new = section and name not in _FIRST_KEYS.get(section, ())
        if is_new and value == field.get_default(call_default_factory=True):
            excluded[name] = True
        elif isinstance(value, Section):
            excluded[name] = _new_defaults(value, name)
    return excluded


def read_stored(kind: type[R], path: Path, *, to_run: bool = False) -> R:
    """Read a record, ignoring unknown keys. Raises `InputError`.

    One that is read `to_run` it is refused if another release set a key that this one lacks:
    the job would measure something else than was asked.
    """
    try:
        data = path.read_bytes()
        record = kind.model_validate_json(data, extra="ignore")
        if to_run and getattr(record, "version", "") not in ("", __version__):
            kind.model_validate_json(data)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except ValidationError as error:
        values, first = read_record(path) or {}, error.errors()[0]
        check_format(path, values.get("format"))
        key = ".".join(map(str, first["loc"]))
        writer = values.get("version") or __version__
        if writer != __version__ and first["type"] in ("extra_forbidden", "literal_error"):
            raise InputError(
                f"{path}: {key} needs hpcbench {writer}, and this is {__version__}; upgrade it"
            ) from None
        raise InputError(f"{path}: damaged: {key}{key and ': '}{first['msg']}") from None
    check_format(path, getattr(record, "format", None))
    return record
