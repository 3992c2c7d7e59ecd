"""The blocks that a live sequence keeps pinned between its calls, and its lease. It gives all back at `close`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..errors import UsageError
from ..transfer.jobs import Copier
from .allocator import Allocator
from .demotion import digest_in_ram
from .entry import CACHED, Entry
from .moves import Move
from .promotion import Load, Promoter
from .shared import Lease, SharedState
from .streamer import Streamer

Ranges = Iterable[tuple[int, int]]  # Of an entry's bytes, each as a start and a size.


class PinnedBlocks:
    """Private entries are always pinned. Cached ones are pinned while there is room, and else read from disk.

    Every method but `try_pin` needs `lock`, the sequence's. Another sequence holds it to take room from this one.
    """

    def __init__(
        self,
        shared: SharedState,
        allocator: Allocator,
        promoter: Promoter,
        copier: Copier,
        streamer: Streamer,
        on_loss: Callable[[Entry], None],
        sequences: set[PinnedBlocks],
    ) -> None:
        """`on_loss` hears of each entry that is unpinned to make room. `sequences` are all that are open."""
        self._shared = shared
        self._pool = shared.pool
        self._allocator = allocator
        self._promoter = promoter
        self._copier = copier
        self._on_loss = on_loss
        self._sequences = sequences
        self.streamer = streamer
        self.lease = Lease(shared)
        self.lock = threading.RLock()
        self.entries: dict[Entry, None] = {}  # The pinned ones, oldest first.
        self.is_open = True
        with shared.mutex:
            sequences.add(self)

    def close(self) -> None:
        with self.lock:
            if self.is_open:
                self.is_open = False
                self.unpin(list(self.entries))
                self.streamer.close()
                self.lease.release()
                with self._shared.mutex:
                    self._sequences.remove(self)
                    self._shared.usage.update(self.streamer.tally)

    def lease_only(self, ends: Iterable[Entry]) -> None:
        with self._shared.mutex:
            self.lease.move_to(ends)
            self._shared.tree.run_replacements()
            self._shared.publish_leases()

    def try_pin(self, entry: Entry) -> bool:
        with self._shared.mutex:
            if entry not in self.entries and entry.ram is not None and self._pool.pin_live(entry):
                self.entries[entry] = None
            return entry in self.entries

    def unpin(self, entries: Iterable[Entry]) -> None:
        self.streamer.settle()
        with self._shared.mutex:
            for entry in entries:
                if entry in self.entries:
                    del self.entries[entry]
                    self._pool.unpin_live(entry)

    def allocate(self, sizes: Sequence[int]) -> list[Entry]:
        """New private entries: all of them, or none. What cannot fit is refused before anything makes room for it."""
        pool = self._pool
        blocks = [(size + pool.block_bytes - 1) // pool.block_bytes for size in sizes]
        with self._shared.mutex:
            lacking = pool.live_blocks + sum(blocks) - pool.lasting_blocks
            may_fit = lacking <= 0 or lacking <= self._blocks_that_can_yield()
        taken: list[Entry] = []
        while may_fit:
            index = len(taken)
            if index == len(sizes):
                return taken
            if not (self._take_room(blocks[index]) and self._allocator.make_room(blocks[index])):
                break
            with self._allocator.scratch(sizes[index]) as entry:
                if entry is None:
                    break
                if self.try_pin(entry):  # If another thread has taken the room meanwhile, the loop tries again.
                    taken.append(entry)
        self.unpin(taken)
        message = "the rows of live sequences that are not parked yet must fit in the RAM tier: park, or raise ram"
        if any(sequence.streamer.stepping for sequence in list(self._sequences)):
            message += ". A sequence also keeps all of its rows there while a plan's steps run"
        self._shared.refuse("ram", "live_sequence", message)
        raise UsageError(message)

    def _can_yield(self, entry: Entry) -> bool:
        """Whether a sequence can give up its pin on the entry, because the disk has the entry or will."""
        return bool(entry.record or (self._shared.store and entry.state in CACHED))

    def _blocks_that_can_yield(self) -> int:
        in_graphs = {entry for sequence in self._sequences if sequence.streamer.stepping for entry in sequence.entries}
        return sum(entry.blocks for entry in self._pool.live if entry not in in_graphs and self._can_yield(entry))

    def _oldest_that_can_yield(self) -> Entry | None:
        if self.streamer.stepping:  # The engine may be about to replay a graph that uses every block.
            return None
        with self._shared.mutex:
            for entry in self.entries:
                if self._can_yield(entry):
                    return entry
        return None

    def _take_room(self, blocks: int) -> bool:
        """Unpin entries that the disk has, until live sequences may pin this many more blocks.

        A sequence gives up all that it can before it locks another. So while it waits for that lock, nobody has a
        reason to wait for its own, and there is no deadlock.
        """
        while True:
            with self._shared.mutex:
                if self._pool.live_blocks + blocks <= self._pool.lasting_blocks:
                    return True
                for giver in (self, *self._sequences):
                    if giver._oldest_that_can_yield():
                        break
                else:
                    return False
            with giver.lock:
                if oldest := giver._oldest_that_can_yield():
                    giver.unpin([oldest])
                    giver._on_loss(oldest)

    def copy(self, source: Entry, ranges: Ranges, target: Entry, target_ranges: Ranges) -> bool:
        """Copy between entries. Returns False if the source was not pinned, and could not be read."""

        def copy_ranges(_: object = None) -> None:
            for (start, size), (to, _) in zip(ranges, target_ranges, strict=True):
                target.copy_from(source, start, to, size)

        if source in self.entries:
            copy_ranges()
            return True
        return bool(self._promoter.load([Move(source)], Load(while_pinned=copy_ranges)).done)

    # What a park takes from a sequence. Each is hashed, and pinned meanwhile.

    @contextmanager
    def window(self, entries: list[Entry]) -> Iterator[list[Entry]]:
        """As many of these private entries as make a window, with no copy."""
        with self._shared.mutex:
            window = entries[: self._allocator.window_blocks]
            self._pool.pin(window)
        try:
            digest_in_ram(self._copier, window)
            yield window
        finally:
            self._allocator.unpin(window)

    @contextmanager
    def copy_of(self, source: Entry | None, ranges: Ranges, size: int, packed: Ranges) -> Iterator[list[Entry]]:
        """A window of one new entry, with the source's `ranges` at its own `packed` ones. It is empty on failure."""
        with self._allocator.scratch(size) as copy:
            made = []
            if copy and (source is None or self.copy(source, ranges, copy, packed)):
                made = [copy]
            digest_in_ram(self._copier, made)
            yield made
