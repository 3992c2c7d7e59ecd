"""The VRAM arena: one allocation on a device, cut into slots. They cache and stage blocks, or are lent out.

A slot holds only the byte ranges that its device asked for, at their offsets in the block.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import Generic, TypeVar

Range = tuple[int, int]
Use = TypeVar("Use")  # Whatever marks the end of a slot's last use.


class Slot(Generic[Use]):
    __slots__ = ("address", "last_use", "ranges", "tag")

    def __init__(self, address: int) -> None:
        self.address = address
        self.tag: Hashable = None
        self.ranges: Sequence[Range] = ()
        self.last_use: Use | None = None

    def covers(self, ranges: Sequence[Range]) -> bool:
        return all(any(low <= start and end <= high for low, high in self.ranges) for start, end in ranges)


class VramArena(Generic[Use]):
    """Its owner lets one thread use it at a time."""

    def __init__(self, address: int, blocks: int, block_bytes: int) -> None:
        self.blocks, self.block_bytes = blocks, block_bytes
        self._slots: list[Slot[Use]] = [Slot(address + index * block_bytes) for index in range(blocks)]
        self._by_age = OrderedDict.fromkeys(self._slots)  # Those that are not lent.
        self._by_tag: dict[Hashable, Slot[Use]] = {}
        self.hits = self.evictions = 0

    @property
    def cache_blocks(self) -> int:
        return len(self._by_age)

    @property
    def cached_blocks(self) -> int:
        return len(self._by_tag)

    @property
    def used_blocks(self) -> int:
        return self.cached_blocks + self.blocks - self.cache_blocks

    def find(self, wanted: Iterable[tuple[Hashable, Sequence[Range]]]) -> list[Slot[Use] | None]:
        """For each tag, the slot that has these ranges of its block."""
        by_tag = self._by_tag
        return [
            slot if tag in by_tag and ((slot := by_tag[tag]).ranges == ranges or slot.covers(ranges)) else None
            for tag, ranges in wanted
        ]

    def touch(self, slots: Iterable[Slot[Use]], use: Use) -> None:
        for slot in slots:
            slot.last_use = use
            self._by_age.move_to_end(slot)

    def claim(self, count: int) -> list[Slot[Use]]:
        """Empty the least recently used slots. They come in the order of their addresses, so that copies merge."""
        slots = sorted(islice(self._by_age, count), key=attrgetter("address"))
        self._empty(slots)
        return slots

    def fill(self, slots: Sequence[Slot[Use]], tags: Iterable[Hashable], ranges: Iterable[Sequence[Range]]) -> None:
        """Note what claimed slots now have. A tag of None marks bytes that may not be served again."""
        for slot, tag, own in zip(slots, tags, ranges, strict=True):
            if tag in self._by_tag:
                self._by_tag[tag].tag = None
            if tag is not None:
                slot.tag, slot.ranges, self._by_tag[tag] = tag, own, slot

    def _empty(self, slots: Iterable[Slot[Use]]) -> None:
        for slot in slots:
            if slot.tag is not None:
                del self._by_tag[slot.tag]
                slot.tag = None
                self.evictions += 1

    def lend(self, count: int) -> list[Slot[Use]]:
        """Take adjacent slots out of the cache: this many, or the longest run that is left."""
        runs = [list(run) for is_cache, run in groupby(self._slots, self._by_age.__contains__) if is_cache]
        longest = max(runs, key=len, default=[])
        slots = longest[max(0, len(longest) - count) :]  # From the end, which a cache fills last.
        self._empty(slots)
        for slot in slots:
            del self._by_age[slot]
        return slots

    def take_back(self, slots: Sequence[Slot[Use]], use: Use | None) -> None:
        for slot in reversed(slots):
            slot.last_use = use or slot.last_use
            self._by_age[slot] = None
            self._by_age.move_to_end(slot, last=False)

    def last_uses(self) -> set[Use]:
        return {slot.last_use for slot in self._slots if slot.last_use}
