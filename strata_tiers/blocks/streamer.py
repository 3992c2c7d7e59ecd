"""A live sequence's traffic: rows written to RAM, and read back from wherever is nearest.

RAM is authoritative. The host does not wait for a device here, so the sequence calls `settle` before it lets go of a
block or touches one itself. Only rows that kernels cannot reach, on disk or in pageable RAM, go through the promoter.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import StorageError
from ..transfer.address_table import AddressTable, Integers, LivePart, Selection
from ..transfer.device import Event, wait_for
from ..transfer.devices import Arrays
from ..transfer.jobs import GATHER, NO_PIECES, SCATTER, Copier, Job, Pattern, finished, pieces_of
from ..transfer.link import Lane, Link
from ..transfer.resident import Resident
from ..transfer.rows import DeviceNumbers
from .demotion import Demotion
from .entry import Entry
from .moves import Move, Tally
from .promotion import Load, Promoter

_JOB_BYTES, _MOST_JOBS = 1 << 20, 16


class Streamer:
    def __init__(
        self, promoter: Promoter, copier: Copier, parts: Sequence[LivePart],
        entries: Mapping[AddressTable, Sequence[Entry]], resident_tokens: int | None,
    ) -> None:  # fmt: skip
        """`parts` are in the layout's order, and `entries` are what each of their tables stands for."""
        self._promoter, self._copier, self._parts, self._entries = promoter, copier, parts, entries
        self._resident_tokens = resident_tokens
        self.tally: Tally = Tally()
        self._residents: dict[Link, Resident] = {}
        self._writes: dict[Link, Event] = {}

    def settle(self) -> None:
        wait_for([resident.last for resident in self._residents.values() if resident.last])
        self._writes.clear()

    def cut(self) -> None:
        """Rows past each part's `filled` are about to be overwritten, so no copy of them may serve a read."""
        for resident in self._residents.values():
            resident.cut()

    def close(self) -> None:
        """Call after `settle`."""
        while self._residents:
            self._residents.popitem()[1].close()

    def _resident(self, link: Link) -> Resident:
        if link not in self._residents:
            parts = [part for part in self._parts if part.stage in (None, link.index)]
            self._residents[link] = Resident(link, parts, self._resident_tokens, self.tally)
        return self._residents[link]

    def append(self, counts: Mapping[LivePart, int], arrays: Arrays) -> None:
        """Add rows to the end of each part. Its entries must be there, and in RAM."""
        try:
            for lane in arrays.lanes:
                if own := {part: count for part, count in counts.items() if part.view in lane.views}:
                    self._append_on_device(own, lane)
            if arrays.host:
                new = {part: _next_rows(part, count) for part, count in counts.items() if part.view in arrays.host}
                self._copy_on_host(GATHER, [_in_ram(part, part.spans(rows)) for part, rows in new.items()], arrays)
        except BaseException:
            self.cut()
            raise
        for part, count in counts.items():
            part.filled += count

    def _append_on_device(self, counts: Mapping[LivePart, int], lane: Lane) -> None:
        resident = self._resident(lane.link)
        for part, entries in resident.prepare(counts, lane.stream).items():
            if entries[-1] >= part.filled // part.entry_rows:
                moves = self._moves(part, _among(part, part.spans(_next_rows(part, counts[part])), entries))
                Demotion(self._copier, moves, Arrays.of(lane), Tally(), to_keep=False).finish()
        self._writes[lane.link] = resident.append(lane, counts)

    def read_ranges(self, wanted: Mapping[LivePart, range], arrays: Arrays, ahead: slice) -> None:
        """Fill each array with a range of rows. That slice of the parts which come next is fetched meanwhile."""
        for lane in arrays.lanes:
            if own := {part: wanted[part] for part in wanted if part.view in lane.views}:
                self._prepared(own, lane).read_ranges(lane, own, self._writes.values(), ahead)
        if arrays.host:
            self._read_on_host(wanted, arrays)

    def read_numbers(self, parts: Sequence[LivePart], numbers: Integers, arrays: Arrays) -> None:
        """Fill the arrays with the same numbered rows. A bad number gives zeros."""
        for lane in arrays.lanes:
            if own := {part: numbers for part in parts if part.view in lane.views}:
                self._prepared(own, lane).read_numbers(lane, own, numbers, self._writes.values())
        if arrays.host:
            self._read_on_host(dict.fromkeys(parts, numbers), arrays)

    def read_unseen(self, parts: Sequence[LivePart], numbers: DeviceNumbers, arrays: Arrays) -> bool:
        """Read by row numbers that stay on the device. Returns False if the host must see them after all."""
        if arrays.host or len(arrays.lanes) != 1:
            return False
        lane = arrays.lanes[0]
        resident = self._resident(lane.link)
        if (numbers.device, numbers.stream) != (lane.link.index, lane.stream) or resident.prepare(parts, lane.stream):
            return False
        resident.read_numbers(lane, parts, numbers, self._writes.values())
        return True

    def _prepared(self, wanted: Mapping[LivePart, Selection], lane: Lane) -> Resident:
        """Read the rows that a kernel can find nowhere. It then does the rest."""
        resident = self._resident(lane.link)
        for part, entries in resident.prepare(wanted, lane.stream).items():
            rows, near = wanted[part], resident.resident_rows(part)
            spans = _among(part, part.spans(rows), entries)
            first, last = spans[:, 3] // part.row_bytes, (spans[:, 3] + spans[:, 2] - 1) // part.row_bytes
            first, last = (rows.start + first, rows.start + last) if isinstance(rows, range) else (rows[first],) * 2
            self._read_through_ram(part, spans[(first < near.start) | (last >= near.stop)], Arrays.of(lane))
        return resident

    def _read_on_host(self, wanted: Mapping[LivePart, Selection], arrays: Arrays) -> None:
        wait_for(self._writes.values())
        wanted = {part: rows for part, rows in wanted.items() if part.view in arrays.host}
        zeros, pieces = np.zeros(max([part.row_bytes for part in wanted], default=0), np.uint8), []
        for part, rows in wanted.items():
            spans = part.spans(rows)
            is_pinned = part.table.addresses[spans[:, 0]] != 0
            self._read_through_ram(part, spans[~is_pinned], arrays)
            pieces.append(_in_ram(part, spans[is_pinned]))
            self.tally["ram_bytes"] += int(spans[:, 2].sum())
            if not isinstance(rows, range):
                bad = np.flatnonzero((rows < 0) | (rows >= part.filled))
                pieces.append(pieces_of(part.view, zeros.ctypes.data, part.row_bytes, bad * part.row_bytes))
        self._copy_on_host(SCATTER, pieces, arrays)

    def _copy_on_host(self, op: int, pieces: Sequence[Integers], arrays: Arrays) -> None:
        """These pieces have addresses for offsets, so that one job can span many blocks."""
        if pieces and len(table := np.concatenate(pieces)):
            count = min(len(table), 1 + int(table[:, 2].sum()) // _JOB_BYTES, _MOST_JOBS)
            step = -(-len(table) // count)
            jobs = [Job(op, 0, 0, Pattern(table[first : first + step])) for first in range(0, len(table), step)]
            finished(self._copier.submit(jobs, arrays.host))

    def _read_through_ram(self, part: LivePart, spans: Integers, arrays: Arrays) -> None:
        if len(spans):
            moves, passing = self._moves(part, spans), Tally()
            loaded = self._promoter.load(moves, Load(arrays, passing, use_vram=False))
            self.tally["disk_bytes"] += passing["disk_bytes"]
            if len(loaded.done) < len(moves):
                raise StorageError("rows of a live sequence that is larger than the RAM tier were lost on disk")

    def _moves(self, part: LivePart, spans: Integers) -> list[Move]:
        spans = spans[np.argsort(spans[:, 0], kind="stable")]
        blocks, firsts = np.unique(spans[:, 0], return_index=True)
        patterns: dict[int, list[Pattern]] = {}
        for block, own in zip(blocks.tolist(), np.split(spans, firsts[1:]), strict=False):
            entry, index = divmod(block, part.table.entry_blocks)
            pieces = pieces_of(part.view, own[:, 1], own[:, 2], own[:, 3])
            patterns.setdefault(entry, [NO_PIECES] * part.table.entry_blocks)[index] = Pattern(pieces)
        return [Move(self._entries[part.table][entry], own) for entry, own in patterns.items()]


def _next_rows(part: LivePart, count: int) -> range:
    return range(part.filled, part.filled + count)


def _among(part: LivePart, spans: Integers, entries: Sequence[int]) -> Integers:
    return spans[np.isin(spans[:, 0] // part.table.entry_blocks, entries)]


def _in_ram(part: LivePart, spans: Integers) -> Integers:
    return pieces_of(part.view, part.table.addresses[spans[:, 0]] + spans[:, 1], spans[:, 2], spans[:, 3])
