"""Errors meant for the user: each names the thing, the cause and the way out."""

from __future__ import annotations

TYPE_CHECKING = False  # every Python of a job imports this
if TYPE_CHECKING:
    from collections.abc import Iterable


class HpcbenchError(Exception):
    """An operation failed. The command line prints the message and exits with `exit_status`."""

    exit_status = 1


class InputError(HpcbenchError):
    """A file, flag or value cannot be used as given."""

    exit_status = 2


class SettingError(InputError):
    """A spec key holds a value that cannot work. `Spec.locating` adds the file and line."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}")
        self.key = key
        self.reason = reason


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, or else a few of them."""
    from difflib import get_close_matches

    choices = list(valid)
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]}?"
    return f"use one of {', '.join(choices[:40])}{', ...' if len(choices) > 40 else ''}"
