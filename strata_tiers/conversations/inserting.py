"""Gives a conversation's entries their keys and their places in the prefix tree.

Chunks, a state's pieces and sides all go in by `Insertion.run`, which takes three functions:

    produce   yields new entries whose blocks are filled and hashed
    name      gives one entry its kind, position and key; a key covers the key before it, so they come in order
    place     hangs one entry in the tree, and returns the entry that is now cached, or None if there is no room

The cached entry need not be the new one. Say chunks have 4 tokens, `abcd ef` is stored, and the bytes agree:

    park `abcd ef`      both keys are in the tree already, and those *twins* are used
    park `abcd efgh i`  `efgh` and `i` are new, and `efgh` replaces the tail `ef` and takes over its states
    park `abcd e`       `ef` covers the tail `e`, which is not stored (covers.py)

`name` and `place` run for each block of a park, so they are closures that call as little as they can.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..blocks.descriptions import ThreadId, unpack_thread
from ..blocks.entry import CACHED, PARTIAL, Entry
from ..blocks.insertion import Insertion
from ..blocks.keys import CHUNK, SIDE, STATE, chunk_key, side_key, state_key
from ..blocks.moves import Move
from ..transfer.devices import Arrays
from . import covers
from .children import attachments, near
from .context import Context
from .geometry import Rows
from .index import NO_KEY, carriers, start_of
from .prompt import Prompt, media_before
from .sources import Source


class Inserter:
    """Inserts the entries of one park: first the chunks, then the state, then the sides."""

    def __init__(
        self,
        context: Context,
        insertion: Insertion,
        prompt: Prompt,
        *,
        tokens: int,
        root: Entry,
        path: list[Entry],
        sides: list[Entry],
        thread: ThreadId | None,
    ) -> None:
        """`path` and `sides` begin with the whole entries that are known to be cached, and grow entry by entry."""
        self._context = context
        self._geometry = context.geometry
        self._insertion = insertion
        self._prompt = prompt
        self._root = root
        self._thread = thread
        self.tokens = tokens  # It gets smaller if room runs out.
        self.path = path
        self.sides = sides
        self.pieces: list[Entry] = []  # Of the state.
        self.branch: Entry | None = None  # The first new chunk that has siblings.
        # The key of the chunk that was named last. Where a longer chunk covers the tail, this is still the
        # tail's key. The state's and the last side's keys derive from it, so they hold whichever chunk carries them.
        self._end_key = path[-1].key if path else root.key

    @property
    def state(self) -> Entry | None:
        """The state's last piece, if all of the state is cached."""
        if not self.pieces:
            return None
        last = self.pieces[-1]
        if last.state in CACHED and not last.flags & PARTIAL:
            return last
        return None

    def insert_chunks(self, source: Source) -> None:
        rows = self._geometry.chunk
        prompt = self._prompt
        path = self.path
        starts = iter(range(len(path) * rows.tokens, self.tokens, rows.tokens))
        longer_chunks = covers.for_tail(self._context, prompt, self.tokens, self._root, path, self._thread)
        flags = PARTIAL if self._geometry.per_state else 0  # Such a model's rows are useless with no state after them.

        def name(entry: Entry) -> None:
            start = next(starts)
            entry.kind = CHUNK
            entry.position = min(start + rows.tokens, self.tokens)
            entry.token_ids = prompt.token_ids(start, entry.position)
            entry.media_hashes = prompt.media_hashes(start, entry.position)
            entry.flags = flags
            entry.key = chunk_key(self._end_key, entry.token_ids, entry.media_hashes, entry.digest)
            self._end_key = entry.key

        def place(entry: Entry) -> Entry | None:
            parent = path[-1] if path else self._root
            is_whole = entry.position % rows.tokens == 0
            if not is_whole:
                for longer in longer_chunks.get(entry.digest, ()):
                    if longer.parent is parent and longer.state in CACHED:
                        path.append(longer)
                        return longer
            cached = self._insertion.add(entry, parent)
            if not cached:
                return None
            if cached is entry and len(parent.children) > 1:
                if not self.branch:
                    self.branch = entry
                replace_tails(self._insertion, entry, rows, self._thread)
            if is_whole:
                source.inserted(rows, len(path), cached)
            path.append(cached)
            return cached

        produce = partial(source.produce, self._insertion, rows, len(path), self.tokens)
        self._insertion.run(produce, name, place)
        self.tokens = min(self.tokens, path[-1].position) if path else 0

    def insert_state(self, arrays: Arrays) -> None:
        """A state is a chain of pieces of one block each. The first piece hangs on the last chunk."""
        patterns = self._geometry.state_patterns
        keys = [self._end_key]  # And then the key of each piece that has been named.

        def name(entry: Entry) -> None:
            is_last = len(keys) >= len(patterns)
            entry.kind = STATE
            entry.position = self.tokens
            entry.flags = 0 if is_last else PARTIAL
            entry.key = state_key(keys[-1], entry.digest)
            keys.append(entry.key)

        def place(entry: Entry) -> Entry | None:
            parent = self.pieces[-1] if self.pieces else self.path[-1]
            cached = self._insertion.add(entry, parent)
            if cached:
                self.pieces.append(cached)
            return cached

        moves = [Move(Entry(pattern.size, self._geometry.block_bytes), [pattern]) for pattern in patterns]
        produce = partial(self._insertion.gather, moves, arrays)
        self._insertion.run(produce, name, place)

    def insert_sides(self, source: Source, rows: Rows) -> None:
        """Each side hangs on its *host*, the chunk in which it ends."""
        chunk_tokens = self._geometry.chunk.tokens
        sides = self.sides
        del sides[self.tokens // rows.tokens :]  # Fewer chunks may have fitted than these were known for.
        previous_key = sides[-1].key if sides else NO_KEY
        starts = iter(range(len(sides) * rows.tokens, self.tokens, rows.tokens))
        longer_sides = covers.for_last_side(self._context, rows, self.tokens, self.path[-1])

        def name(entry: Entry) -> None:
            nonlocal previous_key
            entry.kind = SIDE
            entry.position = min(next(starts) + rows.tokens, self.tokens)
            # A side has no images. Its record uses that field to name the side before it, and its own parts.
            entry.media_hashes = previous_key + rows.signatures
            # The key is that of a chunk which ends exactly here. At the park's end, the host may be a longer cover.
            if entry.position == self.tokens:
                host_key = self._end_key
            else:
                host_key = self.path[(entry.position - 1) // chunk_tokens].key
            entry.key = side_key(host_key, entry.position, entry.media_hashes, entry.digest)
            previous_key = entry.key

        def place(entry: Entry) -> Entry | None:
            is_whole = entry.position % rows.tokens == 0
            if not is_whole:
                for longer in longer_sides.get(entry.digest, ()):
                    if longer.media_hashes == entry.media_hashes and longer.state in CACHED:
                        sides.append(longer)
                        return longer
            host = self.path[(entry.position - 1) // chunk_tokens]
            cached = self._insertion.add(entry, host)
            if not cached:
                return None
            if cached is entry:
                replace_shorter_sides(self._insertion, entry, rows, self.path, chunk_tokens)
            if is_whole:
                source.inserted(rows, len(sides), cached)
            sides.append(cached)
            return cached

        produce = partial(source.produce, self._insertion, rows, len(sides), self.tokens)
        self._insertion.run(produce, name, place)


def replace_tails(insertion: Insertion, chunk: Entry, rows: Rows, thread: ThreadId | None) -> None:
    """A new chunk, still in RAM, takes the place of the shorter siblings with whose tokens and bytes it begins.

    The end of another thread stays, or that thread would vanish into this one, and be removed with it.
    """
    assert chunk.parent
    tails = []
    for other in near(chunk.parent, chunk.token_ids, chunk.media_hashes):
        if (
            other.kind == CHUNK
            and other.position < chunk.position
            and chunk.token_ids.startswith(other.token_ids)
            and media_before(chunk.media_hashes, other.position) == other.media_hashes
            and unpack_thread(other.description) in (None, thread)
        ):
            tails.append(other)
    _replace_if_same_bytes(insertion, chunk, rows, start_of(chunk), tails)


def replace_shorter_sides(insertion: Insertion, side: Entry, rows: Rows, path: list[Entry], chunk_tokens: int) -> None:
    """A new side, still in RAM, takes the place of the shorter sides with whose bytes it begins."""
    start = (side.position - 1) // rows.tokens * rows.tokens
    spanned_chunks = path[start // chunk_tokens : (side.position - 1) // chunk_tokens + 1]
    shorter = []
    for chunk in carriers(spanned_chunks):
        for other in attachments(chunk):
            # Sides with equal `media_hashes` follow the same side, and hold the same parts.
            is_alike = other.kind == SIDE and other.media_hashes == side.media_hashes
            if is_alike and start < other.position < side.position:
                shorter.append(other)
    _replace_if_same_bytes(insertion, side, rows, start, shorter)


def _replace_if_same_bytes(insertion: Insertion, new: Entry, rows: Rows, start: int, shorter: Sequence[Entry]) -> None:
    """The new entry and the shorter ones all begin at the position `start`."""
    for old in shorter:
        first_rows = rows.ranges(new.position - start, old.position - start)
        if new.digest_of(first_rows) == old.digest:
            insertion.replace(old, new)
