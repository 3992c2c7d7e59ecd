"""Objects that the index no longer names: replaced tails and thinned states.

A bucket has no leases. So they stay for longer than a restore that had found them can last.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager

from .client.requests import Requests


class Garbage:
    def __init__(self, mutex: AbstractContextManager[object], grace_s: float) -> None:
        self._mutex, self._grace_s = mutex, grace_s
        self._due_at: dict[str, float] = {}
        self._next_turn = 0.0

    def __bool__(self) -> bool:
        return bool(self._due_at)

    def add(self, names: Iterable[str]) -> None:
        with self._mutex:
            self._due_at |= dict.fromkeys(names, time.monotonic() + self._grace_s)

    def spare(self, names: Iterable[str]) -> None:
        """They are wanted again."""
        with self._mutex:
            for name in names:
                self._due_at.pop(name, None)

    def take_turn(self) -> bool:
        """Whether to sweep now. That is seldom, so that one request takes many."""
        if (now := time.monotonic()) < self._next_turn or now < next(iter(self._due_at.values()), math.inf):
            return False
        self._next_turn = now + self._grace_s
        return True

    def sweep_old(self, requests: Requests) -> None:
        self.sweep(requests, time.monotonic())

    def sweep(self, requests: Requests, due_by: float = math.inf) -> None:
        """If this fails, they are left to `prune` or to a lifecycle rule."""
        with self._mutex:
            self.spare(names := [name for name, due_at in self._due_at.items() if due_at <= due_by])
        requests.delete(names)
