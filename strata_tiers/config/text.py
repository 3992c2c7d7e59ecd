"""Text from people's files, and for their terminals."""

from __future__ import annotations

import time

import charset_normalizer
import humanfriendly

# Left to choose among all code pages, charset_normalizer mistakes short Western texts for other scripts.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_JOINERS = "\u200c\u200d"  # Persian words and many emoji are spelt with these two. They move nothing.
NOT_TEXT = "is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: save it as UTF-8"


def decode(data: bytes) -> str | None:
    """The text, with \\n for each line ending. None if it is in none of the known encodings."""
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    if match is None:
        return None
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def ago(at: float) -> str:
    """A Unix time in words, such as "3 hours ago"."""
    seconds = round(time.time() - at)
    return f"{humanfriendly.format_timespan(seconds, max_units=1)} ago" if seconds > 0 else "now"


def printable(text: str) -> str:
    """The text with escapes for what could move a terminal's cursor or, if bidirectional, reorder a line."""
    return "".join(each if each.isprintable() or each in _JOINERS else _escaped(each) for each in text)


def _escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()
