"""What upkeep needs of a place in which entries are stored: a cache directory, or a bucket."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..blocks.entry import Entry
from ..blocks.tree import PrefixTree
from ..tiers.record import Record

OnBytes = Callable[[int], object]  # Is told of each batch of bytes that is done, for a progress bar.


def no_progress(size_bytes: int) -> None:
    pass


class Place(Protocol):
    """Running engines may be using it all the while."""

    url: str | None  # None for a directory.

    def snapshot(self) -> PlaceSnapshot:
        """Read what it holds, and change nothing."""

    def apply(
        self, removal: Removal, *, wipe: bool = False, dry_run: bool = False, progress: OnBytes = no_progress
    ) -> Removed:
        """Remove, and give the space back. With `wipe`, nothing of what was removed stays readable."""


class PlaceSnapshot(Protocol):
    """What a place held at one moment."""

    tree: PrefixTree
    format_version: int
    broken_rows: int  # Rows of the catalog, or objects of the index, that make no sense. Any removal clears them.
    counters: Counter[str] | None  # Those of tiers/history.py. A bucket has none.

    def totals(self) -> dict[str, int]:
        """The numbers that only this kind of place has, by their names in `stats`."""

    def damaged(self, progress: OnBytes = no_progress) -> list[bytes]:
        """Read every entry, and return the keys of those that are wrong or missing."""


class Removal(Protocol):
    """Chooses what goes, by taking it out of a tree. The place then deletes what the tree no longer has."""

    def remove_from(self, stored: StoredTree) -> None: ...


@dataclass(frozen=True)
class EntryContent:
    record: Record
    payload: memoryview


@dataclass(frozen=True)
class StoredTree:
    """A place's tree, with the two questions about it that only the place can answer."""

    tree: PrefixTree
    fits_in: Callable[[int], bool]  # Whether the tree, as it is now, can be stored in so many bytes.
    read: Callable[[Entry], EntryContent | None]  # None if the entry is damaged, or cannot be read now.


@dataclass(frozen=True)
class Removed:
    entries: int
    bytes: int
    in_use: int  # Entries that stay, because an engine is using them.
    directory_bytes: int  # What the place takes afterwards.
