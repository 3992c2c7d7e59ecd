"""What the `move_rows` kernel is told about one part of a live sequence. native/kernels.cu has the same fields."""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .views import VIEW_WORDS, View

NEVER = sys.maxsize  # A row or a byte that is never reached.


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

    ring: int = 0  # The resident window has row r at place r % ring_rows.
    ring_rows: int = 0
    resident_from: int = 0
    resident_to: int = 0
    keep_from: int = NEVER  # Rows from here on are stored in the window as they pass.

    ahead: int = 0
    ahead_from: int = 0
    ahead_to: int = 0

    from_byte: int = 0  # The launch moves only these bytes of the array.
    to_byte: int = NEVER
    bounce: int = 0  # Pinned memory that stands in for pageable blocks. It is laid out like the array from `from_byte`.
    # The address of a count of the part's written rows. An append raises it, unless an earlier append is missing.
    receipt: int = 0

    def words(self) -> list[int]:
        """The `Rows` struct of native/kernels.cu."""
        return [*self.view.words(), *self[1:]]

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


ROWS_WORDS = VIEW_WORDS + len(Rows._fields) - 1


def column_of(field: str) -> int:
    """The place of a field among `Rows.words()`."""
    return VIEW_WORDS + Rows._fields.index(field) - 1
