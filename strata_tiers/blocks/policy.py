"""Which leaf to evict next. A policy does no I/O and never changes the tree."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from .entry import PARTIAL, SPARE, Entry

WORTHLESS = -1  # The queue of the leaves that go before all others.


class _Choice(NamedTuple):
    """The latest victim that took a comparison between the queues."""

    now: int
    queue: int
    used_at: int


class Lru:
    """Least recently used first, and of one conversation the deepest first. The base of other policies.

    The tree tracks an entry while it is a leaf with no lease, and tracks it anew when it changes.
    """

    def __init__(self) -> None:
        self._queues: dict[int, Any] = {}  # Each is a sorted list of `Rank`, with the next victim first.
        self._serial = itertools.count()  # Breaks ties, so that entries themselves are never compared.
        self._chosen: _Choice | None = None

    def track(self, entry: Entry) -> None:
        queue = WORTHLESS if entry.flags & (PARTIAL | SPARE) else self._queue_of(entry)
        entry.rank = (queue, entry.used_at, -entry.position, next(self._serial), entry)
        if queue not in self._queues:
            self._queues[queue] = SortedList()
        self._queues[queue].add(entry.rank)

    def forget(self, entry: Entry) -> None:
        if entry.rank:
            queue = entry.rank[0]
            self._queues[queue].remove(entry.rank)
            entry.rank = None

    def victim(self, now: int) -> Entry | None:
        # A victim's parent usually inherits its stamp and cohort. It then goes next, with no new comparison.
        chosen = self._chosen
        if chosen and chosen.now == now and not self._queues.get(WORTHLESS) and self._queues[chosen.queue]:
            entry: Entry = self._queues[chosen.queue][0][-1]
            if entry.used_at == chosen.used_at:
                return entry
        oldest: dict[int, Entry] = {name: queue[0][-1] for name, queue in self._queues.items() if queue}
        if not oldest:
            return None
        if WORTHLESS in oldest:
            return oldest[WORTHLESS]
        entry = self._choose(list(oldest.values()), now)
        self._chosen = _Choice(now, self._queue_of(entry), entry.used_at)
        return entry

    def visit(self, trail: Callable[[], Sequence[int]], now: int) -> int:
        """Note that a conversation was parked, and return its cohort. `trail` gives a hash of each of its prefixes."""
        return 0

    def dump(self, most_bytes: int) -> bytes | None:
        """Its state, for `load` after a restart."""
        return None

    def load(self, policy_state: bytes) -> None:
        pass

    def _queue_of(self, entry: Entry) -> int:
        return 0

    def _choose(self, oldest: list[Entry], now: int) -> Entry:
        """Choose among the oldest leaf of each queue."""
        return oldest[0]
