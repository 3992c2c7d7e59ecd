"""The state that all of this layer shares, and the lock that guards it.

Locks are taken in this order: the store's write lock, its catalog lock, then `lock`, under which no I/O waits.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..tiers.catalog import Record
from ..tiers.directory import Holds
from ..tiers.store import Store
from .entry import Entry
from .forest import Forest
from .mirror import Mirror
from .policy import Lru
from .ram_pool import RamPool

log = logging.getLogger("strata_tiers")

_REPEAT_WARNING_S = 60.0


class Lease:
    """Keeps some entries, and so their ancestors, in the cache. A `writing` lease yields in a deadlock."""

    def __init__(self, ledger: Ledger, writing: bool) -> None:
        self._ledger, self.writing = ledger, writing
        self.entries: set[Entry] = set()

    def move_to(self, entries: Iterable[Entry]) -> None:
        ledger = self._ledger
        with ledger.lock:
            previous, self.entries = self.entries, set(entries)
            ledger.forest.lease(self.entries - previous)
            ledger.forest.lease(previous - self.entries, -1)
            (ledger.leases.add if self.entries else ledger.leases.discard)(self)

    def release(self) -> None:
        with self._ledger.lock:
            self.move_to(())
            self._ledger.run_replacements()
            self._ledger.publish_holds()
            self._ledger.lock.notify_all()

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Ledger:
    def __init__(self, pool: RamPool, policy: Lru, store: Store | None, clock_ns: Callable[[], int]) -> None:
        self._mutex = threading.RLock()  # The same as `lock`, and quicker to take.
        self.lock = threading.Condition(self._mutex)
        self.pool, self.store, self.clock_ns = pool, store, clock_ns
        self.forest = Forest(policy, pool.settle)
        self.mirror = Mirror(store, self.forest, self.lock, pool.settle) if store else None
        self.leases: set[Lease] = set()
        self.replacing: set[Entry] = set()
        self.counts: Counter[str] = Counter()
        self.refusals: dict[str, Counter[str]] = {"ram": Counter(), "disk": Counter()}
        self.requests = 0
        self._sheltered = self._draining = False
        self.idle_since = time.monotonic()
        self._warned_at: dict[str, float] = {}

    def now(self) -> int:
        """A stamp later than any seen, even if the clock was set back."""
        with self.lock:
            self.forest.latest_stamp = max(self.clock_ns(), self.forest.latest_stamp + 1)
            return self.forest.latest_stamp

    def refuse(self, tier: str, reason: str, message: str) -> None:
        """Count a fault, and log it unless its kind was logged a moment ago."""
        with self.lock:
            self.refusals[tier][reason] += 1
            if time.monotonic() - self._warned_at.get(reason, -_REPEAT_WARNING_S * 1e6) > _REPEAT_WARNING_S:
                self._warned_at[reason] = time.monotonic()
                log.warning("%s", message)

    def begin_request(self) -> None:
        """Marks a call of the engine's, which background work yields to."""
        with self._mutex:
            self.requests += 1

    def end_request(self) -> None:
        with self._mutex:
            self.requests -= 1
            self.idle_since = time.monotonic()
            if self.forest.unsaved or self._draining:  # Else this would wake the writer for nothing, at every token.
                self.lock.notify_all()

    def drain_requests(self) -> None:
        with self.lock:
            self._draining = True
            self.lock.wait_for(lambda: not self.requests)

    @contextmanager
    def request(self) -> Iterator[None]:
        self.begin_request()
        try:
            yield
        finally:
            self.end_request()

    @contextmanager
    def lookup(self) -> Iterator[None]:
        """See every process's entries, and lease some before any process can evict them."""
        with self.lock:
            if self._sheltered:
                yield
                self.publish_holds()
                return
        with ExitStack() as stack:
            if self.store and self.mirror:
                try:
                    stack.enter_context(self.store.catalog_lock.held())
                    self.mirror.pull()
                except OSError as error:  # What is known may be stale, but checksums still guard each read.
                    self.refuse("disk", "catalog", f"cannot read the catalog in {self.store.path}: {error}")
            with self.lock:
                yield
                self.publish_holds()

    @contextmanager
    def sheltering(self) -> Iterator[None]:
        """While the writer commits under the catalog lock, lookups share that lock and do not wait for its sync."""
        with self.lock:
            self._sheltered = True
        try:
            yield
        finally:
            with self.lock:
                self._sheltered = False

    def drop_damaged(self, record: Record | None, cause: str) -> None:
        """A read of this record failed. That is damage, unless another process has evicted or moved it meanwhile."""
        with self.lookup():
            entry = self.forest.entries.get(record.key) if record else None
            if record and entry and entry.record and entry.record.places == record.places:
                blocks = self.forest.remove(entry, lost=True)
                self.refuse("disk", "damaged", f"a block on disk is damaged ({cause}): {blocks} blocks dropped")

    def being_read(self) -> set[Entry]:
        return {entry for lease in self.leases if not lease.writing for entry in lease.entries}

    def holds(self) -> Holds:
        reading: set[bytes] = set()
        writing = {entry.parent.key for entry in self.forest.unsaved if entry.parent and entry.parent.record}
        for lease in self.leases:
            for entry in lease.entries:
                if saved := entry if entry.record else next((link for link in entry.lineage() if link.record), None):
                    (writing if lease.writing else reading).add(saved.key)
        return Holds(frozenset(reading), frozenset(writing))

    def publish_holds(self) -> None:
        if self.store:
            with self.lock, suppress(OSError):  # A full disk. At worst, another process shortens a hit.
                self.store.holds.publish(self.holds())

    def replace_later(self, old: Entry, new: Entry) -> None:
        old.successor = new
        self.replacing.add(old)

    def run_replacements(self, others: set[bytes] | None = None) -> None:
        """An entry on disk goes only when its successor is there too, and only the writer, who knows the keys
        that `others` hold, may do that."""
        for old in list(self.replacing):
            new = old.replacement()
            if not old.listed or not new:
                self.replacing.remove(old)
            elif not old.leases and (not old.record or (new.record and others is not None and old.key not in others)):
                self.replacing.remove(old)
                self.forest.replace(old, new)
