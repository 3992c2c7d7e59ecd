"""A live sequence's reads and appends on one card, in a form that a CUDA graph can replay.

A graph freezes a launch's arguments. But the kernel `move_rows` takes little more than the address of a table, with a
`RowMove` on each line. So each planned launch owns fixed lines of one table on the card. A step is one replay, and
before it the host sends that table again, with the lengths of that step.

A run of steps lasts from one `advance` until any other call on the sequence. During a run, each part's ring in VRAM has
exactly its latest rows. So a step's table follows from the lengths alone, and is computed for all parts at once.
Between runs the table is all zeros, and a replay then moves nothing.

The cache never sees a replay, so each append has a receipt: a count of the part's rows, in pinned RAM. The kernel
raises the count only if it equals the step's first row. So the count stops at the first step that was not replayed.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..tiers.ram import memory_at
from .address_table import LivePart
from .device import WORD_BYTES
from .resident import Resident
from .rows import NEVER, ROW_MOVE_WORDS, DeviceNumbers, RowMove, column_of
from .views import Stream, View

log = logging.getLogger("strata_tiers")

MOST_USES_OF_A_PART = 8
_PER_THREAD_STREAM = 2  # cudaStreamPerThread.

_LINE_BYTES = WORD_BYTES * ROW_MOVE_WORDS

# Columns of the table.
_FIRST = column_of("first")
_LENGTH = column_of("length")
_FILLED = column_of("filled")
_ROW_BYTES = column_of("row_bytes")
_RING_ROWS = column_of("ring_rows")
_RESIDENT_FROM = column_of("resident_from")
_RESIDENT_TO = column_of("resident_to")
_KEEP_FROM = column_of("keep_from")


class PlannedPart(NamedTuple):
    """One part in one planned launch. It has one line of the table."""

    part: LivePart
    view: View  # The engine's array.
    array_rows: int
    is_append: bool
    numbers: DeviceNumbers | None  # Without numbers, a read takes every row.


class _Steps:
    """The table of a run of steps. Each array here has an item for each line of the table."""

    def __init__(self, uses: Sequence[PlannedPart], lines: Sequence[RowMove], stream: Stream) -> None:
        self.stream = stream
        self._uses = uses
        self.table = np.array([line.words() for line in lines], np.int64)
        append_line = {use.part: line for line, use in enumerate(uses) if use.is_append}
        self._grows = np.array([use.part in append_line for use in uses])  # Whether some line appends to the part.
        # True of a part's append, and of the reads that were planned after it.
        self._sees_new_rows = np.array([append_line.get(use.part, NEVER) <= line for line, use in enumerate(uses)])
        self._is_append = np.array([use.is_append for use in uses])
        self._is_numbered = np.array([use.numbers is not None for use in uses])
        self._number_counts = np.array([use.numbers.length if use.numbers else 0 for use in uses])
        self._every = np.array([use.part.every for use in uses])
        self._array_rows = np.array([use.array_rows for use in uses])
        self._filled = np.array([use.part.filled for use in uses])  # The part's rows before the coming step.
        self._filled_next = self._filled  # And after the step that was last computed.

    def compute(self, position: int, tokens: int) -> None:
        """Write the table of the step that adds these tokens at this position, or raise UsageError."""
        table = self.table
        before = self._filled
        out_of_step = (self._grows & (before != position // self._every)).nonzero()[0]
        if len(out_of_step):
            part = self._uses[out_of_step[0]].part
            raise UsageError(
                f"a step at position {position} needs {part.name!r} to have {position // part.every} rows, and it has "
                f"{part.filled}: the sequence was truncated or appended to, or an earlier step was not replayed"
            )
        after = np.where(self._grows, (position + tokens) // self._every, before)
        visible = np.where(self._sees_new_rows, after, before)
        # An append moves the new rows. A read moves one row for each of its numbers, or else every row that it sees.
        read_lengths = np.where(self._is_numbered, self._number_counts, visible)
        lengths = np.where(self._is_append, after - before, read_lengths)
        too_long = (lengths > self._array_rows).nonzero()[0]
        if len(too_long):
            use = self._uses[too_long[0]]
            raise UsageError(
                f"this step would {'append' if use.is_append else 'read'} {lengths[too_long[0]]} rows of "
                f"{use.part.name!r}, and the planned array holds {use.array_rows}"
            )
        oldest_in_ring = np.maximum(visible - table[:, _RING_ROWS], 0)
        table[:, _FIRST] = np.where(self._is_append, before, 0)
        table[:, _LENGTH] = lengths
        table[:, _FILLED] = visible
        table[:, _RESIDENT_FROM] = oldest_in_ring
        table[:, _RESIDENT_TO] = visible
        table[:, _KEEP_FROM] = np.where(self._is_append, oldest_in_ring, NEVER)
        self._filled_next = after

    def commit(self, tally: Counter[str]) -> None:
        """Count the step that was last computed as done. Rows that are read by numbers count as read from RAM."""
        self._filled = self._filled_next
        for use, filled in zip(self._uses, self._filled.tolist(), strict=True):
            use.part.filled = filled
        table = self.table
        row_bytes = table[:, _ROW_BYTES]
        is_read = ~self._is_append
        is_dense_read = is_read & ~self._is_numbered
        from_ring = table[:, _RESIDENT_TO] - table[:, _RESIDENT_FROM]
        from_ring[~is_dense_read] = 0
        over_the_bus = table[:, _LENGTH] - from_ring
        tally["vram_bytes"] += int(from_ring @ row_bytes)
        tally["ram_bytes"] += int(over_the_bus[is_read] @ row_bytes[is_read])
        tally["pcie_bytes"] += int(over_the_bus @ row_bytes)


class CardPlan:
    """A plan's launches on one card. Steps run from `begin` to `end`, and nothing else may use the sequence then."""

    def __init__(
        self, resident: Resident, part_count: int, current_stream: Callable[[], Stream], tally: Counter[str]
    ) -> None:
        self._resident = resident
        self._device = resident.device
        self._tally = tally
        self.current_stream = current_stream
        self.uses: list[PlannedPart] = []
        self._steps: _Steps | None = None  # None between runs.
        self._most_uses = MOST_USES_OF_A_PART * part_count
        with self._device, ExitStack() as on_failure:
            self._table = self._device.allocate(_LINE_BYTES * self._most_uses)
            on_failure.callback(self._device.free, self._table)
            self._receipts_address = self._device.allocate(WORD_BYTES * self._most_uses, pinned=True)
            on_failure.pop_all()
        self._receipts = memory_at(self._receipts_address, WORD_BYTES * self._most_uses).view(np.int64)
        self._switch_off(current_stream(), self._most_uses)

    def add(self, uses: Sequence[PlannedPart]) -> Callable[[int], None]:
        """Give one launch its place in the table. The function that is returned queues it on a stream."""
        if len(self.uses) + len(uses) > self._most_uses:
            raise UsageError(f"a plan can read or append each part {MOST_USES_OF_A_PART} times on average")
        device = self._device
        address = self._table + _LINE_BYTES * len(self.uses)
        # These two are the same for all the parts of a launch.
        numbers = uses[0].numbers
        is_append = uses[0].is_append
        most_bytes = max([(numbers.length if numbers else use.array_rows) * use.part.row_bytes for use in uses])
        self.uses += uses

        def launch(stream: int) -> None:
            with device:
                device.move_planned_rows(address, len(uses), most_bytes, numbers, stream, append=is_append)

        return launch

    @property
    def is_on_its_stream(self) -> bool:
        """Whether steps are running, and the engine's current stream is still the one on which they began."""
        return self._steps is not None and self._steps.stream.handle == self.current_stream().handle

    def begin(self) -> None:
        """Bring the block tables and the rings up to date. Raises UsageError if a kernel cannot reach every row."""
        resident = self._resident
        stream = self.current_stream()
        if stream.handle == _PER_THREAD_STREAM:
            raise UsageError("a plan cannot step on the per-thread default stream, which other threads cannot wait for")
        parts = list(dict.fromkeys([use.part for use in self.uses]))
        if on_disk := resident.prepare(parts, stream.handle):
            raise UsageError(
                f"some rows of {on_disk[0].name!r} have left RAM, and a graph cannot read the disk: "
                "use the sequence's own read and append, or raise ram"
            )
        if resident.has_pageable_rows(parts):
            raise UsageError(
                "some of the sequence is in RAM that is not pinned, which a graph cannot reach: "
                "use the sequence's own read and append, or raise pinned_ram if it is set"
            )
        resident.fill_rings(parts, stream.handle)
        lines = []
        for line, use in enumerate(self.uses):
            self._receipts[line] = use.part.filled
            receipt = self._receipts_address + WORD_BYTES * line if use.is_append else 0
            no_rows = resident.row_move(use.part, use.view, first=0, length=0, filled=0, keep_from=NEVER)
            lines.append(no_rows._replace(receipt=receipt))
        self._steps = _Steps(list(self.uses), lines, stream)

    def compute(self, position: int, tokens: int) -> None:
        assert self._steps
        self._steps.compute(position, tokens)

    def send(self) -> None:
        """Queue the table of the step that was last computed. The engine's replay follows it on the same stream."""
        assert self._steps
        steps = self._steps
        device = self._device
        with device:
            device.write(self._table, steps.table, steps.stream.handle)
            device.record(steps.stream.handle)  # It tells the ring of tables when this one has been read.
        steps.commit(self._tally)

    def end(self) -> None:
        """Wait for the replays. If a step was never replayed, its part loses that step's rows and all later ones."""
        steps = self._steps
        if steps is None:
            return
        self._switch_off(steps.stream, len(steps.table))
        self._steps = None
        appends = [(use.part, int(self._receipts[line])) for line, use in enumerate(self.uses) if use.is_append]
        if any(written < part.filled for part, written in appends):
            log.warning("a plan's step was never replayed, so the live sequence loses its rows from that step on")
        for part, written in appends:
            # In this order, because steps after a missing one have still overwritten the ring's oldest rows.
            self._resident.note_ring_is_full(part)
            part.filled = written
        self._resident.cut()

    def _switch_off(self, stream: Stream, lines: int) -> None:
        """Zero the table's first lines, and wait until that is done.

        The blocks that the table names may go to other sequences now, so a replay by mistake must move nothing.
        """
        with self._device:
            self._device.write(self._table, np.zeros(lines * ROW_MOVE_WORDS, np.int64), stream.handle)
            done = self._device.record(stream.handle)
        done.synchronize()

    def close(self) -> None:
        """Call after `end`."""
        self._switch_off(self.current_stream(), 1)  # This waits for replays that came with no step, as a warm-up does.
        with self._device:
            self._device.free(self._table)
            self._device.free(self._receipts_address)
