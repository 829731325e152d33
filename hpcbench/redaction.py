"""Masking recognised credentials in the user's own terminal, where all else must stay readable.

No document relies on this: see `spec/disclosure.py`. Mask a value before it is joined, wrapped or
cut short: afterwards its end cannot be found.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

REDACTED = "REDACTED"

_SECRET_WORDS = {
    "password", "passwd", "pass", "pwd", "passphrase", "secret", "credential", "credentials",
    "apikey", "authorization", "auth", "cookie", "jwt", "pat", "signature", "sig", "dsn", "webhook",
    "pw",
}  # fmt: skip
_SECRET_ENDINGS = ("password", "passwd", "secret", "apikey", "authtoken", "accesstoken", "hftoken")
_SECRET_KEY_KINDS = {"api", "access", "secret", "private", "license", "account", "auth", "wandb"}
_NOT_SECRET_AFTER = {
    "per", "pad", "eos", "bos", "mask", "unk", "sep", "cls", "start", "end", "stop", "special",
    "image", "forward", "backward", "single",
}  # fmt: skip
"""Before `token` or `pass`, these make it a word of machine learning."""
_LONG_KEY = 20
"""A `key` of no known kind, such as `--label-key`, is a credential from this length up."""
_SHORTEST = 6
"""A shorter value is not masked where it stands alone, since it may be any word or number."""

_SWITCH = re.compile(r"|[01]|true|false|yes|no|none|null", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d{0,7}\.?\d{1,7}(e-?\d+)?")
_REFERENCE = re.compile(r"""["]?\$(\w+|\{\w+\}|\((cat |<)[^()]*\)|\(date[^()]*\))["]?|\{\w+\}""")

_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)|\\.|[^\s;])+""", re.DOTALL)
_AFTER_COLON = re.compile(r""""(?:\\.|[^"\\\n])*"|'[^'\n]*'|[^\n,}\]"']+""")
_WHOLE_REST = re.compile(r".+", re.DOTALL)
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,100})(?P<sign>\\?["']?(?: ?= ?|: *(?!/))| +(?!--))"""
)
_LOGIN = re.compile(
    r"(\blogin (?:--\w+ )*(?=[\w-]{20})(?!-)|\blogin [^\n;|&]{0,200}?(?<= )-p +|_access_key +"
    r"|\becho +(?=\S+ *\|[^\n;]{0,200}\blogin\b))(?![\"]?\$)(\S+)"
)
_RECOGNISED = re.compile(
    "|".join(
        [
            r"(?<=://)[^\s/]{1,1000}(?=@)",  # a URL's user and password
            r"(?<=\bBearer )[\w.~+/=-]{6,}",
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
    """A copy of a JSON value without its credentials. `key` is its dotted key in the spec."""
    return _redact(value, key, [])


def redact_text(text: str, settings: Mapping[str, Any] | None = None) -> str:
    """Text without what looks like a credential, or is one in `settings` or in the shell."""
    # The shell's PWD is no password.
    shell = {
        value for name, value in os.environ.items() if name != "PWD" and is_secret(name, value)
    }
    known = shell | {secret for _, secret in credentials(settings or {})}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, REDACTED)
    return _scrub(text, [])


def credentials(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted key and the text of each credential in these settings."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from credentials(value, f"{prefix}{name}.")
        else:
            found: list[str] = []
            _redact(_with_vars(value, values.get("vars")), f"{prefix}{name}", found)
            yield from ((f"{prefix}{name}", secret.strip("'\" ")) for secret in found)


def _with_vars(value: Any, variables: Any) -> Any:
    """Arguments with their placeholders filled, since `--token {a}` makes `a` a credential."""
    if not (isinstance(value, list) and isinstance(variables, Mapping)):
        return value
    by_placeholder = {f"{{{name}}}": text for name, text in variables.items()}
    return [by_placeholder.get(str(word), word) for word in value]


def _redact(value: Any, key: str, found: list[str]) -> Any:
    """Adds the credentials to `found`."""
    if isinstance(value, Mapping):
        return {name: _redact(inner, f"{key}.{name}", found) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        flags = [word if re.fullmatch(r"--?[\w.-]+", str(word)) else key for word in value]
        return [
            _redact(word, key if str(word).startswith("--") else flag, found)
            for flag, word in zip([key, *flags], value, strict=False)
        ]
    name = key.rpartition(".")[2]
    if is_secret(name, text := str(value)):
        found.append(text)
        return REDACTED
    if not isinstance(value, str):
        return value
    return _scrub(text, found, one_word=name != "setup")


@lru_cache(maxsize=4096)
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
    text = _LOGIN.sub(lambda match: match[1] + hide(match[2]), "".join([*parts, text[end:]]))
    return _RECOGNISED.sub(lambda match: hide(match[0]), text)
