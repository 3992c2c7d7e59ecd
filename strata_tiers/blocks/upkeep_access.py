"""What upkeep needs beyond an engine's calls: look at the whole tree, change the pins, and compact the slabs.

The manager gives it out as `upkeep`. Each call waits for the catalog to load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..transfer.jobs import Copier
from .catalog_sync import CatalogSync
from .disk_space import DiskSpace, Progress
from .entry import Entry
from .gate import Gate
from .shared import SharedState
from .tree import PrefixTree
from .user_pins import UserPin

T = TypeVar("T")


class UpkeepAccess:
    def __init__(
        self, shared: SharedState, sync: CatalogSync | None, gate: Gate, copier: Copier, timeout_s: float
    ) -> None:
        """Without a directory there is no `sync`, and only `survey` works."""
        self._shared = shared
        self._sync = sync
        self._gate = gate
        self._copier = copier
        self._timeout_s = timeout_s

    def survey(self, look: Callable[[PrefixTree], T]) -> T:
        """Look at the whole tree under the manager's lock, and change nothing."""
        self._gate.wait_for_catalog()
        with self._shared.mutex:
            return look(self._shared.tree)

    def change_user_pins(self, change: Callable[[PrefixTree], Sequence[UserPin]]) -> None:
        """`change` returns the directory's new pins, and no process commits anything meanwhile."""
        assert self._sync
        self._gate.wait_for_catalog()
        with self._sync.in_step():
            with self._shared.mutex:
                pins = change(self._shared.tree)
            self._sync.push_user_pins(pins)

    def compact(
        self, removal: Callable[[PrefixTree], object], wipe: bool, progress: Progress
    ) -> tuple[list[Entry], int]:
        """See `DiskSpace.compact`. The tree is of no use afterwards, so the caller closes the manager next."""
        assert self._sync
        self._gate.wait_for_catalog()
        return DiskSpace(self._shared, self._sync, self._copier, self._timeout_s).compact(removal, wipe, progress)
