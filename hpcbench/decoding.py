"""Turning the bytes of a user's file into text."""

import logging
from typing import NamedTuple

_CODECS = {
    "utf-8": "utf-8-sig",
    "utf-16le": "utf-16",
    "utf-16be": "utf-16",
    "windows-1252": "cp1252",
}
"""The encodings that are accepted, each with the codec that also skips its byte-order mark."""

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns of every empty file.


class Decoded(NamedTuple):
    text: str
    codec: str
    """The one to open the same file with."""


def decode(data: bytes) -> Decoded:
    """Raises `ValueError` if the bytes are not text."""
    from bs4 import UnicodeDammit  # slow to import, and most commands read no such file

    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, codec = found.unicode_markup or "", _CODECS.get(found.original_encoding or "")
    if codec is None or "\0" in text:
        raise ValueError(
            "not a text file in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; "
            "save it as UTF-8"
        )
    return Decoded(text, codec)
