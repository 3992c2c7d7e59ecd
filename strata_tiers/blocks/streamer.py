"""A live sequence's traffic: rows written to RAM, and read back from wherever is nearest.

RAM is authoritative. The host does not wait for a device here, so the sequence calls `settle` before it lets go of a
block or touches one itself. Only rows that are on disk go through the promoter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..errors import StorageError
from ..transfer.address_table import AddressTable, Integers, LivePart, Selection, Spans
from ..transfer.device import Event, wait_for
from ..transfer.devices import Arrays
from ..transfer.jobs import GATHER, NO_PIECES, SCATTER, Copier, Job, Pattern, finished, pieces_of
from ..transfer.link import Lane, Link
from ..transfer.planned import CardPlan
from ..transfer.resident import Resident
from ..transfer.rows import DeviceNumbers
from ..transfer.views import Stream
from .entry import Entry
from .moves import Move, Tally
from .promotion import Load, Promoter

# A copy on the host is shared among the copier's threads, in jobs of at least this size.
_JOB_BYTES = 1 << 20
_MOST_JOBS = 16


class Streamer:
    def __init__(
        self,
        promoter: Promoter,
        copier: Copier,
        parts: Sequence[LivePart],
        entries: Mapping[AddressTable, Sequence[Entry]],
        resident_tokens: int | None,
    ) -> None:
        """`parts` are in the layout's order, and `entries` are what each of their tables stands for."""
        self._promoter = promoter
        self._copier = copier
        self._parts = parts
        self._entries = entries
        self._resident_tokens = resident_tokens
        self.tally: Tally = Tally()
        self._residents: dict[Link, Resident] = {}  # What the sequence keeps on each card.
        self._writes: dict[Link, Event] = {}  # Each card's latest append.
        self._cards = {part: part.stage for part in parts if part.stage is not None}
        self._card_plans: list[CardPlan] = []
        self.stepping: Sequence[CardPlan] = ()  # The plans whose steps the engine may be replaying at this moment.

    def settle(self) -> None:
        """Wait until no device reads or writes the sequence's blocks."""
        self.end_steps()
        wait_for([resident.last for resident in self._residents.values() if resident.last])
        self._writes.clear()

    def cut(self) -> None:
        """Rows past each part's `filled` are about to be overwritten, so no copy of them may serve a read."""
        for resident in self._residents.values():
            resident.cut()

    def close(self) -> None:
        """Call after `settle`."""
        self.close_plans(list(self._card_plans))
        while self._residents:
            self._residents.popitem()[1].close()

    def _resident(self, link: Link) -> Resident:
        if link not in self._residents:
            parts = [part for part in self._parts if part.stage in (None, link.index)]
            self._residents[link] = Resident(link, parts, self._cards, self._resident_tokens, self.tally)
        return self._residents[link]

    def _writes_of_other_cards(self, lane: Lane) -> list[Event]:
        return [self._writes[link] for link in self._writes if link is not lane.link]

    # Steps that a CUDA graph replays.

    def new_plan(self, link: Link, current_stream: Callable[[], Stream]) -> CardPlan:
        self._card_plans.append(CardPlan(self._resident(link), len(self._parts), current_stream, self.tally))
        return self._card_plans[-1]

    def begin_steps(self, plans: Sequence[CardPlan]) -> None:
        """A replay waits for no event of ours, so all that came before must be done."""
        self.settle()
        self.stepping = plans
        for plan in plans:
            plan.begin()

    def end_steps(self) -> None:
        if self.stepping:
            for plan in self.stepping:
                plan.end()
            self.stepping = ()

    def close_plans(self, plans: Sequence[CardPlan]) -> None:
        for plan in plans:
            self._card_plans.remove(plan)
            plan.close()

    # Appends and reads.

    def append(self, counts: Mapping[LivePart, int], arrays: Arrays) -> None:
        """Add rows to the end of each part. Its entries must be there, and in RAM."""
        try:
            for lane in arrays.lanes:
                if own := {part: count for part, count in counts.items() if part.view in lane.views}:
                    resident = self._resident(lane.link)
                    resident.prepare(own, lane.stream)
                    self._writes[lane.link] = resident.append(lane, own)
            if arrays.host:
                new = {part: _next_rows(part, count) for part, count in counts.items() if part.view in arrays.host}
                self._copy_on_host(GATHER, [_in_ram(part, part.spans(rows)) for part, rows in new.items()], arrays)
        except BaseException:
            self.cut()
            raise
        for part, count in counts.items():
            part.filled += count

    def read_ranges(self, wanted: Mapping[LivePart, range], arrays: Arrays, ahead: slice) -> None:
        """Fill each array with a range of rows. Meanwhile, the rows `ahead` of the next parts are fetched."""
        for lane in arrays.lanes:
            if own := {part: wanted[part] for part in wanted if part.view in lane.views}:
                self._prepared(own, lane).read_ranges(lane, own, self._writes_of_other_cards(lane), ahead)
        if arrays.host:
            self._read_on_host(wanted, arrays)

    def read_numbers(self, parts: Sequence[LivePart], numbers: Integers, arrays: Arrays) -> None:
        """Fill the arrays with the same numbered rows. A bad number gives zeros."""
        for lane in arrays.lanes:
            if own := {part: numbers for part in parts if part.view in lane.views}:
                self._prepared(own, lane).read_numbers(lane, own, numbers, self._writes_of_other_cards(lane))
        if arrays.host:
            self._read_on_host(dict.fromkeys(parts, numbers), arrays)

    def read_unseen(self, parts: Sequence[LivePart], numbers: DeviceNumbers, arrays: Arrays) -> bool:
        """Read by row numbers that stay on the device. Returns False if the host must see them after all."""
        if arrays.host or len(arrays.lanes) != 1:
            return False
        lane = arrays.lanes[0]
        resident = self._resident(lane.link)
        if (numbers.device, numbers.stream) != (lane.link.index, lane.stream):
            return False
        if resident.prepare(parts, lane.stream) or resident.has_pageable_rows(parts):
            return False
        resident.read_numbers(lane, parts, numbers, self._writes_of_other_cards(lane))
        return True

    def _prepared(self, wanted: Mapping[LivePart, Selection], lane: Lane) -> Resident:
        """Read the rows that only the disk has. A kernel then does the rest."""
        resident = self._resident(lane.link)
        for part in resident.prepare(wanted, lane.stream):
            self._read_from_disk(part, part.spans(wanted[part], resident.resident_rows(part)), Arrays.of(lane))
        return resident

    def _read_on_host(self, wanted: Mapping[LivePart, Selection], arrays: Arrays) -> None:
        wait_for(self._writes.values())
        wanted = {part: rows for part, rows in wanted.items() if part.view in arrays.host}
        zeros = np.zeros(max([part.row_bytes for part in wanted], default=0), np.uint8)  # For rows with bad numbers.
        pieces = []
        for part, rows in wanted.items():
            spans = part.spans(rows)
            self._read_from_disk(part, spans, arrays)
            pieces.append(_in_ram(part, spans.where(part.table.addresses[spans.block] != 0)))
            self.tally["ram_bytes"] += int(spans.size.sum())
            if not isinstance(rows, range):
                bad = np.flatnonzero((rows < 0) | (rows >= part.filled))
                pieces.append(pieces_of(part.view, zeros.ctypes.data, part.row_bytes, bad * part.row_bytes))
        self._copy_on_host(SCATTER, pieces, arrays)

    def _copy_on_host(self, op: int, pieces: Sequence[Integers], arrays: Arrays) -> None:
        """These pieces have addresses for offsets, so that one job can span many blocks."""
        if not pieces:
            return
        table = np.concatenate(pieces)
        if not len(table):
            return
        total_bytes = int(table[:, 2].sum())
        job_count = min(len(table), 1 + total_bytes // _JOB_BYTES, _MOST_JOBS)
        step = math.ceil(len(table) / job_count)
        jobs = [Job(op, 0, 0, Pattern(table[first : first + step])) for first in range(0, len(table), step)]
        finished(self._copier.submit(jobs, arrays.host))

    def _read_from_disk(self, part: LivePart, spans: Spans, arrays: Arrays) -> None:
        """Read those of the spans whose blocks the sequence does not have in RAM."""
        on_disk = spans.where(part.table.addresses[spans.block] == 0)
        if len(on_disk.block):
            moves = self._moves(part, on_disk)
            passing = Tally()
            loaded = self._promoter.load(moves, Load(arrays, passing, use_vram=False))
            self.tally["disk_bytes"] += passing["disk_bytes"]
            if len(loaded.done) < len(moves):
                raise StorageError("rows of a live sequence that is larger than the RAM tier were lost on disk")

    def _moves(self, part: LivePart, spans: Spans) -> list[Move]:
        """A move for each entry that the spans touch."""
        spans = spans.where(np.argsort(spans.block, kind="stable"))
        pieces = pieces_of(part.view, spans.offset, spans.size, spans.start)
        blocks, firsts = np.unique(spans.block, return_index=True)
        patterns: dict[int, list[Pattern]] = {}
        for block, own in zip(blocks.tolist(), np.split(pieces, firsts[1:]), strict=False):
            entry, index = divmod(block, part.table.entry_blocks)
            patterns.setdefault(entry, [NO_PIECES] * part.table.entry_blocks)[index] = Pattern(own)
        return [Move(self._entries[part.table][entry], own) for entry, own in patterns.items()]


def _next_rows(part: LivePart, count: int) -> range:
    return range(part.filled, part.filled + count)


def _in_ram(part: LivePart, spans: Spans) -> Integers:
    return pieces_of(part.view, part.addresses_of(spans), spans.size, spans.start)
