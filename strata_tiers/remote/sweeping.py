"""Deletes the objects that conversations have outgrown: replaced tails and sides, and thinned states.

A bucket has no leases, and another machine may park the very same object again at any moment. These rules keep a sweep
from deleting what such a park was told is there. An object's home page is the page in which its position lies.

1. To retire an object, a writer takes it out of its home page, and lists it there under `retired`, in one write.
2. It is swept later, when every restore that had found it is over.
3. A sweeper reads the home page again. It deletes the object only if that is still retired, and no branch names it.
   The read and the deletion together must end within SWEEP_S, or the sweeper gives up.
4. A writer that names a retired object again may be too late for a sweeper that has just read the page. So it waits
   for longer than SWEEP_S, sends the object again if it is gone, and only then takes it off the list.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .client.requests import Requests
from .index.access import read_pages
from .objects import data_beside

SWEEP_S = 5.0
_MARGIN = 1.5  # A store may still carry out a request a moment after its sender has given up.
_PAGES_AT_ONCE = 8


def outwait_sweepers(requests: Requests) -> None:
    """Return once any sweep that had read a page before this call is over."""
    requests.pause(_MARGIN * SWEEP_S)


@dataclass(frozen=True)
class Retired:
    """A tail, a side, or the pieces of a state. The first id stands for them all in the page's list."""

    home_page: str
    ids: tuple[bytes, ...]


def sweep(requests: Requests, retired: Iterable[Retired]) -> None:
    """Delete those that nobody has parked again."""
    by_page = defaultdict[str, list[Retired]](list)
    for each in retired:
        by_page[each.home_page].append(each)
    names = list(by_page)
    for first in range(0, len(names), _PAGES_AT_ONCE):
        some = names[first : first + _PAGES_AT_ONCE]
        hurried = requests.within(SWEEP_S)
        doomed: list[str] = []
        for name, read in zip(some, read_pages(hurried, some), strict=True):
            if read.page:
                unwanted = set(read.page.retired) - read.page.named_ids()
                for each in by_page[name]:
                    if each.ids[0] in unwanted:
                        doomed += [data_beside(name, id) for id in each.ids]
        hurried.delete(list(dict.fromkeys(doomed)))


class Garbage:
    """What this process has retired and not yet swept. What a crash or a failure leaves is for `prune` to find."""

    def __init__(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._lock = threading.Lock()
        self._due_at: dict[Retired, float] = {}  # The earliest first.
        self._next_turn_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not self._due_at

    def add(self, retired: Sequence[Retired]) -> None:
        with self._lock:
            for each in retired:
                self._due_at.pop(each, None)
                self._due_at[each] = time.monotonic() + self._grace_s

    def take_turn(self) -> bool:
        """Whether to call `sweep_due` now. That is seldom, so that one request deletes many objects."""
        now = time.monotonic()
        with self._lock:
            if now < self._next_turn_at or now < next(iter(self._due_at.values()), math.inf):
                return False
            self._next_turn_at = now + self._grace_s
            return True

    def sweep_due(self, requests: Requests) -> None:
        self._sweep(requests, due_by=time.monotonic())

    def sweep_all(self, requests: Requests) -> None:
        """For `close` and `drop`, which cannot wait. A restore under way elsewhere may get a shorter hit."""
        self._sweep(requests, due_by=math.inf)

    def _sweep(self, requests: Requests, due_by: float) -> None:
        with self._lock:
            due = [each for each, due_at in self._due_at.items() if due_at <= due_by]
            for each in due:
                del self._due_at[each]
        sweep(requests, due)
