"""Sizes, as people type them."""

from __future__ import annotations

import re
from decimal import Decimal
from numbers import Real

import humanfriendly

from ..errors import ConfigError
from . import limits

# humanfriendly alone would read "8 goats" as gigabytes.
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgt])(i?b?)|b|bytes?)?", re.IGNORECASE | re.ASCII)


def parse_size(value: object, name: str) -> int:
    """Bytes from a number or from text. GB is 10^9; GiB, Gi and a bare G are 2^30."""
    size: Decimal | None = None
    if isinstance(value, Real) and not isinstance(value, bool):
        size = Decimal(int(value)) if 0 <= value < float("inf") and value == int(value) else None  # type: ignore[call-overload,operator]
    elif isinstance(value, str) and (match := _SIZE.fullmatch(" ".join(value.replace("_", "").split()))):
        number, prefix, suffix = match.groups()
        if prefix or Decimal(number) % 1 == 0:
            size = Decimal(number) * (humanfriendly.parse_size(f"1{prefix}b", suffix.lower() != "b") if prefix else 1)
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
    if not (rate := parse_size(size, name)):
        raise ConfigError(f"{name} cannot be 0: leave it out for no limit")
    return rate


def format_size(size: float) -> str:
    return humanfriendly.format_size(int(size), binary=True)
