"""Where a live sequence's rows are in RAM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Selection = range | Integers


class BlockTable:
    """The RAM address of each block of each entry, in order. An entry that is not in RAM has zeros."""

    def __init__(self, entry_blocks: int, block_bytes: int) -> None:
        self.entry_blocks, self.block_bytes = entry_blocks, block_bytes
        self.addresses: list[int] = []
        # For each copy of the table, such as a device's, the first entry in which it is out of date.
        self.stale_from: dict[object, int] = {}
        self._array = np.zeros(0, np.int64)

    def set_from(self, first: int, addresses: Sequence[int]) -> None:
        """Replace everything from entry number `first` on."""
        self.addresses[first * self.entry_blocks :] = addresses
        for copy in {self, *self.stale_from}:
            self.stale_from[copy] = min(first, self.stale_from.get(copy, first))

    def as_array(self) -> Integers:
        if (first := self.stale_from.pop(self, None)) is not None:
            start = first * self.entry_blocks
            self._array = np.concatenate([self._array[:start], np.array(self.addresses[start:], np.int64)])
        return self._array


@dataclass(eq=False, slots=True)
class LivePart:
    """One part of a live sequence. Each entry has `entry_rows` of its rows, from `offset`."""

    view: int
    table: BlockTable
    offset: int
    row_bytes: int
    entry_rows: int
    every: int
    stage: int | None
    optional: bool
    filled: int = 0

    def spans(self, rows: Selection) -> Integers:
        """Where the rows are, as runs of bytes: (index in the table, offset in that block, size, start in the array).

        Numbers that name no row are left out.
        """
        per_entry, row_bytes, block_bytes = self.entry_rows, self.row_bytes, self.table.block_bytes
        if isinstance(rows, range):
            edges = np.arange(rows.start // per_entry, -(-rows.stop // per_entry) + 1) * per_entry
            edges = edges.clip(rows.start, rows.stop)
            firsts, counts, places = edges[:-1], np.diff(edges), edges[:-1] - rows.start
        else:
            places = np.flatnonzero((rows >= 0) & (rows < self.filled))
            firsts, counts = rows[places], np.ones_like(places)
        entry, within = np.divmod(firsts, per_entry)
        # As if the table's blocks lay end to end.
        at = entry * (self.table.entry_blocks * block_bytes) + self.offset + within * row_bytes
        size, start, cuts = counts * row_bytes, places * row_bytes, [np.zeros((0, 4), np.int64)]
        while len(at):  # Cut the runs that cross the end of a block.
            block, offset = np.divmod(at, block_bytes)
            count = np.minimum(size, block_bytes - offset)
            cuts.append(np.stack([block, offset, count, start], 1))
            longer = size > count
            at, size, start = (at + count)[longer], (size - count)[longer], (start + count)[longer]
        return np.concatenate(cuts)
