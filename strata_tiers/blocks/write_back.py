"""One round of write-behind: make room, choose a batch, write it, sync it and commit it.

The write lock is held throughout. The catalog lock is held while room is made and again for the commit, but not while
the batch is written and synced.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile

from ..errors import StorageError
from ..transfer.jobs import Copier
from .catalog_sync import CatalogSync
from .disk_space import DiskSpace
from .entry import DIRTY, Entry
from .shared import Lease, SharedState
from .slab_io import Payload, write_out

_STALL_POLL_S = 0.02
# Two writers can each hold the room that the other needs. After this long, recency decides between them.
_PATIENCE_S = 2.0
_BATCH_BYTES = 256 << 20
_BATCH_BLOCKS = 4096
# Borrowed memory goes back before the sync, so its owner waits least when one sync covers much.
_BORROWED_BATCH_BYTES = 2 << 30
_POLICY_STATE_EVERY_S = 300.0


@dataclass
class FlushRequests:
    """What the engine asks of the flusher. It needs the manager's lock."""

    newest: Sequence[Entry] = ()  # The ends of the latest park.
    awaited: list[Sequence[Entry]] = field(default_factory=list)  # The ends that each waiting call wants durable.
    must_check: bool = True  # Whether to look for stray files, and for a quota that was lowered.
    closing: bool = False


class WriteBack:
    def __init__(
        self, shared: SharedState, sync: CatalogSync, copier: Copier, requests: FlushRequests, timeout_s: float
    ) -> None:
        assert shared.store
        self._shared = shared
        self._store = shared.store
        self._tree = shared.tree
        self._sync = sync
        self._copier = copier
        self._requests = requests
        self._timeout_s = timeout_s
        self._space = DiskSpace(shared, sync, copier, timeout_s)
        self._stalled_since: float | None = None  # Since when rounds have found no slot for their batch.
        self._policy_saved_at = time.monotonic()

    def run(self, *, write: bool) -> None:
        """Without `write`, it only checks the directory if that is due, and commits what has changed."""
        if self._requests.must_check or (write and self._tree.dirty):
            with self._store.locks.write.held(), Lease(self._shared, writing=True) as lease:
                self._run_under_write_lock(lease, write)
            if self._stalled_since:
                time.sleep(_STALL_POLL_S)  # The process that has the room may need the write lock to give it up.
        else:
            self._commit({}, self._store.losses)

    def _run_under_write_lock(self, lease: Lease, write: bool) -> None:
        with self._sync.in_step():
            self._check_directory()
            self._fit_quota()
            with self._shared.lock:
                batch = self._choose_batch() if write else []
                lease.move_to(batch)
            if not batch:
                self._stalled_since = None
                self._commit({}, self._store.losses)
                return
            self._space.free_up(sum(entry.blocks for entry in batch))
            slots = self._take_slots(batch)
            losses = self._store.losses
        self._save_batch(batch, slots, losses)

    # Making room, under the catalog lock.

    def _check_directory(self) -> None:
        self._store.reconcile_slabs()
        self._sync.pull()  # Takes what a missing slab has lost out of the tree.
        if self._requests.must_check:
            self._store.remove_strays()
            self._requests.must_check = False

    def _fit_quota(self) -> None:
        """Evict until the whole tree, dirty entries included, fits. Then cut the slabs if they are too large."""
        space = self._space
        space.read_leases()
        # What someone is waiting for stays, unless that is a deadlock between two writers.
        is_patient = not self._stalled_since or time.monotonic() < self._stalled_since + _PATIENCE_S
        with self._shared.lock:
            has_readers = bool(space.others.reading or self._shared.being_read())
            wanted = chain(self._requests.newest, *self._requests.awaited)
            awaited = [entry for entry in wanted if entry.state is DIRTY]
        space.evict(awaited if is_patient or has_readers else (), patient=is_patient)
        if space.is_oversized:
            space.shrink(space.most_blocks)

    def _choose_batch(self) -> list[Entry]:
        """Dirty entries, parents first, up to the size of a batch."""
        dirty = self._tree.dirty
        batch: dict[Entry, None] = {}
        blocks = 0
        for end in self._ends_in_order():
            unsaved_path = list(takewhile(lambda entry: entry in dirty and entry not in batch, end.lineage()))
            for entry in reversed(unsaved_path):
                most_bytes = _BORROWED_BATCH_BYTES if entry.borrowed else _BATCH_BYTES
                most_blocks = min(most_bytes // entry.block_bytes, _BATCH_BLOCKS)
                if batch and blocks + entry.blocks > most_blocks:
                    return list(batch)
                batch[entry] = None
                blocks += entry.blocks
        return list(batch)

    def _ends_in_order(self) -> Iterable[Entry]:
        """What calls are waiting for goes first, and alone. Otherwise the oldest go first, or at close the newest."""
        dirty = self._tree.dirty
        survivors = (entry.survivor() for ends in self._requests.awaited for entry in ends)
        awaited = [entry for entry in survivors if entry and entry.state is DIRTY]
        if self._requests.closing:
            return awaited + sorted(dirty, key=lambda entry: -entry.parked_at)
        if awaited or self._shared.is_over_budget:
            return awaited
        return dirty

    def _take_slots(self, batch: list[Entry]) -> list[int]:
        """Find a slot for each block of the batch. Where they run out, the batch is cut short in place."""
        free = self._store.slabs.free_slots()
        slots: list[int] = []
        for index, entry in enumerate(batch):
            own = list(islice(free, entry.blocks))
            if len(own) < entry.blocks:
                del batch[index:]
                break
            slots += own
        return slots

    # Writing.

    def _save_batch(self, batch: list[Entry], slots: list[int], losses: int) -> None:
        """`losses` is the store's count of them when the slots were chosen."""
        shared = self._shared
        with shared.lock:
            batch = [entry for entry in batch if entry.state is DIRTY]
            payloads = [Payload(entry.key, entry.size, entry.ram or ()) for entry in batch]
            shared.pool.pin(batch)
        given_back: set[Entry] = set()

        def give_back_borrowed_memory() -> None:
            with shared.lock:
                given_back.update(entry for entry in batch if entry.borrowed)
                for entry in given_back:
                    shared.pool.give_back(entry)
                shared.lock.notify_all()

        try:
            self._note_progress(has_progress=bool(batch))
            places = write_out(
                self._store, self._copier, payloads, iter(slots), self._timeout_s, give_back_borrowed_memory
            )
            written_bytes = sum(entry.size for entry in batch)
            with shared.lock:
                shared.uncommitted[shared.today()] += written_bytes
            self._commit(dict(zip(batch, places, strict=True)), losses)
            shared.counts["disk_written_bytes"] += written_bytes
        finally:
            self._release(batch, given_back)

    def _release(self, batch: list[Entry], given_back: set[Entry]) -> None:
        pool = self._shared.pool
        with self._shared.lock:
            if self._store.slabs.retired:  # A write that never returned may yet read from the arena.
                pool.arena.never_free()
            pool.unpin(entry for entry in batch if entry not in given_back)
            for entry in given_back:
                if entry.state is DIRTY:  # The sync or the commit failed, and there is no copy to write again.
                    self._tree.remove(entry, lost=True)

    def _note_progress(self, *, has_progress: bool) -> None:
        if has_progress:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() > self._stalled_since + max(self._timeout_s, 2 * _PATIENCE_S):
            raise StorageError("conversations in use fill the whole quota")

    def _commit(self, placed: dict[Entry, bytes], losses: int) -> None:
        """Commit the entries just `placed` on disk, and all else that has changed."""
        with self._sync.in_step():
            policy_state = self._policy_state_if_due()
            for entry in placed:
                entry.verified = True
            self._space.read_leases()
            if self._store.losses != losses:  # The slots may be another directory's by now, so they are not named.
                placed = {}
            self._space.commit(placed, policy_state, is_last=self._requests.closing)

    def _policy_state_if_due(self) -> bytes | None:
        if not self._requests.closing and time.monotonic() <= self._policy_saved_at + _POLICY_STATE_EVERY_S:
            return None
        with self._shared.lock:
            policy_state = self._tree.policy.dump(self._store.quota.policy_state_bytes)
        self._policy_saved_at = time.monotonic()
        return policy_state
