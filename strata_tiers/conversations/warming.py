"""After a start, reads the most recent conversations into free RAM, stepping aside for every request."""

from __future__ import annotations

import threading
import time

from ..blocks.entry import PARTIAL, SPARE, Entry
from ..blocks.moves import Move
from .context import Context

# An engine often has a request waiting as it starts. That one goes first.
_QUIET_S = 0.25


class Warming:
    def __init__(self, context: Context) -> None:
        self._context, self._manager = context, context.manager
        self._stopping = False
        self.thread = threading.Thread(target=self._run, name="strata-warming", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        with self._manager.lock:
            self._stopping = True
            self._manager.lock.notify_all()
        self.thread.join()

    def _wait_for_quiet(self) -> bool:
        ledger = self._manager.ledger
        with ledger.lock:
            while not self._stopping and (ledger.requests or time.monotonic() < ledger.idle_since + _QUIET_S):
                ledger.lock.wait(_QUIET_S / 4)
        return not self._stopping

    def _wanted(self) -> list[Entry]:
        """Whole paths, the most recently used first, up to the RAM that is free."""
        manager = self._manager
        with manager.lock:
            roots = [root for root in manager.forest.roots if root.note == self._context.space.digest]
            leaves = [entry for root in roots for entry in root.subtree() if not entry.children]
            leaves = [leaf for leaf in leaves if not leaf.flags & (PARTIAL | SPARE)]
            room = len(manager.pool.free) - manager.pool.ring_blocks
            wanted: dict[Entry, None] = {}
            for leaf in sorted(leaves, key=lambda leaf: (-leaf.used_at, -leaf.position)):
                path = []
                for entry in leaf.lineage():
                    if entry in wanted:
                        break
                    path.append(entry)
                for entry in reversed(path):
                    if (room := room - entry.blocks) < 0:
                        return list(wanted)
                    wanted[entry] = None
            return list(wanted)

    def _run(self) -> None:
        manager = self._manager
        wanted = self._wanted() if self._wait_for_quiet() else []
        step = manager.mover.window_blocks
        for first in range(0, len(wanted), step):
            if not self._wait_for_quiet():
                return
            with manager.lease() as lease:
                with manager.ledger.lookup():
                    entries = [entry for entry in wanted[first : first + step] if entry.listed and entry.ram is None]
                    lease.move_to(entries)
                if manager.mover.promote(map(Move, entries), background=True).late:
                    return
                with manager.lock:  # Each is older than all that came before it, so it is the first to leave.
                    for entry in entries:
                        if entry in manager.pool.clean:
                            manager.pool.clean.move_to_end(entry, last=False)
