"""Text from people's files, and for their terminals."""

from __future__ import annotations

import time

import charset_normalizer
import humanfriendly

# Left to choose among every code page, it takes short Western texts for others.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
NOT_TEXT = "is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: save it as UTF-8"


def decode(data: bytes) -> str | None:
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    return None if match is None else str(match).replace("\r\n", "\n").replace("\r", "\n")


def ago(at: float) -> str:
    seconds = round(time.time() - at)
    return f"{humanfriendly.format_timespan(seconds, max_units=1)} ago" if seconds > 0 else "now"


def printable(text: str) -> str:
    """A control character could move a terminal's cursor, and a bidirectional one reorder a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
