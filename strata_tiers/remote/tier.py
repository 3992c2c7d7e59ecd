"""All that the faces may ask of the remote tier."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..blocks.catalog_sync import CatalogSync
from ..blocks.entry import UNSENT, Entry, blocks_for
from ..blocks.gate import Gate
from ..blocks.interrupts import deferred
from ..blocks.moves import Tally
from ..blocks.shared import SharedState
from ..config import Config
from ..errors import StorageError
from ..transfer.jobs import Copier
from .client.bucket import Bucket
from .client.faults import RemoteError
from .client.requests import Requests, Stopped
from .garbage import Garbage
from .objects import Object
from .receiving import NoRoom, Received, Take, receive
from .sending import Sender
from .uploader import ANSWER_S, Publish, Until, Upload, Uploader

# For so long an entry is taken to be still in the bucket. Then the next park asks, and sends again what has expired.
TRUST_S = 3600.0


class Call:
    """One call's reading. It never raises for the bucket's sake, and after a fault it does nothing more."""

    def __init__(self, remote: Remote, bucket: Bucket, seconds: float, must_stop: Until) -> None:
        self._remote, self._bucket, self._seconds, self._must_stop = remote, bucket, seconds, must_stop
        self.has_failed = False

    @contextmanager
    def asking(self, *, for_data: bool = False) -> Iterator[Requests]:
        """Anything but data should come quickly, and gets a shorter deadline. A fault ends the block."""
        started = time.monotonic()
        try:
            yield Requests(self._bucket, self._seconds if for_data else min(self._seconds, ANSWER_S), self._must_stop)
        except RemoteError as error:
            self.has_failed = True
            self._remote.note_failure(error)
        except (Stopped, NoRoom):
            self.has_failed = True
        finally:
            self._seconds -= time.monotonic() - started


class Remote:
    def __init__(
        self, shared: SharedState, sync: CatalogSync | None, copier: Copier, gate: Gate, config: Config, bucket: Bucket
    ) -> None:
        self._shared, self._gate, self._bucket, self._timeout_s = shared, gate, bucket, config.remote_timeout_s
        garbage = Garbage(shared.mutex, grace_s=2 * self._timeout_s)
        self.discard, self.keep, self.sweep = garbage.add, garbage.spare, garbage.sweep
        self._uploader = Uploader(
            shared, lambda stop: Sender(shared, sync, copier, config, Requests(bucket, stop=stop)), garbage
        )
        with shared.mutex:
            self._inherited = [entry for entry in shared.tree.entries.values() if entry.flags & UNSENT]

    # Reading.

    @property
    def is_away(self) -> bool:
        """From a failure until the uploader finds that it answers again."""
        return bool(self._uploader.reads.failures)

    def call(self) -> Call:
        def must_stop() -> bool:
            is_ending = not self._gate.is_open or not {signal.SIGINT, signal.SIGTERM}.isdisjoint(deferred.waiting)
            return is_ending or self.is_away

        return Call(self, self._bucket, self._timeout_s, must_stop)

    def note_failure(self, error: RemoteError) -> None:
        if not self.is_away:
            self._uploader.fail(error, self._uploader.reads)

    def note_damage(self, name: str) -> None:
        self._shared.refuse("remote", "damaged", f"an object in {self._bucket.url} is missing or damaged: {name}")

    def receive(self, requests: Requests, names: Sequence[str], size: int, take: Take, tally: Tally | None) -> Received:
        """`size` is about each object's. One that is damaged is deleted, so that the next park sends it again.

        With no `tally` they are not KV, and may well be missing.
        """

        def counted(objects: list[Object]) -> int:
            sizes = [each.record.size for each in objects[: take(objects)]]
            if tally is None:
                return len(sizes)
            tally["remote_bytes"] += sum(sizes)
            with self._shared.mutex:
                self._shared.counts["remote_hits"] += sum(
                    blocks_for(each, self._shared.pool.block_bytes) for each in sizes
                )
            return len(sizes)

        with self._before_the_disk(len(names) * blocks_for(size, self._shared.pool.block_bytes)):
            received = receive(requests, names, size, counted)
        if received.is_damaged or (received.is_missing and tally is not None):
            self.note_damage(names[received.intact])
        if received.is_damaged:
            self.later(lambda requests: requests.delete([names[received.intact]]))
        return received

    @contextmanager
    def _before_the_disk(self, blocks: int) -> Iterator[None]:
        """An engine waits for these blocks, and nobody for their copy on disk. So that comes later, if RAM allows."""
        shared, pool = self._shared, self._shared.pool
        with shared.mutex:
            shared.fetches += (fits := blocks <= len(pool.free) + pool.clean_blocks - pool.ring_blocks)
        try:
            yield
        finally:
            with shared.mutex:
                shared.fetches -= fits

    @staticmethod
    def mark_sent(entries: Iterable[Entry]) -> None:
        until = time.monotonic() + TRUST_S
        for entry in entries:
            entry.sent_until = until

    @staticmethod
    def unsure(entries: Iterable[Entry]) -> list[Entry]:
        """Those that are not known to be in the bucket."""
        now = time.monotonic()
        return [entry for entry in entries if entry.sent_until < now]

    # Writing. All of it happens in the background.

    def upload(self, end: Entry, ends: Sequence[Entry], publish: Publish) -> Upload:
        with self._shared.mutex:
            return self._uploader.add(end, ends, publish)

    def resume(self, is_ours: Callable[[Entry], bool], publish: Publish) -> None:
        """Take up the uploads that an earlier process has left under some roots."""
        with self._shared.mutex:
            inherited, self._inherited = sorted(self._inherited, key=lambda entry: entry.parked_at), []
            ours = {each for root in filter(is_ours, self._shared.tree.roots) if inherited for each in root.subtree()}
            for end in inherited:
                if end in ours:
                    hanging = [each for child in end.children if child.kind != end.kind for each in child.subtree()]
                    self._uploader.add(end, [end, *hanging], publish, is_retry=True)
                else:
                    self._inherited.append(end)

    def later(self, chore: Callable[[Requests], None], *, is_vital: bool = False, after_uploads: bool = False) -> Until:
        """One that is not vital gets one try. Returns a function that says whether it has succeeded."""
        with self._shared.mutex:
            after = self._uploader.pending if after_uploads else ()
            added = self._uploader.add_chore(chore, is_vital=is_vital, after=after)
        return lambda: added.is_done

    def wait_for_chore(self, is_done: Until) -> None:
        deadline = time.monotonic() + self._timeout_s
        with self._shared.mutex:
            if self.is_away or not self._uploader.wait(is_done, lambda: time.monotonic() > deadline):
                raise StorageError(f"{self._bucket.url} does not answer")

    def wait(self, upload: Upload) -> None:
        is_done = False
        while not is_done:
            with deferred, self._shared.mutex:  # A signal ends the wait, which goes on if its handler does not raise.
                is_done = self._uploader.wait_for(upload, lambda: deferred.waiting)

    def come_to_rest(self) -> None:
        with self._shared.mutex:
            self._uploader.finish(lambda: False)

    def close(self, until: Until) -> bool:
        """Returns whether it has let go of everything."""
        has_ended = self._uploader.close(until)
        self._bucket.close()
        return has_ended

    # Metrics. They need the manager's lock.

    @property
    def requests(self) -> int:
        return self._bucket.requests

    @property
    def unsent_parks(self) -> int:
        return len(self._uploader.uploads) + isinstance(self._uploader.running, Upload)

    def unsent(self) -> tuple[int, int]:
        return self._uploader.unsent()
