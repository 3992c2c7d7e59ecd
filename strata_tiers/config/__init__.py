"""The cache's settings. docs/configuration.md describes each."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..layout import is_count
from . import files, flags, limits
from .prompt_rules import checked_rules
from .sizes import parse_rate, parse_size
from .urls import checked_url, is_url

_CHOICES = {
    "disk_io": ("auto", "mapped", "direct"),
    "save": ("park", "idle", "shutdown"),
    "eviction": ("lru", "adaptive"),
}
_LEAST_COUNTS = {"checkpoints": 1, "checkpoint_every": 0, "min_tokens": 0, "resident_tokens": 0, "remote_min_tokens": 0}
_OPTIONAL = (
    "directory", "trace", "resident_tokens", "pinned_ram", "engine_close_s", "daily_writes", "remote",
    "remote_bandwidth",
)  # fmt: skip
_MOST_SECONDS = 1e6


@dataclass(frozen=True)
class Config:
    """Sizes are bytes, text with a unit, or "auto". Without a directory, nothing is written to disk."""

    directory: str | os.PathLike[str] | None = None
    _: KW_ONLY
    vram: int | str = "auto"
    ram: int | str = "auto"
    disk: int | str = "auto"
    block: int | str = 2 << 20
    disk_io: str = "auto"
    ram_min_free: int | str = 2560 << 20
    pinned_ram: int | str | None = None
    resident_tokens: int | None = None
    checkpoints: int = 6
    checkpoint_every: int = 16384
    min_tokens: int = 0
    eviction: str = "lru"
    save: str = "park"
    warm: bool = True
    identity_text: str = ""
    engine_close_s: float | None = None
    io_timeout_s: float = 30.0
    daily_writes: int | str | None = None
    titles: bool = True
    trace: str | os.PathLike[str] | None = None
    remote: str | None = None
    remote_bandwidth: int | str | None = None
    remote_min_tokens: int = 256
    remote_timeout_s: float = 30.0
    prompt_rules: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for item in fields(self):
            object.__setattr__(self, item.name, _checked(item.name, getattr(self, item.name)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read our own TOML or JSON, or an engine's JSON that has the cache's flags in `args`."""
        try:
            return cls(**files.read_settings(Path(path).expanduser(), [item.name for item in fields(cls)]))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Add the engine flags to a parser. `from_arguments` reads its result."""
        flags.add_arguments(parser)

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace, **settings: Any) -> Config:
        """The config that parsed flags describe, with `settings` for what they leave open."""
        return cls(**flags.to_settings(flags.from_namespace(arguments), defaults=settings))


def _checked(name: str, value: Any) -> Any:
    if value is None and name in _OPTIONAL:
        return None
    if name == "remote":
        return checked_url(value)
    if name == "prompt_rules":
        return checked_rules(value)
    if name == "remote_bandwidth":
        return parse_rate(value, name)
    if name == "directory" and isinstance(value, str) and is_url(value):
        raise ConfigError("directory must be a local path: a bucket's URL goes in remote")
    if name in ("directory", "trace"):
        if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
            raise ConfigError(f"{name} must be a path or None, not {value!r}")
        return Path(os.path.expanduser(value))
    if name in ("vram", "ram", "disk") and isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if name in ("vram", "ram", "disk", "ram_min_free", "pinned_ram", "daily_writes"):
        return parse_size(value, name)
    if name == "block":
        size = parse_size(value, name)
        if size % 4096 or not 0 < size <= limits.MAX_BLOCK_BYTES:
            raise ConfigError(f"block must be a multiple of 4KiB up to 1GiB, and {value!r} is {size} bytes")
        return size
    if name in _CHOICES:
        if not isinstance(value, str) or value.strip().lower() not in _CHOICES[name]:
            raise ConfigError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
        return value.strip().lower()
    if name in _LEAST_COUNTS:
        if not is_count(value, _LEAST_COUNTS[name]):
            raise ConfigError(f"{name} must be a whole number, at least {_LEAST_COUNTS[name]}, not {value!r}")
        return int(value)
    if name.endswith("_s"):
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not 0 <= value <= _MOST_SECONDS or (name.endswith("timeout_s") and not value):
            raise ConfigError(f"{name} must be a positive number of seconds, up to {_MOST_SECONDS:g}, not {value!r}")
        return float(value)
    if not isinstance(value, str if name == "identity_text" else bool):
        raise ConfigError(f"{name} must be {'text' if name == 'identity_text' else 'true or false'}, not {value!r}")
    return value
