"""How much of a conversation the last tier could hold, once everything else that may go is evicted.

A park asks this first, so that it does not evict everything for a conversation that cannot fit anyway. An entry takes
two kinds of room: its blocks, and a row in the catalog. `catalog_bytes` here are those of such rows.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

from ..blocks.entry import Entry, blocks_for, row_bytes_for
from ..blocks.keys import LONGEST_NAME_BYTES
from ..blocks.manager import Get
from ..tiers.directory import KEY_BYTES
from .context import Context
from .geometry import Rows
from .prompt import TOKEN_BYTES, Prompt

_ROOT_CATALOG_BYTES = row_bytes_for(0, LONGEST_NAME_BYTES + KEY_BYTES)


class Admitted(NamedTuple):
    tokens: int
    side_rows: Rows | None  # None if the optional parts do not fit too, or if there are none.


class _Room(NamedTuple):
    blocks: int
    catalog_bytes: int


def admit(context: Context, prompt: Prompt, with_state: bool, side: Rows | None, title: bytes, length: int) -> Admitted:
    """What fits of the prompt's first `length` tokens. The optional parts are given up first, and then the end."""
    manager = context.manager
    chunk = context.geometry.chunk
    fixed = _fixed_room(context, prompt, with_state, title)

    def stored_chunks(get: Get) -> list[Entry]:
        return context.find_rows(prompt, get).chunks

    def fits(tokens: int, side: Rows | None) -> bool:
        chunks = _room_for_rows(chunk, tokens, header_bytes=0)
        blocks = fixed.blocks + chunks.blocks
        catalog_bytes = fixed.catalog_bytes + chunks.catalog_bytes + tokens * TOKEN_BYTES
        if side:
            sides = _room_for_rows(side, tokens, header_bytes=KEY_BYTES + len(side.signatures))
            blocks += sides.blocks
            catalog_bytes += sides.catalog_bytes
        return manager.could_fit(blocks, catalog_bytes, stored_chunks)

    if fits(length, side):
        return Admitted(length, side)
    manager.refuse_too_large(f"{length} tokens")
    if fits(length, None):
        return Admitted(length, None)
    if context.geometry.per_state:  # Rows that stop short of their state are useless.
        return Admitted(0, None)
    chunk_ends = range(chunk.tokens, length + 1, chunk.tokens)
    chunks_that_fit = bisect_left(chunk_ends, True, key=lambda tokens: not fits(tokens, None))
    return Admitted(chunks_that_fit * chunk.tokens, None)


def _fixed_room(context: Context, prompt: Prompt, with_state: bool, title: bytes) -> _Room:
    """What is needed however many tokens are stored: the root, images, title and state, and the reservations."""
    state_pieces = len(context.geometry.state_patterns) if with_state else 0
    blocks = state_pieces
    catalog_bytes = _ROOT_CATALOG_BYTES + len(context.space.describe_root(prompt.salt))
    catalog_bytes += len(prompt.media_hashes(0, prompt.length)) + len(title)
    catalog_bytes += state_pieces * row_bytes_for(1, 0)
    for entry in _reserved_entries(context, prompt):
        blocks += entry.blocks
        catalog_bytes += entry.row_bytes
    return _Room(blocks, catalog_bytes)


def _reserved_entries(context: Context, prompt: Prompt) -> set[Entry]:
    """What is held for restores that are about to happen, except for the chunks that this prompt has too."""
    entries: set[Entry] = set()
    for reservation in list(context.reserved):  # A copy, since other threads change the list.
        match = reservation.match
        shared_tokens = prompt.shared_with(reservation.prompt)
        entries.update(match.state, match.sides)
        entries.update(chunk for chunk in match.chunks if chunk.position > shared_tokens)
    return entries


def _room_for_rows(rows: Rows, tokens: int, header_bytes: int) -> _Room:
    """`header_bytes` is what each entry has in the catalog besides its token ids."""
    whole_entries, rest_tokens = divmod(tokens, rows.tokens)
    entries = whole_entries + 1 if rest_tokens else whole_entries
    blocks = whole_entries * rows.blocks + blocks_for(rows.size(rest_tokens), rows.block_bytes)
    return _Room(blocks, entries * row_bytes_for(rows.blocks, header_bytes))
