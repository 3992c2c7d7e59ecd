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

# Other processes are asked to spare the parents of this many dirty branches, the newest. Each lookup lists them.
_MOST_DIRTY_BRANCHES = 64


class Lease:
    """Keeps some entries, and so their ancestors, from eviction. A reader's also keeps them readable if they are
    removed. A `writing` lease yields in a deadlock between processes."""

    def __init__(self, shared: SharedState, *, writing: bool = False) -> None:
        self._shared, self.writing = shared, writing
        self.entries: set[Entry] = set()
        self._on_disk: Leased | None = None

    def move_to(self, entries: Iterable[Entry]) -> None:
        shared = self._shared
        with shared.mutex:
            previous, self.entries, self._on_disk = self.entries, set(entries), None
            shared.tree.lease(self.entries - previous)
            shared.tree.lease(previous - self.entries, -1)
            (shared.leases.add if self.entries else shared.leases.discard)(self)

    def path(self) -> set[Entry]:
        found: set[Entry] = set()
        for end in self.entries:
            entry: Entry | None = end
            while entry and entry not in found:
                found |= {entry}
                entry = entry.parent
        return found

    def on_disk(self, *, anew: bool) -> Leased:
        """What other processes must know of it."""
        if anew or self._on_disk is None:
            path = self.path()
            saved = {entry for entry in path if entry.state is SAVED}
            keys = frozenset([entry.key for entry in saved - {entry.parent for entry in saved}])
            places = b"" if self.writing else b"".join([entry.record.places for entry in path if entry.record])
            self._on_disk = Leased(writing=keys) if self.writing else Leased(reading=keys, places=places)
        return self._on_disk

    def release(self) -> None:
        with self._shared.mutex:
            self.move_to(())
            self._shared.tree.run_replacements()
            self._shared.publish_leases()
            self._shared.lock.notify_all()

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class SharedState:
    """No call that can wait for the disk, or for another process, is made under `lock`."""

    def __init__(
        self, pool: RamPool, policy: Lru, store: Store | None, clock_ns: Callable[[], int], daily_bytes: int | None
    ) -> None:
        self.mutex = threading.RLock()  # The same as `lock`, and quicker to take.
        self.lock = threading.Condition(self.mutex)
        self.pool, self.store, self._clock_ns, self._daily_bytes = pool, store, clock_ns, daily_bytes
        self.tree = PrefixTree(policy, pool.settle)
        self.leases: set[Lease] = set()
        self.counts: Counter[str] = Counter()
        self.usage: Counter[str] = Counter()
        self.uncommitted: Counter[str] = Counter()  # To be added to the directory's counters.
        self.refusals = {"ram": Refusals(), "disk": Refusals()}
        self.calls = 0  # Of the engine's, under way. Background work yields to them.
        self.calls_before_writes = 0  # Of those, the ones that have asked write-behind not to start early.
        self.idle_since = time.monotonic()

    def now(self) -> int:
        with self.mutex:
            return self.tree.stamp(self._clock_ns())

    def today(self) -> str:
        return history.day_of(self._clock_ns())

    @property
    def is_over_budget(self) -> bool:
        """Whether the directory's processes together have written today's bytes."""
        if self._daily_bytes is None or not self.store:
            return False
        return self.store.counters[day := self.today()] + self.uncommitted[day] >= self._daily_bytes

    def refuse(self, tier: str, reason: str, message: str) -> None:
        """Count a fault, and log it unless its kind was logged a moment ago."""
        if self.store and self.store.locks.is_closed:
            return  # Closing has cut some thread's work short, which is no fault.
        self.refusals[tier].add(reason, message)

    def being_read(self) -> set[Entry]:
        return {entry for lease in self.leases if not lease.writing for entry in lease.entries}

    def leased(self, *, anew: bool = False) -> Leased:
        """This process's leases on disk. With `anew`, records have changed."""
        with self.mutex:
            tops = islice(reversed(self.tree.dirty_tops), _MOST_DIRTY_BRANCHES)
            leased = Leased(writing=frozenset([top.parent.key for top in tops if top.parent]))
            for lease in self.leases:
                leased = leased.plus(lease.on_disk(anew=anew))
            return leased

    def publish_leases(self, *, anew: bool = False) -> None:
        if self.store and (file := self.store.lease_file):
            with self.mutex, suppress(OSError):  # A full disk. At worst, another process shortens a hit.
                file.publish(self.leased(anew=anew))
