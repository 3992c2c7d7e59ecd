"""What restoring, parking and live sequences share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..blocks.descriptions import Label, RowSize, pack_title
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


class Chain(NamedTuple):
    """What a `base` stands for: the caller's first `tokens` rows are the bytes of these entries."""

    prompt: Prompt
    tokens: int
    space: bytes
    last_chunk: Entry | None = None
    sides: Sequence[Entry] = ()


class Context:
    def __init__(self, manager: BlockManager, config: Config, identity: Identity, layout: Layout) -> None:
        self.manager, self.config = manager, config
        self.geometry = Geometry(layout, manager.block_bytes)
        self.space, self.forks = self._space_of(identity), Forks()
        self.index = Index(self.geometry)
        # What is about to be restored, and is leased. A park has to fit beside it.
        self.reserved: list[tuple[Prompt, Match]] = []
        # The backend that makes a context may change these two.
        self.elsewhere = Elsewhere()
        self.counts_restores = True  # Off where an adapter counts its own requests, not all of which restore.
        self._tracer = Tracer(Path(config.trace)) if config.trace else None

    def _space_of(self, identity: Identity) -> Space:
        geometry = self.geometry
        # Only a model with a state has anything for `rm` to move from one chunk to another.
        columns = geometry.chunk.columns if geometry.per_state else ()
        row_sizes = [RowSize(column.row_bytes, column.part.every) for column in columns]
        return Space(identity, self.config.identity_text, geometry.describe(), self.manager.block_bytes, row_sizes)

    def root(self, prompt: Prompt, get: Get) -> Entry | None:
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
        return pack_title(title, with_text=self.config.titles)

    def trace(self, prompt: Prompt) -> None:
        if self._tracer:
            self._tracer.record(prompt, self.space.root_key(prompt.salt), self.manager.secret)

    def arrays(self, views: Mapping[int, View]) -> Arrays:
        return self.manager.arrays(views, self.geometry.stages)
