"""Finds stored entries that make it needless to store a park's short last chunk, or its short last side.

Say `abcd efgh` is stored, and `abcd ef` is parked. If the first two rows of `efgh` are the very bytes of the tail `ef`,
then `efgh` *covers* that tail. The candidates are found by their tokens, and confirmed by a digest of their
first rows. The opposite case, in which a new chunk replaces a stored tail, is in inserting.py.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..blocks.descriptions import ThreadId, unpack_thread
from ..blocks.entry import Entry
from ..blocks.keys import SIDE
from ..blocks.moves import Move
from ..blocks.promotion import Load
from .children import NEWEST, attachments, chunks_onwards, newest_end
from .context import Context
from .geometry import Rows
from .index import Agreement, signatures_of
from .prompt import Prompt

# Longer entries, by the digest that a short one must have for them to cover it.
Covers = dict[bytes, list[Entry]]


def for_tail(
    context: Context, prompt: Prompt, tokens: int, root: Entry, path: Sequence[Entry], thread: ThreadId | None
) -> Covers:
    """For the tail that ends at `tokens`. `path` has the first chunks of the park, as far as they are known."""
    rows = context.geometry.chunk
    if tokens % rows.tokens == 0:
        return {}
    with context.manager.transaction():
        chunks = _chunks_past(context, prompt, tokens, root, path)
        if thread:  # A thread's end must not be a chunk that has another conversation's tokens too.
            chunks = [chunk for chunk in chunks if unpack_thread(newest_end(chunk).description) == thread]
    return _by_digest(context, chunks, rows, tokens)


def for_last_side(context: Context, rows: Rows, tokens: int, last_chunk: Entry) -> Covers:
    """For the short side that ends at `tokens`, which is in `last_chunk`."""
    if tokens % rows.tokens == 0:
        return {}
    whole_end = tokens - tokens % rows.tokens + rows.tokens  # Where that side would end if it were whole.
    sides = []
    with context.manager.transaction():
        for chunk in chunks_onwards(last_chunk, whole_end):
            for child in attachments(chunk):
                is_longer_side = child.kind == SIDE and tokens < child.position <= whole_end
                if is_longer_side and signatures_of(child) == rows.signatures:
                    sides.append(child)
        sides.sort(key=lambda side: -side.parked_at)
    return _by_digest(context, sides[:NEWEST], rows, tokens)


def _chunks_past(context: Context, prompt: Prompt, tokens: int, root: Entry, path: Sequence[Entry]) -> list[Entry]:
    """Chunks that have the tail's tokens and go on past them, the newest first."""
    chunk_tokens = context.geometry.chunk.tokens
    depth = tokens // chunk_tokens

    def agreements_with_tail(top: Entry, top_depth: int) -> list[Agreement]:
        levels = context.index.levels(top, prompt)
        if depth - top_depth >= len(levels):
            return []
        return context.index.agreements(levels[depth - top_depth], depth, prompt)

    def going_past(agreements: list[Agreement]) -> list[Entry]:
        return [chunk for chunk, reach in agreements if reach >= tokens and chunk.position > tokens]

    # Nearly always there is none, and a search from the end of the known path shows that quickly.
    if path and not going_past(agreements_with_tail(path[-1], len(path))):
        return []
    agreements = agreements_with_tail(root, 0)
    agreements.sort(key=lambda agreement: -agreement.chunk.parked_at)
    if context.geometry.per_state:
        return going_past(agreements)[:NEWEST]
    # Covering a tail makes a chunk the most recently parked for its whole length. With no states to decide between
    # equally long matches, that could change which one wins. So only the most recent chunk is considered.
    return going_past(agreements[:1])


def _by_digest(context: Context, entries: Sequence[Entry], rows: Rows, tokens: int) -> Covers:
    """Bring the entries into RAM, and hash the rows of each up to the position `tokens`."""
    start = tokens - tokens % rows.tokens
    found: Covers = {}

    def hash_first_rows(moves: list[Move]) -> None:
        for move in moves:
            entry = move.entry
            digest = entry.digest_of(rows.ranges(entry.position - start, tokens - start))
            found.setdefault(digest, []).append(entry)

    if entries:
        context.manager.load(map(Move, entries), Load(while_pinned=hash_first_rows))
    return found
