"""What the `move_rows` kernel is told about one part of a live sequence. native/kernels.cu has the same fields."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .views import View


class DeviceNumbers(NamedTuple):
    """Row numbers that the host has not seen: `length` integers of 4 or 8 bytes, `stride` apart."""

    address: int
    length: int
    item_bytes: int
    stride: int
    device: int
    stream: int


Numbers = NDArray[np.int64] | DeviceNumbers


class Rows(NamedTuple):
    """A row is read from the nearest place that has it: the resident window, the rows fetched ahead, or RAM."""

    view: View  # The engine's array.
    first: int  # The first row, unless numbers are given.
    length: int
    filled: int  # A row from here on, or a negative one, reads as zeros.

    table: int  # The address of the block table, which has `entry_blocks` addresses for each entry.
    entry_blocks: int
    block_bytes: int
    offset: int  # Of the part in an entry.
    row_bytes: int
    entry_rows: int

    ring: int  # The resident window has row r at place r % ring_rows.
    ring_rows: int
    resident_from: int
    resident_to: int
    keep_from: int  # Rows from here on are stored in the window as they pass.

    ahead: int
    ahead_from: int
    ahead_to: int

    def in_vram(self, numbers: Numbers | None) -> int:
        """How many of the rows that are read are known to be in the window or fetched ahead."""
        count, first, end = 0, self.first, self.first + self.length
        overlaps = self.resident_from < self.resident_to and self.resident_from < self.ahead_to
        ahead_to = self.resident_from if overlaps else self.ahead_to
        for start, stop in (self.resident_from, self.resident_to), (self.ahead_from, ahead_to):
            if numbers is None and start < end and first < stop and start < stop:
                count += (stop if stop < end else end) - (start if start > first else first)
            elif start < stop and isinstance(numbers, np.ndarray):
                count += int(np.count_nonzero((numbers >= start) & (numbers < stop)))
        return count
