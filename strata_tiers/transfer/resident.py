"""A live sequence on one device: its block tables there, a window of its latest rows, and rows fetched ahead.

RAM has every row, and kernels reach it through the block table. A read or an append is one launch, and the host waits
for none of them. Each waits for the one before, on whichever stream, so one event stands for them all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from .address_table import DeviceTable, LivePart
from .device import Event
from .link import Lane, Link
from .rows import DeviceNumbers, Numbers, Rows
from .views import View
from .window import ALIGN_BYTES, NEVER, Window


class Resident:
    def __init__(self, link: Link, parts: Sequence[LivePart], most_tokens: int | None, tally: Counter[str]) -> None:
        """`parts` are those that may come to this device, in the layout's order."""
        self._link, self._device, self._parts, self._tally = link, link.device, parts, tally
        self.last: Event | None = None
        self._tables = {table: DeviceTable(table, link.device) for table in {part.table for part in parts}}
        self._window = Window(link.arena, parts, most_tokens)
        self._rings = self._window.rings
        self._ahead: dict[LivePart, tuple[int, int, int]] = {}  # (address, first row, end)
        self._just_read: tuple[LivePart, ...] = ()
        self._read_after: dict[tuple[LivePart, ...], tuple[LivePart, ...]] = {}

    # Keeping up with the sequence.

    def prepare(self, parts: Iterable[LivePart], stream: int) -> dict[LivePart, list[int]]:
        """Call before each read or append. Returns the entries that kernels cannot reach, by part."""
        unreachable = {}
        for part in parts:
            if (table := self._tables[part.table]).stale_from is not None:
                self._catch_up(part, stream)
            if table.unreachable:
                unreachable[part] = table.unreachable
        return unreachable

    def _catch_up(self, part: LivePart, stream: int) -> None:
        tokens = len(part.table.addresses) // part.table.entry_blocks * part.entry_rows * part.every
        with self._device:
            after = {self.last}
            if tokens > self._window.enough_until and not part.optional:
                self._ahead = {}
                after |= self._window.resize(tokens, self.last)
            self._device.wait(stream, after)
            try:
                self._tables[part.table].update(stream)
            finally:
                self.last = self._device.record(stream)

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
            keep_from = NEVER if self._tables[part.table].unreachable else max(rows.start, oldest)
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
        launch = [self._rows(part, lane.views[part.view], 0, length, part.filled, NEVER) for part in parts]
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
        if not self._window.ahead_bytes or not (following := self._read_after.get(just_read) or self._next_in_layout()):
            return
        share = self._window.ahead_bytes // len(following) // ALIGN_BYTES * ALIGN_BYTES
        ahead, address = {}, self._window.ahead_address
        for part in following:
            wanted = range(part.filled)[rows]
            stop = min(wanted.stop, part.filled - self._rings[part].rows, wanted.start + share // part.row_bytes)
            table = self._tables[part.table]
            if wanted.start < stop and table.stale_from is None and not table.unreachable:
                ahead[part] = (address, wanted.start, stop)
            address += share
        if ahead and ahead != self._ahead:
            self._ahead, launch = {}, []
            for part, (address, start, stop) in ahead.items():
                launch.append(self._rows(part, View(address, share), start, stop - start, part.filled, NEVER))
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
            self._window.give_back(None)
            for table in self._tables.values():
                table.close()
