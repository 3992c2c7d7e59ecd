"""Loads the catalog into the prefix tree while the engine loads its model, and lets the first call wait for that.

The load runs on the flusher's thread, before the flusher's first round. So it needs no thread of its own, and nothing
is evicted on the strength of half a tree. Until `is_done`, only the loader changes the tree and the store, and it does
so without the manager's lock. Everyone else waits here first, except for `BlockManager.get`.
"""

from __future__ import annotations

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .catalog_sync import CatalogSync
from .interrupts import deferred
from .shared import SharedState

log = logging.getLogger("strata_tiers")

# A busy thread keeps the GIL for 5 ms at a time, which would slow the rest of the cache's constructor.
_START_DELAY_S = 0.1
_POLL_S = 0.02


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading a catalog makes many objects and no garbage. Scanning them again and again would double its time.

    The pause affects the whole process. So it is only for a caller that waits for the load, and never for the time in
    which the engine loads its model, and may need the collector to free memory.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(1)  # One scan ages them. Left young, they would be scanned twice, during some request.
            gc.enable()


class CatalogLoader:
    def __init__(self, shared: SharedState, sync: CatalogSync | None) -> None:
        """With no `sync`, there is nothing to load."""
        self._shared = shared
        self._sync = sync
        self.is_done = sync is None  # Whether the tree may be used. It stays False if the load fails or is given up.
        self._error: Exception | None = None
        self._is_wanted = threading.Event()
        self._has_ended = threading.Event()

    # Loading.

    def load_now(self) -> None:
        with _collector_paused():
            self._load()

    def load_in_background(self) -> None:
        """The flusher's thread calls this first. It does nothing if the tree is loaded already."""
        if self.is_done:
            return
        self._is_wanted.wait(_START_DELAY_S)
        try:
            self._load()
        except Exception as error:
            log.exception("cannot load the catalog")
            self._error = error
        finally:
            self._has_ended.set()

    def _load(self) -> None:
        if self._sync:
            try:
                self._sync.load()
            except OSError as error:
                if self._has_ended.is_set():  # The cache was closed under the load.
                    return
                self._sync.report_unopened(error)  # The cache works from RAM, and later calls try again.
        self._shared.idle_since = time.monotonic()  # So that a call which has waited goes before warming.
        self.is_done = True

    def give_up(self) -> None:
        """The cache is closing, so wake whoever waits. The load itself stops when it finds the store closed."""
        self._has_ended.set()
        self._is_wanted.set()

    # Waiting.

    def wait(self) -> None:
        """For the engine's calls. Returns when the tree is loaded or the cache closed. Raises the load's error."""
        while not (self.is_done or self._has_ended.is_set()):
            # A signal ends the wait, which goes on if its handler does not raise.
            with deferred, _collector_paused():
                self.wait_until(lambda: deferred.waiting)
        self.raise_if_failed()

    def wait_until(self, give_up: Callable[[], object]) -> None:
        """Have the load start at once, and return when it has ended, or sooner with `give_up`."""
        self._is_wanted.set()
        while not (self.is_done or self._has_ended.is_set() or give_up()):
            self._has_ended.wait(_POLL_S)

    def wait_in_background(self) -> bool:
        """For the cache's own threads, which do not hurry the load. Returns False if the tree will never be loaded."""
        if not self.is_done:
            self._has_ended.wait()
        return self.is_done

    def raise_if_failed(self) -> None:
        """Half a tree must never be used, so every call gets the error, and not only the first."""
        if self._error:
            raise self._error.with_traceback(None)
