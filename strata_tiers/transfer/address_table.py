"""Where a live sequence's rows are in RAM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .device import Device

Integers = NDArray[np.int64]
Selection = range | Integers

LEAST_DEVICE_BLOCKS = 4096
PAGEABLE = 1  # On a device, the address of a block that is in RAM but not pinned. native/kernels.cu has it too.
NO_ROWS = range(0)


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
    """A block table's copy on a device.

    For each block it has the address at which that device's kernels see it, or PAGEABLE, or 0 if it is on disk.
    """

    def __init__(self, table: AddressTable, device: Device) -> None:
        self._table, self._device = table, device
        self.address = self._capacity = 0
        self.stale_from: int | None = 0  # The first entry that is out of date.
        self.has_rows_on_disk = self.has_pageable_rows = False
        self.is_pageable = np.zeros(0, bool)  # For each block.
        self._releases_seen = 0
        self._allocations: list[int] = []  # Queued kernels may still read an outgrown table.
        table.copies.append(self)

    def mark_stale_if_ram_was_freed(self) -> None:
        """If another sequence has let go of pinned RAM, have the next update try to pin this one's blocks again."""
        if self._releases_seen != self._device.pinning_releases:
            self.stale_from = 0

    def pin(self) -> None:
        """Call before `update`, and without the device entered."""
        addresses = self._table.addresses
        if self.has_pageable_rows:
            self.mark_stale_if_ram_was_freed()
        self._releases_seen = self._device.pinning_releases
        self._device.keep_pinned(self, addresses[addresses != 0])

    def update(self, stream: int) -> None:
        """Send what is out of date. Call it with the device entered."""
        table, device = self._table, self._device
        if len(table.addresses) > self._capacity:
            capacity = max(LEAST_DEVICE_BLOCKS, 2 * len(table.addresses))
            self._allocations.append(device.allocate(8 * capacity))
            self.address, self._capacity, self.stale_from = self._allocations[-1], capacity, 0
        first = (self.stale_from or 0) * table.entry_blocks
        blocks = table.addresses[first:].copy()
        in_ram = blocks != 0
        blocks[in_ram] = device.reach(blocks[in_ram].tolist())
        is_pageable = in_ram & (blocks == 0)  # `reach` gives 0 for a block that is not pinned.
        blocks[is_pageable] = PAGEABLE
        self.is_pageable = np.concatenate([self.is_pageable[:first], is_pageable])
        self.has_pageable_rows, self.has_rows_on_disk = bool(self.is_pageable.any()), not table.addresses.all()
        if len(blocks):
            device.write(self.address + 8 * first, blocks, stream)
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
        """What lies between two bytes of the array."""
        start: Integers = np.maximum(self.start, from_byte)
        end: Integers = np.minimum(self.start + self.size, to_byte)
        return Spans(self.block, self.offset + (start - self.start), end - start, start).where(start < end)


@dataclass(eq=False, slots=True)
class LivePart:
    """One part of a live sequence. Each entry has `entry_rows` of its rows, from `offset`."""

    name: str
    view: int
    table: AddressTable
    offset: int
    row_bytes: int
    entry_rows: int
    every: int
    stage: int | None
    optional: bool
    filled: int = 0

    def spans(self, rows: Selection, not_needed: range = NO_ROWS) -> Spans:
        """Where the rows are. Numbers that name no row are left out, and so are runs of rows that are `not_needed`."""
        per_entry, row_bytes, block_bytes = self.entry_rows, self.row_bytes, self.table.block_bytes
        if isinstance(rows, range):
            edges = np.arange(rows.start // per_entry, -(-rows.stop // per_entry) + 1) * per_entry
            edges = np.minimum(np.maximum(edges, rows.start), rows.stop)
            firsts, ends, places = edges[:-1], edges[1:], edges[:-1] - rows.start
            is_needed = firsts < ends
        else:
            firsts, ends, places = rows, rows + 1, np.arange(len(rows))
            is_needed = (rows >= 0) & (rows < self.filled)
        is_needed &= (firsts < not_needed.start) | (ends > not_needed.stop)
        firsts, ends, places = firsts[is_needed], ends[is_needed], places[is_needed]
        entry, within = np.divmod(firsts, per_entry)
        # As if the table's blocks lay end to end.
        at = entry * (self.table.entry_blocks * block_bytes) + self.offset + within * row_bytes
        size, start, cuts = (ends - firsts) * row_bytes, places * row_bytes, list[Spans]()
        while len(at) or not cuts:  # Cut the runs that cross the end of a block.
            block, offset = np.divmod(at, block_bytes)
            count = np.minimum(size, block_bytes - offset)
            cuts.append(Spans(block, offset, count, start))
            longer = size > count
            at, size, start = (at + count)[longer], (size - count)[longer], (start + count)[longer]
        return cuts[0] if len(cuts) == 1 else Spans(*map(np.concatenate, zip(*cuts, strict=True)))

    def addresses_of(self, spans: Spans) -> Integers:
        return self.table.addresses[spans.block] + spans.offset
