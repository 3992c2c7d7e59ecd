"""Windows of blocks between RAM, one device's VRAM arena and the engine's arrays.

1. With room in the arena a window is staged: async copies on the link's own streams, and one kernel on the caller's.
   Without, that kernel reads or writes pinned RAM itself.
2. Kernels run on the caller's stream, so they are ordered with the engine's work, and its allocator, by no event.
3. Each frame remembers the event of its last use, and every use first waits for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np

from ..tiers.vram import VramArena
from .bounce import BounceRing
from .device import Device, Event, wait_for
from .digests import Hasher
from .jobs import Copier, Pattern, Share, runs_of
from .views import View, Views

# A tag under which VRAM may cache the block (or None), its address in RAM, its pattern and its origin.
Block = tuple[Any, int, Pattern, int]

WINDOW_BYTES = 64 << 20
LEAST_STAGING_BLOCKS = 16  # With fewer, windows are so short that the bus would wait for Python.


class Lane(dict[Pattern, Share]):
    """The arrays of one call that are on one device and one stream. `lane[pattern]` is their share of a block."""

    def __init__(self, link: Link, stream: int, views: Views) -> None:
        self.link, self.stream, self.views = link, stream, views

    def __missing__(self, pattern: Pattern) -> Share:
        self[pattern] = share = pattern.share(frozenset(self.views))
        return share


class Link:
    """The event that a method returns fires when the device is done with the blocks in RAM."""

    def __init__(self, index: int, device: Device, copier: Copier, arena_blocks: int, block_bytes: int) -> None:
        self.index, self.device, self._block_bytes = index, device, block_bytes
        self.hasher = Hasher(device)
        self._window_blocks = max(1, WINDOW_BYTES // block_bytes)
        with device:
            address = device.allocate(arena_blocks * block_bytes) if arena_blocks else 0
            # Now, because once CUDA has refused to pin the RAM arena it would refuse this too.
            self.bounce = BounceRing(device, copier, block_bytes)
        self.arena: VramArena[Event] = VramArena(address, arena_blocks, block_bytes)
        self.arriving: dict[Event, list[range]] = {}  # The end of each restore by layer, and the memory that it fills.

    def note_arrival(self, done: Event, views: Iterable[View]) -> None:
        """Call it with the device entered."""
        self.arriving[done] = [view.bounds() for view in views]

    def follow_arrivals(self, lane: Lane) -> None:
        """Make the lane's stream wait for the restores by layer that still fill its arrays, if there are any."""
        with self.device:
            self.arriving = {done: filled for done, filled in self.arriving.items() if not done.is_done()}
            used = [view.bounds() for view in lane.views.values()] if self.arriving else []
            for done, filled in self.arriving.items():
                if [one for one in used for other in filled if one.start < other.stop and other.start < one.stop]:
                    self.device.wait(lane.stream, [done])

    @contextmanager
    def queueing(self, lane: Lane) -> Iterator[None]:
        """Enters the device. After a failure it waits, because the caller is about to free blocks that are in use."""
        device = self.device
        with device:
            try:
                yield
            except BaseException:
                streams = (lane.stream, device.upload_stream, device.download_stream, device.ahead_stream)
                wait_for([*map(device.record, streams), *self.bounce.last_uses()])
                raise

    def scatter_cached(self, lane: Lane, blocks: Sequence[Block]) -> list[bool]:
        """Fill the arrays from those of the blocks that VRAM has, and say which these were."""
        device = self.device
        with self.queueing(lane):
            found = self.arena.find([(tag, lane[pattern].ranges) for tag, _, pattern, _ in blocks])
            if frames := [frame for frame in found if frame]:
                placed = [(frame.address, *block[2:]) for frame, block in zip(found, blocks, strict=True) if frame]
                window = device.prepare(lane.views, placed, lane.stream)
                device.wait(lane.stream, {frame.last_use for frame in frames})
                device.move_blocks(window, lane.stream, gather=False, in_ram=False)
                self.arena.touch(frames, device.record(lane.stream))
        return [frame is not None for frame in found]

    def move(self, lane: Lane, blocks: Sequence[Block], *, gather: bool) -> list[Event]:
        """Gather the lane's share of the blocks from the arrays, or scatter it to them."""
        blocks = sorted(blocks, key=itemgetter(1))  # So that adjacent ones merge.
        with self.queueing(lane):
            seen_at = self.device.reach([block[1] for block in blocks]).tolist()
            fences = []
            # The pinned blocks go first, so that they cross the bus while the host copies the others.
            if pinned := [block for block, at in zip(blocks, seen_at, strict=True) if at]:
                fences.append(self._move_pinned(lane, pinned, [at for at in seen_at if at], gather))
            if pageable := [block for block, at in zip(blocks, seen_at, strict=True) if not at]:
                step = self.bounce.half_bytes // self._block_bytes
                for first in range(0, len(pageable), step):
                    fences += self._bounce(lane, pageable[first : first + step], gather)
            return fences

    def _bounce(self, lane: Lane, blocks: Sequence[Block], gather: bool) -> list[Event]:
        """Move pageable blocks through half of the pinned ring. After a scatter, their RAM is free at once."""
        half = self.bounce.next_half()
        addresses = range(half, half + len(blocks) * self._block_bytes, self._block_bytes)
        in_ring, in_ram, sizes = np.array([
            (address + start, ram + start, end - start)
            for address, (_, ram, pattern, _) in zip(addresses, blocks, strict=True)
            for start, end in lane[pattern].ranges
        ]).T  # fmt: skip
        bounced = [(tag, at, pattern, origin) for at, (tag, _, pattern, origin) in zip(addresses, blocks, strict=True)]
        if gather:
            done = self._move_pinned(lane, bounced, addresses, gather)
            return [self.bounce.note_download(done, runs_of(in_ram, in_ring, sizes))]
        self.bounce.fill(runs_of(in_ring, in_ram, sizes))
        self.bounce.note_upload(self._move_pinned(lane, bounced, addresses, gather))
        return []

    def _move_pinned(self, lane: Lane, blocks: Sequence[Block], seen_at: Sequence[int], gather: bool) -> Event:
        device, room = self.device, self.arena.cache_blocks
        if room < LEAST_STAGING_BLOCKS or blocks[0][0] is None:
            placed = [(at, *block[2:]) for at, block in zip(seen_at, blocks, strict=True)]
            device.move_blocks(device.prepare(lane.views, placed, lane.stream), lane.stream, gather=gather, in_ram=True)
            return device.record(lane.stream)
        step = min(self._window_blocks, room // 2)  # One window's copies overlap the other's kernel.
        return [self._stage(lane, blocks[first : first + step], gather) for first in range(0, len(blocks), step)][-1]

    def _stage(self, lane: Lane, blocks: Sequence[Block], gather: bool) -> Event:
        device, frames = self.device, self.arena.claim(len(blocks))
        tags, in_ram, patterns, origins = zip(*blocks, strict=True)
        in_vram, ranges = [frame.address for frame in frames], [lane[pattern].ranges for pattern in patterns]
        first, second = (lane.stream, device.download_stream) if gather else (device.upload_stream, lane.stream)
        # The table goes ahead of the blocks: on the caller's stream it could queue behind the next window's.
        window = device.prepare(lane.views, list(zip(in_vram, patterns, origins, strict=True)), first)
        device.wait(first, {frame.last_use for frame in frames})
        if gather:
            device.move_blocks(window, lane.stream, gather=True, in_ram=False)
        else:
            device.copy(in_vram, in_ram, ranges, upload=True)
        device.wait(second, [staged := device.record(first)])
        if gather:
            device.copy(in_vram, in_ram, ranges, upload=False)
        else:
            device.move_blocks(window, lane.stream, gather=False, in_ram=False)
        self.arena.touch(frames, done := device.record(second))
        self.arena.fill(frames, tags, ranges)
        return done if gather else staged

    def settle(self) -> None:
        """Wait for the work that uses the link's own memory."""
        wait_for({*self.arena.last_uses(), *self.bounce.last_uses()})
