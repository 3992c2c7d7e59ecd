"""The entries that hold one group of a live sequence's parts: first the listed ones, then its own."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..blocks.entry import Entry
from ..blocks.mover import Move
from ..blocks.streamer import Runs
from ..tiers.jobs import Piece
from .geometry import Column, Rows, cut_at_blocks

Selection = range | NDArray[np.int64]


class Track:
    """Every entry has the geometry of a whole one. Those from `sealed` on are private and may change."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.entries: list[Entry] = []
        self.sealed = 0
        self.filled = dict.fromkeys(rows.columns, 0)

    @property
    def tokens(self) -> int:
        """The tokens for which every part has its rows."""
        ends = [rows * column.part.every + column.part.every - 1 for column, rows in self.filled.items()]
        return min(*ends, max(rows * column.part.every for column, rows in self.filled.items()))

    def has(self, tokens: int) -> bool:
        return all(rows >= tokens // column.part.every for column, rows in self.filled.items())

    def entries_for(self, column: Column, rows: int) -> int:
        return -(-rows * column.part.every // self.rows.tokens)

    def cut(self, tokens: int) -> None:
        self.filled = {column: min(rows, tokens // column.part.every) for column, rows in self.filled.items()}

    def append_moves(self, counts: dict[Column, int]) -> list[Move]:
        pieces: dict[int, list[Piece]] = {}
        for column, count in counts.items():
            first = self.filled[column]
            for index, offset, size, start in self.runs(column, range(first, first + count)).table.tolist():
                pieces.setdefault(index, []).append(Piece(column.view, offset, size, start))
        rows = self.rows
        return [
            Move(self.entries[index], cut_at_blocks(own, rows.blocks, rows.block_bytes))
            for index, own in pieces.items()
        ]

    def runs(self, column: Column, selection: Selection) -> Runs:
        per_entry, row_bytes = self.rows.tokens // column.part.every, column.row_bytes
        if isinstance(selection, range):
            edges = np.arange(selection.start // per_entry, -(-selection.stop // per_entry) + 1) * per_entry
            edges = edges.clip(selection.start, selection.stop) if selection else edges[:1]
            firsts, counts, places = edges[:-1], np.diff(edges), edges[:-1] - selection.start
        else:
            firsts, counts, places = selection, np.ones_like(selection), np.arange(len(selection))
        index, within = np.divmod(firsts, per_entry)
        offsets = self.rows.whole_offsets[column.name] + within * row_bytes
        table = np.stack([index, offsets, counts * row_bytes, places * row_bytes], 1).astype(np.int64, copy=False)
        return Runs(self.entries, table, dense=isinstance(selection, range))
