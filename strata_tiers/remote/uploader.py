"""The thread that does all writing to the bucket, and the calls that wait for it.

uploads.py has its two kinds of task. Its lock may be taken inside a transaction of the manager, and never the other
way round.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..blocks.entry import BOOKMARK, LOST, Entry
from ..blocks.interrupts import deferred
from ..blocks.manager import BlockManager
from ..config import Config
from ..errors import StorageError
from ..transfer.threads import start_thread
from .client.bucket import Bucket
from .client.faults import RemoteError
from .client.requests import Requests, Stopped
from .health import ANSWER_S, Backoff, Health, message_of
from .objects import TOP
from .sending import Sender
from .sweeping import Garbage
from .trust import Trust
from .uploads import Chore, Send, Unsent, Upload, UploadQueue

_TICK_S = 0.1
_POLL_S = 0.05
_MOST_CHORES = 1024


@dataclass(eq=False)
class _Waiter:
    """A caller that waits for one task, or with no task for all of them."""

    task: Upload | Chore | None
    error: str = ""  # Set by the thread when a try has failed that this caller depends on.

    def depends_on(self, task: Upload | Chore) -> bool:
        if self.task is None:  # A vital chore has a pause of its own, so the uploads can go on without it.
            return not (isinstance(task, Chore) and task.is_vital)
        return task is self.task or (isinstance(self.task, Upload) and task in self.task.after)


@dataclass(frozen=True)
class _Leftovers:
    """The uploads that earlier processes have left under some roots, and that are yet to be looked for."""

    is_ours: Callable[[Entry], bool]
    send: Send


class Uploader:
    def __init__(
        self, manager: BlockManager, config: Config, bucket: Bucket, health: Health, trust: Trust, garbage: Garbage
    ) -> None:
        self._manager = manager
        self._timeout_s = config.remote_timeout_s
        self._health = health
        self._trust = trust
        self._garbage = garbage
        self._sender = Sender(manager, config, Requests(bucket, stop=self._must_yield))
        self._lock = threading.Condition()  # It guards the fields below.
        self._queue = UploadQueue()
        self._waiters: list[_Waiter] = []
        self._chores: deque[Chore] = deque()
        self._leftovers: deque[_Leftovers] = deque()
        self._running: Upload | Chore | None = None
        self._is_closing = False
        self._is_stopped = False
        self._thread = start_thread(self._run, "strata-uploader")

    # Giving it work.

    def add(self, upload: Upload) -> Upload:
        """Returns the upload to wait for. The thread is not woken, because it has to wait for the disk anyway."""
        with self._manager.transaction() as tree, self._lock:
            if not upload.end.flags & BOOKMARK:
                tree.set_flags(upload.end, upload.end.flags | BOOKMARK)
            earlier = self._queue.same_as(upload)
            if earlier and earlier is not self._running:  # One that is running has not seen a new title or mark.
                upload = earlier
            self._queue.add(upload)
        return upload

    def resume(self, is_ours: Callable[[Entry], bool], send: Send) -> None:
        """Take up the uploads that an earlier process has left under the roots that `is_ours` accepts."""
        with self._lock:
            self._leftovers.append(_Leftovers(is_ours, send))
            self._lock.notify_all()

    def add_chore(
        self, run: Callable[[Requests], None], *, is_vital: bool = False, after_uploads: bool = False
    ) -> Chore:
        """With `after_uploads`, it waits for all the uploads that are queued now."""
        with self._lock:
            after_ends = [upload.end for upload in self._queue.newest_first()] if after_uploads else []
            chore = Chore(run, Backoff() if is_vital else self._health.writes, is_vital, after_ends)
            if is_vital or len(self._chores) < _MOST_CHORES:
                self._chores.append(chore)
                self._lock.notify_all()
        return chore

    # Waiting for it. A wait cuts short the pause after an earlier failure, and raises StorageError at the next one.

    def wait_for_upload(self, upload: Upload) -> None:
        """Return once other machines can restore the park."""
        while not upload.is_done:
            with deferred, self._lock:  # A signal ends the wait, which goes on if its handler does not raise.
                self._wait(_Waiter(upload), lambda: upload.is_done or bool(deferred.waiting))
        if upload.is_whole:
            return
        if any(entry.state is LOST for entry in (upload.end, *upload.attached)):
            raise StorageError("the conversation was lost to a disk fault before it was uploaded")
        raise StorageError("the park was evicted, thinned or dropped here before it was uploaded: park it again")

    def wait_for_chore(self, chore: Chore) -> None:
        """An engine's call waits here. So this does not wait for a bucket that is known to be away."""
        deadline = time.monotonic() + self._timeout_s
        with self._lock:
            if not self._health.is_away:
                self._wait(_Waiter(chore), lambda: chore.is_done or time.monotonic() > deadline)
        if not chore.is_done:
            raise StorageError(f"{self._sender.requests.bucket.url} does not answer")

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Return once all is sent and swept, except for a vital chore that fails, and the uploads that wait for it."""

        def is_idle() -> bool:
            if self._running or self._leftovers or self._due_chore():
                return False
            return all(upload.is_blocked for upload in self._queue.newest_first())

        with self._lock:
            self._wait(_Waiter(None), lambda: is_idle() or give_up())
            if is_idle() and not self._garbage.is_empty:
                self.add_chore(self._garbage.sweep_all)
                self._wait(_Waiter(None), lambda: is_idle() or give_up())

    def close(self, give_up: Callable[[], bool]) -> None:
        """Go on until all is sent, a try fails, or `give_up`."""
        with self._lock:
            self._is_closing = True
            with suppress(StorageError):  # It is logged, and the caller reports what is left.
                self.finish(give_up)
            self._is_stopped = True
            self._lock.notify_all()
        self._thread.join(_TICK_S)

    def _wait(self, waiter: _Waiter, until: Callable[[], bool]) -> None:
        self._health.reads.cut_short()
        self._health.writes.cut_short()
        for chore in self._chores:
            if waiter.task is None or waiter.depends_on(chore):
                chore.backoff.cut_short()
        self._waiters.append(waiter)
        self._lock.notify_all()
        try:
            while not waiter.error and not until():
                if self._is_stopped:
                    raise StorageError(
                        "the cache is closed" if self._is_closing else "uploads have stopped: see the log"
                    )
                self._lock.wait(_POLL_S)
        finally:
            self._waiters.remove(waiter)
        if waiter.error:
            raise StorageError(waiter.error)

    # Metrics.

    @property
    def queued_uploads(self) -> int:
        with self._lock:
            return len(self._queue)

    @property
    def written_bytes(self) -> int:
        return self._sender.written_bytes

    def unsent(self) -> Unsent:
        if not self.queued_uploads:
            return Unsent(conversations=0, bytes=0)
        with self._manager.transaction(), self._lock:
            return self._queue.unsent(self._trust)

    # The thread.

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                self._step()
        finally:
            with self._lock:
                self._is_stopped = True
                self._lock.notify_all()

    def _step(self) -> None:
        if self._leftovers:
            self._take_up_leftovers()
        if self._garbage.take_turn():
            self.add_chore(self._garbage.sweep_due)
        if self._health.is_away and self._health.reads.is_over:
            self._attempt(self._probe, self._health.reads, task=None)
        with self._lock:
            task = self._running = self._next_task()
            if not task and not self._leftovers and not self._is_stopped:
                self._lock.wait(_TICK_S)
        if isinstance(task, Upload):
            self._do_upload(task)
        elif task:
            self._do_chore(task)

    def _take_up_leftovers(self) -> None:
        leftovers = self._leftovers[0]
        ends = self._manager.bookmarked(leftovers.is_ours)
        for end in sorted(ends, key=lambda end: end.parked_at):
            with self._manager.transaction(), self._lock:
                if not self._queue.has_one_for(end):
                    attached = [each for child in end.children if child.kind != end.kind for each in child.subtree()]
                    self.add(Upload(end, leftovers.send, attached, is_retry=True))
        with self._lock:
            self._leftovers.popleft()
            self._lock.notify_all()

    def _probe(self) -> None:
        """So that none of the engine's calls has to wait, only to find that the bucket is still away."""
        self._sender.requests.within(ANSWER_S).read_one(f"{TOP}/probe")

    def _next_task(self) -> Upload | Chore | None:
        if self._health.is_away:
            return None
        if chore := self._due_chore():
            return chore
        # What someone waits for goes first, and even if a later upload has taken its place in the queue.
        for waiter in self._waiters:
            awaited = waiter.task
            if isinstance(awaited, Upload) and not (waiter.error or awaited.is_done or awaited.is_blocked):
                return awaited
        if not self._health.writes.is_over:
            return None
        # The disk comes first. If the disk has failed, the bucket still gets what is left at the end.
        waits_for_disk = self._manager.has_disk and not self._is_closing
        for upload in self._queue.newest_first():
            if not upload.is_blocked and (not waits_for_disk or upload.is_on_disk()):
                return upload
        return None

    def _due_chore(self) -> Chore | None:
        for chore in self._chores:
            if chore.backoff.is_over and not any(map(self._queue.has_one_for, chore.after_ends)):
                return chore
        return None

    def _must_yield(self) -> bool:
        """The sender asks this between requests. A long upload makes way for a `drop`, and goes on later."""
        with self._lock:
            if self._is_stopped:
                return True
            if not isinstance(self._running, Upload):
                return False
            chore = self._due_chore()
            return self._health.is_away or (chore is not None and chore.is_vital)

    def _attempt(self, run: Callable[[], object], backoff: Backoff, task: Upload | Chore | None) -> bool:
        """Returns whether `run` has succeeded. With no `task` it is the probe, on which every waiter depends."""
        try:
            run()
        except Stopped:
            return False
        except (OSError, MemoryError) as error:
            if self._is_stopped:  # The cache was closed under it, which is no fault.
                return False
            self._note_failure(error, backoff, task)
            return False
        backoff.succeed()
        return True

    def _note_failure(self, error: Exception, backoff: Backoff, task: Upload | Chore | None) -> None:
        self._sender.slow_down()
        is_dispensable = isinstance(task, Chore) and not task.is_vital
        if is_dispensable and isinstance(error, RemoteError) and error.reason == "denied":
            self._health.report(error)  # Keys that may write but not delete must not hold up the uploads.
            return
        with self._lock:
            self._health.fail(error, backoff)
            for waiter in self._waiters:
                if task is None or waiter.depends_on(task):
                    waiter.error = message_of(error)

    def _do_chore(self, chore: Chore) -> None:
        is_done = self._attempt(lambda: chore.run(self._sender.requests), chore.backoff, chore)
        with self._lock:
            if is_done or not chore.is_vital:
                self._chores.remove(chore)
            chore.is_done = is_done
            self._running = None
            self._lock.notify_all()

    def _present_end(self, upload: Upload) -> Entry | None:
        with self._manager.transaction() as tree:
            if longer_chunk := upload.end.replacement():
                return longer_chunk
            if same_key := tree.get(upload.end.key):  # The end itself, or a new entry if it was parked again.
                return same_key
            return upload.end.survivor()  # What eviction has left of its path.

    def _do_upload(self, upload: Upload) -> None:
        end = self._present_end(upload)

        def send() -> None:
            if end and end.state is not LOST and end.parent:  # Otherwise nothing is left of it to send.
                upload.is_whole = upload.send(upload, end, self._sender)

        is_done = self._attempt(send, self._health.writes, upload)
        with self._manager.transaction() as tree, self._lock:
            if is_done:
                self._queue.discard(upload)
                for entry in (upload.end, end):
                    if entry and entry.flags & BOOKMARK and not self._queue.has_one_for(entry):
                        tree.set_flags(entry, entry.flags & ~BOOKMARK)
            else:
                upload.is_retry = True
                self._queue.put_last(upload)
            upload.is_done = is_done
            self._running = None
            self._lock.notify_all()
