"""What calls have cost and requests have saved. The manager gives it out as `accounts`.

Usage is this process's own, and ends with it. The counters belong to the directory: tiers/history.py names them, and
they are committed to the catalog.
"""

from __future__ import annotations

from collections import Counter

from ..config import Config
from ..results import Usage
from ..tiers import history
from .catalog_sync import CatalogSync
from .gate import Gate
from .moves import Tally
from .shared import SharedState


class Accounts:
    def __init__(self, config: Config, shared: SharedState, sync: CatalogSync | None, gate: Gate) -> None:
        self._config = config
        self._shared = shared
        self._sync = sync
        self._gate = gate

    def add_usage(self, tally: Tally, **more: float) -> Usage:
        """Add what a call has cost to the cache's totals, and return it."""
        shared = self._shared
        usage = Usage(**tally, **more)  # type: ignore[arg-type]
        with shared.mutex:
            shared.usage.update(vars(usage))
            if usage.written_bytes and shared.is_over_budget:
                shared.uncommitted[history.OVER_BUDGET] += 1
                shared.refuse("disk", "daily_writes", "today's daily_writes are used up: parks stay in RAM")
        return usage

    def count_request(self, tokens: int, reused: int, reason: str, saved_s: float = 0.0, client: str = "") -> None:
        """Add a request of so many tokens to the directory's counters. history.py explains `reason` and `client`."""
        counts = history.counts_of_request(tokens, reused, reason, saved_s, client, self._shared.clock_ns())
        with self._shared.mutex:
            self._shared.uncommitted.update(counts)

    def count_tokens(self, tokens: int, reused: int) -> None:
        """Add more tokens of a request that has been counted already."""
        counts = history.counts_of_tokens(tokens, reused, self._shared.clock_ns())
        with self._shared.mutex:
            self._shared.uncommitted.update(counts)

    def counters(self) -> Counter[str]:
        """The directory's counters, with this process's latest.

        It first tries to commit those, so that `strata-tiers stats` agrees, unless the config saves only at shutdown.
        """
        shared = self._shared
        self._gate.wait_for_catalog()
        if self._sync and self._config.save != "shutdown" and shared.uncommitted[history.REQUESTS]:
            self._sync.try_to_push_counters()
        with shared.mutex:
            return shared.uncommitted + (shared.store.counters if shared.store else Counter())

    def recent_refusals(self) -> list[str]:
        """The messages of the tiers' recent failures, such as a full disk. The status page shows them as warnings."""
        return [message for refusals in self._shared.refusals.values() for message in refusals.recent()]

    @property
    def is_over_budget(self) -> bool:
        """Whether today's `daily_writes` are used up."""
        if self._config.daily_writes is not None:
            self._gate.wait_for_catalog()  # It has today's count.
        return self._shared.is_over_budget
