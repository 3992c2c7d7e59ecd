"""Keeps the prefix tree and the catalog in step, in both directions.

`load` fills the tree at the start. `pull` brings in what other processes have committed since, and `push` commits what
this process has changed. Both need the catalog lock, which `in_step` takes.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..tiers.catalog import Header
from ..tiers.changes import Changes, mark
from ..tiers.forks import no_fork
from ..tiers.locks import LockBusy
from ..tiers.record import Record
from .disk_jobs import Outcome
from .entry import BOOKMARK, CACHED, KEPT, SAVED, SPARE, Entry
from .shared import Lease, SharedState
from .tree import PrefixTree
from .user_pins import UserPin, pack_pins, unpack_pins

_RETRY_S = 1.0  # After the catalog has failed, calls that need not wait leave it alone for this long.
_COUNTERS_PATIENCE_S = 3.0
_COUNTERS_POLL_S = 0.01
_ENTRIES_PER_STEP = 4096  # A load checks this often whether the cache was closed.


def plant(tree: PrefixTree, records: Iterable[Record], block_bytes: int) -> list[Entry]:
    """Add records to a tree, parents first. Records whose parent is missing are marked for removal."""
    return list(_planting(tree, records, block_bytes))


def _planting(tree: PrefixTree, records: Iterable[Record], block_bytes: int) -> Iterator[Entry]:
    """`plant`, one entry at a time."""
    children: defaultdict[bytes, list[Record]] = defaultdict(list)
    for record in records:
        children[record.parent].append(record)
    # The parents whose children can be added. Roots have the empty key for a parent.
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
    changes: bytes = b""  # The content of the change log.
    stamp: object = "never"  # See `Store.stamp`.


class Missed(NamedTuple):
    """What commits that the tree has not seen may have done to a leased path."""

    removed: bool = False  # Some of it may be gone, or in other slots.
    extended: bool = False  # A longer match may be there now.


def _may_concern(logged: list[str] | None, ours: set[str]) -> bool:
    """The change log leaves out a list that is too long, which may then have anything in it."""
    return logged is None or not ours.isdisjoint(logged)


class CatalogSync:
    def __init__(self, shared: SharedState, quota_bytes: int | None) -> None:
        """`quota_bytes` becomes the directory's quota, as soon as the catalog can be written. None leaves it."""
        assert shared.store
        self._shared = shared
        self._store = shared.store
        self._tree = shared.tree
        self._quota_to_set = quota_bytes
        self._losses = self._store.losses  # The store's count, when the tree last agreed with it.
        self._has_policy_state = False
        self._user_pins: bytes | None = None  # The store's, when the tree last agreed with it.
        self._retry_at = 0.0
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
        seen = self.seen
        if seen.stamp == self._store.stamp() and seen.changes == self._store.changes.read():
            return True
        if not wait and time.monotonic() <= self._retry_at:
            return False
        # After a failure the tree stays as it is, and checksums still guard each read.
        try:
            with self.in_step(wait=wait):
                return True
        except LockBusy as error:
            if wait:
                self.report(error)
        except OSError as error:
            self._retry_at = time.monotonic() + _RETRY_S
            self.report(error)
        return False

    def try_to_push_counters(self) -> None:
        """It waits for a commit that is under way, but not for a stalled process. They then go with a later commit."""
        give_up_at = time.monotonic() + _COUNTERS_PATIENCE_S
        while time.monotonic() < give_up_at:
            try:
                with self.in_step(wait=False):
                    self._push_counters()
                return
            except LockBusy:
                time.sleep(_COUNTERS_POLL_S)
            except OSError as error:
                self.report(error)
                return

    def report(self, error: OSError) -> None:
        self._shared.refuse("disk", "catalog", f"cannot use the catalog in {self._store.path}: {error}")

    def report_unopened(self, error: OSError) -> None:
        self._shared.refuse("disk", "catalog", f"cannot open {self._store.path} yet: {error}")

    def missed(self, lease: Lease, seen: Seen) -> Missed:
        """Call after publishing a lease that was taken when the tree had `seen` that much. It takes no file lock."""
        content = self._store.changes.read()
        if content in (seen.changes, b""):
            return Missed()
        commits = Changes.parse(content).since(seen.header)
        with self._shared.mutex:
            saved = {mark(entry.key) for entry in lease.path() if entry.record}
            # A longer match hangs on an end. If the end is a short last chunk, it hangs on the end's parent.
            ends = {mark(link.key) for end in lease.entries for link in (end, end.parent or end)}
        if not ends:  # Nothing was found, not even a root.
            ends = {mark(b"")}
        if commits is None:  # The log does not go back that far.
            return Missed(removed=bool(saved), extended=True)
        theirs = [commit for commit in commits if commit.author != self._store.changes.author]
        return Missed(
            removed=bool(saved) and any(_may_concern(commit.gone, saved) for commit in theirs),
            extended=any(_may_concern(commit.grown, ends) for commit in theirs),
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
            if not self._has_policy_state:
                self._load_policy_state()
            if self._quota_to_set is not None:
                if self._quota_to_set != self._store.header.quota_bytes:
                    self._store.commit(header=replace(self._store.header, quota_bytes=self._quota_to_set))
                self._quota_to_set = None
            yield

    # Under the catalog lock.

    def _load_policy_state(self) -> None:
        if policy_state := self._store.policy_state():
            with self._shared.mutex:
                self._tree.policy.load(policy_state)
        self._has_policy_state = True

    def _look(self) -> Seen:
        return Seen(self._store.header, self._store.changes.read(), self._store.stamp())

    def pull(self) -> None:
        """Bring in what other processes, or damage, did to the catalog."""
        store = self._store
        store.refresh()
        keys = store.take_changes()
        seen = self._look()
        with self._shared.mutex:
            if keys:
                self._absorb(keys, lost=store.losses != self._losses)
            self._tree.user_pins.set_quota(store.header.quota_bytes, store.header.block_bytes)
            if store.user_pins != self._user_pins:
                self._user_pins = store.user_pins
                self._tree.user_pins.replace(unpack_pins(store.user_pins))
            self.seen = seen
            self._losses = store.losses
            self._shared.publish_leases(anew=bool(keys))

    def _absorb(self, keys: Collection[bytes], lost: bool) -> None:
        """The rows of these keys have appeared, changed or gone. With `lost`, a fault took the ones that have gone."""
        tree = self._tree
        records = self._store.records
        # What this process has removed stays removed, also if another has rewritten its row meanwhile.
        present = [records[key] for key in keys if key in records and key not in tree.removed]
        gone = [key for key in keys if key not in records]

        for entry in tree.find(record.key for record in present):
            if entry.size != records[entry.key].size:  # An engine's own key, which was given to another value.
                tree.remove(entry)
                tree.removed.discard(entry.key)
        known = tree.find(record.key for record in present)
        for entry in known:
            self._update(entry, records[entry.key], lost)
        new_records = [record for record in present if record.key not in tree.entries]
        added = plant(tree, new_records, self._store.header.block_bytes)

        # Children move before anything is removed, or they would go with the parent that was replaced.
        for entry in known:
            parent = tree.entries.get(records[entry.key].parent)
            if parent and parent is not entry.parent:
                tree.reparent(entry, parent)
        for entry in tree.find(gone):
            if entry.state is SAVED:
                tree.remove(entry, lost=lost)
        for entry in known:
            if entry.parent and entry.parent.state is not SAVED:  # Its parent's row is about to go.
                tree.remove(entry)
        tree.removed.difference_update(gone)

        # With the newest first, each walk towards the root ends where an earlier one has been.
        for entry in sorted([*added, *known], key=lambda entry: -entry.parked_at):
            tree.mark_parked(entry, entry.parked_at)

    def _update(self, entry: Entry, record: Record, lost: bool) -> None:
        """Merge another process's row into an entry that this one has too, and may have changed."""
        tree = self._tree
        has_own_changes = entry in tree.changed
        entry.parked_at = max(entry.parked_at, record.parked_at)
        if record.used_at > entry.used_at:
            tree.touch(entry, record.used_at, record.cohort)
        if has_own_changes:
            flags = entry.flags | (record.flags & (KEPT | BOOKMARK))
        else:
            flags = (entry.flags & ~BOOKMARK) | (record.flags & (KEPT | BOOKMARK | SPARE))
        tree.set_flags(entry, flags)
        keeps_own_description = has_own_changes and entry.description
        if not keeps_own_description and (entry.record or record.description):
            tree.describe(entry, record.description)
        if not has_own_changes and entry.record:  # The calls above have marked it, but the catalog has all that.
            tree.changed.discard(entry)
        if lost:
            entry.verified = False
        tree.mark_saved(entry, record)

    def with_ancestors(self, keys: Iterable[bytes]) -> set[bytes]:
        """These keys and their ancestors'. It goes by the catalog, which still has what the tree has removed."""
        records = self._store.records
        found: set[bytes] = set()
        for key in keys:
            while key not in found and key in records:
                found.add(key)
                key = records[key].parent
        return found

    def push_user_pins(self, pins: Sequence[UserPin]) -> None:
        packed = pack_pins(pins)
        if packed != (self._store.user_pins or pack_pins([])):
            self._store.commit(user_pins=packed)
            self.pull()

    def _push_counters(self) -> None:
        with self._shared.mutex:
            counts = +self._shared.uncommitted
        self._store.commit(counts=counts)
        seen = self._look()
        with self._shared.mutex:
            self._shared.uncommitted -= counts
            self.seen = seen

    def push(
        self, placed: Mapping[Entry, bytes] = {}, *, policy_state: bytes | None = None, is_last: bool = False
    ) -> None:
        """Commit the entries just `placed` on disk, and all that changed or went.

        Counters alone are not worth a commit, so they wait for another reason, or for the one that `is_last`.
        """
        tree = self._tree
        store = self._store
        with self._shared.mutex:
            places = {entry: entry.record.places for entry in tree.changed if entry.record}
            places |= {entry: where for entry, where in placed.items() if entry.state in CACHED}
            put = {entry: entry.to_record(where) for entry, where in places.items()}
            remove = tree.removed - {entry.key for entry in put}
            counts = +self._shared.uncommitted  # A copy, without the zeros.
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
                if entry.to_record(record.places) == record:  # Otherwise it has changed again during the commit.
                    tree.changed.discard(entry)
            self.seen = seen
            self._shared.publish_leases(anew=bool(placed))
