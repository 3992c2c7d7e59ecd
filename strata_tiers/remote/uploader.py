"""The thread that does all writing to the bucket, and the calls that wait for it.

1. An upload is named by the entry at which a park ends. That entry is flagged UNSENT in the catalog until it is done.
2. Nothing is leased for an upload. If its end is evicted or replaced first, what stands for it then is sent.
3. The newest goes first. It contains the earlier turns of its conversation, which then cost nothing.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from ..blocks.entry import CACHED, DIRTY, LOST, UNSENT, Entry
from ..blocks.shared import SharedState
from ..errors import StorageError
from ..transfer.threads import start_thread
from .backoff import Backoff
from .client.faults import RemoteError
from .client.requests import Requests, Stopped
from .garbage import Garbage
from .objects import TOP
from .sending import Sender

Until = Callable[[], object]
Publish = Callable[[Entry, Sender, bool], None]  # The last says whether an earlier try may have sent some of it.

ANSWER_S = 5.0  # For what takes a healthy store a few round trips.
_TICK_S = 0.1
_MOST_CHORES = 1024


@dataclass(eq=False)
class Upload:
    end: Entry
    ends: Sequence[Entry]  # With those of its state and its optional parts.
    publish: Publish
    is_retry: bool = False
    is_done: bool = False


@dataclass(eq=False)
class Chore:
    """A change other than an upload. It goes before those, except for `after`."""

    run: Callable[[Requests], None]
    is_vital: bool  # It is tried until it succeeds, and not just once.
    after: Sequence[Upload]
    backoff: Backoff
    is_done: bool = False


class Uploader:
    """Its fields need the manager's lock."""

    def __init__(self, shared: SharedState, new_sender: Callable[[Until], Sender], garbage: Garbage) -> None:
        self._shared, self._changed = shared, threading.Condition(shared.mutex)
        self._sender, self._garbage = new_sender(self._must_yield), garbage
        self.uploads: dict[Entry, Upload] = {}  # Oldest first.
        self._chores: deque[Chore] = deque()
        self._awaited: list[Upload] = []
        self.running: Upload | Chore | None = None
        self.reads, self._writes = Backoff(), Backoff()  # Credentials may allow only the first.
        self._failures, self._error = 0, ""
        self._tidy_at, self._is_closing, self._is_stopped = 0, False, False
        self._thread = start_thread(self._run, "strata-uploader")

    # The engine's side.

    def add(self, end: Entry, ends: Sequence[Entry], publish: Publish, *, is_retry: bool = False) -> Upload:
        upload = self.uploads.pop(end, None) or Upload(end, ends, publish, is_retry)
        self.uploads[end], upload.ends = upload, ends
        if not end.flags & UNSENT:
            self._shared.tree.set_flags(end, end.flags | UNSENT)
        if len(self.uploads) > self._tidy_at:
            self._tidy()
        return upload

    def _tidy(self) -> None:
        """Keep one upload for each end that is still cached. While the bucket is away, they would pile up."""
        before, self.uploads = self.uploads, {}
        for old in before.values():
            if old.end.state in CACHED or old in self._awaited:
                self.uploads[old.end] = old
            elif (end := old.end.survivor()) and end.state in CACHED and end not in before:
                self.uploads[end] = Upload(end, [end], old.publish, is_retry=True)
        self._tidy_at = 2 * len(self.uploads) + 16

    def add_chore(self, run: Callable[[Requests], None], *, is_vital: bool, after: Sequence[Upload] = ()) -> Chore:
        chore = Chore(run, is_vital, after, Backoff() if is_vital else self._writes)
        if is_vital or len(self._chores) < _MOST_CHORES:
            self._chores.append(chore)
            self._changed.notify_all()
        return chore

    def fail(self, error: Exception, backoff: Backoff, *, is_vital: bool = True) -> None:
        """Keys that may write but not delete must not hold up the uploads."""
        reason = error.reason if isinstance(error, RemoteError) else "failed"
        with self._changed:
            self._shared.refuse("remote", reason, message := str(error) or "there is no memory for an upload")
            if is_vital or reason != "denied":
                backoff.fail()
                self._failures, self._error = self._failures + 1, message
            self._changed.notify_all()

    def wait(self, is_done: Until, until: Until) -> bool:
        """Have the bucket tried at once. Returns False if `until` came first, and raises if a try fails."""
        failures = self._failures
        for backoff in (self.reads, self._writes, *(chore.backoff for chore in self._chores)):
            backoff.cut_short()
        self._changed.notify_all()
        while not is_done():
            if self._is_stopped or self._failures > failures:
                raise StorageError("the cache is closed" if self._is_stopped else self._error)
            if until():
                return False
            self._changed.wait(_TICK_S / 2)
        return True

    def wait_for(self, upload: Upload, until: Until) -> bool:
        """It goes first meanwhile. If a later upload has taken its place, it is queued anew."""
        end = upload.end.survivor()
        if not upload.is_done and end and end.state is LOST:
            raise StorageError("the conversation was lost to a disk fault before it was uploaded")
        if upload.is_done or not end or self._is_stopped:
            return self.wait(lambda: upload.is_done or not end, until)
        own = upload if upload is self.running else self.add(end, upload.ends, upload.publish)
        self._awaited.append(own)
        try:
            is_over = self.wait(lambda: own.is_done or own not in (self.running, self.uploads.get(own.end)), until)
        finally:
            self._awaited.remove(own)
        upload.is_done |= own.is_done
        return upload.is_done or (is_over and self.wait_for(upload, until))

    def finish(self, until: Until) -> None:
        """Return once nothing is left to do, or sooner with `until`. Raises if a try fails."""

        def is_idle() -> bool:
            return not (self.uploads or self._chores or self.running)

        if self.wait(is_idle, until) and self._garbage:
            self.add_chore(self._garbage.sweep, is_vital=False)
            self.wait(is_idle, until)

    @property
    def pending(self) -> list[Upload]:
        return [each for each in (*self.uploads.values(), self.running) if isinstance(each, Upload)]

    def close(self, until: Until) -> bool:
        """Go on until all is sent, a try fails, or `until`. Returns whether the thread has ended."""
        with self._changed:
            self._is_closing = True
            with suppress(StorageError):  # It is logged, and the caller reports what is left.
                self.finish(until)
            self._is_stopped = True
            self._changed.notify_all()
        self._thread.join(1.0)
        return not self._thread.is_alive()

    # The uploader's side.

    def _due_chore(self) -> Chore | None:
        def is_due(chore: Chore) -> bool:
            return chore.backoff.is_over and not any(self.uploads.get(each.end) is each for each in chore.after)

        return next(filter(is_due, self._chores), None)

    def _is_ready(self, upload: Upload) -> bool:
        """The disk comes first. If that has failed, the bucket still gets what is left at the end."""
        if self._is_closing or not self._shared.store:
            return True
        return not any(entry and entry.state is DIRTY for entry in map(Entry.survivor, upload.ends))

    def _due_upload(self) -> Upload | None:
        awaited = (each for each in self._awaited if self.uploads.get(each.end) is each)
        return next(awaited, None) or next(filter(self._is_ready, reversed(self.uploads.values())), None)

    def _must_yield(self) -> bool:
        if self._is_stopped or not isinstance(self.running, Upload):
            return self._is_stopped
        with self._changed:
            return bool(self.reads.failures or ((chore := self._due_chore()) and chore.is_vital))

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                with self._changed:
                    if self._garbage.take_turn():
                        self.add_chore(self._garbage.sweep_old, is_vital=False)
                    must_probe = self.reads.failures and self.reads.is_over
                    if not self.reads.failures:
                        self.running = self._due_chore() or (self._due_upload() if self._writes.is_over else None)
                    if isinstance(task := self.running, Upload):
                        del self.uploads[task.end]
                    elif not (task or must_probe or self._is_stopped):
                        self._changed.wait(_TICK_S)
                if must_probe:
                    self._attempt(self._probe, self.reads)
                elif isinstance(task, Upload):
                    self._upload(task)
                elif task:
                    self._do(task)
        finally:
            with self._changed:
                self._is_stopped = True
                self._changed.notify_all()

    def _probe(self) -> None:
        """So that no request of the engine's waits to find out whether the bucket is back."""
        self._sender.requests.within(ANSWER_S).read([f"{TOP}/probe"])

    def _attempt(self, run: Callable[[], None], backoff: Backoff, *, is_vital: bool = True) -> bool:
        try:
            run()
        except Stopped:
            return False
        except (OSError, MemoryError) as error:
            self._sender.slow_down()
            self.fail(error, backoff, is_vital=is_vital)
            return False
        backoff.succeed()
        return True

    def _do(self, chore: Chore) -> None:
        is_done = self._attempt(lambda: chore.run(self._sender.requests), chore.backoff, is_vital=chore.is_vital)
        with self._changed:
            if is_done or not chore.is_vital:
                self._chores.remove(chore)
            chore.is_done, self.running = is_done, None
            self._changed.notify_all()

    def _upload(self, upload: Upload) -> None:
        with self._changed:
            end = upload.end.survivor()
        if not end or end.state is LOST or not end.parent:  # Nothing is left of it to send.
            upload.is_done = not (end and end.state is LOST)
        else:
            upload.is_done = self._attempt(lambda: upload.publish(end, self._sender, upload.is_retry), self._writes)
        with self._changed:
            if end and end.state in CACHED and upload.is_done and end not in self.uploads:
                self._shared.tree.set_flags(end, end.flags & ~UNSENT)
            if end and not upload.is_done and end.state is not LOST:
                again = self.uploads.pop(upload.end, upload)
                again.is_retry = True
                self.uploads = {upload.end: again} | self.uploads  # Last in line, in case the fault is its own.
            self.running = None
            self._changed.notify_all()

    def unsent(self) -> tuple[int, int]:
        """The conversations that are left, and their bytes that are not known to be in the bucket."""
        now, ends, entries = time.monotonic(), set[Entry](), set[Entry]()
        for upload in self.pending:
            if (end := upload.end.survivor()) and end.state in CACHED and end.parent:
                ends.add(end)
                for top in (end, *(each for each in upload.ends if each.state in CACHED)):
                    entries.update(list(takewhile(lambda entry: entry not in entries, top.lineage())))
        passed = {entry.parent for entry in entries if entry.parent and entry.parent.kind == entry.kind}
        return len(ends - passed), sum(entry.size for entry in entries if entry.sent_until < now)
