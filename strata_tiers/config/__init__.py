"""The cache's settings. docs/configuration.md describes each."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from . import files, flags
from .checks import checked_setting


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
            object.__setattr__(self, item.name, checked_setting(item.name, getattr(self, item.name)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Config:
        """Read our own TOML or JSON, or an engine's JSON that has the cache's flags in `args`."""
        known = [item.name for item in fields(cls)]
        try:
            return cls(**files.read_settings(Path(path).expanduser(), known))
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
