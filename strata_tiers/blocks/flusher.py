"""Write-behind: the thread that decides when dirty entries go to disk, and the calls that wait for it.

The thread works in rounds, each of which saves one batch (write_back.py). Rounds are numbered, so that a caller can
wait for one that began after it asked. With no thread, a round runs inside the call that waits for it.
"""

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
from .loader import CatalogLoader
from .shared import SharedState
from .write_back import FlushRequests, WriteBack

IDLE_S = 2.0  # With save="idle", writing starts after this long without a call.
_HOUSEKEEPING_S = 1.0  # Changes that need no block written, such as a hit's stamp, are committed this often at most.
_TICK_S = 0.25
_POLL_S = 0.05
_RETRY_S = 5.0  # After a round has failed, the thread rests this long unless a caller pushes it.
_EARLY_START_BYTES = 64 << 20  # A park is written while it is still under way, once this much is dirty.
_FAILURES_AT_CLOSE = 2


class Flusher:
    def __init__(
        self,
        shared: SharedState,
        sync: CatalogSync,
        loader: CatalogLoader,
        copier: Copier,
        config: Config,
        threaded: bool,
    ) -> None:
        assert shared.store
        self._shared = shared
        self._sync = sync
        self._loader = loader
        self._store = shared.store
        self._tree = shared.tree
        self.requests = FlushRequests()
        self._write_back = WriteBack(shared, sync, copier, self.requests, config.io_timeout_s)
        # Each step of a round has its own deadline, except for the sync. So a caller needs one for the whole round.
        self._patience_s = 3 * config.io_timeout_s
        self._save = config.save if shared.pool.retains else "park"
        self._early_blocks = max(1, min(_EARLY_START_BYTES // shared.pool.block_bytes, shared.pool.blocks // 4))
        self._rounds_started = 0
        self._rounds_finished = 0
        self._rounds_wanted = 0
        self._error: Exception | None = None  # Why the latest round failed.
        self._rested_at = time.monotonic()
        self._busy_since = math.inf  # Infinite between rounds.
        self._stopped = False
        self._thread: threading.Thread | None = start_thread(self._run, "strata-flusher") if threaded else None

    # The engine's side.

    @property
    def is_failing(self) -> bool:
        """Whether waiting for the disk would be in vain for now."""
        if self._stopped:
            return True
        return self._error is not None and time.monotonic() < self._rested_at + _RETRY_S

    def push(self, until: Until = lambda: False) -> None:
        """Have the flusher go on, and return when it has ended a round, or sooner with `until`."""
        lock = self._shared.lock
        if self._stopped:
            raise StorageError("the cache is closed")
        if not self._thread:
            self._run_round(write=True)
            return
        with lock:
            target = self._rounds_finished + 1
            self._rounds_wanted = target
            lock.notify_all()
            while not (self._rounds_finished >= target or self._stopped or until()):
                # The time counts from the round's start, so a round that hangs is waited for only once.
                if time.monotonic() > self._busy_since + self._patience_s:
                    error = StorageError(f"the disk has not answered for {self._patience_s:g} s")
                    self._fail(error)
                    raise error
                lock.wait(_POLL_S)

    def wait(self, ends: Sequence[Entry], until: Until) -> bool:
        """Return once these entries, and so their paths, are durable. Returns False if `until` came first."""
        lock = self._shared.lock
        with lock:
            self.requests.awaited.append(ends)
            fresh_round = self._rounds_started + 1
        try:
            while True:
                with lock:
                    # A round that began before this call may have failed for a reason that has since passed.
                    failure = self._error if self._rounds_finished >= fresh_round else None
                    if self._are_durable(ends, has_failed=failure is not None):
                        return True
                    if until():
                        return False
                    if failure:
                        raise StorageError(f"cannot save to {self._store.path}: {failure}") from failure
                self.push(until)
        finally:
            with lock:
                self.requests.awaited = [other for other in self.requests.awaited if other is not ends]

    def _are_durable(self, ends: Sequence[Entry], *, has_failed: bool) -> bool:
        """Raises if one was lost. An end that was evicted or replaced is judged by what stands for it now."""
        survivors = [entry for entry in map(Entry.survivor, ends) if entry]
        states = [entry.state for entry in survivors]
        if LOST in states:
            raise StorageError(f"the conversation was lost to a disk fault: {self._error or 'damage'}")
        if DIRTY in states:
            return False
        # The bytes are safe. New flags and titles are waited for too, unless they cannot be committed.
        return has_failed or self._stopped or self._tree.changed.isdisjoint(survivors)

    def flush(self) -> None:
        """Return after a whole round that began after this call."""
        fresh_round = self._rounds_started + 1
        while self._rounds_finished < fresh_round:
            self.push()

    def drain(self, until: Until) -> None:
        """Before closing: save the newest first, or stop sooner with `until`."""
        with self._shared.lock:
            self.requests.closing = True
            self.requests.must_check = True
            # At least two rounds: the second commits the replacements that the first has made possible.
            last_round = self._rounds_started + 2
        failures = 0
        with suppress(StorageError):  # `push` has logged it, and the caller reports what is left.
            while self._tree.dirty or self._rounds_finished < last_round:
                if failures >= _FAILURES_AT_CLOSE or until():
                    return
                self.push(until)
                if self._error:
                    failures += 1

    def close(self, until: Until) -> bool:
        """Commit what has changed since `drain`, and stop. Returns whether the RAM arena and the copier may go."""
        if self._loader.is_done:
            self._commit_last_changes(until)
        with self._shared.lock:
            self._loader.give_up()
            self._stopped = True
            self._store.locks.is_closed = True
            is_loaded = self._loader.is_done
            is_between_rounds = self._busy_since == math.inf
            self._shared.lock.notify_all()
        if not self._thread:
            self._store.close()
            return True
        # The thread closes the store as it ends. In the middle of a load or a round, that may be a long way off.
        is_worth_waiting = is_loaded and is_between_rounds
        has_ended = join(self._thread, until if is_worth_waiting else lambda: True)
        return has_ended or not is_loaded  # Loading uses neither the RAM arena nor the copier.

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
        try:
            self._loader.load_in_background()
            if self._loader.is_done:
                self._serve_until_stopped()
        finally:
            with self._shared.lock:
                self._stopped = True
                self._shared.lock.notify_all()
            self._store.close()

    def _serve_until_stopped(self) -> None:
        lock = self._shared.lock
        caught_up_at = 0.0
        while True:
            with lock:
                must_check = self.requests.must_check and not self.is_failing
                if not (self._stopped or self._must_write() or must_check):
                    lock.wait(_TICK_S)
                if self._stopped:
                    return
                must_write = self._must_write()
                must_tidy = self._must_tidy()
            if must_write or must_tidy:
                self._run_round(write=must_write)
            elif time.monotonic() > caught_up_at + _TICK_S:  # So that a lookup has little to catch up with.
                caught_up_at = time.monotonic()
                if self._store.locks.patience_s() and self._sync.others_have_committed():
                    self._sync.catch_up(wait=True)

    def _must_write(self) -> bool:
        shared = self._shared
        dirty = self._tree.dirty
        if self._rounds_wanted > self._rounds_finished:
            return True
        if self.is_failing or not dirty:
            return False
        if self.requests.awaited:
            return True
        if shared.is_over_budget:
            return False
        if self._save == "park":
            # A short park is left to end first, so that it takes one commit. A long one is written as it goes.
            park_has_ended = any(entry in dirty for entry in self.requests.newest)
            may_start_early = len(dirty) >= self._early_blocks and not shared.calls_before_writes
            return park_has_ended or not shared.calls or may_start_early
        if self._save == "idle":
            return not shared.calls and time.monotonic() > shared.idle_since + IDLE_S
        return False

    def _must_tidy(self) -> bool:
        """Whether the directory needs a round in which no block is written."""
        tree = self._tree
        if self.is_failing:
            return False
        if self.requests.must_check:
            return True
        if self._save == "shutdown" or time.monotonic() < self._rested_at + _HOUSEKEEPING_S:
            return False
        if not self._error:  # The search below costs too, so it counts as a round.
            self._rested_at = time.monotonic()
        if tree.removed:
            return True
        successors = (old.replacement() for old in tree.replacing_saved if not old.leases)
        return any(entry and entry.state is SAVED for entry in chain(tree.changed, successors))

    def _run_round(self, *, write: bool) -> None:
        lock = self._shared.lock
        with lock:
            self._rounds_started += 1
            self._busy_since = time.monotonic()
        try:
            self._write_back.run(write=write)
            self._error = None
        except (OSError, MemoryError) as error:
            if not self._stopped:
                self._fail(error)
        finally:
            with lock:
                self._rounds_finished += 1
                self._rested_at = time.monotonic()
                self._busy_since = math.inf
                lock.notify_all()

    def _fail(self, error: Exception) -> None:
        self._error = error
        self._rested_at = time.monotonic()
        reason = str(error) or "no memory"  # A MemoryError has no text.
        self._shared.refuse("disk", "write_failed", f"cannot save to {self._store.path}: {reason}")
