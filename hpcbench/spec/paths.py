"""Makes a spec's paths absolute, so that a campaign works from any working directory."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcbench.errors import InputError, SettingError
from hpcbench.files import user_path
from hpcbench.nested import flatten

_COMMAND_LINES = ("workload.args", "workload.command", "slurm.launcher")
_FILE = r"\.(txt|jsonl?|csv|tsv|parquet|gz)$"
_PATH_PATTERNS = {
    **dict.fromkeys(("workload.script", "workload.writes", "cache", "slurm.shared_paths"), ""),
    "workload.sbatch": "",
    "workload.model": r"\.json$",
    "workload.tokenizer": r"\.json$",
    "workload.data": _FILE,
    "workload.data.source": _FILE,
    "measure.checkpoint": r"^(?!(?i:true|false|yes|no|on|off|0|1)$)",
    "slurm.site": r"/|\.ya?ml$",
    "slurm.python": r"/",
    "slurm.container.image": r"^[^:#]*\.(sif|simg|sqsh)$",
}
"""By key, the text that is a path even if no such file exists. Other text may be a name."""

_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)")
_LIKE_A_PATH = re.compile(r"(--[\w-]+=)?((?:~|\$\w+|\$\{\w+\})/.*)")


def resolve_paths(key: str, value: Any, base: Path) -> Any:
    """The value of a dotted key, with each path in it expanded and resolved against `base`."""
    if isinstance(value, dict):
        inner = flatten(value) if key == "grid.vary" else value
        return {k: resolve_paths(f"{key}.{k}".lstrip("."), v, base) for k, v in inner.items()}
    if key in _COMMAND_LINES and isinstance(value, str):
        with suppress(ValueError):  # validation reports an open quote
            value = shlex.split(value)
    if isinstance(value, list | tuple):
        if key in _COMMAND_LINES:
            return [_expand_argument(key, item) for item in value]
        return [resolve_paths(key, item, base) for item in value]
    if not isinstance(value, str | Path) or not str(value):
        return value
    return _resolve_text(key, str(value), base)


def _resolve_text(key: str, text: str, base: Path) -> str:
    plain_key = key.removeprefix("grid.vary.")
    if plain_key.startswith(("slurm.env.", "workload.vars.")) or plain_key in _COMMAND_LINES:
        return str(_expand_argument(key, text))
    if key == "slurm.container.mounts":
        host, colon, inside = _expand(key, text, base).partition(":")
        return f"{os.path.normpath(base / host)}{colon}{inside}"
    if plain_key not in _PATH_PATTERNS:
        return text
    if plain_key.startswith("workload.data") and text.lower() == "synthetic":
        return text.lower()
    text = _expand(key, text, base)
    is_path = bool(text.startswith(("./", "../")) or re.search(_PATH_PATTERNS[plain_key], text))
    # A folder that happens to be called `lumi` or `python` does not hide the name.
    if not is_path and plain_key not in ("slurm.site", "slurm.python"):
        is_path = os.path.exists(base / text)  # noqa: PTH110 - Path's raises for a long name
    return os.path.normpath(base / text) if is_path else text


def _expand_argument(key: str, word: Any) -> Any:
    """Expand `~/...` and `$NAME/...` in an argument or a variable's value, as no shell will."""
    match = _LIKE_A_PATH.fullmatch(word) if isinstance(word, str) else None
    return f"{match[1] or ''}{_expand(key, match[2])}" if match else word


def _expand(key: str, text: str, base: Path = Path()) -> str:
    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if value := os.environ.get(name):
            return value
        if match[2] and not name.isupper():  # more likely a `$` in a folder's name
            return match[0]
        later = "; to use a job's variable, export it in slurm.setup" if ".env." in key else ""
        raise SettingError(key, f"${name} is not set; set it, or write the path out{later}")

    text = _VARIABLE.sub(value_of, text)
    if not text.startswith("~"):
        return text
    # What follows the home folder stays as it was written: an argument may need its last slash.
    home, slash, rest = text.partition("/")
    try:
        user_path(text, base)
    except InputError as error:
        raise SettingError(key, str(error)) from None
    return f"{user_path(home, base)}{slash}{rest}"
