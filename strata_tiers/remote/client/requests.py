"""Batches of requests to a bucket, under one deadline and with a bounded number in flight."""

from __future__ import annotations

import math
import random
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from .bucket import Bucket, Listed, Stored
from .faults import RemoteError

T = TypeVar("T")

WIDTH = 32
_POLL_S = 0.05
_SWAPS, _FIRST_PAUSE_S = 8, 0.02


class Stopped(Exception):
    """The caller has no more use for the answer. That says nothing of the bucket."""


class Requests:
    def __init__(self, bucket: Bucket, seconds: float = math.inf, stop: Callable[[], object] = lambda: False) -> None:
        self.bucket, self._deadline, self._stop = bucket, time.monotonic() + seconds, stop

    def within(self, seconds: float) -> Requests:
        return Requests(self.bucket, min(seconds, self._deadline - time.monotonic()), self._stop)

    def check(self) -> None:
        if self._stop():
            raise Stopped
        if time.monotonic() > self._deadline:
            raise RemoteError("timeout", f"cannot use {self.bucket.url}: it did not answer in time")

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, _POLL_S))

    def each(self, futures: Iterable[Future[T]], width: int = WIDTH) -> Generator[T, None, None]:
        """The results in order. `futures` should be lazy. Closing this cancels those that are in flight."""
        upcoming, flying = iter(futures), deque[Future[T]]()
        try:
            while True:
                self.check()
                while len(flying) < width and (future := next(upcoming, None)):
                    flying.append(future)
                if not flying:
                    return
                if flying[0].cancelled():  # The bucket was closed.
                    raise Stopped
                if wait([flying[0]], _POLL_S).done and not flying[0].cancelled():
                    yield flying.popleft().result()
        finally:
            for future in flying:
                future.cancel()

    def read(self, names: Iterable[str]) -> list[Stored | None]:
        return list(self.each(map(self.bucket.get, names)))

    def have(self, names: Iterable[str]) -> list[bool]:
        return list(self.each(map(self.bucket.has, names)))

    def delete(self, names: Sequence[str]) -> None:
        step = self.bucket.deleted_at_once
        list(self.each(self.bucket.delete(names[at : at + step]) for at in range(0, len(names), step)))

    def listing(self, folder: str) -> Iterator[Listed]:
        more = self.bucket.listing(folder)
        while some := next(self.each([more()])):
            yield from some

    def update(self, name: str, stored: Stored | None, change: Callable[[Stored | None], bytes | None]) -> None:
        """Compare and swap, from what the object is thought to hold. `change` gives None to leave it as it is."""
        for attempt in range(_SWAPS):
            if (data := change(stored)) is None or next(self.each([self.bucket.swap(name, data, stored)])):
                return
            self.pause(random.uniform(0, _FIRST_PAUSE_S * (2**attempt - 1)))
            (stored,) = self.read([name])
        raise RemoteError("contended", f"cannot update the index in {self.bucket.url}: others keep changing it")
