"""Promotion: the one path from the disk, through RAM and VRAM, to the engine's arrays. It also finds RAM."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from ..errors import StorageError
from ..tiers.catalog import Record
from ..transfer.device import Event, wait_for
from ..transfer.devices import NO_ARRAYS, Arrays
from ..transfer.jobs import IN_FLIGHT, NO_PIECES, SCATTER, Batch, Copier, Job, explain, shows_damage
from ..transfer.link import WINDOW_BYTES
from .disk_jobs import read_jobs
from .entry import Entry
from .ledger import Ledger
from .moves import Move, Tally, blocks_of, bytes_of, lane_bytes
from .writer import Writer

T = TypeVar("T")

_WINDOW_BLOCKS = 512
_WINDOWS_IN_FLIGHT = 3


@dataclass
class Promotion:
    done: list[Move] = field(default_factory=list)
    dropped: bool = False  # Some entry was damaged, gone or moved, so the caller must look again.
    late: list[Move] = field(default_factory=list)  # These may be fine, but did not come in time.


class _Call(NamedTuple):
    """What the windows of one promotion share."""

    arrays: Arrays
    tally: Tally
    result: Promotion
    while_pinned: Callable[[list[Move]], None] | None = None
    background: bool = False
    cache: bool = True


class _Read(NamedTuple):
    move: Move
    landing: Entry
    record: Record | None


class _Window(NamedTuple):
    """Pinned entries that were in RAM already, and reads. Their jobs are in that order, an entry's together."""

    in_ram: list[Move]
    reads: list[_Read]
    batch: Batch | None


class Mover:
    def __init__(self, ledger: Ledger, copier: Copier, writer: Writer | None, timeout_s: float) -> None:
        self._ledger, self._pool, self._copier, self._writer = ledger, ledger.pool, copier, writer
        self._timeout_s = timeout_s
        self._uploads: deque[tuple[list[Event], list[Entry]]] = deque()

    @property
    def window_blocks(self) -> int:
        pool = self._pool
        room = (pool.blocks - pool.held_blocks) // (_WINDOWS_IN_FLIGHT + 1) if self._writer else pool.ring_blocks // 2
        return max(1, min(WINDOW_BYTES // pool.block_bytes, _WINDOW_BLOCKS, room))

    # Finding RAM.

    def with_ram(self, attempt: Callable[[], T | None]) -> T | None:
        """Repeat an attempt while room is being made. Two callers could deadlock if they held pins meanwhile."""
        ledger, pool, writer = self._ledger, self._pool, self._writer
        deadline = time.monotonic() + 4 * self._timeout_s
        while time.monotonic() < deadline:
            with ledger.lock:
                if result := attempt():
                    return result
                uploading, writing = bool(self._uploads), writer and ledger.forest.unsaved and not writer.is_failing
                if not uploading and not writing and not self._discard_unsaved():
                    if pool.pinned_blocks == pool.held_blocks:
                        break
                    ledger.lock.wait(0.002)  # Another thread's transfer will end.
            if uploading:
                self.reap_uploads(wait=True)
            elif writer and writing:
                with suppress(StorageError):  # Now it is failing, and the next turn discards instead.
                    writer.push()
        ledger.refuse("ram", "full", "the RAM tier has no block to spare")
        return None

    def _discard_unsaved(self) -> bool:
        """With a failing disk, the oldest unsaved leaf must go."""
        forest = self._ledger.forest
        leaves = [entry for entry in forest.unsaved if not entry.children and not entry.leases] if self._writer else []
        if leaves:
            self._pool.evictions += forest.remove(min(leaves, key=lambda entry: entry.used_at), lost=True)
        return bool(leaves)

    def reap_uploads(self, *, wait: bool = False) -> bool:
        """Unpin the RAM that finished uploads were reading. With `wait`, first wait for the oldest."""
        reaped = False
        while True:
            with self._ledger.lock:
                if not self._uploads:
                    return reaped
                fences, entries = self._uploads[0]
                if (reaped or not wait) and not all(event.is_done() for event in fences):
                    return reaped
                self._uploads.popleft()
            wait_for(fences)
            with self._ledger.lock:
                self._pool.unpin(entries)
            reaped = True

    # Moving.

    def promote(
        self,
        moves: Iterable[Move],
        arrays: Arrays = NO_ARRAYS,
        tally: Tally | None = None,
        *,
        while_pinned: Callable[[list[Move]], None] | None = None,
        background: bool = False,
        cache: bool = True,
    ) -> Promotion:
        """Bring entries into RAM, checked, and on into the arrays. Stops at the first failure.

        Windows of blocks overlap: while one is uploaded or accounted for, the next ones are being read.
        A `background` call evicts nothing and makes no CUDA call. Without `cache`, VRAM is neither asked nor filled.
        """
        result = Promotion()
        call = _Call(arrays, Tally() if tally is None else tally, result, while_pinned, background, cache)
        if not background:
            self.reap_uploads()
        waiting = self._serve_from_vram(list(moves), call)
        with self._ledger.lock:  # What is in RAM goes first, before reading the rest can push it out.
            pending = deque([move for move in waiting if move.entry.ram is not None])
            pending += [move for move in waiting if move.entry.ram is None]
        windows: deque[_Window] = deque()
        try:
            while pending or windows:
                window = None
                if pending and len(windows) < _WINDOWS_IN_FLIGHT:
                    window = self._submit(pending, call, wait=not windows)
                if window:
                    windows.append(window)
                elif windows:
                    self._complete(windows.popleft(), call)
                elif not result.dropped and not result.late:  # There is no RAM for it.
                    result.late.append(pending[0])
                if result.dropped or result.late:
                    pending.clear()
        finally:
            while windows:
                self._complete(windows.popleft(), _Call(NO_ARRAYS, Tally(), Promotion()))
        return result

    @staticmethod
    def _serve_from_vram(moves: list[Move], call: _Call) -> list[Move]:
        """Complete the moves that VRAM has whole, and return the others."""
        arrays = call.arrays
        if not call.cache or not any(lane.link.arena.cached_blocks for lane in arrays.lanes):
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
            call.tally["vram_bytes"] += lane_bytes(blocks, lane)
        call.result.done += served
        return [move for move in moves if move.entry in missed]

    def _submit(self, pending: deque[Move], call: _Call, *, wait: bool) -> _Window | None:
        def attempt() -> _Window | None:
            return self._claim(pending, evict=not call.background)

        with self._ledger.lock:
            claimed = attempt()
        if not (claimed := claimed or (self.with_ram(attempt) if wait and not call.background else None)):
            return None
        jobs = [
            Job(SCATTER, address, 0, patterns[index] if patterns else NO_PIECES, origin)
            for entry, patterns, origin in (claimed.in_ram if call.arrays.host else ())
            for index, address in enumerate(entry.ram or ())
        ]
        reads = [read for read in claimed.reads if self._add_jobs(read, jobs, call.result)]
        if not claimed.in_ram and not reads:
            return None
        batch = self._copier.submit(jobs, call.arrays.host, background=call.background) if jobs else None
        return _Window(claimed.in_ram, reads, batch)

    def _claim(self, pending: deque[Move], *, evict: bool) -> _Window | None:
        """Take a window's worth of moves: pin those in RAM at its head, and find RAM for those that follow."""
        in_ram, reads, room = [], [], self.window_blocks
        for move in islice(pending, room):
            if room <= 0 or move.entry.ram is None:
                break
            in_ram.append(move)
            room -= move.entry.blocks
        self._pool.pin([pending.popleft().entry for _ in in_ram])
        while pending and room > 0 and (entry := pending[0].entry).ram is None:
            if not self._pool.allocate(landing := Entry(entry.size, entry.block_bytes), evict=evict):
                break
            reads.append(_Read(pending.popleft(), landing, entry.record))
            room -= entry.blocks
        return _Window(in_ram, reads, None) if in_ram or reads else None

    def _add_jobs(self, read: _Read, jobs: list[Job], result: Promotion) -> bool:
        (entry, patterns, origin), landing, record = read
        try:
            if not (entry.listed and record and self._ledger.store):
                raise FileNotFoundError("it is no longer in the cache")
            jobs += read_jobs(self._ledger.store.slabs, record, landing.ram or (), patterns, origin)
        except OSError as error:
            with self._ledger.lock:
                self._pool.unpin([landing])
            if isinstance(error, FileNotFoundError):
                self._ledger.drop_damaged(record, str(error))
                result.dropped = True
            else:
                self._ledger.refuse("disk", "unreadable", f"cannot open a slab: {error}")
                result.late.append(read.move)
            return False
        return True

    def _complete(self, window: _Window, call: _Call) -> None:
        ledger = self._ledger
        statuses = window.batch.finish(self._timeout_s).statuses if window.batch else ()
        if any(statuses):
            window = self._without_failures(window, statuses, call)
        read = [each.move for each in window.reads]
        ready, fences = window.in_ram + read, list[Event]()
        with ledger.lock:
            for move, landing, _ in window.reads:
                self._pool.adopt(move.entry, landing)
                move.entry.verified = True
            for tier, moves in (("ram", window.in_ram), ("disk", read)):
                if moves:
                    call.tally[f"{tier}_bytes"] += bytes_of(moves)
                    ledger.counts[f"{tier}_hits"] += sum([move.entry.blocks for move in moves])
        try:
            for lane in call.arrays.lanes:
                if blocks := blocks_of(ready, lane, cache=call.cache):
                    fences += lane.link.move(lane, blocks, gather=False)
                    call.tally["pcie_bytes"] += lane_bytes(blocks, lane)
            if call.while_pinned and ready:
                call.while_pinned(ready)
            call.result.done += ready
        finally:
            with ledger.lock:
                if fences:
                    self._uploads.append((fences, [move.entry for move in ready]))
                else:
                    self._pool.unpin([move.entry for move in ready])
                ledger.lock.notify_all()

    def _without_failures(self, window: _Window, statuses: Sequence[int], call: _Call) -> _Window:
        remaining = iter(statuses)

        def succeeded(move: Move, read: _Read | None) -> bool:
            if any(own := list(islice(remaining, move.entry.blocks))):
                self._fail(move, read, own, call.result)
            return not any(own)

        have_jobs = len(statuses) > sum(read.move.entry.blocks for read in window.reads)
        in_ram = [move for move in window.in_ram if not have_jobs or succeeded(move, None)]
        return _Window(in_ram, [read for read in window.reads if succeeded(read.move, read)], None)

    def _fail(self, move: Move, read: _Read | None, statuses: Sequence[int], result: Promotion) -> None:
        with self._ledger.lock:
            if read and IN_FLIGHT in statuses:
                self._pool.retire(read.landing)
            else:
                self._pool.unpin([read.landing if read else move.entry])
        if read and (fault := next(filter(shows_damage, statuses), 0)):
            self._ledger.drop_damaged(read.record, explain(fault))
            result.dropped = True
            return
        if (error := max(statuses)) > 0:
            self._ledger.refuse("disk", "unreadable", f"cannot read a block: {explain(error)}")
        else:
            self._ledger.refuse("disk", "timeout", f"a read took more than {self._timeout_s:g} s and was given up")
        result.late.append(move)
