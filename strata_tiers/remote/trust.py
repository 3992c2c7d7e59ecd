"""Which cached entries this process believes to be in the bucket. A turn then need not ask about its whole history."""

from __future__ import annotations

import time
from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

from ..blocks.entry import Entry

# A lifecycle rule can expire an object at any time. So after this long, the next park asks again whether it is there.
TRUST_S = 3600.0


class Trust:
    def __init__(self) -> None:
        self._until: WeakKeyDictionary[Entry, float] = WeakKeyDictionary()
        # The last pieces of the states that this process has sent or fetched as kept. It may take only those marks
        # back: any other state that is not kept here may be kept for another machine's sake.
        self.marked_as_kept: WeakSet[Entry] = WeakSet()

    def add(self, entries: Iterable[Entry]) -> None:
        """These have just been sent, fetched, or found in the bucket."""
        until = time.monotonic() + TRUST_S
        for entry in entries:
            self._until[entry] = until

    def unsure(self, entries: Iterable[Entry]) -> list[Entry]:
        """Those that are not known to be in the bucket."""
        now = time.monotonic()
        return [entry for entry in entries if self._until.get(entry, -1.0) < now]
