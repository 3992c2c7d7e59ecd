"""Finds RAM for a transfer: by waiting for uploads, by having dirty entries written, or at worst by giving them up."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from ..errors import StorageError
from ..transfer.device import Event, wait_for
from ..transfer.link import WINDOW_BYTES
from .entry import CACHED, Entry
from .flusher import Flusher
from .shared import SharedState

T = TypeVar("T")

WINDOWS_IN_FLIGHT = 3
_WINDOW_BLOCKS = 512


class Allocator:
    def __init__(self, shared: SharedState, flusher: Flusher | None, timeout_s: float) -> None:
        self._shared, self._pool, self._flusher, self._timeout_s = shared, shared.pool, flusher, timeout_s
        self._uploads: deque[tuple[list[Event], list[Entry]]] = deque()
        self.most_window_blocks = max(1, min(WINDOW_BYTES // self._pool.block_bytes, _WINDOW_BLOCKS))

    @property
    def window_blocks(self) -> int:
        pool = self._pool
        if self._flusher:
            room = (pool.blocks - pool.live_blocks) // (WINDOWS_IN_FLIGHT + 1)
        else:  # Cached entries cannot leave RAM for a window. So it has what is free, less half a ring for the next.
            room = max(pool.ring_blocks // 2, len(pool.free) - pool.ring_blocks // 2)
        return max(1, min(self.most_window_blocks, room))

    def with_ram(self, attempt: Callable[[], T | None], *, wait: bool = True) -> T | None:
        """Repeat an attempt while room is being made. Two callers could deadlock if they had pins while they `wait`."""
        shared, pool, flusher = self._shared, self._pool, self._flusher
        deadline = time.monotonic() + 4 * self._timeout_s
        while time.monotonic() < deadline:
            with shared.lock:
                if (result := attempt()) or not wait:
                    return result
                uploading = bool(self._uploads)
                writing = flusher and shared.tree.dirty and not flusher.is_failing and not shared.is_over_budget
                if not uploading and not writing:
                    if flusher and (blocks := shared.tree.discard_dirty_leaf()) is not None:
                        pool.evictions += blocks
                    elif pool.pinned_blocks == pool.live_blocks:
                        break
                    else:
                        shared.lock.wait(0.002)  # Another thread's transfer will end.
            if uploading:
                self.reap_uploads(wait=True)
            elif flusher and writing:
                with suppress(StorageError):  # Now it is failing, and the next turn discards instead.
                    flusher.push()
        shared.refuse("ram", "full", "the RAM tier has no block to spare")
        return None

    def allocate(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Give RAM and a pin to new private entries, up to a window. Returns for how many there was room."""

        def attempt() -> int:
            count, room = 0, self.window_blocks
            for entry in entries:
                if room <= 0 or not self._pool.allocate(entry):
                    break
                count, room = count + 1, room - entry.blocks
            return count

        return self.with_ram(attempt, wait=wait) or 0

    @contextmanager
    def scratch(self, size: int) -> Iterator[Entry | None]:
        """A private entry that is pinned meanwhile, if room can be made."""
        entries = [Entry(size, self._pool.block_bytes)]
        count = self.allocate(entries)
        try:
            yield entries[0] if count else None
        finally:
            self.unpin(entries[:count])

    def unpin(self, entries: list[Entry], after: Sequence[Event] = ()) -> None:
        """Unpin now, or once a device has read them."""
        with self._shared.lock:
            if after:
                self._uploads.append((list(after), entries))
            else:
                self._pool.unpin(entries)
            self._shared.lock.notify_all()

    def reap_uploads(self, *, wait: bool = False) -> bool:
        """Unpin the RAM that finished uploads were reading. With `wait`, first wait for the oldest."""
        reaped = False
        while True:
            with self._shared.mutex:
                if not self._uploads:
                    return reaped
                fences, entries = self._uploads[0]
                if (reaped or not wait) and not all(event.is_done() for event in fences):
                    return reaped
                self._uploads.popleft()
            wait_for(fences)
            self.unpin(entries)
            reaped = True

    # Without a disk, RAM is the last tier, and all that is cached must leave the ring free.

    def has_room(self, blocks: int) -> bool:
        pool = self._pool
        room = pool.lasting_blocks - self._shared.tree.blocks - blocks
        return room >= pool.live_blocks or room >= sum([each.blocks for each in pool.live if each.state not in CACHED])

    def make_room(self, blocks: int) -> bool:
        """Evict until this much more can stay in RAM, unless there is a disk. Returns whether it can."""
        with self._shared.mutex:
            if not (self._flusher or self.has_room(blocks)):
                self._shared.tree.run_replacements()
                self._pool.evictions += self._shared.tree.evict_until(lambda: self.has_room(blocks), self._shared.now())
                return self.has_room(blocks)
            return True
