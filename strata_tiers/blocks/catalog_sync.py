"""Keeps the prefix tree and the catalog in step, in both directions."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..tiers.catalog import Header, Record
from ..tiers.changes import Changes, mark
from ..tiers.forks import no_fork
from ..tiers.locks import Busy
from .disk_jobs import Outcome
from .entry import BOOKMARK, CACHED, KEPT, SAVED, SPARE, Entry
from .shared import Lease, SharedState
from .tree import PrefixTree

_RETRY_S = 1.0
_ENTRIES_PER_STEP = 4096  # A load checks this often whether the cache was closed.


def plant(tree: PrefixTree, records: Iterable[Record], block_bytes: int) -> list[Entry]:
    """Add records to a tree, parents first. Those that have no parent are marked for removal."""
    return list(_planting(tree, records, block_bytes))


def _planting(tree: PrefixTree, records: Iterable[Record], block_bytes: int) -> Iterator[Entry]:
    """`plant`, one entry at a time."""
    children: defaultdict[bytes, list[Record]] = defaultdict(list)
    for record in records:
        children[record.parent].append(record)
    ready = [key for key in children if not key or (key in tree.entries and tree.entries[key].record)]
    while ready:
        parent_key = ready.pop()
        for record in children.pop(parent_key, ()):
            entry = Entry.from_record(record, block_bytes)
            tree.add(entry, tree.entries.get(parent_key), has_children=record.key in children)
            ready.append(record.key)
            yield entry
    tree.removed.update(record.key for orphans in children.values() for record in orphans)


class Seen(NamedTuple):
    """The directory as it was when the tree last agreed with it."""

    header: Header
    changes: bytes = b""
    stamp: object = "never"


class Missed(NamedTuple):
    """What commits that the tree has not seen may have done to a leased path."""

    removed: bool = False
    extended: bool = False


class CatalogSync:
    def __init__(self, shared: SharedState, quota_bytes: int | None) -> None:
        """`quota_bytes` becomes the directory's quota, once that is reached."""
        assert shared.store
        self._shared, self._store, self._tree = shared, shared.store, shared.tree
        self._quota_bytes, self._losses = quota_bytes, self._store.losses
        self._is_first, self._retry_at = True, 0.0
        self.seen = Seen(self._store.header)

    # What needs no lock, or takes the catalog lock itself.

    def load(self) -> None:
        """Fill the empty tree, which no other thread may use meanwhile. The long steps hold no lock."""
        store = self._store
        store.preload()
        with store.locked(), no_fork:
            store.refresh()
            seen = self._look()
        store.forget_changes()
        self._plant_all()
        self.seen = seen
        self._losses = store.losses
        # This brings in what was committed meanwhile, and the policy's state, and it sets the quota.
        with store.locked(), no_fork, self.in_step():
            pass

    def _plant_all(self) -> None:
        store = self._store
        planting = _planting(self._tree, store.records.values(), store.header.block_bytes)
        added: list[Entry] = []
        while some := list(islice(planting, _ENTRIES_PER_STEP)):
            store.locks.require_open()
            added += some
        # Each entry learns the latest park through it. This does for a whole tree what `mark_parked` does for a path.
        for entry in reversed(added):
            if entry.parent and entry.parent.parked_at < entry.parked_at:
                entry.parent.parked_at = entry.parked_at

    def others_have_committed(self) -> bool:
        return self._store.changes.read() not in (self.seen.changes, b"")

    def catch_up(self, *, wait: bool) -> bool:
        """Returns whether the tree is now up to date. If it was already, no lock is taken."""
        if (self.seen.stamp, self.seen.changes) == (self._store.stamp(), self._store.changes.read()):
            return True
        if wait or time.monotonic() > self._retry_at:
            try:
                with self.in_step(wait=wait):
                    return True
            except OSError as error:  # The tree stays as it is, and checksums still guard each read.
                if not isinstance(error, Busy):
                    self._retry_at = time.monotonic() + _RETRY_S
                if wait or not isinstance(error, Busy):
                    self.report(error)
        return False

    def report(self, error: OSError) -> None:
        self._shared.refuse("disk", "catalog", f"cannot use the catalog in {self._store.path}: {error}")

    def report_unopened(self, error: OSError) -> None:
        self._shared.refuse("disk", "catalog", f"cannot open {self._store.path} yet: {error}")

    def missed(self, lease: Lease, seen: Seen) -> Missed:
        """Call after publishing a lease that was taken when the tree had `seen` that much."""
        if (content := self._store.changes.read()) in (seen.changes, b""):
            return Missed()
        commits = Changes.parse(content).since(seen.header)
        with self._shared.mutex:
            saved = {mark(entry.key) for entry in lease.path() if entry.record}
            ends = {mark(link.key) for end in lease.entries for link in (end, end.parent or end)} or {mark(b"")}
        theirs = [commit for commit in commits or () if commit.author != self._store.changes.author]
        return Missed(
            bool(saved) and (commits is None or any(each.gone is None or saved & {*each.gone} for each in theirs)),
            commits is None or any(each.grown is None or ends & {*each.grown} for each in theirs),
        )

    def judge(self, record: Record, cause: str) -> Outcome:
        """A read of this record showed damage. Drop it, unless another process has removed or moved it meanwhile."""
        if not self.catch_up(wait=True):
            return Outcome.UNAVAILABLE
        with self._shared.mutex:
            entry = self._tree.entries.get(record.key)
            if not (entry and entry.record and entry.record.places == record.places):
                return Outcome.MISS
            blocks = self._tree.remove(entry, lost=True)
            self._shared.refuse("disk", "damaged", f"a block on disk is damaged ({cause}): {blocks} blocks dropped")
            return Outcome.DAMAGED

    @contextmanager
    def in_step(self, *, wait: bool = True) -> Iterator[None]:
        """Hold the catalog lock, with the tree up to date. The methods below need that."""
        with self._store.locked(wait=wait):
            self.pull()
            if self._is_first:
                if policy_state := self._store.policy_state():
                    with self._shared.mutex:
                        self._tree.policy.load(policy_state)
                self._is_first = False
            if self._quota_bytes is not None:
                if self._quota_bytes != self._store.header.quota_bytes:
                    self._store.commit(header=replace(self._store.header, quota_bytes=self._quota_bytes))
                self._quota_bytes = None
            yield

    # Under the catalog lock.

    def _look(self) -> Seen:
        return Seen(self._store.header, self._store.changes.read(), self._store.stamp())

    def pull(self) -> None:
        """Bring in what other processes, or damage, did to the catalog."""
        store = self._store
        store.refresh()
        keys, seen = store.take_changes(), self._look()
        with self._shared.mutex:
            if keys:
                self._absorb(keys, lost=store.losses != self._losses)
            self.seen, self._losses = seen, store.losses
            self._shared.publish_leases(anew=bool(keys))

    def _absorb(self, keys: Collection[bytes], lost: bool) -> None:
        tree, records = self._tree, self._store.records
        present = [records[key] for key in keys if key in records and key not in tree.removed]
        for entry in tree.find(record.key for record in present):
            if entry.size != records[entry.key].size:  # An opaque key that was given to another value.
                tree.remove(entry)
                tree.removed.discard(entry.key)
        known = tree.find(record.key for record in present)
        for entry in known:
            self._update(entry, records[entry.key], lost)
        added = plant(tree, (each for each in present if each.key not in tree.entries), self._store.header.block_bytes)
        for entry in known:
            if (parent := tree.entries.get(records[entry.key].parent)) and parent is not entry.parent:
                tree.reparent(entry, parent)
        gone = [key for key in keys if key not in records]
        for entry in tree.find(gone):
            if entry.state is SAVED:
                tree.remove(entry, lost=lost)
        for entry in known:
            if entry.parent and entry.parent.state is not SAVED:  # Its parent's row is about to go.
                tree.remove(entry)
        tree.removed.difference_update(gone)
        for entry in sorted([*added, *known], key=lambda entry: -entry.parked_at):
            tree.mark_parked(entry, entry.parked_at)

    def _update(self, entry: Entry, record: Record, lost: bool) -> None:
        tree, was_changed = self._tree, entry in self._tree.changed
        entry.parked_at = max(entry.parked_at, record.parked_at)
        if record.used_at > entry.used_at:
            tree.touch(entry, record.used_at, record.cohort)
        ours = entry.flags if was_changed else entry.flags & ~BOOKMARK
        tree.set_flags(entry, ours | record.flags & (KEPT | BOOKMARK | SPARE * (not was_changed)))
        if not (was_changed and entry.description) and (entry.record or record.description):
            tree.describe(entry, record.description)
        if not was_changed and entry.record:
            tree.changed.discard(entry)
        entry.verified &= not lost
        tree.mark_saved(entry, record)

    def with_ancestors(self, keys: Iterable[bytes]) -> set[bytes]:
        """By the catalog, which still has what the tree has removed."""
        found: set[bytes] = set()
        for key in keys:
            while key not in found and (record := self._store.records.get(key)):
                found.add(key)
                key = record.parent
        return found

    def push(
        self, placed: Mapping[Entry, bytes] = {}, *, policy_state: bytes | None = None, is_last: bool = False
    ) -> None:
        """Commit the entries just `placed` on disk, and all that changed or went. Counters wait for one of those."""
        tree, store = self._tree, self._store
        with self._shared.mutex:
            places = {entry: entry.record.places for entry in tree.changed if entry.record}
            places |= {entry: where for entry, where in placed.items() if entry.state in CACHED}
            put = {entry: entry.to_record(where) for entry, where in places.items()}
            remove = tree.removed - {entry.key for entry in put}
            counts = +self._shared.uncommitted
        if put or remove or policy_state or store.has_broken_rows or (is_last and counts):
            store.commit(list(put.values()), remove, policy_state=policy_state, counts=counts)
        else:
            counts.clear()
        seen = self._look()
        with self._shared.mutex:
            tree.removed -= remove
            self._shared.uncommitted -= counts
            for entry, record in put.items():
                if entry.state not in CACHED:  # It went during the commit.
                    tree.removed.add(entry.key)
                    continue
                tree.removed.discard(entry.key)
                tree.mark_saved(entry, store.records[entry.key])
                if entry.to_record(record.places) == record:
                    tree.changed.discard(entry)
            self.seen = seen
            self._shared.publish_leases(anew=bool(placed))
