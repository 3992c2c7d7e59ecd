"""Counts what a tier could not do, by reason, and logs it without flooding the log."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter

log = logging.getLogger("strata_tiers")

_REPEAT_WARNING_S = 60.0
_RECENT_S = 2 * _REPEAT_WARNING_S  # A fault that goes on is logged again within this time.


class Refusals:
    """One tier's. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._warned_at: dict[str, float] = {}
        self._messages: dict[str, str] = {}  # The latest that was logged for each reason.

    def add(self, reason: str, message: str) -> None:
        """Count a refusal, and log the message unless this reason was logged in the last minute."""
        now = time.monotonic()
        with self._lock:
            self._counts[reason] += 1
            if reason in self._warned_at and now - self._warned_at[reason] <= _REPEAT_WARNING_S:
                return
            self._warned_at[reason] = now
            self._messages[reason] = message
        log.warning("%s", message)

    def by_reason(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def recent(self) -> list[str]:
        since = time.monotonic() - _RECENT_S
        with self._lock:
            return [message for reason, message in self._messages.items() if self._warned_at[reason] > since]
