"""Write-behind: demotes unsaved entries to disk in rounds, each one batch of writes, one sync and one commit."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ..config import Config
from ..errors import StorageError
from ..tiers.directory import Holds
from ..tiers.jobs import Copier
from .disk_space import DiskSpace
from .entry import Entry
from .ledger import Lease, Ledger
from .scrubbing import Payload, write_out

IDLE_S = 2.0
_HOUSEKEEPING_S = 1.0
_RETRY_S = 5.0
_STALL_POLL_S = 0.02
# Two writers can each hold the room that the other needs. After this long, recency decides between them.
_PATIENCE_S = 2.0
_BATCH_BYTES = 256 << 20
_BATCH_BLOCKS = 4096
_EARLY_START_BYTES = 64 << 20
_LEARNT_EVERY_S = 300.0


def surviving(entry: Entry) -> Entry | None:
    """What stands for an entry now: itself, its replacement, or what eviction or thinning has left of its path."""
    link: Entry | None = entry
    while link and not link.listed and not link.lost:
        link = link.successor or link.parent
    return link


class Writer:
    def __init__(self, ledger: Ledger, copier: Copier, config: Config, *, threaded: bool) -> None:
        assert ledger.store and ledger.mirror
        self._ledger, self._store, self._mirror, self._forest = ledger, ledger.store, ledger.mirror, ledger.forest
        self._copier, self._timeout_s = copier, config.io_timeout_s
        self._save = config.save if ledger.pool.retains else "park"
        self.space = DiskSpace(ledger, copier, config.io_timeout_s)
        block_bytes = ledger.pool.block_bytes
        self._batch_blocks = max(1, min(_BATCH_BYTES // block_bytes, _BATCH_BLOCKS))
        self._early_blocks = max(1, min(_EARLY_START_BYTES // block_bytes, ledger.pool.blocks // 4))
        self.newest: Sequence[Entry] = ()  # The ends of the latest park.
        self._awaited: list[Sequence[Entry]] = []
        self._started = self._finished = self._pushes = 0
        self._error: OSError | None = None
        self._stalled_since: float | None = None
        self._rested_at = self._learnt_at = time.monotonic()
        self._must_check = True
        self._closing = self._stopped = False
        self._thread = threading.Thread(target=self._run, name="strata-writer", daemon=True) if threaded else None
        if self._thread:
            self._thread.start()

    # The engine's side.

    @property
    def is_failing(self) -> bool:
        return self._stopped or (self._error is not None and time.monotonic() < self._rested_at + _RETRY_S)

    def push(self, timeout_s: float | None = None) -> None:
        """Have the writer go on, and return when it has ended a round."""
        ledger = self._ledger
        if self._stopped:
            raise StorageError("the cache is closed")
        if not self._thread:
            return self._attempt(write=True)
        with ledger.lock:
            target = self._finished + 1
            self._pushes = max(self._pushes, target)
            ledger.lock.notify_all()
            # Each step of a round has its own deadline but the sync, which no call can interrupt.
            patience_s = 3 * self._timeout_s if timeout_s is None else timeout_s
            if not ledger.lock.wait_for(lambda: self._finished >= target or self._stopped, patience_s):
                self._fail(error := StorageError(f"the disk has not answered for {patience_s:g} s"))
                raise error

    def wait(self, ends: Sequence[Entry]) -> None:
        """Return once these entries, and so their paths, are durable."""
        ledger = self._ledger
        with ledger.lock:
            self._awaited.append(ends)
            fresh_round = self._started + 1
        try:
            while True:
                with ledger.lock:
                    left = [entry for entry in map(surviving, ends) if entry]
                    unsaved = any(not entry.record for entry in left)
                    if any(entry.lost for entry in left):
                        raise StorageError(f"the conversation was lost to a disk fault: {self._error or 'damage'}")
                    failed = self._error if self._finished >= fresh_round else None
                    if unsaved and failed:
                        raise StorageError(f"cannot save to {self._store.path}: {failed}") from failed
                    if not unsaved and (failed or self._stopped or self._forest.changed.isdisjoint(left)):
                        return
                self.push()
        finally:
            with ledger.lock:
                self._awaited = [other for other in self._awaited if other is not ends]

    def flush(self) -> None:
        """Return after a whole round that began after this call."""
        fresh_round = self._started + 1
        while self._finished < fresh_round:
            self.push()

    def close(self, deadline_s: float | None) -> bool:
        """Save the newest first, until the deadline. Returns whether the writer has let go of everything."""
        started = time.monotonic()

        def left_s() -> float | None:
            return None if deadline_s is None else max(0.0, started + deadline_s - time.monotonic())

        with self._ledger.lock:
            self._closing = self._must_check = True
            fresh_round = self._started + 1
        failures = 0
        try:
            while (self._forest.unsaved or self._finished < fresh_round + 1) and failures < 2 and left_s() != 0:
                self.push(left_s())
                failures += self._error is not None
        except StorageError:
            pass  # `push` has logged it, and the caller reports what is left.
        with self._ledger.lock:
            self._stopped = True
            self._ledger.lock.notify_all()
        if not self._thread:
            self._store.close()
            return True
        self._thread.join(min(1.0, self._timeout_s) if self._started == self._finished else 0)
        return not self._thread.is_alive()

    # The writer's side.

    def _run(self) -> None:
        lock = self._ledger.lock
        try:
            while True:
                with lock:
                    while not (self._stopped or (write := self._must_write()) or self._must_commit()):
                        lock.wait(_HOUSEKEEPING_S / 4)
                    if self._stopped:
                        return
                self._attempt(write)
        finally:
            with lock:
                self._stopped = True
                lock.notify_all()
            self._store.close()

    def _must_write(self) -> bool:
        ledger, unsaved = self._ledger, self._forest.unsaved
        if self._pushes > self._finished:
            return True
        if self.is_failing or not (unsaved or self._must_check):
            return False
        if self._must_check or self._awaited:
            return True
        if self._save == "park":  # A short park ends first, so that it takes one commit.
            ended = any(entry in unsaved for entry in self.newest)
            return ended or not ledger.requests or len(unsaved) >= self._early_blocks
        return self._save == "idle" and not ledger.requests and time.monotonic() > ledger.idle_since + IDLE_S

    def _must_commit(self) -> bool:
        forest = self._forest
        if self.is_failing or self._save == "shutdown" or time.monotonic() < self._rested_at + _HOUSEKEEPING_S:
            return False
        replaceable = any(
            (new := old.replacement()) and new.record and not old.leases for old in self._ledger.replacing
        )
        return replaceable or bool(forest.removed) or any(entry.record for entry in forest.changed)

    def _fail(self, error: OSError) -> None:
        self._error, self._rested_at = error, time.monotonic()
        self._ledger.refuse("disk", "write_failed", f"cannot save to {self._store.path}: {error}")

    def _attempt(self, write: bool) -> None:
        ledger = self._ledger
        with ledger.lock:
            self._started += 1
        try:
            self._round(write)
            self._error = None
        except OSError as error:
            self._fail(error)
        finally:
            with ledger.lock:
                self._finished += 1
                self._rested_at = time.monotonic()
                ledger.lock.notify_all()

    def _round(self, write: bool) -> None:
        store = self._store
        if write and (self._forest.unsaved or self._must_check):
            with store.write_lock.held(), Lease(self._ledger, writing=True) as lease:
                self._write_batch(lease)
            if self._stalled_since:
                time.sleep(_STALL_POLL_S)
        else:
            self._commit({}, store.header.epoch)

    def _write_batch(self, lease: Lease) -> None:
        ledger, store, space = self._ledger, self._store, self.space
        with store.catalog_lock.held():
            self._mirror.pull()
            store.reconcile_slabs()
            self._mirror.pull()
            if checking := self._must_check:
                store.remove_strays()
                self._must_check = False
            others = self._evict()
            if space.is_oversized:
                space.shrink(space.most_blocks)
            with ledger.lock:
                wanted = not checking or self._save == "park" or self._pushes > self._finished or not self._thread
                batch = self._choose(self._batch_blocks) if wanted else []
                lease.move_to(batch)
            if not batch:
                self._stalled_since = None
                return self._commit({}, store.header.epoch)
            space.free_up(others, sum(entry.blocks for entry in batch))
            slots, epoch = list(self._take_slots(batch)), store.header.epoch
        with ledger.lock:
            batch = [entry for entry in batch if entry.listed and not entry.record]
            payloads = [Payload(entry.key, entry.size, entry.ram or ()) for entry in batch]
            for entry in batch:
                ledger.pool.pin(entry)
        try:
            self._note_progress(bool(batch))
            places = write_out(store, self._copier, payloads, iter(slots), self._timeout_s)
            self._commit(dict(zip(batch, places, strict=True)), epoch)
            ledger.counts["disk_written_bytes"] += sum(entry.size for entry in batch)
        finally:
            with ledger.lock:
                if store.slabs.retired:
                    ledger.pool.arena.never_free()
                ledger.pool.unpin(batch)

    def _evict(self) -> Holds:
        """Make the whole forest fit the quota. What someone is waiting for stays, unless that is a deadlock."""
        others = self._store.holds.others()
        patient = not self._stalled_since or time.monotonic() < self._stalled_since + _PATIENCE_S
        with self._ledger.lock:
            being_read = others.reading or self._ledger.being_read()
            awaited = [entry for ends in (self.newest, *self._awaited) for entry in ends if not entry.record]
        others = others if patient else Holds(others.reading)
        self.space.evict(others, awaited if patient or being_read else ())
        return others

    def _take_slots(self, batch: list[Entry]) -> Iterable[int]:
        """Find slots for the batch, cutting it short where they run out."""
        free = self._store.slabs.free_slots()
        for index, entry in enumerate(batch):
            slots = [slot for _, slot in zip(range(entry.blocks), free, strict=False)]
            if len(slots) < entry.blocks:
                del batch[index:]
                return
            yield from slots

    def _note_progress(self, progress: bool) -> None:
        if progress:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() > self._stalled_since + max(self._timeout_s, 2 * _PATIENCE_S):
            raise StorageError("conversations in use fill the whole quota")

    def _choose(self, most_blocks: int) -> list[Entry]:
        """Unsaved entries, parents first: those awaited, then the oldest, or when closing the newest."""
        unsaved = self._forest.unsaved
        awaited = [entry for ends in self._awaited for entry in map(surviving, ends) if entry in unsaved]
        if self._closing:
            order = sorted(unsaved, key=lambda entry: -entry.parked_at)
        else:
            order = list(unsaved) if not awaited else []
        batch: dict[Entry, None] = {}
        blocks = 0
        for end in (*awaited, *order):
            path = takewhile(lambda entry: entry in unsaved and entry not in batch, end.lineage())
            for entry in reversed(list(path)):
                if batch and blocks + entry.blocks > most_blocks:
                    return list(batch)
                batch[entry] = None
                blocks += entry.blocks
        return list(batch)

    def _commit(self, placed: dict[Entry, bytes], epoch: str) -> None:
        store = self._store
        with store.catalog_lock.held():
            self._mirror.pull()
            learnt = None
            if self._closing or time.monotonic() > self._learnt_at + _LEARNT_EVERY_S:
                with self._ledger.lock:
                    learnt, self._learnt_at = self._forest.policy.dump(store.quota.learnt_bytes), time.monotonic()
            for entry in placed:
                entry.verified = True
            others = store.holds.others()
            with self._ledger.sheltering():
                self.space.commit(others, placed if store.header.epoch == epoch else {}, learnt)
