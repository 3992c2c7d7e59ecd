"""Keeps a directory within its quota: evicts, and grows and shrinks the slabs. Needs the write lock."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Mapping

from ..tiers import history
from ..tiers.lease_file import Leased
from ..transfer.jobs import Copier
from .catalog_sync import CatalogSync
from .entry import Entry
from .scrubbing import read_through, wipe_unused, write_out
from .shared import SharedState
from .tree import PrefixTree

Progress = Callable[[int], object]

_MOVE_BATCH_BYTES = 256 << 20


class DiskSpace:
    def __init__(self, shared: SharedState, sync: CatalogSync, copier: Copier, timeout_s: float) -> None:
        assert shared.store
        self._shared, self._store, self._sync, self._tree = shared, shared.store, sync, shared.tree
        self._copier, self._timeout_s = copier, timeout_s
        self.others = Leased()  # Other processes' leases, as last read.

    @property
    def most_blocks(self) -> int:
        return self._store.quota.most_blocks(self._tree.row_bytes)

    @property
    def is_oversized(self) -> bool:
        return self._store.slabs.blocks > self.most_blocks

    # Under the catalog lock.

    def read_leases(self) -> set[int]:
        """Call after each pull and commit, before a free slot is used. Returns the slots that readers have."""
        self.others = self._store.leased_by_others()
        self._store.slabs.spare(slots := self.others.plus(self._shared.leased()).slots)
        return slots

    def _replace(self) -> None:
        with self._shared.lock:
            self._tree.run_replacements(self._sync.with_ancestors(self.others.reading | self.others.writing))

    def commit(
        self, placed: Mapping[Entry, bytes] = {}, policy_state: bytes | None = None, is_last: bool = False
    ) -> None:
        self._replace()
        self._sync.push(placed, policy_state=policy_state, is_last=is_last)
        self.read_leases()

    def evict(self, shielded: Iterable[Entry], *, patient: bool = True, target: int | None = None) -> None:
        """Evict down to `target` blocks, or to the quota, and commit. Other writers' leases count if `patient`."""
        shared, tree, others = self._shared, self._tree, self.others

        def fits() -> bool:
            return tree.blocks <= (self.most_blocks - len(self._store.slabs.in_limbo) if target is None else target)

        with shared.lock:
            if fits():
                return
            self._replace()  # What was about to be replaced is the first to go.
            with tree.shielding(
                [*shielded, *tree.find(others.reading | others.writing if patient else others.reading)]
            ):
                evicted = tree.evict_until(fits, shared.now())
            shared.counts["disk_evictions"] += evicted
            shared.uncommitted[history.EVICTED] += evicted
        if tree.removed:
            self.commit()

    def free_up(self, blocks: int) -> None:
        """Try for this many free slots. Raises if the file system is full and there is none at all."""
        store, tree = self._store, self._tree
        if blocks > store.slabs.free_blocks and tree.removed:
            self.commit()
        if (short := blocks - store.slabs.free_blocks) <= 0:
            return
        try:
            self._grow(short)
        except OSError as error:
            # The slabs that exist can still turn over.
            with self._shared.lock:
                dirty, target = list(tree.dirty_leaves), tree.blocks - (blocks - store.slabs.free_blocks)
            self.evict(dirty, target=target)
            if store.slabs.free_blocks <= 0:
                raise
            self._shared.refuse("disk", "full", f"{store.path} cannot grow to its quota: {error}")

    def _grow(self, short: int) -> None:
        store, tree = self._store, self._tree
        rows = min(tree.row_bytes, 2 * store.row_bytes + tree.row_bytes * short // max(1, tree.blocks))
        wanted = store.quota.next_slab_blocks(
            store.slabs.blocks, short, tree.blocks, tree.row_bytes if tree.blocks <= self.most_blocks else rows
        )
        if wanted > 0:
            # A full file system would leave no room for the commit that evicts.
            spare = store.disk.free_bytes(store.path) - store.quota.catalog_bytes(tree.row_bytes)
            if (blocks := min(wanted, spare // store.header.block_bytes)) > 0:
                store.add_slab(blocks)
            if blocks < min(wanted, short):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    # These take the catalog lock themselves.

    def shrink(self, blocks: int, progress: Progress = lambda size: None) -> None:
        """Move entries into the first `blocks` slots, and cut the rest. Entries being read stay where they are."""
        while self._move_some(blocks, progress):
            pass
        with self._sync.in_step():
            self.commit()
            self._store.cut_slabs(blocks)

    def _move_some(self, blocks: int, progress: Progress) -> bool:
        store, tree = self._store, self._tree
        with self._sync.in_step():
            self.commit()
            boundary, busy = store.slabs.slot_at(blocks), self.read_leases()
            slots = [slot for slot in store.slabs.free_slots() if slot < boundary]
            room = min(len(slots), max(_MOVE_BATCH_BYTES // store.header.block_bytes, 1024))
            losses, movers = store.losses, []
            for record in store.records.values():
                if max(own := record.slots, default=-1) >= boundary and len(own) <= room and own[0] not in busy:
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

        with self._sync.in_step():
            if store.losses != losses:
                return False
            busy = self.read_leases()
            with self._shared.lock:
                for entry in tree.find(damaged):
                    tree.remove(entry, lost=True)
                moved = [entry for entry in tree.find(places) if entry.record and entry.record.slots[0] not in busy]
            self.commit({entry: places[entry.key] for entry in moved})
        return bool(moved or damaged)

    def compact(
        self, removal: Callable[[PrefixTree], object], wipe: bool, progress: Progress
    ) -> tuple[list[Entry], int]:
        """Remove, and give the space back. Returns the entries that went, and how many stay because they are in use.

        The tree no longer has those either, so it is of no further use.
        """
        store, tree = self._store, self._tree
        with store.locks.write.held():
            with self._sync.in_step():
                store.make_do_without_space()
                store.reconcile_slabs()
                self._sync.pull()
                self.read_leases()
                with self._shared.lock:
                    before = list(tree.entries.values())
                    removal(tree)
                    for root in [root for root in tree.roots if not root.children]:
                        tree.remove(root)
                    in_use = tree.removed & self._sync.with_ancestors(self.others.reading | self.others.writing)
                    tree.removed -= in_use
                self.commit()
                blocks = tree.blocks + sum(len(store.records[key].slots) for key in in_use)
                store.forget_set_aside()
            self.shrink(blocks, progress)
            if wipe:
                wipe_unused(store)
        gone = [entry for entry in before if entry.key not in tree.entries and entry.key not in in_use]
        return gone, len(in_use) + len(store.slabs.in_limbo)
