"""The RAM that a live sequence holds, and the source from which it is parked."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from ..blocks.entry import Entry
from ..blocks.manager import BlockManager
from ..blocks.mover import Move
from ..blocks.streamer import Streamer
from ..errors import StorageError, UsageError
from .geometry import Rows
from .sources import Windows, spans
from .track import Track


class Residence:
    """Private entries are always held. Listed ones are held while there is room, and else read from disk.

    Every method needs `lock`, the sequence's, so that another sequence can take room from it between its calls.
    """

    def __init__(
        self, manager: BlockManager, streamer: Streamer, tracks: Sequence[Track], residences: set[Residence]
    ) -> None:
        self._manager, self._streamer, self._tracks, self._residences = manager, streamer, tracks, residences
        self._held = streamer.held
        self.lock = threading.RLock()
        with manager.lock:
            residences.add(self)

    def leave(self) -> None:
        self.let_go(list(self._held))
        with self._manager.lock:
            self._residences.discard(self)

    def try_hold(self, entry: Entry) -> bool:
        with self._manager.lock:
            if entry not in self._held and entry.ram is not None and self._manager.pool.hold(entry):
                self._held[entry] = None
            return entry in self._held

    def let_go(self, entries: Sequence[Entry]) -> None:
        self._streamer.settle()
        with self._manager.lock:
            for entry in entries:
                if entry in self._held:
                    del self._held[entry]
                    self._manager.pool.unhold(entry)

    def let_go_of_unused(self) -> None:
        used = {entry for track in self._tracks for entry in track.entries}
        self.let_go([entry for entry in self._held if entry not in used])

    def new_entry(self, rows: Rows) -> Entry:
        manager = self._manager
        while self._make_room(rows.blocks) and manager.trim_ram(rows.blocks):
            if not (taken := manager.new_entries([rows.whole_size])):
                break
            held = self.try_hold(taken[0])  # Another thread may have taken the room.
            manager.unpin(taken)
            if held:
                return taken[0]
        message = "the rows of live sequences that are not parked yet must fit in the RAM tier: park, or raise ram"
        manager.ledger.refuse("ram", "live_sequence", message)
        raise UsageError(message)

    def _oldest_listed(self) -> Entry | None:
        with self._manager.lock:
            return next((entry for entry in self._held if entry.listed), None)

    def _make_room(self, blocks: int) -> bool:
        """Listed entries give way: the disk has them, or will.

        Our own go first. So a sequence that waits for another's lock has none, and nobody begins to wait for it.
        """
        manager, pool = self._manager, self._manager.pool
        while True:
            with manager.lock:
                if pool.held_blocks + blocks <= pool.lasting_blocks:
                    return True
                candidates = (self, *self._residences) if manager.store else ()
                if not (giver := next(filter(Residence._oldest_listed, candidates), None)):
                    return False
            with giver.lock:
                if oldest := giver._oldest_listed():
                    giver.let_go([oldest])

    def copy_rows(self, source: Entry, rows: Rows, stored: int, target: Entry, room: int, tokens: int) -> bool:
        """Copy the first `tokens` from an entry laid out for `stored` tokens to one laid out for `room`."""

        def copy(_: object) -> None:
            for (start, size), (to, _) in zip(rows.ranges(stored, tokens), rows.ranges(room, tokens), strict=True):
                target.copy_from(source, start, to, size)

        if source in self._held:
            copy(None)
            return True
        return bool(self._manager.mover.promote([Move(source)], while_pinned=copy).done)

    def reopen(self, track: Track, index: int, tokens: int, *, zeroed: bool = False) -> None:
        """Put a private copy of its first `tokens` in a listed entry's place, so that rows can be added."""
        rows, source = track.rows, track.entries[index]
        copy = self.new_entry(rows)
        if zeroed:
            copy.clear()
        if not self.copy_rows(source, rows, source.position - index * rows.tokens, copy, rows.tokens, tokens):
            self.let_go([copy])
            raise StorageError("rows of a live sequence that is larger than the RAM tier were lost on disk")
        track.entries[index], track.sealed = copy, min(track.sealed, index)

    # As the source of a park.

    def _track(self, rows: Rows) -> Track:
        return next(track for track in self._tracks if track.rows is rows)

    def produce(self, rows: Rows, first: int, tokens: int) -> Windows:
        manager, track = self._manager, self._track(rows)
        for index, (_, count) in enumerate(spans(rows, first, tokens), first):
            entry = track.entries[index] if index < len(track.entries) else None
            if entry and index >= track.sealed and count == rows.tokens:
                with manager.lock:
                    manager.pool.pin(entry)
                yield [entry]  # As it is: no row is copied.
                continue
            # The sequence goes on writing to its last entry, so the cache gets a copy of the rows so far.
            if not (copies := manager.new_entries([rows.size(count)])):
                return
            if entry and not self.copy_rows(entry, rows, rows.tokens, copies[0], count, count):
                manager.unpin(copies)
                return
            yield copies

    def published(self, rows: Rows, index: int, entry: Entry) -> None:
        track = self._track(rows)
        own, track.entries[index], track.sealed = track.entries[index], entry, max(track.sealed, index + 1)
        if own is not entry:
            self.let_go([own])
            self.try_hold(entry)
