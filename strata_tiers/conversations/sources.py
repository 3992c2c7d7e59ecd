"""Where a park gets its bytes."""

from __future__ import annotations

from typing import Protocol

from ..blocks.entry import Entry
from ..blocks.insertion import Insertion, Skip, Windows
from ..blocks.moves import Move
from ..transfer.devices import Arrays
from .geometry import Rows


class Source(Protocol):
    def produce(self, insertion: Insertion, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        """Entries with the rows from entry number `first` up to `tokens`. They end early if there is no RAM."""

    def inserted(self, rows: Rows, index: int, entry: Entry) -> None:
        """A whole entry is now cached as `entry`, which may be an older twin."""


class ArraySource:
    """The engine's own arrays."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def produce(self, insertion: Insertion, rows: Rows, first: int, tokens: int, skip: Skip) -> Windows:
        whole, rest = rows.patterns(rows.tokens, rows.tokens), tokens % rows.tokens
        origins = range(first * rows.tokens, tokens - rest, rows.tokens)
        moves = [Move(Entry(rows.whole_size, rows.block_bytes), whole, origin) for origin in origins]
        if rest and first * rows.tokens < tokens:
            moves.append(Move(Entry(rows.size(rest), rows.block_bytes), rows.patterns(rest, rest), tokens - rest))
        return insertion.gather(moves, self._arrays, skip)

    def inserted(self, rows: Rows, index: int, entry: Entry) -> None:
        pass
