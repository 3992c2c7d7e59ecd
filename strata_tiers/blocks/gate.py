"""What every public call passes on its way in."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable

from ..errors import UsageError
from ..transfer.devices import Devices
from .interrupts import deferred
from .loader import CatalogLoader
from .pinned_blocks import PinnedBlocks
from .shared import SharedState

_POLL_S = 0.05


class Gate:
    """A context that refuses a call in a forked child, in a graph capture or after `shut`.

    It makes the other calls wait until the catalog is loaded, counts them, and holds back signal handlers until they
    end.
    """

    def __init__(self, shared: SharedState, devices: Devices, loader: CatalogLoader) -> None:
        self._shared = shared
        self._devices = devices
        self._loader = loader
        self._pid = os.getpid()
        self.is_open = True
        # The blocks of sequences that were dropped without `close`. The garbage collector puts them here, because it
        # must make no CUDA call, and the next call closes them.
        self.abandoned: deque[PinnedBlocks] = deque()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this cache was opened before a fork: open a new one in the child process")

    def refuse_capture(self) -> None:
        self._devices.refuse_capture()

    def wait_for_catalog(self) -> None:
        if not self._loader.is_done:
            self.check_process()  # The thread that loads it did not come along into a child.
            self._loader.wait()

    def __enter__(self) -> None:
        self.check_process()
        self._devices.refuse_capture()
        if not self._loader.is_done:
            self._loader.wait()
        deferred.__enter__()
        abandoned = []
        with self._shared.mutex:
            self._shared.calls += 1
            while self.abandoned:
                abandoned.append(self.abandoned.pop())
        try:
            if not self.is_open:
                raise UsageError("the cache is closed")
            for blocks in abandoned:
                blocks.close()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        shared = self._shared
        with shared.mutex:
            shared.calls -= 1
            shared.idle_since = time.monotonic()
            if shared.tree.dirty or not self.is_open:  # Else this would wake the flusher for nothing, at every token.
                shared.lock.notify_all()
        deferred.__exit__()

    def shut(self, until: Callable[[], object]) -> bool:
        """Refuse new calls, and wait for those that are under way. Returns False if `until` came first."""
        self.is_open = False
        with self._shared.lock:
            self._shared.lock.notify_all()
            while self._shared.calls and not until():
                self._shared.lock.wait(_POLL_S)
            return not self._shared.calls
