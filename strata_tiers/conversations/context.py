"""What the restores, parks and live sequences of one identity and layout share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..blocks.descriptions import Label, pack_title
from ..blocks.entry import Entry
from ..blocks.keys import Space
from ..blocks.manager import BlockManager, Get
from ..config import Config
from ..identity import Identity
from ..layout import Layout
from ..transfer.devices import Arrays
from ..transfer.views import View
from .checkpoints import Forks
from .elsewhere import Elsewhere
from .geometry import Geometry
from .index import Index, Match
from .prompt import Prompt
from .tracing import Tracer


class Base(NamedTuple):
    """What a result promises when it is passed to `park` as `base`.

    The first `tokens` rows of the caller's arrays are the bytes of these entries, so they need not be copied again.
    """

    prompt: Prompt
    tokens: int
    space: bytes  # The digest of the identity and layout.
    last_chunk: Entry | None = None
    sides: Sequence[Entry] = ()


class Reservation(NamedTuple):
    """A match that is leased because it is about to be restored. A park that comes first has to fit beside it."""

    prompt: Prompt
    match: Match


class Context:
    """One for each TieredCache. Caches of several identities may have the same manager."""

    def __init__(self, manager: BlockManager, config: Config, identity: Identity, layout: Layout) -> None:
        self.manager = manager
        self.config = config
        self.geometry = Geometry(layout, manager.block_bytes)
        self.space = self._space_of(identity)
        self.index = Index(self.geometry)
        self.forks = Forks()
        self.reserved: list[Reservation] = []
        self._tracer = Tracer(Path(config.trace)) if config.trace else None
        # The backend that makes a context may change these two.
        self.elsewhere = Elsewhere()
        self.counts_restores = True  # Off where an adapter counts its own requests, not all of which restore.

    def _space_of(self, identity: Identity) -> Space:
        geometry = self.geometry
        return Space(
            identity,
            self.config.identity_text,
            geometry.describe(),
            self.manager.block_bytes,
            geometry.row_sizes,
            geometry.describe_with_other_blocks(),
        )

    def root(self, prompt: Prompt, get: Get) -> Entry | None:
        """The root of the prompt's salt, if anything is stored under it."""
        return get(self.space.root_key(prompt.salt))

    def find(self, prompt: Prompt, limit: int, with_sides: bool, get: Get) -> Match:
        """What a restore of at most `limit` tokens gives."""
        match = self.index.match(self.root(prompt, get), prompt, limit, need_state=bool(self.geometry.per_state))
        if with_sides:
            self.index.add_sides(match, get)
        return match

    def find_rows(self, prompt: Prompt, get: Get) -> Match:
        """The stored rows of the prompt, whether or not a state goes with them."""
        return self.index.match(self.root(prompt, get), prompt, prompt.length, need_state=False)

    def title(self, title: str | Label | None) -> bytes:
        """A title and its thread, as an entry's `description` stores them."""
        return pack_title(title, with_text=self.config.titles)

    def trace(self, prompt: Prompt) -> None:
        if self._tracer:
            self._tracer.record(prompt, self.space.root_key(prompt.salt), self.manager.secret)

    def arrays(self, views: Mapping[int, View]) -> Arrays:
        return self.manager.arrays(views, self.geometry.stages)
