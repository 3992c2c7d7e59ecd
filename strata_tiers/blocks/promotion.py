"""Promotion: the one path from the disk, through RAM and VRAM, to the engine's arrays.

A load goes a window of blocks at a time, with a few windows in flight. Each window takes three steps:
    _claim       pin the entries that are in RAM, and find RAM for the others
    _submit      hand the copier its jobs: read each block, check it, and copy it into the arrays on the host
    _complete    wait for the jobs, keep what was read in the RAM tier, and queue the copies to the devices

This runs for each block of a restore. Python's calls are its main cost, which is why it has lists where generators
would do, and few helpers.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..tiers.record import Record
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
    """What became of a load's moves. After a failure, the moves that had not begun are in neither list."""

    done: list[Move] = field(default_factory=list)
    failed: list[tuple[Move, Outcome]] = field(default_factory=list)


class Load(NamedTuple):
    """Where entries go. With no `arrays`, that is only into RAM."""

    arrays: Arrays = NO_ARRAYS
    tally: Tally | None = None
    while_pinned: Callable[[list[Move]], None] | None = None  # Called with each window, while its RAM may be read.
    use_vram: bool = True
    background: bool = False  # It evicts nothing, and makes no CUDA call.
    is_hit: bool = True  # False for entries that the caller has only just inserted.
    into: Mapping[Entry, list[int]] = {}  # The engine's own blocks, which then stand in for the RAM tier.


class _Read(NamedTuple):
    """One entry on its way from the disk."""

    move: Move
    buffer: Entry  # A private entry, which hands its blocks to the real one once they have passed their check.
    record: Record | None  # None if the entry has left the disk.


class _Window(NamedTuple):
    """Moves that are under way together. The batch has one job for each block: first of `in_ram`, then of `reads`.

    The entries of `in_ram` are pinned. They have jobs only if some of the arrays are on the host.
    """

    in_ram: list[Move]
    reads: list[_Read]
    batch: Batch | None


class Promoter:
    def __init__(
        self, shared: SharedState, allocator: Allocator, sync: CatalogSync | None, copier: Copier, timeout_s: float
    ) -> None:
        self._shared = shared
        self._pool = shared.pool
        self._allocator = allocator
        self._sync = sync
        self._copier = copier
        self._timeout_s = timeout_s

    def load(self, moves: Iterable[Move], call: Load) -> Loaded:
        """Bring entries into RAM, checked, and on into the arrays. Stops at the first failure.

        Windows of blocks overlap: while one is uploaded or accounted for, the next ones are being read.
        """
        result = Loaded()
        tally = Tally() if call.tally is None else call.tally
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
                    # Waiting for RAM while this load has some pinned could deadlock with another load.
                    may_wait = not (windows or call.background)
                    window = self._submit(pending, call, result, wait=may_wait)
                if window:
                    windows.append(window)
                elif windows:
                    self._complete(windows.popleft(), call, tally, result)
                elif not result.failed:  # There is no RAM for it.
                    result.failed.append((pending[0], Outcome.UNAVAILABLE))
                if result.failed:
                    pending.clear()
        finally:
            while windows:  # After an exception, the reads in flight must still end and give their RAM back.
                self._complete(windows.popleft(), Load(into=call.into), Tally(), Loaded())
        if not call.background:
            self._allocator.reap_uploads()  # It is left until now, when the bus has work and does not wait for it.
        return result

    def load_by_layer(self, moves: Sequence[Move], call: Load, arrival: Arrival) -> bool:
        """Start to send whole chunks to the cards, one part after another. Returns False if `load` must move them.

        Only chunks that are in RAM go this way. Those were parked there, or were checked when they were read.
        """
        shared = self._shared
        tally = Tally()
        entries = [move.entry for move in moves]
        with shared.mutex:
            if None in [entry.ram for entry in entries]:
                return False
            self._pool.pin(entries)
        try:
            moves = self._serve_from_vram(list(moves), call, tally, Loaded())
            is_sent = not moves or self._send_by_layer(moves, call.arrays, arrival)
            if not moves or not is_sent:  # Nothing is on its way, so the arrival can let go of the arrays.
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
        chunk_tokens = first_part.entry_rows * first_part.every
        chunk_numbers = [move.origin // chunk_tokens for move in moves]
        # The address of each block of each chunk. A chunk that is not sent has zeros.
        addresses = np.zeros((max(chunk_numbers) + 1, first_part.table.entry_blocks), np.int64)
        addresses[chunk_numbers] = np.array([move.entry.ram for move in moves])
        for lane in arrays.lanes:
            has_a_part = any(part.view in lane.views for part in arrival.parts)
            if has_a_part and not arrival.send(lane, addresses.ravel()):
                return False
        return True

    @staticmethod
    def _serve_from_vram(moves: list[Move], call: Load, tally: Tally, result: Loaded) -> list[Move]:
        """Complete the moves that VRAM has whole, and return the others."""
        arrays = call.arrays
        if not call.use_vram or not any(lane.link.arena.cached_blocks for lane in arrays.lanes):
            return moves
        # VRAM cannot serve a move that goes only into RAM, or that has rows for an array on the host.
        host_views = frozenset(arrays.host)
        patterns = {pattern for move in moves for pattern in move.patterns}
        for_host = {pattern for pattern in patterns if pattern.share(host_views).size}
        missed = {move.entry for move in moves if not move.patterns}
        missed |= {move.entry for move in moves for pattern in move.patterns if pattern in for_host}
        for lane in arrays.lanes:
            blocks = blocks_of([move for move in moves if move.entry not in missed], lane)
            hits = lane.link.scatter_cached(lane, blocks)
            # A block's tag is its entry and its index there.
            missed |= {tag[0] for (tag, _, _, _), is_hit in zip(blocks, hits, strict=True) if tag and not is_hit}
        served = [move for move in moves if move.entry not in missed]
        for lane in arrays.lanes:
            blocks = blocks_of(served, lane)
            lane.link.arena.hits += len(blocks)
            tally["vram_bytes"] += lane_bytes(blocks, lane)
        result.done += served
        return [move for move in moves if move.entry in missed]

    def _submit(self, pending: list[Move], call: Load, result: Loaded, *, wait: bool) -> _Window | None:
        """Start the next window, and take its moves out of `pending`. Returns None if none could be started."""
        claimed = self._allocator.with_ram(lambda: self._claim(pending, call), wait=wait)
        if not claimed:
            return None
        jobs: list[Job] = []
        if call.arrays.host:
            jobs = [
                Job(SCATTER, address, 0, patterns[index] if patterns else NO_PIECES, origin)
                for entry, patterns, origin in claimed.in_ram
                for index, address in enumerate(entry.ram or ())
            ]
        reads = [read for read in claimed.reads if self._add_read_jobs(read, jobs, result)]
        if not claimed.in_ram and not reads:
            return None
        batch = self._copier.submit(jobs, call.arrays.host, background=call.background) if jobs else None
        return _Window(claimed.in_ram, reads, batch)

    def _claim(self, pending: list[Move], call: Load) -> _Window | None:
        """Take a window's worth of moves from the head of `pending`. It runs under the manager's lock.

        The first ones may be in RAM, and are pinned. Those that follow them get RAM to be read into.
        """
        needs_no_ram = call.into or not self._sync  # Without a disk, every entry is in RAM already.
        room = self._allocator.most_window_blocks if needs_no_ram else self._allocator.window_blocks
        count = 0
        for move in pending[:room]:
            if room <= 0 or move.entry.ram is None or call.into:
                break
            count += 1
            room -= move.entry.blocks
        in_ram = pending[:count]
        del pending[:count]
        self._pool.pin([move.entry for move in in_ram])

        reads = []
        while pending and room > 0:
            entry = pending[0].entry
            if entry.ram is not None and not call.into:
                break
            buffer = Entry(entry.size, entry.block_bytes)
            if call.into:
                buffer.ram = call.into[entry]
                buffer.borrowed = True
                buffer.pins = 1
            elif not self._pool.allocate(buffer, evict=not call.background):
                break
            is_on_disk = entry.state is SAVED or entry.leases  # A lease keeps the slots of a removed entry.
            reads.append(_Read(pending.pop(0), buffer, entry.record if is_on_disk else None))
            room -= entry.blocks
        return _Window(in_ram, reads, None) if in_ram or reads else None

    def _add_read_jobs(self, read: _Read, jobs: list[Job], result: Loaded) -> bool:
        """Returns False if the entry cannot be read. It is then among the result's failures."""
        move, buffer, record = read
        if not (record and self._shared.store):
            self._allocator.unpin([buffer])
            result.failed.append((move, Outcome.MISS))
            return False
        try:
            jobs += read_jobs(self._shared.store.slabs, record, buffer.ram or (), move.patterns, move.origin)
        except OSError as error:
            self._fail(move, read, [status_of(error)], result)
            return False
        return True

    def _complete(self, window: _Window, call: Load, tally: Tally, result: Loaded) -> None:
        shared = self._shared
        if window.batch:
            # A read into the engine's memory cannot be given up: it could land after the engine has reused that memory.
            timeout_s = _NO_DEADLINE_S if call.into else self._timeout_s
            statuses = window.batch.finish(timeout_s).statuses
            if any(statuses):
                window = self._without_failures(window, statuses, result)
        from_disk = [read.move for read in window.reads]
        with shared.mutex:
            for move, buffer, _ in window.reads:
                if not call.into:
                    self._pool.adopt(move.entry, buffer)
                move.entry.verified = True
            for tier, moves in (("ram", window.in_ram), ("disk", from_disk)):
                if moves and call.is_hit:
                    tally[f"{tier}_bytes"] += bytes_of(moves)
                    shared.counts[f"{tier}_hits"] += sum([move.entry.blocks for move in moves])

        ready = window.in_ram + from_disk
        fences: list[Event] = []  # The devices read the entries' RAM until these fire.
        try:
            for lane in call.arrays.lanes:
                if blocks := blocks_of(ready, lane, cache=call.use_vram):
                    fences += lane.link.move(lane, blocks, gather=False)
                    tally["pcie_bytes"] += lane_bytes(blocks, lane)
            if call.while_pinned and ready:
                call.while_pinned(ready)
            result.done += ready
        finally:
            pinned = [] if call.into else [move.entry for move in ready]
            self._allocator.unpin(pinned, after=fences)

    def _without_failures(self, window: _Window, statuses: Sequence[int], result: Loaded) -> _Window:
        """Report the moves that have a job with a status other than zero, and return a window of the others."""
        remaining = iter(statuses)

        def succeeded(move: Move, read: _Read | None) -> bool:
            own = list(islice(remaining, move.entry.blocks))
            if any(own):
                self._fail(move, read, own, result)
                return False
            return True

        in_ram = window.in_ram
        read_blocks = sum(read.move.entry.blocks for read in window.reads)
        if len(statuses) > read_blocks:  # The entries in RAM had jobs too.
            in_ram = [move for move in in_ram if succeeded(move, None)]
        reads = [read for read in window.reads if succeeded(read.move, read)]
        return _Window(in_ram, reads, None)

    def _fail(self, move: Move, read: _Read | None, statuses: Sequence[int], result: Loaded) -> None:
        """Give back what a move has claimed, and decide what its failure means. With no `read`, it was in RAM."""
        with self._shared.mutex:
            if not read:
                self._pool.unpin([move.entry])
            elif IN_FLIGHT in statuses:
                self._pool.retire(read.buffer)
            else:
                self._pool.unpin([read.buffer])
        outcome, status = outcome_of(statuses)
        if outcome is Outcome.DAMAGED and read and read.record and self._sync:
            outcome = self._sync.judge(read.record, explain(status))
        elif status > 0:  # An errno.
            self._shared.refuse("disk", "unreadable", f"cannot read a block: {explain(status)}")
        else:
            self._shared.refuse("disk", "timeout", f"a read took more than {self._timeout_s:g} s and was given up")
        result.failed.append((move, outcome))
