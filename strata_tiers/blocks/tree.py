"""The prefix tree: the entries that the cache has, in whichever tier. There is a root for each identity and salt.

1. A cached entry's parent is cached.
2. The policy tracks exactly the leaves that have no lease, so a lease also keeps every ancestor.
3. An entry that is removed while it is leased leases its parent. So its reader keeps the whole path.
4. A hit stamps only the end of its path. A parent inherits the stamp when that child goes, which orders
   eviction as if the whole path were stamped, and keeps a hit to one row of the catalog.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager

from ..tiers.catalog import Record
from .descriptions import may_replace
from .entry import CACHED, DIRTY, LOST, REMOVED, SAVED, SPARE, Entry
from .policy import Lru

_CLOCK_SLACK_NS = 60 * 10**9


class PrefixTree:
    def __init__(self, policy: Lru, settle_ram: Callable[[Entry], None] = lambda entry: None) -> None:
        """`settle_ram` is called with each entry whose RAM may no longer be needed."""
        self.policy, self._settle_ram = policy, settle_ram
        self.entries: dict[bytes, Entry] = {}
        self.roots: dict[Entry, None] = {}
        self.blocks = self.row_bytes = self.dirty_blocks = self.dirty_bytes = self.latest_stamp = 0
        # How the catalog lags behind. The first three are in order of age.
        self.dirty: OrderedDict[Entry, None] = OrderedDict()
        self.dirty_leaves: OrderedDict[Entry, None] = OrderedDict()
        self.dirty_tops: OrderedDict[Entry, None] = OrderedDict()  # Those whose parent is saved.
        self.changed: set[Entry] = set()
        self.removed: set[bytes] = set()
        # Entries that have a successor, and wait for a lease to end, or for the flusher.
        self._replacing_dirty: set[Entry] = set()
        self.replacing_saved: set[Entry] = set()

    def find(self, keys: Iterable[bytes]) -> list[Entry]:
        return [self.entries[key] for key in keys if key in self.entries]

    # Adding and removing.

    def _link(self, entry: Entry, parent: Entry | None) -> None:
        entry.parent = parent
        (parent.children if parent else self.roots)[entry] = None
        _reindex(entry)
        if parent and entry.state is DIRTY and parent.state is SAVED:
            self.dirty_tops[entry] = None

    def _unlink(self, entry: Entry) -> None:
        del (entry.parent.children if entry.parent else self.roots)[entry]
        self.dirty_tops.pop(entry, None)
        _reindex(entry)

    def _retrack(self, entry: Entry | None) -> None:
        if entry:
            self.policy.forget(entry)
            self.dirty_leaves.pop(entry, None)
            if entry.state in CACHED and not entry.children:
                if entry.state is DIRTY:
                    self.dirty_leaves[entry] = None
                if not entry.leases:
                    self.policy.track(entry)

    def add(self, entry: Entry, parent: Entry | None, *, has_children: bool = False) -> None:
        """`has_children` says that a child or a lease is added next, which spares the policy each link of a chain."""
        entry.state = SAVED if entry.record else DIRTY
        self.entries[entry.key] = entry
        self._link(entry, parent)
        self.blocks += entry.blocks
        self.row_bytes += entry.row_bytes
        if entry.used_at > self.latest_stamp:
            self.latest_stamp = entry.used_at
        if entry.state is DIRTY:
            self.dirty[entry] = None
            self.dirty_blocks += entry.blocks
            self.dirty_bytes += entry.size
        if parent and (parent.rank or parent in self.dirty_leaves):
            self._retrack(parent)
        if not has_children:
            self._retrack(entry)

    def _end_dirty(self, entry: Entry) -> None:
        if entry.state is DIRTY:
            del self.dirty[entry]
            self.dirty_blocks -= entry.blocks
            self.dirty_bytes -= entry.size

    def mark_saved(self, entry: Entry, record: Record) -> None:
        if entry.state is DIRTY:
            self._end_dirty(entry)
            self.dirty_leaves.pop(entry, None)
            self.dirty_tops.pop(entry, None)
            self.dirty_tops.update((child, None) for child in entry.children if child.state is DIRTY)
        entry.state, entry.record = SAVED, record
        self._settle_ram(entry)

    def remove(self, top: Entry, *, lost: bool = False) -> int:
        """Remove an entry with its descendants, and return their blocks."""
        if top.state not in CACHED:
            return 0
        before = self.blocks
        for entry in reversed(top.subtree()):
            del self.entries[entry.key]
            self._unlink(entry)
            self._end_dirty(entry)
            self.blocks -= entry.blocks
            self.row_bytes -= entry.row_bytes
            entry.state, entry.child_index = LOST if lost else REMOVED, None
            self._retrack(entry)
            self.changed.discard(entry)
            if entry.record:
                self.removed.add(entry.key)
            if parent := entry.parent:
                parent.leases += bool(entry.leases)
                self._inherit(parent, entry)
                is_heir = entry.description and parent.kind == entry.kind and _is_an_end(parent)
                if is_heir and may_replace(entry.description, parent.description):
                    self.describe(parent, entry.description)
            self._settle_ram(entry)
        self._retrack(top.parent)
        return before - self.blocks

    def evict_until(self, fits: Callable[[], bool], now: int) -> int:
        """Evict leaves until `fits`, or until none may go. Returns the blocks evicted."""
        evicted = 0
        while not fits() and (victim := self.policy.victim(now)):
            evicted += self.remove(victim)
        return evicted

    def discard_dirty_leaf(self) -> int | None:
        """Give up the end of the dirty conversation that was used longest ago. Returns its blocks, if there is one."""
        if not (leaf := next((entry for entry in self.dirty_leaves if not entry.leases), None)):
            return None
        blocks = self.remove(leaf, lost=True)
        if leaf.parent and leaf.parent in self.dirty_leaves:
            self.dirty_leaves.move_to_end(leaf.parent, last=False)
        return blocks

    # Replacing an entry by one that begins with all of its bytes, and so can take over its children.

    def reparent(self, entry: Entry, parent: Entry) -> None:
        previous = entry.parent
        self._unlink(entry)
        self._link(entry, parent)
        self._retrack(previous)
        self._retrack(parent)

    def replace_later(self, old: Entry, new: Entry) -> None:
        old.successor = new
        self._replacing_dirty.add(old)

    def run_replacements(self, leased_elsewhere: Container[bytes] | None = None) -> None:
        """A saved entry goes only once its successor is saved too, and only if other processes' leases are given."""
        with_saved = leased_elsewhere is not None
        for old in [*self._replacing_dirty, *(self.replacing_saved if with_saved else ())]:
            self._replacing_dirty.discard(old)
            self.replacing_saved.discard(old)
            if old.state not in CACHED or not (new := old.replacement()):
                continue
            may_go = old.state is DIRTY or (
                with_saved and new.state is SAVED and old.key not in (leased_elsewhere or ())
            )
            if old.leases or not may_go:
                (self._replacing_dirty if old.state is DIRTY else self.replacing_saved).add(old)
                continue
            for child in list(old.children):
                self.reparent(child, new)
                self.changed.add(child)
            self._inherit(new, old)
            self.describe(new, new.description or old.description)
            self._retrack(new)
            self.remove(old)

    # Leases.

    def lease(self, entries: Iterable[Entry], change: int = 1) -> None:
        for entry in entries:
            entry.leases += change
            self._retrack(entry)
            while entry.state not in CACHED and entry.leases == (change > 0):  # Its first lease, or its last.
                self._settle_ram(entry)
                if not entry.parent:
                    break
                entry = entry.parent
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

    # Recency.

    def stamp(self, clock_ns: int) -> int:
        """The time, made later than every stamp so far."""
        if self.latest_stamp > clock_ns + _CLOCK_SLACK_NS:
            self._turn_back(clock_ns)
        self.latest_stamp = max(clock_ns, self.latest_stamp + 1)
        return self.latest_stamp

    def _turn_back(self, now: int) -> None:
        """Move the stamps that lie in the future to just before now, in their order."""
        ahead = [entry for entry in self.entries.values() if max(entry.used_at, entry.parked_at) > now]
        stamps = sorted({stamp for entry in ahead for stamp in (entry.used_at, entry.parked_at) if stamp > now})
        earlier = {stamp: now - len(stamps) + rank for rank, stamp in enumerate(stamps)}
        for entry in ahead:
            entry.used_at, entry.parked_at = (earlier.get(stamp, stamp) for stamp in (entry.used_at, entry.parked_at))
            self._retrack(entry)
        # If most conversations are ahead, today's clock is wrong. Saving its dates would hand them all to `prune`.
        if 2 * sum(not entry.children for entry in ahead) < sum(not entry.children for entry in self.entries.values()):
            self.changed.update(ahead)
        self.latest_stamp = now

    def _inherit(self, parent: Entry, child: Entry) -> None:
        if child.used_at > parent.used_at and not child.flags & SPARE:
            parent.used_at, parent.cohort = child.used_at, child.cohort
            parent.flags &= ~SPARE
            self.changed.add(parent)

    def touch(self, entry: Entry, stamp: int, cohort: int | None = None) -> None:
        entry.used_at = max(entry.used_at, stamp)
        entry.cohort = entry.cohort if cohort is None else cohort
        self.latest_stamp = max(self.latest_stamp, stamp)
        self.set_flags(entry, entry.flags & ~SPARE)

    def set_flags(self, entry: Entry, flags: int) -> None:
        entry.flags = flags
        if entry.state in CACHED:
            self.changed.add(entry)
        self._retrack(entry)

    def describe(self, entry: Entry, description: bytes) -> None:
        if entry.state in CACHED and description != entry.description:
            self.row_bytes += len(description) - len(entry.description)
            entry.description = description
            self.changed.add(entry)

    @staticmethod
    def mark_parked(entry: Entry, stamp: int) -> None:
        """Every entry knows the latest park through it, which decides between equally long matches."""
        entry.parked_at = max(entry.parked_at, stamp)
        while parent := entry.parent:
            if parent.child_index:
                parent.child_index.stale.add(entry)
            if parent.parked_at >= stamp:
                return
            parent.parked_at, entry = stamp, parent


def _is_an_end(entry: Entry) -> bool:
    """Whether no conversation goes on from it, which makes it the one to carry the title."""
    return not any(child.kind == entry.kind for child in entry.children)


def _reindex(entry: Entry) -> None:
    """An index of siblings covers their children too."""
    for link in (entry, entry.parent):
        if link and (parent := link.parent) and parent.child_index:
            parent.child_index.stale.add(link)
            if len(parent.child_index.stale) > 2 * len(parent.children):  # Nobody reads it, and it keeps removed ones.
                parent.child_index = None
