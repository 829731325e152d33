"""Keeping credentials out of everything that is shown or exported.

Redact a value before it is joined, wrapped or cut short: afterwards its end cannot be found.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "REDACTED"

_SECRET_WORDS = {
    "password", "passwd", "pass", "pwd", "passphrase", "secret", "credential", "credentials",
    "apikey", "authorization", "auth", "cookie", "jwt", "pat", "signature", "sig", "dsn", "webhook",
}  # fmt: skip
_SECRET_ENDINGS = ("password", "passwd", "secret", "apikey", "authtoken", "accesstoken")
_SECRET_KEY_KINDS = {"api", "access", "secret", "private", "license", "account", "auth", "wandb"}
_NOT_SECRET_AFTER = {
    "per", "pad", "eos", "bos", "mask", "unk", "sep", "cls", "start", "end", "stop", "special",
    "image", "forward", "backward", "single",
}  # fmt: skip
"""Before `token` or `pass`, these make it a word of machine learning."""
_LONG_KEY = 20
"""A `key` of no known kind, such as `--label-key`, is a credential from this length up."""

_HARMLESS_VARIABLE = re.compile(
    r"(NCCL|RCCL|GLOO|TORCH\w*|PYTORCH|TRITON|CUDA|CUBLAS|CUDNN|NVTE|HIP|ROCR|ROCM|HSA|MIOPEN|OMP"
    r"|MKL|KMP|OPENBLAS|MALLOC|FI|UCX|CXI|MPICH|OMPI|SLURM|SRUN|SBATCH|SUBMITIT|LD|LC|HPCBENCH)_\w+"
    r"|PYTHON\w+|\w*(PATH|_HOME|_DIR|_CACHE|_OFFLINE)|TMPDIR|LANG|TOKENIZERS_PARALLELISM|WANDB_MODE"
)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|none|null", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d{0,7}\.?\d{1,7}(e-?\d+)?")
_REFERENCE = re.compile(r"""["]?\$(\w+|\{\w+\}|\((cat |<)[^()]*\)|\(date[^()]*\))["]?""")

_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)|\\.|[^\s;])+""", re.DOTALL)
_AFTER_COLON = re.compile(r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|[^\n,}\]"']+""")
_WHOLE_REST = re.compile(r".+", re.DOTALL)
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,100})(?P<sign>\\?["']?(?: ?= ?|: *(?!/))| +(?!--))"""
)
_ASSIGNED = re.compile(r"(?<![^\s;'\"(])(?P<name>[A-Z_][A-Z0-9_]{1,99}|(?<=export )\w{1,100})=")
_RECOGNISED = re.compile(
    "|".join(
        [
            r"(?<=://)[^\s/]{1,1000}(?=@)",  # a URL's user and password
            r"(?<=\bBearer )[\w.~+/=-]{6,}",
            r"(?<=\blogin )[A-Za-z0-9_-]{20,}",
            r"(?:(?<=\s-u )|(?<=--user[ =]))[^\s:]{1,100}:\S+",
            r"(?<=hooks\.slack\.com/)\S+",
            r"\b(?:hf|api_org|gh[pousr])_[A-Za-z0-9]{16,}",
            r"\b(?:github_pat_|wandb_v1_|glpat-|nvapi-|sk-|xox[a-z]-|AIza)[\w-]{16,}",
            r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
            r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
            r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?",
        ]
    )
)


def redact(value: Any, key: str = "") -> Any:
    """A copy of a JSON value without its credentials. `key` is its dotted key in the spec.

    An environment variable's value is shown only if the variable is known to be harmless.
    """
    return _redact(value, key, [], variables=True)


def redact_words(text: str, key: str) -> str:
    """`redact` for a list that `shlex.join` has made into text."""
    try:
        return shlex.join(redact(shlex.split(text), key))
    except ValueError:
        return str(redact(text, key))


def redact_text(text: str, settings: Mapping[str, Any] | None = None) -> str:
    """A message or log line, without what looks like a credential or is one in `settings`."""
    for secret in sorted({secret for _, secret in credentials(settings or {})}, key=len)[::-1]:
        if len(secret) > 3:
            text = text.replace(secret, REDACTED)
    return _scrub(text, [])


def redact_script(text: str, settings: Mapping[str, Any] | None = None) -> str:
    """`redact_text` for shell code, in which variables are shown only if they are harmless."""
    return redact_text(_hide_variables(text), settings)


def credentials(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted key and the text of each credential in these settings."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from credentials(value, f"{prefix}{name}.")
        else:
            found: list[str] = []
            _redact(value, f"{prefix}{name}", found, variables=False)
            yield from ((f"{prefix}{name}", secret.strip("'\" ")) for secret in found)


def _redact(value: Any, key: str, found: list[str], *, variables: bool) -> Any:
    """Adds the credentials to `found`. With `variables`, unknown variables are hidden too."""
    if isinstance(value, Mapping):
        return {
            name: _redact(inner, f"{key}.{name}", found, variables=variables)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        flags = [word if re.fullmatch(r"--?[\w.-]+", str(word)) else key for word in value]
        return [
            _redact(word, key if str(word).startswith("--") else flag, found, variables=variables)
            for flag, word in zip([key, *flags], value, strict=False)
        ]
    section, _, name = key.rpartition(".")
    if is_secret(name, text := str(value)):
        found.append(text)
        return REDACTED
    if variables and section.rpartition(".")[2] == "env" and not _is_harmless(name, text):
        return REDACTED
    if not isinstance(value, str):
        return value
    is_shell = name == "setup"
    return _scrub(_hide_variables(text) if variables else text, found, one_word=not is_shell)


def is_secret(name: str, value: str) -> bool:
    """Whether a setting's name, with its value, says that it is a credential."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    before, last = ["", "", *words][-2:]
    bare = value.strip("'\" ")
    if _SWITCH.fullmatch(bare) or _REFERENCE.fullmatch(value) or bare == REDACTED:
        return False
    if last == "key":
        return before in _SECRET_KEY_KINDS or (len(bare) >= _LONG_KEY and " " not in bare)
    if last in ("token", "pass"):
        return before not in _NOT_SECRET_AFTER and not (last == "token" and _NUMBER.fullmatch(bare))
    return last in _SECRET_WORDS or last.endswith(_SECRET_ENDINGS)


def _is_harmless(variable: str, value: str) -> bool:
    plain = _SWITCH.fullmatch(value.strip("'\"")) or _REFERENCE.fullmatch(value)
    return bool(plain or _HARMLESS_VARIABLE.fullmatch(variable))


def _scrub(text: str, found: list[str], *, one_word: bool = False) -> str:
    """Text without the credentials in it.

    If it is `one_word` of a command line, a value after its first `=` runs to its end.
    """

    def hide(secret: str) -> str:
        found.append(secret)
        return REDACTED

    parts, end = [], 0
    for named in _NAMED.finditer(text):
        name, sign = named["name"], named["sign"]
        is_setting = sign.strip() or name.startswith("--")
        if named.start() < end or not (is_setting and is_secret(name, "x" * _LONG_KEY)):
            continue
        extent = _AFTER_COLON if ":" in sign else _SHELL_WORD
        if one_word and not text[: named.start()].strip("+"):
            extent = _WHOLE_REST
        if (value := extent.match(text, named.end())) and is_secret(name, value[0]):
            parts += [text[end : value.start()], hide(value[0])]
            end = value.end()
    return _RECOGNISED.sub(lambda match: hide(match[0]), "".join([*parts, text[end:]]))


def _hide_variables(text: str) -> str:
    """Shell code without the values of variables that are not known to be harmless."""
    parts, end = [], 0
    for assigned in _ASSIGNED.finditer(text):
        value = _SHELL_WORD.match(text, assigned.end()) if assigned.start() >= end else None
        if value and not _is_harmless(assigned["name"], value[0]):
            parts += [text[end : value.start()], REDACTED]
            end = value.end()
    return "".join([*parts, text[end:]])
