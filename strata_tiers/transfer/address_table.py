"""Where a live sequence's rows are in RAM: its block table, that table's copy on each card, and each part's place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .device import WORD_BYTES, Device

Integers = NDArray[np.int64]
Selection = range | Integers  # Rows of a part: a range of them, or their numbers.

LEAST_DEVICE_BLOCKS = 4096  # A table on a device starts with room for this many addresses.
PAGEABLE = 1  # On a device, the address of a block that is in RAM but not pinned. native/kernels.cu has it too.
NO_ROWS = range(0)


class AddressTable:
    """The RAM address of each block of each entry, in order. An entry that is not in RAM has zeros."""

    def __init__(self, entry_blocks: int, block_bytes: int) -> None:
        self.entry_blocks = entry_blocks
        self.block_bytes = block_bytes
        self.addresses = np.zeros(0, np.int64)
        self.copies: list[DeviceTable] = []
        self._buffer = self.addresses  # `addresses` is the start of this array, which has room to grow.

    def set_from(self, first: int, addresses: Sequence[int]) -> None:
        """Replace everything from entry number `first` on."""
        start = first * self.entry_blocks
        end = start + len(addresses)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[start:end] = addresses
        self.addresses = self._buffer[:end]
        for copy in self.copies:
            if copy.stale_from is None or first < copy.stale_from:
                copy.stale_from = first


class DeviceTable:
    """An `AddressTable`'s copy on a device, through which kernels find a live sequence's rows.

    For each block it has the address at which that device's kernels see the block, or PAGEABLE, or 0 for one on disk.
    """

    def __init__(self, table: AddressTable, device: Device) -> None:
        self._table = table
        self._device = device
        self.address = 0
        self._capacity_blocks = 0
        self.stale_from: int | None = 0  # The first entry that is out of date, or None if the copy is current.
        self.has_rows_on_disk = False
        self.has_pageable_rows = False
        self.is_pageable = np.zeros(0, bool)  # For each block.
        self._releases_seen = 0
        self._allocations: list[int] = []  # All are kept until `close`: queued kernels may read an outgrown table.
        table.copies.append(self)

    def mark_stale_if_ram_was_freed(self) -> None:
        """If another sequence has let go of pinned RAM, have the next update try to pin this one's blocks again."""
        if self._releases_seen != self._device.pinning_releases:
            self.stale_from = 0

    def pin(self) -> None:
        """Pin the table's blocks, as far as there is room. Call it before `update`, and without the device entered."""
        addresses = self._table.addresses
        if self.has_pageable_rows:
            self.mark_stale_if_ram_was_freed()
        self._releases_seen = self._device.pinning_releases
        self._device.keep_pinned(self, addresses[addresses != 0])

    def update(self, stream: int) -> None:
        """Send what is out of date. Call it with the device entered."""
        table = self._table
        device = self._device
        if len(table.addresses) > self._capacity_blocks:
            capacity_blocks = max(LEAST_DEVICE_BLOCKS, 2 * len(table.addresses))
            self.address = device.allocate(WORD_BYTES * capacity_blocks)
            self._allocations.append(self.address)
            self._capacity_blocks = capacity_blocks
            self.stale_from = 0
        first = (self.stale_from or 0) * table.entry_blocks
        blocks = table.addresses[first:].copy()
        in_ram = blocks != 0
        blocks[in_ram] = device.reach(blocks[in_ram].tolist())
        is_pageable = in_ram & (blocks == 0)  # `reach` gives 0 for a block that is not pinned.
        blocks[is_pageable] = PAGEABLE
        self.is_pageable = np.concatenate([self.is_pageable[:first], is_pageable])
        self.has_pageable_rows = bool(self.is_pageable.any())
        self.has_rows_on_disk = not table.addresses.all()
        if len(blocks):
            device.write(self.address + WORD_BYTES * first, blocks, stream)
        self.stale_from = None

    def close(self) -> None:
        self._device.keep_pinned(self, np.zeros(0, np.int64))
        with self._device:
            while self._allocations:
                self._device.free(self._allocations.pop())


class Spans(NamedTuple):
    """Runs of a part's bytes, none of which crosses the end of a block. Each array has an item for each run."""

    block: Integers  # Its index in the address table.
    offset: Integers  # In that block.
    size: Integers
    start: Integers  # In the engine's array.

    def where(self, chosen: NDArray[np.bool_] | Integers) -> Spans:
        return Spans(self.block[chosen], self.offset[chosen], self.size[chosen], self.start[chosen])

    def within(self, from_byte: int, to_byte: int) -> Spans:
        """The spans, trimmed to what lies between two bytes of the engine's array."""
        start: Integers = np.maximum(self.start, from_byte)
        end: Integers = np.minimum(self.start + self.size, to_byte)
        return Spans(self.block, self.offset + (start - self.start), end - start, start).where(start < end)


@dataclass(eq=False, slots=True)
class LivePart:
    """One part of a live sequence, such as a layer's keys, and where its rows lie in the sequence's entries."""

    name: str
    view: int  # The number of its array among a call's views.
    table: AddressTable
    offset: int  # Of the part's first row in an entry.
    row_bytes: int
    entry_rows: int  # How many of the part's rows an entry holds.
    every: int  # The part has one row for this many tokens.
    stage: int | None
    optional: bool
    filled: int = 0  # How many rows it has so far.

    def spans(self, rows: Selection, not_needed: range = NO_ROWS) -> Spans:
        """Where these rows are in the blocks.

        Numbers that name no row are left out. So is a run of rows that lies wholly within `not_needed`.
        """
        # First come runs of rows, each within one entry. `places` has the row of the array at which each run begins.
        entry_rows = self.entry_rows
        if isinstance(rows, range):
            edges = np.arange(rows.start // entry_rows, -(-rows.stop // entry_rows) + 1) * entry_rows
            edges = np.minimum(np.maximum(edges, rows.start), rows.stop)
            firsts, ends = edges[:-1], edges[1:]
            places = firsts - rows.start
            is_needed = firsts < ends
        else:
            firsts, ends = rows, rows + 1
            places = np.arange(len(rows))
            is_needed = (rows >= 0) & (rows < self.filled)
        is_needed &= (firsts < not_needed.start) | (ends > not_needed.stop)
        firsts, ends, places = firsts[is_needed], ends[is_needed], places[is_needed]

        entry, row_in_entry = np.divmod(firsts, entry_rows)
        entry_bytes = self.table.entry_blocks * self.table.block_bytes
        return _cut_at_ends_of_blocks(
            at=entry * entry_bytes + self.offset + row_in_entry * self.row_bytes,
            size=(ends - firsts) * self.row_bytes,
            start=places * self.row_bytes,
            block_bytes=self.table.block_bytes,
        )

    def addresses_of(self, spans: Spans) -> Integers:
        return self.table.addresses[spans.block] + spans.offset


def _cut_at_ends_of_blocks(at: Integers, size: Integers, start: Integers, block_bytes: int) -> Spans:
    """Turn runs of bytes into spans. `at` is where each run begins, as if the table's blocks lay end to end."""
    rounds: list[Spans] = []  # Each round takes, of every run that is left, the bytes up to the end of a block.
    while True:
        block, offset = np.divmod(at, block_bytes)
        taken = np.minimum(size, block_bytes - offset)
        rounds.append(Spans(block, offset, taken, start))
        goes_on = size > taken
        at = (at + taken)[goes_on]
        size = (size - taken)[goes_on]
        start = (start + taken)[goes_on]
        if not len(at):
            break
    if len(rounds) == 1:
        return rounds[0]
    return Spans(*map(np.concatenate, zip(*rounds, strict=True)))
