"""A live sequence's reads and appends when some of its rows are in RAM that CUDA has not pinned.

A kernel cannot reach such rows. So the read or append is cut into windows that fit half of the bounce ring, and in
each window the native core copies those rows between RAM and the ring. The kernel finds every other row as usual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .address_table import DeviceTable, Integers, LivePart, Spans
from .bounce import BounceRing
from .jobs import runs_of
from .rows import RowMove
from .window import ALIGN_BYTES


class PageableRows(NamedTuple):
    """One part of a launch, and the runs of its rows that the kernel will look for in the bounce ring."""

    part: LivePart
    rows: RowMove
    spans: Spans

    @staticmethod
    def of(
        part: LivePart, table: DeviceTable, rows: RowMove, numbers: Integers | None, *, append: bool
    ) -> PageableRows:
        wanted = range(rows.first, rows.first + rows.length) if numbers is None else numbers
        if append:
            spans = part.spans(wanted)
        else:  # The kernel reads resident rows from VRAM.
            spans = part.spans(wanted, not_needed=range(rows.resident_from, rows.resident_to))
        return PageableRows(part, rows, spans.where(table.is_pageable[spans.block]))


class BounceWindow(NamedTuple):
    """One launch, and the runs of bytes that the host copies between pageable RAM and the bounce ring for it."""

    launch: list[RowMove]
    in_ram: Integers
    in_ring: Integers
    sizes: Integers

    def runs_to_ring(self) -> Integers:
        return runs_of(self.in_ring, self.in_ram, self.sizes)

    def runs_to_ram(self) -> Integers:
        return runs_of(self.in_ram, self.in_ring, self.sizes)


def bounce_windows(parts: Sequence[PageableRows], ring: BounceRing) -> Iterator[BounceWindow]:
    """Cut a launch into windows. Each takes the ring's next half, of which every part has an equal share."""
    share = ring.half_bytes // len(parts) // ALIGN_BYTES * ALIGN_BYTES
    longest = max([each.rows.length * each.rows.row_bytes for each in parts])
    for from_byte in range(0, longest, share):
        bounce = ring.next_half()
        launch = []
        in_ram, in_ring, sizes = [], [], []
        for part, rows, all_spans in parts:
            spans = all_spans if longest <= share else all_spans.within(from_byte, from_byte + share)
            launch.append(rows._replace(from_byte=from_byte, to_byte=from_byte + share, bounce=bounce))
            in_ram.append(part.addresses_of(spans))
            in_ring.append(bounce + spans.start - from_byte)
            sizes.append(spans.size)
            bounce += share
        yield BounceWindow(launch, np.concatenate(in_ram), np.concatenate(in_ring), np.concatenate(sizes))
