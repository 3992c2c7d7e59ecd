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
from .loader import Loader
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
        loader: Loader,
        is_ours: Callable[[Entry], bool] | None,
        after: Warming | None,
    ) -> None:
        """`is_ours` chooses among the roots. With None, it reads just the latest conversation, under any root.

        It begins when `after` has ended.
        """
        self._shared, self._allocator, self._promoter, self._gate = shared, allocator, promoter, gate
        self._loader = loader
        self._is_ours, self._after = is_ours, after
        self.is_a_guess = is_ours is None
        self.thread = start_thread(self._run, "strata-warming")

    def _wait_for_quiet(self) -> bool:
        shared = self._shared
        with shared.lock:
            while self._gate.is_open and (shared.calls or time.monotonic() < shared.idle_since + _QUIET_S):
                shared.lock.wait(_QUIET_S / 4)
        return self._gate.is_open

    def _wanted(self) -> list[Entry]:
        """Whole paths, the most recently used first, up to the RAM that is free."""
        shared = self._shared
        with shared.lock:
            roots = [root for root in shared.tree.roots if self._is_ours is None or self._is_ours(root)]
            entries = (entry for root in roots for entry in root.subtree())
            leaves = [entry for entry in entries if not entry.children and not entry.flags & (PARTIAL | SPARE)]
            room = len(shared.pool.free) - shared.pool.ring_blocks
            wanted: dict[Entry, None] = {}
            leaves.sort(key=lambda leaf: (-leaf.used_at, -leaf.position))
            if self.is_a_guess:
                leaves = [leaf for leaf in leaves if leaf.position][:1]  # A value at no token is no conversation.
            for leaf in leaves:
                for entry in reversed(list(takewhile(lambda entry: entry not in wanted, leaf.lineage()))):
                    if (room := room - entry.blocks) < 0:
                        return list(wanted)
                    wanted[entry] = None
            return list(wanted)

    def _run(self) -> None:
        if not self._loader.wait_in_background():
            return
        if self._after:
            self._after.thread.join()
        shared, step = self._shared, self._allocator.window_blocks
        wanted = self._wanted() if self._wait_for_quiet() else []
        for first in range(0, len(wanted), step):
            if not self._wait_for_quiet():
                return
            with Lease(shared) as lease:
                with shared.lock:
                    entries = [
                        each for each in wanted[first : first + step] if each.state is SAVED and each.ram is None
                    ]
                    lease.move_to(entries)
                    shared.publish_leases()
                loaded = self._promoter.load(map(Move, entries), Load(background=True))
            if any(outcome is Outcome.UNAVAILABLE for _, outcome in loaded.failed):
                return
            with shared.lock:  # Each is older than all that came before it, so it is the first to leave.
                for entry in filter(shared.pool.clean.__contains__, entries):
                    shared.pool.clean.move_to_end(entry, last=False)
