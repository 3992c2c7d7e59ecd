"""The prefix tree: the entries that the cache has, in whichever tier. There is a root for each identity and salt.

1. A cached entry's parent is cached.
2. The policy tracks exactly the leaves that have no lease, so a lease also keeps every ancestor.
3. An entry that is removed while it is leased leases its parent. So its reader keeps the whole path.
4. A hit stamps only the end of its path. A parent inherits the stamp when that child goes, which orders
   eviction as if the whole path were stamped, and keeps a hit to one row of the catalog.

The tree does no I/O, and needs the manager's lock. A dict whose values are None stands for an ordered set.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager

from ..tiers.record import Record
from .descriptions import may_replace
from .entry import CACHED, DIRTY, LOST, REMOVED, SAVED, SPARE, Entry
from .policy import Lru
from .user_pins import UserPins

# A stamp that is further ahead of the clock than this shows that the clock has jumped.
_CLOCK_SLACK_NS = 60 * 10**9


class PrefixTree:
    def __init__(self, policy: Lru, settle_ram: Callable[[Entry], None] = lambda entry: None) -> None:
        """`settle_ram` is called with each entry whose RAM may no longer be needed."""
        self.policy = policy
        self._settle_ram = settle_ram
        self.entries: dict[bytes, Entry] = {}
        self.roots: dict[Entry, None] = {}
        self.blocks = 0
        self.row_bytes = 0  # What the entries take in the catalog, or will.
        self.latest_stamp = 0
        self.user_pins = UserPins(self.entries)

        # How the catalog lags behind the tree. The three ordered sets have the oldest first.
        self.dirty: OrderedDict[Entry, None] = OrderedDict()
        self.dirty_leaves: OrderedDict[Entry, None] = OrderedDict()
        self.dirty_tops: OrderedDict[Entry, None] = OrderedDict()  # The dirty entries whose parent is saved.
        self.dirty_blocks = 0
        self.dirty_bytes = 0
        self.changed: set[Entry] = set()  # Entries with a new stamp, flag, description or parent.
        self.removed: set[bytes] = set()  # Keys whose rows are yet to be deleted.

        # Entries that have a successor, and have not gone yet.
        self._replacing_dirty: set[Entry] = set()  # Looked at again whenever a lease ends.
        self.replacing_saved: set[Entry] = set()  # Looked at again only by the flusher.

    def find(self, keys: Iterable[bytes]) -> list[Entry]:
        return [self.entries[key] for key in keys if key in self.entries]

    # Adding and removing.

    def _link(self, entry: Entry, parent: Entry | None) -> None:
        entry.parent = parent
        siblings = parent.children if parent else self.roots
        siblings[entry] = None
        _mark_stale_in_indexes(entry)
        if parent and entry.state is DIRTY and parent.state is SAVED:
            self.dirty_tops[entry] = None

    def _unlink(self, entry: Entry) -> None:
        siblings = entry.parent.children if entry.parent else self.roots
        del siblings[entry]
        self.dirty_tops.pop(entry, None)
        _mark_stale_in_indexes(entry)

    def _retrack(self, entry: Entry | None) -> None:
        """Bring the policy and `dirty_leaves` up to date, after anything about an entry has changed."""
        if not entry:
            return
        self.policy.forget(entry)
        self.dirty_leaves.pop(entry, None)
        if entry.state in CACHED and not entry.children:
            if entry.state is DIRTY:
                self.dirty_leaves[entry] = None
            if not entry.leases:
                self.policy.track(entry)

    def add(self, entry: Entry, parent: Entry | None, *, has_children: bool = False) -> None:
        """Cache an entry. It is saved if it has a record, and otherwise dirty.

        `has_children` promises that it gets a child or a lease next. The policy then need not track each link of a
        long chain as a leaf, only to forget it again.
        """
        entry.state = SAVED if entry.record else DIRTY
        self.entries[entry.key] = entry
        self._link(entry, parent)
        self.blocks += entry.blocks
        self.row_bytes += entry.row_bytes
        if entry.used_at > self.latest_stamp:
            self.latest_stamp = entry.used_at
        if entry.description and self.user_pins.pins:
            self.user_pins.note_description(entry)
        if entry.state is DIRTY:
            self.dirty[entry] = None
            self.dirty_blocks += entry.blocks
            self.dirty_bytes += entry.size
        if parent and (parent.rank or parent in self.dirty_leaves):  # It was a leaf until now.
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
            entry.state = LOST if lost else REMOVED
            entry.child_index = None
            self._retrack(entry)
            self.changed.discard(entry)
            if entry.record:
                self.removed.add(entry.key)
            parent = entry.parent
            if parent:
                if entry.leases:
                    parent.leases += 1  # Rule 3.
                self._inherit(parent, entry)
                if entry.description:
                    self.user_pins.labelled.discard(entry)
                    self._pass_title_up(entry, parent)
            self._settle_ram(entry)
        self._retrack(top.parent)
        return before - self.blocks

    def _pass_title_up(self, removed: Entry, parent: Entry) -> None:
        """A conversation's title is on its last entry. If the parent is now that entry, it takes the title over."""
        if parent.kind == removed.kind and _is_an_end(parent) and may_replace(removed.description, parent.description):
            self.describe(parent, removed.description)

    def evict_until(self, fits: Callable[[], bool], now: int) -> int:
        """Evict leaves until `fits`, or until none may go. Returns the blocks evicted."""
        evicted = 0
        while not fits():
            victim = self.policy.victim(now)
            if not victim:
                break
            evicted += self.remove(victim)
        return evicted

    def discard_dirty_leaf(self) -> int | None:
        """Give up the end of the dirty conversation that was used longest ago. Returns its blocks, if there is one."""
        for leaf in self.dirty_leaves:
            if not leaf.leases:
                break
        else:
            return None
        blocks = self.remove(leaf, lost=True)
        if leaf.parent and leaf.parent in self.dirty_leaves:  # The rest of the same conversation goes next.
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
        """Carry out the replacements that are safe now. `leased_elsewhere` has the keys that other processes lease.

        A leased entry stays. A saved entry goes only once its successor is saved too, and only if the caller has read
        the other processes' leases.
        """
        waiting = list(self._replacing_dirty)
        if leased_elsewhere is not None:
            waiting += self.replacing_saved
        for old in waiting:
            self._replacing_dirty.discard(old)
            self.replacing_saved.discard(old)
            new = old.replacement() if old.state in CACHED else None
            if not new:
                continue
            if old.state is DIRTY:
                if old.leases:
                    self._replacing_dirty.add(old)
                    continue
            elif old.leases or new.state is not SAVED or leased_elsewhere is None or old.key in leased_elsewhere:
                self.replacing_saved.add(old)
                continue
            self._replace(old, new)

    def _replace(self, old: Entry, new: Entry) -> None:
        for child in list(old.children):
            self.reparent(child, new)
            self.changed.add(child)
        self._inherit(new, old)
        self.describe(new, new.description or old.description)
        self._retrack(new)
        self.remove(old)

    # Leases.

    def lease(self, entries: Iterable[Entry], change: int = 1) -> None:
        """Add a lease to each entry, or with a `change` of -1 take one away."""
        # An entry has this many leases just after it has got its first, or lost its last.
        turning_point = 1 if change > 0 else 0
        for entry in entries:
            entry.leases += change
            self._retrack(entry)
            while entry.state not in CACHED and entry.leases == turning_point:  # Rule 3.
                self._settle_ram(entry)
                if not entry.parent:
                    break
                entry = entry.parent
                entry.leases += change
                self._retrack(entry)

    @contextmanager
    def shielding(self, entries: Iterable[Entry]) -> Iterator[None]:
        """Keep these entries from this process's eviction for a moment. Unlike a `Lease`, it is not published."""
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
            entry.used_at = earlier.get(entry.used_at, entry.used_at)
            entry.parked_at = earlier.get(entry.parked_at, entry.parked_at)
            self._retrack(entry)
        # If most conversations are ahead, today's clock is wrong. Saving its dates would hand them all to `prune`.
        leaves_ahead = sum(1 for entry in ahead if not entry.children)
        all_leaves = sum(1 for entry in self.entries.values() if not entry.children)
        if 2 * leaves_ahead < all_leaves:
            self.changed.update(ahead)
        self.latest_stamp = now

    def _inherit(self, parent: Entry, child: Entry) -> None:
        """Rule 4: the child is going, and its latest use was a use of the parent too."""
        if child.used_at > parent.used_at and not child.flags & SPARE:
            parent.used_at = child.used_at
            parent.cohort = child.cohort
            parent.flags &= ~SPARE
            self.changed.add(parent)

    def touch(self, entry: Entry, stamp: int, cohort: int | None = None) -> None:
        entry.used_at = max(entry.used_at, stamp)
        if cohort is not None:
            entry.cohort = cohort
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
            if self.user_pins.pins:
                self.user_pins.note_description(entry)

    @staticmethod
    def mark_parked(entry: Entry, stamp: int) -> None:
        """Stamp an entry and its ancestors with a park. The latest park decides between equally long matches."""
        entry.parked_at = max(entry.parked_at, stamp)
        while parent := entry.parent:
            if parent.child_index:
                parent.child_index.stale.add(entry)
            if parent.parked_at >= stamp:
                return
            parent.parked_at = stamp
            entry = parent


def _is_an_end(entry: Entry) -> bool:
    """Whether no conversation goes on from it, which makes it the one to carry the title."""
    return not any(child.kind == entry.kind for child in entry.children)


def _mark_stale_in_indexes(entry: Entry) -> None:
    """An entry has come or gone. Its parent's `child_index` must hear of it, and so must its grandparent's, because an
    index of children also covers their children."""
    for child in (entry, entry.parent):
        parent = child.parent if child else None
        if parent and parent.child_index:
            parent.child_index.stale.add(child)
            # An index that nobody reads would collect removed entries without end, and keep them alive.
            if len(parent.child_index.stale) > 2 * len(parent.children):
                parent.child_index = None
