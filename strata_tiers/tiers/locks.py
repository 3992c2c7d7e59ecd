"""A directory's two locks. Each excludes other threads and other processes, and goes when its holder dies."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from ..errors import StorageError
from .directory import give_to_owner

POLL_S = 0.002


class Busy(StorageError):
    """Someone else has the lock."""


def file_lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path, mode=0o600, thread_local=False)


class Lock:
    def __init__(self, path: Path, locks: Locks) -> None:
        self._path, self._locks = path, locks
        self.threads, self._file = threading.RLock(), file_lock(path)

    def _acquire(self, stack: ExitStack, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        if not self.threads.acquire(timeout=timeout_s):
            return False
        stack.callback(self.threads.release)
        try:
            stack.enter_context(self._file.acquire(max(0.0, deadline - time.monotonic()), poll_interval=POLL_S))
        except filelock.Timeout:
            return False
        give_to_owner(self._path)
        return True

    def is_free(self) -> bool:
        with ExitStack() as stack:
            return self._acquire(stack, 0)

    @contextmanager
    def held(self, *, wait: bool = True) -> Iterator[float]:
        """Gives the seconds that are left of the timeout."""
        started, patience_s = time.monotonic(), self._locks.patience_s() if wait else 0
        with ExitStack() as stack:
            if not self._acquire(stack, patience_s):
                self._locks.stalled = self if patience_s else self._locks.stalled
                raise Busy(f"the disk, or a process that has {self._path.name}, has not answered")
            yield max(0.0, started + patience_s - time.monotonic())


class Locks:
    """A holder that is suspended costs one timeout. Until it lets go, nobody waits for either lock again."""

    def __init__(self, directory: Path, timeout_s: float) -> None:
        self.write = Lock(directory / "strata-write.lock", self)
        self.catalog = Lock(directory / "strata-catalog.lock", self)
        self.stalled: Lock | None = None
        self._timeout_s = timeout_s

    def patience_s(self) -> float:
        if (stalled := self.stalled) and not stalled.is_free():
            return 0
        self.stalled = None
        return self._timeout_s
