"""A round of write-behind: make room, choose a batch, write it, sync it and commit it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ..errors import StorageError
from ..tiers.directory import Holds
from ..transfer.jobs import Copier
from .disk_space import DiskSpace
from .entry import Entry
from .ledger import Lease, Ledger
from .scrubbing import Payload, write_out

_STALL_POLL_S = 0.02
# Two writers can each hold the room that the other needs. After this long, recency decides between them.
_PATIENCE_S = 2.0
_BATCH_BYTES = 256 << 20
_BATCH_BLOCKS = 4096
# Borrowed memory goes back before the sync, so its owner waits least when one sync covers much.
_BORROWED_BATCH_BYTES = 2 << 30
_LEARNT_EVERY_S = 300.0


def surviving(entry: Entry) -> Entry | None:
    """What stands for an entry now: itself, its replacement, or what eviction or thinning has left of its path."""
    link: Entry | None = entry
    while link and not link.listed and not link.lost:
        link = link.successor or link.parent
    return link


@dataclass
class Agenda:
    """What the engine asks of the rounds. It needs the ledger's lock."""

    newest: Sequence[Entry] = ()  # The ends of the latest park.
    awaited: list[Sequence[Entry]] = field(default_factory=list)
    must_check: bool = True  # For stray files, and a quota that was lowered.
    closing: bool = False


class Rounds:
    def __init__(self, ledger: Ledger, copier: Copier, agenda: Agenda, timeout_s: float) -> None:
        assert ledger.store and ledger.mirror
        self._ledger, self._store, self._mirror, self._forest = ledger, ledger.store, ledger.mirror, ledger.forest
        self._copier, self._agenda, self._timeout_s = copier, agenda, timeout_s
        self.space = DiskSpace(ledger, copier, timeout_s)
        self._stalled_since: float | None = None
        self._learnt_at = time.monotonic()

    def run(self, *, write: bool) -> None:
        """Without `write`, it only checks the directory if that is due, and commits what has changed."""
        store = self._store
        if self._agenda.must_check or (write and self._forest.unsaved):
            with store.write_lock.held(), Lease(self._ledger, writing=True) as lease:
                self._write_batch(lease, write)
            if self._stalled_since:
                time.sleep(_STALL_POLL_S)
        else:
            self._commit({}, store.header.epoch)

    def _write_batch(self, lease: Lease, write: bool) -> None:
        ledger, store, space = self._ledger, self._store, self.space
        with store.catalog_lock.held():
            self._mirror.pull()
            store.reconcile_slabs()
            self._mirror.pull()
            if self._agenda.must_check:
                store.remove_strays()
                self._agenda.must_check = False
            others = self._evict()
            if space.is_oversized:
                space.shrink(space.most_blocks)
            with ledger.lock:
                batch = self._choose() if write else []
                lease.move_to(batch)
            if not batch:
                self._stalled_since = None
                return self._commit({}, store.header.epoch)
            space.free_up(others, sum(entry.blocks for entry in batch))
            slots, epoch = list(self._take_slots(batch)), store.header.epoch
        self._save_batch(batch, slots, epoch)

    def _save_batch(self, batch: list[Entry], slots: list[int], epoch: str) -> None:
        ledger, store = self._ledger, self._store
        with ledger.lock:
            batch = [entry for entry in batch if entry.listed and not entry.record]
            payloads = [Payload(entry.key, entry.size, entry.ram or ()) for entry in batch]
            for entry in batch:
                ledger.pool.pin([entry])
        given_back: set[Entry] = set()

        def give_back() -> None:
            with ledger.lock:
                given_back.update(entry for entry in batch if entry.borrowed)
                for entry in given_back:
                    ledger.pool.give_back(entry)
                ledger.lock.notify_all()

        try:
            self._note_progress(bool(batch))
            places = write_out(store, self._copier, payloads, iter(slots), self._timeout_s, give_back)
            self._commit(dict(zip(batch, places, strict=True)), epoch)
            ledger.counts["disk_written_bytes"] += sum(entry.size for entry in batch)
        finally:
            with ledger.lock:
                if store.slabs.retired:
                    ledger.pool.arena.never_free()
                ledger.pool.unpin(entry for entry in batch if entry not in given_back)
                for entry in given_back:
                    if not entry.record:  # Nothing is left from which to write it again.
                        self._forest.remove(entry, lost=True)

    def _evict(self) -> Holds:
        """Make the whole forest fit the quota. What someone is waiting for stays, unless that is a deadlock."""
        others = self._store.holds.others()
        patient = not self._stalled_since or time.monotonic() < self._stalled_since + _PATIENCE_S
        with self._ledger.lock:
            being_read = others.reading or self._ledger.being_read()
            wanted = (self._agenda.newest, *self._agenda.awaited)
            awaited = [entry for ends in wanted for entry in ends if not entry.record]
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

    def _choose(self) -> list[Entry]:
        """Unsaved entries, parents first: those awaited, then the oldest, or when closing the newest."""
        unsaved = self._forest.unsaved
        awaited = [entry for ends in self._agenda.awaited for entry in map(surviving, ends) if entry in unsaved]
        if self._agenda.closing:
            order = sorted(unsaved, key=lambda entry: -entry.parked_at)
        else:
            order = list(unsaved) if not awaited else []
        batch: dict[Entry, None] = {}
        blocks = 0
        for end in (*awaited, *order):
            path = takewhile(lambda entry: entry in unsaved and entry not in batch, end.lineage())
            for entry in reversed(list(path)):
                most_bytes = _BORROWED_BATCH_BYTES if entry.borrowed else _BATCH_BYTES
                if batch and blocks + entry.blocks > min(most_bytes // entry.block_bytes, _BATCH_BLOCKS):
                    return list(batch)
                batch[entry] = None
                blocks += entry.blocks
        return list(batch)

    def _commit(self, placed: dict[Entry, bytes], epoch: str) -> None:
        store = self._store
        with store.catalog_lock.held():
            self._mirror.pull()
            learnt = None
            if self._agenda.closing or time.monotonic() > self._learnt_at + _LEARNT_EVERY_S:
                with self._ledger.lock:
                    learnt, self._learnt_at = self._forest.policy.dump(store.quota.learnt_bytes), time.monotonic()
            for entry in placed:
                entry.verified = True
            others = store.holds.others()
            with self._ledger.sheltering():
                self.space.commit(others, placed if store.header.epoch == epoch else {}, learnt)
