"""Whether the bucket answers, and how long it is left alone after a failure."""

from __future__ import annotations

import random
import time

from ..blocks.refusals import Refusals
from .client.faults import RemoteError

FIRST_S = 5.0
LONGEST_S = 120.0
ANSWER_S = 5.0  # For what takes a healthy store a few round trips.
_MOST_DOUBLINGS = 16


class Backoff:
    """A pause that doubles with each failure in a row."""

    def __init__(self) -> None:
        self.failures = 0
        self._until = 0.0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until

    def fail(self) -> None:
        seconds = min(LONGEST_S, FIRST_S * 2 ** min(self.failures, _MOST_DOUBLINGS))
        self._until = time.monotonic() + seconds * random.uniform(1, 1.5)  # So a fleet does not return all at once.
        self.failures += 1

    def cut_short(self) -> None:
        self._until = 0.0

    def succeed(self) -> None:
        self.failures = 0
        self._until = 0.0


class Health:
    def __init__(self) -> None:
        # Credentials may allow only reading, so failed writes do not stop the reads.
        self.reads = Backoff()
        self.writes = Backoff()
        self.refusals = Refusals()

    @property
    def is_away(self) -> bool:
        """From a failed read, until the uploader finds that the bucket answers again. No call asks it meanwhile."""
        return self.reads.failures > 0

    def report(self, error: Exception) -> None:
        """Count and log an error that need not hold anything up."""
        reason = error.reason if isinstance(error, RemoteError) else "failed"
        self.refusals.add(reason, message_of(error))

    def fail(self, error: Exception, backoff: Backoff) -> None:
        """Count and log an error, and leave the bucket alone for a while."""
        self.report(error)
        backoff.fail()


def message_of(error: Exception) -> str:
    return "there is no memory for an upload" if isinstance(error, MemoryError) else str(error)
