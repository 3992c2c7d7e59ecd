"""A live sequence's traffic: rows written through VRAM to RAM, and read back from wherever is nearest.

RAM is authoritative. Nothing here waits on the host, so the sequence calls `settle` before it lets go of a block
or touches one itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import StorageError
from ..tiers.device import Event, Spans
from ..tiers.jobs import SCATTER, Copier, Job, Pattern, Piece
from ..tiers.views import View
from ..tiers.vram import Slot, VramArena
from .entry import Entry
from .mover import Demotion, Move, Mover, Tally, wait_for
from .vram_tier import Arrays, Lane

_ALIGN_BYTES = 16


class Runs(NamedTuple):
    """Byte runs to read. A row of `table` is (index in `entries`, offset in the entry, size, start in the view)."""

    entries: Sequence[Entry]
    table: Spans
    dense: bool


class _Block(NamedTuple):
    """The runs that lie in one block, as (offset in the block, start in the view, size)."""

    entry: Entry
    ordinal: int
    block: int
    spans: Spans
    low: int
    high: int

    @property
    def address(self) -> int:
        assert self.entry.ram
        return self.entry.ram[self.block]


def _by_block(runs: Runs, block_bytes: int) -> Iterator[_Block]:
    table, parts = runs.table, []
    while len(table):  # Cut the runs that cross the end of a block.
        index, offset, size, start = table.T
        block, within = np.divmod(offset, block_bytes)
        count = np.minimum(size, block_bytes - within)
        parts.append(np.stack([index, block, within, start, count], 1))
        table = np.stack([index, offset + count, size - count, start + count], 1)[size > count]
    if not parts:
        return
    cut = np.concatenate(parts)
    cut = cut[np.lexsort((cut[:, 1], cut[:, 0]))]
    firsts = np.flatnonzero(np.concatenate([[True], (cut[1:, :2] != cut[:-1, :2]).any(1)]))
    lows, highs = np.minimum.reduceat(cut[:, 2], firsts), np.maximum.reduceat(cut[:, 2] + cut[:, 4], firsts)
    groups = np.column_stack([cut[firsts, :2], firsts, [*firsts[1:], len(cut)], lows, highs])
    for entry, number, first, end, low, high in groups.tolist():
        yield _Block(runs.entries[entry], entry, number, cut[first:end, 2:], low, high)


def _spans(located: Sequence[tuple[int, Spans]]) -> Spans:
    spans = np.concatenate([own for _, own in located])
    spans[:, 0] += np.repeat([base for base, _ in located], [len(own) for _, own in located])
    return spans


def ahead_blocks(arena: VramArena) -> int:
    return arena.blocks // 4


class Streamer:
    def __init__(self, mover: Mover, copier: Copier, block_bytes: int, tally: Tally) -> None:
        self.held: dict[Entry, None] = {}  # What the sequence holds in RAM, oldest first.
        self._mover, self._copier, self._block_bytes, self._tally = mover, copier, block_bytes, tally
        self._writes: dict[VramArena, Event] = {}
        self._reads: dict[tuple[VramArena, int], Event] = {}
        # (entry, block, low) -> (tag, offset in that slot, size), for each arena.
        self._ahead: dict[VramArena, dict[tuple[Entry, int, int], tuple[object, int, int]]] = {}

    def settle(self) -> None:
        self._finish_writes()
        self._finish_reads()

    def _finish_writes(self) -> None:
        wait_for(self._writes.items())
        self._writes.clear()

    def _finish_reads(self) -> None:
        wait_for((arena, event) for (arena, _), event in self._reads.items())
        self._reads.clear()

    def forget(self, entry: Entry, arenas: Sequence[VramArena]) -> None:
        """The entry's rows are about to be overwritten, so no copy of them may serve a read."""
        self._ahead.clear()
        for arena in arenas:
            with arena.locked():
                for block in range(entry.blocks):
                    arena.forget((entry, block))

    def write(self, moves: Sequence[Move], arrays: Arrays) -> None:
        demotion = self._mover.demote(moves, arrays, self._tally)
        self._writes.update(demotion.fences)
        demotion.finish_host()

    def read(self, runs: Runs, arrays: Arrays, hot_from: int) -> None:
        """Fill the one view in `arrays`. A dense read leaves the entries from `hot_from` on in VRAM."""
        blocks = list(_by_block(runs, self._block_bytes))
        elsewhere: dict[Entry, list[_Block]] = {}
        for block in blocks:
            if block.entry not in self.held:
                elsewhere.setdefault(block.entry, []).append(block)

        def copy(some: Sequence[_Block]) -> None:
            if arrays.lanes:
                self._collect(some, arrays.lanes[0], hot_from if runs.dense else len(runs.entries))
            else:
                self._copy_on_host(some, arrays)

        def copy_passing(moves: list[Move]) -> None:
            copy([block for move in moves for block in elsewhere[move.entry]])
            self._finish_reads()

        copy([block for block in blocks if block.entry not in elsewhere])
        if elsewhere:
            passing: Tally = Tally()
            promotion = self._mover.promote(map(Move, elsewhere), tally=passing, while_pinned=copy_passing)
            self._tally["disk_bytes"] += passing["disk_bytes"]
            if len(promotion.done) < len(elsewhere):
                raise StorageError("rows of a live sequence that is larger than the RAM tier were lost on disk")

    def _copy_on_host(self, blocks: Sequence[_Block], arrays: Arrays) -> None:
        self._finish_writes()
        (view,) = arrays.host
        jobs = [
            Job(
                SCATTER,
                block.address,
                0,
                Pattern(Piece(view, at, size, start) for at, start, size in block.spans.tolist()),
            )
            for block in blocks
        ]
        self._tally["ram_bytes"] += sum(job.pattern.size for job in jobs)
        Demotion(self._copier.submit(jobs, arrays.host), ()).finish_host()

    def _after_writes(self, arena: VramArena, stream: int) -> None:
        for event in self._writes.values():
            arena.device.wait(stream, event)

    def _collect(self, blocks: Sequence[_Block], lane: Lane, hot_from: int) -> None:
        arena, (view,) = lane.arena, lane.views.values()
        located: list[tuple[int, Spans]] = []
        slots: dict[Slot, None] = {}
        with arena.locked():
            self._after_writes(arena, lane.stream)
            for block in blocks:
                base, slot = self._locate(block, arena, hot=block.ordinal >= hot_from and arena.caching)
                located.append((base, block.spans))
                if slot:
                    slots[slot] = None
                if len(slots) == arena.blocks - 1 or block is blocks[-1]:
                    self._reads[arena, lane.stream] = arena.collect(view, _spans(located), list(slots), lane.stream)
                    located, slots = [], {}

    def _locate(self, block: _Block, arena: VramArena, *, hot: bool) -> tuple[int, Slot | None]:
        """The address at which a kernel finds this block, and the slot that it is in."""
        tag, wanted = (block.entry, block.block), [(block.low, block.high)]
        size = int(block.spans[0, 2] if len(block.spans) == 1 else block.spans[:, 2].sum())
        early_tag, early_offset, early_size = self._ahead.get(arena, {}).get((*tag, block.low), (None, 0, 0))
        if slot := arena.cached(tag, wanted):
            base = slot.address
        elif early_size >= block.high - block.low and (slot := arena.cached(early_tag)):
            base = slot.address + early_offset - block.low
        else:
            self._tally["ram_bytes"] += size
            if not hot and (mapped := arena.device.reachable(block.address)):
                self._tally["pcie_bytes"] += size
                return mapped, None
            self._tally["pcie_bytes"] += block.high - block.low
            self._after_writes(arena, arena.device.upload_stream)
            arena.upload(slot := arena.claim(tag), block.address, wanted)
            return slot.address, slot
        arena.hits += 1
        self._tally["vram_bytes"] += size
        return base, slot

    def fetch_ahead(self, wanted: Sequence[Runs], arena: VramArena, hot_from: int) -> None:
        """Pack rows outside the window into a few slots, on the upload stream, while the engine computes."""
        stream = arena.device.upload_stream
        slots: list[Slot] = []
        spans, fetched, used = [], {}, self._block_bytes
        with arena.locked():
            for block in (block for runs in wanted for block in _by_block(runs, self._block_bytes)):
                size = block.high - block.low
                if (
                    block.ordinal >= hot_from
                    or block.entry not in self.held
                    or not (source := arena.device.reachable(block.address))
                ):
                    continue
                if used + size > self._block_bytes:
                    if len(slots) == ahead_blocks(arena):
                        break
                    slots.append(arena.claim((id(self), "ahead", len(slots))))
                    used = 0
                spans.append((source + block.low, slots[-1].address - arena.address + used, size))
                fetched[block.entry, block.block, block.low] = (slots[-1].tag, used, size)
                used += -(-size // _ALIGN_BYTES) * _ALIGN_BYTES
            self._ahead[arena] = fetched
            if spans:
                self._after_writes(arena, stream)
                whole = View(arena.address, arena.blocks * self._block_bytes)
                self._reads[arena, stream] = arena.collect(whole, np.array(spans, np.int64), slots, stream)
                self._tally["pcie_bytes"] += sum(size for _, _, size in spans)
