"""What the public calls report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

# Why a match is no longer than it is. docs/api.md explains each.
Reason = Literal["complete", "end", "diverged", "media", "no_state", "miss", "damaged", "timeout"]


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What some calls cost. Add them up to get a request's or an engine's total."""

    tokens_restored: int = 0
    vram_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0
    remote_bytes: int = 0
    written_bytes: int = 0
    pcie_bytes: int = 0
    restore_s: float = 0.0
    commit_s: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(**{item.name: getattr(self, item.name) + getattr(other, item.name) for item in fields(self)})


@dataclass(frozen=True, kw_only=True)
class Matched:
    """What a restore would report, if every block is intact."""

    tokens: int
    matched: int
    reason: Reason
    missing: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Restored:
    """The first `tokens` rows are filled. The prompt agreed with a stored conversation for `matched` tokens."""

    tokens: int
    matched: int
    reason: Reason
    missing: Mapping[str, int]
    usage: Usage
    _chain: object = field(repr=False, compare=False)
    _wait_for: Callable[[Sequence[str]], None] = field(repr=False, compare=False)

    def wait_for(self, *parts: str) -> None:
        """After `restore(by_layer=True)`, make the current stream wait for these parts, or with no names for all.

        The host does not wait. After any other restore there is nothing to wait for.
        """
        self._wait_for(parts)


@dataclass(frozen=True, kw_only=True)
class Parked:
    """The first `tokens` tokens can be restored."""

    tokens: int
    usage: Usage
    _chain: object = field(repr=False, compare=False)
    _wait: Callable[[bool], None] = field(repr=False, compare=False)

    def wait(self, *, remote: bool = False) -> None:
        """Return once this would survive a power cut. With `remote`, once other machines can restore it too.

        Raises StorageError if the disk, or the bucket, cannot take it.
        """
        self._wait(remote)


@dataclass(frozen=True, kw_only=True)
class TierStats:
    """One tier. Hits and evictions count blocks; refusals count events, by reason."""

    capacity_bytes: int = 0
    used_bytes: int = 0
    hits: int = 0
    evictions: int = 0
    refusals: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The tiers now, and this cache's work since it was opened."""

    vram: TierStats
    ram: TierStats
    disk: TierStats
    unsaved_bytes: int
    disk_written_bytes: int
    usage: Usage
    remote: TierStats = field(default_factory=TierStats)
    unsent_parks: int = 0
    remote_written_bytes: int = 0
    remote_requests: int = 0


@dataclass(frozen=True, kw_only=True)
class Closed:
    """What `close` could not make durable, and what it could not upload."""

    unsaved_conversations: int = 0
    unsaved_bytes: int = 0
    unsent_conversations: int = 0
    unsent_bytes: int = 0
