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

WIDTH = 32  # Requests in flight.
_POLL_S = 0.05
_MOST_SWAPS = 8
_FIRST_PAUSE_S = 0.02


class Stopped(Exception):
    """The work is given up for a reason on this machine, which says nothing of the bucket.

    The cache is closing, a signal has come, more urgent work is waiting, or an entry to be sent has left the cache.
    """


class Requests:
    """Each method raises RemoteError for a fault or at the deadline, and Stopped once `stop` returns True."""

    def __init__(self, bucket: Bucket, seconds: float = math.inf, stop: Callable[[], bool] = lambda: False) -> None:
        self.bucket = bucket
        self.has_had_a_reply = False
        self._deadline = time.monotonic() + seconds
        self._stop = stop

    def within(self, seconds: float) -> Requests:
        """The same with a deadline that may be earlier."""
        return Requests(self.bucket, min(seconds, self._deadline - time.monotonic()), self._stop)

    def _check(self) -> None:
        if self._stop():
            raise Stopped
        if time.monotonic() > self._deadline:
            raise RemoteError("timeout", f"cannot use {self.bucket.url}: it did not answer in time")

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._check()
            time.sleep(max(0.0, min(end - time.monotonic(), _POLL_S)))

    def each(self, futures: Iterable[Future[T]], width: int = WIDTH) -> Generator[T, None, None]:
        """The results in order. `futures` should start each request only when it is asked for its future.

        Closing the generator cancels the requests that are in flight.
        """
        upcoming = iter(futures)
        in_flight: deque[Future[T]] = deque()
        try:
            while True:
                self._check()
                while len(in_flight) < width and (future := next(upcoming, None)):
                    in_flight.append(future)
                if not in_flight:
                    return
                wait([in_flight[0]], _POLL_S)
                if in_flight[0].cancelled():  # The bucket was closed.
                    raise Stopped
                if in_flight[0].done():
                    result = in_flight.popleft().result()
                    self.has_had_a_reply = True
                    yield result
        finally:
            for future in in_flight:
                future.cancel()

    def result(self, future: Future[T]) -> T:
        (result,) = self.each([future])
        return result

    def read(self, names: Iterable[str]) -> list[Stored | None]:
        return list(self.each(map(self.bucket.get, names)))

    def read_one(self, name: str) -> Stored | None:
        return self.read([name])[0]

    def have(self, names: Iterable[str]) -> list[bool]:
        return list(self.each(map(self.bucket.has, names)))

    def has(self, name: str) -> bool:
        return self.have([name])[0]

    def delete(self, names: Sequence[str]) -> None:
        step = self.bucket.deleted_at_once
        list(self.each(self.bucket.delete(names[at : at + step]) for at in range(0, len(names), step)))

    def listing(self, folder: str) -> Iterator[Listed]:
        more = self.bucket.listing(folder)
        while some := self.result(more()):
            yield from some

    def update(self, name: str, stored: Stored | None, change: Callable[[Stored | None], bytes | None]) -> None:
        """Change an object that others may be changing too, by compare and swap.

        `stored` is what the object is thought to hold. `change` gives the new content, or None to leave it as it is.
        It is called again, with what the object holds then, if another writer was quicker.
        """
        for attempt in range(_MOST_SWAPS):
            data = change(stored)
            if data is None or self.result(self.bucket.swap(name, data, stored)):
                return
            self.pause(random.uniform(0, _FIRST_PAUSE_S * (2**attempt - 1)))
            stored = self.read_one(name)
        raise RemoteError("contended", f"cannot update the index in {self.bucket.url}: others keep changing it")
