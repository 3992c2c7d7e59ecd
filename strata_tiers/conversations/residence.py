"""The RAM that a live sequence holds, and the source from which it is parked."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..blocks.demotion import digest_in_ram
from ..blocks.entry import Entry
from ..blocks.manager import BlockManager
from ..blocks.moves import Move
from ..blocks.streamer import Streamer
from ..errors import StorageError, UsageError
from .geometry import Rows
from .sources import Skip, Windows
from .track import Track


class Residence:
    """Private entries are always held. Listed ones are held while there is room, and else read from disk.

    Every method needs `lock`, the sequence's, so that another sequence can take room from it between its calls.
    """

    def __init__(
        self, manager: BlockManager, streamer: Streamer, tracks: Sequence[Track], residences: set[Residence]
    ) -> None:
        self._manager, self._streamer, self._tracks, self._residences = manager, streamer, tracks, residences
        self._held: dict[Entry, None] = {}  # Oldest first.
        self.lock = threading.RLock()
        with manager.lock:
            residences.add(self)

    def leave(self) -> None:
        self.let_go(list(self._held))
        self._streamer.close()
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

    def give_way(self, entry: Entry) -> None:
        """Let go of an entry that the sequence still has, and will from now on read from disk."""
        self.let_go([entry])
        for track in self._tracks:
            if entry in track.entries:
                track.changed(track.entries.index(entry))

    def update_tables(self) -> None:
        for track in self._tracks:
            track.update_table(self._held)

    def let_go_of_unused(self) -> None:
        used = {entry for track in self._tracks for entry in track.entries}
        self.let_go([entry for entry in self._held if entry not in used])

    def grow(self, wanted: Mapping[Track, int]) -> None:
        """Bring tracks to these numbers of entries. What cannot fit is refused before anything makes room for it."""
        manager, pool, lengths = self._manager, self._manager.pool, {track: len(track.entries) for track in wanted}
        blocks = sum((count - lengths[track]) * track.rows.blocks for track, count in wanted.items())
        with manager.lock:
            lacking = pool.held_blocks + blocks - pool.lasting_blocks
            if lacking > 0 and lacking > sum(entry.blocks for entry in pool.held if entry.listed and manager.store):
                raise self._refusal()
        try:
            for track, count in wanted.items():
                while len(track.entries) < count:
                    track.append(self.new_entry(track.rows))
        except UsageError:  # Another thread has taken the room.
            for track, length in lengths.items():
                self.let_go(track.entries[length:])
                track.replace_from(length, ())
            raise

    def new_entry(self, rows: Rows) -> Entry:
        manager = self._manager
        while self._make_room(rows.blocks) and manager.trim_ram(rows.blocks):
            if not (taken := manager.new_entry(rows.whole_size)):
                break
            held = self.try_hold(taken)  # Another thread may have taken the room.
            manager.unpin([taken])
            if held:
                return taken
        raise self._refusal()

    def _refusal(self) -> UsageError:
        message = "the rows of live sequences that are not parked yet must fit in the RAM tier: park, or raise ram"
        self._manager.ledger.refuse("ram", "live_sequence", message)
        return UsageError(message)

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
                    giver.give_way(oldest)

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
        track.replace(index, copy)
        track.sealed = min(track.sealed, index)

    # As the source of a park.

    def _track(self, rows: Rows) -> Track:
        return next(track for track in self._tracks if track.rows is rows)

    def produce(self, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        manager, track = self._manager, self._track(rows)
        index, whole = first, min(tokens // rows.tokens, len(track.entries))
        while index * rows.tokens < tokens:
            if track.sealed <= index < whole:  # As they are: no row is copied.
                window = track.entries[index : min(whole, index + manager.mover.window_blocks)]
                with manager.lock:
                    manager.pool.pin(window)
            elif copy := self._copy_for_parking(track, index, min(rows.tokens, tokens - index * rows.tokens)):
                window = [copy]
            else:
                return
            with ExitStack() as on_failure:
                on_failure.callback(manager.unpin, window)
                digest_in_ram(manager.copier, window)
                on_failure.pop_all()
            yield window
            index += len(window)

    def _copy_for_parking(self, track: Track, index: int, tokens: int) -> Entry | None:
        """The sequence goes on writing to its last entry, so the cache gets a copy of the rows so far."""
        rows, copy = track.rows, self._manager.new_entry(track.rows.size(tokens))
        entry = track.entries[index] if index < len(track.entries) else None
        if copy and entry and not self.copy_rows(entry, rows, rows.tokens, copy, tokens, tokens):
            self._manager.unpin([copy])
            return None
        return copy

    def published(self, rows: Rows, index: int, entry: Entry) -> None:
        track = self._track(rows)
        own, track.sealed = track.entries[index], max(track.sealed, index + 1)
        if own is not entry:
            track.replace(index, entry)
            self.let_go([own])
            self.try_hold(entry)
