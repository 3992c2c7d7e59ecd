"""Write-behind: the thread that decides when dirty entries go to disk, and the calls that wait for it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from ..config import Config
from ..errors import StorageError
from ..transfer.jobs import Copier
from ..transfer.threads import start_thread
from .catalog_sync import CatalogSync
from .closing import Until, join
from .entry import DIRTY, LOST, SAVED, Entry
from .loader import Loader
from .shared import SharedState
from .write_back import FlushRequests, WriteBack

IDLE_S = 2.0
_HOUSEKEEPING_S = 1.0
_TICK_S = 0.25
_POLL_S = 0.05
_RETRY_S = 5.0
_EARLY_START_BYTES = 64 << 20


class Flusher:
    def __init__(
        self, shared: SharedState, sync: CatalogSync, loader: Loader, copier: Copier, config: Config, threaded: bool
    ) -> None:
        assert shared.store
        self._loader = loader
        self._shared, self._sync, self._store, self._tree = shared, sync, shared.store, shared.tree
        # Each step of a round has its own deadline but the sync, which no call can interrupt.
        self._patience_s = 3 * config.io_timeout_s
        self._save = config.save if shared.pool.retains else "park"
        self.requests = FlushRequests()
        self._write_back = WriteBack(shared, sync, copier, self.requests, config.io_timeout_s)
        self._early_blocks = max(1, min(_EARLY_START_BYTES // shared.pool.block_bytes, shared.pool.blocks // 4))
        self._started = self._finished = self._pushes = 0  # Numbers of rounds.
        self._error: Exception | None = None
        self._rested_at, self._busy_since = time.monotonic(), math.inf
        self._stopped = False
        self._thread: threading.Thread | None = start_thread(self._run, "strata-flusher") if threaded else None

    # The engine's side.

    @property
    def is_failing(self) -> bool:
        return self._stopped or (self._error is not None and time.monotonic() < self._rested_at + _RETRY_S)

    def push(self, until: Until = lambda: False) -> None:
        """Have the flusher go on, and return when it has ended a round, or sooner with `until`."""
        lock = self._shared.lock
        if self._stopped:
            raise StorageError("the cache is closed")
        if not self._thread:
            return self._attempt(write=True)
        with lock:
            self._pushes = target = self._finished + 1
            lock.notify_all()
            while not (self._finished >= target or self._stopped or until()):
                if time.monotonic() > self._busy_since + self._patience_s:  # So a round that hangs is waited for once.
                    self._fail(error := StorageError(f"the disk has not answered for {self._patience_s:g} s"))
                    raise error
                lock.wait(_POLL_S)

    def wait(self, ends: Sequence[Entry], until: Until) -> bool:
        """Return once these entries, and so their paths, are durable. Returns False if `until` came first."""
        lock = self._shared.lock
        with lock:
            self.requests.awaited.append(ends)
            fresh_round = self._started + 1
        try:
            while True:
                with lock:
                    left = [entry for entry in map(Entry.survivor, ends) if entry]
                    states = [entry.state for entry in left]
                    if LOST in states:
                        raise StorageError(f"the conversation was lost to a disk fault: {self._error or 'damage'}")
                    failed = self._error if self._finished >= fresh_round else None
                    if DIRTY not in states and (failed or self._stopped or self._tree.changed.isdisjoint(left)):
                        return True
                    if until():
                        return False
                    if failed:
                        raise StorageError(f"cannot save to {self._store.path}: {failed}") from failed
                self.push(until)
        finally:
            with lock:
                self.requests.awaited = [other for other in self.requests.awaited if other is not ends]

    def flush(self) -> None:
        """Return after a whole round that began after this call."""
        fresh_round = self._started + 1
        while self._finished < fresh_round:
            self.push()

    def drain(self, until: Until) -> None:
        """Before closing: save the newest first, or stop sooner with `until`."""
        with self._shared.lock:
            self.requests.closing = self.requests.must_check = True
            last_round = self._started + 2  # The second commits the replacements that the first has made possible.
        failures = 0
        with suppress(StorageError):  # `push` has logged it, and the caller reports what is left.
            while (self._tree.dirty or self._finished < last_round) and failures < 2 and not until():
                self.push(until)
                failures += self._error is not None

    def close(self, until: Until) -> bool:
        """Commit what has changed since `drain`. Returns whether it has let go of everything."""
        if self._loader.is_done:
            self._commit_last_changes(until)
        with self._shared.lock:
            self._loader.give_up()
            self._stopped = self._store.locks.is_closed = True
            has_begun = self._loader.is_done
            is_resting = self._busy_since == math.inf
            self._shared.lock.notify_all()
        if not self._thread:
            self._store.close()
            return True
        has_ended = join(self._thread, until if has_begun and is_resting else lambda: True)
        return has_ended or not has_begun  # Loading uses neither the RAM arena nor the copier.

    def _commit_last_changes(self, until: Until) -> None:
        if not self.requests.closing:  # The catalog was still being loaded when the cache began to close.
            self.drain(until)
        with self._shared.lock:
            has_changes = any(entry.record for entry in self._tree.changed)
        if has_changes and not (until() or self._error):
            with suppress(StorageError):
                self.push(until)

    # The flusher's side.

    def _run(self) -> None:
        lock, looked_at = self._shared.lock, 0.0
        try:
            self._loader.load_in_background()
            while self._loader.is_done:
                with lock:
                    if not (self._stopped or self._must_write() or (self.requests.must_check and not self.is_failing)):
                        lock.wait(_TICK_S)
                    if self._stopped:
                        return
                    write, tidy = self._must_write(), self._must_tidy()
                if write or tidy:
                    self._attempt(write)
                elif time.monotonic() > looked_at + _TICK_S:  # So that a lookup has little to catch up with.
                    looked_at = time.monotonic()
                    if self._store.locks.patience_s() and self._sync.others_have_committed():
                        self._sync.catch_up(wait=True)
        finally:
            with lock:
                self._stopped = True
                lock.notify_all()
            self._store.close()

    def _must_write(self) -> bool:
        shared, dirty = self._shared, self._tree.dirty
        if self._pushes > self._finished:
            return True
        if self.is_failing or not dirty:
            return False
        if self.requests.awaited:
            return True
        if shared.is_over_budget:
            return False
        if self._save == "park":  # A short park ends first, so that it takes one commit.
            ended = any(entry in dirty for entry in self.requests.newest)
            return ended or not shared.calls or (len(dirty) >= self._early_blocks and not shared.calls_before_writes)
        return self._save == "idle" and not shared.calls and time.monotonic() > shared.idle_since + IDLE_S

    def _must_tidy(self) -> bool:
        tree = self._tree
        if self.is_failing:
            return False
        if self.requests.must_check:
            return True
        if self._save == "shutdown" or time.monotonic() < self._rested_at + _HOUSEKEEPING_S:
            return False
        self._rested_at = time.monotonic() if not self._error else self._rested_at  # Looking costs too.
        successors = (old.replacement() for old in tree.replacing_saved if not old.leases)
        return bool(tree.removed) or any(entry and entry.state is SAVED for entry in chain(tree.changed, successors))

    def _fail(self, error: Exception) -> None:
        self._error, self._rested_at = error, time.monotonic()
        self._shared.refuse("disk", "write_failed", f"cannot save to {self._store.path}: {str(error) or 'no memory'}")

    def _attempt(self, write: bool) -> None:
        lock = self._shared.lock
        with lock:
            self._started, self._busy_since = self._started + 1, time.monotonic()
        try:
            self._write_back.run(write=write)
            self._error = None
        except (OSError, MemoryError) as error:
            if not self._stopped:
                self._fail(error)
        finally:
            with lock:
                self._finished += 1
                self._rested_at, self._busy_since = time.monotonic(), math.inf
                lock.notify_all()
