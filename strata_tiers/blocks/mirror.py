"""Keeps the forest and the catalog in step, in both directions. Every method needs the catalog lock."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from ..tiers.catalog import Record
from ..tiers.directory import Holds
from ..tiers.store import Store
from .entry import KEPT, SPARE, Entry
from .forest import Forest


def plant(forest: Forest, records: Iterable[Record], block_bytes: int) -> list[Entry]:
    """Add records to a forest, parents first. Those that have no parent are marked for removal."""
    children: defaultdict[bytes, list[Record]] = defaultdict(list)
    for record in records:
        children[record.parent].append(record)
    added = []
    ready = [key for key in children if not key or (key in forest.entries and forest.entries[key].record)]
    while ready:
        parent_key = ready.pop()
        for record in children.pop(parent_key, ()):
            added.append(entry := Entry.from_record(record, block_bytes))
            forest.add(entry, forest.entries.get(parent_key), has_children=record.key in children)
            ready.append(record.key)
    forest.removed.update(record.key for orphans in children.values() for record in orphans)
    return added


class Mirror:
    def __init__(self, store: Store, forest: Forest, lock: threading.Condition, on_saved: Callable[[Entry], None]):
        self._store, self._forest, self._lock, self._on_saved = store, forest, lock, on_saved
        self._losses = store.losses

    def pull(self) -> None:
        """Bring in what other processes, or damage, did to the catalog."""
        self._store.refresh()
        if keys := self._store.take_changes():
            with self._lock:
                self._absorb(keys, lost=self._store.losses != self._losses)
        self._losses = self._store.losses

    def _absorb(self, keys: Collection[bytes], lost: bool) -> None:
        forest, records = self._forest, self._store.records
        present = [records[key] for key in keys if key in records and key not in forest.removed]
        known = [record for record in present if record.key in forest.entries]
        for record in known:
            self._update(forest.entries[record.key], record)
        added = plant(
            forest, (each for each in present if each.key not in forest.entries), self._store.header.block_bytes
        )
        for record in known:
            entry, parent = forest.entries[record.key], forest.entries.get(record.parent)
            if parent and parent is not entry.parent:
                forest.reparent(entry, parent)
        gone = [key for key in keys if key not in records]
        for entry in forest.find(gone):
            if entry.record:
                forest.remove(entry, lost=lost)
        for entry in forest.find(record.key for record in known):
            if entry.parent and not entry.parent.record:  # Its parent's row is about to go.
                forest.remove(entry)
        forest.removed.difference_update(gone)
        for entry in sorted([*added, *forest.find(record.key for record in known)], key=lambda entry: -entry.parked_at):
            forest.mark_parked(entry, entry.parked_at)

    def _update(self, entry: Entry, record: Record) -> None:
        forest, was_changed = self._forest, entry in self._forest.changed
        entry.parked_at = max(entry.parked_at, record.parked_at)
        if record.used_at > entry.used_at:
            forest.touch(entry, record.used_at, record.cohort)
        forest.set_flags(entry, entry.flags | record.flags & (KEPT if was_changed else KEPT | SPARE))
        if not was_changed and entry.record:
            forest.changed.discard(entry)
        self._saved(entry, record)

    def _saved(self, entry: Entry, record: Record) -> None:
        entry.record = record
        self._forest.unsaved.pop(entry, None)
        self._on_saved(entry)

    def held_keys(self, keys: Iterable[bytes]) -> set[bytes]:
        """These keys and their ancestors', by the catalog, which still has what the forest has removed."""
        held: set[bytes] = set()
        for key in keys:
            while key not in held and (record := self._store.records.get(key)):
                held.add(key)
                key = record.parent
        return held

    def push(self, holds: Holds, placed: Mapping[Entry, bytes] = {}, *, learnt: bytes | None = None) -> None:
        """Commit the entries just `placed` on disk, and all that changed or went. Rows that `holds` need wait."""
        forest, store = self._forest, self._store
        with self._lock:
            places = {entry: entry.record.places for entry in forest.changed if entry.record}
            places |= {entry: where for entry, where in placed.items() if entry.listed}
            put = {entry: entry.to_record(where) for entry, where in places.items()}
            remove = forest.removed - self.held_keys(holds.reading) if forest.removed else set()
            remove -= {entry.key for entry in put}
        if put or remove or learnt or store.has_broken_rows:
            store.commit(list(put.values()), remove, learnt=learnt)
        with self._lock:
            forest.removed -= remove
            for entry, record in put.items():
                if not entry.listed:  # It went during the commit.
                    forest.removed.add(entry.key)
                    continue
                forest.removed.discard(entry.key)
                self._saved(entry, store.records[entry.key])
                if entry.to_record(record.places) == record:
                    forest.changed.discard(entry)

    def set_quota(self, quota_bytes: int) -> None:
        if quota_bytes != self._store.header.quota_bytes:
            self._store.commit(header=replace(self._store.header, quota_bytes=quota_bytes))
