"""A live sequence's reads and appends on one card, in a form that a CUDA graph can replay.

A graph freezes a launch's arguments. But `move_rows` takes little more than the address of a table of `Rows`. So each
planned launch owns a fixed place in one table on the card, and before each replay the host sends that table again,
with the lengths of that step. Between runs of steps the table is all zeros, and a replay then moves nothing.

While steps run, each part's ring in VRAM has exactly its latest rows. So a step follows from the lengths alone, and is
worked out for all parts at once, with numpy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..tiers.ram import memory_at
from .address_table import Integers, LivePart
from .resident import Resident
from .rows import NEVER, ROWS_WORDS, DeviceNumbers, Rows, column_of
from .views import Stream, View

MOST_USES_OF_A_PART = 8

_FIRST, _LENGTH, _FILLED = column_of("first"), column_of("length"), column_of("filled")
_RESIDENT_FROM, _RESIDENT_TO, _KEEP_FROM = column_of("resident_from"), column_of("resident_to"), column_of("keep_from")
_RING_ROWS, _ROW_BYTES = column_of("ring_rows"), column_of("row_bytes")


class Use(NamedTuple):
    """One part in one planned launch. It has one line of the table."""

    part: LivePart
    view: View  # The engine's array.
    array_rows: int
    is_append: bool
    numbers: DeviceNumbers | None  # Without numbers, a read takes every row.


class _Steps:
    """The table of a run of steps. Each array here has an item for each line of the table."""

    def __init__(self, uses: Sequence[Use], lines: Sequence[Rows], stream: Stream) -> None:
        self.stream, self._uses = stream, uses
        self.table = np.array([line.words() for line in lines], np.int64)
        append_line = {use.part: line for line, use in enumerate(uses) if use.is_append}
        self._grows = np.array([use.part in append_line for use in uses])
        self._follows_append = np.array([append_line.get(use.part, NEVER) <= line for line, use in enumerate(uses)])
        self._is_append = np.array([use.is_append for use in uses])
        self._is_numbered = np.array([use.numbers is not None for use in uses])
        self._numbers = np.array([use.numbers.length if use.numbers else 0 for use in uses])
        self._every = np.array([use.part.every for use in uses])
        self._array_rows = np.array([use.array_rows for use in uses])
        self._filled = self._filled_next = np.array([use.part.filled for use in uses])

    def work_out(self, tokens: int) -> None:
        """Write the table of the step that brings the appended parts to this many tokens, or raise UsageError."""
        table, before = self.table, self._filled
        after = np.where(self._grows, tokens // self._every, before)
        seen = np.where(self._follows_append, after, before)
        lengths = np.where(self._is_append, after - before, np.where(self._is_numbered, self._numbers, seen))
        if len(misfits := ((lengths < 0) | (lengths > self._array_rows)).nonzero()[0]):
            raise UsageError(self._explain_misfit(misfits[0], tokens, lengths))
        oldest_in_ring = np.maximum(seen - table[:, _RING_ROWS], 0)
        table[:, _FIRST], table[:, _LENGTH], table[:, _FILLED] = before * self._is_append, lengths, seen
        table[:, _RESIDENT_FROM], table[:, _RESIDENT_TO] = oldest_in_ring, seen
        table[:, _KEEP_FROM] = np.where(self._is_append, oldest_in_ring, NEVER)
        self._filled_next = after

    def _explain_misfit(self, line: int, tokens: int, lengths: Integers) -> str:
        use = self._uses[line]
        name, has = use.part.name, use.part.filled
        if lengths[line] < 0:
            return f"{name!r} has {has} rows already, which is more than {tokens} tokens need: truncate first"
        verb = "append" if use.is_append else "read"
        return (
            f"{name!r} has {has} rows, so a step to {tokens} tokens would {verb} {lengths[line]}, "
            f"and the planned array holds {use.array_rows}"
        )

    def take(self, tally: Counter[str]) -> None:
        """Count the step that was last worked out as done. Rows that are read by numbers count as read from RAM."""
        self._filled = self._filled_next
        for use, filled in zip(self._uses, self._filled.tolist(), strict=True):
            use.part.filled = filled
        table, is_read = self.table, ~self._is_append
        row_bytes = table[:, _ROW_BYTES]
        from_ring = (table[:, _RESIDENT_TO] - table[:, _RESIDENT_FROM]) * (is_read & ~self._is_numbered)
        over_the_bus = table[:, _LENGTH] - from_ring
        tally["vram_bytes"] += int(from_ring @ row_bytes)
        tally["ram_bytes"] += int((over_the_bus * is_read) @ row_bytes)
        tally["pcie_bytes"] += int(over_the_bus @ row_bytes)


class CardPlan:
    """A plan's launches on one card. Steps run from `begin` to `end`, and nothing else may use the sequence then."""

    def __init__(
        self, resident: Resident, part_count: int, current_stream: Callable[[], Stream], tally: Counter[str]
    ) -> None:
        self._resident, self._device, self._tally = resident, resident.device, tally
        self.current_stream = current_stream
        self.uses: list[Use] = []
        self._steps: _Steps | None = None
        self._most_uses = MOST_USES_OF_A_PART * part_count
        with self._device:
            self._table = self._device.allocate(8 * ROWS_WORDS * self._most_uses)
            # For each append, the rows of its part that are known to be written. The kernel counts them here.
            self._receipts_address = self._device.allocate(8 * self._most_uses, pinned=True)
        self._receipts = memory_at(self._receipts_address, 8 * self._most_uses).view(np.int64)
        self._switch_off(current_stream(), self._most_uses)

    def add(self, uses: Sequence[Use]) -> Callable[[int], None]:
        """Give one launch its place in the table. The function that is returned queues it on a stream."""
        if len(self.uses) + len(uses) > self._most_uses:
            raise UsageError(f"a plan can read or append each part {MOST_USES_OF_A_PART} times on average")
        device, address = self._device, self._table + 8 * ROWS_WORDS * len(self.uses)
        numbers, is_append = uses[0].numbers, uses[0].is_append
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
        resident, stream = self._resident, self.current_stream()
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
            receipt = self._receipts_address + 8 * line if use.is_append else 0
            lines.append(resident.rows_of(use.part, use.view, 0, 0, 0, NEVER)._replace(receipt=receipt))
        self._steps = _Steps(list(self.uses), lines, stream)

    def work_out(self, tokens: int) -> None:
        assert self._steps
        self._steps.work_out(tokens)

    def send(self) -> None:
        """Queue the table of the step that was last worked out. The engine's replay follows it on the same stream."""
        assert self._steps
        steps, device = self._steps, self._device
        with device:
            device.write(self._table, steps.table, steps.stream.handle)
            device.record(steps.stream.handle)
        steps.take(self._tally)

    def end(self) -> None:
        """Wait for the replays. If a step was never replayed, its part loses that step's rows and all later ones."""
        if not (steps := self._steps):
            return
        self._switch_off(steps.stream, len(steps.table))
        self._steps = None
        for line, use in enumerate(self.uses):
            if use.is_append:
                self._resident.note_ring_is_full(use.part)
                use.part.filled = int(self._receipts[line])

    def _switch_off(self, stream: Stream, lines: int) -> None:
        """The blocks that the table names may go to others now, so a replay that comes by mistake must find zeros."""
        with self._device:
            self._device.write(self._table, np.zeros(lines * ROWS_WORDS, np.int64), stream.handle)
            done = self._device.record(stream.handle)
        done.synchronize()

    def close(self) -> None:
        """Call after `end`."""
        self._switch_off(self.current_stream(), 1)  # This waits for replays that came with no step, as a warm-up does.
        with self._device:
            self._device.free(self._table)
            self._device.free(self._receipts_address)
