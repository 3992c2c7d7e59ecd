"""An entry: an immutable run of bytes in one or more blocks, with an optional parent.

It is the unit that the cache stores, finds and evicts. A conversation is a chain of entries (keys.py lists the kinds).
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from ..tiers.ram import memory_at
from ..tiers.record import PLACE, ROW_OVERHEAD_BYTES, Record

# An entry's flags. They are part of the on-disk format.

# It is of no use unless another entry follows it, as rows are with no state after them. As a leaf, it is evicted first.
PARTIAL = 1
# Thinning leaves it alone.
KEPT = 2
# It is unlikely to be asked for again, so it is evicted first. A hit clears the flag.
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

# An entry's place in the order of eviction: its queue, its last use, minus its position, a serial number, and itself.
# It is a plain tuple, because one is made whenever a leaf changes.
Rank = tuple[int, int, int, int, "Entry"]


def blocks_for(size: int, block_bytes: int) -> int:
    return (size + block_bytes - 1) // block_bytes


def row_bytes_for(blocks: int, text_bytes: int) -> int:
    """The size of an entry's row in the catalog. Its text is its token ids, media hashes and description."""
    return ROW_OVERHEAD_BYTES + text_bytes + blocks * PLACE.size


class Entry:
    """Its maker fills it and gives it its key while it is private. From then on only this layer changes it.

    A lease keeps it from eviction, and readable even if it is removed. A pin keeps its blocks in RAM.
    """

    __slots__ = (
        "__weakref__", "block_bytes", "blocks", "borrowed", "child_index", "children", "cohort", "description",
        "digest", "flags", "key", "kind", "leases", "media_hashes", "parent", "parked_at", "pins", "position", "ram",
        "rank", "record", "size", "state", "successor", "token_ids", "used_at", "verified",
    )  # fmt: skip

    def __init__(self, size: int, block_bytes: int) -> None:
        self.size = size
        self.block_bytes = block_bytes
        self.blocks = blocks_for(size, block_bytes)
        self.state = PRIVATE

        # What it is. docs/format.md says what each kind keeps in these fields.
        self.key = b""
        self.kind = 0
        self.position = 0  # The token at which it ends.
        self.token_ids = b""
        self.media_hashes = b""
        self.digest = b""  # Of its bytes.
        self.description = b""  # See descriptions.py.

        # Its place in the tree.
        self.parent: Entry | None = None
        self.children: dict[Entry, None] = {}  # An ordered set.
        # The caller may keep an index of the children here. The tree adds each child that changes to its set `stale`.
        self.child_index: Any = None
        self.successor: Entry | None = None  # The entry that has replaced it, or will.

        # Where its bytes are.
        self.record: Record | None = None  # Its row in the catalog, which says where its copy on disk is.
        self.verified = False  # Whether this process has read or written its copy on disk.
        self.ram: list[int] | None = None  # The address of each block of its copy in RAM.
        self.borrowed = False  # Whether that RAM is the engine's, lent until it is written.

        # What decides its eviction.
        self.flags = 0
        self.parked_at = 0  # The stamp of the latest park through it.
        self.used_at = 0
        self.cohort = 0  # See adaptive.py.
        self.rank: Rank | None = None  # Set while it is evictable.
        self.leases = 0
        self.pins = 0

    @classmethod
    def from_record(cls, record: Record, block_bytes: int) -> Entry:
        entry = cls(record.size, block_bytes)
        entry.record = record
        entry.take_fields_of(record)
        entry.description = record.description
        entry.parked_at = record.parked_at
        entry.used_at = record.used_at
        entry.cohort = record.cohort
        return entry

    def take_fields_of(self, record: Record) -> None:
        """Become the entry that a record describes, but with none of its title, its times or its place on disk."""
        self.key = record.key
        self.kind = record.kind
        self.position = record.position
        self.token_ids = record.token_ids
        self.media_hashes = record.media_hashes
        self.digest = record.digest
        self.flags = record.flags

    def to_record(self, places: bytes, sequence: int = 0) -> Record:
        return Record(
            sequence=sequence,
            key=self.key,
            parent=self.parent.key if self.parent else b"",
            kind=self.kind,
            position=self.position,
            token_ids=self.token_ids,
            media_hashes=self.media_hashes,
            digest=self.digest,
            size=self.size,
            places=places,
            flags=self.flags,
            cohort=self.cohort,
            parked_at=self.parked_at,
            used_at=self.used_at,
            description=self.description,
        )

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
        """The last of its successor, that one's successor and so on that is still cached."""
        found = None
        link = self.successor
        while link:
            if link.state in CACHED:
                found = link
            link = link.successor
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
        for entry in entries:  # The list grows as it is walked.
            entries.extend(entry.children)
        return entries

    # The rest works on its bytes in RAM, and needs it pinned.

    def slices(self, start: int, size: int) -> Iterator[tuple[int, int]]:
        """The address and size of each piece of a range of its bytes. Its blocks need not be adjacent."""
        assert self.ram is not None
        while size:
            block, offset = divmod(start, self.block_bytes)
            count = min(size, self.block_bytes - offset)
            yield self.ram[block] + offset, count
            start += count
            size -= count

    def digest_of(self, ranges: Iterable[tuple[int, int]]) -> bytes:
        """The digest of some of its bytes. A range is a start and a size."""
        digest = xxhash.xxh3_128()
        for start, size in ranges:
            for address, count in self.slices(start, size):
                digest.update(memory_at(address, count).data)
        return digest.digest()

    def copy_from(self, source: Entry, source_start: int, start: int, size: int) -> None:
        for address, count in source.slices(source_start, size):
            for target, piece_bytes in self.slices(start, count):
                ctypes.memmove(target, address, piece_bytes)
                address += piece_bytes
            start += count

    def clear(self) -> None:
        for address, count in self.slices(0, self.size):
            ctypes.memset(address, 0, count)
