"""Promotion: the one path from the disk, through RAM and VRAM, to the engine's arrays."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..tiers.catalog import Record
from ..transfer.arrival import Arrival
from ..transfer.device import Event
from ..transfer.devices import NO_ARRAYS, Arrays
from ..transfer.jobs import IN_FLIGHT, NO_PIECES, SCATTER, Batch, Copier, Job, explain
from .allocator import WINDOWS_IN_FLIGHT, Allocator
from .catalog_sync import CatalogSync
from .disk_jobs import Outcome, outcome_of, read_jobs, status_of
from .entry import SAVED, Entry
from .moves import Move, Tally, blocks_of, bytes_of, lane_bytes
from .shared import SharedState

_NO_DEADLINE_S = 1e6


@dataclass
class Loaded:
    """After a failure, the moves that had not begun are in neither list."""

    done: list[Move] = field(default_factory=list)
    failed: list[tuple[Move, Outcome]] = field(default_factory=list)


class Load(NamedTuple):
    """Where entries go. With no `arrays`, that is only into RAM."""

    arrays: Arrays = NO_ARRAYS
    tally: Tally | None = None
    while_pinned: Callable[[list[Move]], None] | None = None
    use_vram: bool = True
    background: bool = False  # It evicts nothing, and makes no CUDA call.
    is_hit: bool = True  # False for entries that the caller has only just inserted.
    into: Mapping[Entry, list[int]] = {}  # The engine's own blocks, which then stand in for the RAM tier.


class _Read(NamedTuple):
    move: Move
    buffer: Entry
    record: Record | None


class _Window(NamedTuple):
    """Pinned entries that were in RAM already, and reads. Their jobs are in that order, an entry's together."""

    in_ram: list[Move]
    reads: list[_Read]
    batch: Batch | None


class Promoter:
    def __init__(
        self, shared: SharedState, allocator: Allocator, sync: CatalogSync | None, copier: Copier, timeout_s: float
    ) -> None:
        self._shared, self._pool, self._allocator, self._sync = shared, shared.pool, allocator, sync
        self._copier, self._timeout_s = copier, timeout_s

    def load(self, moves: Iterable[Move], call: Load) -> Loaded:
        """Bring entries into RAM, checked, and on into the arrays. Stops at the first failure.

        Windows of blocks overlap: while one is uploaded or accounted for, the next ones are being read.
        """
        result, tally = Loaded(), Tally() if call.tally is None else call.tally
        waiting = self._serve_from_vram(list(moves), call, tally, result)
        with self._shared.mutex:  # What is in RAM goes first, before reading the rest can push it out.
            on_disk = [move for move in waiting if move.entry.ram is None]
            pending = [move for move in waiting if move.entry.ram is not None] + on_disk
        if on_disk and not call.background:
            self._allocator.reap_uploads()  # The reads need RAM, which earlier uploads may be done with.
        windows: deque[_Window] = deque()
        try:
            while pending or windows:
                window = None
                if pending and len(windows) < WINDOWS_IN_FLIGHT:
                    window = self._submit(pending, call, result, wait=not (windows or call.background))
                if window:
                    windows.append(window)
                elif windows:
                    self._complete(windows.popleft(), call, tally, result)
                elif not result.failed:  # There is no RAM for it.
                    result.failed.append((pending[0], Outcome.UNAVAILABLE))
                if result.failed:
                    pending.clear()
        finally:
            while windows:
                self._complete(windows.popleft(), Load(into=call.into), Tally(), Loaded())
        if not call.background:
            self._allocator.reap_uploads()  # Only now, while the bus is busy.
        return result

    def load_by_layer(self, moves: Sequence[Move], call: Load, arrival: Arrival) -> bool:
        """Start to send whole chunks to the cards, one part after another. Returns False if `load` must move them.

        Only chunks that are in RAM go this way. Those were parked there, or were checked when they were read.
        """
        shared, tally = self._shared, Tally()
        with shared.mutex:
            if None in [move.entry.ram for move in moves]:
                return False
            self._pool.pin(entries := [move.entry for move in moves])
        try:
            moves = self._serve_from_vram(list(moves), call, tally, Loaded())
            is_sent = not moves or self._send_by_layer(moves, call.arrays, arrival)
            if not moves or not is_sent:  # Then the arrival must let go of the arrays.
                arrival.synchronize()
        finally:
            self._allocator.unpin(entries, after=[arrival])
        self._allocator.reap_uploads()
        if is_sent and call.tally is not None:
            size = bytes_of(moves)
            call.tally.update(tally, ram_bytes=size, pcie_bytes=size)
            with shared.mutex:
                shared.counts["ram_hits"] += sum([move.entry.blocks for move in moves])
        return is_sent

    @staticmethod
    def _send_by_layer(moves: Sequence[Move], arrays: Arrays, arrival: Arrival) -> bool:
        first_part = arrival.parts[0]
        numbers = [move.origin // (first_part.entry_rows * first_part.every) for move in moves]
        blocks = np.zeros((max(numbers) + 1, first_part.table.entry_blocks), np.int64)
        blocks[numbers] = np.array([move.entry.ram for move in moves])
        for lane in arrays.lanes:
            if any(part.view in lane.views for part in arrival.parts) and not arrival.send(lane, blocks.ravel()):
                return False
        return True

    @staticmethod
    def _serve_from_vram(moves: list[Move], call: Load, tally: Tally, result: Loaded) -> list[Move]:
        """Complete the moves that VRAM has whole, and return the others."""
        arrays = call.arrays
        if not call.use_vram or not any(lane.link.arena.cached_blocks for lane in arrays.lanes):
            return moves
        host = frozenset(arrays.host)
        on_host = {each for each in {each for move in moves for each in move.patterns} if each.share(host).size}
        missed = {move.entry for move in moves if not move.patterns}
        missed |= {move.entry for move in moves for each in move.patterns if each in on_host}
        for lane in arrays.lanes:
            candidates = [move for move in moves if move.entry not in missed]
            found = lane.link.scatter_cached(lane, blocks := blocks_of(candidates, lane))
            missed |= {tag[0] for (tag, _, _, _), hit in zip(blocks, found, strict=True) if tag and not hit}
        served = [move for move in moves if move.entry not in missed]
        for lane in arrays.lanes:
            lane.link.arena.hits += len(blocks := blocks_of(served, lane))
            tally["vram_bytes"] += lane_bytes(blocks, lane)
        result.done += served
        return [move for move in moves if move.entry in missed]

    def _submit(self, pending: list[Move], call: Load, result: Loaded, *, wait: bool) -> _Window | None:
        if not (claimed := self._allocator.with_ram(lambda: self._claim(pending, call), wait=wait)):
            return None
        jobs = [
            Job(SCATTER, address, 0, patterns[index] if patterns else NO_PIECES, origin)
            for entry, patterns, origin in (claimed.in_ram if call.arrays.host else ())
            for index, address in enumerate(entry.ram or ())
        ]
        reads = [read for read in claimed.reads if self._add_jobs(read, jobs, result)]
        if not claimed.in_ram and not reads:
            return None
        batch = self._copier.submit(jobs, call.arrays.host, background=call.background) if jobs else None
        return _Window(claimed.in_ram, reads, batch)

    def _claim(self, pending: list[Move], call: Load) -> _Window | None:
        """Take a window's worth of moves: pin those in RAM at its head, and find RAM for those that follow."""
        count, reads = 0, []
        needs_no_ram = call.into or not self._sync  # Without a disk, every entry is in RAM already.
        room = self._allocator.most_window_blocks if needs_no_ram else self._allocator.window_blocks
        for move in pending[:room]:
            if room <= 0 or move.entry.ram is None or call.into:
                break
            count += 1
            room -= move.entry.blocks
        in_ram = pending[:count]
        del pending[:count]
        self._pool.pin([move.entry for move in in_ram])
        while pending and room > 0 and ((entry := pending[0].entry).ram is None or call.into):
            buffer = Entry(entry.size, entry.block_bytes)
            if call.into:
                buffer.ram, buffer.borrowed, buffer.pins = call.into[entry], True, 1
            elif not self._pool.allocate(buffer, evict=not call.background):
                break
            reads.append(_Read(pending.pop(0), buffer, entry.record if entry.state is SAVED or entry.leases else None))
            room -= entry.blocks
        return _Window(in_ram, reads, None) if in_ram or reads else None

    def _add_jobs(self, read: _Read, jobs: list[Job], result: Loaded) -> bool:
        (_, patterns, origin), buffer, record = read
        if not (record and self._shared.store):
            self._allocator.unpin([buffer])
            result.failed.append((read.move, Outcome.MISS))
            return False
        try:
            jobs += read_jobs(self._shared.store.slabs, record, buffer.ram or (), patterns, origin)
        except OSError as error:
            self._fail(read.move, read, [status_of(error)], result)
            return False
        return True

    def _complete(self, window: _Window, call: Load, tally: Tally, result: Loaded) -> None:
        shared = self._shared
        # A read into the engine's memory cannot be given up: it could land after the engine has put that to other use.
        statuses = (
            window.batch.finish(_NO_DEADLINE_S if call.into else self._timeout_s).statuses if window.batch else ()
        )
        if any(statuses):
            window = self._without_failures(window, statuses, result)
        read = [each.move for each in window.reads]
        ready, fences = window.in_ram + read, list[Event]()
        with shared.mutex:
            for move, buffer, _ in window.reads:
                if not call.into:
                    self._pool.adopt(move.entry, buffer)
                move.entry.verified = True
            for tier, moves in (("ram", window.in_ram), ("disk", read)):
                if moves and call.is_hit:
                    tally[f"{tier}_bytes"] += bytes_of(moves)
                    shared.counts[f"{tier}_hits"] += sum([move.entry.blocks for move in moves])
        try:
            for lane in call.arrays.lanes:
                if blocks := blocks_of(ready, lane, cache=call.use_vram):
                    fences += lane.link.move(lane, blocks, gather=False)
                    tally["pcie_bytes"] += lane_bytes(blocks, lane)
            if call.while_pinned and ready:
                call.while_pinned(ready)
            result.done += ready
        finally:
            self._allocator.unpin([] if call.into else [move.entry for move in ready], after=fences)

    def _without_failures(self, window: _Window, statuses: Sequence[int], result: Loaded) -> _Window:
        remaining = iter(statuses)

        def succeeded(move: Move, read: _Read | None) -> bool:
            if any(own := list(islice(remaining, move.entry.blocks))):
                self._fail(move, read, own, result)
            return not any(own)

        have_jobs = len(statuses) > sum(read.move.entry.blocks for read in window.reads)
        in_ram = [move for move in window.in_ram if not have_jobs or succeeded(move, None)]
        return _Window(in_ram, [read for read in window.reads if succeeded(read.move, read)], None)

    def _fail(self, move: Move, read: _Read | None, statuses: Sequence[int], result: Loaded) -> None:
        with self._shared.mutex:
            if read and IN_FLIGHT in statuses:
                self._pool.retire(read.buffer)
            else:
                self._pool.unpin([read.buffer if read else move.entry])
        outcome, status = outcome_of(statuses)
        if outcome is Outcome.DAMAGED and read and read.record and self._sync:
            outcome = self._sync.judge(read.record, explain(status))
        elif status > 0:
            self._shared.refuse("disk", "unreadable", f"cannot read a block: {explain(status)}")
        else:
            self._shared.refuse("disk", "timeout", f"a read took more than {self._timeout_s:g} s and was given up")
        result.failed.append((move, outcome))
