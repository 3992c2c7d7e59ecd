"""Sealing: gives a conversation's entries their keys, and lists those that are new."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from ..blocks.entry import PARTIAL, Entry
from ..blocks.ledger import Lease
from ..blocks.moves import Move, Tally
from .context import Context
from .geometry import Rows
from .index import NO_KEY, carriers, start_of
from .keys import CHUNK, SIDE, STATE, derive
from .prompt import Prompt
from .sources import ArraySource, Skip, Source, Windows


class Sealer:
    """`path` grows chunk by chunk, and a lease on its end keeps all of it while it streams to disk."""

    def __init__(
        self, context: Context, prompt: Prompt, root: Entry, tokens: int, stamp: int, lease: Lease, tally: Tally
    ) -> None:
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._forest, self._rows = context.manager.forest, context.geometry.chunk
        self._prompt, self._root, self._stamp, self._lease, self._tally = prompt, root, stamp, lease, tally
        self.tokens = tokens  # It gets shorter if room runs out.
        self.path: list[Entry] = []
        self.sides: list[Entry] = []
        self.pieces: list[Entry] = []  # Of the state.
        self.likely: list[Entry] = []  # Entries that will probably be found equal, and so must not make room.
        self.branch: Entry | None = None  # The first new chunk, if it has siblings.
        self._end_key = b""

    @property
    def state(self) -> Entry | None:
        """The state's last entry, if all of it is listed."""
        return next((last for last in self.pieces[-1:] if last.listed and not last.flags & PARTIAL), None)

    def hold(self) -> None:
        last = self.path[-1] if self.path else self._root
        self._lease.move_to([last, *self.pieces[-1:], *self.sides, *self.likely])

    def _seal(
        self, produce: Callable[[Skip], Windows], name: Callable[[Entry], None], place: Callable[[Entry], Entry | None]
    ) -> None:
        """Have each entry named, and placed in the forest, up to the first that cannot be."""
        manager, named = self._manager, set[Entry]()

        def place_leading(entries: Sequence[Entry], *, twins_only: bool) -> int:
            with manager.lock:
                twins = self._forest.find([entry.key for entry in entries])
            manager.drop_if_damaged(twins)
            with manager.lock:
                try:
                    for count, entry in enumerate(entries):
                        if (twins_only and entry.key not in self._forest.entries) or not place(entry):
                            return count
                finally:
                    self.hold()
            return len(entries)

        def skip(entries: Sequence[Entry]) -> int:
            stored = []
            for entry in entries:
                if entry.digest:
                    name(entry)
                    named.add(entry)
                if entry.key not in self._forest.entries:
                    break
                stored.append(entry)
            return place_leading(stored, twins_only=True) if stored else 0

        with closing(produce(skip)) as windows:
            for window in windows:
                try:
                    for entry in window:
                        if entry not in named:
                            name(entry)
                    placed = place_leading(window, twins_only=False)
                finally:
                    manager.unpin(window)
                if placed < len(window):
                    return

    def _publish(self, entry: Entry, parent: Entry) -> Entry | None:
        """List an entry, unless a twin is listed already. Returns the one that is."""
        manager = self._manager
        if not parent.listed:
            return None
        if entry.key in self._forest.entries:
            twin = self._forest.entries[entry.key]
            twin.successor = None  # It is wanted in its own right again.
            if twin.ram is None and entry.ram is not None:
                manager.pool.pin([entry])
                manager.pool.adopt(twin, entry)
                manager.pool.unpin([twin])
            return twin
        if self.likely:
            self.likely = []
            self.hold()
        if not manager.store and not manager.has_ram_for(blocks := 0 if entry.holds else entry.blocks):
            self.hold()  # Keeps what is placed so far from being evicted.
            with self._forest.shielding([parent]):
                if not manager.trim_ram(blocks):
                    return None
        entry.used_at = self._stamp
        self._forest.add(entry, parent, has_children=True)  # Or else a lease: `hold` follows under this lock.
        self._forest.mark_parked(entry, self._stamp)
        self._tally["written_bytes"] += entry.size
        return entry

    def seal_chunks(self, source: Source) -> None:
        rows, prompt = self._rows, self._prompt
        self._end_key = (self.path[-1] if self.path else self._root).key
        origins = iter(range(len(self.path) * rows.tokens, self.tokens, rows.tokens))
        longer = self._longer_chunks()

        def name(entry: Entry) -> None:
            start = next(origins)
            entry.kind, entry.position = CHUNK, min(start + rows.tokens, self.tokens)
            entry.label, entry.note = prompt.label(start, entry.position), prompt.note(start, entry.position)
            entry.flags = PARTIAL if self._geometry.per_state else 0
            entry.key = self._end_key = derive(CHUNK, self._end_key, entry.label, entry.note, entry.digest)

        def place(entry: Entry) -> Entry | None:
            parent = self.path[-1] if self.path else self._root
            is_tail, cover = entry.position % rows.tokens, None
            if is_tail:
                covers = longer.get(entry.digest, ())
                cover = next((chunk for chunk in covers if chunk.parent is parent and chunk.listed), None)
            if not (listed := cover or self._publish(entry, parent)):
                return None
            if listed is entry and len(parent.children) > 1:
                self.branch = self.branch or entry
                self._replace_shorter(entry, rows, start_of(entry), self._tails_of(entry, parent))
            if not is_tail:
                source.published(rows, len(self.path), listed)
            self.path.append(listed)
            return listed

        self._seal(partial(source.produce, rows, len(self.path), self.tokens), name, place)
        self.tokens = min(self.tokens, self.path[-1].position if self.path else 0)

    def _tails_of(self, chunk: Entry, parent: Entry) -> list[Entry]:
        start = start_of(chunk)
        return [
            other
            for other in parent.children
            if other.kind == CHUNK and other.position < chunk.position and chunk.label.startswith(other.label)
            and self._prompt.agreement(start, other.label, other.note) == other.position
        ]  # fmt: skip

    def _replace_shorter(self, entry: Entry, rows: Rows, start: int, shorter: Sequence[Entry]) -> None:
        for other in shorter:
            if entry.digest_of(rows.ranges(entry.position - start, other.position - start)) == other.digest:
                self._manager.ledger.replace_later(other, entry)

    def _longer_chunks(self) -> dict[bytes, list[Entry]]:
        """Stored chunks that go on past this conversation's tail, by the digest of their rows up to its end."""
        rows, start = self._rows, self.tokens - self.tokens % self._rows.tokens
        if start == self.tokens:
            return {}
        with self._manager.lock:
            chunks = self._context.index.chunks_past(self._root, self.path, self._prompt, self.tokens)
        return self._by_prefix_digest(chunks, rows, start)

    def _by_prefix_digest(self, entries: Sequence[Entry], rows: Rows, start: int) -> dict[bytes, list[Entry]]:
        found: dict[bytes, list[Entry]] = {}

        def hash_prefixes(moves: list[Move]) -> None:
            for entry, _, _ in moves:
                digest = entry.digest_of(rows.ranges(entry.position - start, self.tokens - start))
                found.setdefault(digest, []).append(entry)

        if entries:
            self._manager.mover.promote(map(Move, entries), while_pinned=hash_prefixes)
        return found

    def seal_state(self, source: ArraySource) -> None:
        patterns = self._geometry.state_patterns
        # Named after the tail that this position would have, so the key holds wherever the state later moves.
        keys = [self._end_key]

        def name(entry: Entry) -> None:
            entry.kind, entry.position = STATE, self.tokens
            entry.flags = PARTIAL if len(keys) < len(patterns) else 0
            entry.key = derive(STATE, keys[-1], entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            if listed := self._publish(entry, self.pieces[-1] if self.pieces else self.path[-1]):
                self.pieces.append(listed)
            return listed

        moves = [Move(Entry(pattern.size, self._geometry.block_bytes), [pattern]) for pattern in patterns]
        self._seal(partial(source.gather, moves), name, place)

    def seal_sides(self, source: Source, rows: Rows) -> None:
        chunk_tokens, signatures = self._rows.tokens, rows.signatures
        del self.sides[self.tokens // rows.tokens :]
        keys = [self.sides[-1].key if self.sides else NO_KEY]
        origins = iter(range(len(self.sides) * rows.tokens, self.tokens, rows.tokens))
        last_start = self.tokens - self.tokens % rows.tokens
        with self._manager.lock:
            past = self._context.index.sides_past(self.path[-1], self.tokens, last_start + rows.tokens, signatures)
        longer = self._by_prefix_digest(past if last_start < self.tokens else [], rows, last_start)

        def name(entry: Entry) -> None:
            entry.kind, entry.position = SIDE, min(next(origins) + rows.tokens, self.tokens)
            entry.note = keys[-1] + signatures
            host = self._end_key if entry.position == self.tokens else self.path[entry.position // chunk_tokens - 1].key
            entry.key = derive(SIDE, host, entry.position.to_bytes(8, "little"), entry.note, entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            start, host = len(self.sides) * rows.tokens, (entry.position - 1) // chunk_tokens
            is_tail = entry.position % rows.tokens
            cover = next(
                (side for side in longer.get(entry.digest, ()) if side.note == entry.note and side.listed), None
            )
            if not (listed := cover if cover and is_tail else self._publish(entry, self.path[host])):
                return None
            if listed is entry:
                hosts = carriers(self.path[start // chunk_tokens : host + 1])
                shorter = [
                    other for chunk in hosts for other in chunk.children
                    if other.kind == SIDE and other.note == entry.note and start < other.position < entry.position
                ]  # fmt: skip
                self._replace_shorter(entry, rows, start, shorter)
            if not is_tail:
                source.published(rows, len(self.sides), listed)
            self.sides.append(listed)
            return listed

        self._seal(partial(source.produce, rows, len(self.sides), self.tokens), name, place)
