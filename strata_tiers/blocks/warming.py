"""After a start, reads the most recent conversations into free RAM, stepping aside for every request."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import takewhile

from ..transfer.threads import start_thread
from .allocator import Allocator
from .disk_jobs import Outcome
from .entry import PARTIAL, SAVED, SPARE, Entry
from .gate import Gate
from .loader import CatalogLoader
from .moves import Move
from .promotion import Load, Promoter
from .shared import Lease, SharedState

# An engine often has a request waiting as it starts. That one goes first.
_QUIET_S = 0.25


class Warming:
    def __init__(
        self,
        shared: SharedState,
        allocator: Allocator,
        promoter: Promoter,
        gate: Gate,
        loader: CatalogLoader,
        is_ours: Callable[[Entry], bool] | None,
        after: Warming | None,
    ) -> None:
        """`is_ours` chooses among the roots. With None, it reads just the latest conversation, under any root.

        It begins when the catalog is loaded, and the warming that it comes `after` has ended.
        """
        self._shared = shared
        self._allocator = allocator
        self._promoter = promoter
        self._gate = gate
        self._loader = loader
        self._is_ours = is_ours
        self._after = after
        self.is_a_guess = is_ours is None
        self.thread = start_thread(self._run, "strata-warming")

    def _wait_for_quiet(self) -> bool:
        """Wait until no call has been under way for a moment. Returns False if the cache is closing."""
        shared = self._shared
        with shared.lock:
            while self._gate.is_open and (shared.calls or time.monotonic() < shared.idle_since + _QUIET_S):
                shared.lock.wait(_QUIET_S / 4)
        return self._gate.is_open

    def _latest_ends(self) -> list[Entry]:
        """The leaves that are worth reading, the most recently used first."""
        roots = [root for root in self._shared.tree.roots if self._is_ours is None or self._is_ours(root)]
        entries = (entry for root in roots for entry in root.subtree())
        leaves = [entry for entry in entries if not entry.children and not entry.flags & (PARTIAL | SPARE)]
        leaves.sort(key=lambda leaf: (-leaf.used_at, -leaf.position))
        if not self.is_a_guess:
            return leaves
        for leaf in leaves:
            if leaf.position:  # A value at no token is no conversation.
                return [leaf]
        return []

    def _wanted(self) -> list[Entry]:
        """The paths to the latest ends, parents first, up to the RAM that is free."""
        shared = self._shared
        wanted: dict[Entry, None] = {}
        with shared.lock:
            room = len(shared.pool.free) - shared.pool.ring_blocks
            for leaf in self._latest_ends():
                new_path = list(takewhile(lambda entry: entry not in wanted, leaf.lineage()))
                for entry in reversed(new_path):
                    room -= entry.blocks
                    if room < 0:
                        return list(wanted)
                    wanted[entry] = None
        return list(wanted)

    def _run(self) -> None:
        if not self._loader.wait_in_background():
            return
        if self._after:
            self._after.thread.join()
        step = self._allocator.window_blocks
        if not self._wait_for_quiet():
            return
        wanted = self._wanted()
        for first in range(0, len(wanted), step):
            if not self._wait_for_quiet():
                return
            may_go_on = self._read(wanted[first : first + step])
            if not may_go_on:
                return

    def _read(self, window: list[Entry]) -> bool:
        """Returns False if RAM is full, or the disk does not answer."""
        shared = self._shared
        with Lease(shared) as lease:
            with shared.lock:
                entries = [entry for entry in window if entry.state is SAVED and entry.ram is None]
                lease.move_to(entries)
                shared.publish_leases()
            loaded = self._promoter.load(map(Move, entries), Load(background=True))
        if any(outcome is Outcome.UNAVAILABLE for _, outcome in loaded.failed):
            return False
        with shared.lock:
            for entry in entries:
                if entry in shared.pool.clean:  # It is older than all that were read before it, so it leaves first.
                    shared.pool.clean.move_to_end(entry, last=False)
        return True
