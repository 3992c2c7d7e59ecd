"""Finds RAM for a transfer: by waiting for uploads, by having dirty entries written, or at worst by giving them up.

An upload here is a copy from RAM to a device. The RAM that it reads stays pinned until its events have fired.
"""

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
_TIMEOUTS_FOR_ROOM = 4  # Longer than the flusher's own patience, so that a failing disk shows there first.
_POLL_S = 0.002


class Allocator:
    def __init__(self, shared: SharedState, flusher: Flusher | None, timeout_s: float) -> None:
        self._shared = shared
        self._pool = shared.pool
        self._flusher = flusher
        self._timeout_s = timeout_s
        # Each upload's events and the entries that it reads, oldest first.
        self._uploads: deque[tuple[list[Event], list[Entry]]] = deque()
        self.most_window_blocks = max(1, min(WINDOW_BYTES // self._pool.block_bytes, _WINDOW_BLOCKS))

    @property
    def window_blocks(self) -> int:
        """The blocks of a window that has to be given RAM. There is room for those in flight and one more."""
        pool = self._pool
        if self._flusher:
            room = (pool.blocks - pool.live_blocks) // (WINDOWS_IN_FLIGHT + 1)
        else:  # Cached entries cannot leave RAM for a window. So it has what is free, less half a ring for the next.
            room = max(pool.ring_blocks // 2, len(pool.free) - pool.ring_blocks // 2)
        return max(1, min(self.most_window_blocks, room))

    def with_ram(self, attempt: Callable[[], T | None], *, wait: bool = True) -> T | None:
        """Repeat an attempt, under the manager's lock, while room is being made. Returns None if none can be.

        A caller that has pins must not `wait`, or two callers could each wait for the other's.
        """
        shared = self._shared
        pool = self._pool
        flusher = self._flusher
        deadline = time.monotonic() + _TIMEOUTS_FOR_ROOM * self._timeout_s
        while time.monotonic() < deadline:
            with shared.lock:
                result = attempt()
                if result or not wait:
                    return result
                is_uploading = bool(self._uploads)
                can_write = flusher and shared.tree.dirty and not flusher.is_failing and not shared.is_over_budget
                if not is_uploading and not can_write:
                    discarded_blocks = shared.tree.discard_dirty_leaf() if flusher else None
                    if discarded_blocks is not None:
                        pool.evictions += discarded_blocks
                    elif pool.pinned_blocks == pool.live_blocks:  # No pin is about to end.
                        break
                    else:
                        shared.lock.wait(_POLL_S)  # Another thread's transfer will end.
            if is_uploading:
                self.reap_uploads(wait=True)
            elif flusher and can_write:
                with suppress(StorageError):  # Now it is failing, and the next turn discards instead.
                    flusher.push()
        shared.refuse("ram", "full", "the RAM tier has no block to spare")
        return None

    def allocate(self, entries: Sequence[Entry], *, wait: bool = True) -> int:
        """Give RAM and a pin to new private entries, up to a window. Returns for how many there was room."""

        def attempt() -> int:
            count = 0
            room = self.window_blocks
            for entry in entries:
                if room <= 0 or not self._pool.allocate(entry):
                    break
                count += 1
                room -= entry.blocks
            return count

        return self.with_ram(attempt, wait=wait) or 0

    @contextmanager
    def scratch(self, size: int) -> Iterator[Entry | None]:
        """A private entry that is pinned meanwhile, if room can be made."""
        entry = Entry(size, self._pool.block_bytes)
        if not self.allocate([entry]):
            yield None
            return
        try:
            yield entry
        finally:
            self.unpin([entry])

    def unpin(self, entries: list[Entry], after: Sequence[Event] = ()) -> None:
        """Unpin now, or once the events in `after` show that the devices have read the entries."""
        with self._shared.lock:
            if after:
                self._uploads.append((list(after), entries))
            else:
                self._pool.unpin(entries)
            self._shared.lock.notify_all()

    def reap_uploads(self, *, wait: bool = False) -> bool:
        """Unpin the RAM of finished uploads, and return whether there were any. `wait` waits for the oldest."""
        reaped = False
        while True:
            with self._shared.mutex:
                if not self._uploads:
                    return reaped
                fences, entries = self._uploads[0]
                must_wait = wait and not reaped
                if not must_wait and not all(event.is_done() for event in fences):
                    return reaped
                self._uploads.popleft()
            wait_for(fences)
            self.unpin(entries)
            reaped = True

    # Without a disk, RAM is the last tier, and all that is cached must leave the ring free.

    def has_room(self, blocks: int) -> bool:
        pool = self._pool
        room = pool.lasting_blocks - self._shared.tree.blocks - blocks
        # A live block that is also cached is counted in the tree already. The first test spares looking for those.
        return room >= pool.live_blocks or room >= sum([each.blocks for each in pool.live if each.state not in CACHED])

    def make_room(self, blocks: int) -> bool:
        """Evict until this much more can stay in RAM, unless there is a disk. Returns whether it can."""
        tree = self._shared.tree
        with self._shared.mutex:
            if self._flusher or self.has_room(blocks):
                return True
            tree.run_replacements()
            self._pool.evictions += tree.evict_until(lambda: self.has_room(blocks), self._shared.now())
            return self.has_room(blocks)
