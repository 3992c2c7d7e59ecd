"""Makes a fork wait until no thread is in the middle of loading a catalog.

A child inherits SQLite's memory of which locks its process holds. If the parent was reading a catalog at that moment,
a cache that the child opens could never commit to it. Engines fork their workers as they start, which is exactly when
the catalog is being loaded.
"""

from __future__ import annotations

import os
import threading

_LONGEST_DELAY_S = 30.0  # A disk that hangs must not keep the engine from forking for good.


class _ForkBarrier:
    """A context during which a fork waits. Any number of threads may be inside."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads_inside = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._changed.release, after_in_child=self._in_child
            )

    def __enter__(self) -> None:
        with self._changed:
            self._threads_inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._threads_inside -= 1
            self._changed.notify_all()

    def _before_fork(self) -> None:
        self._changed.acquire()
        self._changed.wait_for(lambda: not self._threads_inside, _LONGEST_DELAY_S)

    def _in_child(self) -> None:
        self._threads_inside = 0
        self._changed.release()


no_fork = _ForkBarrier()
