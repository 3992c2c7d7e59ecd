"""Where a live sequence's rows are in RAM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .device import Device

Integers = NDArray[np.int64]
Selection = range | Integers

LEAST_DEVICE_BLOCKS = 4096


class AddressTable:
    """The RAM address of each block of each entry, in order. An entry that is not in RAM has zeros."""

    def __init__(self, entry_blocks: int, block_bytes: int) -> None:
        self.entry_blocks, self.block_bytes = entry_blocks, block_bytes
        self.addresses = np.zeros(0, np.int64)
        self.copies: list[DeviceTable] = []
        self._room = self.addresses

    def set_from(self, first: int, addresses: Sequence[int]) -> None:
        """Replace everything from entry number `first` on."""
        start = first * self.entry_blocks
        if (end := start + len(addresses)) > len(self._room):
            self._room = np.resize(self._room, 2 * end)
        self._room[start:end] = addresses
        self.addresses = self._room[:end]
        for copy in self.copies:
            copy.stale_from = first if copy.stale_from is None else min(first, copy.stale_from)


class DeviceTable:
    """A block table's copy on a device, with the addresses at which kernels see the blocks. It needs that entered."""

    def __init__(self, table: AddressTable, device: Device) -> None:
        self._table, self._device = table, device
        self.address = self._capacity = 0
        self.stale_from: int | None = 0  # The first entry that is out of date.
        self.unreachable: list[int] = []  # The entries that are not in RAM, or not in pinned RAM, in order.
        self._allocations: list[int] = []  # Queued kernels may still read an outgrown table.
        table.copies.append(self)

    def update(self, stream: int) -> None:
        table, device = self._table, self._device
        if len(table.addresses) > self._capacity:
            capacity = max(LEAST_DEVICE_BLOCKS, 2 * len(table.addresses))
            self._allocations.append(device.allocate(8 * capacity))
            self.address, self._capacity, self.stale_from = self._allocations[-1], capacity, 0
        first = self.stale_from or 0
        blocks = table.addresses[first * table.entry_blocks :].copy()
        blocks[blocks != 0] = device.reach(blocks[blocks != 0].tolist())
        entries = blocks.reshape(-1, table.entry_blocks)
        entries[missing := np.flatnonzero(~entries.all(1))] = 0
        self.unreachable = [entry for entry in self.unreachable if entry < first] + (first + missing).tolist()
        if len(blocks):
            device.write(self.address + 8 * first * table.entry_blocks, blocks, stream)
        self.stale_from = None

    def close(self) -> None:
        while self._allocations:
            self._device.free(self._allocations.pop())


@dataclass(eq=False, slots=True)
class LivePart:
    """One part of a live sequence. Each entry has `entry_rows` of its rows, from `offset`."""

    view: int
    table: AddressTable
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
