"""Reading from the bucket for one of the engine's calls: under one deadline, and with no error for the engine."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from ..blocks.entry import blocks_for
from ..blocks.interrupts import deferred
from ..blocks.manager import BlockManager
from ..blocks.moves import Tally
from ..config import Config
from .client.bucket import Bucket, Stored
from .client.faults import RemoteError
from .client.requests import WIDTH, Requests, Stopped
from .health import ANSWER_S, Health
from .objects import Object, is_intact
from .uploader import Uploader

T = TypeVar("T")

_IN_FLIGHT_BYTES = 64 << 20
_BATCHES_IN_FLIGHT = 4

# Copies the next objects to their places and checks the copies. Returns how many of the first were right.
Take = Callable[[list[Object]], int]


class NoRoom(Exception):
    """A `Take` raises this if the objects may be fine, but the local tiers cannot keep them."""


class Call:
    """One call's time with the bucket. It has `remote_timeout_s` in all."""

    def __init__(self, bucket: Bucket, health: Health, seconds: float, must_stop: Callable[[], bool]) -> None:
        self._bucket = bucket
        self._health = health
        self._seconds_left = seconds
        self._must_stop = must_stop
        self._has_had_a_reply = False
        self.has_failed = False

    def attempt(self, work: Callable[[Requests], T], *, for_data: bool = False) -> T | None:
        """Returns what `work` does. After a fault it returns None, and sets `has_failed`.

        Anything but data should come quickly, and gets a shorter deadline.
        """
        started = time.monotonic()
        seconds = self._seconds_left if for_data else min(self._seconds_left, ANSWER_S)
        requests = Requests(self._bucket, seconds, self._must_stop)
        try:
            return work(requests)
        except RemoteError as error:
            self.has_failed = True
            self._note_failure(error, has_had_a_reply=self._has_had_a_reply or requests.has_had_a_reply)
        except (Stopped, NoRoom):
            self.has_failed = True
        finally:
            self._has_had_a_reply |= requests.has_had_a_reply
            self._seconds_left -= time.monotonic() - started
        return None

    def _note_failure(self, error: RemoteError, *, has_had_a_reply: bool) -> None:
        if error.reason == "timeout" and has_had_a_reply:
            # The store does answer. This call only wanted more than fits in its time, and a shorter one may succeed.
            message = f"a fetch from {self._bucket.url} ran out of time, and uses what had come: see remote_timeout_s"
            self._health.refusals.add("timeout", message)
        elif not self._health.is_away:
            self._health.fail(error, self._health.reads)


class BucketReader:
    """Any thread may call it."""

    def __init__(self, manager: BlockManager, config: Config, bucket: Bucket, health: Health, uploader: Uploader):
        self._manager = manager
        self._timeout_s = config.remote_timeout_s
        self._bucket = bucket
        self._health = health
        self._uploader = uploader
        self._counting = threading.Lock()
        self.hit_blocks = 0

    def call(self) -> Call:
        return Call(self._bucket, self._health, self._timeout_s, self._must_stop)

    def _must_stop(self) -> bool:
        is_interrupted = signal.SIGINT in deferred.waiting or signal.SIGTERM in deferred.waiting
        return is_interrupted or not self._manager.gate.is_open or self._health.is_away

    def note_damage(self, name: str) -> None:
        self._health.refusals.add("damaged", f"an object in {self._bucket.url} is missing or damaged: {name}")

    def read_one(self, requests: Requests, name: str) -> Object | None:
        """A small object that may well be missing. None if it is missing or damaged."""
        for _ in range(2):  # The network may have garbled the first reply.
            stored = requests.read_one(name)
            if not stored:
                return None
            found = Object.parse(name, stored.data)
            if found and found.is_intact:
                return found
        self._reject(name, stored)
        return None

    def receive(self, requests: Requests, names: Sequence[str], object_bytes: int, take: Take, tally: Tally) -> int:
        """Give objects of KV to `take`, in order and in small batches, while the next ones are on their way.

        It stops at the first that is missing or wrong, and returns how many came before it. `object_bytes` is about
        the size of each.
        """
        width = max(2, min(WIDTH, _IN_FLIGHT_BYTES // max(1, object_bytes)))
        blocks = len(names) * blocks_for(object_bytes, self._manager.block_bytes)
        arrivals = requests.each(map(self._bucket.get, names), width)
        count = 0
        with self._manager.writing_later(blocks), closing(arrivals):
            for batch in _batches(arrivals, max(1, width // _BATCHES_IN_FLIGHT)):
                taken = self._take_batch(requests, names[count : count + len(batch)], batch, take, tally)
                count += taken
                if taken < len(batch):
                    break
        return count

    def _take_batch(
        self, requests: Requests, names: Sequence[str], batch: list[Stored | None], take: Take, tally: Tally
    ) -> int:
        """An object that is wrong is read once more, because the network may have garbled it."""
        count = 0
        read_again = None
        while True:
            objects = _parse_while_possible(names[count:], batch[count:])
            taken = take(objects) if objects else 0
            self._count(objects[:taken], tally)
            count += taken
            if count == len(batch):
                return count
            if not batch[count] or read_again == count:
                self._reject(names[count], batch[count])
                return count
            read_again = count
            batch[count] = requests.read_one(names[count])

    def _count(self, objects: Sequence[Object], tally: Tally) -> None:
        sizes = [each.record.size for each in objects]
        tally["remote_bytes"] += sum(sizes)
        with self._counting:
            self.hit_blocks += sum(blocks_for(size, self._manager.block_bytes) for size in sizes)

    def _reject(self, name: str, stored: Stored | None) -> None:
        """An object that fails its own checksums is deleted, so that the next park which has it sends it again.

        One that is sound, and only does not fit where this machine wanted it, may serve others. It stays.
        """
        self.note_damage(name)
        if stored and not is_intact(name, stored.data):
            self._uploader.add_chore(lambda requests: requests.delete([name]))


def _batches(arrivals: Iterator[Stored | None], size: int) -> Iterator[list[Stored | None]]:
    """A missing object ends its batch at once, because nothing after it will be used."""
    batch = []
    for stored in arrivals:
        batch.append(stored)
        if len(batch) == size or not stored:
            yield batch
            batch = []
    if batch:
        yield batch


def _parse_while_possible(names: Sequence[str], replies: Sequence[Stored | None]) -> list[Object]:
    objects = []
    for name, stored in zip(names, replies, strict=True):
        found = Object.parse(name, stored.data) if stored else None
        if not found:
            break
        objects.append(found)
    return objects
