"""Objects arrive in order and in small batches, while the next ones are on their way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from .client.bucket import Stored
from .client.requests import WIDTH, Requests
from .objects import Object

_IN_FLIGHT_BYTES = 64 << 20
_BATCHES_IN_FLIGHT = 4

# Copies the next objects to their places and checks the copies. Returns how many of the first were right.
Take = Callable[[list[Object]], int]


class NoRoom(Exception):
    """For `Take`: the objects may be fine, but cannot be kept."""


class Received(NamedTuple):
    intact: int
    is_missing: bool = False  # These two are of the next one.
    is_damaged: bool = False


def _batches(arrivals: Iterator[Stored | None], size: int) -> Iterator[list[Stored | None]]:
    batch = []
    for stored in arrivals:
        batch.append(stored)
        if len(batch) == size or not stored:
            yield batch
            batch = []
    yield batch


def receive(requests: Requests, names: Sequence[str], object_bytes: int, take: Take) -> Received:
    """Up to the first that fails. One that is wrong is read once more, because the network may have garbled it."""
    width = max(2, min(WIDTH, _IN_FLIGHT_BYTES // max(1, object_bytes)))
    count, suspect = 0, -1
    with closing(requests.each(map(requests.bucket.get, names), width)) as arrivals:
        for batch in _batches(arrivals, max(1, width // _BATCHES_IN_FLIGHT)):
            while batch:
                parsed = (stored and Object.parse(names[count + at], stored.data) for at, stored in enumerate(batch))
                objects = [each for each in takewhile(bool, parsed) if each]
                taken = take(objects) if objects else 0
                count, batch = count + taken, batch[taken:]
                if batch and (not batch[0] or suspect == count):
                    return Received(count, is_missing=not batch[0], is_damaged=bool(batch[0]))
                if batch:
                    suspect, batch[:1] = count, requests.read([names[count]])
    return Received(count)
