"""An entry: an immutable run of bytes in one or more blocks, with an optional parent."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from ..tiers.catalog import PLACE, ROW_OVERHEAD_BYTES, Record
from ..tiers.ram import memory_at

# An entry that is of no use unless something follows it. As a leaf, it is evicted first.
PARTIAL = 1
# Exempt from thinning.
KEPT = 2
# Unlikely to be asked for again. Evicted first, unless it is.
SPARE = 4
# A caller has work left to do on the park that ends here, and wants to find it again after a restart.
BOOKMARK = 8


class State(enum.Enum):
    """docs/architecture.md draws the transitions."""

    PRIVATE = "being filled, or a live sequence's own"
    DIRTY = "cached, and only in RAM"
    SAVED = "cached, and on disk"
    REMOVED = "evicted, dropped or replaced"
    LOST = "removed by a fault"


PRIVATE, DIRTY, SAVED, REMOVED, LOST = State
CACHED = (DIRTY, SAVED)


def blocks_for(size: int, block_bytes: int) -> int:
    return -(-size // block_bytes)


def row_bytes_for(blocks: int, text_bytes: int) -> int:
    return ROW_OVERHEAD_BYTES + text_bytes + blocks * PLACE.size


class Entry:
    """Its maker fills and names it while it is private. From then on only this layer changes it.

    A lease keeps it from eviction, and readable even if it is removed. A pin keeps its blocks in RAM.
    """

    __slots__ = (
        "__weakref__", "block_bytes", "blocks", "borrowed", "child_index", "children", "cohort", "description",
        "digest", "flags", "key", "kind", "leases", "media_hashes", "parent", "parked_at", "pins", "position", "ram",
        "rank", "record", "size", "state", "successor", "token_ids", "used_at", "verified",
    )  # fmt: skip

    def __init__(self, size: int, block_bytes: int) -> None:
        self.size, self.block_bytes, self.blocks = size, block_bytes, blocks_for(size, block_bytes)
        self.state = PRIVATE
        self.key = self.token_ids = self.media_hashes = self.digest = self.description = b""
        self.kind = self.position = self.flags = self.cohort = self.parked_at = self.used_at = 0
        self.parent: Entry | None = None
        self.children: dict[Entry, None] = {}
        self.child_index: Any = None  # The caller's. The tree adds each child that changes to its set `stale`.
        self.successor: Entry | None = None  # What replaces it, or will.
        self.record: Record | None = None  # Its copy on disk.
        self.ram: list[int] | None = None  # The addresses of its copy in RAM.
        self.rank: tuple[int, int, int, int, Entry] | None = None  # The policy's, while it is evictable.
        self.leases = self.pins = 0
        self.borrowed = False  # Its RAM is the engine's, lent until it is written.
        self.verified = False  # This process has read or written its copy on disk.

    @classmethod
    def from_record(cls, record: Record, block_bytes: int) -> Entry:
        entry = cls(record.size, block_bytes)
        entry.key, entry.kind, entry.position, entry.digest = record.key, record.kind, record.position, record.digest
        entry.token_ids, entry.media_hashes = record.token_ids, record.media_hashes
        entry.flags, entry.cohort, entry.description = record.flags, record.cohort, record.description
        entry.parked_at, entry.used_at, entry.record = record.parked_at, record.used_at, record
        return entry

    def to_record(self, places: bytes, sequence: int = 0) -> Record:
        return Record(
            sequence, self.key, self.parent.key if self.parent else b"", self.kind, self.position, self.token_ids,
            self.media_hashes, self.digest, self.size, places, self.flags, self.cohort, self.parked_at, self.used_at,
            self.description,
        )  # fmt: skip

    @property
    def row_bytes(self) -> int:
        return row_bytes_for(self.blocks, len(self.token_ids) + len(self.media_hashes) + len(self.description))

    def lineage(self) -> Iterator[Entry]:
        """Itself, then each ancestor."""
        entry: Entry | None = self
        while entry:
            yield entry
            entry = entry.parent

    def replacement(self) -> Entry | None:
        """The cached entry at the end of its line of successors."""
        found, link = None, self.successor
        while link:
            found, link = link if link.state in CACHED else found, link.successor
        return found

    def survivor(self) -> Entry | None:
        """What stands for it now: itself, its replacement, or what eviction or thinning has left of its path."""
        link: Entry | None = self
        while link and link.state is REMOVED:
            link = link.successor or link.parent
        return link

    def subtree(self) -> list[Entry]:
        """Itself and its descendants, parents first."""
        entries = [self]
        for entry in entries:
            entries.extend(entry.children)
        return entries

    # The rest works on its bytes in RAM, and needs it pinned.

    def slices(self, start: int, size: int) -> Iterator[tuple[int, int]]:
        assert self.ram is not None
        while size:
            block, offset = divmod(start, self.block_bytes)
            count = min(size, self.block_bytes - offset)
            yield self.ram[block] + offset, count
            start, size = start + count, size - count

    def digest_of(self, ranges: Iterable[tuple[int, int]]) -> bytes:
        digest = xxhash.xxh3_128()
        for start, size in ranges:
            for address, count in self.slices(start, size):
                digest.update(memory_at(address, count).data)
        return digest.digest()

    def copy_from(self, source: Entry, source_start: int, start: int, size: int) -> None:
        for address, count in source.slices(source_start, size):
            for to, part in self.slices(start, count):
                ctypes.memmove(to, address, part)
                address += part
            start += count

    def clear(self) -> None:
        for address, count in self.slices(0, self.size):
            ctypes.memset(address, 0, count)
