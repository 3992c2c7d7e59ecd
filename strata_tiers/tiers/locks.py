"""A directory's two locks. Each excludes other threads and other processes, and goes when its holder dies."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from ..errors import StorageError
from .directory import give_to_owner

POLL_S = 0.002
_WAIT_STEP_S = 0.01  # A wait checks this often whether the cache was closed.


class LockBusy(StorageError):
    """Someone else has the lock."""


def file_lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path, mode=0o600, thread_local=False)


class Lock:
    """A thread that holds it may take it again."""

    def __init__(self, path: Path, locks: Locks) -> None:
        self._path = path
        self._locks = locks
        self.threads = threading.RLock()  # Excludes this process's other threads, which the file lock does not.
        self._file = file_lock(path)

    def is_free(self) -> bool:
        with ExitStack() as stack:
            return self._acquire(stack, 0)

    @contextmanager
    def held(self, *, wait: bool = True) -> Iterator[float]:
        """Gives the seconds that are left of the timeout. Raises `LockBusy` if the lock cannot be had."""
        started = time.monotonic()
        patience_s = self._locks.patience_s() if wait else 0
        with ExitStack() as stack:
            if not self._acquire(stack, patience_s):
                if patience_s:
                    self._locks.stalled = self
                raise LockBusy(f"the disk, or a process that has {self._path.name}, has not answered")
            yield max(0.0, started + patience_s - time.monotonic())

    def _acquire(self, stack: ExitStack, timeout_s: float) -> bool:
        """Whatever was taken is released with `stack`."""
        deadline = time.monotonic() + timeout_s
        if not self._keep_trying(self._take_from_threads, deadline):
            return False
        stack.callback(self.threads.release)
        if not self._keep_trying(self._take_from_processes, deadline):
            return False
        stack.callback(self._file.release)
        give_to_owner(self._path)
        return True

    def _keep_trying(self, take: Callable[[float], bool], deadline: float) -> bool:
        while True:
            left_s = max(0.0, deadline - time.monotonic())
            if take(min(left_s, _WAIT_STEP_S)):
                return True
            if left_s <= _WAIT_STEP_S:
                return False
            self._locks.require_open()

    def _take_from_threads(self, timeout_s: float) -> bool:
        return self.threads.acquire(timeout=timeout_s)

    def _take_from_processes(self, timeout_s: float) -> bool:
        try:
            self._file.acquire(timeout_s, poll_interval=POLL_S)
        except filelock.Timeout:
            return False
        return True


class Locks:
    """A holder that is suspended costs one timeout. Until it lets go, nobody waits for either lock again."""

    def __init__(self, directory: Path, timeout_s: float) -> None:
        self.write = Lock(directory / "strata-write.lock", self)
        self.catalog = Lock(directory / "strata-catalog.lock", self)
        self.stalled: Lock | None = None  # The lock for which a wait has timed out.
        self.is_closed = False  # Setting it ends every wait for a lock.
        self._timeout_s = timeout_s

    def patience_s(self) -> float:
        """How long to wait for a lock now."""
        stalled = self.stalled
        if stalled and not stalled.is_free():
            return 0
        self.stalled = None
        return self._timeout_s

    def require_open(self) -> None:
        if self.is_closed:
            raise StorageError("the cache is closed")
