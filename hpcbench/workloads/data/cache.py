"""The cache of prepared files: folders named by a hash of their inputs, written atomically."""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from hpcbench.atomic_files import draft_name, writing
from hpcbench.files import Record, read_record

VERSION = 1
"""Part of every key: raise it when the same inputs come to give different files."""
HASHED_BYTES = 256 * 2**20
DATA_INFO = "data.json"
_CONTENTS = "contents.json"
_DRAFT = re.compile(r"\.[0-9a-f]{20}\.[0-9a-f]+")


class DataInfo(Record):
    """What a folder of prepared data holds."""

    fields: list[str]
    samples: int
    eval_samples: int = 0
    documents: int
    columns: dict[str, str] = {}
    """The source's column for each of text, pair, target and label."""
    labels: list[str] = []
    pad_id: int
    vocabulary: int = 0
    """The tokenizer's size, if there is one."""

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        return cls.model_validate_json(Path(folder, DATA_INFO).read_bytes())


def content_key(*inputs: object) -> str:
    """A cache key for these JSON values."""
    return hashlib.sha256(json.dumps([VERSION, *inputs], sort_keys=True).encode()).hexdigest()[:20]


def fingerprint(files: Iterable[Path]) -> list[str]:
    """What identifies these files: their content, or past `HASHED_BYTES` their size and time.

    Every submit comes through here, and must not read a 30 GB checkpoint to find it unchanged.
    """
    marks, left = [], HASHED_BYTES
    for path in files:
        status = path.stat()
        if status.st_size <= left:
            left -= status.st_size
            mark = _digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        else:
            mark = f"{status.st_size} {status.st_mtime_ns}"
        marks.append(f"{path.name} {mark}")
    return marks


def is_whole(folder: Path) -> bool:
    """Whether a folder has all that it was built with. Scratch purges leave folders half empty."""
    sizes = read_record(folder / _CONTENTS)
    try:
        return sizes is not None and all((folder / n).stat().st_size == sizes[n] for n in sizes)
    except FileNotFoundError:
        return False


def ensure(folder: Path, build: Callable[[Path], None]) -> None:
    """Unless `folder` is whole, fill a draft with `build` and give it that name.

    Two processes may both build it, as locks cannot be trusted on shared file systems. The first
    rename wins, and the other's equal draft is dropped.
    """
    if is_whole(folder):
        return
    _drop_abandoned(folder.parent)
    draft, damaged = draft_name(folder), draft_name(folder)
    draft.mkdir(parents=True)
    try:
        with writing(folder):
            build(draft)
            files = [path for path in draft.rglob("*") if path.is_file()]
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
            (draft / _CONTENTS).write_text(json.dumps(sizes), encoding="utf-8")
        if folder.exists() and not is_whole(folder):
            with suppress(FileNotFoundError):
                folder.rename(damaged)
        try:
            draft.rename(folder)
        except OSError:
            if not is_whole(folder):
                raise
    finally:
        for path in (draft, damaged):
            shutil.rmtree(path, ignore_errors=True)


def _drop_abandoned(parent: Path) -> None:
    """Remove the drafts of processes that were killed, once they are two days old."""
    for draft in parent.glob(".*"):
        with suppress(OSError):
            if _DRAFT.fullmatch(draft.name) and time.time() - draft.stat().st_mtime > 2 * 86400:
                shutil.rmtree(draft)


@cache
def _digest(path: Path, *version: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
