"""A live sequence on one device: its block tables there, a window of its latest rows, and rows fetched ahead.

RAM has every row, and kernels reach it through the block table. A read or an append is one launch, and the host waits
for none of them. Each waits for the one before, on whichever stream, so one event stands for them all.

Rows in RAM that CUDA has not pinned are the exception: see pageable_rows.py.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from .address_table import DeviceTable, LivePart
from .device import Event, wait_for
from .link import Lane, Link
from .pageable_rows import PageableRows, bounce_windows
from .rows import NEVER, DeviceNumbers, Numbers, Rows
from .views import View
from .window import ALIGN_BYTES, Window


class Resident:
    def __init__(
        self, link: Link, parts: Sequence[LivePart], cards: dict[LivePart, int], most_tokens: int | None,
        tally: Counter[str],
    ) -> None:  # fmt: skip
        """`parts` are in the layout's order. `cards` has the card of each part whose card is known.

        All of a sequence's residents share `cards`, and add to it: a part belongs to the card that first uses it.
        """
        self._link, self.device, self._parts, self._tally = link, link.device, parts, tally
        self._cards, self._cards_known = cards, 0
        self.last: Event | None = None
        self._tables = {table: DeviceTable(table, link.device) for table in {part.table for part in parts}}
        self._any_pageable = False  # In any table. It spares the usual read a closer look.
        self._window = Window(link.arena, parts, most_tokens)
        self._rings = self._window.rings
        self._ahead: dict[LivePart, tuple[int, int, int]] = {}  # (address, first row, end)
        self._just_read: tuple[LivePart, ...] = ()
        self._read_after: dict[tuple[LivePart, ...], tuple[LivePart, ...]] = {}

    # Keeping up with the sequence.

    def prepare(self, parts: Collection[LivePart], stream: int) -> list[LivePart]:
        """Call before each read or append. Returns the parts that have rows on disk, where no kernel finds them."""
        for part in parts:
            if part not in self._cards:
                self._cards[part] = self._link.index
        if self._cards_known != len(self._cards):
            self._leave_out_other_cards_parts()
        on_disk = []
        for part in parts:
            table = self._tables[part.table]
            if table.has_pageable_rows:
                table.mark_stale_if_ram_was_freed()
            if table.stale_from is not None:
                self._catch_up(part, stream)
            if table.has_rows_on_disk:
                on_disk.append(part)
        return on_disk

    def has_pageable_rows(self, parts: Iterable[LivePart]) -> bool:
        return any(self._tables[part.table].has_pageable_rows for part in parts)

    def _leave_out_other_cards_parts(self) -> None:
        """The window has room for this card's parts, and for those that no card has used yet."""
        cards, index = self._cards, self._link.index
        self._cards_known = len(cards)
        own = [part for part in self._parts if part not in cards or cards[part] == index]
        if own != self._window.parts:
            self._window.parts, self._window.enough_until = own, 0
            for table in self._tables.values():
                table.stale_from = 0  # The window is resized when its table catches up.

    def _catch_up(self, part: LivePart, stream: int) -> None:
        tokens = len(part.table.addresses) // part.table.entry_blocks * part.entry_rows * part.every
        self._tables[part.table].pin()
        with self.device:
            after = {self.last}
            if tokens > self._window.enough_until and not part.optional:
                self._ahead = {}
                after |= self._window.resize(tokens, self.last)
            self.device.wait(stream, after)
            try:
                self._tables[part.table].update(stream)
                self._any_pageable = any(table.has_pageable_rows for table in self._tables.values())
            finally:
                self.last = self.device.record(stream)

    def cut(self) -> None:
        """Forget the copies of rows that the sequence no longer has."""
        self._ahead = {}
        for part, ring in self._rings.items():
            ring.start, ring.stop = min(ring.start, part.filled), min(ring.stop, part.filled)

    def resident_rows(self, part: LivePart) -> range:
        return range(self._rings[part].start, self._rings[part].stop)

    # Launches.

    def rows_of(self, part: LivePart, view: View, first: int, length: int, filled: int, keep_from: int) -> Rows:
        table, ring = part.table, self._rings[part]
        return Rows(
            view, first, length, filled,
            self._tables[table].address, table.entry_blocks, table.block_bytes,
            part.offset, part.row_bytes, part.entry_rows,
            ring.address, ring.rows, ring.start, ring.stop, keep_from,
            *(self._ahead.get(part, ())),
        )  # fmt: skip

    def _launch(
        self, parts: Sequence[Rows], numbers: Numbers | None, stream: int, after: Iterable[Event], append: bool = False
    ) -> Event:
        """Call it with the device entered."""
        self.device.wait(stream, {self.last, *after})
        try:
            self.device.move_rows(parts, numbers, stream, append=append)
        finally:
            self.last = self.device.record(stream)
        return self.last

    def _pageable(self, launch: Mapping[LivePart, Rows], numbers: Numbers | None, append: bool) -> list[PageableRows]:
        """The launch's parts with their rows in pageable RAM, or nothing if it needs no such row."""
        if not self.has_pageable_rows(launch):
            return []
        assert not isinstance(numbers, DeviceNumbers)
        parts = [
            PageableRows.of(part, self._tables[part.table], rows, numbers, append=append)
            for part, rows in launch.items()
        ]
        return parts if any(each.spans.size.size for each in parts) else []

    def _read(
        self, launch: Mapping[LivePart, Rows], numbers: Numbers | None, stream: int, after: Sequence[Event]
    ) -> None:
        """Call it with the device entered."""
        pageable = self._pageable(launch, numbers, append=False) if self._any_pageable else []
        if not pageable:
            self._launch([*launch.values()], numbers, stream, after)
            return
        wait_for(after)  # The host is about to read rows that another card may still be writing.
        bounce = self._link.bounce
        for window in bounce_windows(pageable, bounce):
            bounce.fill(window.runs_to_ring())
            bounce.note_upload(self._launch(window.launch, numbers, stream, ()))

    def _write(self, launch: Mapping[LivePart, Rows], stream: int) -> Event:
        """Call it with the device entered. Rows for pageable RAM are there when it returns."""
        pageable = self._pageable(launch, None, append=True) if self._any_pageable else []
        if not pageable:
            return self._launch([*launch.values()], None, stream, (), append=True)
        bounce = self._link.bounce
        try:
            for window in bounce_windows(pageable, bounce):
                done = self._launch(window.launch, None, stream, (), append=True)
                bounce.note_download(done, window.runs_to_ram())
        finally:
            wait_for(bounce.last_uses())
        return done

    def append(self, lane: Lane, counts: Mapping[LivePart, int]) -> Event:
        """Write rows to RAM and to the window. The caller then adds them to `filled`, or on failure calls `cut`."""
        launch, starts = {}, {}
        for part, count in counts.items():
            ring, end = self._rings[part], part.filled + count
            # If the host or another card has appended since, the ring's rows and the new ones are not adjacent.
            starts[part] = ring.start if ring.stop == part.filled else part.filled
            ring.start = ring.stop = 0  # Until the launch is queued.
            launch[part] = self.rows_of(part, lane.views[part.view], part.filled, count, end, end - ring.rows)
            self._tally["pcie_bytes"] += count * part.row_bytes
        with self.device:
            done = self._write(launch, lane.stream)
        for part, rows in launch.items():
            self._rings[part].start, self._rings[part].stop = max(starts[part], rows.keep_from), rows.filled
        return done

    def read_ranges(self, lane: Lane, ranges: Mapping[LivePart, range], after: Sequence[Event], ahead: slice) -> None:
        """Rows that belong in the window stay there as they pass. Then that slice of the next parts is fetched.

        `after` are the latest appends on other cards.
        """
        launch, kept = {}, []
        for part, rows in ranges.items():
            ring, oldest = self._rings[part], part.filled - self._rings[part].rows
            # The kernel does not see rows that are on disk, and the caller counts on those that the window has now.
            keep_from = NEVER if self._tables[part.table].has_rows_on_disk else max(rows.start, oldest)
            ring_has_them = ring.start <= keep_from <= rows.stop <= ring.stop
            if keep_from < rows.stop and not ring_has_them:
                # Now the ring forgets the rows that the launch may overwrite. If the rest would not touch the rows
                # that the launch stores, it forgets all. It learns of the stored rows once the launch is queued.
                ring.start = max(ring.start, oldest)
                if keep_from > ring.stop or rows.stop < ring.start or ring.start >= ring.stop:
                    ring.start = ring.stop = keep_from
                kept.append((ring, min(ring.start, keep_from), max(ring.stop, rows.stop)))
            view, length = lane.views[part.view], rows.stop - rows.start
            launch[part] = self.rows_of(part, view, rows.start, length, part.filled, keep_from)
        with self.device:
            self._read(launch, None, lane.stream, after)
            for ring, start, stop in kept:
                ring.start, ring.stop = start, stop
            self._fetch_ahead(tuple(ranges), ahead)
        self._count(launch.values(), None)

    def read_numbers(self, lane: Lane, parts: Iterable[LivePart], numbers: Numbers, after: Sequence[Event]) -> None:
        length = numbers.length if isinstance(numbers, DeviceNumbers) else len(numbers)
        launch = {part: self.rows_of(part, lane.views[part.view], 0, length, part.filled, NEVER) for part in parts}
        with self.device:
            self._read(launch, numbers, lane.stream, after)
        self._count(launch.values(), numbers)

    # For planned steps, during which each ring has exactly the latest rows of its part.

    def fill_rings(self, parts: Collection[LivePart], stream: int) -> None:
        """Fetch the latest rows that the rings lack. Every row must be in pinned RAM, and no append under way."""
        self._ahead, launch = {}, []
        for part in parts:
            ring = self._rings[part]
            first = max(0, part.filled - ring.rows)
            end = ring.start if ring.stop == part.filled else part.filled
            ring.start = ring.stop = 0  # So that the kernel reads from RAM.
            while first < end:  # Twice, if the rows wrap around the end of the ring.
                place = first % ring.rows
                count = min(end - first, ring.rows - place)
                target = View(ring.address + place * part.row_bytes, count * part.row_bytes)
                launch.append(self.rows_of(part, target, first, count, part.filled, NEVER))
                self._tally["pcie_bytes"] += count * part.row_bytes
                first += count
        if launch:
            with self.device:
                self._launch(launch, None, stream, ())
        for part in parts:
            self.note_ring_is_full(part)

    def note_ring_is_full(self, part: LivePart) -> None:
        ring = self._rings[part]
        ring.start, ring.stop = max(0, part.filled - ring.rows), part.filled

    # Counting, and fetching ahead.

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
        self._read_after[self._just_read] = just_read
        self._just_read = just_read
        if not self._window.ahead_bytes or not (following := self._read_after.get(just_read) or self._next_in_layout()):
            return
        share = self._window.ahead_bytes // len(following) // ALIGN_BYTES * ALIGN_BYTES
        ahead, address = {}, self._window.ahead_address
        for part in following:
            wanted = range(part.filled)[rows]
            stop = min(wanted.stop, part.filled - self._rings[part].rows, wanted.start + share // part.row_bytes)
            table = self._tables[part.table]
            is_reachable = table.stale_from is None and not table.has_rows_on_disk and not table.has_pageable_rows
            if wanted.start < stop and is_reachable:
                ahead[part] = (address, wanted.start, stop)
            address += share
        if ahead and ahead != self._ahead:
            self._ahead, launch = {}, []
            for part, (address, start, stop) in ahead.items():
                launch.append(self.rows_of(part, View(address, share), start, stop - start, part.filled, NEVER))
                self._tally["pcie_bytes"] += (stop - start) * part.row_bytes
            self._launch(launch, None, self.device.ahead_stream, ())
            self._ahead = ahead

    def _next_in_layout(self) -> tuple[LivePart, ...]:
        order = [part for part in self._window.parts if not part.optional]
        if (last := self._just_read[-1]) not in order:
            return ()
        after = order.index(last) + 1
        return tuple((order[after:] + order[:after])[: len(self._just_read)])

    def close(self) -> None:
        """Call once `last` is done."""
        with self.device:
            self._window.give_back(None)
        for table in self._tables.values():
            table.close()
