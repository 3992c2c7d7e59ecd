"""How long a bucket is left alone after failures."""

from __future__ import annotations

import random
import time

FIRST_S, LONGEST_S = 5.0, 120.0


class Backoff:
    def __init__(self) -> None:
        self.failures, self._until = 0, 0.0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until

    def fail(self) -> None:
        """The jitter keeps a fleet from coming back all at once."""
        seconds = min(LONGEST_S, FIRST_S * 2 ** min(self.failures, 16))
        self.failures, self._until = self.failures + 1, time.monotonic() + seconds * random.uniform(1, 1.5)

    def cut_short(self) -> None:
        self._until = 0.0

    def succeed(self) -> None:
        self.failures, self._until = 0, 0.0
