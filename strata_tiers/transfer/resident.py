"""Reads and appends a live sequence's rows on one device.

The device has the sequence's block tables, a window of its latest rows, and rows that were fetched ahead. RAM has every
row, and kernels reach it through the block tables. A read or an append is one launch, which the host does not wait for.
Each launch waits for the one before, on whichever stream that was, so the latest event stands for all of them.

Rows in RAM that CUDA has not pinned are the exception: see pageable_rows.py.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from .address_table import DeviceTable, LivePart
from .device import Event, wait_for
from .link import Lane, Link
from .pageable_rows import PageableRows, bounce_windows
from .rows import NEVER, DeviceNumbers, Numbers, RowMove
from .views import View
from .window import ALIGN_BYTES, ResidentWindow

# Rows of a part that were fetched ahead: (address, first row, end). These are the `ahead` fields of a `RowMove`.
# It is a plain tuple, because a named one would cost a Python call for each part of each read.
_FetchedAhead = tuple[int, int, int]
_NONE_AHEAD: _FetchedAhead = (0, 0, 0)
_ReadParts = tuple[LivePart, ...]  # The parts of one dense read, usually those of one layer.


class Resident:
    """What one device has of one live sequence."""

    def __init__(
        self,
        link: Link,
        parts: Sequence[LivePart],
        cards: dict[LivePart, int],
        most_tokens: int | None,
        tally: Counter[str],
    ) -> None:
        """`parts` are in the layout's order. `cards` has the card of each part whose card is known.

        All of a sequence's residents share `cards`, and add to it: a part belongs to the card that first uses it.
        """
        self._link = link
        self.device = link.device
        self._parts = parts
        self._tally = tally
        self._cards = cards
        self._cards_known = 0  # The length of `cards` when the window's parts were last chosen.
        self.last: Event | None = None  # Follows the latest work that was queued for the sequence on this device.
        self._tables = {table: DeviceTable(table, link.device) for table in {part.table for part in parts}}
        self._any_pageable = False  # Whether any table has pageable rows. If none has, a read need not look closer.
        self._window = ResidentWindow(link.arena, parts, most_tokens)
        self._rings = self._window.rings
        self._ahead: dict[LivePart, _FetchedAhead] = {}
        self._just_read: _ReadParts = ()
        self._read_after: dict[_ReadParts, _ReadParts] = {}  # For each read, the one that followed it last time.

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
        cards = self._cards
        index = self._link.index
        self._cards_known = len(cards)
        own = [part for part in self._parts if part not in cards or cards[part] == index]
        if own != self._window.parts:
            self._window.parts = own
            self._window.enough_until = 0
            for table in self._tables.values():
                table.stale_from = 0  # The window is resized when its table catches up.

    def _catch_up(self, part: LivePart, stream: int) -> None:
        """Bring the part's block table on the device up to date, and grow the window if the sequence has grown."""
        entries = len(part.table.addresses) // part.table.entry_blocks
        tokens = entries * part.entry_rows * part.every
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
            ring.start = min(ring.start, part.filled)
            ring.stop = min(ring.stop, part.filled)

    def resident_rows(self, part: LivePart) -> range:
        return range(self._rings[part].start, self._rings[part].stop)

    # Launches.

    def row_move(self, part: LivePart, view: View, first: int, length: int, filled: int, keep_from: int) -> RowMove:
        """What the kernel needs to move these rows of the part, with the places that have its rows now."""
        ring = self._rings[part]
        ahead, ahead_from, ahead_to = self._ahead.get(part, _NONE_AHEAD)
        # The arguments are in the order of the fields. Keywords would take longer, for each part of each token.
        return RowMove(
            view,
            first,
            length,
            filled,
            self._tables[part.table].address,
            part.table.entry_blocks,
            part.table.block_bytes,
            part.offset,
            part.row_bytes,
            part.entry_rows,
            ring.address,
            ring.rows,
            ring.start,
            ring.stop,
            keep_from,
            ahead,
            ahead_from,
            ahead_to,
        )

    def _launch(
        self,
        parts: Sequence[RowMove],
        numbers: Numbers | None,
        stream: int,
        after: Iterable[Event],
        append: bool = False,
    ) -> Event:
        """Queue one kernel, behind the previous one and behind `after`. Call it with the device entered."""
        self.device.wait(stream, {self.last, *after})
        try:
            self.device.move_rows(parts, numbers, stream, append=append)
        finally:
            self.last = self.device.record(stream)
        return self.last

    def _pageable(
        self, launch: Mapping[LivePart, RowMove], numbers: Numbers | None, append: bool
    ) -> list[PageableRows]:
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
        self, launch: Mapping[LivePart, RowMove], numbers: Numbers | None, stream: int, after: Sequence[Event]
    ) -> None:
        """Queue a read: one launch, or one for each window of the bounce ring. Call it with the device entered."""
        pageable = self._pageable(launch, numbers, append=False) if self._any_pageable else []
        if not pageable:
            self._launch([*launch.values()], numbers, stream, after)
            return
        wait_for(after)  # The host is about to read rows that another card may still be writing.
        bounce = self._link.bounce
        for window in bounce_windows(pageable, bounce):
            bounce.fill(window.runs_to_ring())
            bounce.note_upload(self._launch(window.launch, numbers, stream, ()))

    def _write(self, launch: Mapping[LivePart, RowMove], stream: int) -> Event:
        """Queue an append, with the device entered. Rows that go to pageable RAM are there when this returns."""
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
        launch = {}
        starts = {}  # The oldest row that each ring could have after the append, if it had the room.
        for part, count in counts.items():
            ring = self._rings[part]
            end = part.filled + count
            # If the host or another card has appended since, the ring's rows and the new ones are not adjacent.
            starts[part] = ring.start if ring.stop == part.filled else part.filled
            ring.start = ring.stop = 0  # If the launch fails, the ring must claim no rows.
            launch[part] = self.row_move(
                part, lane.views[part.view], first=part.filled, length=count, filled=end, keep_from=end - ring.rows
            )
            self._tally["pcie_bytes"] += count * part.row_bytes
        with self.device:
            done = self._write(launch, lane.stream)
        for part, rows in launch.items():
            ring = self._rings[part]
            ring.start = max(starts[part], rows.keep_from)
            ring.stop = rows.filled
        return done

    def read_ranges(self, lane: Lane, ranges: Mapping[LivePart, range], after: Sequence[Event], ahead: slice) -> None:
        """Read a range of each part. Rows that belong in the window are stored there as they pass.

        `after` are the latest appends on other cards. `ahead` is the slice to fetch of the parts that are read next.
        """
        launch = {}
        kept = []  # (A ring, its start, its stop), as they will be once the launch is queued.
        for part, rows in ranges.items():
            ring = self._rings[part]
            oldest = part.filled - ring.rows  # The first row that belongs in the ring.
            # With rows on disk the ring stays as it is. The kernel does not see those rows, and the caller has left
            # out of its disk read the rows that the ring has now.
            keep_from = NEVER if self._tables[part.table].has_rows_on_disk else max(rows.start, oldest)
            ring_has_them = ring.start <= keep_from <= rows.stop <= ring.stop
            if keep_from < rows.stop and not ring_has_them:
                ring.start = max(ring.start, oldest)  # The launch may overwrite older rows.
                # A ring has one unbroken range. If its rows would not touch the new ones, it forgets them all.
                if keep_from > ring.stop or rows.stop < ring.start or ring.start >= ring.stop:
                    ring.start = ring.stop = keep_from
                kept.append((ring, min(ring.start, keep_from), max(ring.stop, rows.stop)))
            length = rows.stop - rows.start
            launch[part] = self.row_move(part, lane.views[part.view], rows.start, length, part.filled, keep_from)
        with self.device:
            self._read(launch, None, lane.stream, after)
            for ring, start, stop in kept:
                ring.start, ring.stop = start, stop
            self._fetch_ahead(tuple(ranges), ahead)
        self._count(launch.values(), None)

    def read_numbers(self, lane: Lane, parts: Iterable[LivePart], numbers: Numbers, after: Sequence[Event]) -> None:
        """Read the same numbered rows of each part. `after` are the latest appends on other cards."""
        length = numbers.length if isinstance(numbers, DeviceNumbers) else len(numbers)
        launch = {part: self.row_move(part, lane.views[part.view], 0, length, part.filled, NEVER) for part in parts}
        with self.device:
            self._read(launch, numbers, lane.stream, after)
        self._count(launch.values(), numbers)

    # For planned steps, during which each ring has exactly the latest rows of its part.

    def fill_rings(self, parts: Collection[LivePart], stream: int) -> None:
        """Fetch the latest rows that the rings lack. Every row must be in pinned RAM, and no append under way."""
        self._ahead = {}
        launch = []
        for part in parts:
            ring = self._rings[part]
            first = max(0, part.filled - ring.rows)
            # A ring that ends at the latest row lacks only the rows before its start.
            end = ring.start if ring.stop == part.filled else part.filled
            ring.start = ring.stop = 0  # So that the kernel reads from RAM.
            while first < end:  # Twice, if the rows wrap around the end of the ring.
                place = first % ring.rows
                count = min(end - first, ring.rows - place)
                target = View(ring.address + place * part.row_bytes, count * part.row_bytes)
                launch.append(self.row_move(part, target, first, count, part.filled, NEVER))
                self._tally["pcie_bytes"] += count * part.row_bytes
                first += count
        if launch:
            with self.device:
                self._launch(launch, None, stream, ())
        for part in parts:
            self.note_ring_is_full(part)

    def note_ring_is_full(self, part: LivePart) -> None:
        ring = self._rings[part]
        ring.start = max(0, part.filled - ring.rows)
        ring.stop = part.filled

    # Counting, and fetching ahead.

    def _count(self, launch: Iterable[RowMove], numbers: Numbers | None) -> None:
        """Add a read to the usage figures. Rows whose numbers the host never saw count as read from RAM."""
        for rows in launch:
            from_vram = rows.in_vram(numbers)
            from_ram = rows.length - from_vram
            self._tally["vram_bytes"] += from_vram * rows.row_bytes
            self._tally["ram_bytes"] += from_ram * rows.row_bytes
            self._tally["pcie_bytes"] += from_ram * rows.row_bytes
            self._link.arena.hits += -(-from_vram // rows.entry_rows)

    def _fetch_ahead(self, just_read: _ReadParts, rows: slice) -> None:
        """While the engine computes, bring in the same rows of the parts that it will read next.

        The guess is the parts that came next last time, or at first the parts that follow in the layout.
        """
        self._read_after[self._just_read] = just_read
        self._just_read = just_read
        if not self._window.ahead_bytes:
            return
        following = self._read_after.get(just_read) or self._next_in_layout()
        if not following:
            return

        share_bytes = self._window.ahead_bytes // len(following) // ALIGN_BYTES * ALIGN_BYTES
        ahead: dict[LivePart, _FetchedAhead] = {}
        address = self._window.ahead_address
        for part in following:
            wanted = range(part.filled)[rows]
            first_in_ring = part.filled - self._rings[part].rows
            stop = min(wanted.stop, first_in_ring, wanted.start + share_bytes // part.row_bytes)
            table = self._tables[part.table]
            is_reachable = table.stale_from is None and not table.has_rows_on_disk and not table.has_pageable_rows
            if wanted.start < stop and is_reachable:
                ahead[part] = (address, wanted.start, stop)
            address += share_bytes
        if not ahead or ahead == self._ahead:
            return

        self._ahead = {}  # The launch overwrites those rows, so it must not read them.
        launch = []
        for part, (address, start, stop) in ahead.items():
            launch.append(self.row_move(part, View(address, share_bytes), start, stop - start, part.filled, NEVER))
            self._tally["pcie_bytes"] += (stop - start) * part.row_bytes
        self._launch(launch, None, self.device.ahead_stream, ())
        self._ahead = ahead

    def _next_in_layout(self) -> _ReadParts:
        """As many parts as were just read, from those that follow them. After the last layer comes the first."""
        order = [part for part in self._window.parts if not part.optional]
        last = self._just_read[-1]
        if last not in order:
            return ()
        after = order.index(last) + 1
        from_next_on = order[after:] + order[:after]
        return tuple(from_next_on[: len(self._just_read)])

    def close(self) -> None:
        """Call once `last` is done."""
        with self.device:
            self._window.give_back(None)
        for table in self._tables.values():
            table.close()
