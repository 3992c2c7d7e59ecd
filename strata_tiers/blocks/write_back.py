"""One round of write-behind: make room, choose a batch, write it, sync it and commit it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile

from ..errors import StorageError
from ..transfer.jobs import Copier
from .catalog_sync import CatalogSync
from .disk_space import DiskSpace
from .entry import DIRTY, Entry
from .scrubbing import Payload, write_out
from .shared import Lease, SharedState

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
    awaited: list[Sequence[Entry]] = field(default_factory=list)
    must_check: bool = True  # For stray files, and a quota that was lowered.
    closing: bool = False


class WriteBack:
    def __init__(
        self, shared: SharedState, sync: CatalogSync, copier: Copier, requests: FlushRequests, timeout_s: float
    ) -> None:
        assert shared.store
        self._shared, self._store, self._sync, self._tree = shared, shared.store, sync, shared.tree
        self._copier, self._requests, self._timeout_s = copier, requests, timeout_s
        self._space = DiskSpace(shared, sync, copier, timeout_s)
        self._stalled_since: float | None = None
        self._policy_saved_at = time.monotonic()

    def run(self, *, write: bool) -> None:
        """Without `write`, it only checks the directory if that is due, and commits what has changed."""
        if self._requests.must_check or (write and self._tree.dirty):
            with self._store.locks.write.held(), Lease(self._shared, writing=True) as lease:
                self._write_batch(lease, write)
            if self._stalled_since:
                time.sleep(_STALL_POLL_S)
        else:
            self._commit({}, self._store.losses)

    def _write_batch(self, lease: Lease, write: bool) -> None:
        store, space = self._store, self._space
        with self._sync.in_step():
            store.reconcile_slabs()
            self._sync.pull()
            if self._requests.must_check:
                store.remove_strays()
                self._requests.must_check = False
            space.read_leases()
            self._evict()
            if space.is_oversized:
                space.shrink(space.most_blocks)
            with self._shared.lock:
                batch = self._choose() if write else []
                lease.move_to(batch)
            if not batch:
                self._stalled_since = None
                return self._commit({}, store.losses)
            space.free_up(sum(entry.blocks for entry in batch))
            slots, losses = list(self._take_slots(batch)), store.losses
        self._save_batch(batch, slots, losses)

    def _save_batch(self, batch: list[Entry], slots: list[int], losses: int) -> None:
        shared, store = self._shared, self._store
        with shared.lock:
            batch = [entry for entry in batch if entry.state is DIRTY]
            payloads = [Payload(entry.key, entry.size, entry.ram or ()) for entry in batch]
            shared.pool.pin(batch)
        given_back: set[Entry] = set()

        def give_back() -> None:
            with shared.lock:
                given_back.update(entry for entry in batch if entry.borrowed)
                for entry in given_back:
                    shared.pool.give_back(entry)
                shared.lock.notify_all()

        try:
            self._note_progress(bool(batch))
            places = write_out(store, self._copier, payloads, iter(slots), self._timeout_s, give_back)
            with shared.lock:
                shared.uncommitted[shared.today()] += (written := sum(entry.size for entry in batch))
            self._commit(dict(zip(batch, places, strict=True)), losses)
            shared.counts["disk_written_bytes"] += written
        finally:
            with shared.lock:
                if store.slabs.retired:
                    shared.pool.arena.never_free()
                shared.pool.unpin(entry for entry in batch if entry not in given_back)
                for entry in given_back:
                    if entry.state is DIRTY:  # Nothing is left from which to write it again.
                        self._tree.remove(entry, lost=True)

    def _evict(self) -> None:
        """Make the whole tree fit the quota. What someone is waiting for stays, unless that is a deadlock."""
        patient = not self._stalled_since or time.monotonic() < self._stalled_since + _PATIENCE_S
        with self._shared.lock:
            being_read = self._space.others.reading or self._shared.being_read()
            wanted = (self._requests.newest, *self._requests.awaited)
            awaited = [entry for ends in wanted for entry in ends if entry.state is DIRTY]
        self._space.evict(awaited if patient or being_read else (), patient=patient)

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
        """Dirty entries, parents first: those awaited, then the oldest, or when closing the newest."""
        dirty = self._tree.dirty
        survivors = (entry.survivor() for ends in self._requests.awaited for entry in ends)
        awaited = [entry for entry in survivors if entry and entry.state is DIRTY]
        order: Iterable[Entry] = () if awaited or self._shared.is_over_budget else dirty
        if self._requests.closing:
            order = sorted(dirty, key=lambda entry: -entry.parked_at)
        batch: dict[Entry, None] = {}
        blocks = 0
        for end in chain(awaited, order):
            path = takewhile(lambda entry: entry in dirty and entry not in batch, end.lineage())
            for entry in reversed(list(path)):
                most_bytes = _BORROWED_BATCH_BYTES if entry.borrowed else _BATCH_BYTES
                if batch and blocks + entry.blocks > min(most_bytes // entry.block_bytes, _BATCH_BLOCKS):
                    return list(batch)
                batch[entry] = None
                blocks += entry.blocks
        return list(batch)

    def _commit(self, placed: dict[Entry, bytes], losses: int) -> None:
        """Slots that were chosen before the store's latest loss may be another directory's, and are not named."""
        with self._sync.in_step():
            policy_state = None
            if self._requests.closing or time.monotonic() > self._policy_saved_at + _POLICY_STATE_EVERY_S:
                with self._shared.lock:
                    policy_state = self._tree.policy.dump(self._store.quota.policy_state_bytes)
                self._policy_saved_at = time.monotonic()
            for entry in placed:
                entry.verified = True
            self._space.read_leases()
            self._space.commit(placed if self._store.losses == losses else {}, policy_state, self._requests.closing)
