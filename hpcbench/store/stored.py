"""Records that hold parts of a spec, written and read so that releases can share a folder.

A user's spec refuses an unknown key. A stored one may come from a later release. It holds every
value, so that no later default changes it, and lists under `stated` the keys that were set.
"""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from hpcbench import __version__
from hpcbench.errors import InputError
from hpcbench.files import Record, check_format, read_record
from hpcbench.spec.stated import stated_keys, with_stated
from hpcbench.store import migrate

R = TypeVar("R", bound=Record)


class _Stated(Record):
    stated: list[str] | None = None


def stored_json(record: Record) -> str:
    values = record.model_dump(mode="json") | {"stated": sorted(stated_keys(record))}
    return json.dumps(values, ensure_ascii=False, separators=(",", ":"))


def read_stored(kind: type[R], path: Path, *, to_run: bool = False) -> R:
    """Read a record, ignoring unknown keys. Raises `InputError`.

    One that is read `to_run` it is refused if another release set a key that this one lacks:
    the job would measure something else than was asked.
    """
    try:
        data = path.read_bytes()
        record = kind.model_validate_json(data, extra="ignore")
        stated = _Stated.model_validate_json(data).stated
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
    if stated is None:
        stated = migrate.presumed_stated_keys(record)
    return with_stated(record, stated)
