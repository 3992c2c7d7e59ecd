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


Numbers = NDArray[np.int64] | DeviceNumbers  # The rows of a sparse read.


class RowMove(NamedTuple):
    """What one launch reads or appends of one part, and where that part's rows are.

    A row is read from the nearest place that has it: the resident window, the rows fetched ahead, or RAM. An append
    writes to RAM and to the resident window.
    """

    # The rows to move.
    view: View  # The engine's array.
    first: int  # The first row, unless numbers are given.
    length: int
    filled: int  # A row from here on, or a negative one, reads as zeros.

    # RAM.
    table: int  # The address of the block table, which has `entry_blocks` addresses for each entry.
    entry_blocks: int
    block_bytes: int
    offset: int  # Of the part in an entry.
    row_bytes: int
    entry_rows: int

    # The resident window.
    ring: int = 0  # The address of the part's ring, which has row r at place r % ring_rows.
    ring_rows: int = 0
    resident_from: int = 0
    resident_to: int = 0
    keep_from: int = NEVER  # Rows from here on are stored in the ring as they pass.

    # The rows that were fetched ahead.
    ahead: int = 0  # The address of row `ahead_from`.
    ahead_from: int = 0
    ahead_to: int = 0

    # For rows in pageable RAM: see pageable_rows.py.
    from_byte: int = 0  # The launch moves only these bytes of the array.
    to_byte: int = NEVER
    bounce: int = 0  # Pinned memory that stands in for pageable blocks. It is laid out like the array from `from_byte`.

    # For plans: the address of a count of the part's written rows. An append raises the count, unless an earlier
    # append is missing.
    receipt: int = 0

    def words(self) -> list[int]:
        """The `RowMove` struct of native/kernels.cu."""
        return [*self.view.words(), *self[1:]]

    def in_vram(self, numbers: Numbers | None) -> int:
        """How many of the rows that are read are known to be in the resident window or fetched ahead."""
        ahead_to = self.ahead_to
        if self.resident_from < self.resident_to and self.resident_from < ahead_to:
            ahead_to = self.resident_from  # So that no row counts twice.
        first = self.first
        end = first + self.length
        count = 0
        for start, stop in (self.resident_from, self.resident_to), (self.ahead_from, ahead_to):
            if start >= stop:
                continue
            if numbers is None:
                if start < end and first < stop:
                    # This runs for each layer of each token, and `min` and `max` would be two more calls.
                    low = start if start > first else first
                    high = stop if stop < end else end
                    count += high - low
            elif isinstance(numbers, np.ndarray):
                count += int(np.count_nonzero((numbers >= start) & (numbers < stop)))
        return count


ROW_MOVE_WORDS = VIEW_WORDS + len(RowMove._fields) - 1  # Every field but the view is one word.


def column_of(field: str) -> int:
    """The place of a field among `RowMove.words()`."""
    return VIEW_WORDS + RowMove._fields.index(field) - 1
