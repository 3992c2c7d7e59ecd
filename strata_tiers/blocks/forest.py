"""The entries that the cache has, in whichever tier, as trees.

1. A listed entry's parent is listed.
2. The policy tracks exactly the leaves that have no lease, so a lease also keeps every ancestor.
3. A hit stamps only the end of its path. A parent inherits the stamp when that child goes, which orders
   eviction as if the whole path were stamped, and keeps a hit to one row of the catalog.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from .entry import SPARE, Entry
from .policy import Lru


class Forest:
    def __init__(self, policy: Lru, on_remove: Callable[[Entry], None] = lambda entry: None) -> None:
        self.policy, self._on_remove = policy, on_remove
        self.entries: dict[bytes, Entry] = {}
        self.roots: dict[Entry, None] = {}
        self.blocks = self.row_bytes = self.latest_stamp = 0
        # How the catalog lags behind.
        self.unsaved: dict[Entry, None] = {}
        self.changed: set[Entry] = set()
        self.removed: set[bytes] = set()

    def _siblings(self, entry: Entry) -> dict[Entry, None]:
        return entry.parent.children if entry.parent else self.roots

    def _retrack(self, entry: Entry | None) -> None:
        if entry:
            self.policy.forget(entry)
            if entry.listed and not entry.children and not entry.leases:
                self.policy.track(entry)

    def add(self, entry: Entry, parent: Entry | None, *, has_children: bool = False) -> None:
        """`has_children` says that a child is added next, which spares the policy each link of a chain."""
        entry.parent, entry.listed = parent, True
        self.entries[entry.key] = entry
        self._siblings(entry)[entry] = None
        self.blocks += entry.blocks
        self.row_bytes += entry.row_bytes
        self.latest_stamp = max(self.latest_stamp, entry.used_at)
        if not entry.record:
            self.unsaved[entry] = None
        if parent:
            self.policy.forget(parent)
        if not has_children:
            self._retrack(entry)

    def remove(self, top: Entry, *, lost: bool = False) -> int:
        """Remove an entry with its descendants, and return their blocks."""
        if not top.listed:
            return 0
        before = self.blocks
        for entry in reversed(top.subtree()):
            del self.entries[entry.key], self._siblings(entry)[entry]
            self.blocks -= entry.blocks
            self.row_bytes -= entry.row_bytes
            entry.listed, entry.lost = False, lost
            self.policy.forget(entry)
            self.unsaved.pop(entry, None)
            self.changed.discard(entry)
            if entry.record:
                self.removed.add(entry.key)
            if parent := entry.parent:
                self._inherit(parent, entry)
            self._on_remove(entry)
        self._retrack(top.parent)
        return before - self.blocks

    def _inherit(self, parent: Entry, child: Entry) -> None:
        if child.used_at > parent.used_at and not child.flags & SPARE:
            parent.used_at, parent.cohort = child.used_at, child.cohort
            parent.flags &= ~SPARE
            self._note_change(parent)

    def _note_change(self, entry: Entry) -> None:
        if entry.listed:
            self.changed.add(entry)

    def reparent(self, entry: Entry, parent: Entry) -> None:
        previous = entry.parent
        del self._siblings(entry)[entry]
        entry.parent = parent
        parent.children[entry] = None
        self._retrack(previous)
        self._retrack(parent)

    def replace(self, old: Entry, new: Entry) -> None:
        """`new` begins with all of `old`'s bytes, so it takes over its children."""
        for child in list(old.children):
            self.reparent(child, new)
            self._note_change(child)
        self._inherit(new, old)
        self._retrack(new)
        self.remove(old)

    def touch(self, entry: Entry, stamp: int, cohort: int | None = None) -> None:
        entry.used_at = max(entry.used_at, stamp)
        entry.cohort = entry.cohort if cohort is None else cohort
        self.latest_stamp = max(self.latest_stamp, stamp)
        self.set_flags(entry, entry.flags & ~SPARE)

    def set_flags(self, entry: Entry, flags: int) -> None:
        entry.flags = flags
        self._note_change(entry)
        self._retrack(entry)

    @staticmethod
    def mark_parked(entry: Entry, stamp: int) -> None:
        """Every entry knows the latest park through it, which decides between equally long matches."""
        entry.parked_at = max(entry.parked_at, stamp)
        ancestor = entry.parent
        while ancestor and ancestor.parked_at < stamp:
            ancestor.parked_at, ancestor = stamp, ancestor.parent

    def lease(self, entries: Iterable[Entry], change: int = 1) -> None:
        for entry in entries:
            entry.leases += change
            self._retrack(entry)

    @contextmanager
    def shielding(self, entries: Iterable[Entry]) -> Iterator[None]:
        shielded = list(entries)
        self.lease(shielded)
        try:
            yield
        finally:
            self.lease(shielded, -1)

    def evict_until(self, fits: Callable[[], bool], now: int) -> int:
        """Evict leaves until `fits`, or until none may go. Returns the blocks evicted."""
        evicted = 0
        while not fits() and (victim := self.policy.victim(now)):
            evicted += self.remove(victim)
        return evicted

    def find(self, keys: Iterable[bytes]) -> list[Entry]:
        return [self.entries[key] for key in keys if key in self.entries]
