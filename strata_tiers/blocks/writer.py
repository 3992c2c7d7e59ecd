"""Write-behind: the thread that decides when unsaved entries go to disk, and the calls that wait for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from ..config import Config
from ..errors import StorageError
from ..transfer.jobs import Copier
from .entry import Entry
from .ledger import Ledger
from .rounds import Agenda, Rounds, surviving

IDLE_S = 2.0
_HOUSEKEEPING_S = 1.0
_RETRY_S = 5.0
_EARLY_START_BYTES = 64 << 20


class Writer:
    def __init__(self, ledger: Ledger, copier: Copier, config: Config, *, threaded: bool) -> None:
        assert ledger.store
        self._ledger, self._store, self._forest = ledger, ledger.store, ledger.forest
        self._timeout_s = config.io_timeout_s
        self._save = config.save if ledger.pool.retains else "park"
        self.agenda = Agenda()
        self._rounds = Rounds(ledger, copier, self.agenda, config.io_timeout_s)
        self.space = self._rounds.space
        self._early_blocks = max(1, min(_EARLY_START_BYTES // ledger.pool.block_bytes, ledger.pool.blocks // 4))
        self._started = self._finished = self._pushes = 0
        self._error: OSError | None = None
        self._rested_at = time.monotonic()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="strata-writer", daemon=True) if threaded else None
        if self._thread:
            self._thread.start()

    # The engine's side.

    @property
    def is_failing(self) -> bool:
        return self._stopped or (self._error is not None and time.monotonic() < self._rested_at + _RETRY_S)

    def push(self, timeout_s: float | None = None, until: Callable[[], bool] = lambda: False) -> None:
        """Have the writer go on, and return when it has ended a round, or sooner with `until`."""
        ledger = self._ledger
        if self._stopped:
            raise StorageError("the cache is closed")
        if not self._thread:
            return self._attempt(write=True)
        with ledger.lock:
            target = self._finished + 1
            self._pushes = max(self._pushes, target)
            ledger.lock.notify_all()
            # Each step of a round has its own deadline but the sync, which no call can interrupt.
            patience_s = 3 * self._timeout_s if timeout_s is None else timeout_s
            if not ledger.lock.wait_for(lambda: self._finished >= target or self._stopped or until(), patience_s):
                self._fail(error := StorageError(f"the disk has not answered for {patience_s:g} s"))
                raise error

    def wait(self, ends: Sequence[Entry], until: Callable[[], bool] = lambda: False) -> None:
        """Return once these entries, and so their paths, are durable, or sooner with `until`."""
        ledger = self._ledger
        with ledger.lock:
            self.agenda.awaited.append(ends)
            fresh_round = self._started + 1
        try:
            while True:
                with ledger.lock:
                    left = [entry for entry in map(surviving, ends) if entry]
                    unsaved = any(not entry.record for entry in left)
                    if any(entry.lost for entry in left):
                        raise StorageError(f"the conversation was lost to a disk fault: {self._error or 'damage'}")
                    if until():
                        return
                    failed = self._error if self._finished >= fresh_round else None
                    if unsaved and failed:
                        raise StorageError(f"cannot save to {self._store.path}: {failed}") from failed
                    if not unsaved and (failed or self._stopped or self._forest.changed.isdisjoint(left)):
                        return
                self.push(until=until)
        finally:
            with ledger.lock:
                self.agenda.awaited = [other for other in self.agenda.awaited if other is not ends]

    def flush(self) -> None:
        """Return after a whole round that began after this call."""
        fresh_round = self._started + 1
        while self._finished < fresh_round:
            self.push()

    def close(self, deadline_s: float | None) -> bool:
        """Save the newest first, until the deadline. Returns whether the writer has let go of everything."""
        started = time.monotonic()

        def left_s() -> float | None:
            return None if deadline_s is None else max(0.0, started + deadline_s - time.monotonic())

        with self._ledger.lock:
            self.agenda.closing = self.agenda.must_check = True
            fresh_round = self._started + 1
        failures = 0
        try:
            while (self._forest.unsaved or self._finished < fresh_round + 1) and failures < 2 and left_s() != 0:
                self.push(left_s())
                failures += self._error is not None
        except StorageError:
            pass  # `push` has logged it, and the caller reports what is left.
        with self._ledger.lock:
            self._stopped = True
            self._ledger.lock.notify_all()
        if not self._thread:
            self._store.close()
            return True
        self._thread.join(min(1.0, self._timeout_s) if self._started == self._finished else 0)
        return not self._thread.is_alive()

    # The writer's side.

    def _run(self) -> None:
        lock = self._ledger.lock
        try:
            while True:
                with lock:
                    while not (self._stopped or (write := self._must_write()) or self._must_tidy()):
                        lock.wait(_HOUSEKEEPING_S / 4)
                    if self._stopped:
                        return
                self._attempt(write)
        finally:
            with lock:
                self._stopped = True
                lock.notify_all()
            self._store.close()

    def _must_write(self) -> bool:
        ledger, unsaved = self._ledger, self._forest.unsaved
        if self._pushes > self._finished:
            return True
        if self.is_failing or not unsaved:
            return False
        if self.agenda.awaited:
            return True
        if self._save == "park":  # A short park ends first, so that it takes one commit.
            ended = any(entry in unsaved for entry in self.agenda.newest)
            return ended or not ledger.requests or len(unsaved) >= self._early_blocks
        return self._save == "idle" and not ledger.requests and time.monotonic() > ledger.idle_since + IDLE_S

    def _must_tidy(self) -> bool:
        forest = self._forest
        if self.is_failing:
            return False
        if self.agenda.must_check:
            return True
        if self._save == "shutdown" or time.monotonic() < self._rested_at + _HOUSEKEEPING_S:
            return False
        replaceable = any(
            (new := old.replacement()) and new.record and not old.leases for old in self._ledger.replacing
        )
        return replaceable or bool(forest.removed) or any(entry.record for entry in forest.changed)

    def _fail(self, error: OSError) -> None:
        self._error, self._rested_at = error, time.monotonic()
        self._ledger.refuse("disk", "write_failed", f"cannot save to {self._store.path}: {error}")

    def _attempt(self, write: bool) -> None:
        ledger = self._ledger
        with ledger.lock:
            self._started += 1
        try:
            self._rounds.run(write=write)
            self._error = None
        except OSError as error:
            self._fail(error)
        finally:
            with ledger.lock:
                self._finished += 1
                self._rested_at = time.monotonic()
                ledger.lock.notify_all()
