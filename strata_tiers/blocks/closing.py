"""Waiting for the background threads as a cache closes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

Until = Callable[[], object]  # Says when to stop waiting, such as at the deadline of `close`.

# A thread that was told to stop gets this long even after the deadline, which is enough if it is not stuck.
_GRACE_S = 0.03
_LONGEST_JOIN_S = 1.0


def join(thread: threading.Thread, until: Until) -> bool:
    """Wait for a thread that was told to stop. Returns whether it has ended."""
    give_up_at = time.monotonic() + _LONGEST_JOIN_S
    thread.join(_GRACE_S)
    while thread.is_alive() and not until() and time.monotonic() < give_up_at:
        thread.join(_GRACE_S)
    return not thread.is_alive()
