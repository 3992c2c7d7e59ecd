"""Where a park gets its rows: from the engine's arrays, or from a live sequence's blocks (live_blocks.py)."""

from __future__ import annotations

from typing import Protocol

from ..blocks.entry import Entry
from ..blocks.insertion import Insertion, Skip, Windows
from ..blocks.moves import Move
from ..transfer.devices import Arrays
from .geometry import Rows


class Source(Protocol):
    def produce(self, insertion: Insertion, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        """Filled and hashed entries, from entry number `first` up to the position `tokens`.

        They come a window at a time, and end early if there is no RAM.
        """

    def inserted(self, rows: Rows, index: int, entry: Entry) -> None:
        """The whole entry number `index` is now cached as `entry`, which may be an older one with the same key."""


class ArraySource:
    """The engine's own arrays."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def produce(self, insertion: Insertion, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        tail_tokens = tokens % rows.tokens
        tail_start = tokens - tail_tokens
        whole_patterns = rows.patterns(rows.tokens, rows.tokens)
        starts = range(first * rows.tokens, tail_start, rows.tokens)
        moves = [Move(Entry(rows.whole_size, rows.block_bytes), whole_patterns, start) for start in starts]
        if tail_tokens and first * rows.tokens < tokens:
            tail = Entry(rows.size(tail_tokens), rows.block_bytes)
            moves.append(Move(tail, rows.patterns(tail_tokens, tail_tokens), tail_start))
        return insertion.gather(moves, self._arrays, skip)

    def inserted(self, rows: Rows, index: int, entry: Entry) -> None:
        pass
