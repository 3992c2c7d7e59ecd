"""Saves the states that other conversations need from a chunk that is about to be removed.

A system prompt seldom ends where a chunk does. The state at its end then hangs on the chunk of the first chat that went
on from there, and that chunk also has the first of that chat's own tokens. So the chunk has to go, and the state moves
to another chat's chunk. Equal tokens can have other bytes, so the state moves only to rows from which its key can be
derived again.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import xxhash

from ..blocks.descriptions import RowSize, unpack_row_sizes
from ..blocks.entry import Entry
from ..blocks.keys import STATE, chunk_key, state_key
from ..blocks.walking import root_of
from ..conversations.prompt import TOKEN_BYTES, equal_tokens, media_before
from ..tiers.record import Record
from .branches import links_of
from .place import EntryContent, StoredTree

# Each try reads a chunk, while engines wait for the catalog. Chats that resumed from a state all have its rows.
_MOST_TRIES = 8


def hand_over(stored: StoredTree, chunk: Entry, staying: Container[Entry]) -> None:
    """Move each of a chunk's states that a staying sibling can resume from to such a sibling."""
    states = [child for child in chunk.children if child.kind == STATE]
    if not states or not chunk.parent:
        return
    row_sizes = unpack_row_sizes(root_of(chunk).description)
    if not row_sizes:  # An earlier release wrote this root, and did not say where a chunk has which token's rows.
        return
    siblings = [other for other in links_of(chunk.parent) if other is not chunk and other in staying]
    siblings.sort(key=lambda other: -other.parked_at)
    reaches = {other: chunk.parent.position + equal_tokens(chunk.token_ids, 0, other.token_ids) for other in siblings}
    for state in states:
        heirs = [other for other in siblings if reaches[other] >= state.position]
        first_piece = stored.read(state) if heirs else None
        if not first_piece:
            continue
        for heir in heirs[:_MOST_TRIES]:
            rows = stored.read(heir)
            if rows and follows_from(first_piece.record, rows, row_sizes):
                stored.tree.reparent(state, heir)
                stored.tree.changed.add(state)
                break


def follows_from(first_piece: Record, chunk: EntryContent, row_sizes: Sequence[RowSize]) -> bool:
    """Whether a state was taken after exactly the rows that this chunk has up to the state's position."""
    record = chunk.record
    position = first_piece.position
    stored_tokens = len(record.token_ids) // TOKEN_BYTES
    wanted_tokens = stored_tokens - (record.position - position)
    digest = xxhash.xxh3_128()
    offset = 0
    for part in row_sizes:  # A chunk has all its rows of one part, and then all of the next.
        digest.update(chunk.payload[offset : offset + part.size(wanted_tokens)])
        offset += part.size(stored_tokens)
    token_ids = record.token_ids[: wanted_tokens * TOKEN_BYTES]
    tail_key = chunk_key(record.parent, token_ids, media_before(record.media_hashes, position), digest.digest())
    return first_piece.key == state_key(tail_key, first_piece.digest)
