"""A live sequence on one device: its block tables there, a window of its latest rows, and rows fetched ahead.

RAM has every row, and kernels reach it through the block table. A read or an append is one launch, and the host waits
for none of them. Each waits for the one before, on whichever stream, so one event stands for them all.
"""

from __future__ import annotations

import math
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..tiers.vram import Slot
from .block_table import BlockTable, LivePart
from .device import Event
from .link import Lane, Link
from .rows import DeviceNumbers, Numbers, Rows
from .views import View

AHEAD_SHARE = 4  # A sequence that outgrows its window uses one part in this many of the arena to fetch ahead.
LEAST_TABLE_BLOCKS = 4096
LEAST_WINDOW_TOKENS = 1024
_ALIGN_BYTES = 16
_NEVER = sys.maxsize


def _aligned(size: int) -> int:
    return -(-size // _ALIGN_BYTES) * _ALIGN_BYTES


def window_bytes(parts: Iterable[tuple[int, int]], tokens: int) -> int:
    """The VRAM for a window of parts, each given as (bytes a row, tokens a row)."""
    return sum(_aligned(tokens // every * row_bytes) for row_bytes, every in parts)


@dataclass(slots=True)
class _Ring:
    """A part's place in the window. It has the rows from `start` to `stop`."""

    address: int = 0
    rows: int = 0
    start: int = 0
    stop: int = 0


class _DeviceTable:
    def __init__(self) -> None:
        self.address = self.capacity = 0
        self.unreachable: list[int] = []  # The entries that are not in RAM, or not in pinned RAM, in order.


class Resident:
    def __init__(self, link: Link, parts: Sequence[LivePart], most_tokens: int | None, tally: Counter[str]) -> None:
        """`parts` are those that may come to this device, in the layout's order."""
        self._link, self._device, self._parts, self._tally = link, link.device, parts, tally
        self._most_tokens = _NEVER if most_tokens is None else most_tokens
        self.last: Event | None = None
        self._tables: dict[BlockTable, _DeviceTable] = {}
        self._allocations: list[int] = []
        self._loan: list[Slot[Event]] = []
        self._sized_for = 0
        self._rings = {part: _Ring() for part in parts}
        self._ahead_address = self._ahead_bytes = 0
        self._ahead: dict[LivePart, tuple[int, int, int]] = {}  # (address, first row, end)
        self._just_read: tuple[LivePart, ...] = ()
        self._read_after: dict[tuple[LivePart, ...], tuple[LivePart, ...]] = {}

    # Keeping up with the sequence.

    def prepare(self, parts: Iterable[LivePart], stream: int) -> dict[LivePart, list[int]]:
        """Call before each read or append. Returns the entries that kernels cannot reach, by part."""
        unreachable = {}
        for part in parts:
            if part.table not in self._tables or part.table.stale_from[self] != _NEVER:
                self._send_table(part.table, stream)
                tokens = len(part.table.addresses) // part.table.entry_blocks * part.entry_rows * part.every
                if tokens > self._sized_for and not part.optional:
                    self._resize(tokens, stream)
            if entries := self._tables[part.table].unreachable:
                unreachable[part] = entries
        return unreachable

    def _send_table(self, table: BlockTable, stream: int) -> None:
        device, own = self._device, self._tables.setdefault(table, _DeviceTable())
        first = table.stale_from.setdefault(self, 0)
        with device:
            if len(table.addresses) > own.capacity:  # Queued kernels may read the old one, so it stays until `close`.
                capacity = max(LEAST_TABLE_BLOCKS, 2 * len(table.addresses))
                self._allocations.append(device.allocate(8 * capacity))
                own.address, own.capacity = self._allocations[-1], capacity
                first = table.stale_from[self] = 0
            blocks = np.array(table.addresses[first * table.entry_blocks :], np.int64)
            blocks[blocks != 0] = device.reach(blocks[blocks != 0].tolist())
            entries = blocks.reshape(-1, table.entry_blocks)
            entries[missing := np.flatnonzero(~entries.all(1))] = 0
            own.unreachable = [entry for entry in own.unreachable if entry < first] + (first + missing).tolist()
            if len(blocks):
                device.wait(stream, [self.last])
                device.write(own.address + 8 * first * table.entry_blocks, blocks, stream)
                self.last = device.record(stream)
        table.stale_from[self] = _NEVER

    def _resize(self, tokens: int, stream: int) -> None:
        """Borrow a window that lasts until the sequence is twice as long, so that a short one leaves the cache be."""
        arena, sizes = self._link.arena, [(part.row_bytes, part.every) for part in self._parts]
        enough = max(LEAST_WINDOW_TOKENS, 2 * tokens)
        wanted = min(enough, self._most_tokens)
        blocks = math.ceil(window_bytes(sizes, wanted) / arena.block_bytes)
        with self._device:
            arena.take_back(self._loan, self.last)
            self._loan = arena.lend(blocks + (arena.blocks // AHEAD_SHARE if wanted < enough else 0))
            self._device.wait(stream, {self.last, *(slot.last_use for slot in self._loan)})
            self.last = self._device.record(stream)
        lent = len(self._loan)
        outgrown = wanted < enough or lent < blocks
        ahead_blocks = max(lent - blocks, lent // AHEAD_SHARE) if outgrown else 0
        self._sized_for = _NEVER if outgrown and lent else enough
        self._ahead, self._ahead_bytes = {}, ahead_blocks * arena.block_bytes
        self._ahead_address = self._loan[0].address if lent else 0
        address, room = self._ahead_address + self._ahead_bytes, (lent - ahead_blocks) * arena.block_bytes
        fitting = bisect_right(range(1, wanted + 1), room, key=lambda count: window_bytes(sizes, count))
        for part in self._parts:
            self._rings[part] = _Ring(address, fitting // part.every)
            address += window_bytes([(part.row_bytes, part.every)], fitting)

    def cut(self) -> None:
        """Forget the copies of rows that the sequence no longer has."""
        self._ahead = {}
        for part, ring in self._rings.items():
            ring.start, ring.stop = min(ring.start, part.filled), min(ring.stop, part.filled)

    def resident_rows(self, part: LivePart) -> range:
        return range(self._rings[part].start, self._rings[part].stop)

    # Launches.

    def _rows(self, part: LivePart, view: View, first: int, length: int, filled: int, keep_from: int) -> Rows:
        table, ring = part.table, self._rings[part]
        return Rows(
            view, first, length, filled,
            self._tables[table].address, table.entry_blocks, table.block_bytes,
            part.offset, part.row_bytes, part.entry_rows,
            ring.address, ring.rows, ring.start, ring.stop, keep_from,
            *self._ahead.get(part, (0, 0, 0)),
        )  # fmt: skip

    def _launch(
        self, parts: Sequence[Rows], numbers: Numbers | None, stream: int, after: Iterable[Event], append: bool = False
    ) -> Event:
        """Needs the device entered."""
        self._device.wait(stream, {self.last, *after})
        try:
            self._device.move_rows(parts, numbers, stream, append=append)
        finally:
            self.last = self._device.record(stream)
        return self.last

    def append(self, lane: Lane, counts: Mapping[LivePart, int]) -> Event:
        """Write rows to RAM and to the window. The caller then adds them to `filled`, or on failure calls `cut`."""
        launch = []
        for part, count in counts.items():
            ring, end = self._rings[part], part.filled + count
            start = ring.start if ring.stop == part.filled else part.filled  # Else rows were added from elsewhere.
            ring.start = ring.stop = 0  # Until the launch is queued.
            launch.append((start, self._rows(part, lane.views[part.view], part.filled, count, end, end - ring.rows)))
            self._tally["pcie_bytes"] += count * part.row_bytes
        with self._device:
            done = self._launch([rows for _, rows in launch], None, lane.stream, (), append=True)
        for part, (start, rows) in zip(counts, launch, strict=True):
            self._rings[part].start, self._rings[part].stop = max(start, rows.keep_from), rows.filled
        return done

    def read_ranges(self, lane: Lane, ranges: Mapping[LivePart, range], after: Iterable[Event], ahead: slice) -> None:
        """Rows that belong in the window stay there as they pass. Then that slice of the next parts is fetched."""
        launch, kept = [], []
        for part, rows in ranges.items():
            ring, oldest = self._rings[part], part.filled - self._rings[part].rows
            # The kernel does not see unreachable rows, and the caller counts on those that the window has now.
            keep_from = _NEVER if self._tables[part.table].unreachable else max(rows.start, oldest)
            if keep_from < rows.stop and not ring.start <= keep_from <= rows.stop <= ring.stop:
                ring.start = max(ring.start, oldest)
                if keep_from > ring.stop or rows.stop < ring.start or ring.start >= ring.stop:
                    ring.start = ring.stop = keep_from
                kept.append((ring, min(ring.start, keep_from), max(ring.stop, rows.stop)))
            view, length = lane.views[part.view], rows.stop - rows.start
            launch.append(self._rows(part, view, rows.start, length, part.filled, keep_from))
        with self._device:
            self._launch(launch, None, lane.stream, after)
            for ring, start, stop in kept:
                ring.start, ring.stop = start, stop
            self._fetch_ahead(tuple(ranges), ahead)
        self._count(launch, None)

    def read_numbers(self, lane: Lane, parts: Iterable[LivePart], numbers: Numbers, after: Iterable[Event]) -> None:
        length = numbers.length if isinstance(numbers, DeviceNumbers) else len(numbers)
        launch = [self._rows(part, lane.views[part.view], 0, length, part.filled, _NEVER) for part in parts]
        with self._device:
            self._launch(launch, numbers, lane.stream, after)
        self._count(launch, numbers)

    def _count(self, launch: Iterable[Rows], numbers: Numbers | None) -> None:
        """Rows whose numbers the host never saw count as read from RAM."""
        for rows in launch:
            near = rows.in_vram(numbers)
            self._tally["vram_bytes"] += near * rows.row_bytes
            self._tally["ram_bytes"] += (rows.length - near) * rows.row_bytes
            self._tally["pcie_bytes"] += (rows.length - near) * rows.row_bytes
            self._link.arena.hits += -(-near // rows.entry_rows)

    def _fetch_ahead(self, just_read: tuple[LivePart, ...], rows: slice) -> None:
        """While the engine computes, bring in the same rows of the parts that it will read next.

        Those are the ones that came next last time, or at first those that follow in the layout.
        """
        self._read_after[self._just_read], self._just_read = just_read, just_read
        if not self._ahead_bytes or not (following := self._read_after.get(just_read) or self._next_in_layout()):
            return
        share = self._ahead_bytes // len(following) // _ALIGN_BYTES * _ALIGN_BYTES
        ahead, address = {}, self._ahead_address
        for part in following:
            wanted = range(part.filled)[rows]
            stop = min(wanted.stop, part.filled - self._rings[part].rows, wanted.start + share // part.row_bytes)
            is_current = part.table in self._tables and part.table.stale_from[self] == _NEVER
            if wanted.start < stop and is_current and not self._tables[part.table].unreachable:
                ahead[part] = (address, wanted.start, stop)
            address += share
        if ahead and ahead != self._ahead:
            self._ahead, launch = {}, []
            for part, (address, start, stop) in ahead.items():
                launch.append(self._rows(part, View(address, share), start, stop - start, part.filled, _NEVER))
                self._tally["pcie_bytes"] += (stop - start) * part.row_bytes
            self._launch(launch, None, self._device.ahead_stream, ())
            self._ahead = ahead

    def _next_in_layout(self) -> tuple[LivePart, ...]:
        if (last := self._just_read[-1]).optional:
            return ()
        order = [part for part in self._parts if not part.optional]
        after = order.index(last) + 1
        return tuple((order[after:] + order[:after])[: len(self._just_read)])

    def close(self) -> None:
        """Call once `last` is done."""
        with self._device:
            self._link.arena.take_back(self._loan, None)
            self._loan = []
            while self._allocations:
                self._device.free(self._allocations.pop())
