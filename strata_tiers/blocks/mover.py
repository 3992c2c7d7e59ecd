"""Promotion and demotion: the one path between the disk, RAM, VRAM and the engine's arrays."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..errors import StorageError
from ..tiers.catalog import Record
from ..tiers.device import Event
from ..tiers.jobs import GATHER, IN_FLIGHT, NOT_RUN, SCATTER, Batch, Copier, Job, Pattern, explain
from ..tiers.vram import VramArena
from .entry import Entry
from .ledger import Ledger
from .vram_tier import Arrays, Lane, Plan
from .writer import Writer

T = TypeVar("T")
Fence = tuple[VramArena, Event]
Tally = Counter[str]  # The byte counts of `Usage`.

_WINDOW_BYTES = 64 << 20
_WINDOW_BLOCKS = 512
_WINDOWS_IN_FLIGHT = 3
_FOREVER_S = 3600.0  # Copies in memory cannot hang.
NO_ARRAYS = Arrays({}, ())


class Move(NamedTuple):
    """An entry, a pattern for each of its blocks, and the token at which it begins. No patterns: just into RAM."""

    entry: Entry
    patterns: Sequence[Pattern] = ()
    origin: int = 0

    @property
    def size(self) -> int:
        return sum(pattern.size for pattern in self.patterns) if self.patterns else self.entry.size


@dataclass
class Promotion:
    done: list[Move] = field(default_factory=list)
    dropped: bool = False  # Some entry was damaged, gone or moved, so the caller must look again.
    late: list[Move] = field(default_factory=list)  # These may be fine, but did not come in time.


class _Claim(NamedTuple):
    move: Move
    copy: Entry | None  # Where its read lands. None if it is in RAM already.
    record: Record | None
    first_job: int


def wait_for(fences: Iterable[Fence]) -> None:
    for arena, event in fences:
        arena.device.synchronize(event)


def _lane_blocks(move: Move, lane: Lane) -> Iterator[tuple[int, Plan]]:
    for block, pattern in enumerate(move.patterns):
        if (plan := lane.plan(pattern)).size:
            yield block, plan


class Demotion:
    """Copies from the engine's arrays into private entries, under way."""

    def __init__(self, batch: Batch | None, fences: Sequence[Fence]) -> None:
        self._batch, self.fences = batch, fences

    def finish_host(self) -> None:
        if self._batch and any(self._batch.finish(_FOREVER_S).statuses):
            raise RuntimeError("a copy from the engine's arrays did not run")
        self._batch = None

    def finish(self) -> None:
        self.finish_host()
        wait_for(self.fences)


class Mover:
    def __init__(self, ledger: Ledger, copier: Copier, writer: Writer | None, timeout_s: float) -> None:
        self._ledger, self._pool, self._copier, self._writer = ledger, ledger.pool, copier, writer
        self._timeout_s = timeout_s
        self._uploads: deque[tuple[list[Fence], list[Entry]]] = deque()

    @property
    def window_blocks(self) -> int:
        pool = self._pool
        room = (pool.blocks - pool.held_blocks) // (_WINDOWS_IN_FLIGHT + 1) if self._writer else pool.ring_blocks // 2
        return max(1, min(_WINDOW_BYTES // pool.block_bytes, _WINDOW_BLOCKS, room))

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
                if (reaped or not wait) and not all(arena.device.is_done(event) for arena, event in fences):
                    return reaped
                self._uploads.popleft()
            wait_for(fences)
            with self._ledger.lock:
                self._pool.unpin(entries)
            reaped = True

    # Up.

    def promote(
        self,
        moves: Iterable[Move],
        arrays: Arrays = NO_ARRAYS,
        tally: Tally | None = None,
        *,
        while_pinned: Callable[[list[Move]], None] | None = None,
        background: bool = False,
    ) -> Promotion:
        """Bring entries into RAM, checked, and on into the arrays. Stops at the first failure.

        Windows of blocks overlap: while one is uploaded or accounted for, the next ones are being read.
        """
        result, tally = Promotion(), Counter() if tally is None else tally
        self.reap_uploads()
        waiting: list[Move] = []
        for move in moves:
            (result.done if self._scatter_cached(move, arrays, tally) else waiting).append(move)
        # What is in RAM goes first, before reading the rest can push it out.
        pending = deque(sorted(waiting, key=lambda move: move.entry.ram is None))
        flights: deque[tuple[list[_Claim], Batch]] = deque()
        try:
            while pending or flights:
                flight = None
                if pending and len(flights) < _WINDOWS_IN_FLIGHT:
                    flight = self._take_off(pending, arrays, result, background, wait=not flights)
                if flight:
                    flights.append(flight)
                elif flights:
                    self._land(*flights.popleft(), arrays, tally, result, while_pinned)
                elif not result.dropped:
                    result.late.append(pending[0])
                if result.dropped or result.late:
                    pending.clear()
        finally:
            while flights:
                self._land(*flights.popleft(), NO_ARRAYS, Counter(), Promotion(), None)
        return result

    def _take_off(
        self, pending: deque[Move], arrays: Arrays, result: Promotion, background: bool, *, wait: bool
    ) -> tuple[list[_Claim], Batch] | None:
        def attempt() -> list[tuple[Move, Entry | None]]:
            return self._claim(pending, evict=not background)

        with self._ledger.lock:
            claimed = attempt()
        if not claimed and wait and not background:
            claimed = self.with_ram(attempt) or []
        claims: list[_Claim] = []
        jobs: list[Job] = []
        for move, copy in claimed:
            claim, (entry, patterns, origin) = _Claim(move, copy, move.entry.record, len(jobs)), move
            if not copy:
                if arrays.host:
                    jobs += (
                        Job(SCATTER, at, 0, each, origin) for at, each in zip(entry.ram or (), patterns, strict=False)
                    )
                claims.append(claim)
                continue
            try:
                if not (entry.listed and claim.record and self._ledger.store):
                    raise FileNotFoundError("it is no longer in the cache")
                jobs += self._ledger.store.slabs.read_jobs(claim.record, copy.ram or (), patterns, origin)
                claims.append(claim)
            except OSError as error:
                with self._ledger.lock:
                    self._pool.unpin([copy])
                if isinstance(error, FileNotFoundError):
                    self._ledger.drop_damaged(claim.record, str(error))
                    result.dropped = True
                else:
                    self._ledger.refuse("disk", "unreadable", f"cannot open a slab: {error}")
                    result.late.append(move)
        return (claims, self._copier.submit(jobs, arrays.host, background=background)) if claims else None

    def _claim(self, pending: deque[Move], *, evict: bool) -> list[tuple[Move, Entry | None]]:
        claimed, room = [], self.window_blocks
        while pending and room > 0:
            entry, copy = pending[0].entry, None
            if entry.ram is not None:
                self._pool.pin(entry)
            elif not (copy := self._pool.new_entry(entry.size, evict=evict)):
                break
            claimed.append((pending.popleft(), copy))
            room -= entry.blocks
        return claimed

    def _land(
        self,
        claims: list[_Claim],
        batch: Batch,
        arrays: Arrays,
        tally: Tally,
        result: Promotion,
        while_pinned: Callable[[list[Move]], None] | None,
    ) -> None:
        ledger, pool = self._ledger, self._pool
        statuses = batch.finish(self._timeout_s).statuses
        ends = [*(claim.first_job for claim in claims[1:]), len(statuses)]
        ready, failed = [], []
        with ledger.lock:
            for claim, end in zip(claims, ends, strict=True):
                move, copy = claim.move, claim.copy
                if any(own := statuses[claim.first_job : end]):
                    failed.append((claim, own))
                    continue
                if copy:
                    pool.adopt(move.entry, copy)
                    move.entry.verified = True
                tier = "disk" if copy else "ram"
                tally[f"{tier}_bytes"] += move.size
                ledger.counts[f"{tier}_hits"] += move.entry.blocks
                ready.append(move)
        fences: list[Fence] = []
        try:
            for claim, own in failed:
                self._fail(claim, own, result)
            for lane in arrays.lanes:
                self._upload(ready, lane, fences, tally)
            if while_pinned and ready:
                while_pinned(ready)
            result.done += ready
        finally:
            with ledger.lock:
                if fences:
                    self._uploads.append((fences, [move.entry for move in ready]))
                else:
                    pool.unpin(move.entry for move in ready)
                ledger.lock.notify_all()

    def _fail(self, claim: _Claim, statuses: Sequence[int], result: Promotion) -> None:
        move, copy = claim.move, claim.copy
        with self._ledger.lock:
            if copy and IN_FLIGHT in statuses:
                self._pool.retire(copy)
            else:
                self._pool.unpin([copy or move.entry])
        if fault := next((status for status in statuses if status and status not in (IN_FLIGHT, NOT_RUN)), 0):
            self._ledger.drop_damaged(claim.record, explain(fault))
            result.dropped = True
        else:
            self._ledger.refuse("disk", "timeout", f"a read took more than {self._timeout_s:g} s and was given up")
            result.late.append(move)

    @staticmethod
    def _scatter_cached(move: Move, arrays: Arrays, tally: Tally) -> bool:
        """Serve a move from VRAM alone, if all of it is there."""
        if not arrays.lanes or any(piece.view in arrays.host for pattern in move.patterns for piece in pattern.pieces):
            return False
        blocks = [(lane, block, plan) for lane in arrays.lanes for block, plan in _lane_blocks(move, lane)]
        for lane, block, plan in blocks:
            with lane.arena.locked():
                if not (slot := lane.arena.cached((move.entry, block), plan.ranges)):
                    return False
                lane.arena.scatter(slot, plan.prepared, move.origin, lane.stream)
        for lane, _, plan in blocks:
            lane.arena.hits += 1
            tally["vram_bytes"] += plan.size
        return bool(blocks)

    @staticmethod
    def _upload(moves: Sequence[Move], lane: Lane, fences: list[Fence], tally: Tally) -> None:
        arena, last = lane.arena, None
        try:
            with arena.locked():
                for move in moves:
                    for block, plan in _lane_blocks(move, lane):
                        assert move.entry.ram
                        if not (slot := arena.cached((move.entry, block), plan.ranges)):
                            slot = arena.claim((move.entry, block))
                            last = arena.upload(slot, move.entry.ram[block], plan.ranges)
                            tally["pcie_bytes"] += plan.size
                        arena.scatter(slot, plan.prepared, move.origin, lane.stream)
        finally:
            if last:
                fences.append((arena, last))

    # Down.

    def demote(self, moves: Sequence[Move], arrays: Arrays, tally: Tally) -> Demotion:
        """Start to fill private entries from the arrays. What passes through VRAM stays cached there."""
        fences: dict[VramArena, Event] = {}
        try:
            for lane in arrays.lanes:
                with lane.arena.locked():
                    for move in moves:
                        for block, plan in _lane_blocks(move, lane):
                            assert move.entry.ram
                            slot = lane.arena.claim((move.entry, block))
                            lane.arena.gather(slot, plan.prepared, move.origin, lane.stream)
                            fences[lane.arena] = lane.arena.download(slot, move.entry.ram[block], plan.ranges)
                            tally["pcie_bytes"] += plan.size
        except BaseException:
            wait_for(fences.items())  # The caller is about to free the blocks that these copies fill.
            raise
        jobs = [
            Job(GATHER, address, 0, pattern, origin)
            for entry, patterns, origin in (moves if arrays.host else ())
            for address, pattern in zip(entry.ram or (), patterns, strict=True)
        ]
        return Demotion(self._copier.submit(jobs, arrays.host) if jobs else None, list(fences.items()))
