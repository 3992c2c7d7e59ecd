"""What every public call passes on its way in."""

from __future__ import annotations

from ..blocks.manager import BlockManager
from ..errors import UsageError


class Gate:
    """A context that refuses a call in a forked child, in a graph capture or after `shut`, and counts the others."""

    def __init__(self, manager: BlockManager) -> None:
        self._manager, self.is_open = manager, True

    def __enter__(self) -> None:
        manager = self._manager
        manager.check_process()
        manager.devices.refuse_capture()
        manager.ledger.begin_request()
        if not self.is_open:
            manager.ledger.end_request()
            raise UsageError("the cache is closed")

    def __exit__(self, *exception: object) -> None:
        self._manager.ledger.end_request()

    def shut(self) -> None:
        """Returns once the calls that are under way have ended."""
        self._manager.devices.refuse_capture()
        self.is_open = False
        self._manager.ledger.drain_requests()
