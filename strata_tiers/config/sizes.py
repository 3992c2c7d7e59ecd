"""Sizes, as people type them."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from numbers import Real
from typing import Any

import humanfriendly

from ..errors import ConfigError
from . import limits

# humanfriendly alone would read "8 goats" as gigabytes.
_SIZE = re.compile(
    r"""(?P<number> \d{1,30} (\.\d{0,30})? | \.\d{1,30} )
    \s*
    ( (?P<prefix>[kmgt]) (?P<suffix>i?b?) | b | bytes? )?""",
    re.IGNORECASE | re.ASCII | re.VERBOSE,
)


def _size_of_number(number: Any) -> Decimal | None:
    if 0 <= number < math.inf and number == int(number):
        return Decimal(int(number))
    return None


def _size_of_text(text: str) -> Decimal | None:
    match = _SIZE.fullmatch(" ".join(text.replace("_", "").split()))
    if not match:
        return None
    number = Decimal(match["number"])
    if match["prefix"]:
        is_binary = match["suffix"].lower() != "b"
        return number * humanfriendly.parse_size(f"1{match['prefix']}b", binary=is_binary)
    return number if number % 1 == 0 else None  # Without a unit, a fraction is surely a mistake.


def parse_size(value: object, name: str) -> int:
    """Bytes from a number or from text. GB is 10^9; GiB, Gi and a bare G are 2^30. `name` is for messages."""
    size: Decimal | None = None
    if isinstance(value, Real) and not isinstance(value, bool):
        size = _size_of_number(value)
    elif isinstance(value, str):
        size = _size_of_text(value)
    if size is None:
        hint = " (a comma is ambiguous: use a decimal point)" if isinstance(value, str) and "," in value else ""
        raise ConfigError(f'{name}: {value!r:.80} is not a size; give whole bytes, or a unit as in "8GiB"{hint}')
    if size > limits.MAX_TIER_BYTES:
        raise ConfigError(f"{name}: {value!r:.80} is past the limit of {format_size(limits.MAX_TIER_BYTES)}")
    return int(size)


def parse_rate(value: object, name: str) -> int:
    """Bytes a second. Links are sold in bits, and reading "100Mb/s" as bytes would allow eight times as much."""
    size = value.strip().removesuffix("/s") if isinstance(value, str) else value
    if isinstance(size, str) and re.search(r"b(its?|ps)?$", size):
        raise ConfigError(f'{name}: {value!r:.80} looks like bits; give bytes a second, as in "10MB/s"')
    rate = parse_size(size, name)
    if rate == 0:
        raise ConfigError(f"{name} cannot be 0: leave it out for no limit")
    return rate


def format_size(size: float) -> str:
    return humanfriendly.format_size(int(size), binary=True)
