"""Moves the blocks of parks and restores between RAM, one device's VRAM arena and the engine's arrays.

A window of blocks takes one of these routes:

- Staged, if the arena has room: async copies between RAM and the arena's frames on the link's own streams, and one
  kernel between the frames and the arrays. The frames then keep the blocks, for `scatter_cached`.
- Direct, if it has not: the kernel reads or writes pinned RAM itself.
- Blocks that CUDA has not pinned pass through the bounce ring, and between the ring and the arrays by either route.

Two rules keep the work in order:

1. Kernels run on the caller's stream. So they need no event to be ordered with the engine's work and its allocator.
2. Each frame remembers the event of its last use, and every use first waits for that event.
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

# A block to move: (a tag under which VRAM may cache it, or None; its address in RAM; its pattern; its origin).
# It is a plain tuple, because a named one would cost a Python call for each block.
Block = tuple[Any, int, Pattern, int]
_ram_address_of = itemgetter(1)

WINDOW_BYTES = 64 << 20
LEAST_STAGING_BLOCKS = 16  # With fewer, windows are so short that the bus would wait for Python.


class Lane(dict[Pattern, Share]):
    """The arrays of one call that are on one device and one stream. `lane[pattern]` is their share of a block.

    It is a dict so that looking up a share, which is done for each block, costs no Python call.
    """

    def __init__(self, link: Link, stream: int, views: Views) -> None:
        self.link = link
        self.stream = stream
        self.views = views

    def __missing__(self, pattern: Pattern) -> Share:
        share = pattern.share(frozenset(self.views))
        self[pattern] = share
        return share


class Link:
    """The cache's memory on one device, and the transfers that use it."""

    def __init__(self, index: int, device: Device, copier: Copier, arena_blocks: int, block_bytes: int) -> None:
        self.index = index
        self.device = device
        self._block_bytes = block_bytes
        self.hasher = Hasher(device)
        self._window_blocks = max(1, WINDOW_BYTES // block_bytes)
        with device:
            address = device.allocate(arena_blocks * block_bytes) if arena_blocks else 0
            # The ring is pinned now, because once CUDA has refused to pin the RAM arena it would refuse the ring too.
            self.bounce = BounceRing(device, copier, block_bytes)
        self.arena: VramArena[Event] = VramArena(address, arena_blocks, block_bytes)
        # For each restore by layer that may still be running: its last event, and the addresses that it fills.
        self.arriving: dict[Event, list[range]] = {}

    def note_arrival(self, done: Event, views: Iterable[View]) -> None:
        """Note that a restore by layer fills these arrays until `done`. Call it with the device entered."""
        self.arriving[done] = [view.bounds() for view in views]

    def follow_arrivals(self, lane: Lane) -> None:
        """Make the lane's stream wait for the restores by layer that still fill its arrays, if there are any."""
        with self.device:
            self.arriving = {done: filled for done, filled in self.arriving.items() if not done.is_done()}
            if not self.arriving:
                return
            used = [view.bounds() for view in lane.views.values()]
            for done, filled in self.arriving.items():
                if _overlap(used, filled):
                    self.device.wait(lane.stream, [done])

    @contextmanager
    def queueing(self, lane: Lane) -> Iterator[None]:
        """Enter the device, to queue a transfer.

        After a failure this waits for all that was queued, because the caller is about to free the transfer's blocks.
        """
        device = self.device
        with device:
            try:
                yield
            except BaseException:
                streams = (lane.stream, device.upload_stream, device.download_stream, device.ahead_stream)
                wait_for([*map(device.record, streams), *self.bounce.last_uses()])
                raise

    def scatter_cached(self, lane: Lane, blocks: Sequence[Block]) -> list[bool]:
        """Fill the arrays from those of the blocks that VRAM has. Returns, for each block, whether VRAM had it."""
        device = self.device
        with self.queueing(lane):
            found = self.arena.find([(tag, lane[pattern].ranges) for tag, _, pattern, _ in blocks])
            if frames := [frame for frame in found if frame]:
                placed = [
                    (frame.address, pattern, origin)
                    for frame, (_, _, pattern, origin) in zip(found, blocks, strict=True)
                    if frame
                ]
                window = device.prepare(lane.views, placed, lane.stream)
                device.wait(lane.stream, {frame.last_use for frame in frames})
                device.move_blocks(window, lane.stream, gather=False, in_ram=False)
                self.arena.touch(frames, device.record(lane.stream))
        return [frame is not None for frame in found]

    def move(self, lane: Lane, blocks: Sequence[Block], *, gather: bool) -> list[Event]:
        """Gather the lane's share of the blocks from the arrays, or scatter it to them.

        The device is done with the blocks in RAM once the caller has waited for the events that are returned.
        """
        blocks = sorted(blocks, key=_ram_address_of)  # So that the copies of adjacent blocks merge.
        with self.queueing(lane):
            seen_at = self.device.reach([in_ram for _, in_ram, _, _ in blocks]).tolist()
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
        """Move pageable blocks through half of the pinned ring. A scatter needs no event: their RAM is free at once."""
        half = self.bounce.next_half()
        places = range(half, half + len(blocks) * self._block_bytes, self._block_bytes)
        runs = [
            (place + start, address + start, end - start)
            for place, (_, address, pattern, _) in zip(places, blocks, strict=True)
            for start, end in lane[pattern].ranges
        ]
        in_ring, in_ram, sizes = np.array(runs).T
        bounced = [
            (tag, place, pattern, origin) for place, (tag, _, pattern, origin) in zip(places, blocks, strict=True)
        ]
        if gather:
            done = self._move_pinned(lane, bounced, places, gather)
            return [self.bounce.note_download(done, runs_of(in_ram, in_ring, sizes))]
        self.bounce.fill(runs_of(in_ring, in_ram, sizes))
        self.bounce.note_upload(self._move_pinned(lane, bounced, places, gather))
        return []

    def _move_pinned(self, lane: Lane, blocks: Sequence[Block], seen_at: Sequence[int], gather: bool) -> Event:
        """Move blocks by the direct or the staged route. `seen_at` has the address at which kernels see each block."""
        device = self.device
        room = self.arena.cache_blocks
        tag, *_ = blocks[0]  # Either all of a call's blocks may be cached in VRAM, or none.
        if room < LEAST_STAGING_BLOCKS or tag is None:
            placed = [(at, pattern, origin) for at, (_, _, pattern, origin) in zip(seen_at, blocks, strict=True)]
            window = device.prepare(lane.views, placed, lane.stream)
            device.move_blocks(window, lane.stream, gather=gather, in_ram=True)
            return device.record(lane.stream)
        step = min(self._window_blocks, room // 2)  # With two windows in the arena, copies overlap a kernel.
        events = [self._stage(lane, blocks[first : first + step], gather) for first in range(0, len(blocks), step)]
        return events[-1]  # All of the copies are on one stream, so the last event stands for the others.

    def _stage(self, lane: Lane, blocks: Sequence[Block], gather: bool) -> Event:
        """Move one window through frames of the arena, in two steps: into the frames, and out of them.

        Returns the event that follows the copy to or from RAM.
        """
        device = self.device
        frames = self.arena.claim(len(blocks))
        tags, in_ram, patterns, origins = zip(*blocks, strict=True)
        in_vram = [frame.address for frame in frames]
        ranges = [lane[pattern].ranges for pattern in patterns]
        filling_stream = lane.stream if gather else device.upload_stream
        draining_stream = device.download_stream if gather else lane.stream

        # The table goes ahead of the blocks. On the caller's stream, an upload's table could queue on the bus behind
        # the next window's blocks.
        window = device.prepare(lane.views, list(zip(in_vram, patterns, origins, strict=True)), filling_stream)
        device.wait(filling_stream, {frame.last_use for frame in frames})
        if gather:
            device.move_blocks(window, filling_stream, gather=True, in_ram=False)
        else:
            device.copy(in_vram, in_ram, ranges, upload=True)
        filled = device.record(filling_stream)

        device.wait(draining_stream, [filled])
        if gather:
            device.copy(in_vram, in_ram, ranges, upload=False)
        else:
            device.move_blocks(window, draining_stream, gather=False, in_ram=False)
        drained = device.record(draining_stream)

        self.arena.touch(frames, drained)
        self.arena.fill(frames, tags, ranges)
        return drained if gather else filled

    def settle(self) -> None:
        """Wait for the work that uses the link's own memory."""
        wait_for({*self.arena.last_uses(), *self.bounce.last_uses()})


def _overlap(these: Sequence[range], those: Sequence[range]) -> bool:
    """Whether two lists of address ranges have an address in common."""
    for this in these:
        for that in those:
            if this.start < that.stop and that.start < this.stop:
                return True
    return False
