"""Keeps a directory within its quota: evicts, and grows and shrinks the slabs. Needs the write lock."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable

from ..tiers.directory import Holds
from ..transfer.jobs import Copier
from .entry import Entry
from .ledger import Ledger
from .scrubbing import read_through, write_out

_MOVE_BATCH_BYTES = 256 << 20


class DiskSpace:
    def __init__(self, ledger: Ledger, copier: Copier, timeout_s: float) -> None:
        assert ledger.store and ledger.mirror
        self._ledger, self._store, self._mirror, self._forest = ledger, ledger.store, ledger.mirror, ledger.forest
        self._copier, self._timeout_s = copier, timeout_s

    @property
    def most_blocks(self) -> int:
        return self._store.quota.most_blocks(self._forest.row_bytes)

    @property
    def is_oversized(self) -> bool:
        return self._store.slabs.blocks > self.most_blocks

    def commit(self, others: Holds, placed: dict[Entry, bytes] | None = None, learnt: bytes | None = None) -> None:
        with self._ledger.lock:
            if self._ledger.replacing:
                self._ledger.run_replacements(self._mirror.held_keys(others.reading | others.writing))
            reading = others.reading | self._ledger.holds().reading
        self._mirror.push(Holds(reading), placed or {}, learnt=learnt)
        self._ledger.publish_holds()

    def evict(self, others: Holds, shielded: Iterable[Entry], fits: Callable[[], bool] | None = None) -> None:
        """Evict, and commit that under the same hold of the catalog lock, before anyone can lease a victim."""
        ledger, forest = self._ledger, self._forest
        fits = fits or (lambda: forest.blocks <= self.most_blocks)
        with ledger.lock:
            if fits():
                return
            # What was about to be replaced is the first to go.
            ledger.run_replacements(self._mirror.held_keys(others.reading | others.writing))
            with forest.shielding([*shielded, *forest.find(others.reading | others.writing)]):
                ledger.counts["disk_evictions"] += forest.evict_until(fits, ledger.now())
        if forest.removed:
            self.commit(others)

    def free_up(self, others: Holds, blocks: int) -> None:
        """Try for this many free slots. Raises if the file system is full and there is none at all."""
        store, forest = self._store, self._forest
        if blocks > store.slabs.free_blocks and forest.removed:
            self.commit(others)
        if (short := blocks - store.slabs.free_blocks) <= 0:
            return
        try:
            self._grow(short)
        except OSError as error:
            # The slabs that exist can still turn over.
            with self._ledger.lock:
                unsaved, target = list(forest.unsaved), forest.blocks - (blocks - store.slabs.free_blocks)
            self.evict(others, unsaved, lambda: forest.blocks <= target)
            if store.slabs.free_blocks <= 0:
                raise
            self._ledger.refuse("disk", "full", f"{store.path} cannot grow to its quota: {error}")

    def _grow(self, short: int) -> None:
        store, forest = self._store, self._forest
        rows = min(forest.row_bytes, 2 * store.row_bytes + forest.row_bytes * short // max(1, forest.blocks))
        wanted = store.quota.next_slab_blocks(
            store.slabs.blocks, short, forest.blocks, forest.row_bytes if forest.blocks <= self.most_blocks else rows
        )
        if wanted > 0:
            # A full file system would leave no room for the commit that evicts.
            spare = store.disk.free_bytes(store.path) - store.quota.catalog_bytes(forest.row_bytes)
            if (blocks := min(wanted, spare // store.header.block_bytes)) > 0:
                store.add_slab(blocks)
            if blocks < min(wanted, short):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def shrink(self, blocks: int, progress: Callable[[int], object] = lambda size: None) -> None:
        """Move entries into the first `blocks` slots, and cut the rest. Entries being read stay where they are."""
        store = self._store
        while self._move_some(blocks, progress):
            pass
        with store.catalog_lock.held():
            self._mirror.pull()
            self.commit(store.holds.others())
            store.cut_slabs(blocks)

    def _being_read(self, others: Holds) -> set[bytes]:
        with self._ledger.lock:
            return self._mirror.held_keys(others.reading | self._ledger.holds().reading)

    def _move_some(self, blocks: int, progress: Callable[[int], object]) -> bool:
        store, forest = self._store, self._forest
        with store.catalog_lock.held():
            self._mirror.pull()
            self.commit(others := store.holds.others())
            boundary, busy = store.slabs.slot_at(blocks), self._being_read(others)
            slots = [slot for slot in store.slabs.free_slots() if slot < boundary]
            room = min(len(slots), max(_MOVE_BATCH_BYTES // store.header.block_bytes, 1024))
            epoch, movers = store.header.epoch, []
            for key, record in store.records.items():
                if max(own := record.slots, default=-1) >= boundary and len(own) <= room and key not in busy:
                    movers.append(record)
                    room -= len(own)
        if not movers:
            return False

        free, damaged = iter(slots), []
        places: dict[bytes, bytes] = {}
        for group in read_through(store.slabs, self._copier, movers, self._timeout_s):
            payloads = [payload for _, payload in group if payload]
            written = write_out(store, self._copier, payloads, free, self._timeout_s)
            places.update(zip((payload.key for payload in payloads), written, strict=True))
            damaged += [record.key for record, payload in group if not payload]
            progress(sum(record.size for record, _ in group))

        with store.catalog_lock.held():
            self._mirror.pull()
            busy = self._being_read(others := store.holds.others())
            with self._ledger.lock:
                for entry in forest.find(damaged):
                    forest.remove(entry, lost=True)
                moved = {entry: places[entry.key] for entry in forest.find(places.keys() - busy) if entry.record}
            if store.header.epoch != epoch:
                return False
            self.commit(others, moved)
        return bool(moved or damaged)
