"""What a document may show of the user's settings: only what is known to be harmless.

Numbers, choices and names, such as a model's or a partition's, are shown. In free text, such as
arguments and variables, a word is shown only if it has one of the forms below.
"""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from hpcbench.findings import Finding
from hpcbench.redaction import REDACTED, is_secret, redact_text

WORD_LISTS = re.compile(r"(^|\.)(command|args|launcher|srun_args|torchrun_args)$")
FREE_VALUES = re.compile(r"(?:^|\.)(env|options|vars|config)\.(.+)")
SHELL_LINES = re.compile(r"(^|\.)setup$")

_NUMBER = r"[-+]?\d{0,12}\.?\d{1,12}(?:[eE][-+]?\d{1,3}|[kKMGB]|[KMG]i?B)?"
_PLACEHOLDER = r"\{\w{1,40}\}|\$[A-Z_]{1,40}|\$\{[A-Z_]{1,40}\}"
_VOCABULARY = (
    "true|false|yes|no|on|off|none|null|auto|all|cpu|gpu|cuda|nccl|gloo|ddp|fsdp|hsdp|adamw?|sgd"
    r"|(?:fp|bf|tf|int|b?float)\d\d?|eager|sdpa|flash|python[\d.]{0,4}|torchrun|accelerate|launch"
    "|deepspeed|srun|mpirun|numactl|env|bash|sh"
)
_KNOWN = re.compile(rf"|{_NUMBER}(?:[, x:]{_NUMBER})*|{_PLACEHOLDER}|(?i:{_VOCABULARY})")
# A word as people write them, such as `gpt2`, `Llama`, `INFO` or `8B`. A key changes more often
# between cases and digits.
_SYLLABLE = re.compile(r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,12})?(?:\d{1,8}[A-Za-z]?)?")
_PATH = re.compile(
    r"(?:\.{0,2}|~|\$\w+|\{\w+\})/.*|.*\.(?:py|sh|ya?ml|toml|jsonl?|txt|csv|parquet|bin|pt|sif)"
)
# `-pVALUE` is how several clients take a password.
_FLAG = re.compile(r"--[\w.-]*|-p|-(?!p)[A-Za-z]{1,8}")
_TUNING_VARIABLE = re.compile(
    r"(NCCL|RCCL|GLOO|TORCH\w*|PYTORCH|TRITON|CUDA|CUBLAS|CUDNN|NVTE|HIP|ROCR|ROCM|HSA|MIOPEN|OMP"
    r"|MKL|KMP|OPENBLAS|MALLOC|FI|UCX|CXI|MPICH|OMPI|LC)_\w+|LANG|WANDB_MODE"
)
_LABEL_LENGTH = 48
_RESOURCE_LINE = re.compile(
    r"#SBATCH --(?:nodes|ntasks[\w-]*|cpus-per-\w+|gpus[\w-]*|gres|mem(?:-per-\w+)?|time"
    r"|partition|qos|constraint|exclusive|hint|threads-per-core)(?:=(.*))?"
)
_WITHOUT_QUOTATION = {"late-error": "a rank failed after the timed window"}
"""What to say in place of the findings whose message quotes the user's program."""


def shown(value: Any, key: str = "", *, as_label: bool = False) -> Any:
    """A copy of a JSON value for a document. `key` is its dotted key in the spec.

    A value that the user varies is a label, and may also be a few plain words.
    """
    if isinstance(value, Mapping):
        as_label = as_label or key.rpartition(".")[2] in ("vary", "tune")
        return {
            name: shown(inner, f"{key}.{name}", as_label=as_label) for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        if WORD_LISTS.search(key) and all(isinstance(word, str) for word in value):
            return list(_shown_words(tuple(value), as_label))
        return [shown(inner, key, as_label=as_label) for inner in value]
    if isinstance(value, str):
        return _shown_text(value, key, as_label)
    return REDACTED if is_secret(key.rpartition(".")[2], str(value)) else value


def shown_finding(finding: Finding, settings: Mapping[str, Any]) -> Finding:
    """A run's finding in hpcbench's own words alone."""
    message = redact_text(_WITHOUT_QUOTATION.get(finding.check, finding.message), settings)
    return replace(finding, message=message, remedy=redact_text(finding.remedy, settings))


def shown_batch_script(script: str) -> str:
    """The resources that a batch script asks for. Its other lines may hold anything."""
    lines = ["#!/bin/bash"]
    for line in script.splitlines():
        if line.strip() and not line.startswith("#"):
            break  # sbatch reads no further, and the user's set-up lines follow
        resource = _RESOURCE_LINE.fullmatch(line)
        if resource and all(map(_is_plain, re.split(r"[&|*'\[\]]", resource[1] or ""))):
            lines.append(line)
    return "\n".join([*lines, "# The other options, the set-up and the command are left out.", ""])


@lru_cache(maxsize=4096)
def _shown_text(text: str, key: str, as_label: bool) -> str:
    free = FREE_VALUES.search(key)
    if free:
        section, name = free.groups()
        if section == "env":
            as_label = bool(_TUNING_VARIABLE.fullmatch(name))
        if section == "vars" and text.startswith("--"):
            return " ".join(_shown_words(tuple(text.split(" ")), as_label))
        return _shown_value(name, text, as_label or section == "config")
    if SHELL_LINES.search(key):
        return REDACTED
    if WORD_LISTS.search(key):
        try:
            return shlex.join(_shown_words(tuple(shlex.split(text)), as_label))
        except ValueError:
            return REDACTED
    if text.startswith("{"):  # A whole section that was varied.
        with suppress(ValueError):
            return json.dumps(shown(json.loads(text), key, as_label=as_label), ensure_ascii=False)
    return _host_only(text) or redact_text(text)


@lru_cache(maxsize=4096)
def _shown_words(words: tuple[str, ...], as_label: bool) -> tuple[str, ...]:
    """A command line with the names of its flags and settings, and their harmless values."""
    kept = []
    for before, word in zip(("", *words), words, strict=False):
        flag = before if _FLAG.fullmatch(before) else ""
        name, equals, value = word.partition("=")
        if flag and not word.startswith("--") and (flag == "-p" or is_secret(flag, word)):
            kept.append(word if re.fullmatch(_PLACEHOLDER, word) else REDACTED)
        elif _FLAG.fullmatch(word) and _is_plain(word):
            kept.append(word)
        elif equals and re.fullmatch(r"\+*[\w.-]+", name) and _is_plain(name):
            kept.append(f"{name}={_shown_value(name, value, as_label)}")
        else:
            kept.append(_shown_value("", word, as_label))
    return tuple(kept)


def _shown_value(name: str, value: str, as_label: bool) -> str:
    if is_secret(name, value):
        return REDACTED
    is_label = as_label and len(value) <= _LABEL_LENGTH
    if _KNOWN.fullmatch(value) or ((is_label or _PATH.fullmatch(value)) and _is_plain(value)):
        return value
    return _host_only(value) or REDACTED


def _host_only(text: str) -> str | None:
    """None if it is no URL. Any part of one but its host may grant access."""
    url = re.match(r"([a-z0-9]{1,10}://)(?:.*@)?([\w.-]*)", text, re.DOTALL)
    if not url:
        return None
    # A bucket's name stands where a host's would.
    host = url[2] if url[1].startswith("http") and _is_plain(url[2]) else ""
    return f"{url[1]}{host}/{REDACTED}" if host else f"{url[1]}{REDACTED}"


def _is_plain(text: str) -> bool:
    """Whether it is made of ordinary words, joined as in a name or a path."""
    parts = re.split(r"[-+_.,:/^~${}]", text)
    return all(_SYLLABLE.fullmatch(part) for part in parts) and redact_text(text) == text
