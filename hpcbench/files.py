"""Reading people's text files, and hpcbench's own records."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from hpcbench.decoding import decode
from hpcbench.errors import InputError

FORMAT = 1
"""The version stamped on campaign folders and results."""


class Record(BaseModel):
    """Something stored in a campaign folder. Unknown keys are ignored, so keys can be added."""

    model_config = ConfigDict(frozen=True, defer_build=True, serialize_by_alias=True)


def user_path(given: str | os.PathLike[str], base: Path = Path()) -> Path:
    """A path that the user wrote, with a leading `~` or `~user` expanded.

    An unknown user is refused, unless `base` holds a file or folder of that very name.
    """
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises
    first = path.parts[0] if path.parts else ""
    if first.startswith("~") and not os.path.lexists(base / first):
        if first == "~":
            raise InputError(f"{path}: your home folder is unknown; set $HOME")
        raise InputError(f"{path}: there is no user {first[1:]}; did you mean ~/{str(path)[1:]}?")
    return path


def read_text(path: Path, limit_bytes: int) -> str:
    """A user's file as text with LF line ends, whether UTF-8, UTF-16 or Windows-1252."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise InputError(f"{path}: larger than the limit of {limit_bytes // 1024:,} KiB")
    try:
        text = decode(data).text
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_record(path: Path) -> dict[str, Any] | None:
    """One of hpcbench's own small JSON files, or None if it is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def check_format(path: Path, found: object) -> None:
    """Refuse a file that a later release wrote, rather than misread it."""
    if isinstance(found, int) and found > FORMAT:
        raise InputError(
            f"{path}: has format {found}, and this hpcbench reads up to {FORMAT}; upgrade hpcbench"
        )
