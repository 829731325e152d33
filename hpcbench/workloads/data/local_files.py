"""Finding the local files of a workload's model, tokenizer and data."""

import os
import re
from pathlib import Path

from hpcbench.errors import SettingError

MAX_FILES = 100_000
_FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".spm", ".tiktoken", ".codes")


def local_path(key: str, name: str) -> Path | None:
    """The file or folder that `name` is; None if it is a hub id."""
    if not Path(name).is_absolute():
        looks_like_file = format_of(Path(name)) is not None
        if re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and not looks_like_file:
            return None
    if not Path(name).exists():
        raise SettingError(
            key, f"{name} does not exist; give a hub id, or a path from the spec's folder"
        )
    return Path(name)


def format_of(path: Path) -> str | None:
    """The format that a data file's suffix names."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


def data_files(source: Path) -> list[Path]:
    """The file itself, or a folder's data files of one format, in the order of their names."""
    key = "workload.data.source"
    formats = "text (.txt, .md), JSONL, CSV or Parquet"
    if not source.is_dir():
        if not source.is_file() or (source.suffix and not format_of(source)):
            raise SettingError(key, f"{source} is not named as a {formats} file; convert it")
        return [source]
    found: dict[str, list[Path]] = {}
    seen = 0
    for parent, folders, names in os.walk(source):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        seen += len(names) + 1
        if seen > MAX_FILES:
            raise SettingError(key, f"{source} holds over {MAX_FILES:,} files; name a part of it")
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if kind := format_of(path):
                found.setdefault(kind, []).append(path)
    # Notes and metadata lie beside tables; they count only where there is nothing else.
    kinds = [kind for kind in found if kind not in ("text", "json")] or list(found)
    if len(kinds) != 1:
        held = f"both {' and '.join(sorted(kinds))} files" if kinds else f"no {formats} file"
        raise SettingError(key, f"{source} holds {held}; name one file, or a folder of one kind")
    return sorted(found[kinds[0]])


def files_of_split(source: Path, files: list[Path], split: str) -> list[Path]:
    """Those with the split's name as a word in their path, such as `train-00001.parquet`."""
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    return [path for path in files if word.search(str(path.relative_to(source)))]


def config_file(model: Path) -> Path:
    """The config of a local model."""
    path = model / "config.json" if model.is_dir() else model
    if not path.is_file():
        raise SettingError(
            "workload.model", f"{model} holds no config.json; give a folder from save_pretrained"
        )
    return path


def weight_files(model: Path) -> list[Path]:
    """A local model's checkpoint, with the index of its shards."""
    for pattern in ("model*.safetensors*", "pytorch_model*.bin*"):
        if files := sorted(model.glob(pattern)):
            return files
    raise SettingError(
        "workload.model",
        f"{model} holds no model.safetensors or pytorch_model.bin; add it, or set "
        "workload.weights to random",
    )


def tokenizer_files(folder: Path) -> list[Path]:
    """The files of a folder that a tokenizer may be read from."""
    return sorted(path for path in folder.glob("*") if path.suffix in _TOKENIZER_SUFFIXES)
