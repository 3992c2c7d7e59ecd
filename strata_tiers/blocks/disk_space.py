"""Keeps a directory within its quota: evicts, and grows and shrinks the slabs. Needs the write lock.

The quota covers the slabs and the catalog. So the blocks that fit depend on the size of the entries' rows.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Mapping

from ..tiers import history
from ..tiers.lease_file import Leased
from ..tiers.record import Record
from ..transfer.jobs import Copier
from .catalog_sync import CatalogSync
from .entry import Entry
from .shared import SharedState
from .slab_io import read_through, wipe_unused, write_out
from .tree import PrefixTree
from .walking import deepest_of

Progress = Callable[[int], object]  # It is told the bytes of each step.

# Shrinking moves about this much between two commits.
_MOVE_BATCH_BYTES = 256 << 20
_LEAST_MOVE_BATCH_BLOCKS = 1024


class DiskSpace:
    def __init__(self, shared: SharedState, sync: CatalogSync, copier: Copier, timeout_s: float) -> None:
        assert shared.store
        self._shared = shared
        self._store = shared.store
        self._tree = shared.tree
        self._sync = sync
        self._copier = copier
        self._timeout_s = timeout_s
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
        slots = self.others.plus(self._shared.leased()).slots
        self._store.slabs.spare(slots)
        return slots

    def _run_replacements(self) -> None:
        with self._shared.lock:
            self._tree.run_replacements(self._sync.with_ancestors(self.others.reading | self.others.writing))

    def commit(
        self, placed: Mapping[Entry, bytes] = {}, policy_state: bytes | None = None, is_last: bool = False
    ) -> None:
        self._run_replacements()
        self._sync.push(placed, policy_state=policy_state, is_last=is_last)
        self.read_leases()

    def evict(self, shielded: Iterable[Entry], *, patient: bool = True, target: int | None = None) -> None:
        """Evict down to `target` blocks, or to the quota, and commit.

        The `shielded` entries stay, and so does all that is pinned or being read. Other writers' leases count only if
        `patient`.
        """
        shared = self._shared
        tree = self._tree

        def fits() -> bool:
            if target is not None:
                return tree.blocks <= target
            return tree.blocks <= self.most_blocks - len(self._store.slabs.in_limbo)

        with shared.lock:
            if fits():
                return
            self._run_replacements()  # What was about to be replaced is the first to go.
            leased_elsewhere = self.others.reading
            if patient:
                leased_elsewhere |= self.others.writing
            with tree.shielding([*shielded, *tree.find(leased_elsewhere)]):
                pinned = tree.user_pins.protected()
                with tree.shielding(deepest_of(pinned)):
                    evicted = tree.evict_until(fits, shared.now())
                if sum(entry.blocks for entry in pinned) > self.most_blocks:  # The quota has been lowered.
                    message = f"the pinned conversations in {self._store.path} are over its whole quota: some go"
                    shared.refuse("disk", "pinned", message)
                    evicted += tree.evict_until(fits, shared.now())
            shared.counts["disk_evictions"] += evicted
            shared.uncommitted[history.EVICTED] += evicted
        if tree.removed:
            self.commit()

    def free_up(self, blocks: int) -> None:
        """Try for this many free slots. Raises if the file system is full and there is none at all."""
        store = self._store
        tree = self._tree
        if blocks > store.slabs.free_blocks and tree.removed:
            self.commit()
        short = blocks - store.slabs.free_blocks
        if short <= 0:
            return
        try:
            self._grow(short)
        except OSError as error:
            # The slabs cannot grow, but old entries can still make way for new ones in them.
            with self._shared.lock:
                dirty = list(tree.dirty_leaves)
                still_short = blocks - store.slabs.free_blocks
                target = tree.blocks - still_short
            self.evict(dirty, target=target)
            if store.slabs.free_blocks <= 0:
                raise
            self._shared.refuse("disk", "full", f"{store.path} cannot grow to its quota: {error}")

    def _grow(self, short: int) -> None:
        """Add a slab with at least `short` blocks, as far as the quota lets it."""
        store = self._store
        tree = self._tree
        row_bytes = tree.row_bytes
        if tree.blocks > self.most_blocks:
            # Leased entries keep the tree over its quota, so not all of its rows will reach the catalog.
            rows_of_batch = tree.row_bytes * short // max(1, tree.blocks)
            row_bytes = min(row_bytes, 2 * store.row_bytes + rows_of_batch)
        wanted = store.quota.next_slab_blocks(store.slabs.blocks, short, tree.blocks, row_bytes)
        if wanted <= 0:
            return
        # A full file system would leave no room for the commit that evicts.
        spare_bytes = store.disk.free_bytes(store.path) - store.quota.catalog_bytes(tree.row_bytes)
        blocks = min(wanted, spare_bytes // store.header.block_bytes)
        if blocks > 0:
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

    def _choose_movers(self, boundary: int, room: int, being_read: set[int]) -> list[Record]:
        """Records with a block at or past the `boundary` slot, up to `room` blocks in all."""
        movers = []
        for record in self._store.records.values():
            slots = record.slots
            if slots and max(slots) >= boundary and len(slots) <= room and slots[0] not in being_read:
                movers.append(record)
                room -= len(slots)
        return movers

    def _move_some(self, blocks: int, progress: Progress) -> bool:
        """Move one batch into the first `blocks` slots. Returns whether there may be more to move."""
        store = self._store
        tree = self._tree
        with self._sync.in_step():
            self.commit()
            boundary = store.slabs.slot_at(blocks)
            busy = self.read_leases()
            slots = [slot for slot in store.slabs.free_slots() if slot < boundary]
            batch_blocks = max(_MOVE_BATCH_BYTES // store.header.block_bytes, _LEAST_MOVE_BATCH_BLOCKS)
            movers = self._choose_movers(boundary, min(len(slots), batch_blocks), busy)
            losses = store.losses
        if not movers:
            return False

        free = iter(slots)
        damaged: list[bytes] = []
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

        The entries in use stay only in the catalog. The tree loses them too, so it is of no further use afterwards.
        """
        store = self._store
        tree = self._tree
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
                self._sync.push_user_pins(tree.user_pins.in_use())
                blocks = tree.blocks + sum(len(store.records[key].slots) for key in in_use)
                store.forget_set_aside()
            self.shrink(blocks, progress)
            if wipe:
                wipe_unused(store)
        gone = [entry for entry in before if entry.key not in tree.entries and entry.key not in in_use]
        return gone, len(in_use) + len(store.slabs.in_limbo)
