"""The VRAM arena: one allocation on a device, cut into frames. They cache and stage blocks, or are lent out.

A frame holds only the byte ranges that its device asked for, at their offsets in the block.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import Generic, TypeVar

Range = tuple[int, int]  # Of a block's bytes, as its start and its end.
Use = TypeVar("Use")  # Whatever marks the end of a frame's last use.


class Frame(Generic[Use]):
    __slots__ = ("address", "last_use", "ranges", "tag")

    def __init__(self, address: int) -> None:
        self.address = address
        self.tag: Hashable = None  # Says which block it has. None if it has nothing that may be served.
        self.ranges: Sequence[Range] = ()
        self.last_use: Use | None = None

    def covers(self, ranges: Sequence[Range]) -> bool:
        return all(any(low <= start and end <= high for low, high in self.ranges) for start, end in ranges)


class VramArena(Generic[Use]):
    """Its owner lets one thread use it at a time."""

    def __init__(self, address: int, blocks: int, block_bytes: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self._frames: list[Frame[Use]] = [Frame(address + index * block_bytes) for index in range(blocks)]
        self._by_age = OrderedDict.fromkeys(self._frames)  # The frames that are not lent, least recently used first.
        self._by_tag: dict[Hashable, Frame[Use]] = {}
        self.hits = 0
        self.evictions = 0

    @property
    def cache_blocks(self) -> int:
        """The frames that are not lent, and so can serve as a cache."""
        return len(self._by_age)

    @property
    def cached_blocks(self) -> int:
        """The frames that have a block now."""
        return len(self._by_tag)

    @property
    def used_blocks(self) -> int:
        return self.cached_blocks + self.blocks - self.cache_blocks

    def find(self, wanted: Iterable[tuple[Hashable, Sequence[Range]]]) -> list[Frame[Use] | None]:
        """For each tag, the frame that has these ranges of its block."""
        by_tag = self._by_tag
        # This runs for each block of a restore. Nearly always the ranges are equal, and then it makes no call.
        return [
            by_tag[tag] if tag in by_tag and (by_tag[tag].ranges == ranges or by_tag[tag].covers(ranges)) else None
            for tag, ranges in wanted
        ]

    def touch(self, frames: Iterable[Frame[Use]], use: Use) -> None:
        for frame in frames:
            frame.last_use = use
            self._by_age.move_to_end(frame)

    def claim(self, count: int) -> list[Frame[Use]]:
        """Empty the least recently used frames. They come in the order of their addresses, so that copies merge."""
        frames = sorted(islice(self._by_age, count), key=attrgetter("address"))
        self._empty(frames)
        return frames

    def fill(self, frames: Sequence[Frame[Use]], tags: Iterable[Hashable], ranges: Iterable[Sequence[Range]]) -> None:
        """Note what claimed frames now have. A tag of None marks bytes that may not be served again."""
        for frame, tag, own in zip(frames, tags, ranges, strict=True):
            if tag in self._by_tag:
                self._by_tag[tag].tag = None
            if tag is not None:
                frame.tag = tag
                frame.ranges = own
                self._by_tag[tag] = frame

    def _empty(self, frames: Iterable[Frame[Use]]) -> None:
        for frame in frames:
            if frame.tag is not None:
                del self._by_tag[frame.tag]
                frame.tag = None
                self.evictions += 1

    def lend(self, count: int) -> list[Frame[Use]]:
        """Take adjacent frames out of the cache: this many, or the longest run that is left."""
        runs = [list(run) for is_cache, run in groupby(self._frames, self._by_age.__contains__) if is_cache]
        longest = max(runs, key=len, default=[])
        frames = longest[max(0, len(longest) - count) :]  # From the end, which a cache fills last.
        self._empty(frames)
        for frame in frames:
            del self._by_age[frame]
        return frames

    def take_back(self, frames: Sequence[Frame[Use]], use: Use | None) -> None:
        """End a loan. The frames are empty, so they are the next to be claimed."""
        for frame in reversed(frames):
            frame.last_use = use or frame.last_use
            self._by_age[frame] = None
            self._by_age.move_to_end(frame, last=False)

    def last_uses(self) -> set[Use]:
        return {frame.last_use for frame in self._frames if frame.last_use}
