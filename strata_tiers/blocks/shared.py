"""What the manager's parts share, the lock that guards it, and leases."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from ..tiers import history
from ..tiers.lease_file import Leased
from ..tiers.store import Store
from .entry import SAVED, Entry
from .policy import Lru
from .ram_pool import RamPool
from .refusals import Refusals
from .tree import PrefixTree

# Other processes are asked to spare the saved entries on which this process's dirty branches hang. Each lookup lists
# those entries, so only the newest branches count.
_MOST_DIRTY_BRANCHES = 64


class Lease:
    """Keeps some entries, and so their ancestors, from eviction by any process.

    A reader's lease also keeps them readable if they are removed. A park and the flusher take a `writing` lease, which
    another process may override if the two are in a deadlock over the quota.
    """

    def __init__(self, shared: SharedState, *, writing: bool = False) -> None:
        self._shared = shared
        self.writing = writing
        self.entries: set[Entry] = set()
        self._on_disk: Leased | None = None  # The latest result of `on_disk`.

    def move_to(self, entries: Iterable[Entry]) -> None:
        """Lease these entries in place of the earlier ones. Other processes learn of it from `publish_leases`."""
        shared = self._shared
        with shared.mutex:
            previous = self.entries
            self.entries = set(entries)
            self._on_disk = None
            shared.tree.lease(self.entries - previous)
            shared.tree.lease(previous - self.entries, -1)
            if self.entries:
                shared.leases.add(self)
            else:
                shared.leases.discard(self)

    def path(self) -> set[Entry]:
        """The leased entries and all their ancestors."""
        found: set[Entry] = set()
        for end in self.entries:
            entry: Entry | None = end
            while entry and entry not in found:
                found |= {entry}  # `add` would be a call for each block.
                entry = entry.parent
        return found

    def on_disk(self, *, anew: bool) -> Leased:
        """What other processes must know of this lease. With `anew`, its entries' records may have changed."""
        if anew or self._on_disk is None:
            path = self.path()
            saved = {entry for entry in path if entry.state is SAVED}
            deepest_saved = saved - {entry.parent for entry in saved}
            keys = frozenset([entry.key for entry in deepest_saved])
            if self.writing:
                self._on_disk = Leased(writing=keys)
            else:
                places = b"".join([entry.record.places for entry in path if entry.record])
                self._on_disk = Leased(reading=keys, places=places)
        return self._on_disk

    def release(self) -> None:
        with self._shared.mutex:
            self.move_to(())
            self._shared.tree.run_replacements()  # Some may have waited for this lease.
            self._shared.publish_leases()
            self._shared.lock.notify_all()

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class SharedState:
    """The tree, the RAM pool, the leases and the counters, under the manager's lock.

    No call that can wait for the disk, or for another process, is made under that lock. It is held only for the small,
    unsynced write of the lease file.
    """

    def __init__(
        self, pool: RamPool, policy: Lru, store: Store | None, clock_ns: Callable[[], int], daily_bytes: int | None
    ) -> None:
        # These two are the same lock. `lock` can also wait and notify, and `mutex` is quicker to take.
        self.mutex = threading.RLock()
        self.lock = threading.Condition(self.mutex)
        self.pool = pool
        self.store = store
        self.tree = PrefixTree(policy, pool.settle)
        self.leases: set[Lease] = set()
        self.clock_ns = clock_ns
        self._daily_bytes = daily_bytes
        self.counts: Counter[str] = Counter()  # Hits, evictions and written bytes, for `Stats`.
        self.usage: Counter[str] = Counter()  # The sum of every call's `Usage`.
        self.uncommitted: Counter[str] = Counter()  # The next commit adds these to the directory's counters.
        self.refusals = {"ram": Refusals(), "disk": Refusals()}
        self.calls = 0  # The engine's calls that are under way. Background work yields to them.
        self.calls_before_writes = 0  # How many of those calls have asked write-behind not to start early.
        self.idle_since = time.monotonic()

    def now(self) -> int:
        """A stamp for recency, later than all before it."""
        with self.mutex:
            return self.tree.stamp(self.clock_ns())

    def today(self) -> str:
        """The name of the counter of today's written bytes."""
        return history.day_of(self.clock_ns())

    @property
    def is_over_budget(self) -> bool:
        """Whether the directory's processes together have written today's bytes."""
        if self._daily_bytes is None or not self.store:
            return False
        today = self.today()
        return self.store.counters[today] + self.uncommitted[today] >= self._daily_bytes

    def refuse(self, tier: str, reason: str, message: str) -> None:
        """Count a fault, and log it unless its kind was logged a moment ago."""
        if self.store and self.store.locks.is_closed:
            return  # Closing has cut some thread's work short, which is no fault.
        self.refusals[tier].add(reason, message)

    def being_read(self) -> set[Entry]:
        """The entries that this process's readers have leased, without their ancestors."""
        return {entry for lease in self.leases if not lease.writing for entry in lease.entries}

    def leased(self, *, anew: bool = False) -> Leased:
        """What other processes must know of all of this process's leases. With `anew`, records have changed."""
        with self.mutex:
            newest_branches = islice(reversed(self.tree.dirty_tops), _MOST_DIRTY_BRANCHES)
            leased = Leased(writing=frozenset([top.parent.key for top in newest_branches if top.parent]))
            for lease in self.leases:
                leased = leased.plus(lease.on_disk(anew=anew))
            return leased

    def publish_leases(self, *, anew: bool = False) -> None:
        """Write `leased` to this process's lease file, if it has changed."""
        file = self.store.lease_file if self.store else None
        if file:
            with self.mutex, suppress(OSError):  # A full disk. At worst, another process shortens a hit.
                file.publish(self.leased(anew=anew))
