"""Checks the value of each of `Config`'s settings, and brings it into one form, such as bytes for any size."""

from __future__ import annotations

import os
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..layout import is_count
from . import limits
from .prompt_rules import checked_rules
from .sizes import parse_rate, parse_size
from .urls import checked_url, is_url

_MAY_BE_NONE = (
    "directory",
    "trace",
    "resident_tokens",
    "pinned_ram",
    "engine_close_s",
    "daily_writes",
    "remote",
    "remote_bandwidth",
)
_CHOICES = {
    "disk_io": ("auto", "mapped", "direct"),
    "save": ("park", "idle", "shutdown"),
    "eviction": ("lru", "adaptive"),
}
_LEAST_COUNTS = {"checkpoints": 1, "checkpoint_every": 0, "min_tokens": 0, "resident_tokens": 0, "remote_min_tokens": 0}
_MOST_SECONDS = 1e6
_PAGE_BYTES = 4096

_Check = Callable[[Any, str], Any]  # It takes a value and the name of its setting, and returns the value to keep.


def checked_setting(name: str, value: Any) -> Any:
    """The value that a config keeps for this setting. Raises ConfigError if it is not a valid one."""
    if value is None and name in _MAY_BE_NONE:
        return None
    check: _Check = _CHECKS.get(name, _switch)  # A subclass of Config may have fields of its own.
    return check(value, name)


def _path(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ConfigError(f"{name} must be a path or None, not {value!r}")
    return Path(os.path.expanduser(value))


def _directory(value: Any, name: str) -> Path:
    if isinstance(value, str) and is_url(value):
        raise ConfigError("directory must be a local path: a bucket's URL goes in remote")
    return _path(value, name)


def _size_or_auto(value: Any, name: str) -> int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_size(value, name)


def _block_size(value: Any, name: str) -> int:
    size = parse_size(value, name)
    if size % _PAGE_BYTES != 0 or not 0 < size <= limits.MAX_BLOCK_BYTES:
        raise ConfigError(f"block must be a multiple of 4KiB up to 1GiB, and {value!r} is {size} bytes")
    return size


def _choice(value: Any, name: str) -> str:
    if not isinstance(value, str) or value.strip().lower() not in _CHOICES[name]:
        raise ConfigError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
    return value.strip().lower()


def _count(value: Any, name: str) -> int:
    if not is_count(value, _LEAST_COUNTS[name]):
        raise ConfigError(f"{name} must be a whole number, at least {_LEAST_COUNTS[name]}, not {value!r}")
    return int(value)


def _seconds(value: Any, name: str) -> float:
    """A timeout must be above 0. Another duration may be 0."""
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    is_in_range = is_number and 0 <= value <= _MOST_SECONDS
    if not is_in_range or (name.endswith("timeout_s") and value == 0):
        raise ConfigError(f"{name} must be a positive number of seconds, up to {_MOST_SECONDS:g}, not {value!r}")
    return float(value)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be text, not {value!r}")
    return value


def _switch(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}")
    return value


_CHECKS: dict[str, _Check] = {
    "directory": _directory,
    "vram": _size_or_auto,
    "ram": _size_or_auto,
    "disk": _size_or_auto,
    "block": _block_size,
    "disk_io": _choice,
    "ram_min_free": parse_size,
    "pinned_ram": parse_size,
    "resident_tokens": _count,
    "checkpoints": _count,
    "checkpoint_every": _count,
    "min_tokens": _count,
    "eviction": _choice,
    "save": _choice,
    "warm": _switch,
    "identity_text": _text,
    "engine_close_s": _seconds,
    "io_timeout_s": _seconds,
    "daily_writes": parse_size,
    "titles": _switch,
    "trace": _path,
    "remote": lambda value, name: checked_url(value),
    "remote_bandwidth": parse_rate,
    "remote_min_tokens": _count,
    "remote_timeout_s": _seconds,
    "prompt_rules": lambda value, name: checked_rules(value),
}
