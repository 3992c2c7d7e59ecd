"""What restoring, parking and live sequences share."""

from __future__ import annotations

import copy
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..blocks.entry import Entry
from ..blocks.manager import BlockManager
from ..identity import Identity
from ..layout import Layout
from ..results import Usage
from ..transfer.devices import Arrays
from ..transfer.views import View
from .checkpoints import Forks
from .geometry import Geometry
from .index import Index
from .keys import Space
from .prompt import Prompt
from .residence import Residence


class Chain(NamedTuple):
    """What a `base` stands for: the caller's first `tokens` rows are the bytes of these entries."""

    prompt: Prompt
    tokens: int
    space: bytes
    last_chunk: Entry | None = None
    sides: Sequence[Entry] = ()


class Context:
    def __init__(self, manager: BlockManager, identity: Identity, layout: Layout) -> None:
        self.manager, self.config = manager, manager.config
        self.geometry = Geometry(layout, manager.block_bytes)
        self.space, self.forks = self._space_of(identity), Forks()
        self.index = Index(manager.forest, self.geometry)
        # Two long parks could each take half of the last tier and wait for the other.
        self.parking = threading.Lock()
        self._totals: Counter[str] = Counter()
        # The open live sequences, each with what its reads and appends have cost. A token has no time for adding up.
        self.sequences: dict[Any, Counter[str]] = {}
        self.residences: set[Residence] = set()  # Their RAM, also while they open.

    def _space_of(self, identity: Identity) -> Space:
        return Space(identity, self.config.identity_text, self.geometry.describe(), self.manager.block_bytes)

    def under(self, identity: Identity) -> Context:
        """One that shares everything but its entries."""
        other = copy.copy(self)
        other.space, other.forks = self._space_of(identity), Forks()
        return other

    def root(self, prompt: Prompt) -> Entry | None:
        return self.manager.forest.entries.get(self.space.root_key(prompt.salt))

    def arrays(self, views: Mapping[int, View]) -> Arrays:
        return self.manager.devices.sort(views, self.geometry.stages)

    def account(self, tally: Counter[str], **more: float) -> Usage:
        usage = Usage(**tally, **more)  # type: ignore[arg-type]
        with self.manager.lock:
            self._totals.update(vars(usage))
        return usage

    @property
    def usage(self) -> Usage:
        with self.manager.lock:
            return sum((Usage(**tally) for tally in self.sequences.values()), Usage(**self._totals))
