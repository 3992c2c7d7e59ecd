"""Gives a conversation's entries their keys and their places in the prefix tree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..blocks.descriptions import ThreadId, unpack_thread
from ..blocks.entry import CACHED, PARTIAL, Entry
from ..blocks.insertion import Insertion
from ..blocks.keys import CHUNK, SIDE, STATE, chunk_key, side_key, state_key
from ..blocks.moves import Move
from ..blocks.promotion import Load
from ..transfer.devices import Arrays
from .children import attachments, near, newest_end
from .context import Context
from .geometry import Rows
from .index import NO_KEY, carriers, start_of
from .prompt import Prompt, media_before
from .sources import Source


def _replace_shorter(insertion: Insertion, entry: Entry, rows: Rows, start: int, shorter: Sequence[Entry]) -> None:
    for other in shorter:
        if entry.digest_of(rows.ranges(entry.position - start, other.position - start)) == other.digest:
            insertion.replace(other, entry)


def replace_tails(insertion: Insertion, chunk: Entry, rows: Rows, thread: ThreadId | None) -> None:
    """A new chunk, still in RAM, takes the place of the siblings with whose tokens and bytes it begins.

    The end of another thread stays, or that thread would vanish into this one, and be removed with it.
    """
    assert chunk.parent
    tails = [
        other
        for other in near(chunk.parent, chunk.token_ids, chunk.media_hashes)
        if other.kind == CHUNK and other.position < chunk.position and chunk.token_ids.startswith(other.token_ids)
        and media_before(chunk.media_hashes, other.position) == other.media_hashes
        and unpack_thread(other.description) in (None, thread)
    ]  # fmt: skip
    _replace_shorter(insertion, chunk, rows, start_of(chunk), tails)


def replace_shorter_sides(insertion: Insertion, side: Entry, rows: Rows, path: list[Entry], chunk_tokens: int) -> None:
    start = (side.position - 1) // rows.tokens * rows.tokens
    hosts = carriers(path[start // chunk_tokens : (side.position - 1) // chunk_tokens + 1])
    shorter = [
        other for chunk in hosts for other in attachments(chunk)
        if other.kind == SIDE and other.media_hashes == side.media_hashes and start < other.position < side.position
    ]  # fmt: skip
    _replace_shorter(insertion, side, rows, start, shorter)


class Inserter:
    """`path` and `sides` begin with what is known to be cached, and grow entry by entry."""

    def __init__(
        self, context: Context, insertion: Insertion, prompt: Prompt, tokens: int, root: Entry, path: list[Entry],
        sides: list[Entry], thread: ThreadId | None,
    ) -> None:  # fmt: skip
        self._context, self._manager, self._geometry = context, context.manager, context.geometry
        self._insertion, self._prompt, self._root, self._rows = insertion, prompt, root, context.geometry.chunk
        self.tokens = tokens  # It gets shorter if room runs out.
        self.path, self.sides = path, sides
        self.pieces: list[Entry] = []  # Of the state.
        self.branch: Entry | None = None  # The first new chunk, if it has siblings.
        self._end_key, self._thread = b"", thread

    @property
    def state(self) -> Entry | None:
        """The state's last entry, if all of it is cached."""
        return next((last for last in self.pieces[-1:] if last.state in CACHED and not last.flags & PARTIAL), None)

    def insert_chunks(self, source: Source) -> None:
        rows, prompt = self._rows, self._prompt
        self._end_key = (self.path[-1] if self.path else self._root).key
        origins = iter(range(len(self.path) * rows.tokens, self.tokens, rows.tokens))
        longer = self._longer_chunks()

        def name(entry: Entry) -> None:
            start = next(origins)
            entry.kind, entry.position = CHUNK, min(start + rows.tokens, self.tokens)
            entry.token_ids, entry.media_hashes = (
                prompt.token_ids(start, entry.position),
                prompt.media_hashes(start, entry.position),
            )
            entry.flags = PARTIAL if self._geometry.per_state else 0
            entry.key = self._end_key = chunk_key(self._end_key, entry.token_ids, entry.media_hashes, entry.digest)

        def place(entry: Entry) -> Entry | None:
            parent = self.path[-1] if self.path else self._root
            is_tail, cover = entry.position % rows.tokens, None
            if is_tail:
                covers = longer.get(entry.digest, ())
                cover = next((chunk for chunk in covers if chunk.parent is parent and chunk.state in CACHED), None)
            if not (cached := cover or self._insertion.add(entry, parent)):
                return None
            if cached is entry and len(parent.children) > 1:
                self.branch = self.branch or entry
                replace_tails(self._insertion, entry, rows, self._thread)
            if not is_tail:
                source.inserted(rows, len(self.path), cached)
            self.path.append(cached)
            return cached

        self._insertion.run(partial(source.produce, self._insertion, rows, len(self.path), self.tokens), name, place)
        self.tokens = min(self.tokens, self.path[-1].position if self.path else 0)

    def _longer_chunks(self) -> dict[bytes, list[Entry]]:
        """Stored chunks that go on past this conversation's tail, by the digest of their rows up to its end."""
        rows, start = self._rows, self.tokens - self.tokens % self._rows.tokens
        if start == self.tokens:
            return {}
        with self._manager.transaction():
            chunks = self._context.index.chunks_past(self._root, self.path, self._prompt, self.tokens)
            if self._thread:  # Its end must not be a chunk that has another conversation's tokens too.
                chunks = [chunk for chunk in chunks if unpack_thread(newest_end(chunk).description) == self._thread]
        return self._by_prefix_digest(chunks, rows, start)

    def _by_prefix_digest(self, entries: Sequence[Entry], rows: Rows, start: int) -> dict[bytes, list[Entry]]:
        found: dict[bytes, list[Entry]] = {}

        def hash_prefixes(moves: list[Move]) -> None:
            for entry, _, _ in moves:
                digest = entry.digest_of(rows.ranges(entry.position - start, self.tokens - start))
                found.setdefault(digest, []).append(entry)

        if entries:
            self._manager.load(map(Move, entries), Load(while_pinned=hash_prefixes))
        return found

    def insert_state(self, arrays: Arrays) -> None:
        patterns = self._geometry.state_patterns
        # The key derives from that of a chunk ending here. So it stays valid when a longer chunk takes the state over.
        keys = [self._end_key]

        def name(entry: Entry) -> None:
            entry.kind, entry.position = STATE, self.tokens
            entry.flags = PARTIAL if len(keys) < len(patterns) else 0
            entry.key = state_key(keys[-1], entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            if cached := self._insertion.add(entry, self.pieces[-1] if self.pieces else self.path[-1]):
                self.pieces.append(cached)
            return cached

        moves = [Move(Entry(pattern.size, self._geometry.block_bytes), [pattern]) for pattern in patterns]
        self._insertion.run(partial(self._insertion.gather, moves, arrays), name, place)

    def insert_sides(self, source: Source, rows: Rows) -> None:
        chunk_tokens, signatures = self._rows.tokens, rows.signatures
        del self.sides[self.tokens // rows.tokens :]
        keys = [self.sides[-1].key if self.sides else NO_KEY]
        origins = iter(range(len(self.sides) * rows.tokens, self.tokens, rows.tokens))
        last_start = self.tokens - self.tokens % rows.tokens
        with self._manager.transaction():
            past = self._context.index.sides_past(self.path[-1], self.tokens, last_start + rows.tokens, signatures)
        longer = self._by_prefix_digest(past if last_start < self.tokens else [], rows, last_start)

        def name(entry: Entry) -> None:
            entry.kind, entry.position = SIDE, min(next(origins) + rows.tokens, self.tokens)
            entry.media_hashes = keys[-1] + signatures
            host = self._end_key if entry.position == self.tokens else self.path[entry.position // chunk_tokens - 1].key
            entry.key = side_key(host, entry.position, entry.media_hashes, entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            host = (entry.position - 1) // chunk_tokens
            is_tail = entry.position % rows.tokens
            cover = next(
                (
                    side
                    for side in longer.get(entry.digest, ())
                    if side.media_hashes == entry.media_hashes and side.state in CACHED
                ),
                None,
            )
            if not (cached := cover if cover and is_tail else self._insertion.add(entry, self.path[host])):
                return None
            if cached is entry:
                replace_shorter_sides(self._insertion, entry, rows, self.path, chunk_tokens)
            if not is_tail:
                source.inserted(rows, len(self.sides), cached)
            self.sides.append(cached)
            return cached

        self._insertion.run(partial(source.produce, self._insertion, rows, len(self.sides), self.tokens), name, place)
