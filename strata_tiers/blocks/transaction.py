"""What the layers above may do to the prefix tree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .entry import Entry
from .flusher import Flusher
from .shared import SharedState


class Transaction:
    """A context in which no other thread changes the tree, so entries may be walked. Nothing in it may wait."""

    def __init__(self, shared: SharedState, flusher: Flusher | None) -> None:
        self._shared = shared
        self._tree = shared.tree
        self._flusher = flusher
        # These are bound here and not wrapped, because a park calls some of them for each block.
        self.get: Callable[[bytes], Entry | None] = shared.tree.entries.get
        self.set_flags = shared.tree.set_flags
        self.describe = shared.tree.describe
        self.remove = shared.tree.remove
        self.being_read = shared.being_read

    def __enter__(self) -> Transaction:
        self._shared.mutex.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self._shared.mutex.release()

    def touch(self, entries: Iterable[Entry], trail: Callable[[], Sequence[int]] | None = None, stamp: int = 0) -> None:
        """Note that these entries were used, now or at `stamp`.

        A park gives a `trail`, which returns a hash of each prefix. From it the policy learns of a new turn.
        """
        stamp = stamp or self._shared.now()
        cohort = self._tree.policy.visit(trail, stamp) if trail else None
        for entry in entries:
            self._tree.touch(entry, stamp, cohort)

    def mark_parked(self, ends: Sequence[Entry], stamp: int) -> None:
        """A park ends at these entries. It now wins equally long matches, and is saved next."""
        for entry in ends:
            self._tree.mark_parked(entry, stamp)
        if self._flusher:
            self._flusher.requests.newest = ends
